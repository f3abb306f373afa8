"""Python's operators, with NumPy's rules for types."""

from __future__ import annotations

from dataclasses import dataclass

from kernelgen._core.dtype import BOOL, INT32, UINT8, UINT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr, Op
from kernelgen._core.ir.operations import COMPARISONS
from kernelgen._core.ir.printer import SYMBOLS, format_expr
from kernelgen._language.tensor import complex_math
from kernelgen._language.tensor.promote import Operand, convert, typed, unify
from kernelgen.errors import DefinitionError

_ON_BOOLS = {"add": "or", "mul": "and", "min": "and", "max": "or", "bit_and": "and", "bit_or": "or", "bit_xor": "ne"}
_BITWISE = ("bit_and", "bit_or", "bit_xor", "bit_not", "shl", "shr")


@dataclass
class _Spelling:
    # The oldest programs expect `/` on two integers to truncate; `compat` turns this on for them.
    slash_truncates: bool = False


spelling = _Spelling()


def binary(name: str, a: Operand, b: Operand) -> Expr:
    if name in COMPARISONS and isinstance(a, Expr) and isinstance(b, Expr) and _have_no_common_integer(a, b):
        return _compare_across_signs(name, a, b)
    _require_integers(name, a, b)
    a, b = unify(a, b)
    if a.dtype.is_bool:
        if name in _ON_BOOLS or name in ("eq", "ne"):
            return make.op(_ON_BOOLS.get(name, name), a, b)
        wider = UINT8 if name in COMPARISONS else INT32
        a, b = make.cast(a, wider), make.cast(b, wider)
    if name in _BITWISE and a.dtype.is_float:
        raise DefinitionError(f"`{SYMBOLS[name]}` needs one integer type, and none holds both uint64 and a signed one.")
    if a.dtype.is_complex:
        return complex_math.apply(name, a, b)
    if name == "div" and not a.dtype.is_float:
        if not spelling.slash_truncates:
            raise DefinitionError(
                f"`{format_expr(Op(name, a.dtype, a, b))}` is ambiguous, as it divides two integers ({a.dtype}). "
                'Use // to round down, or .astype("float32") on an operand for the true quotient.'
            )
        name = "truncdiv"
    if name in ("truncdiv", "truncmod") and a.dtype.is_float:
        return make.op("fmod", a, b) if name == "truncmod" else make.op("trunc", make.op("div", a, b))
    if name == "pow" and isinstance(b, Const) and b.value == 2:
        name, b = "mul", a
    if name in ("add", "sub", "mul") and isinstance(a, Const) and isinstance(b, Const) and a.dtype.is_integer:
        exact = make.op(name, make.index(int(a.value)), int(b.value))
        assert isinstance(exact, Const)
        if not a.dtype.holds(exact.value, exact.value):
            return Op(name, a.dtype, a, b)  # left unfolded: as a size it is exact, as a value it wraps
    return make.op(name, a, b)


def unary(name: str, operand: Operand) -> Expr:
    value = typed(operand)
    _require_integers(name, value)
    if not value.dtype.is_bool:
        return complex_math.apply(name, value)
    if name == "neg":
        rule = f"`{format_expr(value)}` is a bool, which cannot be negated with `-`."
        raise DefinitionError(f"{rule} Use `~` for its opposite, or .astype first.")
    return make.op("not", value) if name == "bit_not" else value


def condition(operand: Operand) -> Expr:
    """Anything that is not zero is true."""
    return make.cast(typed(operand), BOOL)


def choose(test: Operand, then: Operand, otherwise: Operand) -> Expr:
    mask, (then, otherwise) = condition(test), unify(then, otherwise)
    if mask.dtype.lanes > 1:
        then, otherwise = (convert(side, side.dtype.with_lanes(mask.dtype.lanes)) for side in (then, otherwise))
    return make.select(mask, then, otherwise)


def _require_integers(name: str, *operands: Operand) -> None:
    for value in operands if name in _BITWISE else ():
        if isinstance(value, float) or (isinstance(value, Expr) and value.dtype.is_float):
            rule = f"{value} is a float" if isinstance(value, float) else f"{format_expr(value)} is {value.dtype}"
            raise DefinitionError(f"`{SYMBOLS[name]}` needs integers, but {rule}.")


def _have_no_common_integer(a: Expr, b: Expr) -> bool:
    return {a.dtype.kind, b.dtype.kind} == {"int", "uint"} and UINT64 in (a.dtype.scalar, b.dtype.scalar)


def _compare_across_signs(name: str, a: Expr, b: Expr) -> Expr:
    """Exact, as in NumPy; their common type float64 would round."""
    signed, when_negative = (a, make.op(name, 0, 1)) if a.dtype.kind == "int" else (b, make.op(name, 1, 0))
    otherwise = binary(name, make.cast(a, UINT64), make.cast(b, UINT64))
    return choose(make.op("lt", signed, 0), when_negative, otherwise)
