"""Sequences and optionals, which exist only during the import."""

from __future__ import annotations

from kernelgen.graph._onnx.folding import F, along, scalar
from kernelgen.graph._onnx.node import Node, converts
from kernelgen.graph._onnx.operators.shapes import cut
from kernelgen.graph._onnx.repeating import merged, steps_of
from kernelgen.graph._onnx.values import Stacks, Value, rank_of, shape_of
from kernelgen.ops._sizes import tidy


@converts("SequenceConstruct", "SequenceEmpty")
def _sequence(node: Node, *tensors: Value) -> Value:
    return list(tensors)


@converts("SequenceLength")
def _length(node: Node, sequence: list[Value]) -> Value:
    if isinstance(sequence, Stacks):
        return scalar(tidy(sum(shape_of(stack)[0] for stack in sequence.finished())), "int64")
    return scalar(len(sequence), "int64")


def _position(node: Node, sequence: list[Value], last: int) -> int:
    (position,) = node.numbers("position") or [last]
    if not -len(sequence) <= position <= last:
        node.reject(f"A sequence of {len(sequence)} tensors has no position {position}.")
    return int(position + len(sequence) if position < 0 else position)


@converts("SequenceAt")
def _item(node: Node, sequence: list[Value], position: Value) -> Value:
    if isinstance(sequence, Stacks):
        return F.take(F.concatenate(sequence.finished(), 0), F.reshape(position, ()), 0)
    return sequence[_position(node, sequence, len(sequence) - 1)]


@converts("SequenceInsert")
def _insert(node: Node, sequence: list[Value], tensor: Value, position: Value) -> Value:
    if isinstance(sequence, Stacks) and position is None:
        return Stacks([*sequence.stacks, F.expand_dims(tensor, 0)])
    place = _position(node, sequence, len(sequence))
    return [*sequence[:place], tensor, *sequence[place:]]


@converts("SequenceErase")
def _erase(node: Node, sequence: list[Value], position: Value) -> Value:
    place = _position(node, sequence, len(sequence) - 1)
    return [*sequence[:place], *sequence[place + 1 :]]


@converts("SplitToSequence")
def _split(node: Node, x: Value, split: Value) -> Value:
    axis = node.axis(rank_of(x))
    size = shape_of(x)[axis]
    if split is None:
        return [along(x, axis, slice(k, k + 1) if node["keepdims"] else k) for k in steps_of(size)]
    if rank_of(split):
        return cut(node, x, axis, node.sizes("split"))
    (each,) = node.numbers("split")
    return [along(x, axis, slice(k * each, (k + 1) * each)) for k in steps_of((size + each - 1) // each)]


@converts("ConcatFromSequence")
def _join(node: Node, sequence: list[Value]) -> Value:
    if isinstance(sequence, Stacks):
        stacks = sequence.finished()
        axis = node.axis(rank_of(stacks[0]) - (not node["new_axis"]))
        moved = [F.moveaxis(stack, 0, axis) for stack in stacks]
        return F.concatenate([x if node["new_axis"] else merged(x, axis) for x in moved], axis)
    return (F.stack if node["new_axis"] else F.concatenate)(sequence, node["axis"])


@converts("Optional", "OptionalGetElement")
def _optional(node: Node, x: Value) -> Value:
    return (x,)


@converts("OptionalHasElement")
def _has_element(node: Node, x: Value) -> Value:
    return scalar(x is not None, "bool")
