"""Chooses the contractions of narrow types that run on dot instructions, and the instruction and axis of each."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set

from kernelgen._auto import costs
from kernelgen._auto.analysis.plans import open_plans
from kernelgen._auto.analysis.sizes import Sizes, ceildiv
from kernelgen._auto.cpu.stored import as_stored
from kernelgen._core.dtype import UINT8, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, int_value, is_op
from kernelgen._core.ir.operations import dot_name
from kernelgen._core.ir.walk import mentions, postorder, substitute, variables
from kernelgen._core.target.capabilities import Capabilities
from kernelgen._language.schedule.operands import NarrowFactor, find_factors, fitting_types
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.schedule import Schedule, planning_of
from kernelgen._language.schedule.words import packable_axes
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.tensor import tensor_of


def use_dot_products(s: Schedule, sizes: Sizes, capabilities: Capabilities, constants: Set[Buffer]) -> dict[Plan, bool]:
    """Gives the stages of words and of their sums, and whether each follows from constants alone."""
    plans, added, fixed = planning_of(s).plans, list[Plan](), set(constants)
    if not capabilities.instructions or any(isinstance(plan.producer, Recurrence) for plan in plans):
        return {}

    def note_constants() -> None:
        for plan in plans:
            if plan.definition and plan.inputs and fixed.issuperset(plan.inputs):
                fixed.update(plan.outputs)

    note_constants()
    for plan in list(open_plans(s)):
        factors = find_factors(plan, plans)
        if isinstance(factors, str) or not (choice := _NarrowSum(plan, factors, sizes, fixed).choice(capabilities)):
            continue
        if not (choice[1][0].is_float and any(_dwarfs_the_arguments(factor, plans) for factor in factors)):
            _store_windows(s, plan, factors)
            before = set(plans)
            s[tensor_of(plan.outputs[0])].tensorize(choice[0].public, dot_name(*choice[1]))
            added += [each for each in plans if each not in before]
    note_constants()
    return {plan: plan.outputs[0] in fixed for plan in added}


def _store_windows(s: Schedule, plan: Plan, factors: tuple[NarrowFactor, NarrowFactor]) -> None:
    """A padding that is spelled in the sum itself gets a stage, whose words can keep its shape."""
    for factor, other in (factors, factors[::-1]):
        assert plan.definition is not None
        is_padded = factor.value.has_branch and len(factor.reads) == 1 and factor.buffers.isdisjoint(other.buffers)
        if is_padded and (dimensions := as_stored(factor, plan.definition)):
            s.pack(tensor_of(factor.reads[0].buffer), "global", tensor_of(plan.outputs[0]), dimensions, role="stored")


def _narrowest(factor: NarrowFactor, dtype: DType) -> DType:
    return next((each for each in (DType("int", 8), UINT8) if dtype.bits > 8 and factor.offset_in(each) == 0), dtype)


def _dwarfs_the_arguments(factor: NarrowFactor, plans: Sequence[Plan]) -> bool:
    """As the weights of attention do, which would never be stored whole but for the test of their magnitudes."""
    arguments = [buffer for plan in plans if plan.is_input or plan.is_output for buffer in plan.outputs]
    unknown = variables(*(size for buffer in arguments for size in buffer.shape))
    sizes = Sizes(dict.fromkeys(unknown, costs.LARGE_SIZE))
    return sum(map(sizes.elements, factor.buffers)) > costs.MAX_STORED_FACTOR * sum(map(sizes.elements, arguments))


class _NarrowSum:
    def __init__(
        self, plan: Plan, factors: tuple[NarrowFactor, NarrowFactor], sizes: Sizes, constants: Set[Buffer]
    ) -> None:
        assert plan.definition is not None
        self._definition, self._factors = plan.definition, factors
        self._extents = {axis: sizes(extent) for axis, (_, extent) in plan.definition.ranges.items()}
        self._is_constant = [factor.buffers <= constants for factor in factors]
        self._reuse = [math.prod(self._repeats(f, axis) for axis in plan.definition.axes) for f in factors]

    def _repeats(self, factor: NarrowFactor, axis: Axis) -> int:
        """How many results along an axis share an element of a factor: all, or the filters of one group."""
        if not factor.uses(axis):
            return self._extents[axis]
        quotients = (node for node in postorder([factor.value]) if is_op(node, "floordiv") and node.args[0] is axis.var)
        quotient = next(quotients, None)
        is_whole = quotient and not mentions(substitute(factor.value, {quotient: make.ZERO}), {axis.var})
        return (int_value(quotient.args[1]) or 1) if quotient and is_whole else 1

    def choice(self, capabilities: Capabilities) -> tuple[Axis, tuple[DType, DType]] | None:
        fitting = [
            (each, types) for each in capabilities.instructions for types in fitting_types(self._factors, each.dtypes)
        ]
        options = [types for each, types in fitting if each.is_dot_product]
        # Tensor cores are faster, but take no offsets.
        on_warps = [types for each, types in fitting if each.is_warp_product]
        if not options or any(not any(map(NarrowFactor.offset_in, self._factors, types)) for types in on_warps):
            return None
        # Packing a factor takes a pass over it, unless that is done once for all calls.
        least = costs.LEAST_REUSE if options[0][0].is_float else 1
        reuses = zip(self._reuse, self._is_constant, strict=True)
        if any(reuse < (least if is_constant else costs.LEAST_WORD_REUSE) for reuse, is_constant in reuses):
            return None
        dtypes = min(options, key=lambda types: (types[0].bits, self._summing(types)))
        depth = 32 // dtypes[0].bits
        axes = [axis for axis in packable_axes(self._definition) if all(f.uses(axis) for f in self._factors)]

        def fullness(axis: Axis) -> float:
            return self._extents[axis] / max(ceildiv(self._extents[axis], depth) * depth, 1)

        axes = [axis for axis in axes if fullness(axis) >= costs.LEAST_WORD_FULLNESS]
        best = max(axes, key=lambda axis: (not self._slides(axis), fullness(axis), self._extents[axis]), default=None)
        # Weights of 8 bits stay that small beside 16-bit words, and are widened as they are loaded.
        left, right = (
            _narrowest(factor, dtype) if is_constant and not capabilities.has_blocks else dtype
            for factor, dtype, is_constant in zip(self._factors, dtypes, self._is_constant, strict=True)
        )
        return (best, (left, right) if max(left.bits, right.bits) == dtypes[0].bits else dtypes) if best else None

    def _summing(self, dtypes: tuple[DType, DType]) -> float:
        """An offset on one side costs sums of the other, here as a share of the products."""
        moved = [factor.offset_in(dtype) for factor, dtype in zip(self._factors, dtypes, strict=True)]
        reduced = {axis.var for axis in self._definition.reduction_axes}
        are_along = [any(mentions(i, reduced) for read in f.reads[:1] for i in read.args[-1:]) for f in self._factors]
        summed = (side for side in (0, 1) if moved[1 - side] and not self._is_constant[side])
        return sum((1 if are_along[side] else costs.COLUMN_SUMS_SLOWDOWN) / self._reuse[side] for side in summed)

    def _slides(self, axis: Axis) -> bool:
        """Whether it is added to another axis as it stands, as in a window, whose words would repeat elements."""
        indices = (index for factor in self._factors for read in factor.reads for index in read.args)
        return any(axis.var in (used := variables(index)) and len(used) > 1 for index in indices)
