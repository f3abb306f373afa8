"""Runs programs that were written for the classic `tvm` package."""

from __future__ import annotations

import sys

from kernelgen._language.tensor.arithmetic import spelling
from kernelgen._runtime.calls.registry import register_func
from kernelgen.compat._contrib import PACKED_FUNCTIONS
from kernelgen.compat._members import MEMBERS
from kernelgen.compat._modules import Alias, publish
from kernelgen.compat._spellings import namespaces
from kernelgen.errors import KernelgenError

__all__ = ["install"]


def install(integer_division: bool = False) -> None:
    """Makes `import tvm` and its submodules resolve to kernelgen, in this process.

    With `integer_division`, `/` on two integers truncates from now on, as the oldest programs expect.
    """
    present = sys.modules.get("tvm")
    if present is None:
        publish(namespaces())
        for owner, members in MEMBERS.items():
            for name, member in members.items():
                setattr(owner, name, member)
        for name, function in PACKED_FUNCTIONS.items():
            register_func(name, function)
    elif not isinstance(present, Alias):
        raise KernelgenError("Another tvm has been imported already. Call kernelgen.compat.install() before that.")
    spelling.slash_truncates |= integer_division


def __dir__() -> list[str]:
    return __all__
