"""What a row of the table is."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Array = NDArray[Any]
Spelling = Callable[..., Any]
# Which goals a row counts toward.
Kind = Literal["general", "memory", "large matmul", "half matmul", "chain", "scheduled", "model", "backward"]
# These have goals of their own, or none. The others are the untuned operators, which share a geometric mean.
APART = ("scheduled", "model", "backward")


class BenchmarkError(Exception):
    """The run cannot give honest figures."""


@dataclass(frozen=True)
class Workload:
    name: str
    kind: Kind
    inputs: tuple[Shape, ...]
    output: Shape
    # Arithmetic in one call. A multiply-add is two operations, and a math function one.
    operations: int
    # By contestant: what its `prepare` expects, or several such, of which the fastest is kept. A peer with no entry
    # sits the row out. NumPy's first is also the reference, on float64 copies of the inputs.
    spellings: Mapping[str, Spelling | tuple[Spelling, ...]]
    dtype: str = "float32"
    # The usual size of a result, for a row with so few that all may be near zero by chance.
    scale: float = 0.0

    def bytes_in(self, *shapes: Shape) -> int:
        return sum(map(math.prod, shapes)) * np.dtype(self.dtype).itemsize

    def spelled_for(self, contestant: str) -> tuple[Spelling, ...]:
        spellings = self.spellings.get(contestant, ())
        return spellings if isinstance(spellings, tuple) else (spellings,)

    def arrays(self) -> list[Array]:
        """The inputs, the same every time, then an output that is wrong wherever it is left unwritten."""
        random = np.random.default_rng(0)
        if self.dtype == "uint8":
            return [random.integers(0, 256, shape, np.uint8) for shape in (*self.inputs, self.output)]
        inputs = [random.standard_normal(shape, np.float32).astype(self.dtype, copy=False) for shape in self.inputs]
        return [*inputs, np.full(self.output, np.nan, self.dtype)]

    def reference(self, inputs: Sequence[Array]) -> Array:
        expected = np.empty(self.output, np.float64)
        self.spelled_for("NumPy")[0](*(array.astype(np.float64) for array in inputs), expected)
        return expected
