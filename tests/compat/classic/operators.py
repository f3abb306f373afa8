"""The operator library, with its own schedules and with one that is written by hand."""

import sys

import numpy as np
import tvm
import tvm.topi.testing
from tvm import te, topi
from tvm.topi.utils import get_const_tuple, traverse_inline

target = sys.argv[1]
dev = tvm.device(target, 0)
data, kernel = te.placeholder((1, 3, 8, 8)), te.placeholder((4, 3, 3, 3))
x, w = (np.random.default_rng(0).normal(size=get_const_tuple(t.shape)).astype("float32") for t in (data, kernel))
expected = np.maximum(topi.testing.conv2d_nchw_python(x, w, 1, 1), 0) + 1


def check(s, out):
    result = tvm.nd.empty(get_const_tuple(out.shape), out.dtype, dev)
    tvm.build(s, [data, kernel, out], target)(tvm.nd.array(x, dev), tvm.nd.array(w, dev), result)
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-5, atol=1e-5)


with tvm.target.Target(target):
    conv = topi.nn.conv2d(data, kernel, 1, 1, 1)
    out = topi.nn.relu(conv) + 1
    check(topi.generic.schedule_conv2d_nchw([out]), out)

s, met = te.create_schedule(out.op), []
traverse_inline(s, out.op, met.append)
assert met[0] is conv.op and len(met) == 3
s[conv.op.input_tensors[0]].compute_inline()
block, thread = s[out].split(s[out].fuse(*out.op.axis), factor=16)
s[out].bind(block, te.thread_axis("blockIdx.x"))
s[out].bind(thread, te.thread_axis("threadIdx.x"))
s[conv].compute_at(s[out], thread)
check(s, out)
assert "blockIdx.x" in str(tvm.lower(topi.cuda.schedule_injective(out), [data, kernel, out]))
