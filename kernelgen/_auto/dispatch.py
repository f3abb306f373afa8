"""The generic functions through which a target's rules are found."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kernelgen._auto.fusion.grouping import Limits
from kernelgen._auto.kernel import Assignment, Kernel, assignment_of
from kernelgen._auto.recomputing import Recomputable
from kernelgen._auto.streams import Choose, Streamable
from kernelgen._core.target.dispatch import GenericFunction, generic_func
from kernelgen._core.target.target import Target
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.errors import ScheduleError


def _no_rule() -> ScheduleError:
    keys = ", ".join(Target.current(allow_none=False).keys)
    return ScheduleError(f"No rule of kernelgen.rules is registered for any of this target's keys: {keys}.")


@generic_func
def elementwise(s: Schedule, kernel: Kernel) -> None:
    """Schedules one stage that has no reduction: arithmetic, a copy, a transpose or a written-out stencil."""
    raise _no_rule()


@generic_func
def reduction(s: Schedule, kernel: Kernel) -> None:
    """Schedules one reduction that reuses little, and its epilogue: sums, pooling, matrix times vector."""
    raise _no_rule()


@generic_func
def contraction(s: Schedule, kernel: Kernel) -> None:
    """Schedules one reduction that reuses two operands, and its epilogue: matmuls and convolutions."""
    raise _no_rule()


@generic_func
def fused(s: Schedule, kernel: Kernel) -> None:
    """Schedules several stored stages that can be cut into the same tiles: softmax, stencil chains, attention."""
    raise _no_rule()


@generic_func
def schedule_kernel(s: Schedule, kernel: Kernel) -> None:
    """Is called for every kernel, and picks one of the other rules from its structure."""
    group = assignment_of(kernel).group
    if group.members:
        fused(s, kernel)
    elif group.root.core is None:
        elementwise(s, kernel)
    elif group.root.is_contraction:
        contraction(s, kernel)
    else:
        reduction(s, kernel)


def hand_on(s: Schedule, kernel: Assignment) -> None:
    """To whichever rule is registered, which may be a user's."""
    schedule_kernel(s, Kernel(kernel))


def register(
    rule: GenericFunction[..., None], keys: Sequence[str], built_in: Callable[[Schedule, Assignment], None]
) -> None:
    @rule.register(keys)
    def unwrapping(s: Schedule, kernel: Kernel) -> None:
        built_in(s, assignment_of(kernel))


@generic_func
def stream(found: Streamable, choose: Choose, kernel_of: Callable[[Tensor], Assignment]) -> None:
    """May stream a chain, and schedule the kernel that holds it. `kernel_of` describes a stage as it then is."""


@generic_func
def share_tiles(found: Recomputable, choose: Choose, kernel_of: Callable[[Tensor], Assignment]) -> None:
    """May have the readers of a large product compute it again in tiles, and schedule their kernels."""


@generic_func
def fusion_limits() -> Limits:
    raise _no_rule()
