"""Random numbers that depend only on a seed and on each element's position, so no schedule or target changes them.

A `seed` is an integer of up to 64 bits, as a number, a scalar argument or a tensor of no dimensions; or a key from
`split`. Element `i`, in row-major order, comes from Threefry-2x32 with 20 rounds, of the counter `i` under that key.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from kernelgen import te
from kernelgen._core.dtype import FLOAT32, INT64, UINT32, DType
from kernelgen._language.tensor.expression import constant_of
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._elementwise import is_scalar
from kernelgen.ops._sizes import broadcast_read, flatten, shape_of, wide

__all__ = ["bernoulli", "bits", "integers", "normal", "split", "uniform"]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
# The bits of precision of each float type, by its kind and width.
_PRECISION = {("bfloat", 16): 8, ("float", 16): 11, ("float", 32): 24, ("float", 64): 53}


def _threefry(key: Sequence[Any], counter: Sequence[Any]) -> tuple[Any, Any]:
    """Two uint32 words, from two of the key and two of the counter."""
    keys = [*key, key[0] ^ key[1] ^ _PARITY]
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = (b << rotation | b >> 32 - rotation) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a, b


def _words(value: Any) -> list[Any]:
    """The low and the high half of an integer."""
    whole = value.astype("uint64")
    return [whole.astype("uint32"), (whole >> 32).astype("uint32")]


def _key(call: OpCall, seed: Any) -> list[Any]:
    if is_scalar(seed) and not types.type_of(seed).is_float:
        return _words(te.const(seed))
    key = call.tensor(seed)
    if key.ndim == 0 and types.type_of(key).is_integer:
        return _words(key())
    if key.dtype != "uint32" or shape_of(key) != (2,):
        call.refuse("A seed must be one integer, or a key of two uint32 words.")
    return [key(0), key(1)]


class _Draw:
    """The random bits of one element."""

    def __init__(self, key: Sequence[Any], position: Any) -> None:
        self._key, self._counter = key, _words(types.cast(position, INT64))

    def words(self, stream: int = 0) -> tuple[Any, Any]:
        """No position has the counter's top bit set, so that gives a second stream."""
        return _threefry(self._key, [self._counter[0], self._counter[1] | stream << 31])

    def long(self, stream: int = 0) -> Any:
        low, high = (word.astype("uint64") for word in self.words(stream))
        return high << 32 | low

    def unit(self, dtype: DType, second: bool = False) -> Any:
        """From 0 to below 1, in steps that `dtype` holds exactly."""
        precision = _PRECISION[dtype.kind, dtype.bits]
        if dtype.bits == 64:
            return (self.long(second) >> 64 - precision).astype("int64").astype(dtype) * 2.0**-precision
        return (self.words()[second] >> 32 - precision).astype("int32").astype(FLOAT32) * 2.0**-precision


def _drawn(call: OpCall, seed: Any, shape: Any, element: Callable[..., Any], *parameters: Any) -> Tensor:
    """`element` takes a `_Draw` and the parameters, which may be tensors that are broadcast to the shape."""
    key, sizes = _key(call, seed), call.sizes(shape, "A size")
    given = [value if is_scalar(value) else call.tensor(value) for value in parameters]
    for tensor in (value for value in given if isinstance(value, Tensor)):
        call.broadcast_to(shape_of(tensor), sizes, "A parameter")

    def at(*i: Any) -> Any:
        draw = _Draw(key, flatten([index.astype(INT64) for index in i], list(map(wide, sizes))))
        return element(draw, *(broadcast_read(value, i) if isinstance(value, Tensor) else value for value in given))

    return call.compute(sizes, at)


def _type(call: OpCall, dtype: object, default: DType) -> DType:
    result = types.chosen(dtype, default)
    if result.is_float != default.is_float or result.is_bool or result.lanes > 1:
        call.refuse(f"The dtype must be {'a float' if default.is_float else 'an integer'}, not {result}.")
    return result


def bits(seed: Any, shape: Any = (), dtype: object = None) -> Tensor:
    """Integers whose every bit is random: uint32 by default. A 64-bit one holds both words, the first one low."""
    call = OpCall("random.bits")
    result = _type(call, dtype, UINT32)
    return _drawn(
        call, seed, shape, lambda draw: (draw.long() if result.bits == 64 else draw.words()[0]).astype(result)
    )


def split(seed: Any, count: Any = 2) -> Tensor:
    """`count` keys, as the rows of a matrix, whose numbers are independent of each other's and of the seed's."""
    call = OpCall("random.split")
    key = _key(call, seed)

    def word(row: Any, column: Any) -> Any:
        # Counted down from the end of the second stream, where no tensor reaches.
        return te.if_then_else(column == 0, *_threefry(key, _words(~row.astype(INT64))))

    return call.compute([call.size(count, "The number of keys"), 2], word)


def uniform(seed: Any, shape: Any = (), low: Any = 0.0, high: Any = 1.0, dtype: object = None) -> Tensor:
    """Floats from `low` to below `high`: float32 by default."""
    call = OpCall("random.uniform")
    result = _type(call, dtype, FLOAT32)

    def element(draw: _Draw, *ends: Any) -> Any:
        start, stop = (types.cast(end, result) for end in ends)
        unit = draw.unit(result)
        if (constant_of(start), constant_of(stop)) == (0, 1):
            return unit.astype(result)
        value = (start + unit * (stop.astype(unit.dtype) - start)).astype(result)
        return te.if_then_else(value == stop, start, value)  # rounding may reach the end

    return _drawn(call, seed, shape, element, low, high)


def normal(seed: Any, shape: Any = (), loc: Any = 0.0, scale: Any = 1.0, dtype: object = None) -> Tensor:
    """Normally distributed floats with the mean `loc` and the deviation `scale`: float32 by default."""
    call = OpCall("random.normal")
    result = _type(call, dtype, FLOAT32)
    inner = types.working(result)

    def element(draw: _Draw, mean: Any, deviation: Any) -> Any:
        standard = te.sqrt(-2 * te.log(1 - draw.unit(inner))) * te.cos(2 * math.pi * draw.unit(inner, second=True))
        return (standard * types.cast(deviation, inner) + types.cast(mean, inner)).astype(result)

    return _drawn(call, seed, shape, element, loc, scale)


def integers(seed: Any, shape: Any, low: Any, high: Any = None, dtype: object = None) -> Tensor:
    """Integers from `low` to below `high`, or from 0 to below `low`: int64 by default.

    They are remainders of 64 random bits, so the chances of two differ by at most one part in 2^64.
    """
    call = OpCall("random.integers")
    result, (low, high) = _type(call, dtype, INT64), (0, low) if high is None else (low, high)
    if isinstance(low, int) and isinstance(high, int) and not (low < high and result.holds(low, high - 1)):
        call.refuse(f"The range from {low} to below {high} is empty, or does not fit {result}.")

    def element(draw: _Draw, *ends: Any) -> Any:
        start, stop = (types.cast(end % 2**64 if isinstance(end, int) else end, "uint64") for end in ends)
        is_everything = isinstance(low, int) and isinstance(high, int) and high - low == 2**64
        return (start + (draw.long() if is_everything else draw.long() % (stop - start))).astype(result)

    return _drawn(call, seed, shape, element, low, high)


def bernoulli(seed: Any, shape: Any = (), p: Any = 0.5) -> Tensor:
    """Bools, each true with the probability `p`."""
    return _drawn(OpCall("random.bernoulli"), seed, shape, lambda draw, chance: draw.unit(FLOAT32) < chance, p)


def __dir__() -> list[str]:
    return __all__
