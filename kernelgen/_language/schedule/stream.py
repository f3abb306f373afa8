"""`stream`: the stages that compute a chain of reductions one tile of their axis at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.simplify import iterations_where
from kernelgen._core.dtype import BOOL, INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var, int_value, is_op
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.walk import loads, mentions, postorder, substitute
from kernelgen._core.origin import Origin
from kernelgen._language.schedule import relations
from kernelgen._language.schedule.chains import Chain
from kernelgen._language.schedule.masks import Mask, somewhere, tests_indices, within
from kernelgen._language.schedule.plan import Attachment, Carry, Plan, refuse
from kernelgen._language.schedule.rescaling import Fold, combiner_of
from kernelgen._language.tensor.axis import Axis, data_axis
from kernelgen._language.tensor.definition import Definition, Reduction
from kernelgen._language.tensor.producers import IS_SHARED, new_buffer, output_names

# The exponential of anything lower is zero, in float64 too.
_UNDERFLOW = -1100
# Values whose squares add up to less than this can be multiplied and summed without overflow.
_MOST_SQUARES = 2.0**50


class Stream(NamedTuple):
    """What `Schedule.stream` gives: a loop, and the first tensor of each stage that it has added."""

    # The loop over tiles. It belongs to the last carry, and the stages of the next four lists are attached to it.
    loop: Any
    # The reductions that the scores are made of, such as `q @ k.T`: `[tile, *rows, term]`.
    products: list[Any]
    # The scores `[tile, *rows, term]`, the factors that rescale the carries `[tile, *rows]`, and the weights.
    elements: list[Any]
    # For each carry, the reduction over one tile: `[tile, *rows, *columns]`.
    partials: list[Any]
    # The maximum so far, and then each other result so far: `[*rows, *columns]`.
    carries: list[Any]
    # The stage that reads the carries, in a loop of which the last carry is attached.
    reader: Any
    # Small stages with kernels of their own, which say what tiles to skip or merge the pieces.
    others: list[Any]
    # Single elements of the products, such as the score of each row's label. They have kernels of their own too.
    picks: list[Any]


class Streaming:
    """`added` are the new plans, producers first, and `stream` sorts them by kind."""

    def __init__(
        self, chain: Chain, size: int, pieces: int, kept: Sequence[Plan], last: Axis | None, skips: bool, origin: Origin
    ) -> None:
        self._last = dict(zip(chain.loops, chain.axes, strict=True)).get(last) if last else None
        self._chain, self._origin, self._stem = chain, origin, chain.host.name
        self.added: list[Plan] = []
        self._skips = skips
        self._picks: dict[Expr, Expr] = {}
        self._kinds: dict[str, list[Plan]] = {kind: [] for kind in Stream._fields[1:]}
        count = chain.simplified(make.ceildiv(chain.length, size * pieces))
        self._tile, self._term = data_axis("tile", count), data_axis("term", make.index(size))
        self._pieces = [data_axis("piece", make.index(pieces))] if pieces > 1 else []
        self._rows = [*self._pieces, *chain.rows]
        # Pieces take the tiles in turn, so that a mask leaves them all as much to do.
        order = [self._tile, *self._pieces, self._term]
        self._position = make.flatten([axis.var for axis in order], [axis.extent for axis in order])
        self._facts = within(chain.facts, {axis.var: axis.extent for axis in order})
        self._inside = self._simplified(make.op("lt", self._position, chain.length))

        carried = self._carries()
        results = self._merged(carried) if self._pieces else carried
        self._finish([self._without_picks(substitute(value, results)) for value in chain.values], results, kept)
        # A score and the pick of it must round alike, so neither's products are fused with what follows.
        for plan in (*self.added, chain.host) if self._picks else ():
            if plan is self._kinds["elements"][0] or any(
                pick.outputs[0] in plan.inputs for pick in self._kinds["picks"]
            ):
                plan.producer.attrs[IS_SHARED] = True
        owner = self._kinds["carries"][-1]
        inside = [plan for kind in ("products", "elements", "partials", "carries") for plan in self._kinds[kind]][:-1]
        loop = owner.leaves[0]
        for plan in inside:
            plan.attachment = Attachment(owner, loop, origin)
        for plan in self._kinds["carries"]:
            plan.carry = Carry(plan.leaves[0], owner, origin)
        [reader] = self._kinds["reader"] or [chain.host]
        own = chain.axes if reader is chain.host else self._reader_axes
        # The loops of the reader in which each iteration has a row of its own.
        self.loops_around = [leaf for leaf, axis in zip(reader.leaves, own, strict=True) if axis in self._rows]
        self.stream = Stream(loop, **self._kinds)._replace(reader=reader)

    def _simplified(self, expr: Expr) -> Expr:
        return self._chain.simplify(substitute(expr, {self._chain.position: self._position}), self._facts)

    def _stage(
        self,
        kind: str,
        role: str,
        axes: Sequence[Axis],
        values: Sequence[Expr],
        over: tuple[Combiner, Mapping[Var, Expr], Expr] | Reduction | None = None,
        is_thin: bool = False,
    ) -> list[Expr]:
        """Adds a stage, and gives its elements at `axes`. `over` has a combiner, extents and a condition.

        If it `is_thin`, each output but the first has one element along the axes that its value does not depend on.
        """
        axes = axes if kind in ("reader", "others", "picks") else sorted(axes, key=lambda axis: axis is self._last)
        name, own = f"{self._stem}.{role}", tuple(data_axis(axis.name, axis.extent) for axis in axes)
        fresh: dict[Var, Expr] = {old.var: new.var for old, new in zip(axes, own, strict=True)}
        if isinstance(over, tuple):
            combiner, extents, where = over
            reduced = tuple(Axis(var.name, "reduction", Var(var.name, INDEX), n) for var, n in extents.items())
            fresh |= {var: axis.var for var, axis in zip(extents, reduced, strict=True)}
            over = Reduction(combiner, reduced, (make.ZERO,) * len(reduced), tuple(extents.values()), where)
        has = [[not (is_thin and k) or mentions(value, {a.var}) for a in axes] for k, value in enumerate(values)]
        outputs = tuple(
            new_buffer(
                each, value.dtype, [axis.extent if is_in else make.ONE for axis, is_in in zip(axes, row, strict=True)]
            )
            for each, value, row in zip(output_names(name, len(values)), values, has, strict=True)
        )
        domain = self._inside if self._term in axes else make.TRUE
        definition = Definition(outputs, own, tuple(values), over, self._origin._replace(action=name), domain)
        plan = Plan.derived(name, definition.map(lambda expr: substitute(self._simplified(expr), fresh)))
        if kind == "reader":
            self._reader_axes = axes
        if kind == "carries":
            plan.leaves.insert(0, plan.leaves.pop())
        self.added.append(plan)
        self._kinds[kind].append(plan)
        return [
            Load(output, [axis.var if is_in else make.ZERO for axis, is_in in zip(axes, row, strict=True)])
            for output, row in zip(outputs, has, strict=True)
        ]

    def _carries(self) -> dict[Expr, Expr]:
        """Gives the element of a carry for `top`, and for each result of a fold."""
        chain, tile, dtype = self._chain, [self._tile, *self._rows], self._chain.dtype
        terms = [term for fold in chain.folds for term in fold.terms]
        stored: dict[Expr, Expr] = {}
        self._products = [load for load in loads(chain.scores, *terms) if chain.is_product(load)]
        needed = self._needed(greatest := combiner_of("max", "max", [dtype] * 2, -math.inf))
        for load in self._products:
            stored[load] = self._recomputed("products", "product", [*tile, self._term], load)
        scores = self._without_picks(substitute(chain.scores, stored))
        [stored[chain.rescaling.score]] = self._stage("elements", "scores", [*tile, self._term], [scores])

        [most] = self._partial(
            "max", tile, [stored[chain.rescaling.score]], combiner_of("max", "max", [dtype], -math.inf)
        )
        so_far = greatest.left[0]
        top, before = self._carry("max", self._rows, [make.op("max", so_far, most), so_far], greatest, needed)
        gap = make.op("sub", _finite(before), _finite(top))
        factors = _powers([each for fold in chain.folds for each in fold.rescaled], chain.rescaling.gap)
        values = [_finite(top), *(substitute(factor, {chain.rescaling.gap: gap}) for factor in factors)]
        reference, *elements = self._stage("elements", "factors", tile, values)
        stored |= dict(zip(factors, elements, strict=True))
        stored[chain.rescaling.offset] = make.op("sub", stored[chain.rescaling.score], reference)
        if weights := [each for each in _powers(terms, chain.rescaling.offset) if each is not chain.rescaling.offset]:
            elements = self._stage("elements", "weights", [*tile, self._term], [substitute(w, stored) for w in weights])
            stored |= dict(zip(weights, elements, strict=True))

        carried: dict[Expr, Expr] = {chain.rescaling.top: top}
        for fold in chain.folds:
            axes, role = self._axes_of(fold), self._role_of(fold)
            values = [self._without_picks(substitute(term, stored)) for term in fold.terms]
            partials = self._partial(role, [self._tile, *axes], values, fold.combiner)
            operands = [*(substitute(each, stored) for each in fold.rescaled), *partials]
            sides = dict(zip((*fold.combiner.left, *fold.combiner.right), operands, strict=True))
            values = [substitute(result, sides) for result in fold.combiner.results]
            carried |= dict(zip(fold.results, self._carry(role, axes, values, fold.combiner), strict=True))
        return carried

    def _role_of(self, fold: Fold) -> str:
        return "product_sum" if self._axes_of(fold) != self._rows else fold.combiner.name

    def _axes_of(self, fold: Fold) -> list[Axis]:
        others = [axis for axis in self._chain.axes if axis not in self._rows]
        return [*self._rows, *(axis for axis in others if any(mentions(term, {axis.var}) for term in fold.terms))]

    def _partial(self, role: str, axes: Sequence[Axis], values: Sequence[Expr], combiner: Combiner) -> list[Expr]:
        over = combiner, {self._term.var: self._term.extent}, self._inside
        return self._stage("partials", f"tile_{role}", axes, values, over)

    def _carry(
        self, role: str, axes: Sequence[Axis], values: Sequence[Expr], combiner: Combiner, needed: Expr = make.TRUE
    ) -> list[Expr]:
        """The values are the new ones, in which the combiner's left operands stand for the old."""
        left = tuple(Var(f"so_far{k or ''}", var.dtype) for k, var in enumerate(combiner.left))
        *values, needed = (substitute(each, dict(zip(combiner.left, left, strict=True))) for each in (*values, needed))
        step = Combiner("carry", left, combiner.right, combiner.right, combiner.identities)
        return self._stage(
            "carries", f"running_{role}", axes, values, (step, {self._tile.var: self._tile.extent}, needed)
        )

    def _recomputed(self, kind: str, role: str, axes: Sequence[Axis], load: Load) -> Expr:
        definition = self._chain.restated(load)
        assert definition.reduction is not None
        # Its axes are new, since the old stage may still be computed.
        own = tuple(replace(axis, var=Var(axis.name, INDEX)) for axis in definition.reduction.axes)
        fresh = {old.var: new.var for old, new in zip(definition.reduction.axes, own, strict=True)}
        moved = definition.map(lambda expr: substitute(expr, fresh))
        assert moved.reduction is not None
        elements = self._stage(kind, role, axes, moved.values, replace(moved.reduction, axes=own))
        return make.cast(elements[definition.outputs.index(load.buffer)], load.dtype)

    def _without_picks(self, expr: Expr) -> Expr:
        """One element of a product, such as the score of a row's label, is computed by itself."""
        tiled = {load.buffer for load in self._products}
        picks = [load for load in loads(expr) if load.buffer in tiled and not mentions(load, {self._chain.position})]
        for load in (load for load in picks if load not in self._picks):
            axes = [axis for axis in self._chain.axes if mentions(load, {axis.var})]
            self._picks[load] = self._recomputed("picks", "picked", axes, load)
        return substitute(expr, self._picks)

    def _needed(self, greatest: Combiner) -> Expr:
        """For a tile and a row: a condition without which the tile changes no carry."""
        chain = self._chain
        operands = chain.rescaling.operands if self._skips else None
        if (
            operands is None
            or any(map(chain.is_product, postorder(operands)))
            or (mask := Mask(chain)).live is make.TRUE
        ):
            return make.TRUE
        conditions = make.conjuncts(self._simplified(mask.live))
        term = {self._term.var: self._term.extent}
        live = [somewhere(condition, term, self._facts) for condition in conditions if tests_indices(condition)]
        if data := [condition for condition in conditions if not tests_indices(condition)]:
            axes = [axis for axis in (self._tile, *self._rows) if any(mentions(each, {axis.var}) for each in data)]
            either = combiner_of("any", "or", [BOOL], 0)
            live += self._stage("others", "live", axes, [make.all_of(data)], (either, term, self._inside))
        needed = [make.all_of(live)]
        if mask.floor > -math.inf:
            needed.append(make.op("le", greatest.left[0], mask.floor - _UNDERFLOW / chain.rescaling.steepness))
        # Zero times infinity is NaN, so nothing is skipped where a masked term may hold such a value.
        for operand, extents in (mask.operands | {each: dict[Var, Expr]() for each in operands}).items():
            if any(node.dtype.is_float and isinstance(node, Load | Var) for node in postorder([operand])):
                needed.append(make.op("not", make.op("lt", self._squares(operand, extents, mask), _MOST_SQUARES)))
        return make.any_of(needed)

    def _squares(self, value: Expr, extents: Mapping[Var, Expr], mask: Mask) -> Expr:
        """Their sum, over the elements that some row may skip."""
        chain, wide = self._chain, make.cast(value, self._chain.dtype)
        ranges = {axis.var: axis.extent for axis in chain.rows} | {chain.position: chain.length}
        ranges |= {axis.var: axis.extent for axis in chain.axes} | dict(extents)
        others = {var: extent for var, extent in ranges.items() if not mentions(wide, {var})}
        where = chain.simplified(somewhere(mask.live, others, chain.facts, holds=False))
        if where is make.FALSE:
            return make.constant(0, wide.dtype)
        along, first = Var("position", INDEX), iterations_where(where, chain.position)[0]
        if first is not None and is_invariant(first):
            # Beside a long cache, a few queries skip only the last keys.
            first = chain.simplified(make.op("max", first, 0) if int_value(first) != 1 else make.ZERO)
            ranges[chain.position], where = chain.simplified(make.op("sub", chain.length, first)), make.TRUE
        else:
            first = make.ZERO
        used = {along if var is chain.position else var: n for var, n in ranges.items() if var not in others}
        square = make.select(where, make.op("mul", wide, wide), make.constant(0, wide.dtype))
        over = (combiner_of("sum", "add", [wide.dtype], 0), used, make.TRUE) if used else None
        square = substitute(square, {chain.position: make.op("add", along, first)})
        return self._stage("others", "squares", [], [square], over)[0]

    def _merged(self, carried: Mapping[Expr, Expr]) -> dict[Expr, Expr]:
        """Stores the carries of each piece, and combines them as a carry does its tiles."""
        chain, [piece] = self._chain, self._pieces
        axes = [axis for axis in (piece, *chain.axes) if any(mentions(each, {axis.var}) for each in carried.values())]
        names = sorted(carried, key=lambda name: -len(carried[name].args))
        values = self._stage("reader", "pieces", axes, [carried[name] for name in names], is_thin=True)
        stored, across = dict(zip(names, values, strict=True)), {piece.var: piece.extent}
        over = combiner_of("max", "max", [chain.dtype], -math.inf), across, make.TRUE
        [top] = self._stage("others", "max", chain.rows, [stored[chain.rescaling.top]], over)
        merged: dict[Expr, Expr] = {chain.rescaling.top: top}
        for fold in chain.folds:
            known: dict[Expr, Expr] = {
                old: stored[new] for old, new in zip(fold.combiner.left, fold.results, strict=True)
            }
            known[chain.rescaling.gap] = make.op("sub", _finite(stored[chain.rescaling.top]), _finite(top))
            values = [substitute(each, known) for each in fold.rescaled]
            sums = self._stage(
                "others", self._role_of(fold), self._axes_of(fold)[1:], values, (fold.combiner, across, make.TRUE)
            )
            merged |= dict(zip(fold.results, sums, strict=True))
        return merged

    def _finish(self, values: Sequence[Expr], results: Mapping[Expr, Expr], kept: Sequence[Plan]) -> None:
        """Redefines the streamed stage, and the reductions that are kept for other readers."""
        chain, host = self._chain, self._chain.host
        reads = [self._read_of(output) for plan in kept for output in plan.outputs]
        extra = [self._without_picks(substitute(chain.finished[read], results)) for read in reads]
        if reads and not self._pieces:
            stored = self._stage("reader", "results", chain.axes, [*values, *extra], is_thin=True)
            values, extra = stored[: len(values)], stored[len(values) :]
        finals = {read.buffer: (read, value) for read, value in zip(reads, extra, strict=True)}
        for plan in kept:
            definition = plan.computed(self._origin)
            own = [substitute(finals[each][1], self._inverse(finals[each][0], definition)) for each in plan.outputs]
            plan.redefine(replace(definition, values=tuple(own), reduction=None))
            plan.restart_loops(self._origin)
        definition = host.computed(self._origin)
        host.redefine(replace(definition, values=tuple(substitute(v, chain.roots) for v in values), reduction=None))
        host.retired.update(dict.fromkeys((axis for axis in host.leaves if axis.is_reduction), self._origin))
        host.leaves = [axis for axis in host.leaves if not axis.is_reduction]
        host.relations = list(itertools.filterfalse(relations.is_reduction, host.relations))
        host.marks = {axis: mark for axis, mark in host.marks.items() if not axis.is_reduction}

    def _read_of(self, buffer: Buffer) -> Load:
        reads = [load for load in self._chain.finished if load.buffer is buffer]
        if len(reads) != 1 or self._chain.order_of(reads[0]) is None:
            rule = f"{buffer.name} cannot be kept, because the stream of {self._stem} does not compute all of it."
            raise refuse(self._origin, rule, "Leave it out of keep=, and it is computed by itself.")
        return reads[0]

    def _inverse(self, read: Load, definition: Definition) -> dict[Var, Expr]:
        order = self._chain.order_of(read) or []
        position = make.flatten([axis.var for axis in definition.axes], read.buffer.shape)
        found = make.unflatten(position, [axis.extent for axis in order])
        facts = within(definition.size_facts(), {axis.var: axis.extent for axis in definition.axes})
        return {axis.var: self._chain.simplify(index, facts) for axis, index in zip(order, found, strict=True)}


def _finite(top: Expr) -> Expr:
    """What exponents are taken against. An infinite one would turn a masked score into NaN."""
    most = float(np.finfo(top.dtype.numpy()).max)
    return make.op("min", make.op("max", top, -most), most)


def _powers(exprs: Sequence[Expr], exponent: Var) -> list[Expr]:
    """The exponentials of a variable that some expressions hold, and the variable if it is used apart from those."""

    def is_power(node: Expr) -> bool:
        return is_op(node, "exp", "exp2", "exp10") and mentions(node, {exponent})

    is_bare = exponent in postorder(exprs, is_power)
    return [*filter(is_power, postorder(exprs)), *[exponent] * is_bare]
