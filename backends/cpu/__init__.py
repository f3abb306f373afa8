"""The host's processor, through its C compiler."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._core.target.target import Target
from kernelgen._runtime.devices.backend import Backend, BackendDevice
from kernelgen.backends.cpu.compiler import find_compiler
from kernelgen.backends.cpu.device import HostDevice


class HostBackend(Backend):
    dialect = "c"
    survives_fork = True

    def devices(self) -> Sequence[BackendDevice]:
        return [HostDevice()]

    def check_compiler(self, target: Target) -> str:
        return find_compiler().version.partition("\n")[0]


BACKEND = HostBackend()
