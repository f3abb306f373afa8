"""Makes an automatic schedule again, smaller, while a driver finds one of its compiled kernels too large."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TypeVar

from kernelgen._core.ir.artifact import Artifact
from kernelgen._core.target.target import Target
from kernelgen._runtime.calls.executor import compile_kernels
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.limits import may_exceed_own_limits, smaller_target
from kernelgen.errors import KernelgenError

Built = TypeVar("Built")

_MOST_TRIES = 12


def within_driver_limits(
    built: Built, again: Callable[[Target], Built], artifact_of: Callable[[Built], Artifact], target: Target, on: Device
) -> Built:
    """Where nothing fits, or the source does not compile, the first call says why."""
    if not (on.kind == "opencl" and on.exist):
        return built
    tried = target
    with contextlib.suppress(KernelgenError):
        for _ in range(_MOST_TRIES):
            variant = artifact_of(built).default
            if not any(map(may_exceed_own_limits, variant.program.kernels)):
                break
            code = compile_kernels(variant, target, on)
            loaded = {kernel: on._driver().kernel(code, kernel) for kernel in variant.program.kernels}
            if not (smaller := smaller_target(loaded, tried)):
                break
            built, tried = again(smaller), smaller
    return built
