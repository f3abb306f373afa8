"""Proposes sizes, scalars and inputs for a definition. Evaluating it shows which proposals it accepts."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kernelgen._core.dtype import DType, Number
from kernelgen._core.ir.evaluate import shape_of
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.varying import Varying, varyings
from kernelgen._core.ir.walk import postorder, variables
from kernelgen._language.tensor.control import Loop
from kernelgen.testing._bounds import Array
from kernelgen.testing._reference import Definitions, SizedDefinitions

# The symbolic sizes together span up to this many elements at first, and more if that proves necessary.
_VOLUME, _LARGEST_VOLUME = 2**12, 2**20
_LONGEST = 150
_STAGES, _PROPOSALS_PER_STAGE = 10, 12
# The range of a reduction that indexes nothing.
_FREE_EXTENT = 16


class SizeValues(enum.Enum):
    ODD = enum.auto()
    ANY = enum.auto()
    TINY = enum.auto()
    EMPTY = enum.auto()


class Data(enum.Enum):
    # Both signs and every bit.
    WIDE = enum.auto()
    # Small, positive and whole: long sums are exact, no term is zero, and logarithms exist.
    WHOLE = enum.auto()


def graph_variables(graph: Definitions) -> list[Var]:
    roots: list[Expr] = [extent for buffer in graph.buffers for extent in buffer.shape]
    roots += [expr for op in graph.paths if isinstance(op, Loop) for expr in op.expressions]
    operands: set[Var] = set()
    for definition in graph.indexing:
        roots += [*definition.inner_expressions, *definition.outer_expressions]
        if definition.reduction:
            combiner = definition.reduction.combiner
            roots += [*combiner.results, *combiner.identities]
            operands.update(combiner.left, combiner.right)
    return [v for v in variables(*roots) if not (v.dtype.is_index or v in operands or isinstance(v, Varying))]


def propose_scalars(
    free: Sequence[Var], sizes: SizeValues, data: Data, rng: np.random.Generator
) -> Iterator[dict[Var, Number]]:
    """Awkward values first; then ones that are equal, round or large, as a definition may demand."""
    integers = [var for var in free if var.dtype.is_integer]
    usual, largest = (max(round(volume ** (1 / max(len(integers), 1))), 3) for volume in (_VOLUME, _LARGEST_VOLUME))
    stages = 1 if sizes in (SizeValues.TINY, SizeValues.EMPTY) else _STAGES
    for attempt in range(stages * _PROPOSALS_PER_STAGE if integers else 1):
        stage = attempt // _PROPOSALS_PER_STAGE
        longest = min(min(usual, _LONGEST) * 2 ** max(stage - 3, 0), largest)
        values = rng.integers(2, longest, len(integers), endpoint=True)
        if attempt % 3 == 2:
            values[:] = values[0]
        if stage and attempt % 2:
            values += -values % 2 ** min(stage + 1, longest.bit_length())
        elif sizes is SizeValues.ODD:
            values |= 1
        if sizes is SizeValues.TINY:
            values = np.minimum(values, 1 + attempt // 2)
        if sizes is SizeValues.EMPTY and integers:
            values[slice(None) if attempt % 3 == 2 else rng.integers(len(integers))] = 0
        chosen: dict[Var, Number] = {var: random_array((), var.dtype, data, rng).item() for var in free}
        yield chosen | {var: int(min(v, var.dtype.limits[1])) for var, v in zip(integers, values, strict=True)}


def random_array(shape: tuple[int, ...], dtype: DType, data: Data, rng: np.random.Generator) -> Array:
    shape, dtype = with_lanes(shape, dtype), dtype.part
    if dtype.is_bool:
        values = rng.integers(0, 2, shape, np.uint8)
    elif data is Data.WHOLE:
        values = rng.integers(1, 4, shape, np.uint8)
    elif dtype.is_float:
        values = rng.standard_normal(shape, np.float64 if dtype.bits == 64 else np.float32)
    else:
        least, greatest = map(int, dtype.limits)
        # Every magnitude is as likely as any other.
        values = rng.integers(least, greatest, shape, dtype.numpy(), endpoint=True)
        values = values >> rng.integers(0, dtype.bits, shape, dtype.numpy())
    return np.asarray(values).astype(dtype.numpy(), copy=False)


def with_lanes(shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
    """The two parts of a complex number count as lanes."""
    return (*shape, lanes) if (lanes := dtype.as_lanes.lanes) > 1 else shape


def in_lanes(values: object, dtype: DType) -> Array:
    array = np.asarray(values).astype(dtype.numpy())
    return np.stack([array.real, array.imag], -1) if dtype.is_complex else array


def index_limits(sized: SizedDefinitions) -> dict[Buffer, int]:
    """For each tensor that an index or the range of a reduction depends on, the least extent that it reaches."""
    limits: dict[Expr | Buffer, int] = {}

    def limit(key: Expr | Buffer, value: int) -> None:
        limits[key] = min(limits.get(key, value), value)

    def descend(roots: Sequence[Expr]) -> None:
        for node in reversed(list(postorder(roots))):
            if isinstance(node, Load):
                for index, extent in zip(node.args, _likely_shape(node.buffer, sized), strict=True):
                    limit(index, extent)
            if isinstance(node, Varying) and node.source:
                limit(node.source, limits.get(node, _FREE_EXTENT))
            if node in limits:
                for part in [node.buffer] if isinstance(node, Load) else node.args:
                    limit(part, limits[node])

    for definition in reversed(sized.graph.indexing):
        for output, value in zip(definition.outputs, definition.values, strict=False):
            if output in limits:
                limit(value, limits[output])
        descend(definition.inner_expressions)
        if reduction := definition.reduction:
            for axis, start, extent in zip(reduction.axes, reduction.starts, reduction.extents, strict=True):
                for end in (start, extent):
                    limit(end, limits.get(axis.var, _FREE_EXTENT) + 1)
            descend(definition.outer_expressions)
    return {key: value for key, value in limits.items() if isinstance(key, Buffer) and not key.dtype.is_bool}


def _likely_shape(buffer: Buffer, sized: SizedDefinitions) -> Sequence[int]:
    guesses: dict[Var, Number] = dict.fromkeys(varyings(*buffer.shape), _FREE_EXTENT)
    return sized.shapes[buffer] if buffer in sized.shapes else shape_of(buffer, {**guesses, **sized.scalars})


def propose_ranges(limits: Mapping[Buffer, int]) -> Iterator[dict[Buffer, range]]:
    """Past both ends first, which tests clamps and guards; then exactly in range; then ever narrower."""
    yield {buffer: _held(range(-limit - 1, 2 * limit + 1), buffer.dtype) for buffer, limit in limits.items()}
    for shift in range(math.ceil(math.log2(max([1, *limits.values()]))) + 1 if limits else 0):
        for first in (0, 1):
            yield {b: _held(range(first, first + max(limit >> shift, 1)), b.dtype) for b, limit in limits.items()}


def _held(values: range, dtype: DType) -> range:
    least, greatest = dtype.limits
    return range(int(max(values.start, least)), int(min(values.stop, greatest + 1)))


def random_indices(shape: tuple[int, ...], dtype: DType, values: range, rng: np.random.Generator) -> Array:
    shape, dtype = with_lanes(shape, dtype), dtype.part
    drawn = rng.uniform(values[0], values[-1], shape) if dtype.is_float else rng.integers(values[0], values.stop, shape)
    return np.asarray(drawn).astype(dtype.numpy())
