"""Array programs as users of NumPy write them, with broadcasts and short axes. NumPy runs the very same functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.workload import Array, Shape, Spelling, Workload

SOFTENING, OMEGA = 0.01, 1.6
# The nine directions of a D2Q9 lattice.
DIRECTIONS = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
WEIGHTS, OPPOSITE = [4 / 9, *[1 / 9] * 4, *[1 / 36] * 4], [0, 3, 4, 1, 2, 7, 8, 5, 6]


@dataclass(frozen=True)
class Simulation(Workload):
    # Turns standard normal values into an input on which the result is well conditioned.
    conditioned: Callable[[Array], Array] = np.asarray

    def arrays(self) -> list[Array]:
        *inputs, output = super().arrays()
        return [*(self.conditioned(array).astype(array.dtype) for array in inputs), output]


def _row(
    name: str, shapes: tuple[Shape, ...], operations: int, program: Spelling, numba: Any, **others: Any
) -> Workload:
    def in_numpy(*arrays: Array) -> None:
        arrays[-1][...] = program(*arrays[:-1])

    spellings = {"kernelgen": program, "NumPy": in_numpy, "Numba": numba}
    return Simulation(name, "simulation", shapes[:-1], shapes[-1], operations, spellings, **others)


def n_body(name: str, bodies: int, is_by_coordinate: bool = False) -> Workload:
    def accelerations(p: Any, m: Any) -> Any:
        d = p[None] - p[:, None]
        weights = m * ((d * d).sum(-1) + SOFTENING) ** -1.5
        return (d * weights[..., None]).sum(1)

    def by_coordinate(p: Any, m: Any) -> Any:
        x, y, z = p[:, 0:1], p[:, 1:2], p[:, 2:3]
        dx, dy, dz = x.T - x, y.T - y, z.T - z
        inv_r3 = (dx**2 + dy**2 + dz**2 + SOFTENING) ** -1.5
        return np.stack([(dx * inv_r3) @ m, (dy * inv_r3) @ m, (dz * inv_r3) @ m], 1)

    shapes, program = ((bodies, 3), (bodies,), (bodies, 3)), by_coordinate if is_by_coordinate else accelerations
    return _row(name, shapes, 17 * bodies**2, program, lambda loops: loops.n_body)


def distances(name: str, points: int, coordinates: int) -> Workload:
    def between(a: Any, b: Any) -> Any:
        return np.linalg.norm(a[:, None] - b[None], axis=-1)

    shapes = (points, coordinates), (points, coordinates), (points, points)
    return _row(name, shapes, 3 * coordinates * points**2, between, lambda loops: loops.distances)


def k_means(name: str, points: int, coordinates: int, clusters: int) -> Workload:
    """One step. Coordinates are multiples of an eighth, so distances are exact, and every contestant's labels agree."""

    def step(x: Any, centres: Any) -> Any:
        labels = ((x[:, None] - centres[None]) ** 2).sum(-1).argmin(1)
        members = (labels[:, None] == np.arange(clusters)).astype(x.dtype)
        return members.T @ x / np.maximum(members.sum(0), 1)[:, None]

    shapes = (points, coordinates), (clusters, coordinates), (clusters, coordinates)
    numba = (lambda loops: loops.k_means, lambda loops: loops.k_means_in_blocks)
    return _row(
        name, shapes, 3 * points * coordinates * clusters, step, numba, conditioned=lambda x: np.rint(8 * x) / 8
    )


def lattice_boltzmann(name: str, rows: int, columns: int, axis: int = 0, streams_first: bool = True) -> Workload:
    """One step with periodic edges, which bounces back from solid cells. The directions are the first or last axis."""

    def streamed(f: Any) -> Any:
        planes = np.moveaxis(f, axis, 0)
        return np.stack([np.roll(planes[i], step, (0, 1)) for i, step in enumerate(DIRECTIONS)], axis)

    def collided(f: Any, solid: Any) -> Any:
        planes, rho = np.moveaxis(f, axis, 0), f.sum(axis)
        u, v = (sum(step[d] * planes[i] for i, step in enumerate(DIRECTIONS) if step[d]) / rho for d in (0, 1))
        along, kinetic = [a * u + b * v for a, b in DIRECTIONS], 1.5 * (u**2 + v**2)
        balanced = [w * rho * (1 + 3 * c + 4.5 * c**2 - kinetic) for w, c in zip(WEIGHTS, along, strict=True)]
        relaxed = f + OMEGA * (np.stack(balanced, axis) - f)
        return np.where(np.expand_dims(solid, axis), np.take(f, OPPOSITE, axis), relaxed)

    def step(f: Any, solid: Any) -> Any:
        return collided(streamed(f), solid) if streams_first else streamed(collided(f, solid))

    shape = (9, rows, columns) if axis == 0 else (rows, columns, 9)
    return _row(
        name,
        (shape, (rows, columns), shape),
        120 * rows * columns,
        step,
        lambda loops: loops.lattice_boltzmann(axis, streams_first),
        input_dtypes=("float32", "bool"),
        conditioned=lambda x: np.random.default_rng(0).random(x.shape) < 0.1 if x.dtype == bool else 1 + x / 10,
    )
