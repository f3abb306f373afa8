"""Replaces vectors of bools by masks.

A vector comparison gives a signed integer as wide as its operands, with all bits set where it is
true. `blend(mask, a, b)` needs a mask as wide as `a`, and evaluates both sides.
"""

from __future__ import annotations

from kernelgen._core.dtype import BOOL, INT32, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, HelperCall, HelperFunction, Op, int_value
from kernelgen._core.ir.operations import COMPARISONS
from kernelgen._core.ir.walk import convert, map_expressions

_BITWISE = {"and": "bit_and", "or": "bit_or", "not": "bit_not"}


class Masks:
    """One instance serves all the kernels of a source, which then share its helpers."""

    def __init__(self) -> None:
        self._memo: dict[Expr, Expr] = {}
        self._functions: dict[HelperFunction, HelperFunction] = {}

    def __call__(self, expr: Expr) -> Expr:
        return convert(expr, self._rule, self._memo)

    def _rule(self, node: Expr, args: list[Expr]) -> Expr:
        if isinstance(node, HelperCall):
            old = node.function
            if old not in self._functions:
                self._functions[old] = HelperFunction(
                    old.name, old.params, self(old.result), map_expressions(old.body, self)
                )
            return HelperCall(self._functions[old], args)
        if not isinstance(node, Op) or not any(_is_bool_vector(part) for part in (node, *node.args)):
            return node.with_args(args)
        first, lanes = args[0], node.dtype.lanes
        if node.name == "lane":
            return Op("ne", BOOL, make.lane(first, int_value(args[1]) or 0), make.constant(0, first.dtype.scalar))
        if node.name in ("broadcast", "pack"):
            return Op(node.name, INT32.with_lanes(lanes), *(make.op("neg", make.cast(arg, INT32)) for arg in args))
        if node.name == "cast":
            if node.dtype.is_float and first.dtype.bits < 32:  # gcc converts narrower integers lane by lane
                first = make.cast(first, INT32.with_lanes(lanes))
            return make.cast(Op("neg", first.dtype, first), node.dtype)
        if node.name == "select":
            then, otherwise = args[1], make.cast(args[2], args[1].dtype)
            if first.dtype.lanes == 1:
                return Op("select", then.dtype, first, then, otherwise)
            return Op("blend", then.dtype, make.cast(first, _mask_for(then.dtype)), then, otherwise)
        operands = [make.cast(arg, first.dtype) for arg in args]
        return Op(node.name if node.name in COMPARISONS else _BITWISE[node.name], _mask_for(first.dtype), *operands)


def _is_bool_vector(node: Expr) -> bool:
    return node.dtype.is_bool and node.dtype.lanes > 1


def _mask_for(dtype: DType) -> DType:
    return DType("int", dtype.bits, dtype.lanes)
