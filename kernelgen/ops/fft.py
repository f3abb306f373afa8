"""Discrete Fourier transforms, as in `numpy.fft`. Those of float32 are complex64, and others complex128.

A transform is one stage for each small factor of its length. A length with a large factor is a convolution of a
longer one, and takes several times as long.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelgen import te
from kernelgen._core.dtype import DType
from kernelgen._language.tensor import context
from kernelgen._language.tensor.constants import constant
from kernelgen._language.tensor.expression import named
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops import _creation, _joining, _math, _shapes
from kernelgen.ops import _types as types
from kernelgen.ops._call import Axes, OpCall, listed
from kernelgen.ops._elementwise import converted, where
from kernelgen.ops._sizes import product, replaced, same, shape_of, tidy

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "ifft", "ifft2", "ifftn", "ifftshift",
    "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_PRIMES = (2, 3, 5, 7, 11, 13)
# The longest run of neighbours that a vector takes.
_RUN = 8


def _radices(n: int) -> list[int] | None:
    """None if a factor is large."""
    found = []
    for radix in (4, *_PRIMES):
        while n % radix == 0:
            found.append(radix)
            n //= radix
    return found if n == 1 else None


def _root_values(shape: Sequence[int], turns: Callable[..., Any], parts: int) -> Any:
    angles = turns(*np.indices(shape, sparse=True)) % parts * (-2j * math.pi / parts)
    return np.exp(np.broadcast_to(angles, shape))


def _roots(call: OpCall, shape: Sequence[int], turns: Callable[..., Any], parts: int, dtype: DType) -> Tensor:
    """`exp(-2 pi i turns / parts)` at each place, for whole turns. A jitted function holds them as a constant."""
    if context.current().trace is not None:
        return constant(_root_values(shape, turns, parts).astype(dtype.numpy()), "roots")

    def root(*i: Any) -> Any:
        nearest = (turns(*(each.astype("int64") for each in i)) + parts // 2) % parts - parts // 2
        angle = nearest.astype(dtype.part) * (-2 * math.pi / parts)
        return te.complex(te.cos(angle), te.sin(angle))

    return call.compute(shape, root, "roots")


def _turned(z: Any, turns: int, parts: int) -> Any:
    """Times `exp(-2 pi i turns / parts)`. Quarter turns only move its parts."""
    if 4 * turns % parts:
        return z * cmath.exp(-2j * math.pi * turns / parts)
    return [z, te.complex(z.imag, -z.real), -z, te.complex(-z.imag, z.real)][4 * turns // parts % 4]


def _butterfly(values: Sequence[Any]) -> list[Any]:
    """The transform of a few expressions."""
    n, half = len(values), len(values) // 2
    if n % 2:
        return [sum((_turned(values[q], p * q, n) for q in range(1, n)), values[0]) for p in range(n)]
    evens, odds = _butterfly(values[::2]), [_turned(z, p, n) for p, z in enumerate(_butterfly(values[1::2]))]
    return [evens[p] + odds[p] for p in range(half)] + [evens[p] - odds[p] for p in range(half)]


def _combined(call: OpCall, read: Callable[..., Any], sizes: Sequence[Any], radix: int, dtype: DType) -> Any:
    """Stockham's step. `read(a, l, m, z)` is element `l` of the transform of every so many elements from `m`."""
    before, done, left, after = sizes
    roots = _roots(call, (radix, done), lambda q, l: q * l, radix * done, dtype)
    # The longer of the two is stored last, so that vectors run along it.
    is_flipped = same(after, 1) and left < _RUN and left < done

    def element(a: Any, p: Any, x: Any, y: Any, z: Any) -> Any:
        l, m = (y, x) if is_flipped else (x, y)
        values = [read(a, l, q * left + m, z) for q in range(radix)]
        *others, value = _butterfly([v * roots(q, l) if q and done > 1 else v for q, v in enumerate(values)])
        for position, other in enumerate(others):
            value = te.if_then_else(p == position, other, value)
        return value

    if not is_flipped:
        stage = call.compute((before, radix, done, left, after), element, f"{call.name}_step")
        return _reader(_shapes.reshape(stage, (before, radix * done, left, after)), is_flipped)
    stage = call.compute(
        (before, left, radix, done, after), lambda a, m, p, l, z: element(a, p, m, l, z), f"{call.name}_step"
    )
    return _reader(_shapes.reshape(stage, (before, left, radix * done, after)), is_flipped)


def _reader(x: Tensor, is_flipped: bool) -> Callable[..., Any]:
    return (lambda a, l, m, z: x(a, m, l, z)) if is_flipped else x


def _forward(call: OpCall, x: Any, axis: int) -> Any:
    """Of a complex tensor, along an axis whose length is known."""
    shape, dtype = shape_of(x), types.type_of(x)
    n, before, after = shape[axis], product(shape[:axis]), product(shape[axis + 1 :])
    if (radices := _radices(n)) is None:
        return _by_convolution(call, x, axis)
    read, done = _reader(_shapes.reshape(x, (before, 1, n, after)), False), 1
    for radix in radices:
        read, done = _combined(call, read, (before, done, n // done // radix, after), radix, dtype), done * radix
    return _shapes.reshape(call.compute((before, n, after), lambda a, l, z: read(a, l, 0, z)), shape)


def _by_convolution(call: OpCall, x: Any, axis: int) -> Any:
    """Bluestein's, since `2 k l` is `k**2 + l**2 - (k - l)**2`."""
    rows, n = _shapes.moveaxis(x, axis, -1), shape_of(x)[axis]
    size, last, dtype = 1 << (2 * n - 2).bit_length(), x.ndim - 1, types.type_of(x)
    chirp = _roots(call, (n,), lambda k: k * k, 2 * n, dtype)

    def turns(k: Any) -> Any:
        return -((size // 2 - abs(k - size // 2)) ** 2)

    if context.current().trace is not None:
        around = constant(np.fft.fft(_root_values((size,), turns, 2 * n)).astype(dtype.numpy()), "filter")
    else:
        around = _forward(call, _roots(call, (size,), turns, 2 * n, dtype), 0)
    both = _forward(call, _fitted(call, rows * chirp, last, size), last) * around
    return _shapes.moveaxis(_forward(call, both.conj(), last)[..., :n].conj() * (chirp / size), -1, axis)


def _fitted(call: OpCall, x: Tensor, axis: int, n: int) -> Tensor:
    """Cut, or filled up with zeros, to a length that is known."""
    length = shape_of(x)[axis]
    if same(length, n):
        return x
    return call.compute(replaced(shape_of(x), axis, n), lambda *i: te.if_then_else(i[axis] < length, x(*i), 0))


def _along(call: OpCall, x: Any, n: int | None, axis: int, norm: str | None, is_inverse: bool, is_real: bool) -> Any:
    if is_real and not is_inverse and types.type_of(x).is_complex:
        call.refuse("The input must be real.", "Pass its .real, or use the transform of complex numbers.")
    n = (2 * (x.shape[axis] - 1) if is_real and is_inverse else x.shape[axis]) if n is None else n
    n, dtype = call.integer(n, "The length", 1), types.quotient(types.type_of(x)).as_complex
    x = _fitted(call, converted(x, dtype), axis, n // 2 + 1 if is_real and is_inverse else n)
    if is_real and is_inverse:
        mirrored = _shapes.flip(x[(*[slice(None)] * axis, slice(1, (n + 1) // 2))], axis)
        x = _joining.concatenate([x, mirrored.conj()], axis)
    result = _forward(call, x.conj() if is_inverse else x, axis)
    mode = call.choice(norm or "backward", ("backward", "ortho", "forward"), "norm")
    scale = n**-0.5 if mode == "ortho" else 1 / n if (mode == "backward") == is_inverse else 1

    def element(*i: Any) -> Any:
        real, imag = result(*i).real * scale, result(*i).imag * (-scale if is_inverse else scale)
        return real if is_real and is_inverse else te.complex(real, imag) if is_inverse or scale != 1 else result(*i)

    return call.compute(replaced(shape_of(x), axis, n // 2 + 1 if is_real and not is_inverse else n), element)


def _transform(name: str, a: object, sizes: Any, axes: Axes, norm: str | None) -> Tensor:
    call, is_inverse, is_real = OpCall(name), name.startswith("i"), "rfft" in name
    x = call.tensor(a)
    axes = range(-len(sizes), 0) if axes is None and sizes is not None else axes
    chosen = [call.axis(d, x.ndim) for d in (range(x.ndim) if axes is None else listed(axes))]
    lengths = [None] * len(chosen) if sizes is None else list(sizes)
    if len(lengths) != len(chosen):
        call.refuse("Give one length for each axis.")
    steps = [(n, d, is_real and k == len(chosen) - 1) for k, (n, d) in enumerate(zip(lengths, chosen, strict=True))]
    for n, d, halves in steps if is_inverse else steps[::-1]:
        x = _along(call, x, x.shape[d] if name[-1] in "2n" and n == -1 else n, d, norm, is_inverse, halves)
    return x


def _transforms(name: str, what: str) -> tuple[Callable[..., Tensor], ...]:
    def one(a: object, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
        return _transform(name, a, [n], [axis], norm)

    def two(a: object, s: Sequence[int] | None = None, axes: Axes = (-2, -1), norm: str | None = None) -> Tensor:
        return _transform(f"{name}2", a, s, axes, norm)

    def every(a: object, s: Sequence[int] | None = None, axes: Axes = None, norm: str | None = None) -> Tensor:
        return _transform(f"{name}n", a, s, axes, norm)

    spans = (("", one, "along an axis"), ("2", two, "over two axes"), ("n", every, "over some axes, or all"))
    return tuple(named(name + suffix, function, f"{what}, {span}.") for suffix, function, span in spans)


fft, fft2, fftn = _transforms("fft", "The transform")
ifft, ifft2, ifftn = _transforms("ifft", "The inverse transform")
rfft, rfft2, rfftn = _transforms("rfft", "The transform of real numbers, without its negative frequencies")
irfft, irfft2, irfftn = _transforms("irfft", "The real numbers that have such a transform")


def fftfreq(n: Any, d: Any = 1.0) -> Tensor:
    """The frequency of each element of a transform of `n` samples that are `d` apart, as float64."""
    counts = _creation.arange(n)
    frequencies: Tensor = _math.multiply(where(counts < (n + 1) // 2, counts, counts - n), 1.0 / (n * d))
    return frequencies


def rfftfreq(n: Any, d: Any = 1.0) -> Tensor:
    """The same for `rfft`."""
    frequencies: Tensor = _math.multiply(_creation.arange(n // 2 + 1), 1.0 / (n * d))
    return frequencies


def _shifted(name: str, x: object, axes: Axes, sign: int) -> Tensor:
    call = OpCall(name)
    tensor = call.tensor(x)
    chosen = call.axes(axes, tensor.ndim)
    return _shapes.roll(tensor, [tidy(sign * (shape_of(tensor)[d] // 2)) for d in chosen], chosen)


def fftshift(x: object, axes: Axes = None) -> Tensor:
    """With the zero frequency in the middle of some axes, or of all."""
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: object, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)


def __dir__() -> list[str]:
    return __all__
