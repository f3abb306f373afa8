"""The expression that users hold: a thin wrapper that gives an IR node Python's operators."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from kernelgen._core import hooks
from kernelgen._core.arith.exact import as_index
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INT32, INT64, DType, Number, parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Const, Expr, Op, Var, is_op
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.walk import postorder, variables
from kernelgen._language.tensor import arithmetic, context, promote
from kernelgen._language.tensor.promote import Operand
from kernelgen._language.tensor.type_names import TypeName, type_name
from kernelgen._language.tensor.wording import shown
from kernelgen.errors import DefinitionError

Function = TypeVar("Function", bound=Callable[..., Any])


def whole_operation(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(hooks.operators(), name)
    return function


def named(name: str, function: Function, doc: str | None = None) -> Function:
    """For a public function that another one makes."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc or function.__doc__
    return function


def _operator(name: str, reflected: bool = False) -> Callable[[ExprLike, object], PrimExpr]:
    def apply(self: ExprLike, other: object) -> PrimExpr:
        if not isinstance(other, ExprLike) and promote.number(other) is None:
            return NotImplemented  # type: ignore[no-any-return]
        if isinstance(other, ExprLike) and is_whole_beside(other, self):
            return NotImplemented  # type: ignore[no-any-return]
        a, b = self._as_node(), operand(other)
        return PrimExpr(arithmetic.binary(name, b, a) if reflected else arithmetic.binary(name, a, b))

    return apply


class ExprLike:
    """Anything that can stand in an expression."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: object, **options: Any) -> Any:
        references = sys.getrefcount(options["out"][0]) if "out" in options else 0
        return whole_operation("_numpy_ufunc")(ufunc, method, inputs, options, references)

    def _as_node(self) -> Expr:
        raise DefinitionError(f"{self!r} is not a value.")

    def _is_whole_beside(self, *others: object) -> bool:
        return False

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("floormod"), _operator("floormod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("bit_and"), _operator("bit_and", True)
    __or__, __ror__ = _operator("bit_or"), _operator("bit_or", True)
    __xor__, __rxor__ = _operator("bit_xor"), _operator("bit_xor", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")

    def __neg__(self) -> PrimExpr:
        return PrimExpr(arithmetic.unary("neg", self._as_node()))

    def __pos__(self) -> PrimExpr:
        return PrimExpr(self._as_node())

    def __abs__(self) -> PrimExpr:
        return PrimExpr(arithmetic.unary("abs", self._as_node()))

    def __invert__(self) -> PrimExpr:
        return PrimExpr(arithmetic.unary("bit_not", self._as_node()))

    def equal(self, other: object) -> PrimExpr:
        """The expression `self == other`."""
        return PrimExpr(arithmetic.binary("eq", self._as_node(), operand(other)))

    def astype(self, dtype: object) -> PrimExpr:
        """The value converted to another type. A vector keeps its lanes."""
        value, target = self._as_node(), parse_dtype(dtype)
        return PrimExpr(promote.convert(value, target if target.lanes > 1 else target.with_lanes(value.dtype.lanes)))


class PrimExpr(ExprLike):
    """A scalar or vector value in a tensor expression."""

    __slots__ = ("_node",)

    def __init__(self, node: Expr) -> None:
        self._node = node

    def _as_node(self) -> Expr:
        return self._node

    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __hash__(self) -> int:
        if context.is_asked_by_traced_code() and not uses_an_axis(self):
            return hash(self._required_constant())
        return hash(self._node.value if isinstance(self._node, Const) else self._node)

    @property
    def dtype(self) -> TypeName:
        """Its type: a name, which also equals NumPy's type."""
        name: TypeName = type_name(self._node.dtype)
        return name

    @property
    def name(self) -> str:
        """The name of a variable."""
        variable = _bare_variable(self._node)
        if variable is None:
            raise AttributeError(f"{self} is not a variable, so it has no name.")
        return variable.name

    @property
    def value(self) -> Number:
        """The value of a constant."""
        if (value := constant_of(self)) is None:
            raise AttributeError(f"{self} is not a constant, so it has no value.")
        return value

    @property
    def real(self) -> Any:
        """The real part. A real number is its own."""
        return PrimExpr(make.parts(self._node)[0]) if self._node.dtype.is_complex else self

    @property
    def imag(self) -> Any:
        """The imaginary part. That of a real number is zero."""
        node = self._node
        return PrimExpr(make.parts(node)[1] if node.dtype.is_complex else make.constant(0, node.dtype))

    def conjugate(self) -> Any:
        """With the imaginary part negated."""
        if not self._node.dtype.is_complex:
            return self
        real, imag = make.parts(promote.typed(self._node))
        return PrimExpr(make.pair(real, make.op("neg", imag)))

    def conj(self) -> Any:
        """`conjugate()`."""
        return self.conjugate()

    def __int__(self) -> int:
        return int(self._required_constant())

    def __float__(self) -> float:
        return float(self._required_constant())

    def __index__(self) -> int:
        if self._node.dtype.is_inexact:
            raise TypeError(f"{self} is not an integer.")
        return int(self)

    def __bool__(self) -> bool:
        if (value := constant_of(self)) is not None:
            return bool(value)
        node = self._node
        is_traced = context.is_asked_by_traced_code() and not uses_an_axis(self)
        if is_traced and (truth := context.decide(arithmetic.condition(node))) is not None:
            return truth
        if is_op(node, "eq", "ne") and (same := _is_same_size_or_axis(*node.args)) is not None and not is_traced:
            return same == is_op(node, "eq")
        raise DefinitionError(
            f"Python's if, and, or, not, min and max cannot test `{self}`, which is known only when the kernel runs. "
            "Use te.if_then_else, te.all, te.any, te.min or te.max."
        )

    def __repr__(self) -> str:
        return format_expr(self._node)

    def _required_constant(self) -> Number:
        if (value := constant_of(self)) is None:
            raise NotConstantError(f"{self} is known only when the kernel runs, so it is not a Python number.")
        return value


class NotConstantError(DefinitionError, TypeError):
    """Also a TypeError, which is what NumPy and `operator.index` expect of a non-number."""


def held_node(value: PrimExpr) -> Expr:
    return value._node  # noqa: SLF001


def expr_of(value: ExprLike) -> Expr:
    """What it stands for in an expression. Refuses one that is no single value."""
    return value._as_node()  # noqa: SLF001


def is_whole_beside(value: ExprLike, *others: object) -> bool:
    """Whether an operator on these makes a tensor, and not an expression."""
    return value._is_whole_beside(*others)  # noqa: SLF001


def uses_an_axis(value: object) -> bool:
    return isinstance(value, PrimExpr) and any(var.dtype.is_index for var in variables(held_node(value)))


def constant_of(value: PrimExpr) -> Number | None:
    node = held_node(value)
    is_constant = node.is_pure and not variables(node) and all(part.dtype.lanes == 1 for part in postorder([node]))
    return evaluate(node, {}) if is_constant else None


def _bare_variable(node: Expr) -> Var | None:
    inner = node.args[0] if is_op(node, "cast") and node.args[0].dtype.is_index else node
    return inner if isinstance(inner, Var) else None


def _is_same_size_or_axis(a: Expr, b: Expr) -> bool | None:
    if is_invariant(a) and is_invariant(b):
        return a is b or (a.dtype.is_integer and simplify(as_index(a)) is simplify(as_index(b)))
    first, second = (
        _bare_variable(side.args[0] if is_op(side, "cast") and side.args[0].args else side) for side in (a, b)
    )
    return None if first is None or second is None else first is second


def operand(value: object) -> Operand:
    if isinstance(value, ExprLike):
        return expr_of(value)
    found = promote.number(value)
    if found is None:
        raise DefinitionError(f"Expected a number or an expression, not {shown(value)}.")
    return found


def node_of(value: object) -> Expr:
    return promote.typed(operand(value))


def index_of(value: object, role: str) -> Expr:
    """A subscript, size or bound as an index. A whole float, such as `1024 / 32`, will do."""
    if not isinstance(value, ExprLike) and promote.number(value) is None:
        raise DefinitionError(f"{role} must be an integer, not {shown(value)}.")
    found = operand(value)
    if isinstance(found, Const):
        found = found.value
    if isinstance(found, Expr) and not found.dtype.is_inexact and found.dtype.lanes == 1:
        return as_index(found)
    if isinstance(found, int) or (isinstance(found, float) and found.is_integer()):
        return make.index(int(found))
    dtype = found.dtype if isinstance(found, Expr) else "a fraction"
    raise DefinitionError(f"{role} must be an integer, but {value!r} is {dtype}.")


def scalar_condition(value: object, role: str) -> Expr:
    condition = arithmetic.condition(operand(value))
    if condition.dtype.lanes > 1:
        raise DefinitionError(f"{role} must be a scalar condition, not {condition.dtype}.")
    return condition


def value_type(*extents: Expr) -> DType:
    """The type of an axis used as a value: int32, unless its extent needs more."""
    for node in postorder(extents):
        if (isinstance(node, Var) and node.dtype == INT64) or (isinstance(node, Const) and abs(node.value) >= 2**31):
            return INT64
    return INT32


def value_of(index: Expr) -> PrimExpr:
    """An index as users see it."""
    is_size = isinstance(index, Op) and index.name == "cast"
    return PrimExpr(index.args[0] if is_size else make.cast(index, value_type(index)))
