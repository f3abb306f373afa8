"""A schedule: one stage for each operation that the outputs depend on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from kernelgen._core.arith.facts import Facts
from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.origin import Origin, user_origin
from kernelgen._language.schedule import dataflow, matmul
from kernelgen._language.schedule.inline import Inliner
from kernelgen._language.schedule.packing import Packing
from kernelgen._language.schedule.plan import Plan, listing, refuse
from kernelgen._language.schedule.script import Script
from kernelgen._language.schedule.stage import Stage, checked_name, describe_call, parse_scope, whole_number
from kernelgen._language.schedule.trace import Trace, recorded
from kernelgen._language.tensor.axis import IterVar, axis_of
from kernelgen._language.tensor.expression import PrimExpr, index_of
from kernelgen._language.tensor.graph import host_variables
from kernelgen._language.tensor.one_or_many import as_list, one_or_list
from kernelgen._language.tensor.scan import ScanOp, definitions_of
from kernelgen._language.tensor.tensor import Operation, Tensor, producers_first, tensor_of
from kernelgen.errors import DefinitionError


class Schedule:
    """How some tensors are computed. It changes their speed, and never their values."""

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self._outputs = list(outputs)
        self._stages: list[Stage] = []
        self._by_buffer: dict[Buffer | None, Stage] = {}
        self._trace = Trace()
        # For the name of each stage that a primitive has added, that of the defined stage that it serves.
        self._stems: dict[str, str] = {}
        # If rules made it: after how many steps they ended, and how to apply them for another target.
        self._rules: tuple[int, Callable[[Any], Schedule]] | None = None
        ops = producers_first(outputs)
        needed = {
            definition: op._is_running(definition, timing)
            for op in ops
            if isinstance(op, ScanOp)
            for definition, timing in op._cell(definitions_of(ops)).items()
        }
        for op in ops:
            self._insert(len(self._stages), Plan.default(op, op in self._outputs, needed))

    @property
    def stages(self) -> list[Stage]:
        """Every stage, producers first."""
        return list(self._stages)

    @property
    def outputs(self) -> list[Operation]:
        """The operations that it was created for."""
        return list(self._outputs)

    def _remaker(self, steps: int | None = None) -> Callable[[Any], Schedule] | None:
        """None unless it is as rules left it, now or after so many steps."""
        return self._rules[1] if self._rules and self._rules[0] == (steps or len(self._trace.steps)) else None

    def __getitem__(self, key: Tensor | Operation) -> Stage:
        stage = self._by_buffer.get(_buffer_of(key))
        return stage or self._stage(key, user_origin(f"s[{getattr(key, 'name', key)}]"))

    def __contains__(self, key: object) -> bool:
        return _buffer_of(key) in self._by_buffer

    def find(self, name: str, occurrence: int = 0) -> Any:
        """The tensor or symbolic size of that name, such as one made inside an operator.

        `occurrence` chooses among several of one name: producers first, and then those that primitives added.
        """
        matches = [item for item in self._findable() if item.name == name]
        if occurrence not in range(len(matches)):
            names = listing(list(dict.fromkeys(repr(item.name) for item in self._findable())), "and")
            rule = f"This schedule has {len(matches) or 'nothing'} of that name."
            raise refuse(describe_call("s", "find", name, occurrence=occurrence or None), rule, f"It has {names}.")
        found = matches[int(occurrence)]
        return PrimExpr(found) if isinstance(found, Var) else tensor_of(found)

    def as_python(self) -> str:
        """The calls that would make this schedule, as a script that leaves it in `s`.

        The script knows the outputs by their names or, where those will not do as variables, as the list `outputs`.
        """
        return str(self._script())

    __str__ = as_python

    @recorded
    def cache_read(self, tensor: Tensor, scope: str, readers: Any, *, role: str | None = None) -> Tensor:
        """A copy of `tensor` in another scope, which `readers` read instead. Place it with `compute_at`.

        With `role="tile"`, a copy of `A` is called `A.tile`. `cache_write`, `rfactor` and `pack` take a role too.
        """
        origin = describe_call("s", "cache_read", tensor, scope, readers)
        producer, source = self._stage(tensor, origin), _buffer_of(tensor)
        assert source is not None
        plans = [self._stage(reader, origin)._plan for reader in as_list(readers)]
        for plan in plans or [producer._plan]:
            if source not in plan.inputs:
                actual = [other.name for other in self._plans() if source in other.inputs]
                rule = f"{plan.name} does not read {source.name}." if plans else "No reader is given."
                raise refuse(origin, rule, f"{source.name} is read by {listing(actual, 'and') or 'no stage'}.")
        scope = parse_scope(scope, origin)
        cache = dataflow.cache_read(source, self._added_name(source.name, scope, role, origin), scope, plans, origin)
        self._insert(self._stages.index(producer) + 1, cache)
        return cache.op.output(0)

    @recorded
    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str, *, role: str | None = None) -> Any:
        """A new stage in another scope that computes `tensor`, whose own stage then only copies it.

        The new stage takes the reduction axes, and has one dimension for each loop over the output,
        so splits made earlier change its layout. The old stage's loops start afresh.
        """
        origin = describe_call("s", "cache_write", tensor, scope)
        tensors = as_list(tensor)
        stages = list(dict.fromkeys(self._stage(each, origin) for each in tensors))
        if len(stages) != 1:
            raise refuse(
                origin, "One cache_write takes the outputs of exactly one operation.", "Call it once for each."
            )
        stage, scope = stages[0], parse_scope(scope, origin)
        cache = dataflow.cache_write(stage._plan, self._added_name(stage.op.name, scope, role, origin), scope, origin)
        self._insert(self._stages.index(stage), cache)
        caches = [cache.op.output(each.value_index if isinstance(each, Tensor) else 0) for each in tensors]
        return caches if isinstance(tensor, Sequence) else caches[0]

    @recorded
    def rfactor(self, tensor: Tensor, axis: IterVar, factor_axis: int = 0, *, role: str | None = None) -> Any:
        """A new stage with a partial result for each iteration of a reduction axis.

        That axis becomes its dimension `factor_axis`, and so can run in parallel. The old stage
        combines the partial results, and its loops start afresh: see `s[tensor].op`.
        """
        origin = describe_call("s", "rfactor", tensor, axis, factor_axis=factor_axis or None)
        stage = self._stage(tensor, origin)
        plan = stage._plan
        factored, rank = plan.leaf(axis, origin), len(plan.computed(origin).axes)
        if not factored.is_reduction:
            choices = listing([leaf.name for leaf in plan.leaves if leaf.is_reduction])
            remedy = f"Use {choices}." if choices else f"{plan.name} reduces over nothing."
            raise refuse(origin, f"{factored.name} is not a reduction axis of {plan.name}.", remedy)
        if factor_axis not in range(-rank - 1, rank + 1):
            raise refuse(
                origin, f"The new stage has {rank + 1} dimensions, so factor_axis is from {-rank - 1} to {rank}."
            )
        name = self._added_name(plan.name, "rf", role, origin)
        partials = dataflow.rfactor(plan, name, factored, int(factor_axis) % (rank + 1), origin)
        op = self._insert(self._stages.index(stage), partials).op
        return one_or_list(op._tensors)

    @recorded
    def as_matmul(
        self,
        tensor: Tensor,
        rows: Sequence[IterVar],
        columns: Sequence[IterVar],
        tile: Sequence[int] = (1, 1, 1),
        depth: Sequence[IterVar] | None = None,
        transposed: Sequence[bool] = (False, False),
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Restates a reduction, such as a convolution, as `product[..., i, j] = sum(left[i, k] * right[k, j])`.

        `i`, `j` and `k` are `rows`, `columns` and the reduction axes in the order of `depth`, each fused and padded
        to a multiple of its `tile`. Other axes lead. `transposed` swaps the dimensions of either side. Gives the
        product and the operands of each side, which are zero in the padding. The old stage copies the product.
        """
        origin = describe_call("s", "as_matmul", tensor, rows, columns)
        stage = self._stage(tensor, origin)
        groups = matmul.chosen_axes(stage._plan, as_list(rows), as_list(columns), depth and as_list(depth), origin)
        sizes = [whole_number(size, 1, origin) for size in as_list(tile)]
        if len(sizes) != 3 or len(as_list(transposed)) != 2:
            raise refuse(origin, "tile= takes three sizes, and transposed= two flags.")
        product, left, right = matmul.as_matmul(stage._plan, groups, sizes, transposed, origin)
        for plan in (*left, *right, product):
            self._insert(self._stages.index(stage), plan)
        return product.op.output(0), [p.op.output(0) for p in left], [p.op.output(0) for p in right]

    @recorded
    def pack(
        self,
        tensor: Tensor,
        scope: str,
        reader: Tensor,
        loops: Sequence[object],
        recompute: bool = False,
        alone: bool = False,
        *,
        role: str | None = None,
    ) -> Any:
        """A new stage that holds what `reader` reads of `tensor`, with one dimension for each of its `loops`.

        ```text
        C[i, j] = sum(A[i, k] * B[k, j])   ->   B.packed[jo, k, ji] = B[k, jo*16 + ji]
                                                C[i, j] = sum(A[i, k] * B.packed[j // 16, k, j % 16])
        ```

        Tails are padded, so a tile needs no guard. Stages that are already inlined are seen through, and
        arithmetic around the read, such as a cast, moves along if it needs no other loop, unless `alone`. A dimension
        may be a sum of loops, such as `2*y + dy`. With `recompute`, the new stage runs the tensor's own
        definition, reduction included, and does not copy it.
        """
        origin = describe_call("s", "pack", tensor, scope, reader, loops, recompute=recompute or None)
        producer, stage = self._stage(tensor, origin)._plan, self._stage(reader, origin)
        source, plan, known_scope = _buffer_of(tensor), stage._plan, parse_scope(scope, origin)
        assert source is not None
        expand = Inliner([each for each in self._plans() if each.inlined_by and each is not producer], (), Facts())
        packing = Packing(plan, expand(plan.computed(origin)), origin)
        for loop in as_list(loops):
            packing.add_dimension(plan.leaf(loop, origin).var if axis_of(loop) else _sum_of_loops(loop, origin))
        name = self._added_name(producer.name.removesuffix(".global"), "tile" if recompute else "packed", role, origin)
        made = packing.recompute(producer.computed(origin), name) if recompute else packing.copy(source, name, alone)
        packed = Plan.derived(name, made)
        packed.scope = known_scope, origin
        op = self._insert(self._stages.index(stage), packed).op
        return one_or_list(op._tensors)

    def normalize(self) -> Schedule:
        """The schedule itself: lowering needs no preparation."""
        return self

    def _script(self) -> Script:
        return Script(self._trace.steps, self._outputs, self._findable())

    def _findable(self) -> list[Buffer | Var]:
        """Primitives only add to the end of this."""
        return [*self._variables, *filter(None, self._by_buffer)]

    @functools.cached_property
    def _variables(self) -> list[Var]:
        return host_variables(producers_first(self._outputs))

    def _plans(self) -> list[Plan]:
        return [stage._plan for stage in self._stages]

    def _added_name(self, source: str, suffix: str, role: str | None, origin: Origin) -> str:
        """Default suffixes pile up, as in `C.local.rf`, but a role takes the place of all that came before."""
        stem = self._stems.get(source, source)
        name = f"{source}.{suffix}" if role is None else f"{stem}.{checked_name(role, origin)}"
        self._stems[name] = stem
        return name

    def _insert(self, position: int, plan: Plan) -> Stage:
        stage = Stage(plan, self)
        self._stages.insert(position, stage)
        self._by_buffer.update(dict.fromkeys(plan.outputs, stage))
        return stage

    def _stage(self, key: object, origin: Origin) -> Stage:
        buffer = _buffer_of(key)
        if buffer is None:
            raise refuse(origin, f"{key!r} is not a tensor or an operation.")
        if buffer not in self._by_buffer:
            outputs = listing([op.name for op in self._outputs], "and")
            raise refuse(
                origin,
                f"{buffer.name} is not part of this schedule, which computes {outputs}.",
                "Add it to te.create_schedule.",
            )
        return self._by_buffer[buffer]


def create_schedule(ops: Any) -> Schedule:
    """The default schedule of one or more operations: a loop nest and a kernel for each stage."""
    given = [op.op if isinstance(op, Tensor) else op for op in as_list(ops)]
    if not given or not all(isinstance(op, Operation) for op in given):
        raise refuse(
            describe_call("te", "create_schedule", ops),
            "A schedule is made for operations, such as C.op or [B.op, C.op].",
        )
    return Schedule(list(dict.fromkeys(op.output(0).op for op in given)))


def inline_injective(schedule: Schedule) -> None:
    """Inlines every stage that is neither a reduction nor an output, and has not been placed."""
    for stage in schedule.stages:
        plan = stage._plan
        if plan.definition and not (plan.definition.reduction or plan.is_output or plan.attachment or plan.scope):
            stage.compute_inline()


def _sum_of_loops(value: object, origin: Origin) -> Expr:
    try:
        return index_of(value, "A dimension")
    except DefinitionError as error:
        raise refuse(origin, str(error)) from None


def _buffer_of(key: object) -> Buffer | None:
    return key._buffer if isinstance(key, Tensor) else key._outputs[0] if isinstance(key, Operation) else None
