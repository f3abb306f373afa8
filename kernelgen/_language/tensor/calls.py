"""Calls of C functions, of Python functions and of classic intrinsics, and the statements that they make."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from kernelgen._core.dtype import FLOAT64, HANDLE, INT32, DType, parse_dtype
from kernelgen._core.ir import expr as ir
from kernelgen._core.ir.expr import Address, Expr, Extern, Load
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.stmt import Barrier, Evaluate
from kernelgen._core.origin import user_origin
from kernelgen._language.tensor import functions, promote
from kernelgen._language.tensor.expression import PrimExpr, node_of, operand
from kernelgen._language.tensor.pointers import Buffer, Stmt, view_of
from kernelgen._language.tensor.producers import Code
from kernelgen._language.tensor.wording import shown
from kernelgen.errors import DefinitionError


class PackedCall(Expr):
    """A call of a registered Python function. Each of `pieces` is a text, a buffer, or a position in `args`."""

    __slots__ = ("name", "pieces")
    name: str
    pieces: tuple[str | ir.Buffer | int, ...]

    def __new__(cls, name: str, pieces: Sequence[str | ir.Buffer | int], args: Sequence[Expr]) -> PackedCall:
        node = cls._create(INT32, tuple(args), False)
        node.name, node.pieces = name, tuple(pieces)
        return node

    def with_args(self, args: Sequence[Expr]) -> Expr:
        return PackedCall(self.name, self.pieces, args)


def code_of(code: object) -> Code:
    """What `emit` takes and an extern's function gives: statements, a call, or a list of them."""
    if isinstance(code, Sequence) and not isinstance(code, str):
        parts = list(map(code_of, code))
        return Code(tuple(s for part in parts for s in part.body), tuple(i for part in parts for i in part.imports))
    if isinstance(code, Stmt):
        return code._code  # noqa: SLF001
    if not isinstance(code, PrimExpr | int):
        raise DefinitionError(f"Expected the result of an ir_builder's get(), or a call, not {shown(code)}.")
    call = node_of(code)
    return Code((Evaluate(call, user_origin(format_expr(call))),) if isinstance(call, Extern | PackedCall) else ())


def _result_type(dtype: object) -> DType:
    return HANDLE if dtype == "handle" else INT32 if dtype in (None, "", "void") else parse_dtype(dtype)


def call_extern(dtype: object, func_name: str, *args: object) -> PrimExpr:
    """A call of a C function that the target has, or that the pragma "import_c" supplies."""
    if not isinstance(func_name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", func_name):
        raise DefinitionError(f"{func_name!r} is not the name of a C function.")
    operands = [node_of(arg.access_ptr("rw") if isinstance(arg, Buffer) else arg) for arg in args]
    return PrimExpr(Extern(func_name, _result_type(dtype), operands))


def call_packed(name: str, *args: object) -> PrimExpr:
    """A call of a Python function from `kernelgen.register_func`. Buffers reach it as NDArrays."""
    scalars: list[Expr] = []
    pieces: list[str | ir.Buffer | int] = []
    for arg in args:
        pieces.append(arg if isinstance(arg, str) else view_of(arg).memory if isinstance(arg, Buffer) else len(scalars))
        if isinstance(pieces[-1], int):
            scalars.append(promote.literal(arg, FLOAT64) if isinstance(arg, float) else node_of(arg))
    return PrimExpr(PackedCall(str(name), pieces, scalars))


# Stands for an atomic addition until a builder gives it a statement of its own.
ATOMIC_ADD = "atomic add"


def call_intrin(dtype: object, func_name: str, *args: Any) -> Any:
    """An intrinsic by its classic name: a math function such as "tir.exp", or one of a few others."""
    name = str(func_name).removeprefix("tir.")
    if name == "tvm_storage_sync":
        return Stmt(Code((Barrier(user_origin("barrier"), covers_global=True),)))
    if name in ("address_of", "tvm_address_of") and isinstance(element := node_of(args[0]), Load):
        return PrimExpr(Address(element.buffer, element.args, True))
    if name == "atomic_add" and isinstance(pointer := node_of(args[0]), Address):
        added = promote.convert(operand(args[1]), pointer.buffer.dtype)
        return PrimExpr(Extern(ATOMIC_ADD, added.dtype, [pointer, added]))
    function = getattr(functions, {"pow": "power", "fabs": "abs"}.get(name, name), None)
    if getattr(function, "__module__", None) != functions.__name__ or name.startswith("_") or function is None:
        raise DefinitionError(
            f"There is no intrinsic {func_name!r}. Use call_extern to call a C function of the target."
        )
    return (function(dtype, *args) if name == "reinterpret" else function(*args)).astype(_result_type(dtype))
