"""Targets as people type them."""

from __future__ import annotations

import re

from kernelgen._core.target.target import Target
from kernelgen._runtime.devices.device import device
from kernelgen._tools.cli.outcome import MissingError
from kernelgen.backends import backend_for
from kernelgen.errors import CompileError

HOST = Target("c")


def parse_target(text: str | None) -> Target | None:
    """Also takes a device as `devices` prints it, or as in `opencl:1`, and a kind in any case."""
    if text is None:
        return None
    if not (found := re.fullmatch(r"\s*([\w.-]+)(?::(\d+)|\((\d+)\))?(\s.*)?", text, re.DOTALL)):
        return Target(text)
    kind, number = found[1].lower(), int(found[2] or found[3] or 0)
    kind = {"cpu": "c", "hip": "rocm"}.get(kind, kind)
    options = (found[4] or "").rstrip()
    return Target(f"{kind} -from_device={number}{options}" if number else kind + options)


def require_compiler(target: Target) -> None:
    try:
        backend_for(target).check_compiler(target)
    except CompileError as error:
        raise MissingError(str(error)) from None


def require_device(target: Target) -> None:
    """Refuses before a long build, and not after it."""
    device(target)._driver()
    require_compiler(target)
