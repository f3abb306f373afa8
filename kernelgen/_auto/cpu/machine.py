"""The facts about a processor that schedules are sized from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from kernelgen._core.ir.expr import Expr
from kernelgen._core.ir.walk import postorder
from kernelgen._core.target import processors
from kernelgen._core.target.target import Target

_KIB = 1024
_CORES_IF_UNKNOWN = 8
# Enough that a core which falls behind does not hold up the rest.
_TASKS_PER_CORE = 8


@dataclass(frozen=True)
class Machine:
    cores: int
    vector_bytes: int
    registers: int
    # Sizes that nearly every core has.
    first_cache: int = 32 * _KIB
    second_cache: int = 512 * _KIB
    last_cache: int = 32 * _KIB * _KIB
    # Work on fewer points than this is done before another core could be told of it.
    serial_work: int = 16 * _KIB

    @staticmethod
    def current() -> Machine:
        target = Target.current(allow_none=False)
        width = target._capabilities.vector_bytes
        is_x86 = processors.machine_of(target.attrs) in ("x86_64", "i686")
        cores, registers = target.attrs.get("num-cores") or _CORES_IF_UNKNOWN, 16 if is_x86 and width < 64 else 32
        # Nearly every core with 512-bit vectors has a larger second cache too.
        return Machine(cores, width, registers, second_cache=Machine.second_cache * (2 if width >= 64 else 1))

    def lanes(self, values: Iterable[Expr]) -> int:
        """How many elements a vector holds of the widest type in some values. 16-bit floats are widened."""
        dtypes = {node.dtype for node in postorder(values, lambda node: node.dtype.is_index)}
        widest = max((dtype.itemsize * (2 if dtype.is_small_float else 1) for dtype in dtypes), default=4)
        return max(self.vector_bytes // max(widest, 2), 1)

    def tasks(self, work: int) -> int:
        """Into how many pieces some work should be cut."""
        return 1 if self.cores == 1 else max(min(self.cores * _TASKS_PER_CORE, work // self.serial_work), 1)
