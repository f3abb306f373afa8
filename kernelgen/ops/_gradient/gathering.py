"""Turns a term inside out: for each element that it adds to, the sum over just the points that add there.

What the indices do not depend on is summed first, by a stage in which every index is an axis or a window that moves in
steps of one. So the gradient of a contraction is a contraction, with no guard and no product of an inserted zero.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import replace

from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Load, Var, is_op
from kernelgen._core.ir.walk import mentions, postorder, substitute, variables
from kernelgen._language.tensor.expression import value_of
from kernelgen._language.tensor.tensor import buffer_of, tensor_of
from kernelgen.ops._call import OpCall
from kernelgen.ops._gradient.equations import Solution, longest, solve
from kernelgen.ops._gradient.picking import picked
from kernelgen.ops._gradient.scattering import scattered
from kernelgen.ops._gradient.terms import Box, Term, box_of, ends_of, facts_within, linear_parts, stage, summed
from kernelgen.ops._joining import padded
from kernelgen.ops._sizes import tidy


def gathered(call: OpCall, term: Term, targets: Box) -> Expr:
    """What a term adds to the element at the variables of `targets`."""
    if make.ZERO in (*term.box.values(), *targets.values()):
        return make.constant(0, term.value.dtype)
    if not all(map(is_invariant, term.box.values())):
        return scattered(call, term, targets)
    single = {var: make.ZERO for var, extent in term.box.items() if extent is make.ONE}
    term = _split_at_divisions(term.moved({var: n for var, n in term.box.items() if var not in single}, single))
    if make.FALSE in term.conditions:
        return make.constant(0, term.value.dtype)
    term = _contracted(call, term, list(targets.values()))
    if (solution := solve(term.box, term.indices, targets)) is None:
        return picked(call, term, targets) or scattered(call, term, targets)
    return _sum_of_solutions(call, term, solution, targets)


def _split_at_divisions(term: Term) -> Term:
    """Makes the quotient and the remainder of an axis into two axes, as groups and reshapes want."""
    while True:
        facts = facts_within(term.box, term.value)
        divisions = (node.args for node in postorder(term.indices) if is_op(node, "floordiv", "floormod"))
        found = next(((a, b) for a, b in divisions if a in term.box and is_invariant(b) and facts.positive(b)), None)
        if found is None:
            return term
        var, divisor = found
        assert isinstance(var, Var)
        outer, inner = Var(f"{var.name}.outer", INDEX), Var(f"{var.name}.inner", INDEX)
        parts = {outer: simplify(make.ceildiv(term.box[var], divisor), facts), inner: divisor}
        box = {new: n for old, size in term.box.items() for new, n in (parts if old is var else {old: size}).items()}
        joined = make.op("add", make.op("mul", outer, divisor), inner)
        term = term.moved(box, {var: joined}, [make.op("lt", var, term.box[var])])


def _is_dense(index: Expr, extent: Expr, box: Box) -> bool:
    """Whether an index is a whole axis, or a window whose places overlap and are one apart."""
    if isinstance(index, Var):
        return box[index] is extent
    if index is make.ZERO:
        return extent is make.ONE
    steps, rest = linear_parts(index, box)
    if len(steps) < 2 or not is_invariant(rest.expr()):
        return False
    main = longest(steps, box)
    length = make.op("sub", box[main], 1)
    leaps = (make.op("gt", (step * step).expr(), make.op("mul", length, length)) for step in steps.values())
    is_fixed = all(step.constant is not None for step in steps.values())
    return is_fixed and abs(steps[main].offset) == 1 and not any(simplify(leap) is make.TRUE for leap in leaps)


def _contracted(call: OpCall, term: Term, shape: Sequence[Expr]) -> Term:
    """The same sum, of a stage that has already summed over the axes that no index uses."""
    box, uses = term.box, [[var for var in variables(index) if var in term.box] for index in term.indices]
    counts = collections.Counter(var for each in uses for var in each)
    are_dense = [
        _is_dense(index, extent, box) and all(counts[var] == 1 for var in used)
        for index, extent, used in zip(term.indices, shape, uses, strict=True)
    ]
    if len(counts) == len(box) or all(are_dense):
        return term
    # Each dimension of the stage, as an index and its extent. The taps of strided windows go first.
    taps: dict[Expr, Expr] = {}
    others: dict[Expr, Expr] = {}
    for index, extent, used, is_dense in zip(term.indices, shape, uses, are_dense, strict=True):
        steps, _ = linear_parts(index, used)
        main = longest(steps, box) if steps else None
        is_window = len(steps) > 1 and main is not None and steps[main].constant not in (1, -1)
        others |= {index: extent} if is_dense else {v: box[v] for v in used if not is_window or v is main}
        taps |= {var: box[var] for var in used if is_window and var is not main}
    dimensions = taps | others
    axes = box_of(dimensions.values())
    place = dict(zip(dimensions, axes, strict=True))
    # What the indices read may be read only where the conditions hold, so those must not need the other axes.
    kept = () if all(index.is_pure for index in term.indices) else term.conditions
    if term.conditions and not kept and not all(is_invariant(linear_parts(i, box)[1].expr()) for i in term.indices):
        kept = tuple(map(make.in_range, term.indices, shape))  # a scatter would report the points that were left out
    if any(var in box and var not in place for var in variables(*kept)):
        return term
    inner = replace(term, indices=tuple(dimensions))
    if (solution := solve(box, inner.indices, axes)) is None:
        return term
    partial = stage(call.name, axes, _sum_of_solutions(call, inner, solution, axes))
    conditions, indices = (tuple(substitute(each, place) for each in group) for group in (kept, term.indices))
    return Term(axes, conditions, Load(buffer_of(partial), list(axes)), indices)


def _sum_of_solutions(call: OpCall, term: Term, solution: Solution, targets: Box) -> Expr:
    single = {var: make.ZERO for var, extent in solution.free.items() if extent is make.ONE}
    box = {**targets, **{var: extent for var, extent in solution.free.items() if var not in single}}
    facts = facts_within(box, term.value)
    values = {var: simplify(substitute(value, single), facts) for var, value in solution.values.items()}
    open_ends = [var for var in values if simplify(make.in_range(values[var], term.box[var]), facts) is not make.TRUE]
    if len(box) > len(targets):
        term, open_ends = _padded(call, term, {var: ends_of(values[var], box) for var in open_ends})
    bounds = [make.in_range(var, term.box[var]) for var in open_ends]
    return summed(
        call.name, targets, replace(term, indices=()).moved(box, values | single, solution.conditions + bounds)
    )


def _padded(call: OpCall, term: Term, reaches: dict[Var, tuple[Poly, Poly] | None]) -> tuple[Term, list[Var]]:
    """Lets factors read zeros where variables leave the box. Also gives the variables that still need a guard."""
    nodes = list(postorder([term.value], lambda node: not is_op(node, "mul", "cast", "neg")))
    factors = [arg for node in nodes for arg in node.args if arg not in nodes] or [term.value]

    def is_plain_in(factor: Expr, var: Var) -> bool:
        if not isinstance(factor, Load):
            return False
        places = [d for d, index in enumerate(factor.args) if mentions(index, {var})]
        return all(factor.args[d] is var and factor.buffer.shape[d] is term.box[var] for d in places)

    widths: dict[Expr, list[Expr]] = {}
    for var, ends in reaches.items():
        users = [factor for factor in factors if mentions(factor, {var})]
        is_tested = any(mentions(test, {var}) for test in term.conditions)
        if ends and users and not is_tested and all(is_plain_in(factor, var) for factor in users):
            beyond = (-ends[0], ends[1] + 1 - term.box[var])
            widths[var] = [simplify(make.op("max", width.expr(), 0), facts_within(term.box)) for width in beyond]
    reads: dict[Expr, Expr] = {}
    for factor in factors:
        if isinstance(factor, Load) and any(index in widths for index in factor.args):
            sides = [widths.get(index, [make.ZERO] * 2) for index in factor.args]
            pairs = [(tidy(value_of(before)), tidy(value_of(after))) for before, after in sides]
            wider = padded(call, tensor_of(factor.buffer), pairs, name=f"{call.name}_pad")
            shifted = [make.op("add", index, before) for index, (before, _) in zip(factor.args, sides, strict=True)]
            reads[factor] = Load(buffer_of(wider), shifted)
    return replace(term, value=substitute(term.value, reads)), [var for var in reaches if var not in widths]
