"""Vulkan, through the `vulkan` package. Compiling needs only shaderc or glslang."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._core.extras import install_command
from kernelgen._core.target.target import Target
from kernelgen._runtime.devices.backend import Backend, BackendDevice
from kernelgen.errors import DeviceError


class VulkanBackend(Backend):
    dialect = "vulkan"
    compiles_ahead = True

    def devices(self) -> Sequence[BackendDevice]:
        try:
            from kernelgen.backends.vulkan.device import list_devices
        except (ImportError, OSError) as error:  # the package opens the loader as it is imported
            raise DeviceError(
                f"Vulkan needs its loader and the vulkan package, which did not load ({error}). "
                f"Install a Vulkan driver (apt install mesa-vulkan-drivers), then {install_command('vulkan')}"
            ) from None
        return list_devices()

    def check_compiler(self, target: Target) -> str:
        from kernelgen.backends.vulkan.compiler import find_compiler

        return find_compiler().name

    def compile(self, source: str, target: Target) -> bytes:
        """A SPIR-V module for each kernel."""
        from kernelgen.backends.vulkan.compiler import bundle, compile_source

        return bundle(compile_source(source, guards_loops=False))


BACKEND = VulkanBackend()
