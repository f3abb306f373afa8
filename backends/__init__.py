"""What a back end implements. The modules here, one for each kind of device, and the choice among them are private."""

from __future__ import annotations

import functools

from kernelgen._core.target.dispatch import generic_func
from kernelgen._core.target.kinds import DEVICE_TYPES
from kernelgen._core.target.target import Target, TargetLike, completed_by, is_open_to_a_device, run_in_force
from kernelgen._runtime.devices.backend import Backend, BackendDevice, BackendKernel, DeviceInfo
from kernelgen._runtime.devices.device import Device, device
from kernelgen._runtime.devices.drivers import find_backend

__all__ = ["Backend", "BackendDevice", "BackendKernel", "DeviceInfo"]

# The kinds that a build without a target tries. The last is always present.
_BEST_FIRST = ("cuda", "opencl", "c")


@generic_func
def _current_backend() -> Backend:
    return find_backend(Target.current(allow_none=False).kind.device_kind)


for _kind in DEVICE_TYPES:
    _current_backend.register(_kind, functools.partial(find_backend, _kind))


def backend_for(target: Target) -> Backend:
    backend: Backend = run_in_force(target, _current_backend)
    return backend


def resolve_target(target: TargetLike | Device | None, host: TargetLike | None = None) -> Target:
    """The target to build for: the one given, else the one in force, else that of the best device.

    What it leaves unsaid is taken from its device, if that is present.
    """
    if target is None:
        target = Target.current() or next(kind for kind in _BEST_FIRST if device(kind).exist)
    if isinstance(target, Device):
        return Target(target._best_known_target(), host)
    stated = Target(target, host)
    if not is_open_to_a_device(stated) or not device(stated).exist:
        return stated
    return completed_by(stated, device(stated)._target())


def __dir__() -> list[str]:
    return __all__
