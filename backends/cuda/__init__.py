"""CUDA, through pycuda. Compiling needs neither pycuda nor a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._core.extras import install_command
from kernelgen._core.target.target import Target
from kernelgen._runtime.devices.backend import Backend, BackendDevice
from kernelgen.errors import DeviceError


class CudaBackend(Backend):
    dialect = "cuda"
    compiles_ahead = True

    def devices(self) -> Sequence[BackendDevice]:
        try:
            from kernelgen.backends.cuda.device import list_devices
        except ImportError as error:
            raise DeviceError(
                f"CUDA needs NVIDIA's driver and pycuda, which did not load ({error}). "
                f"Install the driver and the CUDA toolkit, then {install_command('cuda')}"
            ) from None
        return list_devices()

    def check_compiler(self, target: Target) -> str:
        from kernelgen.backends.cuda.compiler import find_compiler

        return find_compiler(target.arch, is_for_this_driver="device_name" in target.attrs).name

    def compile(self, source: str, target: Target) -> bytes:
        """A cubin for the target's `arch`."""
        from kernelgen.backends.cuda.compiler import compile_cubin

        return compile_cubin(source, target.arch)


BACKEND = CudaBackend()
