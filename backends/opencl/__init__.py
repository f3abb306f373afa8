"""OpenCL, through pyopencl."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._runtime.devices.backend import Backend, BackendDevice
from kernelgen.errors import DeviceError


class OpenCLBackend(Backend):
    dialect = "opencl"

    def devices(self) -> Sequence[BackendDevice]:
        try:
            from kernelgen.backends.opencl.device import list_devices
        except Exception as error:  # importing pyopencl also loads a library and opens a cache folder
            raise DeviceError(f"OpenCL needs pyopencl, which did not load ({error}): pip install pyopencl") from None
        if devices := list_devices():
            return devices
        raise DeviceError(
            "No OpenCL device was found. Install your GPU's OpenCL driver, or PoCL to run on the processor: "
            'apt install pocl-opencl-icd, or without root, pip install "pyopencl[pocl]".'
        )


BACKEND = OpenCLBackend()
