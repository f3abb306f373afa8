"""Branches, loops and sequences. All are resolved at import, so their conditions and lengths cannot be data."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from kernelgen._core.arith.facts import negate
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.printer import format_expr
from kernelgen.errors import DefinitionError
from kernelgen.graph._ir.expr import var
from kernelgen.graph._onnx.folding import F, along, scalar
from kernelgen.graph._onnx.node import BIND, Node, converts, number
from kernelgen.graph._onnx.operators.shapes import cut
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.symbolic import Ratio
from kernelgen.graph._onnx.values import Value, rank_of, shape_of
from kernelgen.ops._sizes import Size, replaced

MOST_STEPS = 1024


def steps_of(size: Size) -> range:
    """Those of a loop that is unrolled."""
    if not isinstance(size, int):
        raise Unsupported(f"the number of steps is the symbolic size {size}, which shape= can bind")
    if size > MOST_STEPS:
        raise Unsupported(f"more than {MOST_STEPS} steps")
    return range(size)


def _holds(node: Node, condition: Value) -> bool:
    (item,) = node.known_items(condition, "the condition")
    return bool(number(item, "the condition"))


@converts("If")
def _branch(node: Node, condition: Value) -> Value:
    (item,) = node.known_items(condition, "the condition")
    if not isinstance(item, Ratio):
        return tuple(node["then_branch" if item else "else_branch"]())
    test = simplify(make.op("ne", item.above, 0))
    holds = node.demands.usually_holds(test)
    rule = f"Only the branch for usual sizes was built, in which `{format_expr(test)}` is {str(holds).lower()}. {BIND}"
    node.demands.require(test if holds else negate(test), rule)
    return tuple(node["then_branch" if holds else "else_branch"]())


def stacked(steps: list[Any], axis: int, example: Callable[[], Value]) -> Value:
    """With no steps, `example` gives a value of the type that one would have."""
    if steps:
        return F.stack(steps, axis)
    one = F.expand_dims(example(), axis)
    return F.zeros(replaced(shape_of(one), axis % rank_of(one), 0), one.dtype)


@converts("Loop")
def _loop(node: Node, count: Value, condition: Value, *state: Value) -> Value:
    most, rows = None if count is None else node.numbers("M")[0], list[Any]()
    # With no condition at the start, those that the body gives are ignored.
    is_conditional, condition = condition is not None, scalar(True, "bool") if condition is None else condition
    while (most is None or len(rows) < most) and (not is_conditional or _holds(node, condition)):
        steps_of(len(rows) + 1)
        condition, *results = node["body"](scalar(len(rows), "int64"), condition, *state)
        state = tuple(results[: len(state)])
        rows.append(results[len(state) :])

    def example(k: int) -> Value:
        try:
            return node["body"](scalar(0, "int64"), condition, *state)[1 + len(state) + k]
        except DefinitionError:  # it may read an axis that has no first element
            return node["body"](var("step", shape=(), dtype="int64"), condition, *state)[1 + len(state) + k]

    scanned = range(len(node.outputs) - len(state))
    return *state, *(stacked([row[k] for row in rows], 0, partial(example, k)) for k in scanned)


@converts("Scan")
def _scan(node: Node, *inputs: Value) -> Value:
    if node.version < 9:
        raise Unsupported("its form of opset 8")
    count = len(inputs) - node["num_scan_inputs"]
    state, scanned, rows = inputs[:count], inputs[count:], []

    def option(name: str, position: int) -> int:
        return int(node[name][position]) if node[name] else 0

    axes = [node.axis(rank_of(x), option("scan_input_axes", k)) for k, x in enumerate(scanned)]
    length, *others = (shape_of(x)[axis] for x, axis in zip(scanned, axes, strict=True))
    for other in others:
        node.require(length, "eq", other, f"The scanned inputs have the lengths {length} and {other}, which differ.")
    for step in steps_of(length):
        items = [
            along(x, axes[k], ~step if option("scan_input_directions", k) else step) for k, x in enumerate(scanned)
        ]
        results = node["body"](*state, *items)
        state = tuple(results[:count])
        rows.append(results[count:])

    def example(k: int) -> Value:
        items = [F.zeros(replaced(shape_of(x), axis), x.dtype) for x, axis in zip(scanned, axes, strict=True)]
        return node["body"](*state, *items)[count + k]

    def output(k: int) -> Value:
        steps = [row[k] for row in rows][:: -1 if option("scan_output_directions", k) else 1]
        return stacked(steps, option("scan_output_axes", k), partial(example, k))

    return *state, *map(output, range(len(node.outputs) - count))


@converts("SequenceConstruct", "SequenceEmpty")
def _sequence(node: Node, *tensors: Value) -> Value:
    return list(tensors)


@converts("SequenceLength")
def _length(node: Node, sequence: list[Value]) -> Value:
    return scalar(len(sequence), "int64")


def _position(node: Node, sequence: list[Value], last: int) -> int:
    (position,) = node.numbers("position") or [last]
    if not -len(sequence) <= position <= last:
        node.reject(f"A sequence of {len(sequence)} tensors has no position {position}.")
    return int(position + len(sequence) if position < 0 else position)


@converts("SequenceAt")
def _item(node: Node, sequence: list[Value], position: Value) -> Value:
    return sequence[_position(node, sequence, len(sequence) - 1)]


@converts("SequenceInsert")
def _insert(node: Node, sequence: list[Value], tensor: Value, position: Value) -> Value:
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
    return (F.stack if node["new_axis"] else F.concatenate)(sequence, node["axis"])


@converts("Optional", "OptionalGetElement")
def _optional(node: Node, x: Value) -> Value:
    return (x,)


@converts("OptionalHasElement")
def _has_element(node: Node, x: Value) -> Value:
    return scalar(x is not None, "bool")
