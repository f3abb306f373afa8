"""Calls of Vulkan. Importing this file opens the loader.

The package's wrappers take tens of microseconds each, so only its structures and its plain C functions are used.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from kernelgen.errors import DeviceError

__all__ = ["NULL", "Handle", "check", "create", "enumerate_all", "ffi", "lib", "on_release", "pointer", "vk"]

Handle = Any
NULL, pointer = ffi.NULL, ffi.addressof


def check(result: int) -> None:
    if result < 0:
        name = getattr(vk.exception_codes.get(result), "__name__", result)
        raise DeviceError(f"The Vulkan driver failed: {name}.")


def create(kind: str, device: Handle, description: Any) -> Handle:
    """`vkCreate<kind>`."""
    made = ffi.new(f"Vk{kind}*")
    check(getattr(lib, f"vkCreate{kind}")(device, pointer(description), NULL, made))
    return made[0]


def enumerate_all(function: Callable[..., int | None], kind: str, *args: object) -> Any:
    """Asks how many there are, and then for them. The items live only as long as the array."""
    count = ffi.new("uint32_t*")
    check(function(*args, count, NULL) or 0)
    items = ffi.new(f"{kind}[]", count[0])
    check(function(*args, count, items) or 0)
    return items


def on_release(owner: object, destroy: Callable[..., None], device: Handle, handle: Handle) -> None:
    """Queued work keeps the owner alive."""
    weakref.finalize(owner, _destroy, os.getpid(), destroy, device, handle).atexit = False


def _destroy(pid: int, destroy: Callable[..., None], device: Handle, handle: Handle) -> None:
    if os.getpid() == pid:  # a forked child must never call the driver
        destroy(device, handle, NULL)
