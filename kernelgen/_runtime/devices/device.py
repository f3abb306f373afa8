"""`Device`, and the functions that name one."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping
from typing import Any, Self

from kernelgen._core.target.kinds import KINDS, device_kinds, device_type, is_device_kind
from kernelgen._core.target.target import Target, capabilities_of, leave_target
from kernelgen._runtime.devices.backend import BackendDevice
from kernelgen._runtime.devices.drivers import open_device
from kernelgen._runtime.devices.faults import Faults
from kernelgen.errors import ArgumentError, DeviceError

_devices: dict[tuple[str, int], Device] = {}


class Device:
    """Names a device, which need not be present. Its driver is started when it is first needed.

    Inside `with device:`, builds and generic functions use its target by default.
    """

    __slots__ = ("_faults", "_id", "_kind")

    _kind: str
    _id: int
    _faults: Faults

    # There is one object for each kind and id, so equality is identity.
    def __new__(cls, kind: str, id: int = 0) -> Device:
        if not isinstance(kind, str) or not is_device_kind(kind):
            raise ArgumentError(f"{kind!r} is not a kind of device. The kinds are {', '.join(device_kinds())}.")
        if not hasattr(id, "__index__") or operator.index(id) < 0:
            raise ArgumentError(f"A device's id is a whole number from 0, not {id!r}.")
        made = super().__new__(cls)
        made._kind, made._id, made._faults = kind, operator.index(id), Faults()
        return _devices.setdefault((kind, made._id), made)

    @property
    def kind(self) -> str:
        """Such as `cuda` or `cpu`."""
        return self._kind

    @property
    def device_id(self) -> int:
        """Its number among the devices of its kind."""
        return self._id

    @property
    def device_type(self) -> int:
        """DLPack's code for this kind."""
        return device_type(self._kind)

    @property
    def exist(self) -> bool:
        """Whether the device can be used. Never raises."""
        try:
            self._driver()
        except DeviceError:
            return False
        return True

    @property
    def device_name(self) -> str:
        """The name that its driver reports."""
        return self._driver().info.name

    @property
    def compute_version(self) -> str:
        """CUDA's compute capability, such as "9.0", or the version of OpenCL."""
        return self._driver().info.compute_version

    @property
    def multi_processor_count(self) -> int:
        """How many multiprocessors, compute units or cores it has."""
        return self._driver().info.multi_processor_count

    @property
    def max_threads_per_block(self) -> int:
        """The most threads that a block may have."""
        return self._target().max_num_threads

    @property
    def max_shared_memory_per_block(self) -> int:
        """The most shared memory that a block may use, in bytes."""
        return capabilities_of(self._target()).max_shared_bytes

    @property
    def warp_size(self) -> int:
        """How many threads run in step."""
        return self._target().thread_warp_size

    def sync(self) -> None:
        """Waits for all queued work. Raises `ArgumentError` if a call of this thread met an index out of range."""
        self._driver().synchronize()
        self._faults.check(self._faults.ended_threads())

    def _driver(self) -> BackendDevice:
        return open_device(self._kind, self._id)

    def _target(self) -> Target:
        return self._driver().info.target

    def _best_known_target(self) -> Target:
        if self.exist:
            return self._target()
        return Target(next((kind.name for kind in KINDS.values() if kind.device_kind == self._kind), self._kind))

    def __enter__(self) -> Self:
        self._best_known_target().__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        leave_target()

    def __reduce__(self) -> tuple[type[Device], tuple[str, int]]:
        return Device, (self._kind, self._id)

    def __repr__(self) -> str:
        return f"{self._kind}({self._id})"


def device(kind_or_target: Device | Target | str | int | Mapping[str, Any], id: int = 0) -> Device:
    """The device named by a kind ("cuda", "cuda:1"), a device type, or a target that runs on it."""
    named = kind_or_target
    if isinstance(named, Device):
        return named
    if isinstance(named, int):
        return Device(next((kind for kind in device_kinds() if device_type(kind) == named), str(named)), id)
    if isinstance(named, str) and named.isprintable() and not set(named) & set(" {"):
        kind, has_index, index = named.partition(":")
        if has_index and not index.isdecimal():
            raise ArgumentError(f'{named!r} is not a device. Write a kind and a number, as in "cuda:1".')
        return Device(KINDS[kind].device_kind if kind in KINDS else kind, int(index) if has_index else id)
    if not isinstance(named, Target | str | Mapping):
        raise ArgumentError(f"{named!r} is not a device. Use one such as kg.opencl(0), its kind, or a target.")
    target = Target(named)
    return Device(target.kind.device_kind, id or target.attrs.get("from_device", 0))


def devices() -> list[Device]:
    """Every device that is present, best first."""
    present: list[Device] = []
    for kind in device_kinds():
        present += itertools.takewhile(lambda found: found.exist, (Device(kind, id) for id in itertools.count()))
    return present


def cpu(id: int = 0) -> Device:
    """The host."""
    return Device("cpu", id)


def cuda(id: int = 0) -> Device:
    """An NVIDIA GPU."""
    return Device("cuda", id)


def opencl(id: int = 0) -> Device:
    """An OpenCL device. Those of all platforms are numbered together, GPUs first."""
    return Device("opencl", id)


def vulkan(id: int = 0) -> Device:
    """A Vulkan device."""
    return Device("vulkan", id)


def opengl(id: int = 0) -> Device:
    """An OpenGL device."""
    return Device("opengl", id)


def rocm(id: int = 0) -> Device:
    """An AMD GPU."""
    return Device("rocm", id)


def metal(id: int = 0) -> Device:
    """An Apple GPU."""
    return Device("metal", id)
