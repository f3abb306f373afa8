"""Casts, mixed types, literals, and the rounding of 16-bit floats."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest

from kernelgen import te, tir
from tests.conformance.elementwise import Case, check_elementwise, edge_values, every_form, every_pair
from tests.conformance.harness import DTYPES, FLOATS, INTEGERS, SMALL_FLOATS, Built, check, held, like, spread


def castable(values, dtype):
    """NumPy leaves open what a float becomes in an integer type that cannot hold it, so those are made 0."""
    if str(values.dtype) not in FLOATS or dtype not in INTEGERS:
        return values
    info = np.iinfo(dtype)
    fits = [info.min - 1 < value < info.max + 1 for value in values.astype("float64").tolist()]
    return np.where(fits, values, np.zeros_like(values))


@every_form
@pytest.mark.parametrize("source", DTYPES)
def test_casts_between_all_types(target, source, form):
    with np.errstate(over="ignore"):
        near_limits = np.array([127, 200, 255, 2049, 2051, 65519, 65520, 2**24 + 1, 2**31, 2**32 - 256]).astype(source)
    values = np.concatenate([edge_values(source), near_limits])
    cases = {dtype: Case(lambda *x, k=k, dtype=dtype: x[k].astype(dtype)) for k, dtype in enumerate(DTYPES)}
    check_elementwise(target, form, cases, *(castable(values, dtype) for dtype in DTYPES))


@every_form
def test_a_narrowing_cast_rounds_once(target, form):
    """Each operand is just above a tie, by less than float32 can hold: going through that would round it down."""
    operands = [np.float64([1 + 2**-11 + 2**-40]), np.float64([1 + 2**-8 + 2**-40])]
    operands += [np.int32([2**30 + 2**22 + 1]), np.int64([2**62 + 2**54 + 1]), np.uint64([2**63 + 2**39 + 1])]
    rounded = [("float16", 1 + 2**-10), ("bfloat16", 1 + 2**-7), ("bfloat16", 2**30 + 2**23)]
    rounded += [("bfloat16", 2**62 + 2**55), ("float32", 2**63 + 2**40)]
    cases = {
        f"{operands[k].dtype} to {dtype}": Case(
            lambda *x, k=k, dtype=dtype: tir.Cast(dtype, x[k]),
            lambda *x, dtype=dtype, value=value: np.full(x[0].shape, float(value), dtype),
        )
        for k, (dtype, value) in enumerate(rounded)
    }
    check_elementwise(target, form, cases, *operands)


@every_form
def test_a_chain_of_casts_keeps_each_step(target, form):
    chains = [("int8", "int64"), ("uint8", "int32"), ("uint32", "int64"), ("bool", "float32"), ("float16", "float64")]
    chains += [("bfloat16", "float32"), ("float32", "float64"), ("int16", "uint64")]
    cases = {f"{a}, {b}": Case(lambda x, a=a, b=b: x.astype(a).astype(b)) for a, b in chains}
    check_elementwise(target, form, cases, edge_values("int32"))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32"])
def test_a_widened_integer_is_compared_with_constants(target, dtype):
    cases = {
        f"{name} {limit}": Case(lambda x, name=name, limit=limit: getattr(operator, name)(x.astype("int64"), limit))
        for name in ("lt", "ge", "gt")
        for limit in (2, -1, -(2**31), 2**31)
    }
    check_elementwise(target, "scalars", cases, edge_values(dtype))


@every_form
def test_reinterpret_keeps_the_bits(target, form):
    pairs = [("float16", "int16"), ("bfloat16", "uint16"), ("float32", "uint32"), ("float64", "int64")]
    floats = [edge_values(source)[:-1] for source, _ in pairs]
    operands = [*floats, *(values.view(bits) for values, (_, bits) in zip(floats, pairs, strict=True))]
    cases = {
        dtype: Case(lambda *x, k=k, t=dtype: te.reinterpret(t, x[k]), lambda *x, k=k, t=dtype: x[k].view(t))
        for k, dtype in enumerate([*(bits for _, bits in pairs), *(source for source, _ in pairs)])
    }
    check_elementwise(target, form, cases, *operands)


def common_type(a, b):
    floats = [dtype for dtype in (a, b) if dtype in FLOATS]
    if len(floats) == 1:
        return floats[0]
    return "float32" if {a, b} == set(SMALL_FLOATS) else str(np.promote_types(a, b))


def test_two_types_meet_in_the_wider():
    pairs = list(itertools.product(DTYPES, repeat=2))
    assert {(a, b): (te.var("a", a) + te.var("b", b)).dtype for a, b in pairs} == {p: common_type(*p) for p in pairs}


@pytest.mark.parametrize("dtype", [*INTEGERS, *FLOATS])
def test_a_python_number_takes_the_type_of_the_other_operand(dtype):
    x = te.var("x", dtype)
    assert {(x + 1).dtype, (1 - x).dtype, te.max(x, 1).dtype, te.if_then_else(x > 0, 1, x).dtype} == {dtype}
    assert {(x * 0.5).dtype, (0.5 - x).dtype} == {dtype if dtype in FLOATS else "float32"}


@pytest.mark.parametrize("form", ["scalars", "lanes"])
def test_values_of_mixed_types(target, form):
    pairs = [("int8", "uint8"), ("int32", "uint32"), ("int64", "uint64"), ("int16", "int64"), ("uint8", "uint64")]
    pairs += [("bool", "int8"), ("int32", "float16"), ("int64", "float32"), ("float16", "bfloat16")]
    pairs += [("float32", "float64")]
    operands, cases = [], {}
    for k, (a, b) in enumerate(pairs):
        operands += [np.resize(x, 400) for x in every_pair(edge_values(a), edge_values(b))]

        def promoted(x, k=k, a=a, b=b):
            return [value.astype(common_type(a, b)) for value in x[2 * k : 2 * k + 2]]

        cases[f"{a} - {b}"] = Case(lambda *x, k=k: x[2 * k] - x[2 * k + 1], lambda *x, p=promoted: np.subtract(*p(x)))
        in_common = None if b in INTEGERS else lambda *x, p=promoted: np.less(*p(x))
        cases[f"{a} < {b}"] = Case(lambda *x, k=k: x[2 * k] < x[2 * k + 1], in_common)
    check_elementwise(target, form, cases, *operands)


@every_form
@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_small_floats_round_after_every_operation(target, dtype, form):
    cases = {
        "x * y + z": Case(lambda x, y, z: x * y + z),
        "x + y - x": Case(lambda x, y, z: x + y - x),
        "x / y * z": Case(lambda x, y, z: x / y * z),
        "widened": Case(lambda x, y, z: (x * y).astype("float32")),
        "x + y > x": Case(lambda x, y, z: x + y > x),
    }
    operands = np.random.default_rng(0).normal(0, [[300], [0.3], [30]], (3, 64)).astype(dtype)
    check_elementwise(target, form, cases, *operands)


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_an_inlined_small_float_is_rounded_as_a_stored_one_is(target, dtype):
    a = np.random.default_rng(0).normal(0, 10, 50).astype(dtype)
    A = like(a)
    B = te.compute(a.shape, lambda i: A[i] * A[i], name="B")
    C = te.compute(a.shape, lambda i: B[i] - A[i], name="C")
    s = spread(C)
    s[B].compute_inline()
    check(target, s, {A: a, C: a * a - a})


def test_the_limits_of_each_type(target):
    limits = {}
    for dtype in held(target, [*INTEGERS, *FLOATS]):
        info = ml_dtypes.finfo(np.dtype(dtype)) if dtype in FLOATS else np.iinfo(dtype)
        limits[dtype] = np.array([info.min, info.max], dtype)
    outputs = te.compute((2,), lambda i: [te.if_then_else(i < 1, te.min_value(t), te.max_value(t)) for t in limits])
    check(target, spread(outputs[0]), dict(zip(outputs, limits.values(), strict=True)))


def test_a_scalar_argument_of_each_type(target):
    scalars = [te.var(dtype, dtype) for dtype in held(target)]
    outputs = te.compute((1,), lambda i: scalars)
    built = Built(spread(outputs[0]), [*scalars, *outputs], target)
    for k in range(20):
        values = [np.resize(edge_values(dtype), 20)[k : k + 1] for dtype in held(target)]
        built.check(*(value.item() for value in values), *values)


def test_2044_scalar_arguments(target):
    dtypes = held(target)
    scalars = [te.var(f"x{k}", dtypes[k % len(dtypes)] if k < 40 else "float32") for k in range(2044)]
    weights = np.arange(2044) % 7 + 1
    total = sum(x.astype("float32") * int(weight) for x, weight in zip(scalars, weights, strict=True))
    B = te.compute((3,), lambda i: total + i, name="B")
    built = Built(spread(B, threads=1), [*scalars, B], target)
    for seed in range(2):
        numbers = np.random.default_rng(seed).integers(0, 50, 2044)
        values = [np.dtype(x.dtype).type(number).item() for x, number in zip(scalars, numbers, strict=True)]
        built.check(*values, np.float32(weights @ values + np.arange(3)))
