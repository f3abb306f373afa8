"""Numbers and names the kernels of a program, and lists the steps of a call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var
from kernelgen._core.ir.program import HostCall, Kernel, Launch, Repeat, Step


@dataclass(frozen=True)
class HostLoop:
    """A `Repeat` that still holds its kernels."""

    var: Var
    start: Expr
    stop: Expr
    body: Sequence[Work]


Work = Kernel | HostCall | HostLoop


def number_kernels(work: Sequence[Work], name: str) -> tuple[tuple[Kernel, ...], tuple[Step, ...]]:
    kernels: list[Kernel] = []

    def step(item: Work) -> Step:
        if isinstance(item, HostLoop):
            return Repeat(item.var, item.start, item.stop, steps(item.body))
        if isinstance(item, HostCall):
            return item
        kernels.append(item)
        return Launch(len(kernels) - 1)

    def steps(items: Sequence[Work]) -> tuple[Step, ...]:
        return tuple(step(item) for item in items if isinstance(item, HostLoop) or item.condition is not make.FALSE)

    numbered = steps(work)
    names = [f"{name}_kernel_{k}" if len(kernels) > 1 else f"{name}_kernel" for k in range(len(kernels))]
    return tuple(replace(kernel, name=each) for kernel, each in zip(kernels, names, strict=True)), numbered
