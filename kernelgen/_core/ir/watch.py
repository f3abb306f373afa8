"""Lets `explain` see what each pass makes."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from kernelgen._core.ir.program import Kernel

# Called with a pass's title and its result. A kernel has no name until it has been lowered.
watcher: ContextVar[Callable[[str, Kernel], None] | None] = ContextVar("kernelgen_watcher", default=None)


def after(title: str, kernel: Kernel) -> Kernel:
    """Gives the kernel back. What a pass does without this is shown as part of the next."""
    if watch := watcher.get():
        watch(title, kernel)
    return kernel
