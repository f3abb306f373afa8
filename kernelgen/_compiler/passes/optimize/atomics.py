"""Leaves only the atomic operations that the target has. The others become compare-and-exchange loops."""

from __future__ import annotations

from dataclasses import replace

from kernelgen._core.dtype import BOOL, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Allocate, Atomic, Body, Let, Stmt, Store, While
from kernelgen._core.ir.walk import map_statements
from kernelgen._core.target.capabilities import Capabilities


def expand_atomics(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    """Those on complex numbers are left to `pairs.py`."""

    def expand(stmt: Stmt) -> Body:
        is_real = isinstance(stmt, Atomic) and not stmt.value.dtype.is_complex
        return expand_atomic(stmt, capabilities) if isinstance(stmt, Atomic) and is_real else (stmt,)

    return replace(kernel, body=map_statements(kernel.body, expand))


def expand_atomic(stmt: Atomic, capabilities: Capabilities) -> Body:
    is_float = stmt.value.dtype.is_float
    is_extended = stmt.value.dtype.bits == 64 and stmt.operation not in ("add", "exchange", "compare_exchange")
    if stmt.operation == "mul" or (is_extended and not capabilities.has_all_int64_atomics):
        return _retry(stmt)
    if stmt.operation in ("min", "max"):
        return (stmt,) if capabilities.has_atomic_min_max and not is_float else _retry(stmt)
    if stmt.operation == "add" and is_float:
        return (stmt,) if capabilities.has_float_atomic_add else _retry(stmt)
    return _on_bits(stmt) if is_float or stmt.value.dtype.bits == 64 else (stmt,)


def _bits(value: Expr) -> Expr:
    return make.reinterpret(value, DType("uint", value.dtype.bits))


def _result(stmt: Atomic, old_bits: Expr) -> Body:
    return (Let(stmt.result, make.reinterpret(old_bits, stmt.result.dtype)),) if stmt.result else ()


def _on_bits(stmt: Atomic) -> Body:
    old = Var("old.bits", _bits(stmt.value).dtype)
    on_bits = replace(
        stmt, value=_bits(stmt.value), expected=stmt.expected and _bits(stmt.expected), result=stmt.result and old
    )
    return (on_bits, *_result(stmt, old))


def _retry(stmt: Atomic) -> Body:
    """The first guess at the old value is zero, so that nothing is ever read except atomically."""
    origin, operand = stmt.origin, Var("operand", stmt.value.dtype)
    guess, is_stale = Buffer("guess", _bits(operand).dtype, (), "local"), Buffer("is_stale", BOOL, (), "local")
    old, found = Load(guess, ()), Var("found", guess.dtype)
    wanted = _bits(make.op(stmt.operation, make.reinterpret(old, operand.dtype), operand))
    attempt = (
        Atomic("compare_exchange", stmt.buffer, stmt.indices, wanted, found, origin, old),
        Store(is_stale, (), make.op("ne", found, old), origin),
        Store(guess, (), found, origin),
    )
    return (
        Let(operand, stmt.value),
        Allocate(guess, origin),
        Store(guess, (), make.constant(0, guess.dtype), origin),
        Allocate(is_stale, origin),
        Store(is_stale, (), make.TRUE, origin),
        While(Load(is_stale, ()), attempt, origin),
        *_result(stmt, old),
    )
