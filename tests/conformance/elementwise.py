"""Checks many functions of single elements in one kernel, in each of the forms that a value can be computed in."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

from kernelgen import te
from kernelgen._core.ir.walk import postorder
from kernelgen._language.tensor.expression import expr_of
from tests.conformance.harness import FLOATS, Built, batches, differences, held, like, most_arrays, spread

LANES = 8
# How many of the elements a kernel spells out as constants. For `sim`, all of them are also evaluated in Python.
SPELLED_OUT = 6

every_form = pytest.mark.parametrize("form", ["folded", "scalars", "lanes"])


class Case(NamedTuple):
    ours: Callable
    # None where the same Python works on NumPy's arrays.
    numpy: Callable | None = None
    ulps: int = 0
    signed_zeros: bool = True


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        info = ml_dtypes.finfo(np.dtype(dtype))
        extremes = map(float, (info.max, info.min, info.tiny, info.smallest_subnormal))
        ordinary = [0.0, -0.0, 1, -1, 0.1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, -7.25, 100]
        return np.array([*ordinary, *extremes, np.inf, -np.inf, np.nan]).astype(dtype)
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 100, info.bits - 1, info.bits, info.max // 2 + 1, info.max - 1, info.max]
    return np.array(values + ([-1, -2, -7, -100, info.min + 1, info.min] if info.min else []), dtype)


def every_pair(left, right):
    return np.repeat(left, len(right)), np.tile(right, len(left))


def check_elementwise(target, form, cases, *operands):
    """Each case, which is given one element of every operand, must agree with NumPy in type and value."""
    if not held(target, ["float64"]):
        # Where every case needs it, the build is refused.
        cases = {name: case for name, case in cases.items() if not _needs_float64(case, operands)} or cases
    # Of many operands, each case reads two at most.
    room = most_arrays(target) - len(operands) if len(operands) <= 3 else most_arrays(target) // 3
    if len(cases) > room:
        for names in batches(list(cases), room):
            check_elementwise(target, form, {name: cases[name] for name in names}, *operands)
        return
    if form == "folded":
        chosen = np.random.default_rng(0).permutation(len(operands[0]))[:SPELLED_OUT]
        if target != "sim":  # folding does not depend on the target
            operands, chosen = [operand[chosen] for operand in operands], np.arange(len(chosen))
        constants = [[te.const(x.item(), str(x.dtype)) for x in row] for row in zip(*operands, strict=True)]
        folded = [[case.ours(*row) for row in constants] for case in cases.values()]
        _compare(cases, operands, [np.array([e.value for e in column], column[0].dtype) for column in folded])
        operands, inputs = [operand[chosen] for operand in operands], {}
        outputs = te.compute(chosen.shape, lambda i: [_pick(i, [column[k] for k in chosen]) for column in folded])
    else:
        operands = [np.resize(operand, len(operand) + -len(operand) % LANES) for operand in operands]
        inputs = {like(operand): operand for operand in operands}
        outputs = te.compute(operands[0].shape, lambda i: [c.ours(*(A[i] for A in inputs)) for c in cases.values()])
    outputs = outputs if len(cases) > 1 else [outputs]
    expected = _answers(cases, operands)
    assert dict(zip(cases, (output.dtype for output in outputs), strict=True)) == {
        name: str(answer.dtype) for name, answer in zip(cases, expected, strict=True)
    }
    s = spread(outputs[0], threads=1, lanes=LANES if form == "lanes" else 1)
    _compare(cases, operands, Built(s, [*inputs, *outputs], target).run(*inputs.values(), *expected))


def _needs_float64(case, operands):
    value = case.ours(*(like(operand)[0] for operand in operands))
    return any(str(node.dtype) == "float64" for node in postorder([expr_of(value)]))


def _pick(index, values):
    picked = values[0]
    for position, value in enumerate(values[1:], 1):
        picked = te.if_then_else(index == position, value, picked)
    return picked


def _answers(cases, operands):
    with np.errstate(all="ignore"):
        return [(case.numpy or case.ours)(*operands) for case in cases.values()]


def _compare(cases, operands, results):
    complaints = []
    for (name, case), actual, expected in zip(cases.items(), results, _answers(cases, operands), strict=True):
        assert actual.dtype == expected.dtype, name
        wrong = np.flatnonzero(differences(actual, expected, case.ulps, case.signed_zeros))
        complaints += [
            f"{name} of {[operand[k].item() for operand in operands]} is {actual[k]}, not {expected[k]}"
            for k in wrong[:3]
        ]
    assert not complaints, "\n".join(complaints)
