"""Vendors' libraries: what a plug-in provides, how it is found, and which version of its interface is used."""

from __future__ import annotations

import importlib
import importlib.metadata
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen.errors import ArgumentError, DeviceError

# A region as JSON data. docs/offload.md lists its keys.
Description = Mapping[str, Any]

_ENTRY_POINTS = "kernelgen.libraries"
_SHIPPED = {"clblast": "kernelgen.graph._offload.clblast"}
_registered: dict[str, Plugin] = {}


@dataclass(frozen=True)
class Pattern:
    """An operator, such as "conv2d" or "dense", and what the library can apply to its result in the same call."""

    operator: str
    bias: bool = False
    activations: Collection[str] = ()
    # The oldest version of the interface that has all of it.
    since: int = 1
    accepts: Callable[[Description], bool] = lambda region: True


class Plugin(ABC):
    """A library. Partitioning and building use only the attributes, so they work where it is not installed."""

    name: str
    # The kind of device that it runs on, such as "opencl".
    device_kind: str
    # Those of the library's interface that this plug-in can speak.
    versions: Collection[int]
    # Tried in order.
    patterns: Sequence[Pattern]

    @abstractmethod
    def installed_versions(self, device: Device) -> Collection[int]:
        """Those that the library on this machine offers for a device. Empty if it is absent."""

    @abstractmethod
    def prepare(
        self, region: Description, inputs: Sequence[NDArray], output: NDArray, version: int
    ) -> Callable[[], object]:
        """A function that queues the region's work on these arrays. It is made again when they change."""


def register(plugin: Plugin) -> Plugin:
    """Makes a plug-in known by its name in this process, in place of any other of that name."""
    if not isinstance(plugin, Plugin):
        raise ArgumentError(f"A library's plug-in is an instance of graph.offload.Plugin, not {plugin!r}.")
    if missing := [name for name in ("name", "device_kind", "versions", "patterns") if not hasattr(plugin, name)]:
        raise ArgumentError(f"The plug-in {type(plugin).__name__} has no {', '.join(missing)}.")
    _registered[plugin.name.strip().lower()] = plugin
    return plugin


def find_plugin(library: str | Plugin) -> Plugin:
    if not isinstance(library, str):
        return register(library)
    if (name := library.strip().lower()) in _registered:
        return _registered[name]
    if name in _SHIPPED:
        return register(importlib.import_module(_SHIPPED[name]).PLUGIN)
    installed = {point.name.lower(): point for point in importlib.metadata.entry_points(group=_ENTRY_POINTS)}
    if name in installed:
        return register(installed[name].load())
    known = ", ".join(sorted({*_registered, *_SHIPPED, *installed}))
    raise ArgumentError(
        f"There is no plug-in for the library {library!r}; there are ones for {known}. "
        "Install its package, or pass it to graph.offload.register."
    )


class OpenPlugin(NamedTuple):
    plugin: Plugin
    version: int

    def prepare(self, region: Description, inputs: Sequence[NDArray], output: NDArray) -> Callable[[], object]:
        return self.plugin.prepare(region, inputs, output, self.version)


def open_plugin(name: str, needed: int, device: Device) -> OpenPlugin:
    """With the newest version that the model, the plug-in and the installed library all allow."""
    plugin = find_plugin(name)
    found, spoken = sorted(plugin.installed_versions(device)), sorted(plugin.versions)
    if common := [version for version in found if version in spoken and version >= needed]:
        return OpenPlugin(plugin, common[-1])
    offered = f"offers {', '.join(map(str, found))}" if found else "was not found"
    raise DeviceError(
        f"The model needs version {needed} or later of the interface of {name}. On {device} the library {offered}, "
        f"and its plug-in speaks {', '.join(map(str, spoken))}. Install a version that suits, "
        "or build the model without partition_for."
    )


def queue_of(device: Device) -> Any:
    """The `pyopencl.CommandQueue` on which kernels for an OpenCL device are queued, in order."""
    if device.kind != "opencl":
        raise ArgumentError(f"Only an OpenCL device has a queue to share, and not {device}.")
    return device._driver().queue  # type: ignore[attr-defined]


def memory_of(array: NDArray) -> Any:
    """The array's own memory: a `pyopencl.Buffer`, a CUDA allocation, or on the host a NumPy array."""
    return np.asarray(array, copy=False) if array.device.kind == "cpu" else array._memory
