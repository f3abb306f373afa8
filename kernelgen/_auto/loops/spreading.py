"""Which loops are spread over the device, and which stages in loops are left to one thread."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from kernelgen._auto import dispatch
from kernelgen._auto.analysis.sizes import operations_in
from kernelgen._auto.analysis.units import Unit
from kernelgen._auto.fusion.groups import Group
from kernelgen._auto.kernel import Assignment, Context
from kernelgen._auto.loops import costs
from kernelgen._auto.loops.storing import depth_of
from kernelgen._auto.machine import Machine
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.ranges import within_ranges
from kernelgen._core.dtype import FLOAT64
from kernelgen._core.ir.expr import Buffer, Expr, int_value
from kernelgen._core.ir.varying import is_varying, varyings
from kernelgen._core.ir.walk import loads
from kernelgen._core.target.target import Target, run_in_force, stated_options
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.planning import paths_of
from kernelgen._language.schedule.schedule import Schedule, planning_of
from kernelgen._language.tensor.axis import IterVar, thread_axis
from kernelgen._language.tensor.control import Carried, Loop, Path
from kernelgen._language.tensor.independence import is_independent
from kernelgen._language.tensor.producers import Imperative
from kernelgen._language.tensor.tensor import buffer_of, tensor_of


class LoopRules:
    """Spreads loops as it is made, outermost first. It then hands each kernel to its rule."""

    def __init__(self, s: Schedule, groups: Sequence[Group], context: Context) -> None:
        self._s, self._context, self._machine = s, context, Machine()
        self._paths = paths_of(planning_of(s).plans)
        self._where = {output: path for plan, path in self._paths.items() for output in plan.outputs}
        self._units = collections.defaultdict[Path, list[Unit]](list)
        for unit in (unit for group in groups for unit in group.units):
            self._units[self._where[buffer_of(unit.tensor)]].append(unit)
        allowed = self._machine.capabilities
        # Work that is done sooner than others could be told of it.
        self._little = costs.ONE_THREAD_POINTS["gpu" if allowed.is_gpu else "driver" if allowed.has_blocks else "host"]
        self._spread: set[Loop] = set()
        loops = [plan.producer for plan in self._paths if isinstance(plan.producer, Loop)]
        self._axes = {loop: self._in_lanes(loop) for loop in loops}
        self._choose_among(())

    def hand_on(self, group: Group, name: str) -> None:
        s, path = self._s, self._where[buffer_of(group.root.tensor)]
        context = replace(self._context, constants=self._context.constants | self._unchanging(group, path))
        if self._spread.isdisjoint(path) and not (depth_of(path) and self._is_little(group.units)):
            dispatch.hand_on(s, Assignment(group, context, name))
        elif self._machine.capabilities.is_gpu or all(map(_is_a_gathered_sum, group.units)):
            for stage, core in ((s[unit.tensor], unit.core) for unit in group.units if unit.core is not None):
                s[core].compute_at(stage, (stage.leaf_iter_vars or [stage.fuse(name="once")])[-1])
        else:
            target = Target.current(allow_none=False)
            one_core = Target({"kind": target.kind.name, **stated_options(target), "num-cores": 1})
            kernel = Assignment(group, context, name, is_helper=True)
            run_in_force(one_core, functools.partial(dispatch.hand_on, s, kernel))

    def _unchanging(self, group: Group, path: Path) -> set[Buffer]:
        """The operands that each pass reads alike. They are packed once, before the loop."""
        units = [unit for unit in group.units if unit.is_contraction and not unit.is_symbolic(unit.extents)]
        terms = [term for unit in units for term in unit.terms]
        moving = {term.buffer for term in terms if is_varying(term.load) or loads(*term.load.args)}
        return {t.buffer for t in terms if depth_of(self._where.get(t.buffer, path)) < depth_of(path)} - moving

    def _is_little(self, units: Sequence[Unit]) -> bool:
        """A size that only the call knows may be any. On a CPU, one that is read from data is taken for a small one."""

        def is_bounded(extent: Expr) -> bool:
            known = varyings(extent)
            if any(var.source for var in known):
                return not self._machine.capabilities.is_gpu
            return within_ranges(Facts(), known).interval(extent)[1] <= costs.UNEVEN_PASSES_FACTOR * self._little

        extents = [unit.exact_extent(axis) for unit in units for axis in unit.extents]
        return sum(map(_work, units)) <= self._little and all(is_bounded(each) for each in extents if each.is_pure)

    def _loops_in(self, path: Path) -> list[Loop]:
        return [plan.producer for plan, own in self._paths.items() if own == path and isinstance(plan.producer, Loop)]

    def _count(self, loop: Loop) -> int:
        if loop.arm or loop.flag is not None:
            most = self._context.analysis.sizes(loop.axis.extent) if loop.stop else math.inf
            return 1 if loop.arm else int(min(most, costs.TYPICAL_PASSES))
        return self._context.analysis.sizes(loop.axis.extent)

    def _pass_work(self, path: Path) -> int:
        inner = sum(self._count(loop) * self._pass_work((*path, loop)) for loop in self._loops_in(path))
        return 1 + sum(map(_work, self._units[path])) + inner

    def _widest(self, path: Path) -> int:
        """The most threads that something inside a loop could use."""
        large = [unit for unit in self._units[path] if not self._is_little([unit])]
        units = [unit.points for unit in large if not _is_a_gathered_sum(unit)]
        inner = [(loop, (*path, loop)) for loop in self._loops_in(path)]
        return max([1, *units, *(self._count(loop) if self._pays(own) else self._widest(own) for loop, own in inner)])

    def _pays(self, path: Path) -> bool:
        count = self._count(loop := path[-1])
        return count > 1 and count * self._pass_work(path) > self._little and is_independent(loop)

    def _choose_among(self, path: Path) -> None:
        machine = self._machine
        enough = costs.PASSES_PER_CORE[machine.capabilities.is_gpu] * machine.cores
        for loop in self._loops_in(path):
            own = (*path, loop)
            nest = self._nest(own) if machine.cores > 1 and self._pays(own) else []
            count = math.prod(map(self._count, nest))
            is_best = nest and count >= min(enough, self._widest((*path, *nest)))
            number = [plan.producer for plan in self._paths].index(loop)
            if nest and self._context.decisions.choose(f"loop{number}.spread", int(bool(is_best)), [0, 1]):
                self._spread_out(nest)
            else:
                self._choose_among(own)

    def _in_lanes(self, loop: Loop) -> IterVar:
        """Gives each pass a lane, if all that it does is to follow scalars until they say so. Gives the outer loop."""
        stage, path = self._s[tensor_of(loop.outputs[0])], (*self._where[loop.outputs[0]], loop)
        inner, allowed = self._loops_in(path), self._machine.capabilities
        whiles = [each for each in inner if each.flag is not None]
        is_scalar = all(unit.points == 1 for place, units in self._units.items() if loop in place for unit in units)
        is_scalar &= not any(isinstance(each, Imperative) for each in loop.body)
        lanes = costs.MASKED_VECTORS * allowed.vector_bytes // FLOAT64.itemsize
        if allowed.is_gpu or len(whiles) != 1 or not is_scalar or self._count(loop) < lanes or not is_independent(loop):
            return loop.axis.public
        vectors, lane = stage.split(loop.axis.public, factor=lanes, names=(f"{loop.name}_group", "lane"))
        stage.vectorize(lane)
        return vectors

    def _nest(self, path: Path) -> list[Loop]:
        """The loop, and on a GPU those directly inside it, which then each take an axis of the grid."""
        nest, allowed = [path[-1]], self._machine.capabilities
        while allowed.is_gpu and len(nest) < len(allowed.max_grid):
            stored = [plan for plan, own in self._paths.items() if own == path and not plan.inlined_by]
            inner = [
                plan.producer for plan in stored if not _is_a_scalar(plan) and not isinstance(plan.producer, Carried)
            ]
            fits = (int_value(nest[-1].axis.extent) or math.inf) <= min(allowed.max_grid)
            if not fits or len(inner) != 1 or not isinstance(loop := inner[0], Loop):
                break
            if is_varying(loop.axis.extent) or not is_independent(loop) or set(nest[-1].nexts) - set(loop.outputs):
                break
            nest.append(loop)
            path = (*path, loop)
        return nest

    def _spread_out(self, nest: Sequence[Loop]) -> None:
        *outer, last = [(self._s[tensor_of(loop.outputs[0])], self._axes[loop]) for loop in nest]
        (stage, axis), allowed = last, self._machine.capabilities
        self._spread.update(nest)
        if allowed.is_gpu:
            threads = min(costs.PASSES_PER_BLOCK, allowed.max_threads_per_block, allowed.max_block[0])
            block, thread = stage.split(axis, factor=threads, names=("block", "thread"))
            stage.bind(block, thread_axis("blockIdx.x"))
            stage.bind(thread, thread_axis("threadIdx.x"))
            for (stage, axis), letter in zip(reversed(outer), "yz", strict=False):
                stage.bind(axis, thread_axis(f"blockIdx.{letter}"))
        elif allowed.has_blocks:
            stage.parallel(stage.split(axis, nparts=costs.TASKS_OF_PASSES, names=("task", nest[0].name))[0])
        else:
            stage.parallel(axis)


def _is_a_gathered_sum(unit: Unit) -> bool:
    """Vectors gain nothing on the rows of a sparse matrix."""
    return unit.elements == 1 and any(None in term.strides.values() and loads(*term.load.args) for term in unit.terms)


def _is_a_scalar(plan: Plan) -> bool:
    return plan.definition is not None and not plan.outputs[0].shape


def _work(unit: Unit) -> int:
    terms = unit.core_definition.values if unit.core_definition else ()
    shared = costs.PRODUCTS_PER_POINT if unit.is_contraction and not Machine().capabilities.is_gpu else 1
    counted = (unit.elements, unit.values), (unit.points // shared if terms else 0, terms)
    return sum(count * (1 + operations_in(values) // costs.OPERATIONS_PER_POINT) for count, values in counted)
