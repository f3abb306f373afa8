"""glslang as a library. The program spends a tenth of a second declaring GLSL's built-ins; this does that only once."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_void_p

from kernelgen.errors import CompileError

# The name that Debian and conda-forge give it, and the Vulkan SDK's on each system.
_FILES = ("libshaderc.so.1", "libshaderc_shared.so.1", "libshaderc_shared.1.dylib", "shaderc_shared.dll")
_VULKAN, _VERSION_1_1, _COMPUTE_SHADER = 0, 1 << 22 | 1 << 12, 2
# The type of each function's result, and then those of its parameters.
_SIGNATURES = {
    "compiler_initialize": (c_void_p,),
    "compile_options_initialize": (c_void_p,),
    "compile_options_set_target_env": (None, c_void_p, c_int, c_uint32),
    "compile_into_spv": (c_void_p, c_void_p, c_char_p, c_size_t, c_int, c_char_p, c_char_p, c_void_p),
    "result_get_compilation_status": (c_int, c_void_p),
    "result_get_error_message": (c_char_p, c_void_p),
    "result_get_bytes": (c_void_p, c_void_p),
    "result_get_length": (c_size_t, c_void_p),
    "result_release": (None, c_void_p),
}


class Shaderc:
    """Several threads may compile at once."""

    def __init__(self, file: str) -> None:
        self.name, self._library = file, ctypes.CDLL(file)
        for name, (result, *parameters) in _SIGNATURES.items():
            function = getattr(self._library, f"shaderc_{name}")
            function.restype, function.argtypes = result, parameters
        self._compiler = self._library.shaderc_compiler_initialize()
        self._options = self._library.shaderc_compile_options_initialize()
        self._library.shaderc_compile_options_set_target_env(self._options, _VULKAN, _VERSION_1_1)

    def compile(self, text: str) -> bytes:
        library, source = self._library, text.encode()
        result = library.shaderc_compile_into_spv(
            self._compiler, source, len(source), _COMPUTE_SHADER, b"kernel.comp", b"main", self._options
        )
        if not result:
            raise MemoryError
        try:
            if library.shaderc_result_get_compilation_status(result):
                log = library.shaderc_result_get_error_message(result).decode(errors="replace")
                raise CompileError(f"{self.name} failed:\n{log}")
            return ctypes.string_at(library.shaderc_result_get_bytes(result), library.shaderc_result_get_length(result))
        finally:
            library.shaderc_result_release(result)


@functools.cache
def load() -> Shaderc | None:
    """None where it is absent or does not load, as Debian 12's does not."""
    root = os.environ.get("VULKAN_SDK")
    folders = [os.path.join(root, "bin" if os.name == "nt" else "lib")] if root else []
    for folder, file in itertools.product([*folders, ""], _FILES):
        with contextlib.suppress(OSError, AttributeError):
            return Shaderc(os.path.join(folder, file))
    return None
