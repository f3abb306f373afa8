"""Makes buffers flat, and gives the types that dialects lack a representation.

A float16 or bfloat16 is carried as its 16 bits. Each operation widens its operands to float32 and
rounds the result, which is exact: float32 has more than twice their precision. A bool is a byte in
memory.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace

from kernelgen._compiler.passes.functions.helpers import next_after
from kernelgen._core.dtype import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, UINT8, UINT16, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Address, Buffer, Const, Expr, Extern, Fault, Load, Op, Var, is_op
from kernelgen._core.ir.program import Binding, Kernel
from kernelgen._core.ir.signature import kernel_buffers
from kernelgen._core.ir.stmt import Access, Allocate, Stmt, Store
from kernelgen._core.ir.walk import (
    convert,
    expressions,
    map_statements,
    postorder,
    rebuild,
    with_bound_variable,
    with_expressions,
)

# The conversions that this pass introduces, by the small type.
_NAMES = {"float": "half", "bfloat": "bfloat"}
_INFINITY_BITS = {"float": 0x7C00, "bfloat": 0x7F80}


def represent(kernel: Kernel) -> Kernel:
    addressed = {node.buffer for node in postorder(expressions(kernel.body)) if isinstance(node, Address)}
    views = {buffer: _flat_view(buffer, buffer in addressed) for buffer in kernel_buffers(kernel)}
    memo: dict[Expr, Expr] = {}
    bindings = []
    for binding in kernel.bindings:
        if isinstance(binding.param, Buffer):
            bindings.append(Binding(views[binding.param], binding.source))
        else:
            passed, memo[binding.param] = _passed_as(binding.param)
            bindings.append(Binding(passed, make.cast(binding.param, passed.dtype)))

    def rule(node: Expr, args: list[Expr]) -> Expr:
        if not isinstance(node, Load | Address):
            return _represent(node, args)
        view = views[node.buffer]
        if isinstance(node, Address):
            return Address(view, _position(node.buffer, view, args), node.is_writable)
        load = Load(view, _position(node.buffer, view, args))
        return make.cast(load, BOOL) if node.dtype.is_bool else load

    def variable(var: Var) -> Var:
        represented = convert(var, rule, memo)
        assert isinstance(represented, Var)
        return represented

    def change(original: Stmt) -> list[Stmt]:
        stmt = with_bound_variable(with_expressions(original, lambda expr: convert(expr, rule, memo)), variable)
        if isinstance(stmt, Store):
            stmt = replace(stmt, value=make.cast(stmt.value, views[stmt.buffer].dtype))
        if isinstance(stmt, Access):
            view = views[stmt.buffer]
            return [replace(stmt, buffer=view, indices=_position(stmt.buffer, view, stmt.indices))]
        return [replace(stmt, buffer=views[stmt.buffer]) if isinstance(stmt, Allocate) else stmt]

    return replace(kernel, bindings=tuple(bindings), body=map_statements(kernel.body, change))


def _stored_type(dtype: DType) -> DType:
    return UINT16 if dtype.is_small_float else UINT8 if dtype.is_bool else dtype


def _flat_view(buffer: Buffer, is_addressed: bool) -> Buffer:
    """A local buffer of one element has no dimension, and is printed as a variable."""
    size = make.product(buffer.shape)
    shape = () if buffer.scope == "local" and size is make.ONE and not is_addressed else (size,)
    return replace(buffer, dtype=_stored_type(buffer.dtype), shape=shape, may_spill=False)


def _position(buffer: Buffer, view: Buffer, indices: Sequence[Expr]) -> tuple[Expr, ...]:
    return (make.flatten(indices, buffer.shape),) if view.shape else ()


def _passed_as(scalar: Var) -> tuple[Var, Expr]:
    """A parameter that every dialect can declare, and the scalar's value in terms of it."""
    if scalar.dtype.is_bool:
        return (byte := Var(scalar.name, UINT8, is_from_host=True)), make.cast(byte, BOOL)
    if scalar.dtype.is_small_float:
        return (wide := Var(scalar.name, FLOAT32, is_from_host=True)), _rounded(wide, scalar.dtype)
    return scalar, scalar


def _bits(constant: Const) -> int:
    if constant.dtype == FLOAT16:
        return int.from_bytes(struct.pack("<e", constant.value), "little")
    return int.from_bytes(struct.pack("<f", constant.value)[2:], "little")


def _widened(original: Expr, represented: Expr) -> Expr:
    if not original.dtype.is_small_float:
        return represented
    if isinstance(original, Const):
        return Const(original.value, FLOAT32)
    return Op(f"{_NAMES[original.dtype.kind]}_to_float", FLOAT32, represented)


def _rounded(value: Expr, dtype: DType) -> Expr:
    # Rounding to odd first makes the second rounding act as the only one.
    is_longer = value.dtype == FLOAT64 or (dtype == BFLOAT16 and value.dtype.is_integer and value.dtype.bits > 16)
    single = Op("round_to_odd", FLOAT32, value) if is_longer else make.cast(value, FLOAT32)
    return Op(f"float_to_{_NAMES[dtype.kind]}", UINT16, single)


def _represent(node: Expr, args: list[Expr]) -> Expr:
    if not any(part.dtype.is_small_float for part in (node, *node.args)):
        return rebuild(node, args)
    if isinstance(node, Const):
        return Const(_bits(node), UINT16)
    if isinstance(node, Fault):
        return Fault(node.message, UINT16, args)
    if isinstance(node, Var):
        return Var(node.name, UINT16)
    if isinstance(node, Extern):  # C functions take and give floats
        dtype = FLOAT32 if node.dtype.is_small_float else node.dtype
        call = Extern(node.name, dtype, list(map(_widened, node.args, args)))
        return call if dtype == node.dtype else _rounded(call, node.dtype)
    assert isinstance(node, Op)
    if node.name in ("select", "reinterpret"):
        return make.fold(Op(node.name, _stored_type(node.dtype), *args))
    if node.name == "nextafter":
        return next_after(args[0], args[1], lambda bits: _widened(node, bits), _INFINITY_BITS[node.dtype.kind])
    wide = [_widened(original, arg) for original, arg in zip(node.args, args, strict=True)]
    if not node.dtype.is_small_float:
        return make.fold(Op(node.name, node.dtype, *wide))
    return _rounded(wide[0] if is_op(node, "cast") else make.op(node.name, *wide), node.dtype)
