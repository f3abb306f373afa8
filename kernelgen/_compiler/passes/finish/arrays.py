"""Gives each array one type of element, through which all of its accesses go, for targets without pointers.

That element is a vector where only whole vectors are accessed, an integer where floats are updated atomically, and
a word where the target cannot address the bytes in it. Threads that share such a word write it atomically.

A value narrower than a word is always computed in an int32, as in C. Where memory holds such values, `widen` reads
one and `narrow` prepares one to be stored.
"""

from __future__ import annotations

import collections
import functools
from dataclasses import replace

from kernelgen._compiler.passes.functions.helpers import exact, unsigned
from kernelgen._core.dtype import INDEX, INT32, UINT32, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Address, Buffer, Expr, Load, Op, Var, int_value, is_op
from kernelgen._core.ir.program import Binding, Kernel
from kernelgen._core.ir.signature import kernel_buffers
from kernelgen._core.ir.stmt import Allocate, Atomic, Body, Let, Prefetch, Stmt, Store
from kernelgen._core.ir.walk import (
    allocations,
    convert,
    expressions,
    loads,
    map_statements,
    rebuild,
    statements,
    with_expressions,
)
from kernelgen._core.origin import Origin
from kernelgen._core.target.capabilities import Capabilities
from kernelgen.errors import CompileError


def without_pointers(kernel: Kernel, capabilities: Capabilities, index_type: DType) -> Kernel:
    stores = [Load(s.buffer, s.indices) for s in statements(kernel.body) if isinstance(s, Store | Atomic)]
    widths = collections.defaultdict(set)
    for access in (*stores, *loads(*expressions(kernel.body))):
        widths[access.buffer].add(access.dtype.lanes)
    updated = {stmt.buffer for stmt in statements(kernel.body) if isinstance(stmt, Atomic)}
    arrays = {
        buffer: _DeclaredArray(buffer, min(widths[buffer], default=1), buffer in updated, capabilities, index_type)
        for buffer in kernel_buffers(kernel)
        if buffer.shape
    }
    memo: dict[Expr, Expr] = {}
    bindings = []
    for param, source in ((binding.param, binding.source) for binding in kernel.bindings):
        if isinstance(param, Var) and isinstance(source, Expr) and param.dtype.bits < 32:
            memo[param] = make.cast(wide := Var(param.name, INT32, is_from_host=True), param.dtype)
            bindings.append(Binding(wide, make.cast(source, INT32)))
        else:
            bindings.append(Binding(arrays[param].view if isinstance(param, Buffer) else param, source))

    def rule(node: Expr, args: list[Expr]) -> Expr:
        if isinstance(node, Address):
            refusal = f"This kernel passes a pointer to {node.buffer.name}, and the target has no pointers."
            raise CompileError(kernel.origin.explain(refusal))
        if isinstance(node, Load) and args:
            return arrays[node.buffer].load(args[0])
        return make.lane(args[0], int_value(args[1]) or 0) if is_op(node, "lane") else rebuild(node, args)

    def change(original: Stmt) -> Body:
        stmt = with_expressions(original, lambda expr: convert(expr, rule, memo))
        if isinstance(stmt, Prefetch):
            return ()
        if not isinstance(stmt, Allocate | Store | Atomic) or stmt.buffer not in arrays:
            return (stmt,)
        array = arrays[stmt.buffer]
        if isinstance(stmt, Allocate):
            return (Allocate(array.view, stmt.origin),)
        return array.store(stmt) if isinstance(stmt, Store) else array.update(stmt)

    return replace(kernel, bindings=tuple(bindings), body=map_statements(kernel.body, change))


def pass_lengths(kernel: Kernel) -> Kernel:
    """Dynamic shared arrays cannot lie in one pool, so the host says how long each is."""
    lengths = [
        Binding(Var(f"{buffer.name}.length", INT32), make.cast(make.op("max", buffer.shape[0], 1), INT32))
        for buffer in (allocation.buffer for allocation in allocations(kernel.body))
        if buffer.is_dynamic
    ]
    return replace(kernel, bindings=(*kernel.bindings, *lengths))


class _DeclaredArray:
    """A flat buffer, and the `view` of it that is declared. `lanes` are those of its narrowest access."""

    def __init__(self, buffer: Buffer, lanes: int, is_updated: bool, target: Capabilities, index_type: DType) -> None:
        self._dtype, self._index_type = buffer.dtype, index_type
        element = buffer.dtype.with_lanes(lanes)
        is_narrow = element.bits < 32 and buffer.scope != "local"
        if is_narrow and (element.itemsize >= 4 or not target.has_narrow_memory):
            element = UINT32.with_lanes(max(element.itemsize // 4, 1))
        elif is_narrow:
            element = buffer.dtype
        elif is_updated and element.is_float:
            element = unsigned(element)
        self._is_converted = is_narrow and element.bits < 32
        # How many of the buffer's elements one of the view's holds, and how many one of its lanes does.
        self._count, self._per_lane = element.itemsize // buffer.dtype.itemsize, element.bits // buffer.dtype.bits
        self.view = replace(buffer, dtype=element, shape=(make.ceildiv(buffer.shape[0], self._count),))

    def load(self, index: Expr) -> Expr:
        values: list[Expr] = []
        for first, count in self._pieces(index):
            element = Load(self.view, [self._position(first)])
            if element.dtype == self._dtype.with_lanes(index.dtype.lanes) and not self._is_converted:
                return element
            rest = exact("shr", element, self._shift(first)) if count < self._count else element
            for lane, place in (divmod(k, self._per_lane) for k in range(count)):
                word = make.lane(rest, lane)
                values.append(self._value(exact("shr", word, place * self._dtype.bits) if place else word))
        return make.pack(values)

    def store(self, store: Store) -> Body:
        (index,), value, origin, body = store.indices, store.value, store.origin, list[Stmt]()
        if value.dtype == self.view.dtype and not self._is_converted:
            return (Store(self.view, (self._position(make.lane(index, 0)),), value, origin),)
        if value.dtype.lanes > 1 and not is_op(value, "broadcast"):
            body.append(Let(whole := Var(f"{self.view.name}.lanes", value.dtype), value))
            value = whole
        for number, (first, count) in enumerate(self._pieces(index)):
            values = [make.lane(value, number * count + k) for k in range(count)]
            lanes = [self._stored(values[k : k + self._per_lane]) for k in range(0, count, self._per_lane)]
            if count < self._count:
                body += self._store_in_word(first, lanes[0], count * self._dtype.bits, origin)
            else:
                body.append(Store(self.view, (self._position(first),), make.pack(lanes), origin))
        return tuple(body)

    def update(self, atomic: Atomic) -> Body:
        dtype, result = self.view.dtype, atomic.result
        old = result if result is None or result.dtype == dtype else Var(result.name, dtype)
        expected = atomic.expected and make.cast(atomic.expected, dtype)
        indices, value = (self._position(atomic.indices[0]),), make.cast(atomic.value, dtype)
        on_view = Atomic(atomic.operation, self.view, indices, value, old, atomic.origin, expected)
        if result is None or old is None or old is result:
            return (on_view,)
        return on_view, Let(result, make.cast(old, result.dtype))

    def _pieces(self, index: Expr) -> list[tuple[Expr, int]]:
        """Cuts an access, which is aligned to its own size, where it leaves an element of the view."""
        count = min(index.dtype.lanes, self._count)
        return [(make.lane(index, k), count) for k in range(0, index.dtype.lanes, count)]

    def _position(self, index: Expr) -> Expr:
        position = make.op("floordiv", index, self._count)
        # No shader can address more.
        return make.cast(position, UINT32) if self._index_type.bits > 32 else position

    def _shift(self, index: Expr) -> Expr:
        return make.cast(make.op("mul", make.op("floormod", index, self._count), self._dtype.bits), UINT32)

    def _value(self, stored: Expr) -> Expr:
        if self._is_converted:
            return Op("widen", self._dtype, stored)
        return make.reinterpret(stored, self._dtype) if self._dtype.is_float else make.cast(stored, self._dtype)

    def _stored(self, values: list[Expr]) -> Expr:
        if self._is_converted:
            return Op("narrow", self._dtype, values[0])
        if self._per_lane == 1:
            return make.reinterpret(values[0], self.view.dtype.scalar)
        fields = [make.cast(make.cast(value, unsigned(self._dtype)), UINT32) for value in values]
        shifted = [exact("shl", field, k * self._dtype.bits) if k else field for k, field in enumerate(fields)]
        return functools.reduce(functools.partial(make.op, "bit_or"), shifted)

    def _store_in_word(self, index: Expr, field: Expr, bits: int, origin: Origin) -> Body:
        """No bit changes twice, so threads that store the same value do not disturb each other."""
        place, shifted = Var("place", INDEX), Var("field", UINT32)
        word, shift = (self._position(place),), self._shift(place)
        others = make.op("bit_not", exact("shl", make.constant(2**bits - 1, UINT32), shift))
        return (
            Let(place, index),
            Let(shifted, exact("shl", field, shift)),
            Atomic("bit_and", self.view, word, make.op("bit_or", others, shifted), None, origin),
            Atomic("bit_or", self.view, word, shifted, None, origin),
        )
