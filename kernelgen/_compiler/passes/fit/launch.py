"""A kernel's launch axes: numbers them, and spreads parallel loops over blocks.

Only the loops of the kernel's own stage are spread. A stage that is attached inside them belongs to
one block, so its parallel loops run in order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.simplify import guarded, simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var, int_value
from kernelgen._core.ir.program import BLOCK_TAGS, GRID_TAGS, Kernel, LaunchAxis
from kernelgen._core.ir.stmt import PARALLEL_KINDS, Body, For, Stmt
from kernelgen._core.ir.walk import (
    allocations,
    map_statements,
    statements,
    substitute_in,
    synchronizes,
    written_buffers,
)
from kernelgen._core.target.capabilities import Capabilities


def linear_index(axes: Sequence[LaunchAxis]) -> tuple[Expr, Expr]:
    """A number for each point of some launch axes, x running fastest, and how many there are."""
    extents = [axis.extent for axis in reversed(axes)]
    return make.flatten([axis.var for axis in reversed(axes)], extents), make.product(extents)


def spread_parallel_loops(kernel: Kernel, facts: Facts, capabilities: Capabilities) -> Kernel:
    if not capabilities.has_blocks:
        return kernel
    loops = [stmt for stmt in statements(kernel.body) if isinstance(stmt, For) and stmt.kind in PARALLEL_KINDS]
    # A reduction has several loops over one variable, and not all of them write the result.
    extents: dict[Var, Expr] = {}
    for loop in loops:
        if _is_spreadable(loop, kernel):
            extents[loop.var] = simplify(make.op("max", extents.get(loop.var, loop.stop), loop.stop), facts)
    blocks = make.product(extents.values())
    tag = _free_tag(kernel, blocks, capabilities)
    if loops and not (extents and tag):
        why = (
            "no block axis that is large enough is left for it"
            if extents
            else "one block runs all of the code around it"
        )
        loops[0].origin.warn(f"On a device this loop runs in order, because {why}.")

    def unwrap(stmt: Stmt) -> Body:
        if not isinstance(stmt, For) or stmt.kind not in PARALLEL_KINDS:
            return (stmt,)
        if tag and stmt.var in extents:
            return (
                stmt.body if stmt.stop is extents[stmt.var] else guarded(make.op("lt", stmt.var, stmt.stop), stmt.body)
            )
        return (replace(stmt, kind="serial"),)

    body = map_statements(kernel.body, unwrap)
    if not (extents and tag):
        return replace(kernel, body=body)
    block = next(iter(extents)) if len(extents) == 1 else Var("block", INDEX)
    values = dict(zip(extents, make.unflatten(block, list(extents.values())), strict=True))
    origin = next(loop.origin for loop in loops if loop.var in extents)
    return replace(
        kernel, axes=(LaunchAxis(tag, block, blocks, origin), *kernel.axes), body=substitute_in(body, values)
    )


def _is_spreadable(loop: For, kernel: Kernel) -> bool:
    if not kernel.is_imperative:
        return any(buffer.scope == "global" for buffer in written_buffers(loop.body))
    # Every block would repeat what stands beside the loop, which only a schedule is known to allow.
    return kernel.body == (loop,) and loop.start is make.ZERO and is_invariant(loop.stop)


def _free_tag(kernel: Kernel, blocks: Expr, capabilities: Capabilities) -> str | None:
    taken, count = {axis.tag for axis in kernel.axes}, int_value(blocks) or 0
    fitting = (tag for tag, limit in zip(GRID_TAGS, capabilities.max_grid, strict=True) if count <= limit)
    return next((tag for tag in fitting if tag not in taken), None)


def narrow_blocks(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    """Operators' imperative kernels are written before the target is known. Their threads need not share a block."""
    axes, most = {axis.tag: axis for axis in kernel.axes}, capabilities.max_threads_per_block
    if not kernel.is_imperative or axes.keys() != {GRID_TAGS[0], BLOCK_TAGS[0]}:
        return kernel
    block, thread = axes[GRID_TAGS[0]], axes[BLOCK_TAGS[0]]
    count = int_value(thread.extent) or 0
    if count <= most or synchronizes(kernel.body) or any(a.buffer.scope == "shared" for a in allocations(kernel.body)):
        return kernel
    threads = next(divisor for divisor in range(most, 0, -1) if count % divisor == 0)
    parts, new_block, new_thread = make.index(count // threads), Var("block", INDEX), Var("thread", INDEX)
    old_block, part = make.unflatten(new_block, [block.extent, parts])
    values = {block.var: old_block, thread.var: make.flatten([part, new_thread], [parts, make.index(threads)])}
    narrowed = (
        replace(block, var=new_block, extent=make.op("mul", block.extent, parts)),
        replace(thread, var=new_thread, extent=make.index(threads)),
    )
    return replace(kernel, axes=narrowed, body=substitute_in(kernel.body, values))


def warn_if_serial(kernel: Kernel, capabilities: Capabilities) -> None:
    has_loops = any(isinstance(stmt, For) for stmt in statements(kernel.body))
    if capabilities.is_gpu and has_loops and not kernel.axes and not kernel.is_imperative:
        kernel.origin.warn(
            f"No loop of {kernel.origin.action} is bound or parallel, so one thread of the GPU computes all of it.",
            "Bind loops to blockIdx and threadIdx, or let kernelgen.auto_schedule choose.",
        )
