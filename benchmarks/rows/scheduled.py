"""Rows that kernelgen runs with a schedule written by hand. They count toward no goal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benchmarks import schedules
from benchmarks.rows.products import matmul
from benchmarks.rows.streams import sums
from benchmarks.workload import Workload


@dataclass(frozen=True)
class ByHand:
    """A spelling for kernelgen that takes the target."""

    schedule: Callable[[str], schedules.Scheduled]

    def __call__(self, target: str) -> schedules.Scheduled:
        return self.schedule(target)


def _with_schedule(workload: Workload, schedule: Callable[[str], schedules.Scheduled]) -> Workload:
    peers = {peer: workload.spellings[peer] for peer in ("NumPy", "PyTorch")}
    return replace(workload, kind="scheduled", spellings={"kernelgen": ByHand(schedule), **peers})


def scheduled_matmul(name: str, size: int) -> Workload:
    return _with_schedule(matmul(name, size, size, size), partial(schedules.matmul, size, size, size))


def scheduled_row_sums(name: str, rows: int, columns: int) -> Workload:
    return _with_schedule(sums(name, rows, columns, axis=1), partial(schedules.row_sums, rows, columns))


def scheduled_add(name: str, length: int) -> Workload:
    return Workload(
        name,
        "scheduled",
        inputs=((length,), (length,)),
        output=(length,),
        operations=length,
        spellings={
            "kernelgen": ByHand(partial(schedules.vector_add, length)),
            "NumPy": np.add,
            "PyTorch": lambda torch, a, b, out: torch.add(a, b, out=out),
        },
    )
