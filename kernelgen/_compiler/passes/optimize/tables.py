"""Looks up what is computed from four bits and scalars, such as a dequantised weight, in a vector of all its values.

The table is computed by the same operations, so every bit of the result stays. One instruction then does the work of
the mask, the conversion and the arithmetic, and all the weights of a group share a table.
"""

from __future__ import annotations

from dataclasses import replace

from kernelgen._core.dtype import FLOAT32, INT32, UINT8, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Op, int_value, is_op
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.walk import map_expressions, postorder, rewrite, substitute
from kernelgen._core.target.capabilities import Capabilities

_BITS, _ENTRIES = 4, 16
_TABLE, _POSITIONS = FLOAT32.with_lanes(_ENTRIES), INT32.with_lanes(_ENTRIES)


def look_up_tables(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    """The shuffles of OpenCL's drivers go through memory."""
    if capabilities.has_blocks:
        return kernel
    body = map_expressions(kernel.body, _with_tables) if capabilities.vector_bytes == _TABLE.itemsize else kernel.body
    return replace(kernel, body=map_expressions(body, lambda expr: rewrite(expr, _widening_first)))


def _with_tables(expr: Expr) -> Expr:
    # For each vector whose lanes differ only through one small integer, that integer.
    keys: dict[Expr, Expr] = {}
    for node in postorder([expr], lambda node: node.dtype.lanes != _ENTRIES):
        varying = {keys.get(arg) for arg in node.args if not is_op(arg, "broadcast")}
        if isinstance(node, Op) and len(varying) == 1 and (key := varying.pop()) is not None:
            keys[node] = key
        elif _position(node) is not None:
            keys[node] = node
    lookups = {}
    for node, key in keys.items():
        if node.dtype == _TABLE and (position := _position(key)) is not None:
            same = [key, *(each for each in keys if is_op(each, "cast") and each.args[0] is key)]
            every = {each: _every_key(each.dtype.scalar) for each in same if not each.dtype.is_bool}
            lookups[node] = Op("lookup", _TABLE, substitute(node, every), position)
    return substitute(expr, lookups) if lookups else expr


def _every_key(dtype: DType) -> Expr:
    return make.pack([make.constant(value, dtype) for value in range(_ENTRIES)])


def _position(node: Expr) -> Expr | None:
    """For integers that are known to be in the table, a vector whose lowest bits are those."""
    if not node.dtype.is_integer or not node.args:
        return None
    first, last = node.args[0], node.args[-1]
    constant = int_value(last.args[0]) if is_op(last, "broadcast") else None
    if is_op(node, "select") and first.dtype.lanes == 1:
        then, otherwise = map(_position, node.args[1:])
        return None if then is None or otherwise is None else make.select(first, then, otherwise)
    if is_op(node, "bit_and") and constant is not None and 0 <= constant < _ENTRIES:
        return _widened(first if constant == _ENTRIES - 1 else node)
    is_top = constant is not None and node.dtype.kind == "uint" and constant >= node.dtype.bits - _BITS
    return _widened(node) if is_op(node, "shr") and is_top else None


def _widened(value: Expr) -> Expr:
    """Bytes are widened before they are masked or shifted, so that all their fields share that."""
    wide = INT32.with_lanes(value.dtype.lanes)
    if not _is_field(value):
        return make.cast(value, wide)
    assert isinstance(value, Op)
    amount = make.broadcast(make.cast(value.args[1].args[0], INT32), wide.lanes)
    return Op(value.name, wide, _widened(value.args[0]), amount)


def _is_field(value: Expr) -> bool:
    return is_op(value, "shr", "bit_and") and value.dtype.scalar == UINT8 and is_op(value.args[1], "broadcast")


def _widening_first(node: Expr) -> Expr:
    """Without a table, too: compilers shift a short vector of bytes one lane at a time."""
    is_widening = is_op(node, "cast") and node.dtype.bits == INT32.bits and _is_field(node.args[0])
    return make.cast(_widened(node.args[0]), node.dtype) if is_widening else node
