"""The rules for GPUs."""

from __future__ import annotations

from kernelgen._autoschedule.fusion import Limits
from kernelgen._autoschedule.kernel import Kernel
from kernelgen._schedule.schedule import Schedule
from kernelgen._tensor.axis import thread_axis

__all__ = ["contraction", "elementwise", "fused", "fusion_limits", "reduction"]


def fusion_limits() -> Limits:
    return Limits(tile_bytes=-1, tiles=128, serial_points=4096, row=32, resident_bytes=0)


def elementwise(s: Schedule, kernel: Kernel) -> None:
    """One thread for each element."""
    unit, stage = kernel._group.root, s[kernel.output]
    stage.reorder(*(axis.public for axis in sorted(unit.loops, key=unit.axes.__contains__)))
    block, thread = stage.split(stage.fuse(*(axis.public for axis in unit.axes)), factor=64)
    stage.bind(block, thread_axis("blockIdx.x"))
    stage.bind(thread, thread_axis("threadIdx.x"))
    if unit.core is not None:
        s[unit.core].set_scope("local")
        s[unit.core].compute_at(stage, stage.leaf_iter_vars[-1])


reduction = contraction = fused = elementwise
