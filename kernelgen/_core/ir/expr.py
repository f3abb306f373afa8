"""Expression nodes.

Nodes are immutable and interned: two expressions are equal exactly when they are the same object.
An expression is a DAG that may be thousands of nodes deep, so nothing recurses over one.
"""

from __future__ import annotations

import itertools
import struct
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from kernelgen._core import locks
from kernelgen._core.dtype import HANDLE, DType, Number

if TYPE_CHECKING:
    from kernelgen._core.ir.stmt import Body

# Who sees a buffer: the whole device, one block, or one thread.
Scope = Literal["global", "shared", "local"]

Node = TypeVar("Node", bound="Expr")

# The operations that evaluate their later operands only as the first one decides.
LAZY = ("select", "and", "or")


class _InternTable:
    """The live node of each key. Lookups take no lock, which only makes sure that one of two rivals wins.

    Dead entries are swept out in batches, because a callback on a weak reference would swallow Ctrl-C.
    """

    _LEAST_SWEPT = 4096

    def __init__(self) -> None:
        self.entries: dict[Hashable, weakref.ref[Any]] = {}
        self._lock, self._sweep_at = locks.reentrant_lock(), self._LEAST_SWEPT

    def add(self, key: Hashable, node: Node) -> Node:
        with self._lock:
            if (entry := self.entries.get(key)) and isinstance(rival := entry(), type(node)):
                return rival
            if len(self.entries) >= self._sweep_at:
                self.entries = {key: entry for key, entry in self.entries.items() if entry() is not None}
                self._sweep_at = max(2 * len(self.entries), self._LEAST_SWEPT)
            self.entries[key] = weakref.ref(node)
            return node


_interned = _InternTable()
_serials = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """Row-major storage. Buffers are compared by identity; the name is only for people."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    scope: Scope = "global"
    # A shared or local buffer that may live in device memory when it is too large for the chip.
    may_spill: bool = False
    # Shared memory whose size is given at the launch.
    is_dynamic: bool = False
    # How many iterations of a pipelined loop this shared memory holds. One is read while the others are filled.
    stages: int = 1

    def __repr__(self) -> str:
        return f"Buffer({self.name!r})"


class Expr:
    __slots__ = ("__weakref__", "args", "dtype", "has_branch", "height", "is_pure", "memo")

    dtype: DType
    args: tuple[Expr, ...]
    # The longest path to a leaf, which puts every node after its operands.
    height: int
    # True if the value depends on variables alone: no load, fault or external call is below this node.
    is_pure: bool
    # True if this node or one below it evaluates an operand only under a condition.
    has_branch: bool
    # Results of analyses that depend on the node alone.
    memo: dict[str, Any]

    @classmethod
    def _create(cls, dtype: DType, args: tuple[Expr, ...], is_pure: bool, has_branch: bool = False) -> Self:
        node, height = object.__new__(cls), -1
        for arg in args:
            height = arg.height if arg.height > height else height
            is_pure, has_branch = is_pure and arg.is_pure, has_branch or arg.has_branch
        node.dtype, node.args, node.height, node.memo = dtype, args, height + 1, {}
        node.is_pure, node.has_branch = is_pure, has_branch
        return node

    @classmethod
    def _intern(cls, key: Hashable, dtype: DType, args: Sequence[Expr], is_pure: bool, **fields: object) -> Self:
        # The node keeps its operands alive, so their ids are not reused while its entry exists.
        full_key = (cls, key, dtype, *map(id, args))
        if (entry := _interned.entries.get(full_key)) and isinstance(node := entry(), cls):
            return node
        created = cls._create(dtype, tuple(args), is_pure, cls is Op and key in LAZY)
        for field, value in fields.items():
            setattr(created, field, value)
        return _interned.add(full_key, created)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        """The same operation on other operands of the same types."""
        return self

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Const(Expr):
    """A scalar constant."""

    __slots__ = ("value",)
    value: Number

    def __new__(cls, value: Number, dtype: DType) -> Const:
        value = dtype.convert(value)
        bits = struct.pack("dd", value.real, value.imag) if dtype.is_inexact else value
        return cls._intern(bits, dtype, (), True, value=value)


class Var(Expr):
    """A variable. Each is distinct, whatever its name; `serial` only orders variables by age."""

    __slots__ = ("is_from_host", "name", "serial")
    name: str
    serial: int
    # True for a scalar, a size or the counter of a `Repeat`: the same all through a launch.
    is_from_host: bool

    def __new__(cls, name: str, dtype: DType, is_from_host: bool = False) -> Var:
        node = cls._create(dtype, (), True)
        node.name, node.serial, node.is_from_host = name, next(_serials), is_from_host
        return node


class Op(Expr):
    """An operation without side effects. `kernelgen._core.ir.operations` lists them all."""

    __slots__ = ("name",)
    name: str

    def __new__(cls, name: str, dtype: DType, *args: Expr) -> Op:
        return cls._intern(name, dtype, args, True, name=name)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Op(self.name, self.dtype, *args)


class Load(Expr):
    """An element of a buffer; `args` are its indices. A `ramp` index loads a vector."""

    __slots__ = ("buffer",)
    buffer: Buffer

    def __new__(cls, buffer: Buffer, indices: Sequence[Expr]) -> Load:
        lanes = max((index.dtype.lanes for index in indices), default=1)
        dtype = buffer.dtype.with_lanes(buffer.dtype.lanes * lanes)
        return cls._intern(id(buffer), dtype, indices, False, buffer=buffer)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Load(self.buffer, args)


class Fault(Expr):
    """Stands in for a read out of range: gives zero, and the next synchronisation raises.

    Its operand, if it has one, is the index, which the error will show.
    """

    __slots__ = ("message",)
    message: str

    def __new__(cls, message: str, dtype: DType, args: Sequence[Expr] = ()) -> Fault:
        return cls._intern(message, dtype, args, False, message=message)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Fault(self.message, self.dtype, args)


class Address(Expr):
    """A pointer to an element, for an external function; `args` are the element's indices."""

    __slots__ = ("buffer", "is_writable")
    buffer: Buffer
    is_writable: bool

    def __new__(cls, buffer: Buffer, indices: Sequence[Expr], is_writable: bool) -> Address:
        return cls._intern((id(buffer), is_writable), HANDLE, indices, False, buffer=buffer, is_writable=is_writable)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Address(self.buffer, args, self.is_writable)


class Extern(Expr):
    """A call of a C function that the dialect has, or that the program imports."""

    __slots__ = ("name",)
    name: str

    def __new__(cls, name: str, dtype: DType, args: Sequence[Expr]) -> Extern:
        return cls._intern(name, dtype, args, False, name=name)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return Extern(self.name, self.dtype, args)


@dataclass(frozen=True, eq=False)
class HelperFunction:
    """A small function that is printed once, ahead of the kernels that call it."""

    name: str
    params: tuple[Var, ...]
    result: Expr
    # What runs before `result` is evaluated.
    body: Body = ()


class HelperCall(Expr):
    __slots__ = ("function",)
    function: HelperFunction

    def __new__(cls, function: HelperFunction, args: Sequence[Expr]) -> HelperCall:
        return cls._intern(id(function), function.result.dtype, args, True, function=function)

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return HelperCall(self.function, args)


def is_op(node: Expr, *names: str) -> bool:
    return isinstance(node, Op) and node.name in names


def without_check(node: Expr) -> Expr:
    """For `rewrite`: a read without the test of its index."""
    return node.args[1] if is_op(node, "select") and isinstance(node.args[2], Fault) else node


def strict_operands(node: Expr) -> Sequence[Expr]:
    """Those that are evaluated whenever the node is."""
    return node.args[:1] if node.has_branch and is_op(node, *LAZY) else node.args


def int_value(node: Expr) -> int | None:
    """The value of an integer constant, or None for anything else."""
    return int(node.value) if isinstance(node, Const) and not node.dtype.is_inexact else None
