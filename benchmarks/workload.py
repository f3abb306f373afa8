"""What a row of the table is."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes  # noqa: F401 (it gives NumPy the name bfloat16)
import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Array = NDArray[Any]
Spelling = Callable[..., Any]
# Which goals a row counts toward.
Kind = Literal[
    "general", "memory", "large matmul", "half matmul", "chain", "scheduled", "model", "backward", "narrow",
    "small weights", "simulation", "program", "half attention",
]  # fmt: skip
# PyTorch's kernels for these are a processor's, so a GPU sits them out.
NARROW = ("narrow", "small weights")
# These have goals of their own, or none. The others are the untuned operators, which share a geometric mean.
APART = ("scheduled", "model", "backward", "simulation", "program", *NARROW)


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
    # sits the row out. NumPy's first is also the reference, on float64 copies of the inputs that are floats.
    spellings: Mapping[str, Spelling | tuple[Spelling, ...]]
    dtype: str = "float32"
    # The usual size of a result, for a row with so few that all may be near zero by chance.
    scale: float = 0.0
    # Where they are not all the output's.
    input_dtypes: tuple[str, ...] = ()

    @property
    def typed(self) -> list[tuple[Shape, str]]:
        """The shape and the type of each input, and then of the output."""
        dtypes = self.input_dtypes or (self.dtype,) * len(self.inputs)
        return [*zip(self.inputs, dtypes, strict=True), (self.output, self.dtype)]

    @property
    def sizes(self) -> list[int]:
        """The bytes of the same."""
        return [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in self.typed]

    def spelled_for(self, contestant: str) -> tuple[Spelling, ...]:
        spellings = self.spellings.get(contestant, ())
        return spellings if isinstance(spellings, tuple) else (spellings,)

    def arrays(self) -> list[Array]:
        """The inputs, the same every time, then an output that is wrong wherever it is left unwritten."""
        random = np.random.default_rng(0)

        def drawn(shape: Shape, dtype: Any) -> Array:
            if "int" not in dtype:
                return random.standard_normal(shape, np.float32).astype(dtype, copy=False)
            # Without VNNI, PyTorch's sums of two products saturate unless one operand has only seven bits.
            return np.asarray(random.integers(*((-64, 64) if dtype == "int8" else (0, 256)), shape, dtype))

        *inputs, output = self.typed
        arrays = [drawn(*each) for each in inputs]
        return [*arrays, drawn(*output) if "int" in self.dtype else np.full(self.output, np.nan, self.dtype)]

    def reference(self, inputs: Sequence[Array]) -> Array:
        expected = np.empty(self.output, np.float64)
        self.spelled_for("NumPy")[0](*(a if a.itemsize == 1 else a.astype(np.float64) for a in inputs), expected)
        return expected

    def slack(self, inputs: Sequence[Array], expected: Array) -> float:
        """How far a result may be from the reference, beyond the rounding of its type."""
        return 0.0
