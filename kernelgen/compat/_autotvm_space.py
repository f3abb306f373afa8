"""What `autotvm.get_config()` gives: the classic knobs, each of which picks one of a list of entities."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelgen import te
from kernelgen._core.origin import user_origin
from kernelgen.errors import ArgumentError, ScheduleError

_MOST_ENTITIES = 200_000
_ANNOTATIONS = {
    "try_unroll": ("none", "unroll"),
    "try_vec": ("none", "vec"),
    "try_unroll_vec": ("none", "unroll", "vec"),
}


class InstantiationError(ScheduleError):
    """A template raises it to drop a candidate."""


@dataclass(frozen=True, eq=False)
class VirtualAxis:
    # None for a piece of a split.
    length: int | None = None


@dataclass
class OtherOptionEntity:
    val: Any

    def _parts(self) -> Sequence[Any]:
        return [self.val]


@dataclass
class SplitEntity:
    # The outermost first. That one is -1, for whatever is left.
    size: list[int]

    def apply(self, sch: Any, op: Any, axis: Any) -> list[Any]:
        axes = []
        for position in range(1, len(self.size)):
            outer, axis = sch[op].split(axis, factor=math.prod(self.size[position:]))
            axes.append(outer)
        return [*axes, axis]

    def _parts(self) -> Sequence[Any]:
        return self.size[::-1]


@dataclass
class ReorderEntity:
    perm: list[int]

    def apply(self, sch: Any, op: Any, axes: Sequence[Any]) -> list[Any]:
        ordered = [axes[position] for position in self.perm if position < len(axes)]
        sch[op].reorder(*ordered)
        return ordered

    def _parts(self) -> Sequence[Any]:
        return [self.perm]


@dataclass
class AnnotateEntity:
    anns: list[str]

    def apply(
        self,
        sch: Any,
        op: Any,
        axes: Sequence[Any],
        axis_lens: Sequence[int] | None = None,
        max_unroll: int | None = None,
        vec_size: Sequence[int] | None = None,
        cfg: Any = None,
    ) -> Sequence[Any]:
        for position, (axis, annotation) in enumerate(zip(axes, self.anns, strict=False)):
            length = axis_lens[position] if axis_lens else None
            if annotation == "unroll":
                if length and max_unroll and length > max_unroll:
                    raise InstantiationError(f"A loop of {length} is longer than max_unroll={max_unroll}.")
                sch[op].unroll(axis)
            elif annotation == "vec":
                if length and vec_size and length not in vec_size:
                    raise InstantiationError(f"A vector of {length} is not one of vec_size={vec_size}.")
                sch[op].vectorize(axis)
            elif annotation != "none":
                sch[op].bind(axis, te.thread_axis(annotation))
        return axes

    def _parts(self) -> Sequence[Any]:
        return self.anns


Entity = OtherOptionEntity | SplitEntity | ReorderEntity | AnnotateEntity
Pick = Callable[[str, Sequence[Entity]], Entity]


class ConfigEntity:
    """One run of a template. A knob has its first entity, unless `pick` is given."""

    def __init__(self, pick: Pick | None = None) -> None:
        self._pick, self.is_fallback = pick, pick is None
        self._entities: dict[str, Entity] = {}
        self.space_map: dict[str, Sequence[Entity]] = {}
        self.flop = 0.0

    def __getitem__(self, name: str) -> Entity:
        if name not in self._entities:
            raise KeyError(f"No knob is named {name!r}. So far there are {list(self._entities)}.")
        return self._entities[name]

    def __setitem__(self, name: str, entity: Entity) -> None:
        self._entities[name] = entity

    def __contains__(self, name: str) -> bool:
        return name in self._entities

    def __repr__(self) -> str:
        return str([(name, *vars(entity).values()) for name, entity in self._entities.items()])

    @staticmethod
    def axis(var: Any) -> VirtualAxis:
        if isinstance(var, VirtualAxis):
            return var
        extent = getattr(getattr(var, "dom", None), "extent", var)
        try:
            return VirtualAxis(int(extent))
        except Exception:
            return VirtualAxis()

    reduce_axis = axis

    def define_knob(self, name: str, candidate: Iterable[Any]) -> None:
        self._define(name, map(OtherOptionEntity, candidate))

    def define_split(
        self,
        name: str,
        axis: Any,
        policy: str = "factors",
        num_outputs: int = 2,
        candidate: Iterable[Sequence[int]] = (),
        max_factor: float = math.inf,
        no_tail: bool | None = None,
        filter: Callable[[SplitEntity], bool] | None = None,
    ) -> list[VirtualAxis]:
        if policy == "candidate":
            sizes: Iterable[Sequence[int]] = candidate
        else:
            length = self.axis(axis).length
            if length is None:
                raise _misuse(name, "Its axis needs a fixed length. Give a number in its place.")
            divisors = {n for k in range(1, math.isqrt(length) + 1) if length % k == 0 for n in (k, length // k)}
            powers = {2**k for k in range(length.bit_length())}
            offered = {"factors": divisors, "all": divisors, "power2": powers, "verbose": divisors | powers}
            if policy not in offered:
                raise _misuse(name, f"The policy is factors, power2, verbose or candidate, and not {policy!r}.")
            factors = sorted(factor for factor in offered[policy] if factor <= max_factor)
            sizes = _splits(length, factors, num_outputs, offered[policy] is divisors if no_tail is None else no_tail)
        entities = (SplitEntity(list(map(int, size))) for size in sizes)
        self._define(name, (entity for entity in entities if filter is None or filter(entity)))
        return [VirtualAxis() for _ in range(num_outputs)]

    def define_reorder(
        self, name: str, axes: Sequence[Any], policy: str, candidate: Iterable[Sequence[Any]] = ()
    ) -> None:
        positions = {id(axis): position for position, axis in enumerate(axes)}
        orders = {"identity": [axes], "all": itertools.permutations(axes), "candidate": candidate}
        if policy not in orders:
            raise _misuse(name, f"The policy is identity, all or candidate, and not {policy!r}.")
        self._define(name, (ReorderEntity([positions[id(axis)] for axis in order]) for order in orders[policy]))

    def define_annotate(self, name: str, axes: Sequence[Any], policy: str) -> None:
        if policy not in _ANNOTATIONS:
            raise _misuse(name, f"The policy is one of {', '.join(_ANNOTATIONS)}, and not {policy!r}.")
        marks = itertools.product(_ANNOTATIONS[policy], repeat=len(axes))
        self._define(name, (AnnotateEntity(list(each)) for each in marks if each.count("vec") <= 1))

    def fallback_split(self, name: str, constraints: Sequence[int]) -> None:
        """The largest factors that are within some limits, the innermost first. A limit of -1 is none."""
        splits = [entity for entity in self.space_map[name] if isinstance(entity, SplitEntity)]
        limits = [math.inf if limit == -1 else limit for limit in constraints[1:]]
        fitting = [each for each in splits if all(n <= most for n, most in zip(each.size[1:], limits, strict=True))]
        if not fitting:
            raise _misuse(name, f"No split is within {list(constraints)}.")
        self[name] = max(fitting, key=lambda entity: entity.size[::-1])

    def add_flop(self, flop: Any) -> None:
        self.flop += float(flop)

    def raise_error(self, msg: str) -> None:
        if not self.is_fallback:
            raise InstantiationError(msg)

    def valid(self) -> bool:
        return True

    def _define(self, name: str, entities: Iterable[Entity]) -> None:
        listed = self.space_map[name] = list(itertools.islice(entities, _MOST_ENTITIES + 1))
        if not 0 < len(listed) <= _MOST_ENTITIES:
            raise _misuse(name, f"It has more than {_MOST_ENTITIES} values." if listed else "It has no values.")
        self[name] = self._pick(name, listed) if self._pick else listed[0]


class ConfigSpace:
    """The knobs that a template defines when each has its first value."""

    def __init__(self, first: ConfigEntity) -> None:
        self.space_map = first.space_map

    def __len__(self) -> int:
        return math.prod(map(len, self.space_map.values()))

    def get(self, index: int) -> ConfigEntity:
        """The first knob changes fastest."""
        if not 0 <= index < len(self):
            raise IndexError(f"The space has {len(self)} configs, and so none at {index}.")
        config = ConfigEntity()
        for name, entities in self.space_map.items():
            index, position = divmod(index, len(entities))
            config[name] = entities[position]
        return config

    def __repr__(self) -> str:
        knobs = [f"  {name}: {len(entities)} values" for name, entities in self.space_map.items()]
        return "\n".join([f"ConfigSpace (len={len(self)})", *knobs])


def _splits(length: int, factors: Sequence[int], count: int, no_tail: bool) -> Iterator[list[int]]:
    if count <= 1:
        yield [-1]
        return
    for factor in factors:
        if factor <= length and not (no_tail and length % factor):
            yield from ([*outer, factor] for outer in _splits(length // factor, factors, count - 1, no_tail))


def _misuse(name: str, rule: str) -> ArgumentError:
    return ArgumentError(user_origin(f"the knob {name!r}").explain(rule))
