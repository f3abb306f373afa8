"""Floats that are known only at the call. The host does their arithmetic, and kernels get the results."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from kernelgen._dtype import BOOL, FLOAT64, DType, parse_dtype
from kernelgen._ir.expr import Var
from kernelgen._origin import user_origin
from kernelgen._tensor.constants import constant
from kernelgen._tensor.expression import ExprLike, NotConstantError, PrimExpr
from kernelgen._tensor.promote import WeakFloat
from kernelgen.errors import ArgumentError

_OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow"}
_OPERATORS |= {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}


class Tape:
    """The scalar arguments of a traced function, and then the values that it derives from them."""

    def __init__(self, arguments: int) -> None:
        self._arguments = arguments
        self._steps: list[tuple[Callable[..., Any], list[int]]] = []
        # The position of each variable's value.
        self.variables: dict[Var, int] = {}

    def value(self, position: int, name: str, dtype: DType | None = None) -> PrimExpr:
        """With no dtype, a Python float."""
        if dtype is None:
            return RuntimeFloat(self, position, name)
        self.variables[var := Var(name, dtype, is_from_host=True)] = position
        return RuntimeScalar(var)

    def derive(self, function: Callable[..., Any], operands: Sequence[Any], dtype: DType | None) -> PrimExpr:
        positions = [x._position if isinstance(x, RuntimeFloat) else self._add(_always(x), []) for x in operands]
        name = next(x.name for x in operands if isinstance(x, RuntimeFloat))
        return self.value(self._add(function, positions), name, dtype)

    def reader(self, wanted: Sequence[Var]) -> Callable[[list[Any]], list[Any]]:
        """From a call's scalar arguments to the values of some variables."""
        # Past its largest value a type rounds to infinity, which a module would refuse to do.
        picks = [(self.variables[var], _safe_magnitude(var.dtype), var.dtype.convert) for var in wanted]

        def read(values: list[Any]) -> list[Any]:
            for function, operands in self._steps:
                values.append(function(*[values[position] for position in operands]))
                if isinstance(values[-1], complex):
                    raise ArgumentError(f"With these floats the function computes {values[-1]}, which is not real.")
            return [
                values[at] if abs(values[at]) <= limit else convert(float(values[at])) for at, limit, convert in picks
            ]

        return read

    def _add(self, function: Callable[..., Any], operands: list[int]) -> int:
        self._steps.append((function, operands))
        return self._arguments + len(self._steps) - 1


def _always(value: object) -> Callable[[], object]:
    return lambda: value


def _safe_magnitude(dtype: DType) -> float:
    return 6e4 if dtype.is_float else 1


def _binary(name: str, dtype: DType | None = None, reflected: bool = False) -> Any:
    function, inherited = getattr(operator, name), getattr(PrimExpr, f"__r{name}__" if reflected else f"__{name}__")

    def apply(self: RuntimeFloat, other: object) -> Any:
        if not isinstance(other, RuntimeFloat | int | float):
            return inherited(self, other)
        return self._tape.derive(function, [other, self] if reflected else [self, other], dtype)

    return apply


def _unary(function: Callable[[float], float]) -> Any:
    return lambda self: self._tape.derive(function, [self], None)


class RuntimeScalar(PrimExpr):
    """A NumPy float, or a comparison of floats."""

    __slots__ = ()

    def _required_constant(self) -> NoReturn:
        name = self.name
        raise NotConstantError(
            user_origin(name).explain(
                f"{name} is a float argument, which has no value until the call, so Python cannot use or test it.",
                f"Arithmetic and NumPy's functions work: {name} ** -0.5, or np.sqrt({name}) for math.sqrt({name}).",
                "te.if_then_else and kg.ops.where choose between values.",
                "To fix its value for a build, bind it with functools.partial before kg.jit.",
            )
        )

    __bool__ = __index__ = _required_constant


class RuntimeFloat(RuntimeScalar):
    """Stands for a Python float. It takes the type of the tensor or expression that it meets."""

    __slots__ = ("_position", "_tape")

    def __init__(self, tape: Tape, position: int, name: str) -> None:
        node = WeakFloat(name, FLOAT64, is_from_host=True)
        assert isinstance(node, WeakFloat)
        typed: dict[DType, Any] = {}

        def rounded(dtype: DType) -> Any:
            return typed[dtype] if dtype in typed else typed.setdefault(dtype, tape.value(position, name, dtype)._node)

        node.rounded, tape.variables[node] = rounded, position
        super().__init__(node)
        self._tape, self._position = tape, position

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", reflected=True)
    __floordiv__, __rfloordiv__ = _binary("floordiv"), _binary("floordiv", reflected=True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", reflected=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", reflected=True)
    __lt__, __le__, __gt__, __ge__ = (_binary(name, BOOL) for name in ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _binary("eq", BOOL), _binary("ne", BOOL)
    __neg__, __pos__, __abs__ = _unary(operator.neg), _unary(operator.pos), _unary(abs)
    __hash__ = PrimExpr.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """`np.sqrt(s)` is computed by the host too. NumPy also calls this for its own values on the left."""
        if method != "__call__" or options or ufunc.nout != 1:
            return NotImplemented
        if all(isinstance(x, RuntimeFloat | int | float | np.generic) for x in operands):
            with np.errstate(all="ignore"):
                sample = ufunc(*(1.0 if isinstance(x, RuntimeFloat) else x for x in operands))
            return self._tape.derive(ufunc, operands, None if isinstance(sample, float) else parse_dtype(sample.dtype))
        if ufunc.__name__ not in _OPERATORS:
            return NotImplemented
        tensors = [x if isinstance(x, ExprLike) else constant(np.asarray(x)) for x in operands]
        return getattr(operator, _OPERATORS[ufunc.__name__])(*tensors)
