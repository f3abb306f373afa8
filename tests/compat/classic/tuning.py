"""A script in the style of AutoTVM's users. Its argument is a folder for logs."""

import os
import sys

import numpy as np
import pytest
import tvm
from tvm import autotvm, te
from tvm.autotvm.task.space import SplitEntity
from tvm.autotvm.tuner import GridSearchTuner, XGBTuner

import kernelgen as kg

whole_log, best_log = (os.path.join(sys.argv[1], name) for name in ("all.log", "best.log"))


@autotvm.template("scripts/product")
def product(n, dtype):
    A, B = te.placeholder((n, n), dtype, "A"), te.placeholder((n, n), dtype, "B")
    k = te.reduce_axis((0, n), "k")
    C = te.compute((n, n), lambda i, j: te.sum(A[i, k] * B[k, j], axis=k), name="C")
    s, cfg = te.create_schedule(C.op), autotvm.get_config()
    i, j = s[C].op.axis
    cfg.define_split("rows", i, num_outputs=3, filter=lambda split: split.size[-1] <= 2)
    cfg.define_split("columns", cfg.axis(j), policy="power2", num_outputs=2, max_factor=8)
    cfg.define_knob("pair", [(0, 0), (1, 1)])
    cfg.define_reorder("order", [i, k], policy="all")
    cfg.define_annotate("inner", [j], policy="try_unroll_vec")
    cfg.add_flop(2 * n**3)
    if cfg.is_fallback:
        cfg.fallback_split("columns", [-1, 5])
        cfg["rows"] = SplitEntity([-1, 3, 2])
    if cfg["pair"].val != (0, 0):
        cfg.raise_error("not this pair")
    outer, middle, inner = cfg["rows"].apply(s, C, i)
    tile, column = cfg["columns"].apply(s, C, j)
    s[C].reorder(outer, tile, middle, inner, k, column)
    cfg["order"].apply(s, C, [inner, k])
    cfg["inner"].apply(s, C, [column])
    return s, [A, B, C]


task = autotvm.task.create("scripts/product", args=(12, "float32"), target="llvm")
# Rows: 6 divisors of 12 beside an inner 1, and 4 of 6 beside a 2.
assert len(task.config_space) == 10 * 4 * 2 * 2 * 3 and task.flop == 3456
assert task.config_space.get(13)["rows"].size == [-1, 4, 1] and task.config_space.get(13)["columns"].size == [-1, 2]
assert "factor=4" in task.instantiate(task.config_space.get(3))[0].as_python()
with tvm.target.Target("llvm"):
    assert "factor=6" in product(12, "float32")[0].as_python()

seen = []
options = autotvm.measure_option(autotvm.LocalBuilder(n_parallel=1), autotvm.LocalRunner(number=5, timeout=60))
tuner = XGBTuner(task, loss_type="rank")
callbacks = [autotvm.callback.log_to_file(whole_log), lambda tuner, inputs, results: seen.append(results[0].error_no)]
tuner.tune(n_trial=3, measure_option=options, early_stopping=10, callbacks=callbacks)
assert seen.count(0) == 3 and tuner.best_flops > 0
assert [result.error_no for _, result in autotvm.record.load_from_file(whole_log)].count(0) == 3

autotvm.record.pick_best(whole_log, best_log)
assert str(autotvm.apply_history_best(best_log).query(task.target, task.workload)) == str(tuner.best_config)
with autotvm.apply_history_best(best_log), tvm.target.Target("llvm"):
    s, args = product(12, "float32")
assert s.as_python() == task.instantiate(tuner.best_config)[0].as_python()
a, c = np.arange(144, dtype="float32").reshape(12, 12), tvm.nd.empty((12, 12))
tvm.build(s, args)(tvm.nd.array(a), tvm.nd.array(a), c)
np.testing.assert_array_equal(c.numpy(), a @ a)

x = kg.graph.var("x", shape=(32, 32))
model = kg.graph.IRModule.from_expr(kg.graph.call(kg.ops.matmul, x, x))
[kernel] = autotvm.task.extract_from_program(model["main"], target="llvm", params={})
GridSearchTuner(kernel).tune(1, options, callbacks=[autotvm.callback.log_to_file(best_log)])
with autotvm.apply_history_best(best_log):
    kg.graph.build(model, "llvm")
    with pytest.warns(kg.errors.KernelgenWarning, match="are for c on .*, not c -mcpu=haswell"):
        kg.graph.build(model, "llvm -mcpu=haswell")

with pytest.raises(tvm.TVMError, match="executor="):
    autotvm.RPCRunner("board", "host", 9190)
