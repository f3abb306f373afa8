"""The host's program computes sizes and scalars as the IR defines them, in C and in Python."""

import functools
import itertools

import numpy as np
import pytest

import kernelgen as kg
from kernelgen._core.dtype import FLOAT64, INDEX, INT64, UINT16, parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.artifact import Artifact, Variant
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.operations import COMPARISONS
from kernelgen._core.ir.program import Binding, Kernel, Program, ScalarPack
from kernelgen._runtime.calls.module import Module
from tests.compiler.export.c_caller import Library
from tests.runtime.handmade import ORIGIN

SHARED = ["add", "sub", "mul", "floordiv", "floormod", "min", "max", *COMPARISONS]
ON_INTEGERS = [*SHARED, "truncdiv", "truncmod", "bit_and", "bit_or", "bit_xor", "shl", "shr", "pow"]
ON_FLOATS = [*SHARED, "div", "fmod", "copysign"]


def storing(a, b, out, expressions):
    """A function of `a`, `b` and `out` that has the host compute the expressions, and stores their values."""
    pack, values = Buffer("pack", out.dtype, out.shape), tuple(make.cast(each, out.dtype) for each in expressions)
    kernel = Kernel("copy", (Binding(out, out), Binding(pack, ScalarPack(values))), (), (), ORIGIN)
    source = f"void copy(void *out, void *pack) {{ __builtin_memcpy(out, pack, {8 * len(values)}); }}"
    return Variant(Program("f", (a, b, out), (out,), (), (), (), (kernel,)), source)


def compare(a, b, expressions, dtype, values, folder):
    variant = storing(a, b, Buffer("out", dtype, (make.index(len(expressions)),)), expressions)
    module = Module([Artifact(variant, None, None)], kg.target.Target("c"))
    library, result = Library(module, folder), np.empty(len(expressions), str(dtype))
    passed = np.float32 if a.dtype.is_small_float else a.dtype.numpy().type
    for x, y in itertools.product(values, values):
        expected = [evaluate(make.cast(each, dtype), {a: x, b: y}) for each in expressions]
        for call in (functools.partial(library, "f"), module):
            result[:] = 77
            call(passed(x), passed(y), result)
            np.testing.assert_array_equal(result, np.array(expected, str(dtype)), f"with {x} and {y}")


@pytest.mark.parametrize("name", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_integers(name, tmp_path):
    dtype = parse_dtype(name)
    a, b = Var("a", dtype), Var("b", dtype)
    expressions = [make.op(op, a, b) for op in ON_INTEGERS]
    expressions += [make.op(op, a) for op in ("neg", "abs", "bit_not", "popcount", "clz")]
    expressions += [make.cast(a, UINT16), make.select(make.op("lt", a, b), a, make.constant(dtype.limits[0], dtype))]
    values = [*dtype.limits, *map(dtype.convert, (0, 1, -1, 3, -7, dtype.bits))]
    compare(a, b, expressions, INT64, values, tmp_path)


def test_indices(tmp_path):
    a, b = Var("a", parse_dtype("int32")), Var("b", parse_dtype("int32"))
    expressions = [make.op(op, make.cast(a, INDEX), make.cast(b, INDEX)) for op in SHARED]
    # Past 64 bits, a comparison is still right.
    expressions.append(make.op("gt", make.product([make.cast(a, INDEX)] * 3), 2**62))
    compare(a, b, expressions, INT64, [0, -1, 5, -7, 2**31 - 1, -(2**31)], tmp_path)


def test_the_wide_variant_runs_when_an_index_needs_it(tmp_path):
    a, b, out = Var("a", INT64), Var("b", INT64), Buffer("out", INT64, (make.ONE,))
    narrow, wide = (storing(a, b, out, [make.index(bits)]) for bits in (32, 64))
    module = Module([Artifact(narrow, make.cast(a, INDEX), lambda: wide)], kg.target.Target("c"))
    library, result = Library(module, tmp_path), np.empty(1, "int64")
    for call in (functools.partial(library, "f"), kg.runtime.load_module(library.path)):
        for largest, bits in ((2**31 - 1, 32), (2**31, 64)):
            call(np.int64(largest), np.int64(0), result)
            assert result[0] == bits


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_floats(name, tmp_path):
    dtype = parse_dtype(name)
    a, b = Var("a", dtype), Var("b", dtype)
    expressions = [make.op(op, a, b) for op in ON_FLOATS]
    expressions += [make.op(op, a) for op in ("neg", "abs", "floor", "ceil", "rint", "sqrt")]
    expressions += [make.op("add", a, constant) for constant in (-0.1, -np.inf, np.nan)]
    values = map(dtype.convert, (0, 2.5, -0.1, 1e-7, 60000, np.inf, np.nan))
    with np.errstate(all="ignore"):
        compare(a, b, expressions, FLOAT64, list(values), tmp_path)
