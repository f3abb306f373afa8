"""Whole scientific programs, which may change their arguments and give several results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.programs import matrices, networks, physics, recurrences, stencils
from benchmarks.workload import Array, Spelling, Workload

Arguments = tuple[Any, ...]
# They are plain loops already, and nothing in them can be a `prange`.
SAME_IN_NUMBA = (stencils.gauss_seidel, matrices.substitution, recurrences.alignment)
NOT_IN_NUMBA = (physics.split_step,)


@dataclass(frozen=True)
class ScientificProgram(Workload):
    """Each contestant's spelling takes the arguments and no output."""

    arguments: Callable[[], Arguments] = tuple

    @property
    def sizes(self) -> list[int]:
        return [*(np.asarray(argument).nbytes for argument in self.arguments()), 0]

    def arrays(self) -> list[Any]:
        return [*self.arguments(), None]

    def reference(self, inputs: Sequence[Any]) -> Any:
        own = [argument.copy() if isinstance(argument, np.ndarray) else argument for argument in inputs]
        return outcome(self.spelled_for("NumPy")[0](*own), own)


def outcome(results: Any, arguments: Sequence[Any]) -> list[Array]:
    """All that a caller can see after a call."""
    results = () if results is None else results if isinstance(results, tuple) else (results,)
    return [np.array(one.numpy() if hasattr(one, "numpy") else one) for one in (*results, *arguments)]


def _uniform(*shape: int, low: float = 0, high: float = 1) -> Array:
    return np.random.default_rng([*shape, int(100 * high)]).uniform(low, high, shape)


def _weights(*shape: int, dtype: str = "float64") -> Any:
    """Of a size that keeps a layer's results near one."""
    return (np.random.default_rng(shape).standard_normal(shape) / np.sqrt(np.prod(shape[:-1]))).astype(dtype)


def _integers(count: int, low: int, high: int) -> Array:
    return np.random.default_rng(count).integers(low, high, count)


def _positive_definite(n: int) -> Any:
    return (half := _weights(n, n)) + half.T + 4 * np.eye(n)


def _poisson(side: int) -> Arguments:
    """The five-point Laplacian as CSR, with a right side."""
    i, j = np.divmod(np.arange(side**2), side)
    is_there = np.stack([i > 0, j > 0, i >= 0, j < side - 1, i < side - 1], 1)
    columns = np.arange(side**2)[:, None] + [-side, -1, 0, 1, side]
    data = np.broadcast_to([-1, -1, 4.5, -1, -1], columns.shape)[is_there]
    starts = np.append(0, is_there.sum(1).cumsum())
    return data, columns[is_there].astype(np.int32), starts.astype(np.int32), _uniform(side**2)


def _sod(n: int) -> Arguments:
    return np.where(np.arange(n) < n // 2, [[1.0], [0.0], [2.5]], [[0.125], [0.0], [0.25]]), 1 / n


def _wire(length: int, width: int) -> Arguments:
    slices = np.eye(width, k=1) + np.eye(width, k=-1) + np.eye(width) * _uniform(length, width, 1, low=-1)
    return slices, np.diag(np.exp(0.3j * np.arange(width)))


def _perceptron(samples: int, features: int, hidden: int) -> Arguments:
    layers = _weights(features, hidden), np.zeros(hidden), _weights(hidden, 10), np.zeros(10)
    return _uniform(samples, features, low=-1), _integers(samples, 0, 10), *layers


def _soliton(n: int) -> Arguments:
    x = np.linspace(-20, 20, n, endpoint=False)
    return np.exp(1j * x) / np.cosh(x), 0.01 * x**2, 40 / n


_singles = partial(_weights, dtype="float32")
# Each function, what makes its arguments from some sizes, and those sizes: for timing, and for a test.
_TABLE: list[tuple[Spelling, Callable[..., Arguments], tuple[int, ...], tuple[int, ...]]] = [
    (stencils.heat_2d, lambda n, steps: (_uniform(n, n), steps), (500, 100), (21, 5)),
    (stencils.heat_3d, lambda n, t: (_uniform(n, n, n), _uniform(n, n, n, high=0.1), 0.1, t), (64, 40), (11, 3)),
    (stencils.wave_2d, lambda n, steps: (_uniform(n, n + 20, low=1, high=2), 0.3, steps), (300, 200), (13, 8)),
    (
        stencils.fdtd,
        lambda n, t: (_uniform(n, n), _uniform(n, n - 1), _uniform(n - 1, n), _uniform(n, n, low=1, high=4), 0.2, t),
        (300, 100),
        (19, 5),
    ),
    (stencils.cavity, lambda n, t: (*(np.zeros((n, n)) for _ in "uvp"), 0.01, 0.001, t, 30), (129, 30), (13, 3)),
    (stencils.adi, lambda n, steps: (_uniform(n, n), 0.8, steps), (300, 20), (19, 3)),
    (stencils.gauss_seidel, lambda n, most: (np.zeros((n, n)), _uniform(n, n), 1.5, 1e-3, most), (150, 30), (13, 99)),
    (stencils.gray_scott, lambda n, t: (_uniform(n, n), _uniform(n, n, high=0.3), 0.035, 0.06, t), (256, 100), (20, 5)),
    (stencils.shock_tube, lambda n, steps: (*_sod(n), 0.36 * steps / n), (10000, 200), (40, 9)),
    (matrices.lu, lambda n: (_weights(n, n),), (400,), (21,)),
    (matrices.cholesky, lambda n: (_positive_definite(n),), (400,), (21,)),
    (matrices.substitution, lambda n: (_positive_definite(n), _uniform(n)), (2500,), (37,)),
    (matrices.gram_schmidt, lambda m, n: (_weights(m, n),), (500, 150), (27, 13)),
    (matrices.householder, lambda m, n: (_weights(m, n), _uniform(m)), (600, 200), (27, 13)),
    (matrices.conjugate_gradients, lambda side: (*_poisson(side), 1e-6, 200), (100,), (7,)),
    (matrices.covariance, lambda n, m: (_uniform(n, m),), (1000, 300), (40, 19)),
    (
        recurrences.biquads,
        lambda channels, n: (_uniform(4, 5, high=0.5), _uniform(channels, n, low=-1)),
        (16, 8000),
        (11, 50),
    ),
    (recurrences.levinson, lambda n: (1 / (1 + np.arange(n) / 3),), (3000,), (30,)),
    (recurrences.alignment, lambda n: (_integers(n, 0, 4), _integers(n + 7, 0, 4), 2, -1, -2), (700,), (20,)),
    (
        recurrences.knapsack,
        lambda items, capacity: (_integers(items, 1, capacity // 10), _uniform(items), capacity),
        (500, 50000),
        (20, 90),
    ),
    (recurrences.floyd_warshall, lambda n: (_uniform(n, n) * (1 - np.eye(n)),), (300,), (21,)),
    (
        recurrences.viterbi,
        lambda n, t: (-_uniform(n), -_uniform(n, n, high=5), -_uniform(n, 12, high=3), _integers(t, 0, 12)),
        (64, 2000),
        (11, 30),
    ),
    (networks.train_perceptron, lambda *sizes: (*_perceptron(*sizes), 0.1, 3), (1024, 100, 64), (128, 7, 12)),
    (
        networks.lstm,
        lambda t, batch, n: (_singles(t, batch, n) * 8, _singles(n, 4 * n), _singles(n, 4 * n), _singles(4 * n)),
        (100, 32, 96),
        (12, 3, 8),
    ),
    (
        networks.convolutional,
        lambda n, c: (_singles(n, 28, 28, 1), _singles(5, 5, 1, c), _singles(5, 5, c, 2 * c), _singles(32 * c, 10)),
        (64, 16),
        (2, 2),
    ),
    (physics.leapfrog, lambda n, t: (_uniform(n, 3), _weights(n, 3), _uniform(n) / n, 0.01, t), (500, 10), (21, 4)),
    (physics.pair_distribution, lambda n: (_uniform(n, 3, high=10), 10.0, 50), (1500,), (40,)),
    (physics.mandelbrot, lambda n: (np.linspace(-2, 0.6, n), np.linspace(-1.2, 1.2, n), 60), (300,), (22,)),
    (physics.split_step, lambda n, steps: (*_soliton(n), 0.001, steps), (2048, 200), (64, 5)),
    (physics.greens_function, lambda n, length: (np.linspace(-3, 3, n), *_wire(length, 4), 0.05), (200, 40), (11, 12)),
]


def _in_numba(function: Spelling, is_parallel: bool) -> Any:
    from benchmarks.programs import in_numba

    if function in SAME_IN_NUMBA:
        return in_numba.serial(function)
    loops = getattr(in_numba, function.__name__)
    return loops if is_parallel else in_numba.without_threads(loops)  # type: ignore[no-untyped-call]


def programs(is_small: bool = False) -> list[ScientificProgram]:
    rows = []
    for function, arguments, sizes, small in _TABLE:
        spellings: dict[str, Any] = {"kernelgen": function, "NumPy": function}
        if function not in NOT_IN_NUMBA:
            spellings["Numba"] = (partial(_in_numba, function, True), partial(_in_numba, function, False))
        name = f"program-{function.__name__.replace('_', '-')}"
        made = partial(arguments, *(small if is_small else sizes))
        rows.append(ScientificProgram(name, "program", (), (), 0, spellings, "float64", arguments=made))
    return rows
