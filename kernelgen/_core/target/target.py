"""`Target`, and the target that is in force."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal, Self, TypeVar, overload

from kernelgen._core import hooks
from kernelgen._core.target import instructions, options, processors
from kernelgen._core.target.capabilities import Capabilities
from kernelgen._core.target.kinds import (
    NARROW_FEATURES,
    TargetKind,
    device_type,
    implied_options,
    kind_named,
    kind_names,
)
from kernelgen.errors import ArgumentError

_entered: ContextVar[tuple[Target, ...]] = ContextVar("kernelgen_targets", default=())

Result = TypeVar("Result")


class Target:
    """What to generate code for: a kind, such as `cuda`, and options. Immutable.

    Made from a string (`"cuda -arch=sm_90"`), a dict (`{"kind": "cuda", "arch": "sm_90"}`) or
    another target. Inside `with target:`, builds and generic functions use it by default.
    """

    kind: TargetKind
    host: Target | None
    # Only what was stated, by the user or by a device. `attrs` adds the defaults.
    _options: dict[str, Any]

    def __init__(self, target: TargetLike, host: TargetLike | None = None) -> None:
        if isinstance(target, Target):
            fields = target._fields()
        elif isinstance(target, str):
            fields = options.split(target)
        elif isinstance(target, Mapping):
            fields = dict(target)
        else:
            raise ArgumentError(f'A target is a string such as "opencl", a dict or a Target, not {target!r}.')
        own_host = fields.pop("host", None)
        host = own_host if host is None else host
        kind = kind_named(fields.pop("kind", None))
        vars(self).update(kind=kind, host=None if host is None else Target(host), _options=options.check(fields))

    @staticmethod
    def list_kinds() -> list[str]:
        """The name of every kind of target."""
        return kind_names()

    @staticmethod
    def from_device(device: object) -> Target:
        """The target of a device that is present, with that device's limits as its `attrs`."""
        target: Target = hooks.devices().device(device)._target()  # noqa: SLF001
        return target

    @overload
    @staticmethod
    def current(allow_none: Literal[False]) -> Target: ...
    @overload
    @staticmethod
    def current(allow_none: bool = True) -> Target | None: ...
    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """The target of the innermost `with target:` or `with device:` in this thread or task."""
        if entered := _entered.get():
            return entered[-1]
        if not allow_none:
            raise ArgumentError('No target is in force. Put this call inside `with kg.target.Target("opencl"):`.')
        return None

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """What a generic function looks for, in order."""
        family = [self._options["device"]] if "device" in self._options else []
        return tuple(dict.fromkeys([*self._options.get("keys", ()), *family, *self.kind.default_keys]))

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        """Every option, the defaults of this kind included."""
        attrs = self._unstated | self._options
        attrs.pop("keys", None)
        return MappingProxyType(attrs | {"max_threads_per_block": attrs["max_num_threads"]})

    @cached_property
    def _unstated(self) -> dict[str, Any]:
        return {**self.kind.defaults, **implied_options(self.kind, self._options)}

    @property
    def arch(self) -> str:
        """A GPU's architecture, such as `sm_90`; empty if none is given."""
        return str(self.attrs.get("arch", ""))

    @property
    def mcpu(self) -> str:
        """The processor's name; empty if none is given."""
        return str(self.attrs.get("mcpu", ""))

    @property
    def mattr(self) -> list[str]:
        """The processor's extensions that were named, such as `+neon`."""
        return list(self.attrs.get("mattr", ()))

    @property
    def max_num_threads(self) -> int:
        """The most threads that a block may have."""
        return int(self.attrs["max_num_threads"])

    @property
    def thread_warp_size(self) -> int:
        """How many threads run in step."""
        return int(self.attrs["thread_warp_size"])

    def get_target_device_type(self) -> int:
        """The `device_type` of the devices that run this target."""
        return device_type(self.kind.device_kind)

    def get_kind_attr(self, name: str) -> Any:
        """The value that every target of this kind starts with, or None if there is none."""
        return self.kind.default_keys if name == "default_keys" else self.kind.defaults.get(name)

    @cached_property
    def _capabilities(self) -> Capabilities:
        attrs, threads = self.attrs, self.max_num_threads
        local_bytes, shared_bytes = attrs["max_local_memory_per_thread"], attrs["max_shared_memory_per_block"]
        has_blocks = self.kind.device_kind != "cpu"
        # Shuffles act on the hardware's warp, whatever size the target claims.
        is_true_warp = self.thread_warp_size == self._unstated["thread_warp_size"]
        return Capabilities(
            is_gpu=has_blocks and "gpu" in self.keys and "opencl_cpu" not in self.keys,
            has_blocks=has_blocks,
            has_barriers=attrs.get("supports_barriers", True),
            has_half_conversions=attrs.get(
                "supports_half_conversions", has_blocks or processors.has_half_conversions(attrs)
            ),
            max_threads_per_block=threads,
            max_block=attrs.get("max_block_size", (threads,) * 3),
            max_grid=attrs["max_grid_size"],
            max_shared_bytes=shared_bytes,
            max_dynamic_shared_bytes=attrs.get("max_dynamic_shared_memory_per_block", shared_bytes),
            max_local_bytes_per_thread=local_bytes,
            max_local_bytes_per_block=attrs.get("max_local_memory_per_block", local_bytes * threads),
            max_parameter_bytes=attrs["max_parameter_bytes"],
            max_buffers=attrs.get("max_buffers"),
            max_push_constant_bytes=attrs.get("max_push_constants_size", 0),
            has_pointers=attrs.get("supports_pointers", True),
            has_narrow_memory=all(attrs.get(f"supports_{name}", True) for name in NARROW_FEATURES),
            has_c_library=attrs.get("supports_c_library", True),
            needs_precise=not attrs.get("supports_strict_floats", True),
            has_zero_literals=attrs.get("supports_zero_literals", True),
            unrolls_cheaply=attrs.get("supports_cheap_unrolling", True),
            has_int64=attrs.get("supports_int64", True),
            has_int64_atomics=attrs.get("supports_int64_atomics", True),
            has_all_int64_atomics=attrs.get("supports_int64_extended_atomics", True),
            warp_size=self.thread_warp_size,
            has_warp_shuffle=attrs["supports_warp_shuffle"] and is_true_warp,
            has_float64=attrs["supports_float64"],
            has_float_atomic_add=attrs["supports_float_atomic_add"],
            has_atomic_min_max=attrs["supports_atomic_min_max"],
            has_async_copy=attrs.get("supports_async_copy", False),
            matrix_depth=attrs.get("matrix_depth", 16),
            instructions=tuple(
                each
                for each in instructions.available(self.kind.instructions, attrs)
                if each.threads == 1 or is_true_warp
            ),
            has_vector_arithmetic=attrs["supports_vector_arithmetic"],
            vector_bytes=attrs["vector_bytes"],
            max_vector_lanes=attrs["max_vector_lanes"],
        )

    def _fields(self) -> dict[str, Any]:
        return {"kind": self.kind.name, **self._options, **({"host": self.host} if self.host else {})}

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        leave_target()

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A Target cannot be changed. Make a new one.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Target) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(tuple(self._fields().items()))

    def __reduce__(self) -> tuple[type[Target], tuple[dict[str, Any]]]:
        return Target, (self._fields(),)

    def __str__(self) -> str:
        (_, kind), *rest = self._fields().items()
        return " ".join([kind, *(options.spell(name, value) for name, value in rest)])

    def __repr__(self) -> str:
        return f"Target({str(self)!r})"


TargetLike = Target | str | Mapping[str, Any]


def capabilities_of(target: Target) -> Capabilities:
    """The record that passes and the emitter read."""
    return target._capabilities  # noqa: SLF001


def stated_options(target: Target) -> dict[str, Any]:
    return target._options  # noqa: SLF001


def is_open_to_a_device(target: Target) -> bool:
    """False if the target already describes particular hardware."""
    return not stated_options(target).keys() & {"device", "device_name", "mtriple"}


def completed_by(target: Target, found: Target) -> Target:
    """A target, with what it leaves unsaid taken from a device's, unless their architectures differ."""
    stated, told = stated_options(target), stated_options(found)
    architectures = target.kind.defaults.keys() & {"arch", "mcpu"}
    if any(stated.get(name, found.attrs[name]) != found.attrs[name] for name in architectures):
        return target
    keys = stated.get("keys", ()) + told.get("keys", ())
    return Target(told | target._fields() | ({"keys": keys} if keys else {}))


def run_in_force(target: Target, work: Callable[[], Result]) -> Result:
    """In a copy of the context, where an interrupt cannot leave the target in force."""

    def run() -> Result:
        with target:
            return work()

    return copy_context().run(run)


def leave_target() -> None:
    _entered.set(_entered.get()[:-1])
