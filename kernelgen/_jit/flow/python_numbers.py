"""Python's numbers when only a kernel knows them: a loop's index, `count += 1`, `float(x[i])`.

They take the type of the array that they meet. Where Python would raise an error, or need more than 63 bits for an
integer, the call fails.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgen._core.arith.exact import as_index
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.ranges import within_ranges
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import BOOL, COMPLEX128, FLOAT32, FLOAT64, INT64, DType, parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr, Fault
from kernelgen._core.ir.varying import Varying, varyings
from kernelgen._core.ir.walk import variables
from kernelgen._core.origin import user_origin
from kernelgen._jit.numbers import RuntimeNumber
from kernelgen._language.tensor import arithmetic, context
from kernelgen._language.tensor.expression import NotConstantError, PrimExpr, expr_of, held_node
from kernelgen._language.tensor.looping import facts_about
from kernelgen._language.tensor.scalars import Element, MixedElement, WeakElement, example_of
from kernelgen._language.tensor.whole import Whole, held_type
from kernelgen.ops import _types as types
from kernelgen.ops._promotion import common_type, is_plain_expression

# In the order in which Python widens them.
TYPES: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT64, complex: COMPLEX128}
# The magnitude up to which integers are kept. A step of at most `_SMALL` is not checked, since a billion of them fit
# between this and the end of int64.
LIMIT, _SMALL = 2**62, 2**32
TOO_LARGE = "This Python integer needs more than the 63 bits that a kernel has for it."
_MOST_FACTORS = 8
# No loop runs for longer.
_MOST_PASSES = 2**48


def checked(value: Expr, holds: Expr, rule: str) -> Expr:
    """A value that makes the call fail unless a condition holds."""
    holds = simplify(holds, facts_about(holds)) if holds.is_pure else holds
    if holds is make.TRUE:
        return value
    return make.select(holds, value, Fault(f"{user_origin('')}{rule}", value.dtype))


def python_type(value: Any) -> type | None:
    """If it is a number of Python's own, or stands for one."""
    cls = type(example_of(value) if isinstance(value, PythonNumber | RuntimeNumber) else value)
    return cls if cls in TYPES else None


def node_as(value: Any, dtype: DType) -> Expr:
    """Any scalar, converted."""
    if type(value) is int and dtype == INT64 and abs(value) > LIMIT:
        raise NotConstantError(user_origin(str(value)).explain(TOO_LARGE))
    if isinstance(value, Whole) and not isinstance(value, PythonNumber | MixedElement):
        return make.cast(expr_of(value), dtype)
    return held_node(types.cast(value, dtype))


def magnitude(value: Any) -> float:
    """A bound on an integer."""
    if not isinstance(value, PrimExpr | Whole):
        return abs(int(value))
    node = node_as(value, INT64)
    facts, known = Facts(), varyings(node)
    for var in variables(node, *(end for each in known for end in (each.start, each.stop) if end)):
        if var.dtype.is_integer and var.dtype.bits <= 32:
            facts = facts.within(as_index(var), make.index(-(2**31) + 1), make.index(int(var.dtype.limits[1]) + 1))
        elif isinstance(var, Varying) and var.stop is None and var.source is None:
            facts = facts.within(var.index, make.index(-_MOST_PASSES), make.index(_MOST_PASSES))
    low, high = within_ranges(facts, known).interval(as_index(node) if node.is_pure else node)
    return min(max(-low, high), value.bound if isinstance(value, PythonNumber) else LIMIT)


def number_of(node: Expr, bound: float = LIMIT) -> Any:
    """Python's own number, if it is a constant."""
    if node.dtype.is_index:
        node = make.cast(node, INT64)
    cls = next(cls for cls, dtype in TYPES.items() if dtype == node.dtype)
    return cls(node.value) if isinstance(node, Const) else PythonNumber(node, cls, bound)


def within_limit(value: Expr, estimate: Expr) -> Any:
    """An integer, given another number that is about as large and cannot have wrapped."""
    fits = make.op("lt", make.op("abs", estimate), make.constant(LIMIT, estimate.dtype))
    return number_of(checked(value, fits, TOO_LARGE))


def _compared(name: str, a: Any, b: Any) -> Any:
    dtype = FLOAT64 if float in (python_type(a), python_type(b)) else INT64
    x, y = node_as(a, dtype), node_as(b, dtype)
    if dtype == INT64 and x.is_pure and y.is_pure:
        return number_of(simplify(make.op(name, as_index(x), as_index(y)), facts_about(x, y)))
    return number_of(make.op(name, x, y))


def _divisor(value: Any, dtype: DType) -> Expr:
    if python_type(value) and not isinstance(value, PrimExpr) and value == 0:
        raise ZeroDivisionError("division by zero")
    is_usable = node_as(value != 0, BOOL)
    return checked(node_as(value, dtype), is_usable, "Python raises ZeroDivisionError here.")


def _of_floats(name: str, a: Any, b: Any) -> Any:
    x, y = node_as(a, FLOAT64), _divisor(b, FLOAT64) if name in ("div", "floordiv", "floormod") else node_as(b, FLOAT64)
    result = arithmetic.binary(name, x, y)
    if name == "pow" and not (type(b) is int and b >= 0):
        result = unless_out_of_range(result, [x, y], "This power is complex, or Python raises an error for it.")
    return number_of(result)


def unless_out_of_range(result: Expr, operands: list[Expr], rule: str) -> Expr:
    """Python makes neither NaN nor infinity of finite numbers."""
    is_finite = [
        make.op("lt", make.op("abs", each), make.constant(math.inf, each.dtype)) for each in (result, *operands)
    ]
    return checked(result, make.op("or", is_finite[0], make.op("not", make.all_of(is_finite[1:]))), rule)


def _of_integers(name: str, a: Any, b: Any) -> Any:
    first, second = magnitude(a), magnitude(b)
    if name in ("pow", "shl"):
        return _power(a, b) if name == "pow" else a * (2**b)
    x, y = node_as(a, INT64), _divisor(b, INT64) if name in ("floordiv", "floormod") else node_as(b, INT64)
    if name == "shr":
        y = checked(make.op("min", y, 63), node_as(b >= 0, BOOL), "Python raises ValueError for a negative shift.")
    result = make.op(name, x, y)
    if name == "mul" and first * second > LIMIT:
        return within_limit(result, make.op("mul", make.cast(x, FLOAT32), make.cast(y, FLOAT32)))
    if name in ("add", "sub") and first + second > LIMIT and min(first, second) > _SMALL:
        return within_limit(result, make.op(name, make.cast(x, FLOAT32), make.cast(y, FLOAT32)))
    masks = [each for each in (a, b) if type(each) is int and each >= 0 and name == "bit_and"]
    bounds = {"add": first + second, "sub": first + second, "mul": first * second, "floormod": second}
    bounds |= {"floordiv": first, "shr": first}
    return number_of(result, min(bounds.get(name, 2 * max(first, second)), LIMIT, *masks))


def _power(base: Any, exponent: Any) -> Any:
    if type(exponent) is int and exponent <= _MOST_FACTORS:
        return math.prod([base] * exponent) if exponent >= 0 else _of_floats("pow", base, exponent)
    x, y = node_as(base, INT64), node_as(exponent, INT64)
    is_natural, bits = exponent >= 0, math.log2(max(magnitude(base), 1)) * magnitude(exponent)
    if x.is_pure and y.is_pure and (bits > math.log2(LIMIT) or (bits and is_natural is not True)):
        rule = "This power may be a float, or need more than 63 bits."  # so its loop is better unrolled
        raise NotConstantError(user_origin("**").explain(rule, "Make its base a float, as in 2.0 ** n."))
    result = make.op("pow", x, checked(y, node_as(is_natural, BOOL), "A negative power of an integer is a float."))
    if bits > math.log2(LIMIT):
        return within_limit(result, make.op("pow", make.cast(x, FLOAT32), make.cast(y, FLOAT32)))
    return number_of(result, math.ceil(2**bits))


def _arithmetic(name: str, a: Any, b: Any) -> Any:
    kinds = {python_type(a), python_type(b)}
    if complex in kinds:
        if name not in ("add", "sub", "mul", "div", "pow", "eq", "ne"):
            return NotImplemented
        second = _divisor(b, COMPLEX128) if name == "div" else node_as(b, COMPLEX128)
        return number_of(arithmetic.binary(name, node_as(a, COMPLEX128), second))
    if name in ("lt", "le", "gt", "ge", "eq", "ne"):
        return _compared(name, a, b)
    if kinds == {bool} and name.startswith("bit_"):
        return number_of(arithmetic.binary(name, node_as(a, BOOL), node_as(b, BOOL)))
    return _of_floats(name, a, b) if float in kinds or name == "div" else _of_integers(name, a, b)


def _operator(special: str, name: str, reflected: bool = False) -> Callable[..., Any]:
    inherited = getattr(Element, f"__{'r' * reflected}{special}__")

    def apply(self: PythonNumber, other: Any) -> Any:
        if python_type(other):
            return _arithmetic(name, other, self) if reflected else _arithmetic(name, self, other)
        if isinstance(other, MixedElement) and not context.is_in_element():
            return NotImplemented
        if is_plain_expression(other) or (context.is_in_element() and isinstance(other, Whole) and not other.ndim):
            dtype = held_type(other).scalar
            own = self.astype(common_type([dtype, type(self._example)]))
            return getattr(PrimExpr, f"__{'r' * reflected}{special}__")(PrimExpr(held_node(own)), other)
        if name in ("eq", "ne") and isinstance(other, Whole | np.generic | np.ndarray):
            return self._compared("equal" if name == "eq" else "not_equal", other)
        return inherited(self, other)

    return apply


def _operators(special: str, name: str = "") -> tuple[Callable[..., Any], ...]:
    """Plain, reflected and in place."""
    plain = _operator(special, name or special)
    return plain, _operator(special, name or special, reflected=True), plain


class PythonNumber(WeakElement):
    """`bound` is the greatest magnitude of an integer."""

    def __init__(self, node: Expr, cls: type, bound: float) -> None:
        super().__init__(node)
        self._example, self.bound = cls(1), bound

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv", "div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv")
    __mod__, __rmod__, __imod__ = _operators("mod", "floormod")
    __and__, __rand__, __iand__ = _operators("and", "bit_and")
    __or__, __ror__, __ior__ = _operators("or", "bit_or")
    __xor__, __rxor__, __ixor__ = _operators("xor", "bit_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("lshift", "shl")
    __rshift__, __rrshift__, __irshift__ = _operators("rshift", "shr")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = (_operator(x, x) for x in ("lt", "le", "gt", "ge", "eq", "ne"))
    __hash__ = Element.__hash__

    def _unary(self, function: Callable[[PrimExpr], PrimExpr]) -> Any:
        node = make.cast(self._node, INT64) if self._type.is_bool else self._node
        return number_of(held_node(function(PrimExpr(node))), self.bound)

    def __neg__(self) -> Any:
        return self._unary(operator.neg)

    def __pos__(self) -> Any:
        return self._unary(operator.pos)

    def __abs__(self) -> Any:
        return self._unary(operator.abs)

    def __invert__(self) -> Any:
        return -self + ~(self._example * 0)

    @property  # type: ignore[misc]
    def real(self) -> Any:
        return number_of(make.parts(self._node)[0]) if self._type.is_complex else +self

    @property  # type: ignore[misc]
    def imag(self) -> Any:
        return number_of(make.parts(self._node)[1]) if self._type.is_complex else 0 * self._example

    def conjugate(self) -> Any:
        return number_of(make.pair(held_node(self.real), held_node(-self.imag))) if self._type.is_complex else +self

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        """As in NumPy, an integer must fit."""
        node, target = self._node, parse_dtype(dtype).scalar
        if self._type == INT64 != target and target.is_integer and not target.holds(-(most := magnitude(self)), most):
            low, high = target.limits
            fits = make.op("and", node_as(self >= int(low), BOOL), node_as(self <= min(int(high), LIMIT), BOOL))
            node = checked(node, fits, f"This Python integer does not fit {target}.")
        converted = PrimExpr(node).astype(dtype)
        return converted if context.is_in_element() else Element(held_node(converted))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._example if context.is_asked_by_traced_code() else self)

    def __repr__(self) -> str:
        return self._required_constant() if context.is_asked_by_traced_code() else super().__repr__()

    def __format__(self, spec: str = "") -> str:
        return self._required_constant() if context.is_asked_by_traced_code() else super().__repr__()

    __str__ = __format__

    def _required_constant(self) -> Any:
        rule = (
            "This number is known only when the kernel runs, so Python cannot use it to pick from a list, or as text."
        )
        raise NotConstantError(
            user_origin(self._spelling).explain(rule, "Keep the items in one array, and index that.")
        )

    __int__ = __float__ = _required_constant
