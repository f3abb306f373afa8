"""Computes 3 x 3 convolutions with fewer products, by Winograd's minimal filtering.

A tile of `m x m` results is `A (U * (B d B')) A'`, for a patch `d` of `m + 2` by `m + 2` pixels and the transformed
filter `U = G g G'`. Summed over the channels, each of the patch's positions is then one matrix product.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kernelgen import te
from kernelgen._core.arith.poly import Poly
from kernelgen._core.dtype import FLOAT32
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Load, int_value, is_op
from kernelgen._core.ir.walk import loads
from kernelgen._core.origin import attributed_to
from kernelgen._language.tensor.constants import held_values
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import Computed, Producer, definitions_of
from kernelgen._language.tensor.tensor import Tensor, producer_of, tensor_of
from kernelgen.graph._ir.lowering import weight

# Where the polynomials are evaluated, besides infinity, for each size of tile. Points near 1 keep errors small.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_TAPS = 3
# In multiply-adds: reading a weight from memory, and storing an element and reading it back.
_WEIGHT_COST, _ELEMENT_COST = 20, 60
# A window's products cost more than a matrix's, since the rows of an image cut register tiles short.
_WINDOW_COST = 1.15
_LEAST_GAIN, _LEAST_PRODUCTS = 1.1, 2**25
# How far transformed filters may outgrow those of a model.
_MOST_EXTRA_BYTES = 96 << 20


class _Convolution(NamedTuple):
    # (batch, height, width, channels), and padded already.
    image: Tensor
    # (3, 3, channels, outputs)
    filters: Any
    height: int
    width: int


def choose_tiles(stages: Sequence[Producer]) -> tuple[dict[Producer, int], list[Producer]]:
    """The size of tile for each convolution that gains, whose channels must be last; and the stages to store."""
    computed = [op for op in stages if isinstance(op, Computed)]
    readers = defaultdict[Buffer, list[Computed]](list)
    for op in computed:
        for buffer in op.definition.inputs:
            readers[buffer].append(op)
    tiles, stored, room = dict[Producer, int](), list[Producer](), _MOST_EXTRA_BYTES
    for op in computed:
        found = _convolution(op.definition)
        if found and (tile := _best_tile(found, int_value(op.outputs[0].shape[0]) or 1, room)):
            room -= _extra_bytes(found, tile)
            tiles[op] = tile
            stored += [producer_of(found.image), _epilogue(op, readers)]
    return tiles, stored


def transformed_filters(op: Producer, tile: int) -> Tensor:
    found, g = _known(op), _matrices(tile)[1]
    values = np.kron(g, g).astype(np.float32) @ found.filters.reshape(_TAPS**2, -1)
    return weight(values.reshape(tile + 2, tile + 2, *found.filters.shape[2:]))


def redefine(op: Producer, tile: int, filters: Tensor) -> list[Producer]:
    """Makes a convolution read its transformed filters, through new stages. Gives those, which must be stored."""
    assert isinstance(op, Computed)
    found = _known(op)
    with attributed_to(op.origin):
        stages = _stages(found, tile, filters, op.name)
        is_whole = found.height % tile == found.width % tile == 0
        last = stages.pop() if is_whole else te.compute(tensor_of(op.outputs[0]).shape, lambda *i: stages[-1](*i))
    op.definition = replace(definitions_of([producer_of(last)])[0], outputs=op.outputs)
    return [producer_of(stage) for stage in stages]


def _known(op: Producer) -> _Convolution:
    found = _convolution(op.definition) if isinstance(op, Computed) else None
    assert found is not None
    return found


def _epilogue(op: Computed, readers: dict[Buffer, list[Computed]]) -> Computed:
    """The last stage that takes the elements one for one, and so keeps the tiles whole."""
    while len(own := readers[op.outputs[0]]) == 1:
        definition = own[0].definition
        reads = [load.args for load in loads(*definition.values) if load.buffer is op.outputs[0]]
        pairs = (pair for indices in reads for pair in zip(indices, definition.axes, strict=False))
        is_alike = all(index is axis.var or axis.extent is make.ONE for index, axis in pairs)
        if definition.reduction or definition.outputs[0].shape != op.outputs[0].shape or not is_alike:
            break
        op = own[0]
    return op


def _convolution(definition: Definition) -> _Convolution | None:
    reduction, term = definition.reduction, definition.values[0]
    if not reduction or (len(definition.axes), len(reduction.axes), len(definition.values)) != (4, 3, 1):
        return None
    combiner = reduction.combiner
    is_sum = is_op(combiner.results[0], "add") and set(combiner.results[0].args) == {*combiner.left, *combiner.right}
    is_sum &= combiner.identities == (make.constant(0, FLOAT32),) and definition.outputs[0].dtype == FLOAT32
    is_plain = reduction.where is make.TRUE and not reduction.init and set(reduction.starts) == {make.ZERO}
    factors = [arg for arg in term.args if isinstance(arg, Load)] if is_op(term, "mul") else []
    if not is_sum or not is_plain or len(factors) != 2:
        return None
    image, filters = sorted(factors, key=lambda load: held_values(load.buffer) is not None)
    if (values := held_values(filters.buffer)) is None or len(image.args) != 4:
        return None
    n, y, x, o = definition.axes
    sample, row, column, channel = image.args
    taps = [(Poly.of(index) - axis.var).expr() for index, axis in ((row, y), (column, x))]
    order, extents = [*taps, channel, o.var], {axis.var: end for axis, (_, end) in definition.ranges.items()}
    if set(order) != {o.var, *(axis.var for axis in reduction.axes)} or len(filters.args) != 4:
        return None
    if set(filters.args) != set(order) or tuple(extents[var] for var in filters.args) != filters.buffer.shape:  # type: ignore[index]
        return None
    values = values.transpose([filters.args.index(var) for var in order])
    height, width = int_value(y.extent) or 0, int_value(x.extent) or 0
    is_whole = list(map(int_value, image.buffer.shape[1:])) == [height + 2, width + 2, values.shape[2]]
    is_batched = image.buffer.shape[0] is n.extent and (sample is n.var or n.extent is make.ONE)
    if values.shape[:2] != (_TAPS, _TAPS) or not is_whole or not is_batched or not np.isfinite(values).all():
        return None
    return _Convolution(tensor_of(image.buffer), values, height, width)


def _extra_bytes(found: _Convolution, tile: int) -> int:
    return int(found.filters.nbytes * ((tile + 2) ** 2 / _TAPS**2 - 1))


def _best_tile(found: _Convolution, batch: int, room: int) -> int | None:
    channels, outputs = found.filters.shape[2:]
    direct = found.filters.size * batch * found.height * found.width

    def cost(tile: int) -> float:
        tiles = batch * -(-found.height // tile) * -(-found.width // tile)
        products = channels * outputs * (tiles + _WEIGHT_COST)
        return float((tile + 2) ** 2 * (products + _ELEMENT_COST * tiles * (channels + outputs) / 2))

    best = min((tile for tile in _POINTS if _extra_bytes(found, tile) <= room), key=cost, default=None)
    gains = best and _WINDOW_COST * direct + _WEIGHT_COST * found.filters.size >= _LEAST_GAIN * cost(best)
    return best if gains and direct >= _LEAST_PRODUCTS else None


def _matrices(tile: int) -> tuple[Any, Any, Any]:
    """A, G and B, from Lagrange's interpolation."""
    points = _POINTS[tile]

    def powers(count: int) -> Any:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    others = [[q for q in points if q != p] for p in points]
    scales = [*(math.prod(p - q for q in rest) for p, rest in zip(points, others, strict=True)), 1]
    rows = [*([*np.poly(rest)[::-1], 0] for rest in others), np.poly(points)[::-1]]
    return powers(tile).T, powers(_TAPS) / np.array(scales)[:, None], np.array(rows)


def _mixed(matrix: Any, row: Any, terms: Sequence[Any]) -> Any:
    """One element of `matrix @ terms`. Each row has a formula of its own, which is all that is left once unrolled."""

    def formula(factors: Any) -> Any:
        used = [(float(factor), term) for factor, term in zip(factors, terms, strict=True) if factor]
        first, *rest = (t if f == 1 else -t if f == -1 else t * f for f, t in sorted(used, key=lambda p: p[0] != 1))
        return sum(rest, first)

    value = formula(matrix[-1])
    for position in reversed(range(len(matrix) - 1)):
        value = te.if_then_else(row == position, formula(matrix[position]), value)
    return value


def _transformed(matrix: Any, row: Any, column: Any, element: Callable[[int, int], Any]) -> Any:
    positions = range(matrix.shape[1])
    return _mixed(matrix, row, [_mixed(matrix, column, [element(i, j) for j in positions]) for i in positions])


def _stages(found: _Convolution, tile: int, u: Tensor, name: str) -> list[Tensor]:
    """The last has the results of whole tiles."""
    image, (a, _, b), span = found.image, _matrices(tile), tile + 2
    batch, (channels, outputs) = image.shape[0], found.filters.shape[2:]
    rows, columns = -(-found.height // tile), -(-found.width // tile)
    c = te.reduce_axis((0, channels), "c")

    def extend(n: Any, y: Any, x: Any, k: Any) -> Any:
        return te.if_then_else(te.all(y < found.height + 2, x < found.width + 2), image[n, y, x, k], 0.0)

    def patch(i: Any, j: Any, n: Any, y: Any, x: Any, k: Any) -> Any:
        return _transformed(b, i, j, lambda p, q: source[n, y * tile + p, x * tile + q, k])

    def result(n: Any, y: Any, x: Any, o: Any) -> Any:
        return _transformed(a, y % tile, x % tile, lambda i, j: products[i, j, n, y // tile, x // tile, o])

    is_whole = (rows * tile, columns * tile) == (found.height, found.width)
    shape = batch, rows * tile + 2, columns * tile + 2, channels
    source = image if is_whole else te.compute(shape, extend, f"{name}_pad")
    patches = te.compute((span, span, batch, rows, columns, channels), patch, f"{name}_patches")
    products = te.compute(
        (span, span, batch, rows, columns, outputs),
        lambda i, j, n, y, x, o: te.sum(patches[i, j, n, y, x, c] * u[i, j, c, o], axis=c),
        f"{name}_products",
    )
    return [source, patches, products, te.compute((batch, rows * tile, columns * tile, outputs), result, name)]
