"""Finds memory for what a program keeps: on the chip where it fits, else in workspaces.

Afterwards no buffer that may spill is too large for the chip, and each dynamic shared buffer has its offset.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from kernelgen._compiler.passes.fit.launch import linear_index
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Var, int_value
from kernelgen._core.ir.program import GRID_TAGS, Binding, Kernel, Program
from kernelgen._core.ir.stmt import Allocate, Barrier, For, Stmt, is_parallel
from kernelgen._core.ir.walk import allocations, map_statements, relocate, statements, variables
from kernelgen._core.target.capabilities import Capabilities
from kernelgen._language.schedule.plan import refuse

_DYNAMIC_ALIGNMENT = 16
_MAX_PIECES = 64
# A GPU's driver reserves a kernel's local memory for every thread that can be resident, however few are launched.
# An H100 has about this many, for which these bytes each come to 2 GiB.
_RESIDENT_THREADS, _MOST_RESERVED_BYTES = 1 << 18, 8 << 10


def size_in_bytes(buffer: Buffer) -> float:
    """Infinite where the size is not known until the call."""
    elements = int_value(make.product(buffer.shape))
    return math.inf if elements is None else max(elements, 0) * buffer.dtype.itemsize


def local_bytes_limit(kernel: Kernel, capabilities: Capabilities) -> int:
    threads = int_value(make.product(kernel.block)) or capabilities.max_threads_per_block
    return min(capabilities.max_local_bytes_per_thread, capabilities.max_local_bytes_per_block // threads)


def choose_spills(kernel: Kernel, capabilities: Capabilities) -> list[Buffer]:
    """The buffers that may leave the chip and have to; the smallest have the first claim on it."""
    # Half is kept back, because vectorizing a loop widens the local buffers inside it.
    room: dict[str, float] = {
        "shared": capabilities.max_shared_bytes,
        "local": local_bytes_limit(kernel, capabilities) // 2,
    }
    spilled = []
    buffers = [allocation.buffer for allocation in allocations(kernel.body) if not allocation.buffer.is_dynamic]
    for buffer in sorted(buffers, key=lambda buffer: (buffer.may_spill, size_in_bytes(buffer))):
        if buffer.may_spill and size_in_bytes(buffer) > room[buffer.scope]:
            spilled.append(buffer)
        else:
            room[buffer.scope] -= size_in_bytes(buffer)
    kept = [buffer for buffer in buffers if buffer.scope == "local" and buffer not in spilled]
    return spilled + _cheaper_in_a_workspace(kept, kernel, capabilities)


def _cheaper_in_a_workspace(local: Sequence[Buffer], kernel: Kernel, capabilities: Capabilities) -> list[Buffer]:
    """The largest of some local buffers, where the driver would reserve much more for them than the launch needs."""
    threads, total = make.product([*kernel.grid, *kernel.block]), sum(map(size_in_bytes, local))
    is_reserved = capabilities.is_gpu and capabilities.has_pointers and total <= local_bytes_limit(kernel, capabilities)
    if not is_reserved or (int_value(threads) or 0) > _RESIDENT_THREADS or not _is_fixed_for_a_call([threads]):
        return []
    moved = []
    for buffer in sorted(local, key=size_in_bytes, reverse=True):
        if total > _MOST_RESERVED_BYTES:
            moved.append(buffer)
            total -= size_in_bytes(buffer)
    return moved


def _is_fixed_for_a_call(extents: Sequence[Expr]) -> bool:
    return all(var.is_from_host and not var.dtype.is_index for var in variables(*extents))


def cut_into_pieces(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    """On a CPU, a parallel loop around a buffer that will spill runs in few pieces, so that there are few copies."""
    if capabilities.has_blocks and (capabilities.is_gpu or kernel.axes or kernel.is_imperative):
        return kernel
    spilled = set(choose_spills(kernel, capabilities))

    def cut(loop: Stmt) -> list[Stmt]:
        if not (isinstance(loop, For) and is_parallel(loop) and spilled & {a.buffer for a in allocations(loop.body)}):
            return [loop]
        extent, piece = make.op("sub", loop.stop, loop.start), Var("piece", INDEX)
        pieces = make.op("min", extent, _MAX_PIECES) if is_invariant(extent) else make.index(_MAX_PIECES)
        start, stop = (
            make.op("add", loop.start, make.op("floordiv", make.op("mul", extent, make.op("add", piece, k)), pieces))
            for k in (0, 1)
        )
        part = replace(loop, start=start, stop=stop, kind="serial")
        return [For(piece, make.ZERO, pieces, (part,), loop.kind, loop.origin)]

    return replace(kernel, body=map_statements(kernel.body, cut)) if spilled else kernel


def _owners(buffer: Buffer, kernel: Kernel, capabilities: Capabilities) -> Sequence[tuple[Expr, Expr]]:
    """The indices that tell a spilled buffer's copies apart, with their extents: blocks and threads, or pieces."""
    if capabilities.has_blocks:
        block = linear_index([axis for axis in kernel.axes if axis.tag in GRID_TAGS])
        return [block] if buffer.scope == "shared" else [block, linear_index(kernel.thread_axes)]
    loops = [stmt for stmt in statements(kernel.body) if isinstance(stmt, For) and is_parallel(stmt)]
    return [(loop.var, loop.stop) for loop in loops if any(a.buffer is buffer for a in allocations(loop.body))][-1:]


def spill(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    """Moves each buffer that must leave the chip to a new workspace, which holds all of its copies."""
    owners = {buffer: _owners(buffer, kernel, capabilities) for buffer in choose_spills(kernel, capabilities)}
    moved = {}
    for buffer, copies in owners.items():
        extents = [*(count for _, count in copies), *buffer.shape]
        if not _is_fixed_for_a_call(extents):
            rule = f"{buffer.name} does not fit on the chip, and the memory for it would change from launch to launch."
            raise refuse(kernel.origin, rule, "Give it a small constant size.")
        moved[buffer] = Buffer(buffer.name, buffer.dtype, tuple(make.op("max", extent, 0) for extent in extents))

    def address(buffer: Buffer, indices: Sequence[Expr]) -> list[Expr]:
        return [*(owner for owner, _ in owners[buffer]), *indices]

    def widen(stmt: Stmt) -> list[Stmt]:
        return [replace(stmt, covers_global=True) if isinstance(stmt, Barrier) else stmt]

    body = relocate(kernel.body, moved, address) if moved else kernel.body
    if any(buffer.scope == "shared" for buffer in owners):
        body = map_statements(body, widen)
    bindings = (*kernel.bindings, *(Binding(workspace, workspace) for workspace in moved.values()))
    return replace(kernel, bindings=bindings, body=body)


def with_spills(program: Program) -> Program:
    """Lists among the workspaces those that `spill` has given the kernels."""
    sources = [binding.source for kernel in program.kernels for binding in kernel.bindings]
    arrays = [source for source in sources if isinstance(source, Buffer) and source not in program.params]
    return replace(program, workspaces=tuple(dict.fromkeys([*program.workspaces, *arrays])))


def lay_out_dynamic_shared(kernel: Kernel, facts: Facts) -> Kernel:
    offsets, end = {}, make.ZERO
    for buffer in (a.buffer for a in allocations(kernel.body) if a.buffer.is_dynamic):
        size = make.product(
            [*(make.op("max", extent, 0) for extent in buffer.shape), make.index(buffer.dtype.itemsize)]
        )
        offsets[buffer] = end
        end = simplify(
            make.op("add", end, make.op("mul", make.ceildiv(size, _DYNAMIC_ALIGNMENT), _DYNAMIC_ALIGNMENT)), facts
        )

    def place(stmt: Stmt) -> list[Stmt]:
        return [replace(stmt, offset=offsets.get(stmt.buffer)) if isinstance(stmt, Allocate) else stmt]

    if not offsets:
        return kernel
    total = simplify(make.op("max", end, _DYNAMIC_ALIGNMENT), facts)
    return replace(kernel, body=map_statements(kernel.body, place), dynamic_shared_bytes=total)
