"""Sine, cosine and tangent of any angle, for targets without C's math library."""

from __future__ import annotations

import functools
import math

from kernelgen._compiler.passes.functions.coefficients import TWO_OVER_PI
from kernelgen._compiler.passes.functions.elementary import LARGEST_ANGLE, nearest, sine_in
from kernelgen._compiler.passes.functions.formulas import Value
from kernelgen._compiler.passes.functions.helpers import unsigned
from kernelgen._core.dtype import UINT32

# The product of two digits, with two more added, fits a uint32.
_DIGIT_BITS, _DIGIT_MASK = 16, 0xFFFF
# Zeros ahead of 2/pi, for the angles whose last bit is worth less than 4.
_LEADING_BYTES = 8


def sine(x: Value) -> Value:
    return sine_in(*_reduced(x)).times_sign_of(x)


def cosine(x: Value) -> Value:
    quadrant, rest = _reduced(x)
    return sine_in(quadrant + 1, rest)


def tangent(x: Value) -> Value:
    quadrant, rest = _reduced(x)
    return (sine_in(quadrant, rest) / sine_in(quadrant + 1, rest)).times_sign_of(x)


def _reduced(x: Value) -> tuple[Value, Value]:
    """A quadrant, and what is left of the angle's magnitude."""
    size = x.magnitude()
    n, quadrant = nearest(size * (2 / math.pi), 0)
    rest, is_huge = size.less_multiple(n, "half_pi"), (size > LARGEST_ANGLE).both(size < math.inf)
    return quadrant.where(is_huge, size.apply("quadrant").bits()), rest.where(is_huge, size.apply("angle_in_quadrant"))


def quadrant_of(size: Value) -> Value:
    """In the bits of a float, since a helper has the type of its operand."""
    return ((_turns(size)[-1] + 0x2000) >> 14).cast(unsigned(size.dtype)).as_float()


def angle_in_quadrant(size: Value) -> Value:
    *digits, top = _turns(size)
    # Past the middle of a quadrant, the complement is the distance to the next one.
    is_past = (top & 0x2000).differs(0)
    flip = top.like(0).where(is_past, _DIGIT_MASK)
    digits = [*(digit ^ flip for digit in digits), (top ^ flip) & 0x3FFF]
    fraction = functools.reduce(lambda low, high: low * 2.0**-_DIGIT_BITS + high, (d.cast(size.dtype) for d in digits))
    return fraction * size.like(math.pi / 2**15).where(is_past, -math.pi / 2**15)


def _turns(size: Value) -> list[Value]:
    """The fraction of a turn that an angle leaves, in digits from the least significant.

    The angle is an integer times a power of two. Bits of 2/pi that give whole turns with that power are skipped, and
    the integer is multiplied by those that follow.
    """
    bits, unit, count = size.bits(), 2**size.fraction_bits, 3 * size.dtype.bits // _DIGIT_BITS
    integer = (bits & (unit - 1)) | unit
    factors = [(integer >> shift).cast(UINT32) & _DIGIT_MASK for shift in range(0, size.dtype.bits, _DIGIT_BITS)]
    ahead = 8 * _LEADING_BYTES - 2 - size.fraction_bits
    words = _window((bits >> size.fraction_bits).cast(UINT32) - (size.bias - ahead), count // 2, size.bias + ahead)
    digits = [digit for word in reversed(words) for digit in (word & _DIGIT_MASK, word >> _DIGIT_BITS)]
    total = [digits[0].like(0)] * count
    for place, factor in enumerate(factors):
        carry = factor.like(0)
        for k in range(place, count):
            column = factor * digits[k - place] + total[k] + carry
            total[k], carry = column & _DIGIT_MASK, column >> _DIGIT_BITS
    return total


def _window(start: Value, count: int, last_start: int) -> list[Value]:
    """So many words of 2/pi, from any bit on. Each bit of `start` shifts the table, which so needs no memory."""
    table, steps = bytes(_LEADING_BYTES) + TWO_OVER_PI, (last_start // 32).bit_length()
    words = [start.like(int.from_bytes(table[4 * k : 4 * k + 4])) for k in range(count + 2**steps)]
    for step in (2**power for power in reversed(range(steps))):
        is_shifted = (start & (32 * step)).differs(0)
        words = [word.where(is_shifted, later) for word, later in zip(words, words[step:], strict=False)]
    shift = start & 31
    # Two shifts to the right, since one by 32 is undefined.
    return [(words[k] << shift) | (words[k + 1] >> 1 >> (31 - shift)) for k in range(count)]
