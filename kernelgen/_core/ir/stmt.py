"""Statements. A body is a tuple of them; a declaration lasts until the end of its body."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.origin import Origin

# "lanes" is a vectorized loop that the user did not ask for: it runs over the lanes of one element.
# "strided" is a parallel loop whose iterations are dealt to the threads in turn. "expanded" is an
# unrolled loop that lowering writes out, and "bound" is a thread axis of imperative code that it
# makes an axis of the launch, so no later pass sees either. "rolled" is a serial loop that the
# C compiler must not unroll. "matrix" asks for tensor cores.
LoopKind = Literal[
    "serial", "unrolled", "expanded", "vectorized", "lanes", "parallel", "strided", "bound", "rolled", "matrix"
]
VECTOR_KINDS = ("vectorized", "lanes")
PARALLEL_KINDS = ("parallel", "strided")


@dataclass(frozen=True, slots=True, eq=False)
class For:
    var: Var
    start: Expr
    stop: Expr
    body: Body
    kind: LoopKind
    origin: Origin
    # An unrolled loop over the rows of a register tile. Lowering marks it, from what the schedule asked for.
    is_tile: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class While:
    condition: Expr
    body: Body
    origin: Origin


@dataclass(frozen=True, slots=True, eq=False)
class If:
    condition: Expr
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True, slots=True, eq=False)
class Let:
    var: Var
    value: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Allocate:
    """Declares a shared or local buffer, whose contents are undefined until written."""

    buffer: Buffer
    origin: Origin
    # Where a dynamic buffer starts in the block's dynamic shared memory, in bytes.
    offset: Expr | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Store:
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    origin: Origin


@dataclass(frozen=True, slots=True, eq=False)
class Atomic:
    """Updates an element indivisibly, and binds `result` to its old value.

    The operation is add, mul, min, max, bit_and, bit_or, bit_xor, exchange, or compare_exchange, which
    stores only where the element has the bits of `expected`.
    """

    operation: str
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    result: Var | None
    origin: Origin
    expected: Expr | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Evaluate:
    """Calls an external function for its effects."""

    expr: Expr
    origin: Origin


@dataclass(frozen=True, slots=True, eq=False)
class Prefetch:
    """Says that an element will be read soon."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    origin: Origin


@dataclass(frozen=True, slots=True, eq=False)
class Barrier:
    """Every thread of the block waits here, and then sees what the others wrote."""

    origin: Origin
    # Whether writes to device memory must be seen too, and not only those to shared memory.
    covers_global: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Combiner:
    """The step of a reduction: `results` as functions of two tuples of values."""

    name: str
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    identities: tuple[Expr, ...]


@dataclass(frozen=True, slots=True, eq=False)
class ThreadReduce:
    """Combines one element of each local buffer over some thread axes, and gives all the result.

    Every thread of the block must reach it.
    """

    combiner: Combiner
    buffers: tuple[Buffer, ...]
    indices: tuple[Expr, ...]
    threads: tuple[Var, ...]
    origin: Origin


@dataclass(frozen=True, slots=True, eq=False)
class Team:
    """On a host's cores: every thread of one team runs the body, and they share its parallel loops."""

    body: Body


@dataclass(frozen=True, slots=True, eq=False)
class Single:
    """One thread of the team runs the body, and the others wait for it."""

    body: Body


# The statements that hold a body, and those that name an element of a buffer.
Compound = For | While | If | Team | Single
Access = Store | Atomic | Prefetch
Stmt = Compound | Access | Let | Allocate | Evaluate | Barrier | ThreadReduce
Body = tuple[Stmt, ...]


def is_parallel(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind in PARALLEL_KINDS
