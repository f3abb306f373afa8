"""Kernels written straight in the IR, so that they can have faults that the compiler never makes."""

import numpy as np

from kernelgen import nd
from kernelgen._core.dtype import INDEX, parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.artifact import Artifact, Variant
from kernelgen._core.ir.expr import Buffer, Load, Var
from kernelgen._core.ir.program import Kernel, LaunchAxis, Program
from kernelgen._core.ir.signature import bind_parameters
from kernelgen._core.ir.stmt import Allocate, Barrier, For, Store
from kernelgen._core.ir.walk import written_buffers
from kernelgen._core.origin import Origin
from kernelgen._runtime.calls.module import Module
from kernelgen.backends import resolve_target
from kernelgen.backends.sim import BACKEND

op = make.op
block, thread, i, j = (Var(name, INDEX) for name in ("block", "thread", "i", "j"))


def line(number):
    return Origin("hand.py", number, "step")


def buffer(name, *shape, dtype="float32", scope="global"):
    return Buffer(name, parse_dtype(dtype), tuple(map(make.index, shape)), scope)


def load(source, *indices):
    return Load(source, list(map(make.index, indices)))


def store(target, indices, value, at=1):
    value = value if hasattr(value, "dtype") else make.constant(value, target.dtype)
    return Store(target, tuple(map(make.index, indices)), value, line(at))


def loop(var, stop, *body, kind="serial", start=0):
    return For(var, make.index(start), make.index(stop), body, kind, line(90))


def allocate(target):
    return Allocate(target, line(91))


def barrier(covers_global=False):
    return Barrier(line(92), covers_global)


def module(params, *body, blocks=1, threads=1, workspaces=()):
    """One kernel, with a launch axis for `block` and for `thread` where there is more than one."""
    extents = [("blockIdx.x", block, blocks), ("threadIdx.x", thread, threads)]
    axes = tuple(LaunchAxis(tag, var, make.index(extent), line(93)) for tag, var, extent in extents if extent > 1)
    outputs = tuple(written for written in written_buffers(body) if written in params)
    program = Program("f", tuple(params), outputs, (), (), workspaces, (Kernel("kernel", (), axes, body, line(94)),))
    variant = Variant(BACKEND.adopt(bind_parameters(program)), "")
    return Module([Artifact(variant, None, lambda: variant)], resolve_target("sim"))


def arrays_for(values):
    """An array for each buffer, which is empty where the value is None."""
    arrays = [nd.empty([extent.value for extent in b.shape], str(b.dtype), "sim") for b in values]
    for array, value in zip(arrays, values.values(), strict=True):
        if value is not None:
            array.copyfrom(np.broadcast_to(value, array.shape))
    return arrays


def run(values, *body, **launch):
    """Gives the contents of the buffers afterwards."""
    arrays = arrays_for(values)
    module(values, *body, **launch)(*arrays)
    return [array.numpy() for array in arrays]
