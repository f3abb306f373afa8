"""`pack`: a stage that holds what a reader reads, laid out by the reader's own loops."""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set
from dataclasses import replace

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.scoped import ScopedRewriter
from kernelgen._core.arith.simplify import Simplifier, simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Load, Op, Var, is_op
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.walk import always_evaluated, convert, loads, mentions, substitute, variables
from kernelgen._core.origin import Origin
from kernelgen._language.schedule import relations
from kernelgen._language.schedule.dataflow import loop_extents, new_outputs
from kernelgen._language.schedule.operands import depending, has_effects, is_indexing, largest_parts
from kernelgen._language.schedule.plan import Plan, refuse
from kernelgen._language.tensor.axis import Axis, data_axis
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.wording import listing


class Packing:
    """Works on the reader's definition in terms of its loops, and then of the new stage's axes."""

    def __init__(self, reader: Plan, definition: Definition, origin: Origin) -> None:
        self._reader, self._original, self._origin = reader, definition, origin
        self._simplify, self._extents = Simplifier(), loop_extents(reader, definition)
        self._counters = {axis: Var(axis.name, INDEX) for axis in reader.leaves}
        positions = relations.positions_from_leaves(reader.relations, self._extents, self._counters)
        self._values: dict[Var, Expr] = {axis.var: counter for axis, counter in self._counters.items()}
        for axis, (start, _) in definition.ranges.items():
            self._values[axis.var] = make.op("add", substitute(start, self._values), positions[axis])

        self._sizes = self._facts = definition.size_facts()
        fixed = [axis for axis in reader.leaves if is_invariant(self._extents[axis])]
        for axis in fixed:
            self._facts = self._facts.within(self._counters[axis], make.ZERO, self._extents[axis])
        tails = relations.tail_guards(reader.relations, self._extents, positions).values()
        guards = [*tails, *make.conjuncts(substitute(definition.domain, self._values))]
        self._guards = [self._simplify(guard, self._facts) for guard in guards if guard.is_pure]
        self._guards += [make.op("gt", self._extents[axis], 0) for axis in fixed]
        self._facts = self._facts.assume(make.all_of(self._guards))

        self._axes: list[Axis] = []
        # Where the reader is in each new dimension, and one of its counters in terms of each new axis.
        self._indices: list[Expr] = []
        self._solved: dict[Var, Expr] = {}
        self._has_gaps = False

    def add_dimension(self, index: Expr) -> None:
        """`index` is a loop's variable, or a sum of multiples of some, such as `2*y + dy`."""
        position = Poly.of(self._in_loops(convert(index, _unbounded)))
        loops = [axis for axis, counter in self._counters.items() if counter in position.atoms]
        loops = loops or [axis for axis in self._counters if mentions(index, {axis.var})][:1]
        steps = {axis: position.terms.get((self._counters[axis],), 1) for axis in loops}
        offset = position - Poly.sum(Poly.of(self._counters[a]) * n for a, n in steps.items() if position.atoms)
        unit = next((axis for axis in reversed(loops) if abs(steps[axis]) == 1), None)
        if unit is None or not is_invariant(offset.expr()) or not all(is_invariant(self._extents[a]) for a in loops):
            rule = f"{format_expr(index)} is not a loop of {self._reader.name} of fixed extent, or a sum of such loops."
            raise refuse(self._origin, rule, "In a sum, one loop must have the factor 1, as in 2*y + dy.")
        if taken := [a.name for a in loops if any(mentions(other, {self._counters[a]}) for other in self._indices)]:
            raise refuse(self._origin, f"{taken[0]} is given twice.")
        spans = {axis: (Poly.of(self._extents[axis]) - 1) * abs(step) for axis, step in steps.items()}
        position = Poly.sum(Poly.of(self._counters[a]) * n + (spans[a] if n < 0 else 0) for a, n in steps.items())
        extent = self._simplify(make.op("max", (Poly.sum(spans.values()) + 1).expr(), 0), self._sizes)
        axis, counter = data_axis(loops[0].name, extent), self._counters[unit]
        self._solved[counter] = ((Poly.of(axis.var) - position) * steps[unit] + counter).expr()
        self._axes.append(axis)
        self._indices.append(position.expr())
        self._has_gaps |= len(loops) > 1

    def copy(self, source: Buffer, name: str, is_alone: bool) -> Definition:
        """The new stage, which also takes over the arithmetic around the reads that needs no other loop."""
        inner = [self._in_loops(expr) for expr in self._original.inner_expressions]
        parts = largest_parts(inner, depending(inner, lambda index: not self._is_known(index)))
        parts = [part for part in parts if _reads_of([part], [source]) and not is_indexing(part)]
        if is_alone:
            parts = [*_reads_of(parts, [source])]
        if not parts:
            raise self._not_determined(source, inner)
        reduction = self._original.reduction
        is_certain = not self._has_gaps and (reduction is None or reduction.where is make.TRUE)
        certain = always_evaluated(inner, lambda node: node.is_pure) if is_certain else []
        if has_effects([part for part in parts if part not in certain]):
            rule = f"{self._reader.name} reads {source.name} only under a condition, at an index that must be checked."
            raise refuse(self._origin, rule, "Move the read to a te.compute of its own.")
        # A copy of weights stays the same for every batch, the empty one included, so it can be made once.
        own = variables(*map(self._in_axes, parts), *(end for axis in self._axes for end in (axis.var, axis.extent)))
        domain, facts = self._domain(None if has_effects(parts) else set(own))
        guard = ScopedRewriter(only_what_exists)
        values = tuple(guard(self._in_axes(part), facts) for part in parts)
        outputs = new_outputs(name, [value.dtype for value in values], self._axes)
        self._redirect(dict(zip(parts, outputs, strict=True)))
        return Definition(outputs, tuple(self._axes), values, None, self._origin._replace(action=name), domain)

    def recompute(self, producer: Definition, name: str) -> Definition:
        """The new stage, which computes what the reader reads of a stage in that stage's place."""
        inner = [self._in_loops(expr) for expr in self._original.inner_expressions]
        reads = _reads_of(inner, producer.outputs)
        if not reads or not all(map(self._is_known, reads[0].args)):
            raise self._not_determined(producer.outputs[0], inner)
        if any(read.args != reads[0].args for read in reads) or not all(index.is_pure for index in reads[0].args):
            rule = f"{self._reader.name} reads {reads[0].buffer.name} in several places, or where data says."
            raise refuse(self._origin, rule, "Leave recompute= out, to copy it.")
        indices = [self._in_axes(index) for index in reads[0].args]
        moved = producer.map(lambda e: substitute(e, {a.var: i for a, i in zip(producer.axes, indices, strict=True)}))
        domain, facts = self._domain()
        exists = make.all_of([*map(make.in_range, indices, producer.outputs[0].shape), moved.domain])
        outputs = new_outputs(name, [output.dtype for output in producer.outputs], self._axes)
        self._redirect({read: outputs[producer.outputs.index(read.buffer)] for read in reads})
        return replace(
            moved,
            outputs=outputs,
            axes=tuple(self._axes),
            origin=producer.origin._replace(action=name),
            domain=make.op("and", domain, self._simplify(exists, facts)),
        )

    def _in_loops(self, expr: Expr) -> Expr:
        return self._simplify(substitute(expr, self._values), self._facts)

    def _in_axes(self, expr: Expr) -> Expr:
        return self._simplify(substitute(expr, self._solved), self._sizes)

    def _is_known(self, index: Expr) -> bool:
        """Whether the new axes decide an index or a comparison."""
        return not mentions(self._in_axes(index), set(self._counters.values()))

    def _domain(self, relevant: Set[Var] | None = None) -> tuple[Expr, Facts]:
        """Which elements of the new stage the reader reaches, and what holds at those.

        A condition that mentions none of the `relevant` variables is left out.
        """
        facts = self._sizes
        for axis in self._axes:
            facts = facts.within(axis.var, make.ZERO, axis.extent)
        guards = [self._in_axes(guard) for guard in self._guards if self._is_known(guard)]
        domain = self._simplify(make.all_of(g for g in guards if relevant is None or mentions(g, relevant)), facts)
        return domain, facts.assume(domain)

    def _redirect(self, packed: dict[Expr, Buffer] | dict[Load, Buffer]) -> None:
        """Makes the reader read the new stage, in terms of its definition's axes again."""
        definition = self._original
        roots = {axis: make.op("sub", axis.var, start) for axis, (start, _) in definition.ranges.items()}
        positions = relations.positions_from_roots(self._reader.relations, self._extents, roots)
        back: dict[Expr, Expr] = {counter: positions[axis] for axis, counter in self._counters.items()}
        indices = [substitute(index, back) for index in self._indices]
        back.update({part: Load(buffer, indices) for part, buffer in packed.items()})
        facts = self._sizes
        for var, (start, stop) in definition.bounds.items():
            facts = facts.within(var, start, stop)
        inner = [self._simplify(substitute(self._in_loops(e), back), facts) for e in definition.inner_expressions]
        reduction = definition.reduction and replace(definition.reduction, where=inner.pop())
        self._reader.redefine(replace(definition, values=tuple(inner), reduction=reduction))

    def _not_determined(self, source: Buffer, inner: Sequence[Expr]) -> Exception:
        reader, reads = self._reader.name, _reads_of(inner, [source])
        if not reads:
            return refuse(self._origin, f"{reader} does not read {source.name} in its body.")
        used = variables(self._in_axes(reads[0]))
        missing = [axis.name for axis, counter in self._counters.items() if counter in used]
        if not missing:
            return refuse(self._origin, f"{reader} reads {source.name} only for an index.", "Pack what it indexes.")
        rule = f"What {reader} reads of {source.name} also depends on {listing(missing, 'and')}."
        return refuse(self._origin, rule, "Give a dimension to each loop that it depends on.")


def only_what_exists(node: Expr, facts: Facts) -> Expr:
    """For a `ScopedRewriter`: a read outside its buffer gives zero."""
    if not isinstance(node, Load):
        return node
    exists = simplify(make.all_of(map(make.in_range, node.args, node.buffer.shape)), facts)
    return make.select(exists, node, make.constant(0, node.dtype))


def _unbounded(node: Expr, args: list[Expr]) -> Expr:
    """Arithmetic on axes as values wraps, but here it only describes a layout."""
    if isinstance(node, Op) and is_op(node, "add", "sub", "mul", "neg") and all(arg.dtype.is_index for arg in args):
        return make.op(node.name, *args)
    if is_op(node, "cast") and args[0].dtype.is_index:
        return args[0]
    return make.cast(node, INDEX) if isinstance(node, Const | Var) and node.dtype.is_integer else node


def _reads_of(roots: Sequence[Expr], buffers: Collection[Buffer]) -> list[Load]:
    return [load for load in loads(*roots) if load.buffer in buffers]
