"""An OpenGL device and its kernels."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

from kernelgen._core.ir.program import Kernel
from kernelgen._core.target.target import Target
from kernelgen._runtime.devices.backend import BackendKernel, DeviceInfo, Extents, HostBytes
from kernelgen.backends.glsl.device import ShaderDevice, ShaderKernel
from kernelgen.backends.glsl.mesa import driver_options, is_mesa_software
from kernelgen.backends.glsl.shaders import Shader, shaders_in
from kernelgen.backends.opengl.context import GLContext, integer_limit
from kernelgen.errors import CompileError, DeviceError

_GL_MAX_COMPUTE_SHARED_MEMORY_SIZE = 0x8262
_EXTENSIONS = {"int64": "GL_ARB_gpu_shader_int64", "int64_atomics": "GL_NV_shader_atomic_int64"}
# EGL lists devices that cannot be opened too, so the search ends only after this many failures.
_MOST_FAILURES = 4


def list_devices() -> list[OpenGLDevice]:
    devices, failures = [], list[DeviceError]()
    # Mesa would print a warning for each of those.
    is_silenced = "EGL_LOG_LEVEL" not in os.environ
    os.environ.setdefault("EGL_LOG_LEVEL", "fatal")
    try:
        # With this variable, glcontext opens the same device whichever is asked for.
        for index in [0] if "GLCONTEXT_DEVICE_INDEX" in os.environ else itertools.count():
            try:
                devices.append(OpenGLDevice(GLContext(index)))
            except DeviceError as error:
                failures.append(error)
                if len(failures) == _MOST_FAILURES or "device index" in str(error):
                    break
    finally:
        if is_silenced:
            del os.environ["EGL_LOG_LEVEL"]
    if not devices:
        raise DeviceError(
            f"No device has OpenGL 4.3 through EGL. {failures[0]}. Install your GPU's driver, or llvmpipe to run on "
            "the processor: apt install libegl1 libgl1 libgl1-mesa-dri."
        )
    return sorted(devices, key=lambda device: device.is_software)


class _GLResource:
    """Holds a moderngl object, which its context's thread releases once this is dropped."""

    def __init__(self, context: GLContext, make: Callable[..., Any], *args: object) -> None:
        self.handle = context.call(make, *args)
        context.release_with(self, self.handle)


class OpenGLDevice(ShaderDevice):
    def __init__(self, context: GLContext) -> None:
        self.context = context
        limits, extensions = context.call(lambda: (context.gl.info, context.gl.extensions))
        name = limits["GL_RENDERER"]
        self.is_software = is_mesa_software(name)
        buffers = min(limits["GL_MAX_COMPUTE_SHADER_STORAGE_BLOCKS"], limits["GL_MAX_SHADER_STORAGE_BUFFER_BINDINGS"])
        options = {
            "kind": "opengl",
            "device_name": name,
            "max_num_threads": limits["GL_MAX_COMPUTE_WORK_GROUP_INVOCATIONS"],
            "max_block_size": limits["GL_MAX_COMPUTE_WORK_GROUP_SIZE"],
            "max_grid_size": limits["GL_MAX_COMPUTE_WORK_GROUP_COUNT"],
            "max_shared_memory_per_block": context.call(integer_limit, _GL_MAX_COMPUTE_SHARED_MEMORY_SIZE),
            "max_buffers": min(buffers - is_mesa_software(name), limits["GL_MAX_UNIFORM_BUFFER_BINDINGS"] - 1),
            "max_parameter_bytes": min(limits["GL_MAX_UNIFORM_BLOCK_SIZE"], 65536),
            **driver_options(name),
            **{f"supports_{feature}": extension in extensions for feature, extension in _EXTENSIONS.items()},
        }
        if self.is_software:
            options["num-cores"] = os.cpu_count() or 1
        version = f"{limits['GL_MAJOR_VERSION']}.{limits['GL_MINOR_VERSION']}"
        info = DeviceInfo(name, version, options.get("num-cores", 0), Target(options))
        # moderngl counts bytes in an int.
        super().__init__(info, min(limits["GL_MAX_SHADER_STORAGE_BLOCK_SIZE"] % 2**32, 2**31 - 1) & -4)

    def _allocate(self, nbytes: int) -> _GLResource:
        return _GLResource(self.context, lambda: self.context.gl.buffer(reserve=nbytes, dynamic=True))

    def write(self, memory: _GLResource, source: HostBytes) -> None:
        self.context.call(memory.handle.write, source)

    def _read(self, memory: _GLResource, destination: HostBytes) -> None:
        self.context.call(memory.handle.read_into, destination, destination.size)

    def copy(self, destination: _GLResource, source: _GLResource, nbytes: int) -> None:
        self.context.post(self.context.gl.copy_buffer, destination.handle, source.handle, nbytes)

    def _finish(self) -> None:
        self.context.call(self.context.gl.finish)

    def load(self, source: str, target: Target) -> dict[str, Shader]:
        return shaders_in(source, guards_loops=self.guard is not None)

    def kernel(self, code: dict[str, Shader], kernel: Kernel) -> BackendKernel:
        return OpenGLKernel(self, kernel, code[kernel.name])


class OpenGLKernel(ShaderKernel):
    def __init__(self, device: OpenGLDevice, kernel: Kernel, shader: Shader) -> None:
        super().__init__(device, kernel, shader.is_guarded)
        self._context, self._text = device.context, shader.text
        for feature, extension in _EXTENSIONS.items():
            if f"#extension {extension}" in shader.text and not device.info.target.attrs[f"supports_{feature}"]:
                raise self._refusal(f"the feature {feature} ({extension})", "lacks it")
        # The size of a uniform block is a multiple of 16.
        self._uniforms = device.allocate(self._scalars.size + -self._scalars.size % 16) if self._scalars.size else None

    def _specialise(self, sizes: Extents) -> _GLResource:
        version, rest = self._text.split("\n", 1)
        given = [f"#define GIVEN_{number} {size}" for number, size in enumerate(sizes)]
        return _GLResource(self._context, self._compile, "\n".join([version, *given, "#line 2", rest]))

    def _compile(self, text: str) -> Any:
        try:
            return self._context.gl.compute_shader(text)
        except Exception as error:
            raise CompileError(f"The OpenGL compiler of {self._device_name} failed: {error}") from None

    def _dispatch(self, program: _GLResource, grid: Extents, arrays: Sequence[_GLResource], scalars: bytes) -> None:
        self._context.post(self._run, program, grid, arrays, scalars)

    def _run(self, program: _GLResource, grid: Extents, arrays: Sequence[_GLResource], scalars: bytes) -> None:
        for binding, array in enumerate(arrays):
            array.handle.bind_to_storage_buffer(binding)
        if self._uniforms:
            self._uniforms.handle.write(scalars)
            self._uniforms.handle.bind_to_uniform_block(len(arrays))
        if self._flag:
            self._flag.memory.handle.bind_to_storage_buffer(len(arrays) + 1)
        program.handle.run(*grid)
        self._context.gl.memory_barrier()
