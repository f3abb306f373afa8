"""The operations of the IR, and what each one means, as a function of NumPy arrays.

Operands of an arithmetic, bitwise or comparing operation have one type. Besides `MEANINGS`:

    select(c, a, b)      evaluates only the side that is taken; `and` and `or` are lazy too
    cast(a)              converts to the node's type
    reinterpret(a)       keeps the bits
    complex(a, b)        a + bi. Complex values are only moved and chosen: real(z) and imag(z) are computed with
    broadcast(a)         a in every lane
    ramp(base, stride)   base + stride * lane
    pack(a, b, ...)      a vector of scalars
    lane(vector, k)      one lane
    permute(a, b, k...)  the lanes k of a and then b, as if they were one vector
    lookup(table, keys)  for each key, the lane of the table that its lowest bits name
    fma(a, b, c)         a * b + c, rounded once on a device that has the instruction, and else twice
    word(a, b, ...)      the bits of two or four narrow integers as one, the first in the lowest bits
    dot_uint8_int8(a, b) the sum of the products of two words' elements, as an int32 or a float32; see `DOT_PRODUCTS`.
                         A third operand is true if no factor or sum can be subnormal
    shuffle_down(mask, a, k), shuffle(mask, a, k)
                         a in the thread k lanes further along the warp, or in lane k
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgen._core.dtype import BFLOAT16, FLOAT16, UINT8, DType

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# A `mul` that is to become part of an `fma`, if an addition reads it.
FUSABLE = "fusable_mul"
PARTS = ("real", "imag")
SHUFFLES = ("shuffle", "shuffle_down")


def _truncating_quotient(a: Any, b: Any) -> Any:
    return np.floor_divide(np.subtract(a, np.fmod(a, b)), b)


def _power(base: Any, exponent: Any) -> Any:
    if np.asarray(base).dtype.kind not in "iu":
        # np.power takes a square root for a scalar 0.5, which differs at -0 and -inf.
        return np.float_power(base, exponent).astype(np.asarray(base).dtype)
    # NumPy refuses negative exponents. Here the true result is truncated, as in a division.
    negative = exponent < 0
    result = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), np.zeros_like(result), result)


def _bits(a: Any) -> Any:
    """One more trailing axis that holds the bits of each element, most significant first."""
    a = np.asarray(a)
    big_endian = a[..., None].astype(a.dtype.newbyteorder(">"), order="C")
    return np.unpackbits(big_endian.view(np.uint8), axis=-1)


def _in_double(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda a: np.asarray(function(np.asarray(a, np.float64))).astype(np.asarray(a).dtype)


# Functions of floats that every dialect has under its C name.
LIBRARY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "sqrt": np.sqrt,
    "rsqrt": _in_double(lambda a: 1 / np.sqrt(a)),
    "exp": np.exp,
    "exp2": np.exp2,
    "exp10": _in_double(lambda a: np.power(10.0, a)),
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "erf": _in_double(np.vectorize(math.erf, otypes=[np.float64])),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "atan2": np.arctan2,
    "hypot": np.hypot,
    "copysign": np.copysign,
    "ldexp": np.ldexp,  # the exponent is an int32
    "nextafter": np.nextafter,
    "fmod": np.fmod,
    "pow": _power,
}

# Operations whose result is the same on every device, so that they can be folded at build time.
EXACT_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.true_divide,
    "floordiv": np.floor_divide,
    "floormod": np.remainder,
    "truncdiv": _truncating_quotient,
    "truncmod": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "bit_not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "popcount": lambda a: _bits(a).sum(axis=-1).astype(np.asarray(a).dtype),
    "clz": lambda a: (_bits(a).cumsum(axis=-1) == 0).sum(axis=-1).astype(np.asarray(a).dtype),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    **{name: LIBRARY_FUNCTIONS[name] for name in ("floor", "ceil", "trunc", "rint", "copysign", "fmod")},
}


def dot_name(left: DType, right: DType) -> str:
    return f"dot_{left}_{right}"


def _word(*elements: Any) -> Any:
    lanes = np.stack([each.view(f"u{each.itemsize}") for each in np.broadcast_arrays(*elements)], axis=-1)
    return np.ascontiguousarray(lanes).view(f"u{lanes.itemsize * len(elements)}")[..., 0]


def _complex(real: Any, imag: Any) -> Any:
    parts = np.ascontiguousarray(np.stack(np.broadcast_arrays(real, imag), axis=-1))
    return parts.view(f"c{2 * parts.itemsize}")[..., 0]


def _dot(dtypes: tuple[DType, DType], *words: Any) -> Any:
    total = np.float32 if dtypes[0].is_float else np.int32
    a, b = (np.array(word)[..., None].view(t.numpy()).astype(total) for t, word in zip(dtypes, words, strict=False))
    return (a * b).sum(axis=-1, dtype=total)


WORD = "word"
# The types of the elements of each side's word. Both have as many, so bytes beside int16 take half a word.
DOT_PRODUCTS: dict[str, tuple[DType, DType]] = {
    dot_name(left, right): (left, right)
    for family in ((DType("int", 8), UINT8, DType("int", 16)), (BFLOAT16,), (FLOAT16,))
    for left, right in itertools.product(family, repeat=2)
}

MEANINGS: dict[str, Callable[..., Any]] = {**EXACT_OPERATIONS, **LIBRARY_FUNCTIONS, FUSABLE: np.multiply, WORD: _word}
MEANINGS |= {"complex": _complex, "real": np.real, "imag": np.imag}
MEANINGS |= {name: functools.partial(_dot, dtypes) for name, dtypes in DOT_PRODUCTS.items()}
