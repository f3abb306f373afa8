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
from kernelgen._core.dtype import BFLOAT16, INDEX, INT32, UINT32, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Load, Op, Var, int_value
from kernelgen._core.ir.operations import DOT_PRODUCTS, WORD, dot_name
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.walk import loads, mentions, substitute, variables
from kernelgen._core.origin import Origin
from kernelgen._core.target.instructions import BUILT_IN
from kernelgen._core.target.target import Target
from kernelgen._language.schedule.operands import Factor, find_factors, fitting_types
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


class Words:
    def __init__(self, plan: Plan, axis: Axis, name: Callable[[str], str], origin: Origin) -> None:
        self._plan, self._axis, self._name, self._origin = plan, axis, name, origin
        self._definition = plan.computed(origin)
        self._added: list[Plan] = []

    def restated(self, plans: Sequence[Plan], orders: Sequence[tuple[DType, DType]]) -> list[Plan]:
        """Redefines the stage, with the types that need the fewest offsets. Gives the new stages, producers first."""
        name, factors = self._plan.name, find_factors(self._plan, plans)
        if isinstance(factors, str):
            raise refuse(self._origin, f"{name} cannot be made of dot products, because {factors}.")
        if self._axis not in self._definition.reduction_axes:
            raise refuse(self._origin, f"{self._axis.name} is not in s[{name}].op.reduce_axis.", "Split it afterwards.")
        if not (fitting := [pair for pair in fitting_types(factors, orders[0]) if pair in orders]):
            values = " and ".join(format_expr(factor.value) for factor in factors)
            raise refuse(self._origin, f"{orders[0][0]} and {orders[0][1]} do not hold every value of {values}.")
        self._restate(factors, min(fitting, key=lambda pair: sum(map(bool, map(Factor.offset_in, factors, pair)))))
        return self._added

    def _restate(self, factors: Sequence[Factor], dtypes: Sequence[DType]) -> None:
        definition, old, reduction = self._definition, self._axis, self._definition.reduction
        assert reduction is not None
        offsets = [factor.offset_in(dtype) or 0 for factor, dtype in zip(factors, dtypes, strict=True)]
        count = make.ceildiv(self._extent(old), 32 // dtypes[0].bits)
        axis = replace(data_axis(old.name, simplify(count, definition.size_facts())), kind="reduction")
        rows = [(axis, make.ZERO, axis.extent) if a is old else (a, *definition.ranges[a]) for a in reduction.axes]
        axes, starts, extents = zip(*rows, strict=True)
        summed = replace(reduction, axes=axes, starts=starts, extents=extents)
        sides = zip(("left", "right"), factors, dtypes, offsets, strict=True)
        words = [self._words(side, factor.value, dtype, offset, axis) for side, factor, dtype, offset in sides]

        # (a + x) * (b + y) has three terms besides a * b.
        terms = make.cast(make.product(map(self._extent, reduction.axes)), INT32)
        extras = [make.op("mul", terms, offsets[0] * offsets[1])] if all(offsets) else []
        for side in (side for side in (0, 1) if offsets[1 - side]):
            ones = make.constant(sum(1 << bit for bit in range(0, 32, dtypes[0].bits)), UINT32)
            term = Op(dot_name(*dtypes), INT32, *(words[side] if each == side else ones for each in (0, 1)))
            extras.append(make.op("mul", self._sums(words[side], term, summed), offsets[1 - side]))
        for extra in extras:
            summed = replace(summed, init=(make.op("add", *summed.init, extra) if summed.init else extra,))

        checks = []
        if dtypes[0] == BFLOAT16:
            checks.append(make.op("ge", make.op("min", *map(self._least, words)), _LEAST_SAFE_BITS - 1))
        value = Op(dot_name(*dtypes), definition.values[0].dtype, *words, *checks)
        self._plan.redefine(replace(definition, values=(value,), reduction=summed))
        self._plan.leaves[self._plan.leaves.index(old)] = axis
        self._plan.retired[old] = self._origin
        if old in self._plan.marks:
            self._plan.marks[axis] = self._plan.marks.pop(old)

    def _extent(self, axis: Axis) -> Expr:
        return simplify(make.op("max", self._definition.ranges[axis][1], 0), self._definition.size_facts())

    def _words(self, side: str, value: Expr, dtype: DType, offset: int, counter: Axis) -> Load:
        """Gives the reader's read of a new stage."""
        value, dimensions = self._dimensions(value, counter)
        facts, (start, _) = self._definition.size_facts(), self._definition.ranges[self._axis]
        for axis in dimensions:
            facts = facts.within(axis.var, make.ZERO, axis.extent)
        [own] = (axis for axis, index in dimensions.items() if index is counter.var)
        # Flipping the signs of whole words is cheaper than moving each element.
        depth, flips = 32 // dtype.bits, offset % 256 == 128 and dtype.bits == 8
        elements = []
        for position in (make.op("add", make.op("mul", own.var, depth), k) for k in range(depth)):
            element = substitute(value, {self._axis.var: make.op("add", start, position)})
            is_inside = make.op("lt", position, self._extent(self._axis))
            if offset and not flips:
                element = make.op("sub", make.cast(element, INT32), offset)
            element = make.select(is_inside, make.cast(element, dtype), make.constant(offset * flips, dtype))
            elements.append(make.reinterpret(element, DType("uint", 16)) if dtype.is_float else element)
        word = ScopedRewriter(only_what_exists)(simplify(Op(WORD, UINT32, *elements), facts), facts)
        word = make.op("bit_xor", word, 0x80808080) if flips else word
        return self._add(self._name(side), dimensions, word, None)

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

    def _sums(self, read: Load, term: Expr, summed: Reduction) -> Load:
        """Of one side's elements, for each result that it has a part in."""
        kept = [axis for axis in self._definition.axes if mentions(read, {axis.var})]
        axes = {data_axis(axis.name, axis.extent): axis.var for axis in kept}
        term = substitute(term, {var: axis.var for axis, var in axes.items()})
        return self._add(f"{read.buffer.name}.sums", dict(axes), term, replace(summed, init=()))

    def _least(self, read: Load) -> Load:
        """One less than the bits of the least magnitude in some words, zero apart."""
        axes = tuple(replace(data_axis(f"k{k}", size), kind="reduction") for k, size in enumerate(read.buffer.shape))
        word, a, b = Load(read.buffer, [axis.var for axis in axes]), Var("a", UINT32), Var("b", UINT32)
        halves = (make.op("sub", make.op("bit_and", half, 0x7FFF), 1) for half in (word, make.op("shr", word, 16)))
        least = Combiner("min", (a,), (b,), (make.op("min", a, b),), (make.constant(2**32 - 1, UINT32),))
        reduction = Reduction(least, axes, (make.ZERO,) * len(axes), read.buffer.shape)
        return self._add(f"{read.buffer.name}.least", {}, make.op("min", *halves), reduction)

    def _add(self, name: str, dimensions: dict[Axis, Expr], value: Expr, reduction: Reduction | None) -> Load:
        output = new_buffer(name, value.dtype, [axis.extent for axis in dimensions])
        origin = self._definition.origin._replace(action=name)
        self._added.append(Plan.derived(name, Definition((output,), tuple(dimensions), (value,), reduction, origin)))
        return Load(output, [make.cast(index, INDEX) for index in dimensions.values()])
