"""A whole program: what a call passes, what it must satisfy, and the kernels that it launches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.ir.make import ONE, TRUE, ZERO, op
from kernelgen._core.ir.stmt import Body
from kernelgen._core.origin import Origin

GRID_TAGS = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
BLOCK_TAGS = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
SHORT_TAGS = dict(zip(GRID_TAGS + BLOCK_TAGS, ("bx", "by", "bz", "tx", "ty", "tz"), strict=True))


@dataclass(frozen=True)
class LaunchAxis:
    """A block or thread index. Its extent depends on the call's scalars and sizes alone."""

    tag: str
    var: Var
    extent: Expr
    origin: Origin


@dataclass(frozen=True, eq=False)
class ScalarPack:
    """Scalars of one type that reach a kernel in a buffer, because its parameter list is full."""

    values: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class FaultFlags:
    """One int32 per message, zero until a kernel sets it. The next synchronisation then raises.

    A flag of 1 says no more. Any other is the bad index: itself if it is negative, and else 2 more than it.
    """

    messages: tuple[str, ...]


# The indices that a flag can hold.
FLAGGED_INDICES = range(-(2**31) + 1, 2**31 - 2)


@dataclass(frozen=True)
class Binding:
    """A kernel's parameter, and what the host passes for it.

    A `Var` is given the value of an expression. A `Buffer` is given one of the program's
    parameters or workspaces, a `ScalarPack`, or the program's `FaultFlags`.
    """

    param: Buffer | Var
    source: Buffer | Expr | ScalarPack | FaultFlags


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. Every thread of every block runs `body`; launches run one after another."""

    name: str
    bindings: tuple[Binding, ...]
    axes: tuple[LaunchAxis, ...]
    body: Body
    origin: Origin
    # The launch is skipped where this is false, or where an axis is empty.
    condition: Expr = TRUE
    # The user's names for index expressions, in case one is given a variable of its own.
    labels: Mapping[Expr, str] = field(default_factory=dict)
    # Bytes of dynamic shared memory for each block. Where it is not ZERO itself, a dialect that
    # passes such memory as a parameter has that after the `bindings`.
    dynamic_shared_bytes: Expr = ZERO
    # Written with ir_builder: its author, and not a schedule, answers for races and barriers.
    is_imperative: bool = False
    # On a host's cores, one team of threads runs all of its parallel loops.
    has_team: bool = False
    # On a CPU, whole vectors that it stores, and never reads, bypass the cache.
    streams_stores: bool = False
    # A formula for each of its stages, in which the user's names are identifiers.
    summary: tuple[str, ...] = ()

    @property
    def grid(self) -> tuple[Expr, ...]:
        return self._extents(GRID_TAGS)

    @property
    def block(self) -> tuple[Expr, ...]:
        return self._extents(BLOCK_TAGS)

    @property
    def thread_axes(self) -> tuple[LaunchAxis, ...]:
        return tuple(axis for axis in self.axes if axis.tag in BLOCK_TAGS)

    def _extents(self, tags: tuple[str, ...]) -> tuple[Expr, ...]:
        extents = {axis.tag: axis.extent for axis in self.axes}
        return tuple(extents.get(tag, ONE) for tag in tags)


@dataclass(frozen=True)
class SizeRule:
    """How a call finds a symbolic size: `var = (buffer.shape[dimension] - offset) // scale`.

    `offset` and `scale` use only scalar arguments and the sizes of earlier rules.
    """

    var: Var
    buffer: Buffer
    dimension: int
    offset: Expr
    scale: Expr


@dataclass(frozen=True)
class Check:
    """A condition on scalars and sizes that a call must meet.

    `message` is its text in pieces: an expression stands for its value in the call.
    """

    condition: Expr
    message: tuple[str | Expr, ...]


@dataclass(frozen=True)
class Launch:
    """Runs the kernel at this position of the program's `kernels`."""

    kernel: int


# Buffers of one shape, each of which takes over the memory of the next after a pass of a loop.
Ring = tuple[Buffer, ...]


def ring_phase(ring: Ring, done: Expr, passes: Expr | None) -> Expr:
    """By how many places a ring has turned once some passes are done.

    If it is known how many there will be, it stands still for the first few, so that it ends as it began.
    """
    turns = done if passes is None else op("max", op("sub", done, op("floormod", passes, len(ring))), 0)
    return op("floormod", turns, len(ring))


@dataclass(frozen=True)
class Repeat:
    """A loop on the host. Inside it, launch shapes, conditions and scalars may use `var`."""

    var: Var
    start: Expr
    stop: Expr
    steps: tuple[Step, ...]
    # A workspace of one bool. The host reads it before each pass, and ends the loop if it is false.
    flag: Buffer | None = None
    rings: tuple[Ring, ...] = ()


@dataclass(frozen=True)
class Fetch:
    """The host reads a workspace of one integer. The steps after this one may use `var`, as those in a loop do."""

    var: Var
    buffer: Buffer
    # A bound on its magnitude, from the call's sizes.
    reach: Expr


@dataclass(frozen=True)
class HostCall:
    """Calls a Python function from `register_func`, in order with the launches, where `condition` holds.

    A buffer is one of the program's parameters or workspaces, and arrives as an NDArray.
    """

    name: str
    args: tuple[Buffer | Expr | str, ...]
    origin: Origin
    condition: Expr = TRUE


Step = Launch | Repeat | Fetch | HostCall


def nested_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step once, each loop before those inside it."""
    for step in steps:
        yield step
        yield from nested_steps(step.steps if isinstance(step, Repeat) else ())


def read_by_host(steps: Iterable[Step]) -> list[Buffer]:
    """The buffers that the host reads, exchanges, or hands to a Python function."""
    used: list[object] = []
    for step in nested_steps(steps):
        match step:
            case HostCall():
                used += step.args
            case Fetch():
                used.append(step.buffer)
            case Repeat():
                used += [step.flag, *(buffer for ring in step.rings for buffer in ring)]
    return [each for each in used if isinstance(each, Buffer)]


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    params: tuple[Buffer | Var, ...]
    # The parameters that kernels write.
    outputs: tuple[Buffer, ...]
    sizes: tuple[SizeRule, ...]
    checks: tuple[Check, ...]
    # Device memory that a call needs besides its arguments; undefined until a kernel writes it.
    workspaces: tuple[Buffer, ...]
    kernels: tuple[Kernel, ...]
    faults: FaultFlags | None = None
    # What a call does; None if it launches each kernel once, in order.
    control: tuple[Step, ...] | None = None
    # Source, in the target's dialect, that defines external functions.
    imports: tuple[str, ...] = ()

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(map(Launch, range(len(self.kernels)))) if self.control is None else self.control
