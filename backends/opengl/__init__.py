"""OpenGL's compute shaders, through moderngl and EGL."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._core.extras import install_command
from kernelgen._runtime.devices.backend import Backend, BackendDevice
from kernelgen.errors import DeviceError


class OpenGLBackend(Backend):
    dialect = "opengl"

    def devices(self) -> Sequence[BackendDevice]:
        try:
            from kernelgen.backends.opengl.device import list_devices
        except ImportError as error:
            raise DeviceError(
                f"OpenGL needs moderngl, which did not load ({error}): {install_command('opengl')}"
            ) from None
        return list_devices()


BACKEND = OpenGLBackend()
