"""The classic classes of expressions and statements that `kernelgen.tir` has as operators and builders."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from kernelgen import te, tir
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir import expr as ir
from kernelgen._core.ir import make
from kernelgen._core.ir.walk import substitute
from kernelgen._language.tensor import axis
from kernelgen._language.tensor.calls import code_of
from kernelgen._language.tensor.expression import PrimExpr, held_node, index_of, node_of, value_of
from kernelgen._language.tensor.pointers import Stmt
from kernelgen._language.tensor.reducers import Reduce
from kernelgen.compat._adapt import instance_of, old_class
from kernelgen.runtime import convert


class DataType(str):
    """A dtype, which is a string here, with the fields of the classic class."""

    def __new__(cls, type_str: object) -> DataType:
        return super().__new__(cls, parse_dtype(type_str))

    @property
    def bits(self) -> int:
        return parse_dtype(self).bits

    @property
    def lanes(self) -> int:
        return parse_dtype(self).lanes

    def itemsize(self) -> int:
        return parse_dtype(self).itemsize


class Analyzer:
    """Simplifies sizes and indices."""

    def simplify(self, expr: object) -> PrimExpr:
        node = node_of(expr)
        if not node.dtype.is_integer or node.dtype.lanes > 1:
            return PrimExpr(simplify(node))
        return value_of(simplify(index_of(expr, "The expression"))).astype(node.dtype)

    canonical_simplify = rewrite_simplify = simplify

    def can_prove_equal(self, lhs: object, rhs: object) -> bool:
        return same_as(self.simplify(lhs), self.simplify(rhs))


def _statement(code: object) -> Stmt:
    return Stmt(code_of(code))


def same_as(a: object, b: object) -> bool:
    return held_node(a) is held_node(b) if isinstance(a, PrimExpr) and isinstance(b, PrimExpr) else a is b


def operands(expr: PrimExpr) -> list[PrimExpr]:
    return [value_of(node) if node.dtype.is_index else PrimExpr(node) for node in held_node(expr).args]


def cast(src: object, dtype: object) -> PrimExpr:
    return tir.Cast(dtype, src)


def _range(begin: Any, end: Any = None) -> axis.Range:
    return _range(0, begin) if end is None else _from_min_extent(begin, Analyzer().simplify(end - begin))


def _from_min_extent(min_value: Any, extent: Any) -> axis.Range:
    return axis.Range(convert(min_value), convert(extent))


def _let(var: object, value: object, body: object) -> PrimExpr:
    return PrimExpr(substitute(node_of(body), {node_of(var): node_of(cast(value, node_of(var).dtype))}))


def _shuffle(vectors: Sequence[object], indices: Sequence[int]) -> PrimExpr:
    lanes = [make.lane(vector, lane) for vector in map(node_of, vectors) for lane in range(vector.dtype.lanes)]
    return PrimExpr(make.pack([lanes[index] for index in indices]))


def _if_then_else(condition: object, then_case: object, else_case: object = None) -> Stmt:
    builder = tir.ir_builder.create()
    with builder.if_scope(condition):
        builder.emit(then_case)
    with builder.else_scope():
        builder.emit(else_case or [])
    return builder.get()


def _holds(test: Callable[[ir.Expr], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, PrimExpr) and test(held_node(value))


def _operation(name: str, function: Callable[..., Any], *operations: str) -> Any:
    is_instance = _holds(lambda node: ir.is_op(node, *operations or [name.lower()]))
    return old_class(name, lambda a, b: function(convert(a), b), is_instance)


Range = old_class(
    "Range", _range, instance_of(axis.Range), from_min_extent=_from_min_extent, make_by_min_extent=_from_min_extent
)
Array = old_class("Array", convert, instance_of(list, tuple))

_PYTHON_OPERATORS = ("Add", "Sub", "Mul", "FloorDiv", "EQ", "NE", "LT", "LE", "GT", "GE")
_CLASSES = [
    *(_operation(name, getattr(operator, name.lower())) for name in _PYTHON_OPERATORS),
    _operation("Div", te.div, "div", "truncdiv"),
    _operation("Mod", te.truncmod, "truncmod", "fmod"),
    _operation("FloorMod", te.floormod),
    _operation("Min", te.min),
    _operation("Max", te.max),
    _operation("And", te.all),
    _operation("Or", te.any),
    old_class("Let", _let, lambda _: False),  # its value is put in place at once
    old_class("Shuffle", _shuffle, _holds(lambda node: ir.is_op(node, "pack"))),
    old_class("StringImm", str, instance_of(str)),
    *(old_class(name, operator.getitem, _holds(instance_of(ir.Load))) for name in ("BufferLoad", "ProducerLoad")),
]
EXPRESSIONS = {
    **{each.__name__: each for each in _CLASSES},
    **{name: getattr(tir, name) for name in tir.__all__ if name[0].isupper()},
    **dict.fromkeys(("Expr", "ExprOp", "PrimExprWithOp"), PrimExpr),
    "ConstExpr": (tir.IntImm, tir.FloatImm),
    "Reduce": Reduce,
    "SizeVar": tir.Var,
    "UIntImm": tir.IntImm,
}
STATEMENTS = {
    "BufferStore": lambda buffer, value, indices: buffer.vstore(indices, value),
    "Evaluate": _statement,
    "IfThenElse": _if_then_else,
    "SeqStmt": _statement,
    "Stmt": Stmt,
    "stmt_seq": lambda *statements: _statement(statements),
}
GENERIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": te.div,
    "floordiv": te.floordiv,
    "cast": cast,
}
OPERATORS = GENERIC | {
    "address_of": functools.partial(tir.call_intrin, "handle", "tir.address_of"),
    "bitwise_and": operator.and_,
    "bitwise_not": operator.invert,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "infinity": functools.partial(tir.const, float("inf")),
    "pow": te.power,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "tvm_storage_sync": functools.partial(tir.call_intrin, None, "tir.tvm_storage_sync"),
}
