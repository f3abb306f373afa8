"""The matrix instructions, which the lanes of a warp run together."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgen._core.ir.expr import Address, Load
from kernelgen._core.ir.instructions import Instruction
from kernelgen._core.ir.meanings import Value
from kernelgen._core.ir.stmt import Stmt
from kernelgen._core.target.instructions import BUILT_IN, WARP_LOADS, Fragment, MatrixInstruction
from kernelgen.backends.sim.accesses import MemoryUnit
from kernelgen.backends.sim.launch import WARP_SIZE, SimulatedLaunch
from kernelgen.backends.sim.points import BLOCK_IN_BATCH, THREAD, Points, first
from kernelgen.backends.sim.referee import Referee

_PRODUCTS = {instruction.name: instruction for instruction in BUILT_IN}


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
        if instruction.name in _PRODUCTS:
            self._multiply(stmt, _PRODUCTS[instruction.name], places, np.stack(list(remaining), axis=1), points)
        else:
            self._load(stmt, instruction.name, places, points)

    def _load(self, stmt: Stmt, name: str, places: list[tuple[Load, list[Value]]], points: Points) -> None:
        (registers, [start]), (source, indices) = places
        loaded = WARP_LOADS[name, source.dtype.bits]
        runs = self._accesses.load_run(stmt, source, indices, loaded.count, points).reshape(-1, WARP_SIZE, loaded.count)
        words = np.ascontiguousarray(runs[_elements(loaded, "mk")]).view(np.uint32).reshape(points.count, -1)
        for number, word in enumerate(words.T):
            self._accesses.set_local(registers.buffer, [start + number], word, points)

    def _multiply(
        self, stmt: Stmt, kind: MatrixInstruction, places: list[tuple[Load, list[Value]]], words: Value, points: Points
    ) -> None:
        (m, n, k), (left_type, right_type, sum_type) = kind.shape, (dtype.numpy() for dtype in kind.dtypes)
        words = words.reshape(-1, WARP_SIZE, words.shape[1])
        left, right = np.empty((len(words), m, k), sum_type), np.empty((len(words), k, n), sum_type)
        left[_elements(kind.left, "mk")] = words.view(left_type)[..., : kind.left.count]
        right[_elements(kind.right, "kn")] = words.view(right_type)[..., -kind.right.count :]
        terms = (left @ right)[_elements(kind.sums, "mn")].reshape(points.count, -1)
        for (element, indices), term in zip(places, terms.T, strict=True):
            old = self._accesses.load(stmt, element, indices, points)
            old.happen(points.derive())
            self._accesses.set_local(element.buffer, indices, old.value + term, points)


@functools.cache
def _elements(fragment: Fragment, axes: str) -> tuple[Any, ...]:
    """Indexes a matrix for each warp by warp, lane and value."""
    position = fragment.element(*np.indices((WARP_SIZE, fragment.count)))
    return slice(None), *(position[axis] for axis in axes)
