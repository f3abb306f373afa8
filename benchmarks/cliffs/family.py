"""A family of programs has a centre, and points that each differ from it in one thing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.workload import Array, Spelling

CENTRE = "centre"
# Only sizes from this on are moved to primes or scaled. Shorter ones are part of the program, as coordinates are.
_LEAST_LONG, _HUGE_ELEMENTS = 32, 2**25


@dataclass(frozen=True)
class Family:
    name: str
    # The shape of each argument, as in "m k, k 3". "n<m" holds integers below m, and "n?" booleans.
    inputs: str
    sizes: Mapping[str, int]
    # Programs with the same result. The first is the centre's, and NumPy runs it unless there is a `reference`.
    spellings: Mapping[str, Spelling]
    # Other proportions, as changes to `sizes`.
    shapes: Sequence[Mapping[str, int]] = ()
    dtypes: Sequence[str] = ("float32", "float64")
    # Besides moving the arguments and the result, in the time that one element of those takes.
    work: Callable[[Any], float] = lambda sizes: 0
    reference: Spelling | None = None
    # Sizes that the program is written for, and which so never become dynamic.
    fixed: str = ""

    def points(self, shrink: int = 1) -> Iterator[Point]:
        def scaled(sizes: Mapping[str, int]) -> dict[str, int]:
            return {name: max(n // shrink, _LEAST_LONG) if n > _LEAST_LONG else n for name, n in sizes.items()}

        sizes, (first, *others) = scaled(self.sizes), self.spellings
        centre = Point(self, CENTRE, sizes, first, self.dtypes[0])
        long = [name for name, n in sizes.items() if n >= _LEAST_LONG and name not in self.fixed]
        yield centre
        if long:
            yield replace(centre, name="primes", sizes=sizes | {name: _prime_after(sizes[name]) for name in long})
        for change in self.shapes:
            name = ",".join(f"{size}={n}" for size, n in change.items())
            yield replace(centre, name=name, sizes=sizes | scaled(change))
        yield from (replace(centre, name=spelling, spelling=spelling) for spelling in others)
        yield from (replace(centre, name=dtype, dtype=dtype) for dtype in self.dtypes[1:])
        if len(centre.shapes[0]) > 1:
            yield replace(centre, name="column-major", order="F")
        for dynamic in dict.fromkeys([tuple(long[:1]), tuple(long)]) if long else ():
            yield replace(centre, name=f"dynamic-{''.join(dynamic)}", dynamic=dynamic)
        grown = (
            replace(centre, name="huge", sizes=sizes | {name: sizes[name] << bits for name in long}, is_run=False)
            for bits in range(1, 7)
        )
        if long:
            yield (huge := [each for each in grown if each.elements <= _HUGE_ELEMENTS][-1])
            yield replace(huge, name="huge-dynamic", dynamic=long)


@dataclass(frozen=True)
class Point:
    family: Family = field(repr=False)
    name: str
    sizes: Mapping[str, int]
    spelling: str
    dtype: str
    # Of the first argument's axes in memory.
    order: Any = "C"
    dynamic: Sequence[str] = ()
    # Otherwise it is only built, for its workspaces and its source.
    is_run: bool = True

    @property
    def key(self) -> str:
        return f"{self.family.name}/{self.name}"

    @property
    def axes(self) -> list[list[str]]:
        return [text.partition("<")[0].rstrip("?").split() for text in self.family.inputs.split(",")]

    @property
    def shapes(self) -> list[list[int]]:
        return [[self.sizes.get(axis) or int(axis) for axis in axes] for axes in self.axes]

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def work(self) -> float:
        return self.family.work(SimpleNamespace(**self.sizes))

    def arrays(self, are_filled: bool) -> list[Array]:
        """Floats are eighths, which every dtype holds exactly, so ties fall alike in all."""
        random, arrays = np.random.default_rng(0), list[Array]()
        for text, shape in zip(self.family.inputs.split(","), self.shapes, strict=True):
            bound = self.sizes.get(text.partition("<")[2])
            dtype = np.dtype("int32" if bound else "bool" if text.endswith("?") else self.dtype)
            arrays.append(np.zeros(shape, dtype, "C" if arrays else self.order))
            if are_filled and dtype.kind in "fc":
                arrays[-1][...] = np.rint(8 * random.standard_normal(shape, np.float32)) / 8
            elif are_filled:
                arrays[-1][...] = random.integers(0, bound or (2 if dtype.kind == "b" else 10), shape)
        return arrays


def _prime_after(n: int) -> int:
    return next(p for p in itertools.count(n + 1) if all(p % d for d in range(2, math.isqrt(p) + 1)))
