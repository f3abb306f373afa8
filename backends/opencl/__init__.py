"""OpenCL, through pyopencl."""

from __future__ import annotations

import re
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
        found = list_devices()
        # PoCL's version ends in the processor that it compiles for. Every build fails where its LLVM knows none.
        if devices := [each for each in found if not re.search("pocl.*x86_64.*-generic$", each.handle.version, re.I)]:
            return devices
        if found:
            raise DeviceError(
                "This PoCL is older than the processor, and cannot compile for it. Install another, such as Debian's "
                '(apt install pocl-opencl-icd) or conda-forge\'s, or use the target "c".'
            )
        raise DeviceError(
            "No OpenCL device was found. Install your GPU's OpenCL driver, or PoCL to run on the processor: "
            'apt install pocl-opencl-icd, or without root, pip install "pyopencl[pocl]".'
        )


BACKEND = OpenCLBackend()
