"""Replaces the inner loops of a stage by a tensor intrinsic, once it is shown to compute the same.

The loops must cover a whole box with the intrinsic's extents, the two expressions must be equal but
for which tensors they read, and each of the intrinsic's tensors must be a strided tile of one of the
stage's. The intrinsic's own code is trusted to do what it declares.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kernelgen._compiler.lower.bounds import KernelBounds, StageBounds
from kernelgen._compiler.lower.fusable import marked_body
from kernelgen._compiler.lower.imperative import check_is_self_contained
from kernelgen._compiler.lower.nest import Nest, combined, wrap
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import guarded
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Load, Op, Var, int_value
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.stmt import Body, If
from kernelgen._core.ir.walk import mentions, relocate, substitute, substitute_in, variables
from kernelgen._language.schedule.plan import refuse
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.definition import Reduction
from kernelgen._language.tensor.producers import Code
from kernelgen._language.tensor.views import bind_variable, compact_strides

_COMMUTATIVE = ("add", "mul", "min", "max", "bit_and", "bit_or", "bit_xor", "eq", "ne")
# The loads of the intrinsic's expression, each with the load of the stage's that it stands for.
_Pairs = list[tuple[Expr, Expr]]


class TensorizedNest(Nest):
    def __init__(self, bounds: StageBounds, kernel: KernelBounds, attached: Mapping[int, Body]) -> None:
        plan = bounds.site.plan
        assert plan.intrinsic is not None
        self._request, self._intrinsic = plan.intrinsic, plan.intrinsic.what
        self._depth = plan.leaves.index(plan.leaf(plan.intrinsic.axis.public, plan.intrinsic.origin))
        self._slot = bounds.slot_at(self._depth)
        super().__init__(bounds, kernel, attached, innermost_slot=self._slot)
        self._inner = {loop.var: loop.extent for loop in bounds.loops[self._slot :]}
        # What the intrinsic's sizes, strides, offsets and scalars are here.
        self._values: dict[Expr, Expr] = {}
        self._tiles: dict[Buffer, tuple[Buffer, Expr]] = {}

    def build(self) -> Body:
        if self._is_padded and self._in_tensor:
            raise self._mismatch(
                "Its tiles overhang the tensor, and an attached stage reads them.", "Use factors that divide."
            )
        return super().build()

    def _mismatch(self, *lines: str) -> Exception:
        return refuse(
            self._request.origin,
            f"{self._intrinsic.name} does not match the loops from {self._request.axis.name} inward.",
            *lines,
        )

    def _loop_nest(self) -> Body:
        self._check_loops()
        self._match()
        loops = [loop for loop in self._loops if loop.var not in self._inner]
        first = next((k for k, loop in enumerate(loops) if loop.is_reduction), len(loops))
        body, reset, update = self._intrinsic.body, self._intrinsic.reset, self._intrinsic.update
        in_tensor = make.all_of([*self._in_storage, *self._in_tensor])
        in_reduction = make.all_of([in_tensor, *self._in_reduction])
        if first == len(loops) and body is not None:
            return wrap(loops, self._run(body, in_reduction), self._attached)
        if update is None or (reset is None and body is None):
            raise self._mismatch("Reduction loops remain outside it, so its function must give (body, reset, update).")
        if any(b.dtype != value.dtype for b, value in zip(self._buffers, self._definition.values, strict=True)):
            raise self._mismatch(
                "Its partial sums would be rounded to 16 bits. Reduce in float32, and cast in a later stage."
            )
        start: Body = ()
        step = self._run(update, in_reduction)
        if reset is not None:
            start = wrap([loop for loop in loops[first:] if not loop.is_reduction], self._run(reset, in_tensor))
        elif body is not None and (reduction := self._definition.reduction):
            # An empty reduction has no first part, in which the intrinsic would start it.
            is_empty = make.any_of(make.op("le", extent, 0) for extent in reduction.extents)
            identity = guarded(make.op("and", in_tensor, is_empty), self._write(reduction.combiner.identities))
            start = wrap([loop for loop in self._loops[first:] if not loop.is_reduction], identity)
            is_first = make.all_of(make.op("eq", loop.var, 0) for loop in loops if loop.is_reduction)
            step = (If(is_first, self._run(body, in_reduction), step),)
        return wrap(loops[:first], (*start, *wrap(loops[first:], step, self._attached, first)), self._attached)

    def _run(self, code: Code, condition: Expr) -> Body:
        def address(memory: Buffer, indices: Sequence[Expr]) -> list[Expr]:
            storage, offset = self._tiles[memory]
            return make.unflatten(make.op("add", offset, indices[0]), storage.shape)

        storage = {memory: buffer for memory, (buffer, _) in self._tiles.items()}
        body = relocate(substitute_in(marked_body(code.body), self._values), storage, address)
        check_is_self_contained(body, self._request.origin)
        # A guard, even one that always holds, keeps barriers out of the intrinsic's code.
        return (If(substitute(condition, dict.fromkeys(self._inner, make.ZERO)), body),)

    def _check_loops(self) -> None:
        site, reduction = self._bounds.site, self._definition.reduction
        if any(slot > self._slot for slot in self._attached):
            raise self._mismatch("Another stage is attached to one of those loops. Attach it further out.")
        if self._bounds.reduced_threads or any(
            site.marks[a].tag for a in site.plan.leaves[self._depth :] if a in site.marks
        ):
            raise self._mismatch("One of those loops, or a reduction axis, is bound to threads.")
        if reduction and reduction.init:
            raise self._mismatch("The stage's reduction has an init, which an intrinsic cannot add.")
        guards = [*self._in_storage, *self._in_tensor, *self._in_reduction]
        around = make.all_of(guard for guard in guards if not mentions(guard, self._inner))
        outer = self._bounds.facts.assume(self._kernel.simplify(around, self._bounds.facts))
        never_runs = any(loop.extent is make.ZERO for loop in self._loops)
        for guard in [] if never_runs else guards:
            if mentions(guard, self._inner) and not isinstance(left := self._kernel.simplify(guard, outer), Const):
                raise self._mismatch(
                    f"Some tiles are partial: they need the guard `{format_expr(left)}`.",
                    "Use a factor that divides the axis, or pad it.",
                )
        self._known = outer

    def _match(self) -> None:
        """Fills in `_values` and `_tiles`."""
        declared, definition = self._intrinsic.definition, self._bounds.site.definition
        points = self._axis_values()
        own = definition.map(lambda e: self._kernel.simplify(self._to_storage(substitute(e, points)), self._known))
        unit_axes = {axis.var: make.ZERO for axis, (_, extent) in declared.ranges.items() if extent is make.ONE}
        pattern = declared.map(lambda expr: self._kernel.simplify(substitute(expr, unit_axes), self._known))
        if len(own.values) != len(pattern.values) or not _same_combiner(own.reduction, pattern.reduction):
            raise self._mismatch("They do not reduce in the same way, or have different numbers of outputs.")
        pairs: _Pairs = []
        for expected, actual in zip(pattern.inner_expressions, own.inner_expressions, strict=True):
            if (found := self._unify(expected, actual)) is None:
                raise self._mismatch(
                    f"It computes `{format_expr(expected)}` of {expected.dtype}, "
                    f"but they compute `{format_expr(actual)}` of {actual.dtype}."
                )
            pairs += found
        element = self._bounds.address([points[axis.var] for axis in definition.axes])
        written = [substitute(axis.var, unit_axes) for axis in declared.axes]
        for output, storage in zip(declared.outputs, self._buffers, strict=True):
            pairs.append(
                (Load(output, written), Load(storage, [self._kernel.simplify(i, self._known) for i in element]))
            )
        for tensor in self._intrinsic.views:
            self._place(
                tensor, [(a, b) for a, b in pairs if isinstance(a, Load) and isinstance(b, Load) and a.buffer is tensor]
            )
        for scalar, value in pairs:
            if isinstance(scalar, Var) and self._values.setdefault(scalar, value) is not value:
                raise self._mismatch(f"Its scalar {scalar.name} would have two values.")

    def _axis_values(self) -> dict[Var, Expr]:
        """The value of each of the stage's axes, in terms of the outer loops and the intrinsic's axes."""
        varying = dict(self._inner)
        values, facts = self._bounds.values_while(varying)
        bases, spans = {}, list[tuple[Axis, int]]()
        for axis in self._bounds.site.definition.ranges:
            value = Poly.of(self._kernel.simplify(values[axis.var], facts))
            moving, base = value.partition(lambda monomial: any(mentions(atom, varying) for atom in monomial))
            bases[axis.var], extent = base.expr(), 1
            for monomial, stride in sorted(moving.terms.items(), key=lambda term: term[1]):
                count = int_value(varying.get(monomial[0], monomial[0])) if isinstance(monomial[0], Var) else None
                if len(monomial) > 1 or stride != extent or count is None:
                    raise self._mismatch(f"They do not cover a fixed number of consecutive values of {axis.name}.")
                extent *= count
            spans += [(axis, extent)] * (extent > 1)
        wanted = [(axis, *ends) for axis, ends in self._intrinsic.definition.ranges.items() if ends[1] is not make.ONE]
        if [axis.kind for axis, _ in spans] != [axis.kind for axis, _, _ in wanted] or not all(
            bind_variable(extent, make.index(count), self._values)
            for (_, count), (_, _, extent) in zip(spans, wanted, strict=True)
        ):
            theirs = ", ".join(f"{axis.name}: {format_expr(extent)}" for axis, _, extent in wanted)
            raise self._mismatch(
                f"Its axes are ({theirs}), but they cover ({', '.join(f'{a.name}: {n}' for a, n in spans)})."
            )
        for (axis, count), (other, start, _) in zip(spans, wanted, strict=True):
            self._known = self._known.within(other.var, start, make.op("add", start, count))
            bases[axis.var] = make.op("add", bases[axis.var], make.op("sub", other.var, start))
        self._axes = {other.var for other, _, _ in wanted}
        return bases

    def _unify(self, expected: Expr, actual: Expr) -> _Pairs | None:
        if expected.dtype != actual.dtype:
            return None
        if isinstance(expected, Load):
            return [(expected, actual)] if isinstance(actual, Load) else None
        if isinstance(expected, Var) and expected.is_from_host:
            return [(expected, actual)] if actual.is_pure and not mentions(actual, self._axes) else None
        if not isinstance(expected, Op) or not isinstance(actual, Op) or expected.name != actual.name:
            return [] if expected is actual else None
        orders = [actual.args, actual.args[::-1]] if expected.name in _COMMUTATIVE else [actual.args]
        matches = []
        for order in orders if len(expected.args) == len(actual.args) else []:
            parts = [self._unify(a, b) for a, b in zip(expected.args, order, strict=True)]
            if all(part is not None for part in parts):
                matches.append([pair for part in parts for pair in part or ()])
        return next(
            (m for m in matches if all(self._axes_in(a) == self._axes_in(b) for a, b in m)), next(iter(matches), None)
        )

    def _axes_in(self, expr: Expr) -> set[Var]:
        return self._axes.intersection(variables(expr))

    def _place(self, tensor: Buffer, pairs: Sequence[tuple[Load, Load]]) -> None:
        """Finds the tile of a stage's buffer that one of the intrinsic's tensors is."""
        view, storage = self._intrinsic.views[tensor], pairs[0][1].buffer
        extents = [substitute(extent, self._values) for extent in tensor.shape]
        positions = [
            (mine.args, Poly.of(self._kernel.simplify(make.flatten(theirs.args, theirs.buffer.shape), self._known)))
            for mine, theirs in pairs
        ]
        # A dimension that no axis runs along is taken to be the storage's own, counting from the last.
        usual = [*compact_strides(extents), *compact_strides(storage.shape)][-len(extents) or None :]
        strides = [self._stride(d, positions) or stride for d, stride in zip(range(len(extents)), usual, strict=False)]
        corners = {
            (position - Poly.sum(Poly.of(i) * stride for i, stride in zip(indices, strides, strict=True))).expr()
            for indices, position in positions
        }
        offset = corners.pop()
        is_same_buffer = all(theirs.buffer is storage for _, theirs in pairs) and storage.dtype == tensor.dtype
        if (
            corners
            or not is_same_buffer
            or not all(e.is_pure and not mentions(e, self._axes) for e in (offset, *strides))
        ):
            raise self._mismatch(
                f"It uses {format_expr(pairs[0][0])} where they use {format_expr(pairs[0][1])}, "
                "which is not a tile of that form."
            )
        if mismatch := view.bind(extents, strides, offset, self._values):
            raise self._mismatch(f"{mismatch}.", "Declare its strides as te.var, or cache the tile.")
        if self._kernel.simplify(make.op("floormod", offset, view.offset_factor), self._known) is not make.ZERO:
            raise self._mismatch(
                f"The tile of {storage.name} starts at {format_expr(offset)}, "
                "which is no multiple of its offset_factor."
            )
        self._tiles[view.memory] = storage, offset

    def _stride(self, dimension: int, positions: Sequence[tuple[Sequence[Expr], Poly]]) -> Expr | None:
        """How far the position in storage moves with an axis that only this dimension's index uses."""
        for indices, position in positions:
            others = variables(*indices[:dimension], *indices[dimension + 1 :])
            for var in variables(indices[dimension]):
                step = Poly.of(indices[dimension]).split(var)[0]
                if var in self._axes and var not in others and step.constant:
                    return position.split(var)[0].divide(step)[0].expr()
        return None


def _same_combiner(a: Reduction | None, b: Reduction | None) -> bool:
    if a is None or b is None:
        return a is b
    mine, theirs = a.combiner, b.combiner
    if mine.identities != theirs.identities:
        return False
    return combined(theirs, mine.left, mine.right) == list(mine.results)
