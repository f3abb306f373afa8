"""Branches and loops."""

from __future__ import annotations

from typing import Any

from kernelgen._core.arith.facts import negate
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.printer import format_expr
from kernelgen.graph._ir.control import branch, closed
from kernelgen.graph._ir.expr import Expr, Tuple, call
from kernelgen.graph._ir.operator import leaves
from kernelgen.graph._ir.walk import operands_first
from kernelgen.graph._onnx.folding import F
from kernelgen.graph._onnx.node import BIND, Node, converts
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.repeating import TRUE, Repetition, decided_by
from kernelgen.graph._onnx.symbolic import Ratio
from kernelgen.graph._onnx.values import Value, expression_of, is_constant, rank_of, shape_of
from kernelgen.ops._sizes import greatest, tidy

# PyTorch gives a `while` the largest count that there is.
_ENDLESS = 2**62


@converts("If")
def _branch(node: Node, condition: Value) -> Value:
    try:
        (item,) = node.known_items(condition, "the condition")
    except Unsupported:
        with decided_by(node, condition):
            return _branch_on_data(node, F.reshape(condition, ()))
    if not isinstance(item, Ratio):
        return tuple(node["then_branch" if item else "else_branch"]())
    test = simplify(make.op("ne", item.above, 0))
    holds = node.demands.usually_holds(test)
    rule = f"Only the branch for usual sizes was built, in which `{format_expr(test)}` is {str(holds).lower()}. {BIND}"
    node.demands.require(test if holds else negate(test), rule)
    return tuple(node["then_branch" if holds else "else_branch"]())


def _branch_on_data(node: Node, condition: Value) -> Value:
    sides = [list(map(expression_of, node[name]())) for name in ("then_branch", "else_branch")]
    if not all(isinstance(value, Expr) for side in sides for value in side):
        raise Unsupported("the condition is computed at run time, and a result is not a tensor")
    then, otherwise = map(Tuple, sides)
    if (kinds := (then.checked_type, otherwise.checked_type))[0] != kinds[1]:
        raise Unsupported(f"the condition is computed at run time, and the branches give {kinds[0]} and {kinds[1]}")
    outer = [value for value in map(expression_of, leaves(node.outer)) if isinstance(value, Expr)]
    inside = {each for each in operands_first(Tuple([then, otherwise])) if each._operands}
    inside -= set(operands_first(Tuple(outer)))
    node.demands.add_body(inside)
    return tuple(call(branch, expression_of(condition), *closed([], then, inside), *closed([], otherwise, inside)))


def _count(node: Node, given: Value) -> Any:
    try:
        (size,) = node.sizes("M") or [_ENDLESS]
    except Unsupported:
        return expression_of(F.reshape(given, ()))
    return None if isinstance(size, int) and size >= _ENDLESS else tidy(greatest(size, 0))


@converts("Loop")
def _loop(node: Node, count: Value, condition: Value, *states: Value) -> Value:
    most = 0 if is_constant(condition) and not condition.array.all() else _count(node, count)
    has_rows = len(node.outputs) > len(states)
    if condition is not None:
        holding = F.broadcast_to(TRUE, shape_of(condition))

        def body(index: Value, *now: Value) -> Any:
            return node["body"](index, holding, *now)

        return tuple(Repetition(node, body, most, states, enters=condition, has_rows=has_rows).results())

    # With no condition at the start, those that the body gives are only handed on.
    def step(index: Value, *now: Value) -> list[Value]:
        handed, *results = node["body"](index, *now)
        return [TRUE, F.reshape(handed, ()), *results]

    return tuple(Repetition(node, step, most, [TRUE, *states], has_rows=has_rows).results()[1:])


@converts("Scan")
def _scan(node: Node, *inputs: Value) -> Value:
    if node.version < 9:
        raise Unsupported("its form of opset 8")
    count = len(inputs) - node["num_scan_inputs"]

    def option(name: str, position: int) -> int:
        return int(node[name][position]) if node[name] else 0

    def directed(x: Value, name: str, position: int) -> Value:
        return F.flip(x, 0) if option(name, position) else x

    def moved(x: Value, source: int, destination: int) -> Value:
        return F.moveaxis(x, source, destination) if source != destination else x

    scanned = [moved(x, node.axis(rank_of(x), option("scan_input_axes", k)), 0) for k, x in enumerate(inputs[count:])]
    length, *others = (shape_of(x)[0] for x in scanned)
    for other in others:
        node.require(length, "eq", other, f"The scanned inputs have the lengths {length} and {other}, which differ.")
    scanned = [F.reshape(x, (length, *shape_of(x)[1:])) for x in scanned]
    scanned = [directed(x, "scan_input_directions", k) for k, x in enumerate(scanned)]
    results = Repetition(node, lambda _, *now: [TRUE, *node["body"](*now)], length, inputs[:count], scanned).results()
    outputs = [directed(x, "scan_output_directions", k) for k, x in enumerate(results[count:])]
    return *results[:count], *(moved(x, 0, option("scan_output_axes", k)) for k, x in enumerate(outputs))
