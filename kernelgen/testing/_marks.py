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


def _requires(what: str, *kinds: str) -> Callable[..., Any]:
    def decorator(test: Any = None) -> Any:
        mark = _skip_if(not any(map(enabled, kinds)), f"needs {what}")
        return mark if test is None else mark(test)

    decorator.__doc__ = f"Skips a test on a machine without {what}."
    return decorator


requires_gpu = _requires("a GPU or a software device such as PoCL", *_GPU_KINDS)
requires_cuda = _requires("a CUDA device", "cuda")
requires_opencl = _requires("an OpenCL device", "opencl")
requires_vulkan = _requires("a Vulkan device", "vulkan")
requires_opengl = _requires("an OpenGL device", "opengl")
requires_rocm = _requires("a ROCm device", "rocm")
requires_metal = _requires("a Metal device", "metal")
requires_llvm = _requires("the llvm target", "llvm")


def uses_gpu(test: Any = None) -> Any:
    """Says that a test uses a GPU if there is one. It runs either way."""
    return uses_gpu if test is None else test


def skip_if_32bit(reason: str = "needs 64-bit addresses") -> Any:
    """A decorator that skips a test where addresses have 32 bits."""
    return _skip_if(sys.maxsize < 2**32, reason)
