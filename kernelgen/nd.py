"""Arrays in a device's memory."""

from kernelgen._runtime.devices.ndarray import NDArray, array, empty, from_dlpack, view

__all__ = ["NDArray", "array", "empty", "from_dlpack", "view"]
