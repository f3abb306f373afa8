"""Checks a build against its own definition."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelgen import nd
from kernelgen._compiler.build import Lowered, build
from kernelgen._core.dtype import DType, Number
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.target.target import TargetLike
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.expression import node_of
from kernelgen._language.tensor.producers import Input, first_version, made_by
from kernelgen._language.tensor.tensor import Tensor, buffer_of
from kernelgen._runtime.calls.module import Module
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.device import device as find_device
from kernelgen.backends import resolve_target
from kernelgen.errors import ArgumentError, DefinitionError, KernelgenWarning
from kernelgen.testing import _inputs
from kernelgen.testing._bounds import Array, Bounds, carrier
from kernelgen.testing._expressions import UnmetDefinitionError
from kernelgen.testing._inputs import Data, SizeValues, with_lanes
from kernelgen.testing._reference import Definitions, Reference, SizedDefinitions

# A definition that takes more operations than this is checked at a sample of its outputs.
_WORK_BUDGET = 2**25
_FEWEST_SAMPLES, _MOST_SAMPLES = 48, 8192
_ROUNDS = [
    (SizeValues.ODD, Data.WIDE),
    (SizeValues.ANY, Data.WHOLE),
    (SizeValues.TINY, Data.WIDE),
    (SizeValues.EMPTY, Data.WIDE),
]


def verify(
    schedule: Schedule | Lowered,
    args: Sequence[Any],
    target: TargetLike | Device | None = None,
    *,
    inputs: Mapping[Any, Any] | None = None,
    sizes: Mapping[Any, Number] | None = None,
    twins: Mapping[Tensor, Tensor] | None = None,
    seed: int = 0,
) -> None:
    """Builds and runs a schedule, and raises an `AssertionError` unless it computes its definition.

    The reference is a NumPy evaluation of the tensors in `args`, which ignores the schedule. `inputs`
    maps placeholders to arrays, and `sizes` maps variables to values; a key may be a name. Whatever
    they leave out is chosen from `seed`. `twins` maps each `te.extern` to a `te.compute` that means the same.
    """
    module = build(schedule, args, target)
    device = target if isinstance(target, Device) else find_device(resolve_target(target, None))
    problem = _Verification(args, inputs or {}, sizes or {}, twins or {}, np.random.default_rng(seed))
    outcomes, obstacles = [], []
    for size_kind, data in problem.rounds:
        try:
            outcomes.append(problem.check(module, device, size_kind, data))
        except (UnmetDefinitionError, ArgumentError) as obstacle:
            obstacles.append(obstacle)
    if not outcomes:
        raise obstacles[0]
    if not any(outcome.bounded for outcome in outcomes) and any(outcome.compared for outcome in outcomes):
        message = "verify could bound no output, because rounding may change each completely. Pass other inputs=."
        warnings.warn(message, KernelgenWarning, stacklevel=2)


@dataclass
class _Outcome:
    """How many values were compared, and how many of those could have been found wrong."""

    compared: int = 0
    bounded: int = 0


class _Verification:
    def __init__(
        self,
        args: Sequence[Any],
        inputs: Mapping[Any, Any],
        sizes: Mapping[Any, Number],
        twins: Mapping[Tensor, Tensor],
        rng: np.random.Generator,
    ) -> None:
        self._rng = rng
        self._params = [_parameter(arg) for arg in args]
        self._graph = Definitions([arg for arg in args if isinstance(arg, Tensor)], twins)
        buffers = [param for param in self._params if isinstance(param, Buffer)]
        self._outputs = [buffer for buffer in buffers if self._graph.computes(buffer)]
        placeholders = [buffer for buffer in buffers if not self._graph.computes(buffer)]
        placeholders += _starts(self._outputs, self._params).values()
        scalars = [param for param in self._params if isinstance(param, Var)]
        variables = list(dict.fromkeys([*scalars, *_inputs.graph_variables(self._graph)]))

        given = {_find(key, placeholders, "inputs"): value for key, value in inputs.items()}
        self._arrays = {buffer: _inputs.in_lanes(value, buffer.dtype) for buffer, value in given.items()}
        self._scalars = _sizes_of(self._arrays)
        for key, value in sizes.items():
            var = _find(key, variables, "sizes")
            self._scalars[var] = var.dtype.convert(value) if var.dtype.is_float else value
        self._free_inputs = [buffer for buffer in placeholders if buffer not in self._arrays]
        self._free_scalars = [var for var in variables if var not in self._scalars]

    @property
    def rounds(self) -> list[tuple[SizeValues, Data]]:
        if any(var.dtype.is_integer for var in self._free_scalars):
            return _ROUNDS
        return _ROUNDS[: 2 if self._free_inputs or self._free_scalars else 1]

    def check(self, module: Module, device: Device, size_kind: SizeValues, data: Data) -> _Outcome:
        """Runs the first proposal that both the definition and the call accept."""
        obstacle: Exception | None = None
        for scalars in _inputs.propose_scalars(self._free_scalars, size_kind, data, self._rng):
            try:
                return self._trial(SizedDefinitions(self._graph, scalars | self._scalars), data).run(
                    module, device, self._params
                )
            except (UnmetDefinitionError, ArgumentError) as error:
                obstacle = obstacle or error
        if isinstance(obstacle, ArgumentError):
            raise obstacle
        raise UnmetDefinitionError(
            f"verify found no sizes and inputs that suit the definition. {obstacle} Pass sizes= or inputs= that do."
        )

    def _trial(self, sized: SizedDefinitions, data: Data) -> _Round:
        shapes, rng = sized.shapes, self._rng
        for buffer, array in self._arrays.items():
            if array.shape != (shape := with_lanes(shapes[buffer], buffer.dtype)):
                raise UnmetDefinitionError(f"{buffer.name} has the shape {shape}, but its input has {array.shape}.")
        is_whole = sum(sized.work.values()) <= _WORK_BUDGET
        positions = {
            buffer: np.arange(math.prod(shapes[buffer])) if is_whole else _sample(sized, buffer, rng)
            for buffer in self._outputs
        }
        limits = {b: limit for b, limit in _inputs.index_limits(sized).items() if b in self._free_inputs}
        arrays = {b: _inputs.random_array(shapes[b], b.dtype, data, rng) for b in self._free_inputs if b not in limits}
        arrays |= self._arrays

        def attempt(ranges: Mapping[Buffer, range]) -> _Round:
            indices = {b: _inputs.random_indices(shapes[b], b.dtype, values, rng) for b, values in ranges.items()}
            return _Round(sized, arrays | indices, positions, is_whole)

        for ranges in _inputs.propose_ranges(limits):
            try:
                # A sample would miss a rare index that is out of range, so both extremes are tried everywhere.
                for extreme in (slice(1), slice(-1, None)) if ranges and not is_whole else ():
                    attempt({buffer: values[extreme] for buffer, values in ranges.items()})
                return attempt(ranges)
            except UnmetDefinitionError as error:
                obstacle = error
        raise obstacle


class _Round:
    """One call's inputs, and what its outputs must hold."""

    def __init__(
        self, sized: SizedDefinitions, arrays: dict[Buffer, Array], positions: dict[Buffer, Array], is_whole: bool
    ) -> None:
        self._sized, self._arrays, self._is_whole = sized, arrays, is_whole
        self._reference = Reference(sized, arrays)
        self._positions = {buffer: wanted for buffer, wanted in positions.items() if len(wanted)}
        self._expected = {b: self._reference.elements(b, wanted) for b, wanted in self._positions.items()}
        if is_whole:  # a stage must read in range even where nothing reads it
            for buffer in sized.graph.producers:
                if buffer not in sized.graph.stepwise and (size := math.prod(sized.shapes[buffer])):
                    self._reference.elements(buffer, np.arange(size))

    def run(self, module: Module, device: Device, params: Sequence[Buffer | Var]) -> _Outcome:
        starts = _starts([param for param in params if isinstance(param, Buffer)], params)
        arrays = self._arrays | {output: self._arrays[start] for output, start in starts.items()}
        on_device = {
            param: nd.array(arrays[param] if param in arrays else self._poisoned(param), device)
            for param in params
            if isinstance(param, Buffer)
        }
        module(*(on_device[param] if isinstance(param, Buffer) else self._sized.scalars[param] for param in params))
        device.sync()
        outcome, keeps_subnormals = _Outcome(), device._target().attrs.get("supports_subnormals", True)
        # Producers first, so that the failure that is named is the nearest to its cause.
        for buffer in filter(self._positions.__contains__, self._sized.graph.buffers):
            actual = on_device[buffer].numpy().reshape(-1, buffer.dtype.as_lanes.lanes)
            for positions, expected in self._expectations(buffer, actual):
                expected = expected if keeps_subnormals else _or_flushed(expected)
                self._compare(buffer, positions, actual[positions].astype(carrier(buffer.dtype)), expected)
                outcome.compared += expected.low.size
                outcome.bounded += int(np.count_nonzero(~expected.is_unbounded))
        return outcome

    def _poisoned(self, buffer: Buffer) -> Array:
        """An output that is wrong everywhere until it is written."""
        shape, poison = self._sized.shapes[buffer], _poison(buffer.dtype)
        array = np.full((math.prod(shape), buffer.dtype.as_lanes.lanes), poison)
        if buffer in self._positions:
            would_pass = self._expected[buffer].admits(poison.astype(carrier(buffer.dtype)))
            array[self._positions[buffer]] = np.where(would_pass, np.zeros_like(poison), poison)
        return array.reshape(with_lanes(shape, buffer.dtype))

    def _expectations(self, buffer: Buffer, actual: Array) -> Iterator[tuple[Array, Bounds]]:
        yield self._positions[buffer], self._expected[buffer]
        if not self._is_whole and len(suspects := np.flatnonzero((actual == _poison(buffer.dtype)).any(axis=1))):
            suspects = suspects[:: math.ceil(len(suspects) / len(self._positions[buffer]))]
            yield suspects, self._reference.elements(buffer, suspects)

    def _compare(self, buffer: Buffer, positions: Array, actual: Array, expected: Bounds) -> None:
        wrong = np.argwhere(~expected.admits(actual))
        if not len(wrong):
            return
        row, lane = wrong[0]
        index = ", ".join(map(str, np.unravel_index(positions[row], self._sized.shapes[buffer] or (1,))))
        element = (
            buffer.name + f"[{index}]" * bool(buffer.shape) + f" (lane {lane})" * (buffer.dtype.as_lanes.lanes > 1)
        )
        found, low, high = actual[row, lane], expected.low[row, lane], expected.high[row, lane]
        right = f"{low / 2 + high / 2!s} (from {low!s} to {high!s}, given rounding)" if low < high else str(low)
        lines = [f"{element} is {found!s}, but its definition gives {right}."]
        if not buffer.dtype.is_bool and found == _poison(buffer.dtype).astype(actual.dtype):
            lines.append("That is the value it had before the call, so it was never written.")
        lines.append(f"{len(wrong)} of the {actual.size} values that were checked are wrong.")
        if scalars := self._sized.scalars:
            lines.append(f"The call had {', '.join(f'{var.name} = {value}' for var, value in scalars.items())}.")
        raise AssertionError("\n  ".join(lines))


def _or_flushed(bounds: Bounds) -> Bounds:
    """Also admits zero for a subnormal float32."""
    if bounds.low.dtype != np.float32:
        return bounds
    low, high = (np.where(abs(end) < np.finfo(np.float32).tiny, np.float32(0), end) for end in bounds)
    return Bounds(np.minimum(low, bounds.low), np.maximum(high, bounds.high))


def _parameter(arg: Any) -> Any:
    return buffer_of(arg) if isinstance(arg, Tensor) else node_of(arg)


def _starts(outputs: Sequence[Buffer], params: Sequence[Buffer | Var]) -> dict[Buffer, Buffer]:
    """The outputs that are updated in place, each with the input that its array holds at first."""
    firsts = {output: first_version(output) for output in outputs}
    return {
        output: first for output, first in firsts.items() if isinstance(made_by(first), Input) and first not in params
    }


def _find(key: Any, choices: Sequence[Any], keyword: str) -> Any:
    found = [each for each in choices if (each.name == key if isinstance(key, str) else each is _parameter(key))]
    if len(found) != 1:
        names = ", ".join(each.name for each in choices) or "none"
        raise DefinitionError(f"The key {key!r} in {keyword}= must stand for exactly one of these: {names}.")
    return found[0]


def _sizes_of(arrays: Mapping[Buffer, Array]) -> dict[Var, Number]:
    """The sizes that the user's own inputs fix, by having one as a dimension."""
    return {
        extent.args[0]: size
        for buffer, array in arrays.items()
        for extent, size in zip(buffer.shape, array.shape, strict=False)
        if len(extent.args) == 1 and isinstance(extent.args[0], Var)
    }


def _poison(dtype: DType) -> Array:
    """Huge in every numeric type. NaN would not do, since it can be the right answer."""
    return (
        np.ones(1, bool)
        if dtype.is_bool
        else np.full(dtype.part.scalar.itemsize, 0x7B, np.uint8).view(dtype.part.numpy())
    )


def _sample(sized: SizedDefinitions, buffer: Buffer, rng: np.random.Generator, work: int = _WORK_BUDGET) -> Array:
    """The corners, points on and next to the edges, and points anywhere."""
    shape = sized.shapes[buffer]
    count = min(max(work // max(sized.element_work.get(buffer, 0), 1), _FEWEST_SAMPLES), _MOST_SAMPLES)
    if math.prod(shape) <= count:
        return np.arange(math.prod(shape))
    corners = itertools.islice(itertools.product(*({0, size - 1} for size in shape)), count // 3)
    anywhere = rng.integers(0, shape, (count, len(shape)))
    near_edge = rng.integers(-2, 2, anywhere.shape) % shape
    points = np.where(rng.random(anywhere.shape) < 1 / (len(shape) + 1), near_edge, anywhere)
    points = np.concatenate([points, list(corners), [np.subtract(shape, 1)]])
    return np.unique(np.ravel_multi_index(tuple(points.T), shape))
