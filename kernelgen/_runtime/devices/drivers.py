"""Finds each kind's back end, and lists its devices once per process."""

from __future__ import annotations

import os
from collections.abc import Sequence

from kernelgen._core import hooks, locks
from kernelgen._core.target.entry_points import added_backend
from kernelgen._core.target.kinds import DEVICE_TYPES
from kernelgen._runtime.devices.backend import Backend, BackendDevice
from kernelgen.errors import DeviceError

# For each kind that has been asked for: its devices, or why it has none.
_listed: dict[str, Sequence[BackendDevice] | str] = {}
# The kinds whose driver has been started, and would hang or fail in a forked child.
_bound_to_process: set[str] = set()
# What a child inherited. It is kept, because releasing it would call the parent's driver.
_inherited: list[object] = []
_lock = locks.reentrant_lock()


def find_backend(kind: str) -> Backend:
    if kind not in DEVICE_TYPES:
        if not isinstance(added := added_backend(kind), Backend):
            raise DeviceError(
                f"The entry point of {kind} must name a kernelgen.backends.Backend object, not {added!r}."
            )
        return added
    backend: Backend = hooks.backend(kind).BACKEND
    return backend


def open_device(kind: str, index: int) -> BackendDevice:
    found = _listed.get(kind) or _list(kind)
    if isinstance(found, str):
        raise DeviceError(found)
    if index >= len(found):
        present = ", ".join(f"{kind}({i}) is {device.info.name}" for i, device in enumerate(found))
        raise DeviceError(f"There is no {kind}({index}). On this machine {present}.")
    return found[index]


def _list(kind: str) -> Sequence[BackendDevice] | str:
    with _lock:
        if kind not in _listed:
            try:
                backend = find_backend(kind)
                if not backend.survives_fork:
                    _bound_to_process.add(kind)
                _listed[kind] = backend.devices()
            except DeviceError as error:
                _listed[kind] = str(error)
                _bound_to_process.discard(kind)
        return _listed[kind]


def _disown_devices() -> None:
    for kind in _bound_to_process:
        _inherited.append(_listed.get(kind))
        _listed[kind] = (
            f"This process was forked after its parent had started the {kind} driver, which does not survive a fork. "
            'Start processes with spawn: multiprocessing.get_context("spawn").'
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_devices)
