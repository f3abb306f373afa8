"""Operators that rearrange elements by rules that are known at import."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from kernelgen.graph._onnx.folding import F, along, cast, scalar
from kernelgen.graph._onnx.node import BIND, Node, converts
from kernelgen.graph._onnx.values import Value, is_constant, rank_of, shape_of
from kernelgen.ops._sizes import Size, ceildiv, greatest, is_known, least, product, replaced, same, tidy


@converts("Reshape")
def _reshape(node: Node, x: Value, shape: Value) -> Value:
    old, new = shape_of(x), node.sizes("shape")
    copied = [] if node["allowzero"] else [d for d, size in enumerate(new) if same(size, 0)]
    if copied and copied[-1] >= len(old):
        node.reject(f"The shape {tuple(new)} copies a size that {old} does not have.")
    if any(is_known(size) and size < -1 for size in new):
        node.reject(f"{tuple(new)} is not a shape.")
    for own, size in () if node["allowzero"] else zip(old, new, strict=False):
        if not is_known(size) and not same(size, own):
            node.require(size, "ge", least(own, 1), f"The size {size} is 0, which would copy the size {own}. {BIND}")
    return F.reshape(x, [old[d] if d in copied else size for d, size in enumerate(new)])


@converts("Flatten")
def _flatten(node: Node, x: Value) -> Value:
    shape = shape_of(x)
    axis = len(shape) if node["axis"] == len(shape) else node.axis(len(shape))
    return F.reshape(x, [product(shape[:axis]), product(shape[axis:])])


@converts("Squeeze")
def _squeeze(node: Node, x: Value, axes: Value = None) -> Value:
    given = node.numbers("axes")
    return F.squeeze(x, tuple(given) if given else None)


@converts("Unsqueeze")
def _unsqueeze(node: Node, x: Value, axes: Value = None) -> Value:
    return F.expand_dims(x, tuple(node.numbers("axes")))


@converts("Transpose")
def _transpose(node: Node, x: Value) -> Value:
    return F.transpose(x, node["perm"])


@converts("Expand")
def _expand(node: Node, x: Value, shape: Value) -> Value:
    pairs = itertools.zip_longest(reversed(shape_of(x)), reversed(node.sizes("shape")), fillvalue=1)
    return F.broadcast_to(x, [old if same(new, 1) else new for old, new in pairs][::-1])


@converts("Tile")
def _tile(node: Node, x: Value, repeats: Value) -> Value:
    return F.tile(x, node.sizes("repeats"))


@converts("Concat")
def _concatenate(node: Node, *parts: Value) -> Value:
    # An empty vector is how PyTorch starts a cache of any rank.
    parts = tuple(part for part in parts if tuple(map(str, shape_of(part))) != ("0",)) or parts[:1]
    return F.concatenate(list(parts), node.axis(rank_of(parts[0])))


def cut(node: Node, x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    """The consecutive parts of an axis."""
    size, total = shape_of(x)[axis], tidy(sum(lengths))
    for a, comparison, b in [(size, "eq", total), *((length, "ge", 0) for length in lengths)]:
        node.require(a, comparison, b, f"An axis of {size} elements cannot be split into {list(lengths)}.")
    x = F.reshape(x, replaced(shape_of(x), axis, total))
    ends = [tidy(end) for end in itertools.accumulate(lengths, initial=0)]
    return [along(x, axis, slice(*pair)) for pair in itertools.pairwise(ends)]


@converts("Split")
def _split(node: Node, x: Value, split: Value = None) -> Value:
    axis, count = node.axis(rank_of(x)), node["num_outputs"] or len(node.outputs)
    if not (lengths := node.sizes("split")):
        size = shape_of(x)[axis]
        each = tidy(ceildiv(size, count) if node.version >= 18 else size // count)
        lengths = [each] * (count - 1) + [tidy(size - each * (count - 1)) if node.version >= 18 else each]
    return tuple(cut(node, x, axis, lengths))


@converts("Slice")
def _slice(node: Node, x: Value, *bounds: Value) -> Value:
    starts, ends, shape = node.sizes("starts"), node.sizes("ends"), shape_of(x)
    axes, steps = node.numbers("axes") or range(len(starts)), node.numbers("steps") or [1] * len(starts)
    key: list[Any] = [slice(None)] * len(shape)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = shape[node.axis(len(shape), axis)]
        # Unlike NumPy, ONNX moves a start that is before the first element onto it when it steps backwards.
        key[axis] = slice(tidy(greatest(start, -size), shape) if step < 0 else start, end, step)
    return F.index(x, tuple(key))


@converts("Pad")
def _pad(node: Node, x: Value, pads: Value = None, value: Value = None, axes: Value = None) -> Value:
    rank, ends = rank_of(x), node.sizes("pads")
    padded = range(rank) if axes is None else [node.axis(rank, axis) for axis in node.numbers("axes")]
    if len(ends) != 2 * len(padded):
        node.reject(f"{len(padded)} axes need {2 * len(padded)} pads, not {len(ends)}.")
    given = {axis: (ends[k], ends[k + len(padded)]) for k, axis in enumerate(padded)}
    widths = [given.get(axis, (0, 0)) for axis in range(rank)]
    mode = node.choice("mode", {name: name for name in ("constant", "reflect", "edge", "wrap")})
    if mode != "constant":
        # What is cropped is not there to be reflected.
        crops = [tuple(tidy(least(end, 0), shape_of(x)) for end in pair) for pair in widths]
        rest = [(a - c, b - d) for (a, b), (c, d) in zip(widths, crops, strict=True)]
        return F.pad(F.pad(x, crops), rest, mode)
    if value is None or not math.prod(shape_of(value)):
        value = scalar(node["value"] or 0, x.dtype)
    fill = value.array.item() if is_constant(value) else cast(F.reshape(value, ()), x.dtype)
    return F.pad(x, widths, constant_values=fill)


@converts("DepthToSpace")
def _depth_to_space(node: Node, x: Value) -> Value:
    (batch, channels, height, width), block = shape_of(x), node["blocksize"]
    depth = tidy(channels // block**2)
    forms = {"DCR": ((block, block, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, block, block), (0, 1, 4, 2, 5, 3))}
    parts, order = node.choice("mode", forms, "DCR")
    blocks = F.transpose(F.reshape(x, (batch, *parts, height, width)), order)
    return F.reshape(blocks, (batch, depth, height * block, width * block))


@converts("SpaceToDepth")
def _space_to_depth(node: Node, x: Value) -> Value:
    (batch, channels, height, width), block = shape_of(x), node["blocksize"]
    rows, columns = tidy(height // block), tidy(width // block)
    order = node.choice("mode", {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}, "DCR")
    blocks = F.transpose(F.reshape(x, (batch, channels, rows, block, columns, block)), order)
    return F.reshape(blocks, (batch, channels * block**2, rows, columns))
