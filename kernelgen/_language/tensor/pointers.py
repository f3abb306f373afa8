"""Buffers as imperative code sees them: memory with strides, and the statements that write it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX, INT32, parse_dtype
from kernelgen._core.ir import expr as ir
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Address, Expr, Load, Var
from kernelgen._core.ir.printer import format_body
from kernelgen._core.ir.stmt import Allocate, Body, For, Store
from kernelgen._core.ir.walk import loads
from kernelgen._core.origin import user_origin
from kernelgen._language.tensor import promote
from kernelgen._language.tensor.declare import parse_shape
from kernelgen._language.tensor.expression import PrimExpr, index_of, node_of, operand, value_of
from kernelgen._language.tensor.producers import Code
from kernelgen._language.tensor.tensor import Field
from kernelgen._language.tensor.views import BufferView, compact_strides
from kernelgen._language.tensor.wording import counted
from kernelgen.errors import DefinitionError


@dataclass(frozen=True)
class Stmt:
    """Imperative code, as `ir_builder` gives it."""

    _code: Code

    def __repr__(self) -> str:
        return format_body(self._code.body)


def read(memory: ir.Buffer, position: Expr, lanes: int = 1, stride: Expr = make.ONE) -> PrimExpr:
    """One element of flat memory, or a vector of evenly spaced ones."""
    positions = [make.op("add", position, make.op("mul", stride, lane)) for lane in range(lanes)]
    return PrimExpr(make.pack([Load(memory, [each]) for each in positions]) if lanes > 1 else Load(memory, positions))


def write(memory: ir.Buffer, position: Expr, value: object, lanes: int = 1, stride: Expr = make.ONE) -> Body:
    """The statements that store what `read` would load."""
    origin = user_origin(memory.name)
    stored = promote.convert(operand(value), memory.dtype.with_lanes(memory.dtype.lanes * lanes))
    before: Body = ()
    if stored.dtype.lanes > 1 and any(load.buffer is memory for load in loads(stored)):
        # Every lane is read before any is written.
        vector = ir.Buffer("vector", stored.dtype, (), "local")
        before, stored = (Allocate(vector, origin), Store(vector, (), stored, origin)), Load(vector, ())
    if lanes == 1:
        return (*before, Store(memory, (position,), stored, origin))
    lane = Var("lane", INDEX)
    element = make.op("add", position, make.op("mul", stride, lane))
    store = Store(memory, (element,), ir.Op("lane", memory.dtype, stored, lane), origin)
    return (*before, For(lane, make.ZERO, make.index(lanes), (store,), "lanes", origin))


class Buffer:
    """A tensor's memory, inside `te.extern` or a tensor intrinsic. Make one with `decl_buffer`.

    Strides and an offset that are variables take the values of the memory that it is bound to.
    """

    name, offset_factor = Field[str]("_view"), Field[int]("_view")

    def __init__(self, view: BufferView) -> None:
        self._view = view

    @property
    def dtype(self) -> str:
        """The type of the elements, by name."""
        return str(self._view.memory.dtype)

    @property
    def shape(self) -> tuple[PrimExpr, ...]:
        """The size of each dimension."""
        return tuple(map(value_of, self._view.shape))

    @property
    def strides(self) -> tuple[PrimExpr, ...]:
        """The step along each dimension, in elements."""
        return tuple(map(value_of, self._view.declared_strides or compact_strides(self._view.shape)))

    @property
    def elem_offset(self) -> PrimExpr:
        """How many elements lie between `data` and the first."""
        return value_of(self._view.offset)

    @property
    def data(self) -> PrimExpr:
        """A pointer to `elem_offset` elements before the first."""
        return self.access_ptr("rw", offset=-self.elem_offset)

    def scope(self) -> str:
        """The storage scope that it was declared with."""
        return self._view.scope

    def vload(self, begin: Any, dtype: object = None) -> PrimExpr:
        """The element at the indices `begin`; with a vector `dtype`, that many consecutive ones."""
        lanes = 1 if dtype is None else parse_dtype(dtype).lanes // self._view.memory.dtype.lanes
        return read(self._view.memory, position_in(self._view, begin), max(lanes, 1))

    def vstore(self, begin: Any, value: object) -> Stmt:
        """The statement that stores `value` at the indices `begin`; a vector fills consecutive elements."""
        lanes = node_of(value).dtype.lanes // self._view.memory.dtype.lanes
        return Stmt(Code(write(self._view.memory, position_in(self._view, begin), value, max(lanes, 1))))

    __getitem__ = vload
    # Any index gives an element, so Python's own way to iterate would never end.
    __iter__ = None

    def access_ptr(
        self,
        access_mask: str | int,
        ptr_type: str = "handle",
        content_lanes: int = 1,
        offset: object = 0,
        extent: object = None,
    ) -> PrimExpr:
        """A pointer to the element `offset` after the first, for an external function to read ("r") or write ("w")."""
        is_writable = "w" in access_mask.lower() if isinstance(access_mask, str) else bool(access_mask & 2)
        self._view.is_used_flat = True
        return PrimExpr(Address(self._view.memory, [index_of(offset, "An offset")], is_writable))

    def __repr__(self) -> str:
        return f"Buffer({self.name!r}, shape={self.shape}, dtype={self.dtype!r})"


def view_of(buffer: Buffer) -> BufferView:
    return buffer._view  # noqa: SLF001


def position_in(view: BufferView, indices: Any) -> Expr:
    given = [index_of(i, f"An index of {view.name}") for i in (indices if isinstance(indices, Sequence) else [indices])]
    if len(given) == 1 != len(view.shape):
        view.is_used_flat = True
        return given[0]
    if len(given) != len(view.shape):
        raise DefinitionError(
            f"{view.name} has {counted(len(view.shape), 'dimension')}, but is given {counted(len(given), 'index')}."
        )
    return Poly.sum(Poly.of(i) * stride for i, stride in zip(given, view.strides, strict=True)).expr()


def decl_buffer(
    shape: Any,
    dtype: object = None,
    name: str = "buffer",
    data: object = None,
    strides: Sequence[object] | None = None,
    elem_offset: object = None,
    scope: str = "",
    data_alignment: int = -1,
    offset_factor: int = 0,
    buffer_type: str = "",
) -> Buffer:
    """Describes memory, for `te.extern`, `decl_tensor_intrin` or the `binds` of `build`.

    With `offset_factor`, the offset is a variable that must be a multiple of it. With the
    `buffer_type` "auto_broadcast", an argument's dimensions of size 1 are broadcast.
    """
    name, extents = str(name), parse_shape(shape, name)
    if strides and len(strides) != len(extents):
        raise DefinitionError(
            f"{name} has {counted(len(extents), 'dimension')}, but is given {counted(len(strides), 'stride')}."
        )
    if buffer_type not in ("", "default", "auto_broadcast"):
        raise DefinitionError(f'{buffer_type!r} is not a buffer type. Use "auto_broadcast", or none.')
    if elem_offset is None:
        elem_offset = PrimExpr(Var(f"{name}_elem_offset", INT32, is_from_host=True)) if offset_factor else 0
    view = BufferView(name, parse_dtype(dtype or "float32"), extents)
    view.declared_strides = [simplify(index_of(stride, "A stride")) for stride in strides] if strides else None
    view.offset, view.offset_factor = simplify(index_of(elem_offset, "An offset")), max(int(offset_factor), 1)
    view.scope, view.broadcasts = scope or "global", buffer_type == "auto_broadcast"
    return Buffer(view)
