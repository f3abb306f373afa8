"""Apple's GPUs, through PyObjC. Experimental: it has run on a double of the binding, and never on a Mac."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._core.extras import install_command
from kernelgen._runtime.devices.backend import Backend, BackendDevice
from kernelgen.errors import DeviceError


class MetalBackend(Backend):
    dialect = "metal"

    def devices(self) -> Sequence[BackendDevice]:
        try:
            from kernelgen.backends.metal.device import list_devices
        except ImportError as error:
            raise DeviceError(
                f"Metal needs macOS and PyObjC, which did not load ({error}). On a Mac, {install_command('metal')}"
            ) from None
        if devices := list_devices():
            return devices
        raise DeviceError("Metal found no GPU.")


BACKEND = MetalBackend()
