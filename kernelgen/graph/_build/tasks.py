"""Cuts a model into small definitions, one for each kernel that `auto_schedule` would form of the whole."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kernelgen import te, tir
from kernelgen._auto.analysis.sizes import Sizes
from kernelgen._auto.driver import stored_by_kernels
from kernelgen._auto.logs.task import Task
from kernelgen._compiler.lower import arguments
from kernelgen._language.tensor.producers import IS_SHARED
from kernelgen._core.arith.scoped import call_facts
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.expr import Expr as Extent
from kernelgen._core.ir.expr import Var as Scalar
from kernelgen._core.ir.program import Check, Program
from kernelgen._core.ir.walk import loads, variables
from kernelgen._core.origin import attributed_to, user_origin
from kernelgen._core.target.target import Target, TargetLike, capabilities_of
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.schedule import planning_of
from kernelgen._language.tensor.constants import held_values
from kernelgen._language.tensor.control import Loop, find_paths
from kernelgen._language.tensor.expression import PrimExpr, held_node
from kernelgen._language.tensor.producers import Computed, Input, Producer, host_variables, made_by, producers_first
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.stored import CODEC, definition_to_json, digest, fingerprint
from kernelgen._language.tensor.tensor import (
    Tensor,
    buffer_of,
    operation_of,
    outputs_of,
    producer_of,
    producers_behind,
    tensor_of,
)
from kernelgen.backends import resolve_target
from kernelgen.errors import ArgumentError, DefinitionError
from kernelgen.graph._build import winograd
from kernelgen.graph._build.epilogues import finished_products, quantized_results
from kernelgen.graph._build.layout import move_channels_last
from kernelgen.graph._ir.expr import Call, Expr
from kernelgen.graph._ir.function import Function, as_function, bind_arrays
from kernelgen.graph._ir.lowering import lower_node, new_outputs, to_tensors
from kernelgen.graph._ir.operator import leaves, placeholders
from kernelgen.graph._ir.quantized import INTEGER_PADDING
from kernelgen.graph._ir.regions import Region
from kernelgen.graph._ir.types import TensorType
from kernelgen.graph._passes.context import PassContext
from kernelgen.graph.transform import _optimized

# Unless a build is told better: an input's first axis is a batch, and any other a length.
_TYPICAL_BATCH, _TYPICAL_LENGTH = 1, 128
_MOST_NAMES = 5


@dataclass(frozen=True)
class Piece:
    """One use of a task, or of a library's region, on tensors of the whole model."""

    work: Task | Region
    # The same for pieces that can share their code.
    identity: str
    # For each of a task's `args`; for a region, its inputs and its output.
    args: Sequence[Buffer | Scalar]
    label: str


@dataclass(frozen=True)
class Cut:
    interface: Program
    pieces: list[Piece]
    typical: Mapping[Scalar, int]


def tasks_of(
    mod: Any,
    target: TargetLike | None = None,
    params: Mapping[str, Any] | None = None,
    sizes: Mapping[Any, int] | None = None,
) -> list[Task]:
    """The distinct tasks that `build` schedules, each with how often it runs."""
    pieces = cut(_optimized(bind_arrays(as_function(mod), params, False)), resolve_target(target), sizes).pieces
    counts = Counter(piece.identity for piece in pieces)
    distinct = {piece.identity: piece.work for piece in reversed(pieces) if isinstance(piece.work, Task)}
    return [replace(task, count=counts[identity]) for identity, task in reversed(distinct.items())]


def cut(function: Function, target: Target, sizes: Mapping[Any, int] | None) -> Cut:
    context, regions = PassContext.current(), dict[Producer, Region]()

    def lower(node: Expr, operands: list[Any]) -> Any:
        result = lower_node(node, operands)
        if isinstance(node, Call) and isinstance(node.op, Region):
            result = _opaque(result, operands, node)
            regions[producer_of(result)] = node.op
        return result

    inputs = _inputs(function)
    with target:
        values = to_tensors(function.body, dict[Expr, Any](zip(function.params, inputs, strict=True)), lower)
        outputs = new_outputs(leaves(values[function.body]))
    if not outputs:
        raise DefinitionError(function._origin.explain("The function gives no tensor."))
    typical = _typical(inputs, outputs, sizes or {})
    if context.enables("AlterOpLayout") and not capabilities_of(target).is_gpu:
        move_channels_last(outputs, Sizes(typical))
    stages = producers_behind(outputs)
    # A loop is one piece, with all that runs in it, what reads its count from data, and the fills that it starts from.
    looped = {op for op, path in find_paths(stages, list(map(buffer_of, outputs))).items() if path}
    looped |= {made_by(var.source) for op in stages for var in op.varyings if var.source}
    inits = {made_by(init) for op in stages if isinstance(op, Loop) for init in op.inits}
    looped |= {op for op in inits if isinstance(op, Computed) and not op.inputs} - set(map(producer_of, outputs))
    has_winograd = context.enables("Winograd") and not capabilities_of(target).is_gpu
    tiles, stored = winograd.choose_tiles([op for op in stages if has_winograd and op not in looped])
    unfused = [] if context.enables("FuseOps") else [t for value in values.values() for t in leaves(value)]
    live = {op for op in stages if isinstance(op, Computed)} - looped
    stored += [*(producer_of(tensor) for tensor in unfused), *finished_products(stages, Sizes(typical))]
    stored += quantized_results(stages, Sizes(typical))
    s = te.create_schedule([*(operation_of(op) for op in stored if op in live), *outputs])
    interface = _interface(function, inputs, outputs, planning_of(s).plans, stages)

    ends = {made_by(buffer) for buffer in stored_by_kernels(s, target, typical)}
    # An integer product copies its input into words, and can pad it on the way.
    ends -= {op for op in stages if op.name == INTEGER_PADDING}
    ends |= {op for op in stages if not isinstance(op, Computed)}
    ends -= {made_by(part) for op in stages for part in op.parts} | looped
    for scan in (op for op in stages if isinstance(op, Recurrence)):
        ends -= set(map(made_by, (*scan.inputs, *scan.states)))
    copies = Counter(op for end in ends for op in producers_first([end], ends))
    for op in (op for op, count in copies.items() if count > 1):
        op.attrs[IS_SHARED] = True
    cutter = _Cutter(ends, regions, target, typical, tiles)
    pieces = [piece for op in stages if op in ends and not isinstance(op, Input) for piece in cutter.pieces(op)]
    return Cut(interface, pieces, typical)


def _inputs(function: Function) -> list[Tensor]:
    counts = Counter(param.name_hint for param in function.params)
    for param in function.params:
        if counts[param.name_hint] > 1:
            raise DefinitionError(param._origin.explain(f"Two inputs are named {param.name_hint!r}."))
        if not isinstance(param._type, TensorType):
            raise DefinitionError(param._origin.explain("A model's inputs are tensors. Give each field its own."))
    return [placeholders(param.checked_type, param.name_hint) for param in function.params]


def _opaque(result: Tensor, operands: list[Tensor], node: Call) -> Tensor:
    """A stage that nothing is fused with, and that demands of sizes what the region's own stages do."""
    with attributed_to(node._origin):
        stage: Tensor = te.extern(
            [result.shape], operands, lambda *_: tir.call_packed("region"), "region", result.dtype
        )
    inner = producers_first([producer_of(result)], {producer_of(operand) for operand in operands})
    producer_of(stage).requirements = tuple(check for op in inner for check in op.requirements)
    return stage


def usual_sizes(shapes: Sequence[Sequence[Extent]], counts: Collection[Scalar] = ()) -> dict[Scalar, int]:
    """For the symbolic sizes in the shapes of a model's inputs. After the `counts` of loops comes the batch."""
    usual: dict[Scalar, int] = {}
    for shape in shapes:
        batch = int(any(size in counts for size in variables(*shape[:1])))
        for position, extent in enumerate(shape):
            for size in variables(extent):
                is_batch = position == batch and len(shape) > batch + 1 and size not in counts
                usual.setdefault(size, _TYPICAL_BATCH if is_batch else _TYPICAL_LENGTH)
    return usual


def _typical(inputs: Sequence[Tensor], outputs: Sequence[Tensor], given: Mapping[Any, int]) -> dict[Scalar, int]:
    stops = [op.stop for op in producers_behind(outputs) if isinstance(op, Loop) and op.stop and not op.arm]
    typical = usual_sizes([buffer_of(tensor).shape for tensor in inputs], set(variables(*stops)))
    for key, value in given.items():
        meant = [
            size for size in typical if (held_node(key) is size if isinstance(key, PrimExpr) else key == size.name)
        ]
        if not meant or not hasattr(value, "__index__") or value < 1:
            rule = f"sizes= maps symbolic sizes to whole numbers from 1, and not {key!r} to {value!r}."
            raise ArgumentError(user_origin("build").explain(rule, f"The model has {[n.name for n in typical]}."))
        typical.update(dict.fromkeys(meant, int(value)))
    return typical


def _interface(
    function: Function,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    plans: Sequence[Plan],
    stages: Sequence[Producer],
) -> Program:
    given, results = [buffer_of(tensor) for tensor in inputs], tuple(buffer_of(tensor) for tensor in outputs)
    rules = arguments.size_rules(given)
    found = {rule.var for rule in rules}
    for size in (*host_variables(stages), *variables(*(extent for buffer in given for extent in buffer.shape))):
        if size not in found and not size.dtype.is_index:
            rule = f"The size {size.name} cannot be found from the shapes of the inputs."
            raise DefinitionError(function._origin.explain(rule))
    checks = list(arguments.call_checks(plans, (), call_facts(given)))
    for size in (rule.var for rule in rules if rule.var.dtype.bits < 64):
        fits = make.op("le", make.cast(size, INDEX), int(size.dtype.limits[1]))
        checks.append(Check(fits, (f"The size {size.name} is more than an {size.dtype} holds.",)))
    return Program("run", (*given, *results), results, rules, tuple(checks), (), ())


@dataclass(frozen=True)
class _Cutter:
    ends: Collection[Producer]
    regions: Mapping[Producer, Region]
    target: Target
    typical: Mapping[Scalar, int]
    # Of the convolutions that use Winograd's method.
    tiles: Mapping[Producer, int]
    # For each distinct piece that has such: its tensors and transformed filters, and the pieces that replace it.
    _expansions: dict[object, tuple[list[Buffer], list[Piece]]] = field(default_factory=dict)

    def pieces(self, root: Producer) -> list[Piece]:
        whole, stages = self._piece(root), producers_first([root], self.ends)
        tiles = {position: self.tiles[op] for position, op in enumerate(stages) if op in self.tiles}
        if not tiles:
            return [whole]
        filters = [winograd.transformed_filters(stages[position], tile) for position, tile in tiles.items()]
        given = [*(arg for arg in whole.args if isinstance(arg, Buffer)), *(buffer_of(each) for each in filters)]
        if (key := (whole.identity, *tiles.items())) not in self._expansions:
            self._expansions[key] = self._expand(whole, tiles, filters)
        own, pieces = self._expansions[key]
        homes: dict[Any, Any] = dict(zip(own, given, strict=True))
        for arg in (arg for piece in pieces for arg in piece.args if arg not in homes):
            homes[arg] = buffer_of(te.placeholder(tensor_of(arg).shape, arg.dtype)) if isinstance(arg, Buffer) else arg
        return [replace(piece, args=[homes[arg] for arg in piece.args]) for piece in pieces]

    def _expand(
        self, whole: Piece, tiles: Mapping[int, int], filters: Sequence[Tensor]
    ) -> tuple[list[Buffer], list[Piece]]:
        """The transforms are long formulas, so they are written once, on the task's own copy of the stages."""
        assert isinstance(whole.work, Task)
        tensors = [arg for arg in whole.work.args if isinstance(arg, Tensor)]
        for tensor, arg in zip(tensors, (arg for arg in whole.args if isinstance(arg, Buffer)), strict=True):
            if isinstance(producer := producer_of(tensor), Input):
                producer.values = held_values(arg)
        root, ends = producer_of(tensors[-1]), {producer_of(tensor) for tensor in (*tensors, *filters)}
        stages = producers_first([root], ends)
        for (position, tile), transformed in zip(tiles.items(), filters, strict=True):
            ends.update(winograd.redefine(stages[position], tile, transformed))
        computed = [op for op in producers_first([root]) if op in ends and not isinstance(op, Input)]
        pieces = list(map(replace(self, ends=ends)._piece, computed))
        return [buffer_of(tensor) for tensor in (*tensors, *filters)], pieces

    def _piece(self, root: Producer) -> Piece:
        if region := self.regions.get(root):
            return Piece(region, "", [*root.inputs, *root.outputs], region.name)
        stages = producers_first([root], self.ends)
        read = [*dict.fromkeys(buffer for op in stages for buffer in op.inputs if made_by(buffer) in self.ends)]
        conditions = [check.condition for op in stages for check in op.requirements]
        mentioned = {*host_variables(stages), *variables(*conditions, *(n for buffer in read for n in buffer.shape))}
        scalars = [size for size in self.typical if size in mentioned]
        # A message of a fault names tensors and lines, so code that has one is not shared with other models.
        is_named = any(map(_may_fault, stages))

        inputs, constants = [], []
        for position, tensor in enumerate(map(tensor_of, read)):
            is_weight = held_values(buffer_of(tensor)) is not None
            name = tensor.name if is_named else f"{'weight' if is_weight else 'input'}{position}"
            with attributed_to(root.origin):
                inputs.append(te.placeholder(tensor.shape, tensor.dtype, name))
            constants += inputs[-1:] * (is_weight and not self._widens(stages, buffer_of(tensor)))
        outputs = _copied(stages, dict(zip(read, inputs, strict=True)), scalars)
        args: list[Any] = [*inputs, *map(PrimExpr, scalars), *outputs]
        task = Task(
            _name(stages), outputs, args, self.target, constants, 1, self._cost(stages), self.typical
        )  # fmt: skip
        definition = digest(definition_to_json(outputs, args)) if is_named else fingerprint(outputs, args)
        label = ", ".join(dict.fromkeys(op.origin.action for op in stages if op.name != "constant")) or "constant"
        return Piece(
            task,
            digest([definition, task.constant_positions, [IS_SHARED in op.attrs for op in stages]]),
            [*read, *scalars, *root.outputs],
            label,
        )

    def _widens(self, stages: Sequence[Producer], weight: Buffer) -> bool:
        """Whether a quantised weight is made larger. Each run must do that, or the library would hold the result."""
        sizes, readers = Sizes(self.typical), [op for op in stages if weight in op.inputs]
        made = [op.outputs[0] for op in readers if isinstance(op, Computed) and not op.definition.reduction]
        is_quantized = str(weight.dtype) in ("int8", "uint8")
        return is_quantized and any(sizes.elements(each) * each.dtype.bits > sizes.elements(weight) * 8 for each in made)

    def _cost(self, stages: Sequence[Producer]) -> float:
        sizes = Sizes(self.typical)
        reductions = [op.definition.reduction if isinstance(op, Computed) else None for op in stages]
        return sum(
            sizes.elements(op.outputs[0]) * math.prod(map(sizes, reduction.extents if reduction else ()))
            for op, reduction in zip(stages, reductions, strict=True)
        )


def _may_fault(op: Producer) -> bool:
    if not isinstance(op, Computed):
        return True
    return not all(index.is_pure for load in loads(*op.definition.inner_expressions) for index in load.args)


def _name(stages: Sequence[Producer]) -> str:
    """Of the last operators, which are those that give the result."""
    names = dict.fromkeys(op.name for op in stages if op.name != "constant")
    own = [name for name in names if not any(name.startswith(f"{other}_") for other in names)]
    return "_".join(own[-_MOST_NAMES:]) or "constant"


def _copied(stages: Sequence[Producer], inputs: Mapping[Buffer, Tensor], scalars: Sequence[Scalar]) -> list[Tensor]:
    """The outputs of the last of some stages, in a copy of them that reads other inputs."""
    pairs: list[tuple[object, object]] = [(size, size) for size in scalars]
    for buffer, new in inputs.items():
        pairs += [(buffer, buffer_of(new)), (tensor_of(buffer), new)]
    stored = CODEC.to_json(stages, {id(old): position for position, (old, _) in enumerate(pairs)}, keeps_ages=True)
    return outputs_of(CODEC.from_json(stored, lambda position: pairs[position][1])[-1])
