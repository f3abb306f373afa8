"""The rules that `auto_schedule` applies. Each is a generic function, so a target can be given others.

A rule is called as `rule(s, kernel)` with the target in force, and applies primitives to `s`.
"""

from kernelgen._auto import driver as _driver  # noqa: F401  registers the built-in rules
from kernelgen._auto.dispatch import contraction, elementwise, fused, reduction, schedule_kernel
from kernelgen._auto.kernel import Kernel

__all__ = ["Kernel", "contraction", "elementwise", "fused", "reduction", "schedule_kernel"]
