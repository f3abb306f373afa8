"""A schedule: one stage for each operation that the outputs depend on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernelgen._core.arith.facts import Facts
from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.origin import Origin, user_origin
from kernelgen._language.schedule import dataflow, matmul, merging
from kernelgen._language.schedule.chains import Chain
from kernelgen._language.schedule.inline import Inliner
from kernelgen._language.schedule.packing import Packing
from kernelgen._language.schedule.plan import Attachment, Plan, refuse, refusing
from kernelgen._language.schedule.planning import Planning
from kernelgen._language.schedule.script import Script
from kernelgen._language.schedule.shared_tiles import SharedTiles, TileSharing, check_sharers, gather
from kernelgen._language.schedule.stage import Stage, checked_name, describe_call, parse_scope, plan_of, whole_number
from kernelgen._language.schedule.stream import Stream, Streaming
from kernelgen._language.schedule.trace import recorded
from kernelgen._language.tensor.axis import Axis, IterVar, axis_of
from kernelgen._language.tensor.expression import PrimExpr, index_of
from kernelgen._language.tensor.one_or_many import as_list, one_or_list
from kernelgen._language.tensor.tensor import (
    Operation,
    Tensor,
    buffer_of,
    operation_of,
    outputs_of,
    producer_of,
    tensor_of,
)
from kernelgen._language.tensor.update import Update
from kernelgen._language.tensor.wording import counted, listing, shown


class Schedule:
    """How some tensors are computed. It changes their speed, and never their values."""

    def __init__(self, outputs: Sequence[Operation]) -> None:
        self._planning = Planning(list(map(producer_of, outputs)))
        self._stages = {plan: Stage(plan, self) for plan in self._planning.plans}
        # For the name of each stage that a primitive has added, that of the defined stage that it serves.
        self._stems: dict[str, str] = {}
        # If rules made it: after how many steps they ended, and how to apply them for another target.
        self._rules: tuple[int, Callable[[Any], Schedule]] | None = None

    @property
    def stages(self) -> list[Stage]:
        """Every stage, producers first."""
        return [self._stages[plan] for plan in self._planning.plans]

    @property
    def outputs(self) -> list[Operation]:
        """The operations that it was created for."""
        return list(map(operation_of, self._planning.outputs))

    def __getitem__(self, key: Tensor | Operation) -> Stage:
        plan = self._planning.by_buffer.get(_buffer_of(key))  # type: ignore[arg-type]
        plan = plan or self._plan(key, user_origin(f"s[{getattr(key, 'name', None) or shown(key)}]"))
        return self._stages[self._with_loops(plan)]

    def __contains__(self, key: object) -> bool:
        return _buffer_of(key) in self._planning.by_buffer

    def find(self, name: str, occurrence: int = 0) -> Any:
        """The tensor or symbolic size of that name, such as one made inside an operator.

        `occurrence` chooses among several of one name: producers first, and then those that primitives added.
        """
        matches = [item for item in self._planning.findable() if item.name == name]
        if occurrence not in range(len(matches)):
            names = listing(list(dict.fromkeys(repr(item.name) for item in self._planning.findable())), "and")
            rule = f"This schedule has {len(matches) or 'nothing'} of that name."
            raise refuse(describe_call("s", "find", name, occurrence=occurrence or None), rule, f"It has {names}.")
        found = matches[int(occurrence)]
        return PrimExpr(found) if isinstance(found, Var) else tensor_of(found)

    def as_python(self) -> str:
        """The calls that would make this schedule, as a script that leaves it in `s`.

        The script knows the outputs by their names or, where those will not do as variables, as the list `outputs`.
        """
        return str(Script(self._planning))

    __str__ = as_python

    @recorded
    def cache_read(self, tensor: Tensor, scope: str, readers: Any, *, role: str | None = None) -> Tensor:
        """A copy of `tensor` in another scope, which `readers` read instead. Place it with `compute_at`.

        With `role="tile"`, a copy of `A` is called `A.tile`. `cache_write`, `rfactor` and `pack` take a role too.
        """
        origin = describe_call("s", "cache_read", tensor, scope, readers)
        producer, source = self._storing(tensor, origin), _buffer_of(tensor)
        assert source is not None
        plans = [self._plan(reader, origin) for reader in as_list(readers)]
        for plan in plans or [producer]:
            if source not in plan.inputs:
                actual = [other.name for other in self._planning.plans if source in other.inputs]
                rule = f"{plan.name} does not read {source.name}." if plans else "No reader is given."
                raise refuse(origin, rule, f"{source.name} is read by {listing(actual, 'and') or 'no stage'}.")
        scope = parse_scope(scope, origin)
        name = self._added_name(source.name, scope, role, origin)
        cache = dataflow.cache_read(source, name, scope, plans, origin, has_role=role is not None)
        return self._insert(self._position(producer) + 1, cache)[0]

    @recorded
    def cache_write(self, tensor: Tensor | Sequence[Tensor], scope: str, *, role: str | None = None) -> Any:
        """A new stage in another scope that computes `tensor`, whose own stage then only copies it.

        The new stage takes the reduction axes, and has one dimension for each loop over the output,
        so splits made earlier change its layout. The old stage's loops start afresh.
        """
        origin = describe_call("s", "cache_write", tensor, scope)
        tensors = as_list(tensor)
        plans = list(dict.fromkeys(self._plan(each, origin) for each in tensors))
        if len(plans) != 1:
            raise refuse(
                origin, "One cache_write takes the outputs of exactly one operation.", "Call it once for each."
            )
        plan, scope = plans[0], parse_scope(scope, origin)
        cache = dataflow.cache_write(plan, self._added_name(plan.name, scope, role, origin), scope, origin)
        outputs = self._insert(self._position(plan), cache)
        caches = [outputs[each.value_index if isinstance(each, Tensor) else 0] for each in tensors]
        return caches if isinstance(tensor, Sequence) else caches[0]

    @recorded
    def rfactor(self, tensor: Tensor, axis: IterVar, factor_axis: int = 0, *, role: str | None = None) -> Any:
        """A new stage with a partial result for each iteration of a reduction axis.

        That axis becomes its dimension `factor_axis`, and so can run in parallel. The old stage
        combines the partial results, and its loops start afresh: see `s[tensor].op`.
        """
        origin = describe_call("s", "rfactor", tensor, axis, factor_axis=factor_axis or None)
        plan = self._plan(tensor, origin)
        factored, rank = plan.leaf(axis, origin), len(plan.computed(origin).axes)
        if not factored.is_reduction:
            choices = listing([leaf.name for leaf in plan.leaves if leaf.is_reduction])
            remedy = f"Use {choices}." if choices else f"{plan.name} reduces over nothing."
            raise refuse(origin, f"{factored.name} is not a reduction axis of {plan.name}.", remedy)
        if factor_axis not in range(-rank - 1, rank + 1):
            raise refuse(
                origin,
                f"The new stage has {counted(rank + 1, 'dimension')}, so factor_axis is from {-rank - 1} to {rank}.",
            )
        name = self._added_name(plan.name, "rf", role, origin)
        partials = dataflow.rfactor(plan, name, factored, int(factor_axis) % (rank + 1), origin)
        return one_or_list(self._insert(self._position(plan), partials))

    @recorded
    def merge(self, tensors: Any, axes: Sequence[IterVar] = (), *, role: str | None = None) -> Any:
        """A new stage that makes several reductions in one pass, so that they share what their terms have in common.

        It has an output for each tensor, at each position of the short dimensions `axes`. Their other loops must have
        the same extents, in the same order. The old stages copy those outputs, and can be inlined.
        """
        origin = describe_call("s", "merge", tensors, axes)
        plans = list(dict.fromkeys(self._plan(each, origin) for each in as_list(tensors)))
        if not plans or not all(isinstance(axis, IterVar) for axis in as_list(axes)):
            raise refuse(origin, "A merge takes some tensors, and then a list of their axes.")
        name, everything = self._added_name(plans[0].name, "merged", role, origin), self._planning.plans
        merged = merging.merge(plans, everything, [axis_of(axis) for axis in as_list(axes)], name, origin)
        outputs = self._insert(position := min(map(self._position, plans)), merged)
        # What the later ones read moves ahead of it.
        needed = set(merging.producers_of([merged], everything))
        everything[position:] = sorted(everything[position:], key=lambda plan: (plan not in needed, plan is merged))
        return one_or_list(outputs)

    @recorded
    def as_matmul(
        self,
        tensor: Tensor,
        rows: Sequence[IterVar],
        columns: Sequence[IterVar],
        tile: Sequence[int] = (1, 1, 1),
        depth: Sequence[IterVar] | None = None,
        transposed: Sequence[bool] = (False, False),
        dtypes: Sequence[str] | None = None,
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """Restates a reduction, such as a convolution, as `product[..., i, j] = sum(left[i, k] * right[k, j])`.

        `i`, `j` and `k` are `rows`, `columns` and the reduction axes in the order of `depth`, each fused and padded
        to a multiple of its `tile`. Other axes lead. `transposed` swaps the dimensions of either side. Gives the
        product and the operands of each side, which are zero in the padding. The old stage copies the product.

        `dtypes` narrows the two factors of a sum of products, to types that hold all of their values.
        """
        origin = describe_call("s", "as_matmul", tensor, rows, columns)
        plan = self._plan(tensor, origin)
        groups = matmul.chosen_axes(plan, as_list(rows), as_list(columns), depth and as_list(depth), origin)
        sizes = [whole_number(size, 1, origin) for size in as_list(tile)]
        if len(sizes) != 3 or len(as_list(transposed)) != 2:
            raise refuse(origin, "tile= takes three sizes, and transposed= two flags.")
        names = [self._added_name(plan.name, role, role, origin) for role in ("product", "left", "right")]
        with refusing(origin):
            types = [parse_dtype(dtype) for dtype in as_list(dtypes or ())]
        plans = self._planning.plans
        product, left, right = matmul.as_matmul(plan, plans, names, groups, sizes, transposed, types, origin)
        made = {each: self._insert(self._position(plan), each)[0] for each in (*left, *right, product)}
        return made[product], [made[each] for each in left], [made[each] for each in right]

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
        producer, plan = self._storing(tensor, origin), self._plan(reader, origin)
        source, known_scope = _buffer_of(tensor), parse_scope(scope, origin)
        assert source is not None
        expand = Inliner(
            [each for each in self._planning.plans if each.inlined_by and each is not producer], (), Facts()
        )
        packing = Packing(plan, expand(plan.computed(origin)), origin)
        for loop in as_list(loops):
            with refusing(origin):
                dimension = plan.leaf(loop, origin).var if axis_of(loop) else index_of(loop, "A dimension")
            packing.add_dimension(dimension)
        name = self._added_name(producer.name.removesuffix(".global"), "tile" if recompute else "packed", role, origin)
        made = packing.recompute(producer.computed(origin), name) if recompute else packing.copy(source, name, alone)
        packed = Plan.derived(name, made)
        packed.scope = known_scope, origin
        return one_or_list(self._insert(self._position(plan), packed))

    @recorded
    def stream(
        self,
        tensor: Tensor,
        maximum: Tensor,
        factor: int,
        pieces: int = 1,
        keep: Sequence[Tensor] = (),
        last: IterVar | None = None,
        skip: bool = True,
    ) -> Stream:
        """Computes the reductions that `tensor` needs along the axis of `maximum`, in one pass over tiles.

        ```text
        m[i] = max(x[i, j])                    for tile:
        d[i] = sum(exp(x[i, j] - m[i]))   ->       new = max(m[i], max(x[i, tile]))
                                                   d[i] = d[i] * exp(m[i] - new) + sum(exp(x[i, tile] - new))
        ```

        The rescaling is derived from the definitions, and a chain that has none is refused. A tile has `factor` terms.
        It computes its part of the products that the scores are made of, and is skipped if a mask empties it,
        unless `skip` is false.

        With `pieces`, that many passes share the axis, and are merged afterwards. `keep` names reductions of the chain
        that other stages read too. The loop `last` of `tensor` becomes the last dimension of the stages in a tile.
        """
        origin = describe_call("s", "stream", tensor, maximum, factor)
        host, kept = self._plan(tensor, origin), [self._plan(each, origin) for each in as_list(keep)]
        chain = Chain(self._planning.plans, host, self._plan(maximum, origin), origin)
        sizes = whole_number(factor, 1, origin), whole_number(pieces, 1, origin)
        made = Streaming(chain, *sizes, kept, None if last is None else host.leaf(last, origin), bool(skip), origin)
        self._stems.update({plan.name: plan.name for plan in made.added})
        for plan in made.added:
            self._insert(self._position(host), plan)
        self._planning.move_after(host, kept)
        loop, *inside, reader, others, picks = made.stream
        around = [axis.public for axis in made.loops_around] or [self._stages[reader].fuse()]
        self._stages[made.stream.carries[-1]].compute_at(self._stages[reader], around[-1])
        kinds = [[tensor_of(plan.outputs[0]) for plan in plans] for plans in (*inside, [reader], others, picks)]
        return Stream(loop.public, *kinds)._replace(reader=kinds[len(inside)][0])

    @recorded
    def share_tiles(
        self, tensors: Sequence[Tensor], loops: Sequence[Sequence[IterVar]], factors: Sequence[int], recomputed: Any
    ) -> SharedTiles:
        """Computes several readers of a large product in one nest, which makes each tile of the product once for all.

        ```text
        S[i, j] = sum(Q[i, k] * K[j, k])           for j_block, i_block:
        A[i, f] = sum(exp(S[i, j]) * K[j, f])  ->      E = exp(tile of S)
        B[j, f] = sum(exp(S[i, j]) * Q[i, f])          A[i_block] += E @ K[j_block];  B[j_block] += E.T @ Q[i_block]
        ```

        `loops` has a list for each tensor, outermost first, and loops at the same place become one. Two `factors` are
        the sides of a tile, and the rest are 1. The stages in `recomputed` are computed again in each tile. Tiles that
        a mask empties are skipped.
        """
        origin = describe_call("s", "share_tiles", tensors, loops, factors, recomputed)
        plans, planning = [self._plan(each, origin) for each in as_list(tensors)], self._planning
        if not plans or len(set(plans)) != len(plans) or len(as_list(loops)) != len(plans):
            raise refuse(origin, "Give one or more different tensors, and a list of loops for each.")
        given = {
            plan: [plan.leaf(loop, origin) for loop in as_list(own)] for plan, own in zip(plans, loops, strict=True)
        }
        check_sharers(planning, given, origin)
        sizes, again = [whole_number(n, 1, origin) for n in as_list(factors)], as_list(recomputed)

        def name(source: str, role: str) -> str:
            return self._added_name(source, "", role, origin)

        made = TileSharing(given, sizes, [self._plan(each, origin) for each in again], name, origin)
        gather(planning, plans)
        shared = [self._share(plan, made.redefine(k, plan is plans[-1]), sizes) for k, plan in enumerate(plans)]
        for plan, own in zip(plans, shared, strict=True):
            plan.sharing = Attachment(plans[-1], own[-1], origin)
        for plan in made.order:
            self._insert(self._position(plans[0]), plan)
            if plan in made.depths:
                plan.attachment = Attachment(plans[-1], shared[-1][made.depths[plan] - 1], origin)
        operands, products, [elements], *rest = (
            [tensor_of(p.outputs[0]) for p in kind] for kind in made.added.values()
        )
        public = [[loop.public for loop in own] for own in shared]
        return SharedTiles(public, operands, products, elements, *rest)

    def _share(self, plan: Plan, loops: Sequence[Axis], factors: Sequence[int]) -> list[Axis]:
        """Makes the outer part of each loop one of the stage's first."""
        stage, outer = self._stages[plan], [loop.public for loop in loops]
        for k, (loop, factor) in enumerate(zip(loops, factors, strict=True)):
            if factor > 1 and not loop.is_reduction:
                outer[k] = stage.split(loop.public, factor=factor, names=(f"{loop.name}_block", loop.name))[0]
        axes = [plan.leaf(loop, plan.producer.origin) for loop in outer]
        plan.leaves = [*axes, *(leaf for leaf in plan.leaves if leaf not in axes)]
        return axes

    def normalize(self) -> Schedule:
        """The schedule itself: lowering needs no preparation."""
        return self

    def _added_name(self, source: str, suffix: str, role: str | None, origin: Origin) -> str:
        """Default suffixes pile up, as in `C.local.rf`, but a role takes the place of all that came before."""
        stem = self._stems.get(source, source)
        name = f"{source}.{suffix}" if role is None else f"{stem}.{checked_name(role, origin)}"
        self._stems[name] = stem
        return name

    def _insert(self, position: int, plan: Plan) -> list[Tensor]:
        self._planning.insert(position, plan)
        self._stages[plan] = Stage(plan, self)
        return outputs_of(plan.producer)

    def _position(self, plan: Plan) -> int:
        return self._planning.plans.index(plan)

    def _with_loops(self, plan: Plan) -> Plan:
        """The loops of an update are those of its patch."""
        return self._planning.by_buffer[plan.producer.patch] if isinstance(plan.producer, Update) else plan

    def _plan(self, key: object, origin: Origin) -> Plan:
        return self._with_loops(self._storing(key, origin))

    def _storing(self, key: object, origin: Origin) -> Plan:
        buffer = _buffer_of(key)
        if buffer is None:
            remedies = [f"To go by name, use s.find({key!r})."] if isinstance(key, str) else []
            raise refuse(origin, f"{shown(key, opens=True)} is not a tensor or an operation.", *remedies)
        if buffer not in self._planning.by_buffer:
            outputs = listing([op.name for op in self._planning.outputs], "and")
            is_namesake = any(other.name == buffer.name for other in self._planning.by_buffer)
            raise refuse(
                origin,
                f"{'This ' * is_namesake}{buffer.name} is not part of this schedule, which computes {outputs}.",
                *[f"Its {buffer.name} is another tensor of the same name."] * is_namesake,
                "Add it to te.create_schedule.",
            )
        return self._planning.by_buffer[buffer]


def planning_of(schedule: Schedule) -> Planning:
    return schedule._planning  # noqa: SLF001


def create_schedule(ops: Any) -> Schedule:
    """The default schedule of one or more operations: a loop nest and a kernel for each stage."""
    given = [op.op if isinstance(op, Tensor) else op for op in as_list(ops)]
    if wrong := [op for op in given or [ops] if not isinstance(op, Operation)]:
        rule = f"A schedule is made for tensors or operations, such as C or [B.op, C.op], not for {shown(wrong[0])}."
        raise refuse(user_origin("schedule"), rule)
    return Schedule(list(dict.fromkeys(op.output(0).op for op in given)))


def inline_injective(schedule: Schedule) -> None:
    """Inlines every stage that is neither a reduction nor an output, and has not been placed."""
    for stage in schedule.stages:
        plan = plan_of(stage)
        if plan.definition and not (plan.definition.reduction or plan.is_output or plan.attachment or plan.scope):
            stage.compute_inline()


def _buffer_of(key: object) -> Buffer | None:
    return (
        buffer_of(key)
        if isinstance(key, Tensor)
        else producer_of(key).outputs[0]
        if isinstance(key, Operation)
        else None
    )
