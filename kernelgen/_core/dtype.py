"""Element types, and how Python numbers and NumPy types map onto them."""

from __future__ import annotations

import math
import re
from typing import Any, Literal, NamedTuple

import numpy as np

from kernelgen.errors import DefinitionError

Kind = Literal["bool", "int", "uint", "float", "bfloat", "complex", "index", "handle"]
Number = bool | int | float

MAX_LANES = 64


class DType(NamedTuple):
    """A scalar or vector type. `index` is the unbounded integer of addresses and guards."""

    kind: Kind
    bits: int
    lanes: int = 1

    def __str__(self) -> str:
        scalar = self.kind if self.kind in ("bool", "index", "handle") else f"{self.kind}{self.bits}"
        return scalar if self.lanes == 1 else f"{scalar}x{self.lanes}"

    @property
    def is_bool(self) -> bool:
        return self.kind == "bool"

    @property
    def is_index(self) -> bool:
        return self.kind == "index"

    @property
    def is_integer(self) -> bool:
        """True for the integers that wrap; not for `index` or `bool`."""
        return self.kind in ("int", "uint")

    @property
    def is_float(self) -> bool:
        return self.kind in ("float", "bfloat")

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def is_inexact(self) -> bool:
        return self.kind in ("float", "bfloat", "complex")

    @property
    def part(self) -> DType:
        """The type of the real part."""
        return DType("float", self.bits // 2, self.lanes) if self.is_complex else self

    @property
    def as_complex(self) -> DType:
        """The complex type whose parts hold this float."""
        return DType("complex", max(2 * self.part.bits, 64), self.lanes)

    @property
    def as_lanes(self) -> DType:
        """A complex type as the vector of its two parts, which lies in memory alike."""
        return self.part.with_lanes(2) if self.is_complex else self

    @property
    def is_small_float(self) -> bool:
        return self.is_float and self.bits == 16

    @property
    def scalar(self) -> DType:
        return self.with_lanes(1)

    @property
    def itemsize(self) -> int:
        return self.bits // 8 * self.lanes

    @property
    def limits(self) -> tuple[float, float]:
        """The least and greatest value; infinite for floats and `index`."""
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        if self.kind == "uint":
            return 0, (1 << self.bits) - 1
        return (0, 1) if self.is_bool else (-math.inf, math.inf)

    def with_lanes(self, lanes: int) -> DType:
        return DType(self.kind, self.bits, lanes)

    def holds(self, low: float, high: float) -> bool:
        least, greatest = self.limits
        return least <= low and high <= greatest

    def numpy(self) -> np.dtype[Any]:
        """The NumPy type of one lane."""
        if self.kind != "bfloat":
            return np.dtype("int64" if self.is_index else str(self.scalar))
        try:
            import ml_dtypes
        except ImportError:
            raise DefinitionError("NumPy needs the ml_dtypes package to hold bfloat16: pip install ml_dtypes") from None
        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return dtype

    def convert(self, value: Number) -> Number:
        """`value` as this type holds it: integers wrap and floats round to nearest even."""
        if self.is_bool:
            return bool(value)
        if self.is_float:
            return _round_float(value, *_FLOAT_FORMATS[self.kind, self.bits])
        if self.is_complex:
            both: Any = complex(self.part.convert(value.real), self.part.convert(value.imag))
            return both  # type: ignore[no-any-return]
        if self.is_index:
            return int(value)
        least = int(self.limits[0])
        return (int(value) - least) % (1 << self.bits) + least


BOOL = DType("bool", 8)
INDEX = DType("index", 64)
# A pointer or a text, which only an external function can use.
HANDLE = DType("handle", 64)
INT32, INT64 = DType("int", 32), DType("int", 64)
UINT8, UINT16, UINT32, UINT64 = (DType("uint", bits) for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (DType("float", bits) for bits in (16, 32, 64))
BFLOAT16 = DType("bfloat", 16)
COMPLEX64, COMPLEX128 = DType("complex", 64), DType("complex", 128)

_INTEGERS = [DType(kind, bits) for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_BY_NAME = {str(t): t for t in (BOOL, *_INTEGERS, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128)}
# As in the classic API, a bare "int" or "float" has 32 bits.
_ALIASES = {"int": INT32, "uint": UINT32, "float": FLOAT32, "uint1": BOOL}

# Bits of precision, and the exponent of the first power of two that overflows.
_FLOAT_FORMATS = {
    ("float", 16): (11, 16),
    ("bfloat", 16): (8, 128),
    ("float", 32): (24, 128),
    ("float", 64): (53, 1024),
}


def _round_float(value: Number, precision: int, overflow_exponent: int) -> float:
    infinity = math.inf if value > 0 else -math.inf
    if isinstance(value, int) and (excess := abs(value).bit_length() - 53) > 0 and precision < 53:
        # Rounded to odd, so that the rounding below is the only one that counts.
        value = (value >> excess | (value % (1 << excess) != 0)) << excess
    try:
        value = float(value)
        if value == 0 or not math.isfinite(value):
            return value
        quantum = max(math.frexp(value)[1], 3 - overflow_exponent) - precision
        rounded = math.ldexp(round(math.ldexp(value, -quantum)), quantum)
    except OverflowError:
        return infinity
    return infinity if math.frexp(rounded)[1] > overflow_exponent else math.copysign(rounded, value)


def parse_dtype(spec: object) -> DType:
    """The type named by a string such as "float32x4", or by a type of NumPy or PyTorch."""
    if isinstance(spec, DType):
        return spec
    name = spec.strip().lower() if isinstance(spec, str) else _library_name(spec)
    match = re.fullmatch(r"(complex\d+|[a-z]+?\d*)(?:x(\d{1,3}))?", name)
    scalar = match and (_BY_NAME.get(match[1]) or _ALIASES.get(match[1]))
    if match and scalar and 1 <= int(match[2] or 1) <= (1 if scalar.is_complex else MAX_LANES):
        return scalar.with_lanes(int(match[2] or 1))
    raise DefinitionError(
        f"{spec.__name__ if isinstance(spec, type) else spec!r} is not a dtype. Use one of {', '.join(_BY_NAME)}, "
        f"or a vector of up to {MAX_LANES} real ones, such as float32x4."
    )


def _library_name(spec: Any) -> str:
    if type(spec).__module__ == "torch":
        return str(spec).removeprefix("torch.")
    try:
        return "" if spec is None else str(np.dtype(spec).name)
    except (TypeError, ValueError):
        return ""
