"""`custom_op`, which imports PyTorch when it is first used."""

from __future__ import annotations

import functools
from typing import Any

from kernelgen._core.extras import install_command
from kernelgen._jit.function import Jitted
from kernelgen.errors import ArgumentError


def custom_op(jitted: Jitted | None = None, *, name: str | None = None) -> Any:
    """A jitted function as a PyTorch operator, whose backward pass is derived from its definition.

    The result is called as the function is, and works with autograd and under `torch.compile`. The operator is
    `kernelgen::` and the function's name, unless `name` gives another, as "namespace::name".
    """
    if jitted is None:
        return functools.partial(custom_op, name=name)
    if not isinstance(jitted, Jitted):
        raise ArgumentError(f"custom_op takes a jitted function, not {jitted!r}. Apply kg.jit first.")
    try:
        from kernelgen.torch._operator import register
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(f"custom_op needs PyTorch: {install_command('torch')}", name="torch") from None
    return register(jitted, name)
