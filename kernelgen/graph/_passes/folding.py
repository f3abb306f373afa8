"""Computes the parts of a graph that depend on constants alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgen import nd, ops, runtime
from kernelgen._auto.driver import schedule_automatically
from kernelgen._compiler.cached_build import CachedBuild
from kernelgen._core.ir.evaluate import evaluate_arrays
from kernelgen._core.ir.expr import Buffer, Const, Load, Op
from kernelgen._core.ir.expr import Var as Scalar
from kernelgen._core.ir.walk import postorder
from kernelgen._core.target.target import Target
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import Computed, Input, Producer, host_variables
from kernelgen._language.tensor.tensor import Tensor, buffer_of, producers_behind, tensor_of
from kernelgen._runtime.devices.device import device
from kernelgen._runtime.devices.ndarray import HostArray
from kernelgen.backends import resolve_target
from kernelgen.graph._ir.expr import Call, Constant, Expr, Tuple, Var
from kernelgen.graph._ir.layers import is_call
from kernelgen.graph._ir.lowering import lower_node, new_outputs, stages_of, weight
from kernelgen.graph._ir.operator import leaves, map_leaves
from kernelgen.graph._ir.quantized import dequantize, unpack
from kernelgen.graph._ir.regions import Region
from kernelgen.graph._ir.types import TensorType
from kernelgen.graph._ir.walk import operands_first, substitute

# These cost nothing where they are read, and would take memory as constants.
_EXPANSIONS = (
    *(ops.full, ops.zeros, ops.ones, ops.full_like, ops.zeros_like, ops.ones_like),
    *(ops.broadcast_to, ops.tile, ops.repeat),
)
# A result is stored if it has no more elements than this, or than the constants that it replaces.
_SMALL = 2**20
_LONGEST_BIAS = 2**16


def host_target() -> Target:
    """Where work is done at build time."""
    return resolve_target(next(kind for kind in ("c", "opencl", "cuda", "sim") if runtime.enabled(kind)))


def fold_constants(root: Expr) -> Expr:
    nodes, replaced = operands_first(root), dict[Expr, int]()
    for node in nodes:
        if isinstance(node, Constant):
            replaced[node] = node._values.size
        elif not isinstance(node, Var) and all(each in replaced for each in node._operands) and _may_fold(node):
            replaced[node] = min(sum(replaced[each] for each in node._operands), _elements(node) or 2**62)
    wanted, needed = [], {root}
    for node in reversed(nodes):
        if node in needed and node in replaced and _is_worth_storing(node, replaced[node]):
            wanted.append(node)
        elif node in needed:
            needed.update(node._operands)
    return substitute(root, dict(zip(wanted, map(Constant._sharing, _arrays_of(wanted)), strict=True)))


def _elements(node: Expr) -> int:
    return int(np.prod(node.shape)) if isinstance(node._type, TensorType) else 0


def _may_fold(node: Expr) -> bool:
    """Quantised weights stay as small as they are, and their products need to see the integers."""
    is_weight = is_call(node, dequantize, unpack) and (node.ndim > 1 or _elements(node) > _LONGEST_BIAS)
    return not is_weight and _is_static(node)


def _is_worth_storing(node: Expr, replaced: int) -> bool:
    if isinstance(node, Constant) or not isinstance(node._type, TensorType):
        return False
    is_expansion = isinstance(node, Call) and node.op.define in _EXPANSIONS
    return _elements(node) <= max(replaced, 1 if is_expansion else _SMALL)


def _is_static(node: Expr) -> bool:
    """A function may use or check a symbolic size that is in none of its types."""
    if not isinstance(node, Call):
        return True
    if isinstance(node.op, Region):
        return False
    stages = stages_of(node)
    return not host_variables(stages) and not any(op.requirements for op in stages)


def _arrays_of(roots: Sequence[Expr]) -> list[Any]:
    """The arrays of some expressions that use no variable and no symbolic size."""
    whole = Tuple(roots)
    nodes, values = operands_first(whole), dict[Expr, Any]()
    uses = Counter(operand for node in nodes for operand in node._operands)
    for node in nodes:
        operands = [values[operand] for operand in node._operands]
        if isinstance(node, Call):
            values[node] = _apply(node, operands)
        else:
            values[node] = node._values if isinstance(node, Constant) else lower_node(node, operands)
        uses.subtract(node._operands)
        for operand in node._operands:
            if not uses[operand]:
                values.pop(operand, None)
    return list(values[whole])


def _apply(node: Call, operands: Sequence[Any]) -> Any:
    tensors = map_leaves(list(operands), weight)
    result = lower_node(node, tensors)
    arrays = _with_numpy(producers_behind(leaves(result)))
    if arrays is not None:
        return map_leaves(result, lambda tensor: arrays[buffer_of(tensor)])
    with (target := host_target()):
        result = lower_node(node, tensors)
    computed = iter(_compiled(new_outputs(leaves(result)), target))
    return map_leaves(result, lambda _: next(computed))


def _with_numpy(stages: Sequence[Producer]) -> dict[Buffer, HostArray] | None:
    """Most constants only need arithmetic and moving about, which is not worth a compiler. None for the others."""
    arrays: dict[Buffer, HostArray] = {}
    for op in stages:
        if isinstance(op, Input):
            arrays[op.outputs[0]] = op.values
        elif isinstance(op, Computed) and (found := _evaluate(op.definition, arrays)):
            arrays.update(zip(op.outputs, found, strict=True))
        else:
            return None
    return arrays


def _evaluate(definition: Definition, arrays: dict[Buffer, HostArray]) -> list[HostArray] | None:
    nodes = list(postorder(definition.values))
    if definition.reduction or not all(isinstance(n, Op | Const | Scalar | Load) and n.dtype.lanes == 1 for n in nodes):
        return None
    shape = TensorType._of(tensor_of(definition.outputs[0])).shape
    values: dict[Any, Any] = dict(zip((a.var for a in definition.axes), np.indices(shape, sparse=True), strict=True))
    has_branch = any(value.has_branch for value in definition.values)
    for load in (node for node in nodes if isinstance(node, Load)):
        source, indices = arrays[load.buffer], [evaluate_arrays(index, values) for index in load.args]
        inside = tuple(np.clip(index, 0, size - 1) for index, size in zip(indices, source.shape, strict=True))
        # Only under a condition on positions, as in padding, may a read outside be one that is not made.
        may_stray = has_branch and all(index.is_pure for index in load.args)
        if not source.size or not (may_stray or all(map(np.array_equal, indices, inside))):
            return None
        values[load] = source[inside]
    return [np.array(np.broadcast_to(evaluate_arrays(v, values), shape), order="C") for v in definition.values]


def _compiled(outputs: list[Tensor], target: Target) -> list[HostArray]:
    stages, where = producers_behind(outputs), device(target)
    inputs = [op for op in stages if isinstance(op, Input) and op.values is not None]
    args = [*(tensor_of(op.outputs[0]) for op in inputs), *outputs]
    module = CachedBuild(schedule_automatically(outputs, target), args, target, "fold").module()
    results = [nd.empty(tensor.shape, tensor.dtype, where) for tensor in outputs]
    module(*(nd.array(op.values, where) for op in inputs), *results)
    return [result.numpy() for result in results]
