"""AMD GPUs, through hip-python. Experimental: it has run on a double of the runtime, and never on a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._core.target.target import Target
from kernelgen._runtime.devices.backend import Backend, BackendDevice
from kernelgen.backends.rocm import compiler
from kernelgen.errors import DeviceError


class RocmBackend(Backend):
    dialect = "hip"

    def devices(self) -> Sequence[BackendDevice]:
        try:
            from kernelgen.backends.rocm.device import list_devices

            return list_devices()
        except DeviceError:
            raise
        except (ImportError, OSError, RuntimeError) as error:  # the binding loads the library at its first call
            raise DeviceError(f"ROCm did not load ({error}). {compiler.advice()}") from None

    def check_compiler(self, target: Target) -> None:
        compiler.hiprtc()

    def compile(self, source: str, target: Target) -> bytes:
        """A code object for the target's `mcpu`."""
        return compiler.compile_code_object(source, target.mcpu)


BACKEND = RocmBackend()
