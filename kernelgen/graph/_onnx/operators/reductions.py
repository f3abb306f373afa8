"""Reductions, scans and sorts."""

from __future__ import annotations

from collections.abc import Callable

from kernelgen.graph._ir.expr import call
from kernelgen.graph._onnx.folding import F, cast
from kernelgen.graph._onnx.node import Node, converts
from kernelgen.graph._onnx.values import Value, expression_of, is_float, rank_of
from kernelgen.ops._scans import logcumsumexp


def _in_floats(x: Value) -> Value:
    return x if is_float(x) else cast(x, "float64")


# Each takes the tensor, the axes and `keepdims=`.
_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceSum": F.sum,
    "ReduceProd": F.prod,
    "ReduceMin": F.min,
    "ReduceMax": F.max,
    "ReduceMean": F.mean,
    "ReduceLogSumExp": lambda x, axes, keepdims: F.logsumexp(_in_floats(x), axes, keepdims=keepdims),
    "ReduceLogSum": lambda x, axes, keepdims: F.log(F.sum(x, axes, keepdims=keepdims)),
    "ReduceSumSquare": lambda x, axes, keepdims: F.sum(F.multiply(x, x), axes, keepdims=keepdims),
    "ReduceL1": lambda x, axes, keepdims: F.sum(F.abs(x), axes, keepdims=keepdims),
    "ReduceL2": lambda x, axes, keepdims: F.norm(x, 2, axes, keepdims),
}


@converts(*_REDUCTIONS)
def _reduce(node: Node, x: Value, axes: Value = None) -> Value:
    given = node.numbers("axes") or ([] if node["noop_with_empty_axes"] else range(rank_of(x)))
    chosen = tuple(sorted({node.axis(rank_of(x), axis) for axis in given}))
    return cast(_REDUCTIONS[node.operator](x, chosen, keepdims=bool(node["keepdims"])), x.dtype)


@converts("ArgMax", "ArgMin")
def _position(node: Node, x: Value) -> Value:
    find = F.argmax if node.operator == "ArgMax" else F.argmin
    return find(x, node.axis(rank_of(x)), keepdims=bool(node["keepdims"]), last=bool(node["select_last_index"]))


@converts("CumSum", "CumProd")
def _running(node: Node, x: Value, axis: Value) -> Value:
    scan, (along,) = F.cumsum if node.operator == "CumSum" else F.cumprod, node.numbers("axis")
    return scan(x, along, x.dtype, exclusive=bool(node["exclusive"]), reverse=bool(node["reverse"]))


@converts("LogCumSumExp")
def _running_log_sum(node: Node, x: Value) -> Value:
    return call(logcumsumexp, expression_of(x), node["axis"])


@converts("TopK")
def _top(node: Node, x: Value, count: Value = None) -> Value:
    (k,) = node.sizes("k" if count is None else "K")
    values, places = F.topk(x, k, node.axis(rank_of(x)), node["largest"] != 0)
    return values, places
