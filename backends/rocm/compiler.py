"""Compiles HIP to a code object with hiprtc, which needs no GPU. By default it rounds division and roots correctly."""

from __future__ import annotations

import functools
import re
from typing import Any

from kernelgen._core.extras import install_command
from kernelgen.backends._rtc import RuntimeCompiler, compile_once
from kernelgen.errors import CompileError


def advice() -> str:
    return f"Install ROCm, then {install_command('rocm')}"


def compile_code_object(source: str, processor: str, level: int = 3) -> bytes:
    if not re.fullmatch(r"gfx[\w-]+(:\w+[+-])*", processor):
        raise CompileError(f"-mcpu={processor} is not an AMD GPU's architecture, such as gfx90a or gfx1100.")
    # The lanes of a char4 are plain chars, which are unsigned on some hosts.
    return compile_once(hiprtc(), source, [f"--gpu-architecture={processor}", f"-O{level}", "-w", "-fsigned-char"])


class Hiprtc(RuntimeCompiler):
    def _destroy(self, program: Any) -> None:
        super()._destroy(program.createRef())


@functools.cache
def hiprtc() -> Hiprtc:
    try:
        import hip

        found = Hiprtc(hip.hiprtc, "HIPRTC", "Code")
    except (ImportError, OSError, RuntimeError) as error:
        raise CompileError(f"HIP's compiler did not load ({error}). {advice()}") from None
    # The library's own version does not change with every release of ROCm, but the binding's does.
    found.identity += f" {hip.HIP_VERSION}"
    return found
