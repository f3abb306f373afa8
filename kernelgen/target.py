"""Targets, presets for common hardware, and dispatch on the current target."""

from kernelgen._core.target.dispatch import generic_func
from kernelgen._core.target.instructions import Fragment, MatrixInstruction
from kernelgen._core.target.presets import adreno, arm_cpu, bifrost, cuda, intel_graphics, mali, rocm
from kernelgen._core.target.target import Target

__all__ = [
    "Fragment",
    "MatrixInstruction",
    "Target",
    "adreno",
    "arm_cpu",
    "bifrost",
    "cuda",
    "generic_func",
    "intel_graphics",
    "mali",
    "rocm",
]
