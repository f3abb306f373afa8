"""A small back end in a package of its own. It runs blocks of one thread in turn, on the host."""

import ctypes
import subprocess
import tempfile
from pathlib import Path
from types import MappingProxyType

import numpy as np

import kernelgen as kg
from kernelgen.backends import Backend, BackendDevice, BackendKernel, DeviceInfo
from kernelgen.target import Fragment, MatrixInstruction

FOUR_BYTES = Fragment("int8", values="k1 k2")


class SerialKernel(BackendKernel):
    def __init__(self, function):
        self._function = function

    def launch(self, grid, block, args):
        values = [
            np.ctypeslib.as_ctypes_type(arg.dtype)(arg.item()) if isinstance(arg, np.generic) else arg.ctypes
            for arg in args
        ]
        for index in np.ndindex(*grid):
            self._function((ctypes.c_int * 3)(*index), *values)


class SerialDevice(BackendDevice):
    def __init__(self):
        self.info = DeviceInfo("One thread", "1.0", 1, kg.target.Target("serial"))

    def allocate(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def write(self, memory, source):
        memory[: len(source)] = source

    def read(self, memory, destination):
        destination[:] = memory[: len(destination)]

    def copy(self, destination, source, nbytes):
        destination[:nbytes] = source[:nbytes]

    def synchronize(self):
        """All work is done by the time its call returns."""

    def load(self, source, target):
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernels.so")
            command = ["cc", "-O1", "-shared", "-fPIC", "-x", "c", "-", "-lm", "-o", library]
            done = subprocess.run(command, input=source, capture_output=True, text=True)
            if done.returncode:
                raise kg.CompileError(done.stderr)
            return ctypes.CDLL(str(library))

    def kernel(self, code, kernel):
        return SerialKernel(code[kernel.name])


class SerialBackend(Backend):
    dialect = "serial_backend:serial"
    target_options = MappingProxyType(
        {"max_num_threads": 1, "max_vector_lanes": 1, "supports_half_conversions": False, "supports_dot_bytes": True}
    )
    instructions = (MatrixInstruction("dot_bytes", "dot_bytes", FOUR_BYTES, FOUR_BYTES, Fragment("int32")),)

    def devices(self):
        return [SerialDevice()]


BACKEND = SerialBackend()
