"""Decorators that skip a test where it cannot run. Each may be written with or without parentheses."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from kernelgen.runtime import enabled

_GPU_KINDS = ("cuda", "opencl", "vulkan", "opengl", "rocm", "metal")


def _skip_if(condition: bool, reason: str) -> Any:
    import pytest

    return pytest.mark.skipif(condition, reason=reason)


def requires(what: str, is_present: Callable[[], bool]) -> Callable[..., Any]:
    def decorator(test: Any = None) -> Any:
        mark = _skip_if(not is_present(), f"needs {what}")
        return mark if test is None else mark(test)

    decorator.__doc__ = f"Skips a test on a machine without {what}."
    return decorator


def _requires_any(what: str, *kinds: str) -> Callable[..., Any]:
    return requires(what, lambda: any(map(enabled, kinds)))


requires_gpu = _requires_any("a GPU or a software device such as PoCL", *_GPU_KINDS)
requires_cuda = _requires_any("a CUDA device", "cuda")
requires_opencl = _requires_any("an OpenCL device", "opencl")
requires_vulkan = _requires_any("a Vulkan device", "vulkan")
requires_opengl = _requires_any("an OpenGL device", "opengl")
requires_rocm = _requires_any("a ROCm device", "rocm")
requires_metal = _requires_any("a Metal device", "metal")
requires_llvm = _requires_any("the llvm target", "llvm")


def uses_gpu(test: Any = None) -> Any:
    """Says that a test uses a GPU if there is one. It runs either way."""
    return uses_gpu if test is None else test


def skip_if_32bit(reason: str = "needs 64-bit addresses") -> Any:
    """A decorator that skips a test where addresses have 32 bits."""
    return _skip_if(sys.maxsize < 2**32, reason)
