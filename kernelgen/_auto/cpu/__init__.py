"""The rules for CPUs, whether they run C or OpenCL."""

from __future__ import annotations

from kernelgen._auto.cpu import costs
from kernelgen._auto.cpu.contractions import schedule_contraction
from kernelgen._auto.cpu.elements import schedule_elements
from kernelgen._auto.cpu.part import Part
from kernelgen._auto.cpu.reductions import schedule_reduction
from kernelgen._auto.cpu.shared_tiles import share_tiles
from kernelgen._auto.cpu.streams import stream
from kernelgen._auto.cpu.tiles import schedule_tiles
from kernelgen._auto.fusion.grouping import Limits
from kernelgen._auto.kernel import Assignment
from kernelgen._auto.machine import Machine
from kernelgen._language.schedule.schedule import Schedule

__all__ = ["contraction", "elementwise", "fused", "fusion_limits", "reduction", "share_tiles", "stream"]


def fusion_limits() -> Limits:
    machine = Machine()
    return Limits(
        tile_bytes=machine.second_cache,
        tiles=machine.cores,
        serial_points=costs.SERIAL_POINTS,
        row=machine.vector_bytes // 2,
        resident_bytes=machine.second_cache // 2,
        contraction_rows=costs.MAX_TILE_ROWS,
        cache_bytes=machine.last_cache,
    )


def elementwise(s: Schedule, kernel: Assignment) -> None:
    part = Part.alone(s, kernel)
    schedule_elements(part)
    part.stream()


def reduction(s: Schedule, kernel: Assignment) -> None:
    part = Part.alone(s, kernel)
    schedule_reduction(part)
    part.stream()


def contraction(s: Schedule, kernel: Assignment) -> None:
    schedule_contraction(Part.alone(s, kernel))


def fused(s: Schedule, kernel: Assignment) -> None:
    schedule_tiles(s, kernel)
