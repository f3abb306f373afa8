"""The matrix instructions, which the lanes of a warp run together.

The layouts are those of `ldmatrix` and `mma.m16n8k16` in NVIDIA's PTX ISA.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kernelgen._core.dtype import BFLOAT16, FLOAT16
from kernelgen._core.ir.expr import Address, Load
from kernelgen._core.ir.instructions import MATRIX_LOADS, Instruction
from kernelgen._core.ir.meanings import Value
from kernelgen._core.ir.stmt import Stmt
from kernelgen.backends.sim.accesses import MemoryUnit
from kernelgen.backends.sim.launch import WARP_SIZE, SimulatedLaunch
from kernelgen.backends.sim.points import BLOCK_IN_BATCH, THREAD, Points, first
from kernelgen.backends.sim.referee import Referee

_RUN = 8


class Matrices:
    def __init__(self, accesses: MemoryUnit, launch: SimulatedLaunch, referee: Referee) -> None:
        self._accesses, self._launch, self._referee = accesses, launch, referee

    def run(self, stmt: Stmt, instruction: Instruction, values: Sequence[Value], points: Points) -> None:
        """`values` has the indices of each address, and each other argument."""
        warp = points.each(points[BLOCK_IN_BATCH] * self._launch.threads + points[THREAD]) // WARP_SIZE
        if (is_short := np.bincount(warp)[warp] != WARP_SIZE).any():
            who = self._launch.describe(points, first(is_short))
            self._referee.fail(stmt, f"Divergent matrix instruction: {who} runs it, but not all of its warp does.")
            return
        # From here on, each 32 consecutive points are the lanes of one warp.
        remaining = map(points.each, values)
        places = [
            (Load(arg.buffer, arg.args), [next(remaining) for _ in arg.args])
            for arg in instruction.args
            if isinstance(arg, Address)
        ]
        if instruction.name in MATRIX_LOADS:
            self._load(stmt, instruction.name != MATRIX_LOADS[0], places, points)
        else:
            dtype = BFLOAT16 if instruction.name.endswith("bfloat16") else FLOAT16
            self._multiply(stmt, places, [r.view(dtype.numpy()).astype(np.float32) for r in remaining], points)

    def _load(self, stmt: Stmt, is_transposed: bool, places: list[tuple[Load, list[Value]]], points: Points) -> None:
        (registers, [start]), (source, indices) = places
        # By warp, matrix, row and column.
        matrices = self._accesses.load_run(stmt, source, indices, _RUN, points).reshape(-1, 4, _RUN, _RUN)
        matrices = np.ascontiguousarray(matrices.swapaxes(2, 3) if is_transposed else matrices)
        pairs = matrices.view(np.uint32).reshape(-1, 4, WARP_SIZE)
        for number in range(4):
            self._accesses.set_local(registers.buffer, [start + number], pairs[:, number].ravel(), points)

    def _multiply(
        self, stmt: Stmt, places: list[tuple[Load, list[Value]]], registers: list[Value], points: Points
    ) -> None:
        a0, a1, a2, a3, b0, b1 = (register.reshape(-1, _RUN, _RUN) for register in registers)
        product = np.block([[a0, a2], [a1, a3]]) @ np.block([b0, b1]).swapaxes(1, 2)
        # By warp, half, lane and column of the lane.
        terms = product.reshape(-1, 2, WARP_SIZE, 2)
        for number, (element, indices) in enumerate(places):
            old = self._accesses.load(stmt, element, indices, points)
            old.happen(points.derive())
            total = old.value + terms[:, number // 2, :, number % 2].ravel()
            self._accesses.set_local(element.buffer, indices, total, points)
