"""Helpers for the tests of programs that use kernelgen. Only the decorators need pytest."""

from kernelgen.backends.sim.report import AccessProfile, Profile
from kernelgen.testing._compare import assert_allclose
from kernelgen.testing._marks import (
    requires_cuda,
    requires_gpu,
    requires_llvm,
    requires_metal,
    requires_opencl,
    requires_opengl,
    requires_rocm,
    requires_vulkan,
    skip_if_32bit,
    uses_gpu,
)
from kernelgen.testing._profile import profile
from kernelgen.testing._targets import device_enabled, enabled_targets, exclude_targets, parametrize_targets
from kernelgen.testing._verify import verify

__all__ = [
    "AccessProfile",
    "Profile",
    "assert_allclose",
    "device_enabled",
    "enabled_targets",
    "exclude_targets",
    "parametrize_targets",
    "profile",
    "requires_cuda",
    "requires_gpu",
    "requires_llvm",
    "requires_metal",
    "requires_opencl",
    "requires_opengl",
    "requires_rocm",
    "requires_vulkan",
    "skip_if_32bit",
    "uses_gpu",
    "verify",
]
