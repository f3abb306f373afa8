"""Modules made without the compiler, to test the runtime's side of their contract alone."""

from kernelgen._core.dtype import FLOAT32, INDEX, INT32, INT64
from kernelgen._core.ir.artifact import Artifact, Variant
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.make import ONE, TRUE, ZERO, cast
from kernelgen._core.ir.program import Binding, Kernel, LaunchAxis, Program, SizeRule
from kernelgen._core.origin import Origin
from kernelgen._runtime.calls.module import Module
from kernelgen.backends import resolve_target

ORIGIN = Origin("handmade.py", 1, "B")
PRELUDES = {
    "opencl": "#define KERNEL __kernel\n#define GLOBAL __global\n#define BLOCK get_group_id(0)\n",
    "cuda": "#define GLOBAL\n#define BLOCK blockIdx.x\n",
}
SIGNATURES = {"opencl": "KERNEL void", "cuda": 'extern "C" __global__ void'}

n = Var("n", INT32)
size = cast(n, INDEX)
A, B = Buffer("A", FLOAT32, (size,)), Buffer("B", FLOAT32, (size,))
C_TYPES = {FLOAT32: "float", INT32: "int", INT64: "long"}


def kernel(name, body, *, blocks=size, threads=ONE, condition=TRUE, **parameters):
    """Each parameter is a buffer, or a type and what to pass. `i` is the block's index in `body`."""
    bindings = tuple(
        Binding(Buffer(key, value.dtype, value.shape), value) if isinstance(value, Buffer) else binding(key, *value)
        for key, value in parameters.items()
    )
    axes = (
        LaunchAxis("blockIdx.x", Var("block", INDEX), blocks, ORIGIN),
        LaunchAxis("threadIdx.x", Var("thread", INDEX), threads, ORIGIN),
    )
    declarations = ", ".join(
        f"GLOBAL {C_TYPES[param.dtype]}* {param.name}"
        if isinstance(param, Buffer)
        else f"{C_TYPES[param.dtype]} {param.name}"
        for param in (each.param for each in bindings)
    )
    return Kernel(name, bindings, axes, (), ORIGIN, condition), f"{name}({declarations}) {{ int i = BLOCK; {body} }}"


def binding(name, dtype, source):
    is_scalar = hasattr(source, "dtype")
    return Binding(Var(name, dtype) if is_scalar else Buffer(name, dtype, (ONE,)), source)


def variant(kind, *kernels, scalars=(), checks=(), workspaces=(), faults=None, control=None):
    """A program of A, B and `scalars`, which writes B."""
    sizes = (SizeRule(n, A, 0, ZERO, ONE),)
    described = tuple(each for each, _ in kernels)
    program = Program("f", (A, B, *scalars), (B,), sizes, checks, workspaces, described, faults, control)
    return Variant(program, PRELUDES[kind] + "\n".join(f"{SIGNATURES[kind]} {text}" for _, text in kernels))


def module(kind, *kernels, largest_index=None, make_wide=None, **parts):
    return Module([Artifact(variant(kind, *kernels, **parts), largest_index, make_wide)], resolve_target(kind))
