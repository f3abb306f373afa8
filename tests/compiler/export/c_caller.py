"""Calls an exported library as a C program does: through its launcher, with none of kernelgen's runtime."""

import ctypes

import numpy as np

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"


class Array(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("on_device", ctypes.c_bool),
    )


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def describe(values):
    shape = (ctypes.c_int64 * values.ndim)(*values.shape)
    return Array(values.ctypes.data, DTYPES.split().index(values.dtype.name) + 1, values.ndim, shape, False)


def as_argument(value):
    if isinstance(value, np.generic):
        return np.ctypeslib.as_ctypes_type(value.dtype)(value.item())
    if isinstance(value, np.ndarray):
        value = describe(value)
    return ctypes.byref(value) if isinstance(value, Array) else value


class Library:
    def __init__(self, module, folder, name="t"):
        self.path, self._prefix = folder / f"lib{name}.so", name
        # The generated host code must be free of warnings.
        module.export_library(self.path, options=["-Werror"])
        self._handle = ctypes.CDLL(str(self.path))

    def __call__(self, name, *args):
        """Arrays are NumPy's or `Array`s, and scalars are NumPy's."""
        if status := self._handle[f"{self._prefix}_{name}"](*map(as_argument, args)):
            error = self._handle[f"{self._prefix}_error"]
            error.restype = ctypes.c_char_p
            raise Refused(status, error().decode())
