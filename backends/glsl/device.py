"""A device that runs compute shaders, and a kernel on it, as far as they do not depend on the API."""

from __future__ import annotations

import struct
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from kernelgen._core.cache import MemoryCache
from kernelgen._core.ir.program import GRID_TAGS, Kernel
from kernelgen._core.ir.signature import shader_bindings
from kernelgen._core.target.target import capabilities_of
from kernelgen._runtime.devices.backend import BackendDevice, BackendKernel, DeviceInfo, Extents, HostBytes, Memory
from kernelgen.backends.glsl.loop_guard import FLAG_BYTES, Flag, LoopGuard
from kernelgen.backends.glsl.mesa import is_mesa_software
from kernelgen.errors import DeviceError

_SCALAR_FORMATS = {"int32": "i", "uint32": "I", "int64": "q", "uint64": "Q", "float32": "f", "float64": "d"}


class ShaderDevice(BackendDevice):
    def __init__(self, info: DeviceInfo, largest_buffer: int) -> None:
        self.info, self._largest_buffer = info, largest_buffer
        self.guard = LoopGuard(info.name, self._read, self.write) if is_mesa_software(info.name) else None

    def allocate(self, nbytes: int) -> Memory:
        if nbytes > self._largest_buffer:
            raise DeviceError(f"The largest buffer that its shaders can use has {self._largest_buffer:,} bytes.")
        # A shader may read the whole word that holds the last byte.
        return self._allocate(nbytes + -nbytes % 4)

    def read(self, memory: Memory, destination: HostBytes) -> None:
        self._read(memory, destination)
        if self.guard:
            self.guard.check()

    def synchronize(self) -> None:
        self._finish()
        if self.guard:
            self.guard.check()

    @abstractmethod
    def _allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def _read(self, memory: Memory, destination: HostBytes) -> None: ...

    @abstractmethod
    def _finish(self) -> None: ...


class ShaderKernel(BackendKernel):
    """A shader is specialised for its block, and for the lengths of its dynamic shared arrays."""

    def __init__(self, device: ShaderDevice, kernel: Kernel, is_guarded: bool) -> None:
        arrays, scalars, _ = shader_bindings(kernel)
        self._origin, self._device_name = kernel.origin, device.info.name
        self._array_count, self._lengths_start = len(arrays), len(arrays) + len(scalars)
        # C aligns these types as a shader's block does.
        self._scalars = struct.Struct("".join(_SCALAR_FORMATS[str(binding.param.dtype)] for binding in scalars))
        self._limits = capabilities_of(device.info.target)
        self._check("arrays", len(arrays), self._limits.max_buffers or 0)
        self._check("bytes of scalars", self._scalars.size, self._limits.max_parameter_bytes)
        self._guard, self._flag = device.guard, None
        if self._guard and is_guarded:
            self._flag = Flag(device.allocate(FLAG_BYTES), kernel.origin)
            self._guard.clear(self._flag)
        self._specialised: MemoryCache[Any] = MemoryCache(capacity=64)
        self._allowed_grid: Extents = ()

    def launch(self, grid: Extents, block: Extents, args: Sequence[Any]) -> None:
        if grid != self._allowed_grid:
            for tag, extent, limit in zip(GRID_TAGS, grid, self._limits.max_grid, strict=True):
                self._check(f"blocks along {tag}", extent, limit)
            self._allowed_grid = grid
        sizes = (*block, *args[self._lengths_start :])
        if (program := self._specialised.get(sizes)) is None:
            for letter, extent, limit in zip("xyz", block, self._limits.max_block, strict=True):
                self._check(f"threads along threadIdx.{letter}", extent, limit)
            program = self._specialised.put(sizes, self._specialise(tuple(map(int, sizes))))
        arrays, scalars = args[: self._array_count], self._scalars.pack(*args[self._array_count : self._lengths_start])
        if self._guard and self._flag:
            self._guard.launch(self._flag, self._dispatch, program, grid, arrays, scalars)
        else:
            self._dispatch(program, grid, arrays, scalars)

    def _check(self, what: str, needed: int, limit: int) -> None:
        if needed > limit:
            raise self._refusal(f"{needed:,} {what}", f"allows {limit:,}")

    def _refusal(self, needed: str, present: str) -> DeviceError:
        rule = f"This needs {needed}, and {self._device_name} {present}."
        return DeviceError(self._origin.explain(rule, "Build for the device itself, with Target.from_device(device)."))

    @abstractmethod
    def _specialise(self, sizes: Extents) -> Any: ...

    @abstractmethod
    def _dispatch(self, program: Any, grid: Extents, arrays: Sequence[Memory], scalars: bytes) -> None: ...
