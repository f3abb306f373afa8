"""Decides whether a candidate's outputs are right.

NumPy evaluates the definition at a sample of each output, with bounds on rounding. A second schedule, the witness,
covers the rest: wherever a candidate strays farthest from it, the definition is evaluated too.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kernelgen._auto.logs.recipe import Unpacked, is_computed
from kernelgen._core.dtype import DType
from kernelgen._core.ir.evaluate import shape_of
from kernelgen._core.ir.expr import Buffer
from kernelgen._language.tensor.tensor import Tensor, buffer_of
from kernelgen.errors import DefinitionError
from kernelgen.testing import _inputs
from kernelgen.testing._bounds import Array, Bounds, carrier
from kernelgen.testing._expressions import UnmetDefinitionError
from kernelgen.testing._inputs import Data, with_lanes
from kernelgen.testing._reference import Definitions, Reference, SizedDefinitions
from kernelgen.testing._verify import _poison, _sample

# Operations of the reference for each set of inputs: once, and then at most for each candidate.
_WORK, _WORK_PER_CANDIDATE = 2**22, 2**20
_BLOCKS, _FEWEST_SUSPECTS = 32, 4
# A difference of fewer units in the last place than this is taken for rounding.
_ROUNDING_ULPS = 128
# Where bounds are wide or missing, a float may differ from the witness by this share of the usual size.
_TOLERANCE = {16: 2**-5, 32: 2**-10, 64: 2**-24}


class WrongError(Exception):
    pass


@dataclass
class Case:
    """One set of inputs, and what is known of its outputs. Those are flat, with a last axis of lanes."""

    inputs: dict[Buffer, Array]
    sample: dict[Buffer, tuple[Array, Bounds]] = field(default_factory=dict)
    witness: dict[Buffer, Array] = field(default_factory=dict)


class Oracle:
    def __init__(self, recipe: Unpacked, examples: Sequence[bytes] | None) -> None:
        self.recipe, self._rng = recipe, np.random.default_rng(0)
        tensors = [arg for arg in recipe.args if isinstance(arg, Tensor)]
        self.outputs = [buffer_of(tensor) for tensor in tensors if is_computed(tensor)]
        self._inputs = [buffer_of(tensor) for tensor in tensors if not is_computed(tensor)]
        self.shapes = {buffer_of(t): shape_of(buffer_of(t), recipe.values) for t in tensors}
        given = {
            buffer: np.frombuffer(stored, buffer.dtype.part.numpy()).reshape(self.host_shape(buffer))
            for buffer, stored in zip(self._inputs, examples or (), strict=False)
        }
        self._sized: SizedDefinitions | None = None
        try:
            self._sized = SizedDefinitions(Definitions(tensors, {}), recipe.values)
            self.cases = list(self._evaluated_cases(self._sized, given))
        except UnmetDefinitionError:
            raise
        except DefinitionError:  # an extern, which NumPy cannot evaluate
            self._sized, self.cases = None, list(self._blind_cases(given))

    @property
    def has_reference(self) -> bool:
        return self._sized is not None

    def host_shape(self, buffer: Buffer) -> tuple[int, ...]:
        return with_lanes(self.shapes[buffer], buffer.dtype)

    def poisoned(self, case: Case, buffer: Buffer) -> Array:
        """An output that is wrong everywhere until it is written."""
        if (known := case.witness.get(buffer)) is None:
            return np.full(self.host_shape(buffer), _poison(buffer.dtype)[0])
        opposite = ~known if buffer.dtype.is_bool else (~_bits(known)).view(known.dtype)
        return opposite.reshape(self.host_shape(buffer))

    def judge(self, case: Case, outputs: Mapping[Buffer, Array]) -> None:
        """Raises `WrongError`, unless these may be the outputs for the case."""
        with np.errstate(all="ignore"):
            for buffer, actual in outputs.items():
                if buffer in case.sample:
                    positions, bounds = case.sample[buffer]
                    self._refuse(buffer, actual, positions, ~bounds.admits(_values(actual[positions], buffer.dtype)))
                if buffer in case.witness and actual.size:
                    self._compare(case, buffer, actual)

    def _compare(self, case: Case, buffer: Buffer, actual: Array) -> None:
        dtype, witness = buffer.dtype.as_lanes, case.witness[buffer]
        usual = _usual_size(witness, dtype)
        positions = _farthest(actual, witness, dtype, usual)
        if not len(positions):
            return
        if self._sized:
            affordable = _WORK_PER_CANDIDATE // max(self._sized.element_work.get(buffer, 0), 1)
            positions = positions[: max(affordable, _FEWEST_SUSPECTS)]
        found = _values(actual[positions], dtype)
        is_wrong = _distance(found, _values(witness[positions], dtype), usual) > _tolerance(dtype)
        if self._sized:
            bounds = Reference(self._sized, case.inputs).elements(buffer, positions)
            # The witness may be the one that is off. An integer with open bounds, such as an argmax, may flip.
            is_wrong &= dtype.is_float & (_distance(found, bounds.low / 2 + bounds.high / 2, usual) > _tolerance(dtype))
            is_wrong |= ~bounds.admits(found)
        self._refuse(buffer, actual, positions, is_wrong)

    def _refuse(self, buffer: Buffer, actual: Array, positions: Array, is_wrong: Array) -> None:
        for row, lane in np.argwhere(is_wrong)[:1]:
            index = ", ".join(map(str, np.unravel_index(positions[row], self.shapes[buffer] or (1,))))
            raise WrongError(f"{buffer.name}[{index}] cannot be {actual[positions[row], lane]!s}.")

    def _evaluated_cases(self, sized: SizedDefinitions, given: dict[Buffer, Array]) -> Iterator[Case]:
        """The examples, which may be all zeros; then floats of both signs, and whole ones whose sums are exact."""
        is_whole = sum(sized.work.values()) <= _WORK
        positions = {
            buffer: np.arange(size) if is_whole else _sample(sized, buffer, self._rng, _WORK)
            for buffer in self.outputs
            if (size := math.prod(self.shapes[buffer]))
        }

        def evaluated(inputs: dict[Buffer, Array]) -> Case:
            reference = Reference(sized, inputs)
            return Case(inputs, {b: (wanted, reference.elements(b, wanted)) for b, wanted in positions.items()})

        limits = {b: limit for b, limit in _inputs.index_limits(sized).items() if b in self._inputs}
        if given:
            first = evaluated(given)
        else:
            # The first proposal is out of range on purpose.
            for ranges in itertools.islice(_inputs.propose_ranges(limits), bool(limits), None):
                indices = {b: _inputs.random_indices(self.shapes[b], b.dtype, r, self._rng) for b, r in ranges.items()}
                with contextlib.suppress(UnmetDefinitionError):
                    first = evaluated(self._random(Data.WIDE, indices))
                    break
            else:
                raise UnmetDefinitionError("No random inputs keep the definition's indices in range.")
        yield first
        for data in (Data.WIDE, Data.WHOLE) if given else (Data.WHOLE,):
            with contextlib.suppress(UnmetDefinitionError):
                yield evaluated(self._random(data, {buffer: first.inputs[buffer] for buffer in limits}))

    def _blind_cases(self, given: dict[Buffer, Array]) -> Iterator[Case]:
        """Any integer may be an index here."""
        integers = [buffer for buffer in self._inputs if buffer.dtype.is_integer]
        kept = {b: given[b] if given else np.zeros(self.host_shape(b), b.dtype.numpy()) for b in integers}
        if given:
            yield Case(given)
        yield from (Case(self._random(data, kept)) for data in Data)

    def _random(self, data: Data, kept: Mapping[Buffer, Array]) -> dict[Buffer, Array]:
        return {
            b: kept[b] if b in kept else _inputs.random_array(self.shapes[b], b.dtype, data, self._rng)
            for b in self._inputs
        }


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def _values(array: Array, dtype: DType) -> Array:
    return array.astype(carrier(dtype), copy=False)


def _tolerance(dtype: DType) -> float:
    return _TOLERANCE[dtype.bits] if dtype.is_float else 0


def _usual_size(witness: Array, dtype: DType) -> float:
    sizes = np.abs(_values(witness[:: len(witness) // 4096 | 1], dtype).astype(np.float64))
    finite = sizes[np.isfinite(sizes) & (sizes > 0)]
    # Not the mean, which one element that was never written would swamp.
    return float(np.median(finite)) if finite.size else 1.0


def _distance(a: Array, b: Array, usual: float) -> Array:
    """Relative to `b`, or to the usual size where `b` is small. Infinite where only one is finite."""
    if a.dtype.kind != "f":
        return np.asarray(a != b, np.float32)
    distance = np.abs(a - b) / (np.abs(b) + usual)
    if (is_odd := np.isnan(distance)).any():
        distance[is_odd] = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf)[is_odd]
    return np.asarray(distance)


def _farthest(actual: Array, witness: Array, dtype: DType, usual: float) -> Array:
    """The position in each block that differs the most, if by more than rounding. The worst come first."""
    least = _ROUNDING_ULPS * float(np.finfo(carrier(dtype)).eps) if dtype.is_float else 0
    step, found = -(-len(actual) // _BLOCKS), []
    for start in range(0, len(actual), step):
        a, b = actual[start : start + step], witness[start : start + step]
        if not np.array_equal(_bits(a), _bits(b)):
            distance = _distance(_values(a, dtype), _values(b, dtype), usual).ravel()
            if distance[worst := int(distance.argmax())] > least:
                found.append((distance[worst], start + worst // dtype.lanes))
    return np.array([position for _, position in sorted(found, reverse=True)], np.int64)
