"""`tensorize` with a dot product: packs the factors of a sum of products into words of 32 bits, along one of its axes.

    C[i, j] = sum(int32(A[i, k]) * int32(B[k, j]))   ->   A.words[i, k] = word(A[i, 4*k], ..., A[i, 4*k + 3])
                                                          C[i, j] = sum(dot_uint8_int8(A.words[i, k], B.words[k, j]))

What is left is a contraction of 32-bit values like any other, so every primitive and rule applies to it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.scoped import ScopedRewriter
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import BFLOAT16, FLOAT32, INDEX, INT32, UINT32, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Load, Op, Var, int_value
from kernelgen._core.ir.operations import DOT_PRODUCTS, WORD, dot_name
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.walk import loads, mentions, substitute, variables
from kernelgen._core.origin import Origin
from kernelgen._core.target.instructions import BUILT_IN
from kernelgen._core.target.target import Target
from kernelgen._language.schedule.operands import NarrowFactor, Operand, find_factors, fitting_types
from kernelgen._language.schedule.packing import only_what_exists
from kernelgen._language.schedule.plan import Plan, refuse
from kernelgen._language.tensor.axis import Axis, data_axis
from kernelgen._language.tensor.definition import Definition, Reduction
from kernelgen._language.tensor.producers import new_buffer
from kernelgen._language.tensor.wording import listing, shown

# The bits of 2**-56 as a bfloat16. Products of factors no smaller, and sums of those, are whole multiples of 2**-126,
# so none is subnormal.
_LEAST_SAFE_BITS = (127 - 56) << 7


def word_types(name: object, origin: Origin) -> list[tuple[DType, DType]] | None:
    """The types that the two factors may have in a dot product of that name. None for a warp's instruction."""
    target = Target.current()
    instructions = {each.name: each for each in (target.kind.instructions if target else BUILT_IN)}
    if not isinstance(name, str) or name not in (*DOT_PRODUCTS, *instructions):
        names = listing([*DOT_PRODUCTS, *instructions])
        rule = f"{shown(name, opens=True)} is not a tensor intrinsic."
        raise refuse(origin, rule, f"Make one with te.decl_tensor_intrin, or name an instruction: {names}.")
    if name in DOT_PRODUCTS:
        return [DOT_PRODUCTS[name]]
    left, right, _ = instructions[name].dtypes
    return [(left, right), (right, left)] if instructions[name].is_dot_product else None


def packable_axes(definition: Definition) -> list[Axis]:
    where = definition.reduction.where if definition.reduction else make.TRUE
    return [axis for axis in definition.reduction_axes if not mentions(where, {axis.var})]


class Words:
    def __init__(self, plan: Plan, plans: list[Plan], axis: Axis, name: Callable[[str], str], origin: Origin) -> None:
        self._plan, self._plans, self._axis, self._name, self._origin = plan, plans, axis, name, origin
        self._definition = plan.computed(origin)
        self._added: list[Plan] = []

    def restated(self, orders: Sequence[tuple[DType, DType]]) -> list[Plan]:
        """Redefines the stage, with the types that need the fewest offsets. Gives the new stages, producers first."""
        name, factors = self._plan.name, find_factors(self._plan, self._plans)
        if isinstance(factors, str):
            raise refuse(self._origin, f"{name} cannot be made of dot products, because {factors}.")
        if self._axis not in packable_axes(self._definition):
            rule = f"{self._axis.name} must be in s[{name}].op.reduce_axis, and no where= may test it."
            raise refuse(self._origin, rule, "Split it afterwards.")
        if not (fitting := [pair for pair in fitting_types(factors, orders[0]) if pair in orders]):
            values = " and ".join(format_expr(factor.value) for factor in factors)
            raise refuse(self._origin, f"{orders[0][0]} and {orders[0][1]} do not hold every value of {values}.")
        self._restate(
            factors, min(fitting, key=lambda pair: sum(map(bool, map(NarrowFactor.offset_in, factors, pair))))
        )
        return self._added

    def _restate(self, factors: Sequence[NarrowFactor], dtypes: Sequence[DType]) -> None:
        definition, old, reduction = self._definition, self._axis, self._definition.reduction
        assert reduction is not None
        offsets = [factor.offset_in(dtype) or 0 for factor, dtype in zip(factors, dtypes, strict=True)]
        depth = 32 // max(dtype.bits for dtype in dtypes)
        count = make.ceildiv(self._extent(old), depth)
        axis = replace(data_axis(old.name, simplify(count, definition.size_facts())), kind="reduction")
        rows = [(axis, make.ZERO, axis.extent) if a is old else (a, *definition.ranges[a]) for a in reduction.axes]
        axes, starts, extents = zip(*rows, strict=True)
        total = FLOAT32 if dtypes[0].is_float else INT32
        init = tuple(make.cast(first, total) for first in reduction.init)
        summed = Reduction(_combiner("sum", "add", 0, total), axes, starts, extents, reduction.where, init)
        sides = zip(("left", "right"), factors, dtypes, offsets, strict=True)
        words = [
            self._words(side, factor.value, dtype.with_lanes(depth), offset, axis)
            for side, factor, dtype, offset in sides
        ]

        # (a + x) * (b + y) has three terms besides a * b.
        extras = []
        if all(offsets):
            terms = make.op("min", make.op("sub", self._extent(old), make.op("mul", axis.var, depth)), depth)
            count = self._sums(self._name("terms"), make.cast(terms, INT32), summed)
            extras.append(make.op("mul", count, offsets[0] * offsets[1]))
        for side in (side for side in (0, 1) if offsets[1 - side]):
            ones = _repeated(1, dtypes[1 - side].with_lanes(depth))
            term = Op(dot_name(*dtypes), INT32, *(words[side] if each == side else ones for each in (0, 1)))
            extras.append(
                make.op("mul", self._sums(f"{words[side].buffer.name}.sums", term, summed), offsets[1 - side])
            )
        for extra in extras:
            summed = replace(summed, init=(make.op("add", *summed.init, extra) if summed.init else extra,))

        checks = []
        if dtypes[0] == BFLOAT16:
            checks.append(make.op("ge", make.op("min", *map(self._least, words)), _LEAST_SAFE_BITS - 1))
        value = Op(dot_name(*dtypes), total, *words, *checks)
        self._plan.redefine(replace(definition, values=(value,), reduction=summed))
        self._plan.leaves[self._plan.leaves.index(old)] = axis
        self._plan.retired[old] = self._origin
        if old in self._plan.marks:
            self._plan.marks[axis] = self._plan.marks.pop(old)

    def _extent(self, axis: Axis) -> Expr:
        return simplify(make.op("max", self._definition.ranges[axis][1], 0), self._definition.size_facts())

    def _words(self, side: str, value: Expr, held: DType, offset: int, counter: Axis) -> Load:
        """Gives the reader's read of a new stage, each of whose words has the lanes of `held`."""
        value, dimensions = self._dimensions(value, counter)
        facts, (start, _) = self._definition.size_facts(), self._definition.ranges[self._axis]
        for axis in dimensions:
            facts = facts.within(axis.var, make.ZERO, axis.extent)
        [own] = (axis for axis, index in dimensions.items() if index is counter.var)
        # Flipping the signs of whole words is cheaper than moving each element.
        dtype, depth, flips = held.scalar, held.lanes, offset % 256 == 128 and held.bits == 8
        elements = []
        for position in (make.op("add", make.op("mul", own.var, depth), k) for k in range(depth)):
            element = substitute(value, {self._axis.var: make.op("add", start, position)})
            is_inside = make.op("lt", position, self._extent(self._axis))
            if offset and not flips:
                element = make.op("sub", make.cast(element, INT32), offset)
            element = make.select(is_inside, make.cast(element, dtype), make.constant(offset * flips, dtype))
            elements.append(make.reinterpret(element, DType("uint", 16)) if dtype.is_float else element)
        word = ScopedRewriter(only_what_exists)(
            simplify(Op(WORD, DType("uint", 8 * held.itemsize), *elements), facts), facts
        )
        word = make.op("bit_xor", word, _repeated(0x80, held)) if flips else word
        # The words lie as the elements do, so that nothing is transposed before it is a word.
        places = {var: place for place, index in enumerate(self._stored_at(elements[0])) for var in variables(index)}
        ordered = sorted(dimensions, key=lambda axis: places.get(axis.var, -1))
        return self._add(self._name(side), {axis: dimensions[axis] for axis in ordered}, word, None)

    def _stored_at(self, value: Expr) -> Sequence[Expr]:
        """The indices of its main read, behind any stages that only convert or rearrange."""
        reads = Operand(value, True).reads
        for plan in reversed(self._plans):
            if reads and reads[0].buffer in plan.outputs and (view := plan.definition) and not view.reduction:
                indices = {axis.var: index for axis, index in zip(view.axes, reads[0].args, strict=True)}
                value = substitute(view.values[plan.outputs.index(reads[0].buffer)], indices)
                reads = Operand(value, True).reads or reads
        return reads[0].args if reads else ()

    def _dimensions(self, value: Expr, counter: Axis) -> tuple[Expr, dict[Axis, Expr]]:
        """The value in terms of new axes, and the reader's index on each. Windows go on overlapping."""
        ranges, packed, reads = self._definition.ranges, self._axis.var, loads(value)
        own = {axis.var: axis for axis in ranges}
        dimensions: dict[Axis, Expr] = {}
        values: dict[Expr, Expr] = {}

        def dimension(name: str, extent: Expr, index: Expr) -> Expr:
            dimensions[axis := data_axis(name, extent)] = index
            return axis.var

        def by_axes(expr: Expr) -> Expr:
            # The packed axis comes last of those in one index, where its words lie side by side.
            for var in sorted((v for v in variables(expr) if v in own and v not in values), key=lambda v: v is packed):
                if var is packed:
                    values[var] = var
                    dimension(counter.name, counter.extent, counter.var)
                else:
                    start = ranges[own[var]][0]
                    position = dimension(var.name, self._extent(own[var]), make.op("sub", var, start))
                    values[var] = make.op("add", start, position)
            return substitute(expr, values)

        def by_shape(index: Expr, size: Expr) -> Expr:
            used, depth = [var for var in variables(index) if var in own], int_value(ranges[self._axis][1])
            if len(used) > 1 and packed not in used:
                return dimension(used[0].name, size, index)
            # The channels of one group of a convolution.
            rest = Poly.of(index) - packed
            is_added = len(used) > 1 and not mentions(rest.expr(), {packed}) and ranges[self._axis][0] is make.ZERO
            if is_added and depth and not any(step % depth for step in rest.terms.values()):
                which = simplify(make.op("floordiv", rest.expr(), depth))
                group = dimension("group", simplify(make.ceildiv(size, depth)), which)
                return make.op("add", make.op("mul", group, depth), by_axes(packed))
            return by_axes(index)

        holes: dict[Expr, Expr] = {read: Var("element", read.dtype) for read in reads}
        if len(reads) == 1 and not value.has_branch and not mentions(substitute(value, holes), set(own)):
            holes[reads[0]] = Load(reads[0].buffer, list(map(by_shape, reads[0].args, reads[0].buffer.shape)))
            value = substitute(value, holes)
        else:
            for index in (index for read in reads for index in read.args):
                by_axes(index)
            value = by_axes(value)
        by_axes(packed)
        return value, dimensions

    def _sums(self, name: str, term: Expr, summed: Reduction) -> Load:
        """One for all the results that would add up the same terms."""
        used = variables(term, summed.where)
        axes = {data_axis(axis.name, axis.extent): axis.var for axis in self._definition.axes if axis.var in used}
        own = {var: axis.var for axis, var in axes.items()}
        reduction = replace(summed, where=substitute(summed.where, own), init=())
        return self._add(name, dict(axes), substitute(term, own), reduction)

    def _least(self, read: Load) -> Load:
        """One less than the bits of the least magnitude in some words, zero apart."""
        axes = tuple(replace(data_axis(f"k{k}", size), kind="reduction") for k, size in enumerate(read.buffer.shape))
        word = Load(read.buffer, [axis.var for axis in axes])
        halves = (make.op("sub", make.op("bit_and", half, 0x7FFF), 1) for half in (word, make.op("shr", word, 16)))
        reduction = Reduction(
            _combiner("min", "min", 2**32 - 1, UINT32), axes, (make.ZERO,) * len(axes), read.buffer.shape
        )
        return self._add(f"{read.buffer.name}.least", {}, make.op("min", *halves), reduction)

    def _add(self, name: str, dimensions: dict[Axis, Expr], value: Expr, reduction: Reduction | None) -> Load:
        output = new_buffer(name, value.dtype, [axis.extent for axis in dimensions])
        origin = self._definition.origin._replace(action=name)
        self._added.append(Plan.derived(name, Definition((output,), tuple(dimensions), (value,), reduction, origin)))
        return Load(output, [make.cast(index, INDEX) for index in dimensions.values()])


def _combiner(name: str, operation: str, identity: int, dtype: DType) -> Combiner:
    a, b = Var("a", dtype), Var("b", dtype)
    return Combiner(name, (a,), (b,), (make.op(operation, a, b),), (make.constant(identity, dtype),))


def _repeated(element: int, held: DType) -> Expr:
    return make.constant(sum(element << held.bits * k for k in range(held.lanes)), DType("uint", 8 * held.itemsize))
