"""Every operator, in every type, on the values at the edges of that type."""

import operator

import numpy as np
import pytest

from kernelgen import te, tir
from tests.conformance.elementwise import Case, check_elementwise, edge_values, every_form, every_pair
from tests.conformance.harness import FLOATS, INTEGERS


def python_operators(*names):
    return {name: Case(getattr(operator, name)) for name in names}


def of_first(cases):
    """Cases of one operand, made to ignore a second."""

    def ignoring(function):
        return function and (lambda x, _: function(x))

    return {name: c._replace(ours=ignoring(c.ours), numpy=ignoring(c.numpy)) for name, c in cases.items()}


def exactly(function):
    """An oracle that computes with Python's integers, and wraps the result to the operands' type."""

    def oracle(*arrays):
        results = [function(*row) % 2**64 for row in zip(*(array.tolist() for array in arrays), strict=True)]
        return np.array(results, "uint64").astype(arrays[0].dtype)

    return oracle


def unsigned(x):
    return x.view(f"u{x.itemsize}")


def leading_zeros(x):
    return np.array([8 * x.itemsize - bits.bit_length() for bits in unsigned(x).tolist()], x.dtype)


truncated_quotient = exactly(lambda x, y: y and abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1))

ANY_TYPE = python_operators("add", "mul", "lt", "le", "gt", "ge", "eq", "ne") | {
    # NumPy leaves open which of two zeros is the lesser.
    "min": Case(te.min, np.minimum, signed_zeros=False),
    "max": Case(te.max, np.maximum, signed_zeros=False),
    "equal": Case(lambda x, y: x.equal(y), np.equal),
    "all": Case(te.all, np.logical_and),
    "any": Case(te.any, np.logical_or),
    "Not": Case(lambda x, y: tir.Not(x), lambda x, y: np.logical_not(x)),
    "if_then_else": Case(lambda x, y: te.if_then_else(x < y, x, y), lambda x, y: np.where(x < y, x, y)),
    "Select": Case(lambda x, y: tir.Select(tir.likely(x), y, x), lambda x, y: np.where(x.astype(bool), y, x)),
}
BITWISE = python_operators("and_", "or_", "xor") | of_first(python_operators("invert"))
NUMBERS = ANY_TYPE | python_operators("sub", "floordiv", "mod") | of_first(python_operators("neg", "pos", "abs"))
NUMBERS |= {"truncmod": Case(te.truncmod, np.fmod)}
OF_FLOATS = NUMBERS | python_operators("truediv") | {"div": Case(te.div, np.divide)}
OF_INTEGERS = NUMBERS | BITWISE | python_operators("lshift", "rshift")
OF_INTEGERS |= {
    "truncdiv": Case(te.truncdiv, truncated_quotient),
    "div": Case(te.div, truncated_quotient),
    "ceildiv": Case(te.ceildiv, exactly(lambda x, y: y and -(-x // y))),
    "indexdiv": Case(te.indexdiv, np.floor_divide),
    "indexmod": Case(te.indexmod, np.remainder),
    "power": Case(lambda x, y: te.power(x, y & 15), lambda x, y: x ** (y & 15)),
    "popcount": Case(lambda x, y: te.popcount(x), lambda x, y: np.bitwise_count(unsigned(x)).astype(x.dtype)),
    "clz": Case(lambda x, y: te.clz(x), lambda x, y: leading_zeros(x)),
    # An optimizer that assumes no overflow, or a promotion to `int`, changes each of these.
    "x + 1 > x": Case(lambda x, y: x + 1 > x),
    "x * y // 3": Case(lambda x, y: x * y // 3),
    "x * 2 // 2": Case(lambda x, y: x * 2 // 2),
    "(x - y) >> 1": Case(lambda x, y: (x - y) >> 1),
    "(x << 3) % 7": Case(lambda x, y: (x << 3) % 7),
    "-x < ~y": Case(lambda x, y: -x < ~y),
    "abs(x) >= 0": Case(lambda x, y: abs(x) >= 0),
}


def operators_of(dtype):
    return ANY_TYPE | BITWISE if dtype == "bool" else OF_FLOATS if dtype in FLOATS else OF_INTEGERS


@every_form
@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_operators(target, dtype, form):
    check_elementwise(target, form, operators_of(dtype), *every_pair(edge_values(dtype), edge_values(dtype)))


def with_constant(case, value, is_left):
    def ours(x):
        return case.ours(value, x) if is_left else case.ours(x, value)

    def numpy(x):
        operands = np.full_like(x, value), x
        return (case.numpy or case.ours)(*(operands if is_left else operands[::-1]))

    return case._replace(ours=ours, numpy=numpy)


@pytest.mark.parametrize(
    ("dtype", "form", "constants"),
    [
        ("int8", "lanes", [0, 1, -1, 4, 8, -128]),
        ("uint8", "scalars", [0, 1, 3, 4, 8, 255]),
        ("int32", "scalars", [0, 1, -1, 4, -3, -(2**31)]),
        ("uint32", "lanes", [0, 1, 4, 32, 2**32 - 1]),
        ("int64", "scalars", [0, -1, 3, 64, 2**40, -(2**63)]),
        ("uint64", "scalars", [0, 1, 4, 2**63, 2**64 - 1]),
        ("float16", "scalars", [0.0, -1.0, 0.1]),
        ("float32", "scalars", [0.0, -0.0, 1.0, -1.0, 3.0, np.inf, np.nan]),
        ("float64", "scalars", [0.0, -0.0, 1.0]),
    ],
)
def test_a_constant_operand_invites_no_unsound_shortcut(target, dtype, form, constants):
    cases = operators_of(dtype)
    either_side = ["sub", "truediv"] if dtype in FLOATS else ["sub", "floordiv", "mod", "lshift", "rshift", "truncdiv"]
    on_the_right = [*either_side, "add", "mul", "min", "max", "lt", "ge", "truncmod"]
    fixed = {
        f"{name}({value}, x)" if is_left else f"{name}(x, {value})": with_constant(cases[name], value, is_left)
        for is_left, names in ((True, either_side), (False, on_the_right))
        for name in names
        for value in constants
    }
    check_elementwise(target, form, fixed, edge_values(dtype))


@every_form
def test_floats_obey_no_identity_of_the_reals(target, form):
    cases = {
        "x - x": Case(lambda x: x - x),
        "x * 0": Case(lambda x: x * 0),
        "x / x": Case(lambda x: x / x),
        "x == x": Case(lambda x: x.equal(x), lambda x: x == x),
        "x <= x": Case(lambda x: x <= x),
        "~(x < 1)": Case(lambda x: ~(x < 1)),
        "x + 1e8 - 1e8": Case(lambda x: x + 1e8 - 1e8),
        "x * 4 / 4": Case(lambda x: x * 4 / 4),
        "-(-x)": Case(lambda x: operator.neg(-x)),
        "x ** 2": Case(lambda x: x**2),
    }
    check_elementwise(target, form, cases, edge_values("float32"))


@every_form
def test_a_negative_integer_power_is_truncated(target, form):
    power = Case(te.power, exactly(lambda x, y: int(x**y)))
    check_elementwise(target, form, {"power": power}, *every_pair(np.int32([1, -1, 2, -3]), np.int32([-1, -2, -3])))
