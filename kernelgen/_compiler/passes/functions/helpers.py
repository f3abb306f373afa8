"""The operations whose meaning differs from C's, each defined once for scalars and vectors alike.

A definition may use any other operation. A name that starts with `exact_` is C's own operator,
applied where it is known to be defined and right.
"""

from __future__ import annotations

from collections.abc import Callable

from kernelgen._core.dtype import FLOAT32, FLOAT64, INT32, UINT16, UINT32, DType
from kernelgen._core.ir.expr import Expr, Op
from kernelgen._core.ir.make import cast, constant, op, reinterpret, select
from kernelgen._core.ir.program import FLAGGED_INDICES
from kernelgen._core.ir.stmt import Body

EXACT = "exact_"


def exact(name: str, a: Expr, b: Expr | int) -> Expr:
    return Op(EXACT + name, a.dtype, a, b if isinstance(b, Expr) else constant(b, a.dtype))


def unsigned(dtype: DType) -> DType:
    return DType("uint", dtype.bits, dtype.lanes)


def _or_zero(condition: Expr, value: Expr) -> Expr:
    return select(condition, value, constant(0, value.dtype))


def _safe_divisor(b: Expr) -> Expr:
    """Dividing by zero traps, and so does dividing the least integer by -1."""
    traps = op("eq", b, 0) if b.dtype.kind == "uint" else op("or", op("eq", b, 0), op("eq", b, -1))
    return select(traps, constant(1, b.dtype), b)


def _trunc_div(a: Expr, b: Expr) -> Expr:
    quotient = exact("truncdiv", a, _safe_divisor(b))
    return _or_zero(
        op("ne", b, 0), quotient if a.dtype.kind == "uint" else select(op("eq", b, -1), op("neg", a), quotient)
    )


def _trunc_mod(a: Expr, b: Expr) -> Expr:
    return exact("truncmod", a, _safe_divisor(b))


def _has_wrong_sign(remainder: Expr, b: Expr) -> Expr:
    return op("and", op("ne", remainder, 0), op("ne", op("lt", remainder, 0), op("lt", b, 0)))


def _floor_div(a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_float:
        return exact("sub", _trunc_div(a, b), cast(_has_wrong_sign(_trunc_mod(a, b), b), a.dtype))
    remainder = op("fmod", a, b)
    # The quotient is all but an integer already, so this rounds it to the nearest.
    quotient = op("sub", op("div", op("sub", a, remainder), b), cast(_has_wrong_sign(remainder, b), a.dtype))
    below = op("floor", quotient)
    nearest = op("add", below, cast(op("gt", op("sub", quotient, below), 0.5), a.dtype))
    signed_zero = op("copysign", constant(0, a.dtype), op("div", a, b))
    return select(op("eq", b, 0), op("div", a, b), select(op("eq", quotient, 0), signed_zero, nearest))


def _floor_mod(a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_float:
        return exact("add", _trunc_mod(a, b), _or_zero(_has_wrong_sign(_trunc_mod(a, b), b), b))
    remainder = op("fmod", a, b)
    adjusted = select(_has_wrong_sign(remainder, b), op("add", remainder, b), remainder)
    return select(op("eq", remainder, 0), op("copysign", constant(0, a.dtype), b), adjusted)


def _is_within_width(count: Expr) -> Expr:
    return op("lt", cast(count, unsigned(count.dtype)), count.dtype.bits)


def _shift_left(a: Expr, b: Expr) -> Expr:
    bits = unsigned(a.dtype)
    shifted = exact("shl", cast(a, bits), op("bit_and", cast(b, bits), bits.bits - 1))
    return _or_zero(_is_within_width(b), cast(shifted, a.dtype))


def _shift_right(a: Expr, b: Expr) -> Expr:
    shifted = exact("shr", a, select(_is_within_width(b), b, constant(a.dtype.bits - 1, a.dtype)))
    return shifted if a.dtype.kind == "int" else _or_zero(_is_within_width(b), shifted)


def _power(a: Expr, b: Expr) -> Expr:
    result, square = (one := constant(1, a.dtype)), a
    for bit in range(a.dtype.bits):
        result = op("mul", result, select(op("ne", op("bit_and", exact("shr", b, bit), 1), 0), square, one))
        square = op("mul", square, square)
    return result if a.dtype.kind == "uint" else _or_zero(op("or", op("ge", b, 0), op("eq", op("abs", a), 1)), result)


def _extreme(comparison: str) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: select(op("or", op(comparison, b, a), op("ne", b, b)), b, a)


def _bfloat_to_float(a: Expr) -> Expr:
    return reinterpret(exact("shl", cast(a, UINT32), 16), FLOAT32.with_lanes(a.dtype.lanes))


def _float_to_bfloat(a: Expr) -> Expr:
    bits = reinterpret(a, UINT32.with_lanes(a.dtype.lanes))
    kept = exact("shr", bits, 16)
    to_even = exact("shr", op("add", op("add", bits, 0x7FFF), op("bit_and", kept, 1)), 16)
    return cast(select(op("ne", a, a), op("bit_or", kept, 0x40), to_even), UINT16)


def _half_to_float(a: Expr) -> Expr:
    single, bits = FLOAT32.with_lanes(a.dtype.lanes), cast(a, UINT32)
    magnitude = exact("shl", op("bit_and", bits, 0x7FFF), 13)
    # No float32 on the way is subnormal, since a GPU may flush those to zero.
    subnormal = reinterpret(op("sub", reinterpret(op("add", magnitude, 113 << 23), single), 2.0**-14), bits.dtype)
    finite = select(op("lt", magnitude, 0x400 << 13), subnormal, op("add", magnitude, 112 << 23))
    widened = select(op("lt", magnitude, 0x7C00 << 13), finite, op("bit_or", magnitude, 0x7F800000))
    return reinterpret(op("bit_or", widened, exact("shl", op("bit_and", bits, 0x8000), 16)), single)


def _float_to_half(a: Expr) -> Expr:
    bits = reinterpret(a, UINT32.with_lanes(a.dtype.lanes))
    magnitude, size = op("bit_and", bits, 0x7FFFFFFF), op("abs", a)
    is_odd = op("bit_and", exact("shr", magnitude, 13), 1)
    normal = exact("shr", op("add", op("sub", magnitude, (112 << 23) - 0xFFF), is_odd), 13)
    # Beside 0.5, a float's last bit is worth the least subnormal half, so the sum does the rounding.
    subnormal = op("sub", reinterpret(op("add", size, 0.5), bits.dtype), 0x3F000000)
    special = select(op("ne", a, a), constant(0x7E00, bits.dtype), constant(0x7C00, bits.dtype))
    rounded = select(op("lt", size, 2.0**-14), subnormal, select(op("lt", size, 2.0**16), normal, special))
    return cast(op("bit_or", rounded, op("bit_and", exact("shr", bits, 16), 0x8000)), UINT16)


def _integer_to_odd(a: Expr) -> Expr:
    """The leading 24 bits as a float32, the last of them set if any bit was lost."""
    magnitude = cast(op("abs", a), unsigned(a.dtype))
    lost = op("sub", op("max", op("sub", a.dtype.bits, op("clz", magnitude)), 24), 24)
    kept = exact("shl", exact("shr", magnitude, lost), lost)
    odd = cast(op("bit_or", kept, exact("shl", cast(op("ne", kept, magnitude), kept.dtype), lost)), FLOAT32)
    return odd if a.dtype.kind == "uint" else select(op("lt", a, 0), op("neg", odd), odd)


def _round_to_odd(a: Expr) -> Expr:
    nearest = cast(a, FLOAT32)
    bits, back = reinterpret(nearest, UINT32.with_lanes(a.dtype.lanes)), cast(nearest, FLOAT64)
    truncated = op("sub", bits, cast(op("gt", op("abs", back), op("abs", a)), UINT32))
    return reinterpret(op("bit_or", truncated, cast(op("ne", back, a), UINT32)), nearest.dtype)


def next_after(a: Expr, b: Expr, widen: Callable[[Expr], Expr], infinity: int) -> Expr:
    """On the bits of floats, which `widen` makes comparable."""
    x, y = widen(a), widen(b)
    grows = op("eq", op("lt", x, y), op("gt", x, 0))
    step = select(grows, op("add", a, 1), op("sub", a, 1))
    step = select(op("eq", x, 0), op("bit_or", op("bit_and", b, 1 << (a.dtype.bits - 1)), 1), step)
    is_nan = op("or", op("ne", x, x), op("ne", y, y))
    return select(is_nan, constant(infinity | (infinity >> 1), a.dtype), select(op("eq", x, y), b, step))


# By operation: the name that the helper has in source, and its definition, whose result may follow statements.
def _fault_flag(index: Expr) -> Expr:
    """See `FaultFlags`."""
    index = cast(index, INT32) if index.dtype.bits < 32 else index
    fits = op("lt", index, FLAGGED_INDICES.stop)
    if index.dtype.kind == "int":
        fits = op("and", op("ge", index, FLAGGED_INDICES.start), fits)
    narrow = cast(index, INT32)
    return select(fits, select(op("lt", narrow, 0), narrow, op("add", narrow, 2)), constant(1, INT32))


Helper = tuple[str, Callable[..., Expr | tuple[Body, Expr]]]
_ON_ANY: dict[str, Helper] = {"floordiv": ("floor_div", _floor_div), "floormod": ("floor_mod", _floor_mod)}
ON_INTEGERS: dict[str, Helper] = _ON_ANY | {
    "truncdiv": ("trunc_div", _trunc_div),
    "truncmod": ("trunc_mod", _trunc_mod),
    "shl": ("shift_left", _shift_left),
    "shr": ("shift_right", _shift_right),
    "pow": ("power", _power),
    "abs": ("absolute", lambda a: select(op("lt", a, 0), op("neg", a), a)),
    "fault_flag": ("fault_flag", _fault_flag),
    "round_to_odd": ("round_to_odd", _integer_to_odd),
    "half_to_float": ("half_to_float", _half_to_float),
    "bfloat_to_float": ("bfloat_to_float", _bfloat_to_float),
}
ON_FLOATS: dict[str, Helper] = _ON_ANY | {
    "min": ("minimum", _extreme("lt")),
    "max": ("maximum", _extreme("gt")),
    "float_to_half": ("float_to_half", _float_to_half),
    "float_to_bfloat": ("float_to_bfloat", _float_to_bfloat),
    "round_to_odd": ("round_to_odd", _round_to_odd),
}
