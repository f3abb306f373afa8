"""Finds the region that each stage of a kernel computes, and from it the stage's loops and storage.

Consumers come first. A block or thread index is a variable of the whole kernel and not a loop, so
what varies while an attached stage lives is decided by its scope: the threads of a block share one
region of a shared stage, and each has its own region of a local stage.

A virtual thread is a loop that every stage which depends on it runs for itself, as far in as it can.
A local stage that depends on one has a copy of its storage for each.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from kernelgen._compiler.lower.layout import StorageLayout
from kernelgen._compiler.lower.placement import Site
from kernelgen._core.arith import region
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.region import Access, Window
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var, int_value
from kernelgen._core.ir.program import BLOCK_TAGS, SHORT_TAGS, LaunchAxis
from kernelgen._core.ir.stmt import LoopKind
from kernelgen._core.ir.walk import loads, mentions, substitute, variables
from kernelgen._core.origin import Origin
from kernelgen._language.schedule import relations
from kernelgen._language.schedule.plan import Mark, Request, refuse
from kernelgen._language.schedule.relations import ByAxis
from kernelgen._language.tensor.axis import Axis


@dataclass(frozen=True)
class NestLoop:
    var: Var
    extent: Expr
    kind: LoopKind
    origin: Origin
    is_reduction: bool = False


class KernelBounds:
    """The bounds of every stage of one kernel, and the launch that they add up to."""

    def __init__(self, root: Site, facts: Facts) -> None:
        self.simplify = Simplifier()
        self.tags = {tag: Var(name, INDEX) for tag, name in SHORT_TAGS.items()}
        self.threads = [self.tags[tag] for tag in BLOCK_TAGS]
        shapes = [site.definition.outputs[0].shape for site in root.members if site.parent is None]
        have_elements = (self.simplify(make.all_of(make.op("gt", n, 0) for n in shape), facts) for shape in shapes)
        self.condition = make.any_of(dict.fromkeys(have_elements))
        self.facts = facts.assume(make.all_of([self.condition, *(make.op("ge", v, 0) for v in self.tags.values())]))
        self._launch: dict[str, LaunchAxis] = {}
        self.stages: dict[Site, StageBounds] = {}
        self.owners: dict[Buffer, StageBounds] = {}
        for site in root.members:
            self.stages[site] = StageBounds(site, self)
            self.owners.update(dict.fromkeys(site.definition.outputs, self.stages[site]))
        for site in root.members:
            self._check_pipelines(site)

    def _check_pipelines(self, site: Site) -> None:
        for axis, request in site.plan.pipelines.items():
            depth = site.plan.leaves.index(site.plan.leaf(axis.public, request.origin)) + 1
            if (mark := site.marks.get(axis)) and mark.kind != "unrolled":
                raise refuse(request.origin, f"{axis.name} does not run in order, because of {mark.origin}.")
            if not any(other.parent is site and other.depth == depth for other in self.stages):
                request.origin.warn(f"This has no effect, because nothing is attached at {axis.name}.")

    @property
    def axes(self) -> tuple[LaunchAxis, ...]:
        return tuple(self._launch[tag] for tag in self.tags if tag in self._launch)

    def launch(self, mark: Mark, extent: Expr) -> Var:
        """Stages that share a tag take the largest extent, and the shorter ones are guarded."""
        origin = mark.origin
        if earlier := self._launch.get(mark.tag):
            extent = self.simplify(make.op("max", earlier.extent, extent), self.facts)
            origin = earlier.origin if extent is earlier.extent else origin
        # A block has at least one thread, even where a reduction across its threads is empty.
        extent = self.simplify(make.op("max", extent, 1), self.facts)
        self._launch[mark.tag] = LaunchAxis(mark.tag, self.tags[mark.tag], extent, origin)
        return self.tags[mark.tag]


class StageBounds:
    def __init__(self, site: Site, kernel: KernelBounds) -> None:
        self.site, self._kernel = site, kernel
        self.parent = kernel.stages[site.parent] if site.parent else None
        self.leader = kernel.stages[site.leader] if site.leader else None
        # The stage stands before this one of its parent's `loops`.
        self.slot: int = self.parent.slot_at(site.depth) if self.parent else 0
        outside: Facts = self.parent.scopes[self.slot] if self.parent else kernel.facts
        shape = site.definition.outputs[0].shape
        # The stage with whose storage this one's is made.
        self._home: StageBounds = self.parent if self.parent and site.follows else self
        made_in = outside if self._home is self else self._home.scopes[0]
        may_wrap = not any(each.plan.intrinsic or each.plan.layout for each in site.root.members)
        self.windows = region.cover([*self._uses()], shape, made_in, may_wrap) if self.parent else region.whole(shape)
        if site.rows:
            self.windows[site.rows.dimensions.start] = site.rows

        # The thread indices and virtual threads that the stage depends on, with their extents.
        self.threads: dict[Var, Expr] = {}
        self.virtual: dict[Var, NestLoop] = {}
        self._inherit()
        # The loop whose later iterations the stage is computed for, and how many of them its storage holds.
        self.filled_ahead_in, self.stages = self._pipeline()
        # Each real thread has its own local memory already.
        copies: list[tuple[Expr, Expr]] = [
            (v, n) for v, n in self.spread.items() if site.scope == "shared" or v in self.virtual
        ]
        if self.filled_ahead_in:
            copies.insert(0, (make.op("floormod", self.filled_ahead_in.var, self.stages), make.index(self.stages)))
        self.layout = StorageLayout(site.plan if self.parent else replace(site.plan, layout=None), self.windows, copies)
        if site.plan.layout and not self.parent:
            site.plan.layout[1].warn(f"{site.name} keeps its layout, because it is not attached to another stage.")
        for request in site.plan.alignments.values() if not self.parent else ():
            request.origin.warn(f"{site.name} is not padded, because only an attached stage has storage of its own.")
        self.reduced_threads: list[Var] = []
        self.loops: list[NestLoop] = []
        # What holds before each of `loops` and inside the last, for any thread.
        self.scopes: list[Facts] = [outside]
        self._leaves: ByAxis = {}
        # Where a reduction's range differs between virtual threads, they cannot run inside it.
        self._is_ragged = not all(is_invariant(extent) for _, extent in site.definition.ranges.values())
        if self._is_ragged:
            for loop in self.virtual.values():
                self._add_loop(loop)
            self.virtual = {}
        self.extents: ByAxis = {}
        self._make_loops()
        # What holds in the body, and what holds at each element even where its reduction is empty.
        self.facts, self.element_facts = self.scopes[-1], self.scopes[0]
        for var, extent in self.spread.items():
            self.facts = self.facts.within(var, make.ZERO, extent)
        if site.definition.reduction is None:
            self.element_facts = self.facts
        else:
            for var, extent in ({lp.var: lp.extent for lp in self.loops if not lp.is_reduction} | self.spread).items():
                if var not in self.reduced_threads:
                    self.element_facts = self.element_facts.within(var, make.ZERO, extent)

        self.positions = relations.positions_from_leaves(site.plan.relations, self.extents, self._leaves)
        self.values = self._values(self.positions)
        self.storage = {output: self._allocate(output) for output in site.definition.outputs}

    @property
    def spread(self) -> dict[Var, Expr]:
        """The extents of the threads, real and virtual."""
        return self.threads | {var: loop.extent for var, loop in self.virtual.items()}

    @property
    def tile_variable(self) -> Expr:
        """For a carry: the counter of its stream's tiles."""
        return self._leaves[self.site.plan.leaves[0]]

    @property
    def shared_slot(self) -> int:
        """How many of its `loops` are shared with other stages."""
        return self.slot_at(self.site.shared_depth) if self.site.shared_depth else 0

    def simplified(self, expr: Expr) -> Expr:
        return self._kernel.simplify(expr, self.facts)

    def slot_at(self, depth: int) -> int:
        around = {self._leaves[axis] for axis in self.site.plan.leaves[:depth]}
        own = set(self._leaves.values())
        return sum(loop.var in around or loop.var not in own for loop in self.loops)

    def address(self, indices: Sequence[Expr]) -> list[Expr]:
        """Where an element of the tensor is in `storage`."""
        return self.layout.of_element(indices) if self.parent else list(indices)

    @property
    def own_address(self) -> list[Expr]:
        """The same, for the element that the loops are at."""
        axes = self.site.definition.axes
        if self.parent is None:
            return [self.values[axis.var] for axis in axes]
        return self.layout.of_positions([self.positions[axes[window.dimensions[-1]]] for window in self.windows])

    def domain_guards(self) -> list[Expr]:
        """Whether that element is in the tensor; a region may overhang it on either side."""
        shape = self.site.definition.outputs[0].shape
        guards = []
        for window in (window for window in self.windows if not window.wraps):
            size = make.product(shape[dimension] for dimension in window.dimensions)
            guards += make.conjuncts(make.in_range(self._position_in(window, self.positions), size))
        return guards

    def _position_in(self, window: Window, positions: ByAxis) -> Expr:
        # Of the axes that a window spans, the last runs over all of it and the others have one iteration.
        last = self.site.definition.axes[window.dimensions[-1]]
        position = make.op("add", window.base, make.op("mul", positions[last], window.step))
        return make.op("floormod", position, last.extent) if window.wraps else position

    def data_values(self, positions: ByAxis) -> dict[Var, Expr]:
        axes, values = self.site.definition.axes, []
        for window in self.windows:
            shape = [axes[dimension].extent for dimension in window.dimensions]
            values += make.unflatten(self._position_in(window, positions), shape)
        return {axis.var: value for axis, value in zip(axes, values, strict=True)}

    def _values(self, positions: ByAxis) -> dict[Var, Expr]:
        """The value of each of the definition's axes."""
        values = self.data_values(positions)
        for axis, (start, _) in self.site.definition.ranges.items():
            if axis.is_reduction:
                values[axis.var] = make.op("add", substitute(start, values), positions[axis])
        return values

    def replacements(self, positions: ByAxis) -> dict[Expr, Expr]:
        """The values of the axes, and for the threads that read a stream, of parts such as `head // 4`.

        A thread that is past the end of one part then still belongs to its block's value of the others.
        """
        site, values = self.site, dict[Expr, Expr](self._values(positions).items())
        if self.parent or not self.threads or not any(each.plan.carry for each in site.root.members):
            return values
        layout = [relation for relation in site.plan.relations if not relations.is_reduction(relation)]
        parts = relations.positions_from_roots(layout, self.extents, {a: a.var for a in site.definition.axes})
        return {part: positions[a] for a, part in parts.items() if part.args} | values

    def _allocate(self, output: Buffer) -> Buffer:
        if self.parent is None:
            return output
        shape = self.layout.shape
        may_spill = self.site.may_spill or any(int_value(extent) is None for extent in shape)
        scope, is_dynamic = self.site.scope, self.site.declared_scope == "shared.dyn"
        stages = self.stages if scope == "shared" else 1
        return Buffer(output.name, output.dtype, shape, scope, may_spill, is_dynamic, stages)

    def pipeline_at(self, slot: int) -> Request[int] | None:
        """What was asked of the loop that ends just before a slot."""
        var = self.loops[slot - 1].var if slot else None
        return next((each for axis, each in self.site.plan.pipelines.items() if self._leaves.get(axis) is var), None)

    def _pipeline(self) -> tuple[NestLoop | None, int]:
        site, request = self.site, self.parent.pipeline_at(self.slot) if self.parent and self.slot else None
        origin, stages = (request.origin, request.what) if request else (site.plan.double_buffered_by, 2)
        if origin is None or stages == 1:
            return None, 1
        loop = self.parent.loops[self.slot - 1] if self.parent and self.slot else None
        inside = [other for other in site.root.members if other is not site and other.is_inside(site, 0)]
        producers = [other for other in site.root.members if not {site, *inside}.isdisjoint(other.consumers)]
        if (
            self.parent is None
            or loop is None
            or loop.kind not in ("serial", "unrolled")
            or not is_invariant(loop.extent)
        ):
            why = "it is not attached inside a loop that runs in order"
        elif any(p.parent is site.parent and self.parent.slot_at(p.depth) == self.slot for p in producers):
            if request and not site.plan.double_buffered_by:
                return None, 1  # it is a part of the work that the pipeline feeds
            why = "it reads a stage that is computed in the same iteration"
        elif any(other.scope == "shared" for other in inside) or any(
            axis.is_reduction and mark.is_thread for other in (site, *inside) for axis, mark in other.marks.items()
        ):
            why = "threads wait for each other while it is computed"
        else:
            return loop, stages
        origin.warn(f"{site.name} has one buffer, because {why}.")
        return None, 1

    def _inherit(self) -> None:
        used = variables(*(window.base for window in self.windows))
        for consumer in map(self._kernel.stages.get, self.site.consumers if self.parent else ()):
            assert consumer is not None
            self.virtual.update({var: loop for var, loop in consumer.virtual.items() if var in used})
            for var, extent in consumer.threads.items():
                if var in used:
                    self.threads[var] = make.op("max", self.threads[var], extent) if var in self.threads else extent

    def _make_loops(self) -> None:
        site, simplify = self.site, self._kernel.simplify
        definition, plan = site.definition, site.plan
        roots: ByAxis = dict.fromkeys(definition.axes, make.ONE)
        roots.update({definition.axes[window.dimensions[-1]]: window.extent for window in self.windows})
        roots.update({axis: extent for axis, (_, extent) in definition.ranges.items() if axis.is_reduction})
        self.extents = relations.all_extents(plan.relations, roots, lambda extent: simplify(extent, self.scopes[0]))
        if self.leader:
            self._check_shared(self.leader)
        for axis in plan.leaves:
            is_shared = site.follows and axis.is_reduction
            self._leaves[axis] = (
                self._home.tile_variable if is_shared else self._leaf_variable(axis, site.marks.get(axis))
            )

        # The range of a reduction may depend on the output's indices, which only now have values.
        values = self.data_values(relations.positions_from_leaves(plan.relations, self.extents, self._leaves))
        self.extents = {axis: substitute(extent, values) for axis, extent in self.extents.items()}
        for axis, var in self._leaves.items():
            mark, extent = site.marks.get(axis), self.extents[axis]
            if not isinstance(var, Var) or var in self.threads or var in self.virtual:
                continue
            if site.follows and axis.is_reduction:
                continue
            if mark and mark.is_block:
                self.scopes = [facts.within(var, make.ZERO, extent) for facts in self.scopes]
                continue
            kind: LoopKind = mark.kind if mark and mark.kind != "bound" else "serial"
            if kind == "parallel" and any(
                p.axis is axis and p.what[0] == "parallel_stride_pattern" for p in plan.pragmas
            ):
                kind = "strided"
            origin = mark.origin if mark else definition.origin
            if matrix := next((p for p in plan.pragmas if p.axis is axis and p.what[0] == "tensor_core"), None):
                kind, origin = "matrix", matrix.origin
            self._add_loop(NestLoop(var, extent, kind, origin, axis.is_reduction))

    def _check_shared(self, leader: StageBounds) -> None:
        plan = self.site.plan
        for own, theirs in zip(plan.leaves[: self.site.shared_depth], leader.site.plan.leaves, strict=False):
            if plan.sharing and self.extents[own] is not leader.extents[theirs]:
                rule = f"{own.name} of {plan.name} and {theirs.name} of {leader.site.name} are shared, but differ."
                raise refuse(plan.sharing.origin, rule, "Split, fuse and reorder them alike in every stage.")

    def _add_loop(self, loop: NestLoop) -> None:
        self.loops.append(loop)
        self.scopes.append(self.scopes[-1].within(loop.var, make.ZERO, loop.extent))

    def _leaf_variable(self, axis: Axis, mark: Mark | None) -> Expr:
        extent = self.extents[axis]
        if mark and (mark.is_block or mark.is_thread) and (extent is not make.ONE or self.parent is None):
            self._check_binding(axis, mark)
            var = self._kernel.launch(mark, extent)
            if mark.is_thread:
                self.threads[var] = extent
                self.reduced_threads += [var] * axis.is_reduction
            return var
        if extent is make.ONE:
            return make.ZERO
        if self.leader and (position := self.site.plan.leaves.index(axis)) < self.site.shared_depth:
            return self.leader._leaves[self.leader.site.plan.leaves[position]]  # noqa: SLF001
        var = Var(axis.name, INDEX)
        if mark and mark.is_virtual and not axis.is_reduction and not self._is_ragged:
            self.virtual[var] = NestLoop(
                var, extent, "serial" if int_value(extent) is None else "unrolled", mark.origin
            )
        return var

    def _check_binding(self, axis: Axis, mark: Mark) -> None:
        site, name = self.site, self.site.name
        if not is_invariant(self.extents[axis]):
            rule = (
                f"The extent of {axis.name} differs from one element of {name} to the next, but a block has one size."
            )
            raise refuse(mark.origin, rule, f"Split {axis.name} by a factor, and bind the inner loop.")
        if self.parent is None:
            return
        if mark.is_block:
            raise refuse(
                mark.origin,
                f"{name} is attached to {self.parent.site.name}, so each block keeps its own copy in {site.scope} "
                "memory and cannot read the part that another block computes.",
                f"Leave {axis.name} unbound or bind it to a threadIdx, or use s[{name}].compute_root().",
            )
        if site.scope == "local" and not axis.is_reduction:
            raise refuse(
                mark.origin,
                f"{name} is in local memory, which is private to a thread: each would compute a part of its own copy "
                "and miss the rest.",
                f'Use s[{name}].set_scope("shared") to compute it together, or leave {axis.name} unbound.',
            )
        if self._kernel.tags[mark.tag] in self.threads:
            raise refuse(
                mark.origin,
                f"Each {mark.tag} needs other elements of {name}, so those threads cannot also share one reduction.",
                f'Use s[{name}].set_scope("shared"), or attach {name} where the threads need the same elements.',
            )

    def _uses(self) -> Iterator[Access]:
        """The reads of this stage, as they vary while one copy of it lives."""
        around, slot = self._home.parent, self._home.slot
        assert around is not None
        for consumer in map(self._kernel.stages.__getitem__, self.site.consumers):
            sharing = list(consumer.spread) if self.site.scope == "shared" else []
            if self.site.declared_scope == "warp":
                sharing = [var for var in sharing if var not in self._kernel.threads[1:]]
            for access, load in consumer.reads(self.site.definition.outputs, around, slot, sharing):
                self._check_in_reach(consumer, load)
                yield access

    def reads(
        self, buffers: Collection[Buffer], around: StageBounds, slot: int, threads: Collection[Var]
    ) -> Iterator[tuple[Access, Load]]:
        """This stage's loads from some buffers, as they vary over `threads` and inside a loop around it."""
        varying = {var: extent for var, extent in self.spread.items() if var in threads}
        stage, count = self, len(self.loops)
        while stage is not around:
            if stage.leader:
                varying.update({loop.var: loop.extent for loop in stage.loops[stage.shared_slot : count]})
                stage, count = stage.leader, min(count, stage.shared_slot)
                continue
            varying.update({loop.var: loop.extent for loop in stage.loops[:count]})
            assert stage.parent is not None
            stage, count = stage.parent, stage.slot
        varying.update({loop.var: loop.extent for loop in stage.loops[slot:count]})
        definition = self.site.definition
        for expressions, is_in_body in ((definition.inner_expressions, True), (definition.outer_expressions, False)):
            wanted = [load for load in loads(*expressions) if load.buffer in buffers]
            values, facts = self.values_while(varying, is_in_body) if wanted else ({}, self.facts)
            for load in wanted:
                yield Access(tuple(substitute(index, values) for index in load.args), varying, facts), load

    def _check_in_reach(self, consumer: StageBounds, load: Load) -> None:
        is_inside_reduction = consumer is self.parent and any(loop.is_reduction for loop in consumer.loops[: self.slot])
        if is_inside_reduction and any(mentions(e, {load}) for e in consumer.site.definition.outer_expressions):
            raise refuse(
                self.site.placed_by,
                f"{consumer.site.name} reads {self.site.name} before its reduction starts, so it would miss values.",
                f"Attach {self.site.name} outside the reduction axes.",
            )

    def values_while(self, varying: dict[Var, Expr], is_in_body: bool = True) -> tuple[dict[Expr, Expr], Facts]:
        """Like `values`, with one new variable in `varying` for each axis all of whose loops vary.

        Its range is then exact, even where splits overshoot it or a fuse has hidden it.
        """
        free = {axis for axis, var in self._leaves.items() if var is make.ZERO or var in varying}
        known, facts = dict(self._leaves), self.facts if is_in_body else self.element_facts
        for relation in reversed(self.site.plan.relations):
            if relations.is_reduction(relation) and not is_in_body:
                continue
            if free.issuperset(relation.children) and all(is_invariant(self.extents[a]) for a in relation.parents):
                free.update(relation.parents)
                for axis in relation.parents:
                    known[axis] = var = Var(axis.name, INDEX)
                    varying[var] = self.extents[axis]
                    facts = facts.within(var, make.ZERO, self.extents[axis])
        return self.replacements(relations.positions_from_leaves(self.site.plan.relations, self.extents, known)), facts
