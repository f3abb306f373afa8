"""The classic node classes. Calling one builds an expression; `isinstance` tests an expression's form."""

from __future__ import annotations

from kernelgen._core.dtype import MAX_LANES
from kernelgen._core.ir import expr, make
from kernelgen._core.ir.expr import Const, Expr, int_value, is_op
from kernelgen._language.tensor import arithmetic, promote
from kernelgen._language.tensor.declare import var
from kernelgen._language.tensor.expression import PrimExpr, expr_of, index_of, node_of, operand
from kernelgen._language.tensor.functions import const, if_then_else
from kernelgen.errors import DefinitionError


class _NodeClass(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, PrimExpr) and cls._matches(expr_of(value))

    def _matches(cls, node: Expr) -> bool:
        name = cls.__name__
        if name in ("IntImm", "FloatImm"):
            return isinstance(node, Const) and node.dtype.is_float == (name == "FloatImm")
        is_axis = is_op(node, "cast") and isinstance(node.args[0], expr.Var) and node.args[0].dtype.is_index
        return name == "Var" if is_axis or isinstance(node, expr.Var) else is_op(node, name.lower())


class _ClassicNode(PrimExpr, metaclass=_NodeClass):
    __slots__ = ()


class Var(_ClassicNode):
    """A variable, as `te.var` gives it."""

    def __init__(self, name: str, dtype: object = "int32") -> None:
        super().__init__(node_of(var(name, dtype)))


class IntImm(_ClassicNode):
    """A constant of an integer type."""

    def __init__(self, dtype: object, value: object) -> None:
        super().__init__(node_of(const(value, dtype)))


class FloatImm(_ClassicNode):
    """A constant of a float type."""

    def __init__(self, dtype: object, value: object) -> None:
        super().__init__(node_of(const(value, dtype)))


class Cast(_ClassicNode):
    """`value` converted to another type."""

    def __init__(self, dtype: object, value: object) -> None:
        given = operand(value)
        super().__init__(node_of(PrimExpr(given).astype(dtype) if isinstance(given, Expr) else const(given, dtype)))


class Select(_ClassicNode):
    """The same as `if_then_else`."""

    def __init__(self, condition: object, true_value: object, false_value: object) -> None:
        super().__init__(node_of(if_then_else(condition, true_value, false_value)))


class Not(_ClassicNode):
    """The opposite of a condition."""

    def __init__(self, a: object) -> None:
        super().__init__(make.op("not", arithmetic.condition(operand(a))))


class Broadcast(_ClassicNode):
    """A vector with `value` in every lane."""

    def __init__(self, value: object, lanes: object) -> None:
        scalar = node_of(value)
        super().__init__(make.broadcast(scalar, _lane_count(lanes, scalar)))


class Ramp(_ClassicNode):
    """The vector `base, base + stride, ...`."""

    def __init__(self, base: object, stride: object, lanes: object) -> None:
        first, step = promote.unify(operand(base), operand(stride))
        count = _lane_count(lanes, first)
        if not first.dtype.is_integer:
            raise DefinitionError(f"A ramp needs integers, not {first.dtype}.")
        super().__init__(make.ramp(first, step, count) if count > 1 else first)


def _lane_count(lanes: object, element: Expr) -> int:
    count = int_value(index_of(lanes, "The number of lanes")) or 0
    if not 1 <= count <= MAX_LANES or element.dtype.lanes > 1:
        raise DefinitionError(f"A vector has from 1 to {MAX_LANES} scalar lanes, not {lanes!r} of {element.dtype}.")
    return count
