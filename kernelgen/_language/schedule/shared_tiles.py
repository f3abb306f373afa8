"""`share_tiles`: stages that read a large product compute it again, a tile at a time, in loops that they share.

Tiles are whole, and hold zeros beyond the edges of their tensors, so no product in them needs a guard.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.scoped import ScopedRewriter, call_facts
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.dtype import BOOL, INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Load, Var, is_op
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.walk import loads, mentions, rewrite, substitute, variables
from kernelgen._core.origin import Origin
from kernelgen._language.schedule import relations
from kernelgen._language.schedule.dataflow import loop_extents, new_outputs
from kernelgen._language.schedule.inline import Inliner
from kernelgen._language.schedule.masks import _plain_condition as plain_condition
from kernelgen._language.schedule.masks import somewhere, tests_indices, within
from kernelgen._language.schedule.operands import depending, has_effects, is_indexing, largest_parts
from kernelgen._language.schedule.packing import only_what_exists
from kernelgen._language.schedule.plan import Plan, refuse
from kernelgen._language.schedule.planning import Planning
from kernelgen._language.schedule.rescaling import combiner_of, operation_of
from kernelgen._language.schedule.vanishing import magnitude, maskings
from kernelgen._language.tensor.axis import Axis, data_axis
from kernelgen._language.tensor.constants import held_values
from kernelgen._language.tensor.definition import Definition, Reduction
from kernelgen._language.tensor.producers import IS_SHARED
from kernelgen._language.tensor.update import Update


class SharedTiles(NamedTuple):
    """What `Schedule.share_tiles` gives. An attached stage has a first dimension for each shared loop around it."""

    # For each stage that was given, its shared loops. All but the `others` are attached to those of the last stage.
    loops: list[list[Any]]
    # Copies of what the products and the sums multiply.
    operands: list[Any]
    # The tiles `[..., row, column]` of the products, and one stage with all that follows from them element by element.
    products: list[Any]
    elements: Any
    # For each stage that was given, what one tile adds to it.
    partials: list[Any]
    # Small stages with kernels of their own, which say what tiles to skip.
    others: list[Any]


class _Sharer(NamedTuple):
    """A stage in terms of the shared loops. Its term is `element`, or that times an operand."""

    plan: Plan
    loops: Sequence[Axis]
    # Its other loops, and the variable of each.
    extras: dict[Axis, Axis]
    term: Expr
    element: Expr
    where: Expr


def _followers(planning: Planning, plans: Collection[Plan]) -> list[Plan]:
    """The stages that need one of some others."""
    found: dict[Plan, None] = {}
    for plan in planning.plans:
        sources = [planning.by_buffer.get(buffer) for buffer in plan.inputs]
        if any(source in found or source in plans for source in sources):
            found[plan] = None
    return list(found)


def check_sharers(planning: Planning, loops: Mapping[Plan, Sequence[Axis]], origin: Origin) -> None:
    patches = {plan.producer.patch for plan in planning.plans if isinstance(plan.producer, Update)}
    for plan in (plan for plan in _followers(planning, loops) if plan in loops):
        raise refuse(origin, f"{plan.name} needs all of another of these stages, so they cannot share loops.")
    for plan, own in loops.items():
        if plan.attachment or plan.inlined_by or plan.sharing or (len(loops) > 1 and plan.outputs[0] in patches):
            raise refuse(origin, f"{plan.name} must be stored whole, in a kernel that is still its own.")
        if len(set(own)) < len(own):
            raise refuse(origin, f"A loop of {plan.name} is given twice.")


def gather(planning: Planning, plans: Sequence[Plan]) -> None:
    """Puts some stages side by side, before all that needs any of them."""
    end, later = max(map(planning.plans.index, plans)) + 1, set(_followers(planning, plans))
    others = [plan for plan in planning.plans[:end] if plan not in plans]
    planning.plans[:end] = [
        *(plan for plan in others if plan not in later),
        *plans,
        *filter(later.__contains__, others),
    ]


class TileSharing:
    """Changes no stage until `redefine` is called. `added` has the new plans by kind, and `order` producers first."""

    def __init__(
        self,
        loops: Mapping[Plan, Sequence[Axis]],
        factors: Sequence[int],
        recomputed: Sequence[Plan],
        name: Callable[[str, str], str],
        origin: Origin,
    ) -> None:
        self._name, self._origin, self._simplify = name, origin, Simplifier()
        definitions = {plan: plan.computed(origin) for plan in (*loops, *recomputed)}
        self._facts = call_facts(buffer for each in definitions.values() for buffer in each.buffers)
        self._expand = Inliner([plan for plan in recomputed if not definitions[plan].reduction], (), Facts())
        self._sums = {o: definitions[plan] for plan in recomputed if definitions[plan].reduction for o in plan.outputs}
        self.added: dict[str, list[Plan]] = {kind: [] for kind in SharedTiles._fields[1:]}
        self.order: list[Plan] = []
        # For each added stage, how many of the shared loops it must be inside.
        self.depths: dict[Plan, int] = {}
        self._names: dict[int, Var] = collections.defaultdict(lambda: Var("axis", INDEX))
        self._copies: dict[tuple[object, ...], Load] = {}
        self._share_loops(loops, factors)
        self._readers = [self._reader(plan, own) for plan, own in loops.items()]
        self._products = [x for x in loads(*(each.element for each in self._readers)) if x.buffer in self._sums]
        if not self._products:
            raise refuse(origin, "None of these stages reads a reduction that is to be recomputed.")
        first = variables(*self._products[0].args)
        self._tile.sort(key=lambda axis: first.index(axis.var) if axis.var in first else 0)
        tiles: dict[Expr, Expr] = {load: self._product(load) for load in self._products}
        padded = [substitute(self._padded(each), tiles) for each in self._readers]
        values = list(dict.fromkeys(padded))
        stored = dict(zip(values, self._stage("elements", self._named("elements"), self._tile, values), strict=True))
        # Rounded as they were where the maximum was found, so that none exceeds it.
        self.order[-1].producer.attrs[IS_SHARED] = True
        self._partials = [self._partial(each, stored[x]) for each, x in zip(self._readers, padded, strict=True)]
        self._needed = self._needed_tiles()

    def _share_loops(self, loops: Mapping[Plan, Sequence[Axis]], factors: Sequence[int]) -> None:
        extents = {plan: loop_extents(plan, plan.computed(self._origin)) for plan in loops}
        lists = {tuple(self._simplified(extents[plan][loop]) for loop in own) for plan, own in loops.items()}
        lengths = lists.pop()
        if lists or len(lengths) != len(factors) or sum(factor > 1 for factor in factors) != 2:
            rule = "Every stage must give loops of the same extents, with a factor for each."
            raise refuse(self._origin, rule, "Two factors are the sides of a tile, and the others are 1.")
        if not all(map(is_invariant, lengths)):
            raise refuse(self._origin, "The range of a shared loop must be the same for every element.")
        self._outer, self._inner, self._positions, self._inside = list[Axis](), dict[int, Axis](), list[Expr](), {}
        # The sides of all tiles together, and the values that restate an expression in those.
        self._whole, self._untiled = list[Axis](), dict[Expr, Expr]()
        for k, (loop, length, factor) in enumerate(zip(next(iter(loops.values())), lengths, factors, strict=True)):
            count = self._simplified(make.ceildiv(make.op("max", length, 0), factor))
            self._outer.append(outer := data_axis(f"{loop.name}_block" if factor > 1 else loop.name, count))
            self._positions.append(outer.var)
            if factor > 1:
                self._inner[k] = inner = data_axis(loop.name, make.index(factor))
                self._positions[k] = make.flatten([outer.var, inner.var], [count, inner.extent])
                self._inside[inner] = make.op("lt", self._positions[k], length)
                self._whole.append(data_axis(loop.name, length))
                self._untiled |= {outer.var: make.ZERO, inner.var: self._whole[-1].var}
        self._tile = list(self._inner.values())
        self._facts = within(self._facts, {axis.var: axis.extent for axis in (*self._outer, *self._tile)})

    def _simplified(self, expr: Expr, *axes: Axis, inside: bool = False) -> Expr:
        facts = within(self._facts, {axis.var: axis.extent for axis in axes})
        return self._simplify(expr, facts.assume(make.all_of(self._inside.values())) if inside else facts)

    def _boxed(self, definition: Definition) -> Definition:
        ranges, name = definition.ranges.values(), definition.outputs[0].name
        is_box = all(start is make.ZERO and is_invariant(extent) for start, extent in ranges)
        if not is_box or len(definition.values) > 1 or definition.domain is not make.TRUE:
            raise refuse(self._origin, f"{name} must have one value, and axes that run from zero to a fixed end.")
        return self._expand(definition)

    def _reader(self, plan: Plan, loops: Sequence[Axis]) -> _Sharer:
        definition = self._boxed(plan.computed(self._origin))
        extents, reduction = loop_extents(plan, definition), definition.reduction
        extras = {leaf: data_axis(leaf.name, extents[leaf]) for leaf in plan.leaves if leaf not in loops}
        known = dict(zip(loops, self._positions, strict=True)) | {leaf: axis.var for leaf, axis in extras.items()}
        positions = relations.positions_from_leaves(plan.relations, extents, known)
        values = {axis.var: positions[axis] for axis in definition.ranges}
        tails = make.all_of(relations.tail_guards(plan.relations, extents, positions).values())
        term, where, tails = (
            self._simplified(substitute(each, values), *extras.values(), inside=True)
            for each in (definition.values[0], reduction.where if reduction else make.TRUE, tails)
        )
        own = {axis.var for axis in extras.values()}
        large = {load for load in loads(term, where) if load.buffer in self._sums}
        sides = [(term, make.TRUE)]
        if is_op(term, "mul") and operation_of(definition) == "add":
            sides += [(term.args[0], term.args[1]), (term.args[1], term.args[0])]
        for element, operand in sides:
            is_small = not mentions(operand, large) and not has_effects([operand])
            is_small &= not all(mentions(operand, {axis.var}) for axis in self._tile)
            if is_small and tails is make.TRUE and not mentions(element, own) and not mentions(where, own | large):
                return _Sharer(plan, loops, extras, term, element, where)
        rule = f"A term of {plan.name} must follow from the shared loops alone, or be a product of that and an operand."
        raise refuse(
            self._origin, rule, "Give every loop that the recomputed stages depend on, and split none unevenly."
        )

    def _named(self, role: str, value: Expr = make.TRUE) -> str:
        """After what a value reads, or else after the product."""
        return self._name([*loads(value), *self._products][0].buffer.name, role)

    def _stage(
        self,
        kind: str,
        name: str,
        axes: Sequence[Axis],
        values: Sequence[Expr],
        over: Sequence[Axis] = (),
        combiner: Combiner | None = None,
        where: Expr = make.TRUE,
    ) -> list[Load]:
        """Adds a stage, and gives its elements at `axes` and the shared loops."""
        used = [a for a in self._outer if a not in over and any(mentions(e, {a.var}) for e in (*values, where))]
        depth = max(map(self._outer.index, used), default=0) + 1 if kind == "operands" else len(self._outer)
        leading = [axis if axis in used else data_axis(axis.name, make.ONE) for axis in self._outer[:depth]]
        axes = [*(used if kind == "others" else leading), *axes]
        own = tuple(data_axis(axis.name, axis.extent) for axis in axes)
        reduced = tuple(Axis(axis.name, "reduction", Var(axis.name, INDEX), axis.extent) for axis in over)
        fresh = {old.var: new.var for old, new in zip((*axes, *over), (*own, *reduced), strict=True)}
        extents = tuple(axis.extent for axis in over)
        reduction = Reduction(combiner, reduced, (make.ZERO,) * len(over), extents, where) if combiner else None
        outputs = new_outputs(name, [value.dtype for value in values], own)
        definition = Definition(outputs, own, tuple(values), reduction, self._origin._replace(action=name))
        plan = Plan.derived(name, definition.map(lambda e: substitute(self._simplified(e, *axes, *over), fresh)))
        self.order.append(plan)
        self.added[kind].append(plan)
        if kind != "others":
            self.depths[plan] = depth
        at = [make.ZERO if axis.extent is make.ONE else axis.var for axis in axes]
        return [Load(output, at) for output in outputs]

    def _safe(self, value: Expr, axes: Sequence[Axis]) -> Expr:
        """Zero beyond the edges."""
        inside = make.all_of(test for axis, test in self._inside.items() if mentions(value, {axis.var}))
        facts = within(self._facts, {axis.var: axis.extent for axis in axes}).assume(inside)
        return make.select(inside, ScopedRewriter(only_what_exists)(value, facts), make.constant(0, value.dtype))

    def _key(self, role: str, value: Expr, axes: Sequence[Axis]) -> tuple[object, ...]:
        """The same for values that differ only in the names of the axes that are not a tile's."""
        names = {axis.var: self._names[k] for k, axis in enumerate(axes) if axis not in self._tile}
        return role, substitute(value, names), *(axis if axis in self._tile else axis.extent for axis in axes)

    def _operand(self, value: Expr, axes: Sequence[Axis]) -> Load:
        """A copy with those of the `axes` that it uses. Equal ones are made once."""
        axes = [axis for axis in axes if mentions(value, {axis.var})]
        if (key := self._key("operand", value, axes)) not in self._copies:
            [self._copies[key]] = self._stage("operands", self._named("tile", value), axes, [self._safe(value, axes)])
        copy = self._copies[key]
        return Load(copy.buffer, [*copy.args[: len(copy.args) - len(axes)], *(axis.var for axis in axes)])

    def _restated(self, load: Load) -> tuple[Expr, list[Axis], Reduction]:
        """A product's term at the indices of a read, the axes of its reduction, and that."""
        definition = self._boxed(self._sums[load.buffer])
        assert definition.reduction is not None
        over = [data_axis(axis.name, definition.ranges[axis][1]) for axis in definition.reduction_axes]
        indices = (*load.args, *(axis.var for axis in over))
        values = {axis.var: index for axis, index in zip(definition.ranges, indices, strict=True)}
        moved = definition.map(lambda expr: self._simplified(substitute(expr, values), *over, inside=True))
        assert moved.reduction is not None
        return moved.values[0], over, moved.reduction

    def _parts(self, term: Expr) -> list[Expr]:
        row, column = (depending([term], lambda index, a=a: mentions(index, {a.var})) for a in self._tile)  # type: ignore[misc]
        return [part for part in largest_parts([term], row & column) if not is_indexing(part)]

    def _product(self, load: Load) -> Expr:
        (term, over, reduction), (row, column) = self._restated(load), self._tile
        parts = self._parts(term)
        is_plain = not (reduction.init or has_effects([term]) or mentions(reduction.where, {a.var for a in over}))
        if not is_plain or loads(substitute(term, {part: Var("part", part.dtype) for part in parts})):
            rule = f"Each read of {load.buffer.name} must follow one side of the tile at most, and need no test."
            raise refuse(self._origin, rule, "Recompute only products of small operands.")
        term = substitute(term, {part: self._operand(part, [row, *over, column]) for part in parts})
        [tile] = self._stage("products", self._named("tile", load), self._tile, [term], over, reduction.combiner)
        return make.cast(make.select(reduction.where, tile, reduction.combiner.identities[0]), load.dtype)

    def _padded(self, reader: _Sharer) -> Expr:
        reduction = reader.plan.computed(self._origin).reduction
        nothing = reduction.combiner.identities[0] if reduction else make.constant(0, reader.element.dtype)
        return make.select(make.all_of([*self._inside.values(), reader.where]), reader.element, nothing)

    def _partial(self, reader: _Sharer, element: Expr) -> Load:
        """Its last dimensions are in the reader's order, but that the rows of a tile come first."""
        own = {reader.loops[k]: axis for k, axis in self._inner.items()} | reader.extras
        leaves = sorted((leaf for leaf in reader.plan.leaves if leaf in own), key=lambda x: own[x] is not self._tile[0])
        kept, over = ([own[leaf] for leaf in leaves if leaf.is_reduction == flag] for flag in (False, True))
        values, where = {reader.element: element}, make.TRUE
        for operand in (arg for arg in reader.term.args if arg is not reader.element is not reader.term):
            values[operand] = self._operand(operand, [*over, *kept])
            if reader.where is not make.TRUE:  # a zero would not hide an operand that is infinite
                where = make.all_of([*self._inside.values(), reader.where])
        reduction = reader.plan.computed(self._origin).reduction
        combiner = reduction.combiner if reduction and over else None
        name = self._name(reader.plan.name, "partial")
        [partial] = self._stage("partials", name, kept, [substitute(reader.term, values)], over, combiner, where)
        return partial

    def _needed_tiles(self) -> Expr:
        """A condition of the shared loops, without which a tile adds nothing to any sum."""
        if any(operation_of(each.plan.definition) != "add" for each in self._readers):
            return make.TRUE
        terms = [make.select(each.where, each.term, make.constant(0, each.term.dtype)) for each in self._readers]
        tile, needed = {axis.var: axis.extent for axis in self._tile}, []
        for live, masked in maskings(terms, self._products, self._may_mask):
            if has_effects([live]) or (unsure := self._may_not_vanish(masked)) is None:
                continue
            live = self._simplified(rewrite(live, plain_condition), inside=True)
            live = (
                somewhere(live, tile, self._facts) if tests_indices(live) else self._anywhere("live", live, self._tile)
            )
            needed.append(make.op("or", live, unsure))
        return self._simplified(make.all_of(needed))

    def _may_mask(self, load: Load) -> bool:
        """Searching an array for -inf takes a pass over it, so it must be small beside the product."""
        if isinstance(values := held_values(load.buffer), np.ndarray):
            return bool((values == -np.inf).any())
        return not all(mentions(load, {axis.var}) or axis.extent is make.ONE for axis in self._outer)

    def _anywhere(self, role: str, test: Expr, over: Sequence[Axis]) -> Expr:
        used = [axis for axis in over if mentions(test, {axis.var})]
        safe = self._safe(test, used)
        either = combiner_of("any", "or", [BOOL], 0)
        return self._stage("others", self._named(role), [], [safe], used, either)[0] if used else safe

    def _may_not_vanish(self, masked: Sequence[Expr]) -> Expr | None:
        """For the shared loops that are not tiled. None if that is not known without a pass over whole tiles."""
        marks: dict[Expr, Expr] = {load: Var("bound", load.dtype) for load in self._products}
        operands = {}
        for reader in (each for each in self._readers if each.term is not each.element):
            [operand] = (arg for arg in reader.term.args if arg is not reader.element)
            operands[operand], marks[operand] = list(reader.extras.values()), Var("bound", operand.dtype)
        sizes = [magnitude(substitute(term, marks), {mark: mark for mark in marks.values()}) for term in masked]
        test = make.any_of(make.op("ne", size, 0) for size in dict.fromkeys(sizes) if size)
        if None in sizes or has_effects([test]) or all(mentions(test, {axis.var}) for axis in self._tile):
            return None
        bounds: dict[Expr, Expr] = {}
        for part, mark in marks.items():
            if mentions(test, {mark}):
                bounds[mark] = self._greatest(part, operands[part]) if part in operands else self._product_bound(part)
        return self._anywhere("unsure", substitute(test, {**bounds, **self._untiled}), self._whole)

    def _greatest(self, value: Expr, axes: Sequence[Axis]) -> Expr:
        value = substitute(value, self._untiled)
        over = [axis for axis in (*self._whole, *axes) if mentions(value, {axis.var})]
        if (key := self._key("greatest", value, axes)) not in self._copies:
            size, most = make.op("abs", self._safe(value, over)), combiner_of("max", "max", [value.dtype], -math.inf)
            name = self._named("greatest", value)
            [self._copies[key]] = self._stage("others", name, [], [size], over, most if over else None)
        return self._copies[key]

    def _product_bound(self, load: Expr) -> Expr:
        assert isinstance(load, Load)
        term, over, _ = self._restated(load)
        size = magnitude(term, {part: self._greatest(part, over) for part in self._parts(term)})
        if (
            size is None
            or operation_of(self._sums[load.buffer]) != "add"
            or mentions(size, {a.var for a in over + self._tile})
        ):
            return make.constant(math.inf, load.dtype)
        # Twice as much leaves room for rounding.
        count = make.cast(make.product([make.index(2), *(axis.extent for axis in over)]), size.dtype)
        return make.cast(make.op("mul", size, count), load.dtype)

    def redefine(self, position: int, is_last: bool) -> list[Axis]:
        """Makes a reader combine its partial results, and gives its loops for the shared ones, not yet split."""
        (plan, loops, extras, *_), partial = self._readers[position], self._partials[position]
        definition = plan.computed(self._origin)
        extents, layout = loop_extents(plan, definition), [r for r in plan.relations if not relations.is_reduction(r)]
        at = relations.positions_from_roots(layout, extents, {axis: axis.var for axis in definition.axes})
        values: dict[Var, Expr] = {axis.var: at[leaf] for leaf, axis in extras.items() if not leaf.is_reduction}
        shared = list(loops)
        for k, (loop, outer) in enumerate(zip(loops, self._outer, strict=True)):
            if loop.is_reduction:
                shared[k] = Axis(outer.name, "reduction", Var(outer.name, INDEX), outer.extent)
            values[outer.var] = shared[k].var if loop.is_reduction else at[loop]
            if k in self._inner and not loop.is_reduction:
                size = self._inner[k].extent
                values[outer.var], values[self._inner[k].var] = make.unflatten(at[loop], [outer.extent, size])
        over, reduction = tuple(axis for axis in shared if axis.is_reduction), definition.reduction
        if reduction:
            where = substitute(self._needed, values) if is_last else make.TRUE
            starts, counts = (make.ZERO,) * len(over), tuple(axis.extent for axis in over)
            reduction = replace(reduction, axes=over, starts=starts, extents=counts, where=where)
        plan.redefine(replace(definition, values=(substitute(partial, values),), reduction=reduction))
        plan.retired.update({leaf: self._origin for leaf in plan.leaves if leaf.is_reduction})
        plan.leaves, plan.relations, plan.marks = [*(x for x in plan.leaves if not x.is_reduction), *over], layout, {}
        return shared
