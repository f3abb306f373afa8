"""Finds the layers that a library can compute, each with the bias and the activation that follow it."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kernelgen import ops
from kernelgen._core.origin import attributed_to
from kernelgen.graph._ir.expr import Call, Constant, Expr, Var, call
from kernelgen.graph._ir.function import Function, IRModule, as_function, bind_arrays
from kernelgen.graph._ir.layers import CONVOLUTIONS, SPATIAL, Layer, applied, is_call, layer_of
from kernelgen.graph._ir.regions import Region
from kernelgen.graph._ir.types import TensorType
from kernelgen.graph._ir.walk import operands_first, rewrite, use_counts
from kernelgen.graph._offload.plugins import Pattern, Plugin, find_plugin
from kernelgen.graph.transform import _optimized
from kernelgen.ops import nn
from kernelgen.ops._call import OpCall
from kernelgen.ops.nn._windows import windows

_FORMAT = 1
_ACTIVATIONS = ("relu", "relu6", "sigmoid", "tanh", "silu", "hardswish", "gelu")
# A clamp to these limits is that activation.
_CLAMPS: dict[object, str] = {(0, None): "relu", (0, 6): "relu6"}


def partition_for(library: str | Plugin, mod: Any, params: Mapping[str, Any] | None = None) -> IRModule:
    """A module in which a library computes what it can. `params` become constants, and batch norms are folded."""
    plugin, function = find_plugin(library), _optimized(bind_arrays(as_function(mod), params, copies=True))
    uses, matches, taken = use_counts(function.body), dict[Expr, _Match](), set[Expr]()
    # Readers come first, so a layer goes with the most that can follow it.
    for node in reversed(operands_first(function.body)):
        for match in () if node in taken else _matches(node, uses, plugin):
            matches[node] = match
            taken.update(match.nodes)
            break
    new: dict[Expr, Expr] = {}

    def change(node: Expr, old: Expr) -> Expr:
        new[old] = _region(matches[old], new, plugin) if old in matches else node
        return new[old]

    others = mod.functions if isinstance(mod, IRModule) else {}
    return IRModule({**others, "main": function._with(rewrite(function.body, change))})


def partitions(mod: Any) -> str:
    """As JSON: the regions that libraries compute, in order, and how many operators are left to kernelgen."""
    calls = [node for node in operands_first(as_function(mod).body) if isinstance(node, Call)]
    regions = [node.op for node in calls if isinstance(node.op, Region)]
    rows = [{"library": region.library, "version": region.version, **region.description} for region in regions]
    left = Counter(node.op.name for node in calls if not isinstance(node.op, Region))
    return json.dumps({"format": _FORMAT, "partitions": rows, "operators_left": left.total(), "left": left}, indent=1)


class _Match(NamedTuple):
    # The last first.
    nodes: list[Call]
    # The data, the weight, and any bias.
    inputs: list[Expr]
    description: dict[str, Any]
    pattern: Pattern


def _matches(last: Expr, uses: Counter[Expr], plugin: Plugin) -> Iterator[_Match]:
    nodes, node, bias = list[Any](), last, None
    if activation := _activation(node):
        nodes, node = [node], node._operands[0]
    biased = applied(node, ops.add)
    layer = layer_of(biased.source) if biased else None
    if biased and layer and biased.axis in (layer.channel, None) and layer.call.attrs.get("bias") is None:
        nodes, node, bias = [*nodes, node], biased.source, biased.operand
    if not (layer := layer_of(node)) or not (attributes := _attributes(layer)):
        return
    nodes, bias = [*nodes, node], layer.call.attrs.get("bias") if bias is None else bias
    inputs = [layer.data, layer.weight, *([] if bias is None else [bias])]
    if any(uses[each] > 1 for each in nodes[1:]) or not all(isinstance(each, Expr) for each in inputs):
        return
    if bias is not None and not _has_one_for_each(bias, node.shape[layer.channel]):
        return
    operator = f"conv{node.ndim - 2}d" if is_call(node, *CONVOLUTIONS) else "dense"
    description = {
        "pattern": "_".join([operator, *["bias"] * (bias is not None), *filter(None, [activation])]),
        "operator": operator,
        "attributes": attributes,
        "bias": bias is not None,
        "activation": activation,
        "inputs": [_described(each) for each in inputs],
        "output": _described(last),
        "operators": [each.op.name for each in reversed(nodes)],
    }
    for pattern in plugin.patterns:
        has_all = (pattern.bias or bias is None) and (activation is None or activation in pattern.activations)
        if pattern.operator == operator and has_all and pattern.accepts(description):
            yield _Match(nodes, inputs, description, pattern)


def _has_one_for_each(bias: Expr, channels: Any) -> bool:
    return TensorType([n for n in bias.shape if not isinstance(n, int) or n != 1] or [1]) == TensorType([channels])


def _activation(node: Expr) -> str | None:
    if not isinstance(node, Call) or not node.args or node.args[0]._type != node._type:
        return None
    attrs = node.attrs
    if is_call(node, ops.clip, ops.maximum) and attrs.get("x", attrs.get("x1")) is node.args[0]:
        ends = (attrs["min"], attrs["max"]) if is_call(node, ops.clip) else (attrs["x2"], None)
        return _CLAMPS.get(tuple(map(_number, ends)))
    is_plain = attrs.get("approximate", "none") == "none"
    return next((name for name in _ACTIVATIONS if is_plain and is_call(node, getattr(nn, name))), None)


def _number(value: object) -> object:
    if isinstance(value, Constant) and value._values.size == 1:
        return value._values.item()
    return value if isinstance(value, int | float | None) else "unknown"


def _attributes(layer: Layer) -> dict[str, Any] | None:
    """With every default filled in. None where they depend on the sizes of a run."""
    if is_call(layer.call, nn.dense, ops.matmul):
        return {"kernel_layout": layer.kernel_layout}
    if not is_call(layer.call, *CONVOLUTIONS):
        return None
    attrs, spatial = layer.call.attrs, SPATIAL[layer.call.ndim - 2]
    sizes = [layer.data.shape[layer.layout.index(letter)] for letter in spatial]
    taps = [layer.weight.shape[layer.kernel_layout.index(letter)] for letter in spatial]
    slides = windows(OpCall("conv"), sizes, taps, attrs["strides"], attrs["padding"], attrs["dilation"])
    padding = [*(slide.before for slide in slides), *(slide.after for slide in slides)]
    groups = attrs.get("groups", layer.data.shape[layer.channel])
    if not all(isinstance(number, int) for number in (*padding, groups)):
        return None
    return {
        "layout": layer.layout,
        "kernel_layout": layer.kernel_layout,
        "strides": [slide.stride for slide in slides],
        "padding": padding,
        "dilation": [slide.dilation for slide in slides],
        "groups": groups,
    }


def _described(tensor: Expr) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    return {"shape": shape, "dtype": tensor.dtype, "is_constant": isinstance(tensor, Constant)}


def _region(match: _Match, new: Mapping[Expr, Expr], plugin: Plugin) -> Call:
    params = [Var(name, each._type) for name, each in zip(("data", "weight", "bias"), match.inputs, strict=False)]
    inner = dict[Expr, Expr](zip(match.inputs, params, strict=True))
    for node in reversed(match.nodes):
        inner[node] = node._with([inner.get(operand, operand) for operand in node.args])
    function = Function(params, inner[match.nodes[0]])
    region = Region(function, plugin.name, match.pattern.since, match.description)
    with attributed_to(match.nodes[-1]._origin._replace(action=region.name)):
        return call(region, *(new[each] for each in match.inputs))
