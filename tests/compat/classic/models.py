"""A graph, in the newer and the older ways to build and to run one."""

import sys

import numpy as np
import tvm
import tvm.testing
from tvm import relay
from tvm.contrib import graph_executor, graph_runtime
from tvm.relay.build_module import bind_params_by_name
from tvm.relay.op import nn

target = sys.argv[1]
dev = tvm.device(target, 0)
random = np.random.default_rng(0)
x, w = random.normal(size=(1, 3, 4, 4)).astype("float32"), random.normal(size=(2, 3, 1, 1)).astype("float32")
expected = np.maximum(np.einsum("nchw,oc->nohw", x, w[:, :, 0, 0]) + 1, 0)

data, weight = relay.var("data", relay.TensorType(x.shape, "float32")), relay.var("weight")
out = nn.conv2d(data, weight, kernel_size=(1, 1), channels=2, out_dtype="float32")
function = relay.Function(relay.analysis.free_vars(out), relay.nn.relu(relay.add(out, relay.expr.const(1.0))))
mod = tvm.IRModule()
mod["main"] = bind_params_by_name(function, {"weight": tvm.nd.array(w)})
mod = tvm.transform.Sequential([relay.transform.InferType(), relay.transform.FoldConstant()])(mod)
assert isinstance(mod, tvm.IRModule)
assert mod["main"].ret_type.concrete_shape == (1, 2, 4, 4)

with tvm.transform.PassContext(opt_level=3, disabled_pass=["AlterOpLayout"], config={"tir.disable_vectorize": True}):
    lib = relay.build(mod, target=target)
with relay.build_config(opt_level=3):
    graph, old, params = relay.build(function, target, target_host="llvm", params={"weight": w})
older = graph_runtime.create(graph, old, ctx=dev)
older.set_input(**params)
for module in (graph_executor.GraphModule(lib["default"](dev)), older):
    module.set_input("data", tvm.nd.array(x))
    module.run()
    tvm.testing.assert_allclose(module.get_output(0).asnumpy(), expected, rtol=1e-5, atol=1e-6)

whole = relay.var("whole", shape=(3,), dtype="int32")
pair = relay.Tuple([relay.sum(whole), relay.take(whole, relay.const(7))])
executor = relay.create_executor("graph", tvm.IRModule.from_expr(pair), dev, target)
total, last = executor.evaluate()(np.array([1, 2, 4], "int32"))
assert (total.dtype, total.numpy(), last.numpy()) == ("int32", 7, 4)
