"""The statements that ask for what a later iteration of a loop will read."""

from __future__ import annotations

from kernelgen._compiler.lower.bounds import KernelBounds, StageBounds
from kernelgen._core.arith import region
from kernelgen._core.arith.simplify import guarded
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.stmt import Body, For, Prefetch
from kernelgen._core.ir.walk import substitute
from kernelgen._language.schedule.plan import Request

_CACHE_LINE_BYTES = 64


def prefetch(request: Request[tuple[Buffer, int]], stage: StageBounds, kernel: KernelBounds) -> tuple[int, Body]:
    """The slot among the stage's loops, and what stands there."""
    (tensor, distance), plan = request.what, stage.site.plan
    depth = plan.leaves.index(plan.leaf(request.axis.public, request.origin)) + 1
    slot = stage.slot_at(depth)
    readers = [site for site in kernel.stages if tensor in site.definition.inputs and site.is_inside(stage.site, depth)]
    if not readers or slot == stage.slot_at(depth - 1) or (tensor in kernel.owners):
        why = (
            f"{request.axis.name} is not a loop"
            if readers and tensor not in kernel.owners
            else f"{tensor.name} is not read from device memory inside it"
        )
        request.origin.warn(f"Nothing is prefetched, because {why}.")
        return slot, ()
    accesses = [
        access
        for reader in map(kernel.stages.__getitem__, readers)
        for access, _ in reader.reads((tensor,), stage, slot, reader.virtual)
    ]
    windows = region.cover(accesses, tensor.shape, stage.scopes[slot])
    now = stage.loops[slot - 1].var
    loops, indices = [], []
    for window in windows:
        skip = max(1, _CACHE_LINE_BYTES // (tensor.dtype.itemsize * window.step)) if window is windows[-1] else 1
        loops.append((var := Var("ahead", INDEX), make.ceildiv(window.extent, skip)))
        position = make.op(
            "add",
            substitute(window.base, {now: make.op("add", now, distance)}),
            make.op("mul", var, skip * window.step),
        )
        indices += make.unflatten(position, tensor.shape[window.dimensions.start : window.dimensions.stop])
    body = guarded(
        make.all_of(map(make.in_range, indices, tensor.shape)), (Prefetch(tensor, tuple(indices), request.origin),)
    )
    for var, extent in reversed(loops):
        body = (For(var, make.ZERO, extent, body, "serial", request.origin),)
    return slot, body
