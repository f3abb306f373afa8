"""Rearranges lanes in registers, where a CPU would otherwise gather or scatter them one at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from kernelgen._core.dtype import DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Op

Vector = TypeVar("Vector")

# Shuffles that stay within pieces of this size are the cheap ones.
_PIECE_BYTES = 16
# With a longer step, most of each vector that is loaded would go unused.
MAX_STRIDE = 4
_WIDEST_BYTES, _MAX_CHEAP_SOURCES = 64, 9


def permute(a: Expr, b: Expr, positions: Sequence[int]) -> Expr:
    """Lanes of `a` and then `b`, as if they were one vector."""
    return Op("permute", a.dtype, a, b, *map(make.index, positions))


def most_sources(dtype: DType) -> int:
    """How many vectors are worth mixing into one. The widest registers mix any two in one instruction."""
    is_cheap = dtype.itemsize >= _WIDEST_BYTES and dtype.bits == 32
    return _MAX_CHEAP_SOURCES if is_cheap else min(MAX_STRIDE, dtype.lanes // 2)


def picked_load(buffer: Buffer, base: Expr, offsets: Sequence[int]) -> Expr | None:
    """If a few whole vectors hold all the lanes. It reads nothing before the first element or after the last."""
    lanes, low, high = len(offsets), min(offsets), max(offsets)
    starts = [low]
    for offset in sorted(offsets):
        starts += [min(offset, high + 1 - lanes)] * (offset >= starts[-1] + lanes)
    if high + 1 - low < lanes or len(starts) > most_sources(buffer.dtype.with_lanes(lanes)):
        return None
    vectors = [Load(buffer, [make.ramp(make.op("add", base, start), make.ONE, lanes)]) for start in starts]
    result: Expr = vectors[0]
    # Where each wanted element is in the result so far; None until it has been loaded.
    found = [offset - low if offset < low + lanes else None for offset in offsets]
    for start, vector in list(zip(starts, vectors, strict=True))[1:] or [(low, vectors[0])]:
        late = [lanes + offset - start if 0 <= offset - start < lanes else 0 for offset in offsets]
        result = permute(result, vector, [new if old is None else old for old, new in zip(found, late, strict=True)])
        found = [None if old is None and not new else k for k, (old, new) in enumerate(zip(found, late, strict=True))]
    return result


def transposed(rows: Sequence[Expr], named: Callable[[Expr], Expr]) -> list[Expr]:
    """For each lane, a vector of that lane of every row. The rows are a power of two, and no more than the lanes."""
    dtype, count = rows[0].dtype, len(rows)
    piece = min(max(_PIECE_BYTES // dtype.scalar.itemsize, 1), dtype.lanes)
    vectors = _network(list(rows), dtype.lanes, piece, lambda a, b, positions: named(permute(a, b, positions)))
    labels = _network(
        [[(row, lane) for lane in range(dtype.lanes)] for row in range(count)],
        dtype.lanes,
        piece,
        lambda a, b, positions: [(a + b)[position] for position in positions],
    )
    starts = {label: (vector, k) for vector, held in zip(vectors, labels, strict=True) for k, label in enumerate(held)}
    columns = [starts[0, lane] for lane in range(dtype.lanes)]
    if count == dtype.lanes:
        return [vector for vector, _ in columns]
    return [make.pack([make.lane(vector, start + k) for k in range(count)]) for vector, start in columns]


def _network(
    rows: list[Vector], lanes: int, piece: int, pick: Callable[[Vector, Vector, Sequence[int]], Vector]
) -> list[Vector]:
    """Transposes within pieces, and then moves whole pieces."""

    def interleaved(vectors: list[Vector], span: int, unit: int) -> list[Vector]:
        """Perfect shuffles of runs of `unit` lanes, within each `span` lanes."""
        halves = [
            [
                side * lanes + first + half * span // 2 + run + k
                for first in range(0, lanes, span)
                for run in range(0, span // 2, unit)
                for side in (0, 1)
                for k in range(unit)
            ]
            for half in (0, 1)
        ]
        middle = len(vectors) // 2
        for _ in range(len(vectors).bit_length() - 1):
            vectors = [pick(vectors[k], vectors[k + middle], half) for k in range(middle) for half in halves]
        return vectors

    batches = [interleaved(rows[first : first + piece], piece, 1) for first in range(0, len(rows), piece)]
    return [vector for same in zip(*batches, strict=True) for vector in interleaved(list(same), lanes, piece)]
