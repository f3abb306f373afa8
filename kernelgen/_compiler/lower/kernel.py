"""Lowers one root stage, and those attached to it, to a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from kernelgen._compiler.lower.barriers import place_barriers
from kernelgen._compiler.lower.bounds import KernelBounds, StageBounds
from kernelgen._compiler.lower.carries import skip_tiles
from kernelgen._compiler.lower.imperative import check_is_self_contained
from kernelgen._compiler.lower.nest import Nest
from kernelgen._compiler.lower.partners import merged
from kernelgen._compiler.lower.placement import Site
from kernelgen._compiler.lower.prefetch import prefetch
from kernelgen._compiler.lower.stages import PipelinedLoop
from kernelgen._compiler.lower.summary import summary
from kernelgen._compiler.lower.tensorize import TensorizedNest
from kernelgen._compiler.lower.unroll import expand_loops, mark_for_unrolling, mark_register_tiles
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import is_polynomial
from kernelgen._core.arith.scoped import kernel_facts
from kernelgen._core.ir.expr import Expr, is_op
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Body, For, Stmt
from kernelgen._core.ir.walk import map_statements, nesting, variables
from kernelgen._core.ir.watch import after
from kernelgen._language.schedule.plan import refuse

MAX_LOOP_NESTING = 80


def lower_kernel(root: Site, facts: Facts) -> Kernel:
    bounds = KernelBounds(root, facts)
    origin = root.definition.origin
    pragmas = {pragma.what[0] for site in root.members for pragma in site.plan.pragmas}
    kernel = after("make loops", Kernel("", (), bounds.axes, _nests(bounds), origin, bounds.condition))
    kernel = replace(kernel, has_team="parallel_launch_point" in pragmas, streams_stores="streaming_stores" in pragmas)
    if nesting(kernel.body) > MAX_LOOP_NESTING:
        raise refuse(
            origin, f"Loops are nested more than {MAX_LOOP_NESTING} deep.", "Attach fewer stages inside one another."
        )
    check_is_self_contained(kernel.body, origin)
    facts = kernel_facts(kernel, facts)
    filled_ahead = {
        buffer: stage.filled_ahead_in.var
        for stage in bounds.stages.values()
        if stage.filled_ahead_in
        for buffer in stage.storage.values()
    }
    kernel = after("place barriers", place_barriers(kernel, facts, filled_ahead))
    body = mark_register_tiles(bounds.simplify.body(expand_loops(kernel.body), facts))
    stages = summary([site.definition for site in reversed(root.members)])
    return after("unroll and simplify", replace(kernel, body=body, labels=_labels(bounds), summary=stages))


def _nests(bounds: KernelBounds) -> Body:
    """Producers first, so that each nest is ready when the stage that it is attached to needs it."""
    attached: dict[Site | None, dict[int, list[Stmt]]] = {}
    # For each stage, by the variable of a loop.
    pipelines: dict[Site | None, dict[Expr, PipelinedLoop]] = {}
    sharing: dict[StageBounds, Body] = {}
    has_threads = any(axis.var in bounds.threads for axis in bounds.axes)
    for site, stage in reversed(bounds.stages.items()):
        inside = attached.pop(site, {})
        for slot, ahead in (prefetch(request, stage, bounds) for request in site.plan.prefetches):
            inside.setdefault(slot, []).extend(ahead)
        nest = (TensorizedNest if site.plan.intrinsic else Nest)(
            stage, bounds, {slot: tuple(b) for slot, b in inside.items()}
        )
        body = nest.build()
        if site.follows:
            attached.setdefault(site.parent, {}).setdefault(0, [])[:0] = nest.opening()
        else:
            body = (*nest.opening(), *body)
        body = skip_tiles(body, stage, bounds) if site.plan.carry else body
        for pipeline in pipelines.pop(site, {}).values():
            body = map_statements(body, pipeline.around)
        body = _apply_pragmas(body, stage)
        if loop := stage.filled_ahead_in:
            around = pipelines.setdefault(site.parent, {})
            pipeline = around.setdefault(loop.var, PipelinedLoop(loop, stage.stages, has_threads))
            body = pipeline.add(body, stage.storage.values())
        if site.shared_depth:
            sharing = {stage: body} | sharing
        else:
            attached.setdefault(site.parent, {}).setdefault(stage.slot, []).extend(body)
    return merged(sharing, has_threads) if sharing else tuple(attached[None][0])


def _apply_pragmas(body: Body, stage: StageBounds) -> Body:
    plan = stage.site.plan
    for axis in dict.fromkeys(pragma.axis for pragma in plan.pragmas if pragma.axis in plan.leaves):
        values = dict(pragma.what for pragma in plan.pragmas if pragma.axis is axis)
        most, is_explicit = values.get("auto_unroll_max_step", 0), bool(values.get("unroll_explicit"))
        assert isinstance(most, int)
        slot = stage.slot_at(plan.leaves.index(axis))
        if most or is_explicit:
            body = _inside(
                body,
                stage.loops[slot - 1].var if slot else None,
                functools.partial(mark_for_unrolling, most_statements=most, is_explicit=is_explicit),
            )
    return body


def _inside(body: Body, var: Expr | None, change: Callable[[Body], Body]) -> Body:
    """Applies a change to the body of each loop over a variable, or else to everything."""
    if var is None:
        return change(body)
    return map_statements(
        body, lambda s: [replace(s, body=change(s.body)) if isinstance(s, For) and s.var is var else s]
    )


def _labels(bounds: KernelBounds) -> dict[Expr, str]:
    labels: dict[Expr, str] = {}
    for stage in bounds.stages.values():
        split = {axis.var: stage.positions[axis] for r in stage.site.plan.relations for axis in r.parents}
        for var, value in (split | stage.values).items():
            simplified = bounds.simplify(value, stage.facts)
            # Each stage takes a thread's index apart in its own way, so no one name fits such a part.
            is_part = is_op(simplified, "floordiv", "floormod") and not set(variables(simplified)) <= set(
                bounds.threads
            )
            if is_part or is_polynomial(simplified):
                labels.setdefault(simplified, var.name)
    return labels
