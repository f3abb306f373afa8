"""The work of a program while it still holds its kernels, which are at last numbered and named."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.ir.program import Binding, Fetch, HostCall, Kernel, Launch, Repeat, Ring, Step
from kernelgen._core.ir.varying import Varying
from kernelgen._core.ir.walk import (
    expressions,
    relocate,
    substitute,
    substitute_in,
    used_buffers,
    variables,
    written_buffers,
)
from kernelgen._core.origin import Origin
from kernelgen._language.tensor.producers import Input


@dataclass(frozen=True)
class HostLoop:
    """A `Repeat` that still holds its kernels."""

    var: Var
    start: Expr
    stop: Expr
    body: Sequence[Work]
    flag: Buffer | None = None
    rings: tuple[Ring, ...] = ()


@dataclass(frozen=True, eq=False)
class Overwrite:
    """Work that changes some tensors, each of which must start with the values of its base. See `storage.py`."""

    bases: Mapping[Buffer, Buffer]
    body: Sequence[Work]
    origin: Origin


Work = Kernel | HostCall | Fetch | HostLoop | Overwrite


class MemoryUses(NamedTuple):
    """The device memory that some work needs, and the part of it that it may write."""

    all: set[Buffer]
    written: set[Buffer]


def uses_of(item: Work) -> MemoryUses:
    """A size that is read from data counts as a read of where it comes from."""
    found = _memory_of(item)
    sizes = [var for var in variables(*host_expressions(item)) if isinstance(var, Varying)]
    return found._replace(all=found.all.union(var.source for var in sizes if var.source))


def _memory_of(item: Work) -> MemoryUses:
    if isinstance(item, Fetch):
        return MemoryUses({item.buffer}, set())
    if isinstance(item, HostCall):
        lent = {arg for arg in item.args if isinstance(arg, Buffer)}
        return MemoryUses(lent, {buffer for buffer in lent if not isinstance(getattr(buffer, "producer", None), Input)})
    if isinstance(item, Kernel):
        sources = {b.param: b.source for b in item.bindings if isinstance(b.source, Buffer)}
        used, written = used_buffers(item.body), written_buffers(item.body)
        return MemoryUses(*({sources.get(b, b) for b in each if b.scope == "global"} for each in (used, written)))
    inner, bases = list(map(_memory_of, item.body)), item.bases if isinstance(item, Overwrite) else {}
    inner += [MemoryUses({item.flag}, set())] if isinstance(item, HostLoop) and item.flag else []
    return MemoryUses(
        {*bases, *bases.values()}.union(*(u.all for u in inner)), set(bases).union(*(u.written for u in inner))
    )


def host_expressions(item: Work) -> list[Expr]:
    """Everything in which a variable may need a value from the host."""
    if isinstance(item, Kernel):
        return [item.condition, *item.grid, *item.block, *expressions(item.body)]
    if isinstance(item, HostCall):
        return [item.condition, *(arg for arg in item.args if isinstance(arg, Expr))]
    inner = [] if isinstance(item, Fetch) else [expr for each in item.body for expr in host_expressions(each)]
    return [item.start, item.stop, *inner] if isinstance(item, HostLoop) else inner


def with_values(item: Work, values: Mapping[Expr, Expr]) -> Work:
    """For work that has been given its memory."""

    def value(expr: Expr) -> Expr:
        return substitute(expr, values)

    if isinstance(item, Kernel):
        axes = tuple(replace(axis, extent=value(axis.extent)) for axis in item.axes)
        return replace(item, axes=axes, body=substitute_in(item.body, values), condition=value(item.condition))
    if isinstance(item, HostCall):
        args = tuple(value(arg) if isinstance(arg, Expr) else arg for arg in item.args)
        return replace(item, args=args, condition=value(item.condition))
    if isinstance(item, HostLoop):
        body = [with_values(inner, values) for inner in item.body]
        return replace(item, start=value(item.start), stop=value(item.stop), body=body)
    return item


def map_kernels(item: Work, change: Callable[[Kernel], Kernel]) -> Work:
    if isinstance(item, Kernel | HostCall | Fetch):
        return change(item) if isinstance(item, Kernel) else item
    return replace(item, body=[map_kernels(inner, change) for inner in item.body])


def relocated(item: Work, moved: Mapping[Buffer, Buffer]) -> Work:
    """With some buffers in the memory of others of their shape. Two pointers to it would break `restrict`."""
    if not moved:
        return item
    if isinstance(item, Fetch):
        return replace(item, buffer=moved.get(item.buffer, item.buffer))
    if isinstance(item, HostLoop):
        rings = tuple(tuple(moved.get(buffer, buffer) for buffer in ring) for ring in item.rings)
        item = replace(item, flag=item.flag and moved.get(item.flag, item.flag), rings=rings)
    if isinstance(item, HostCall):
        return replace(item, args=tuple(moved.get(arg, arg) if isinstance(arg, Buffer) else arg for arg in item.args))
    if isinstance(item, Kernel):
        views = [
            Binding(b.param, moved.get(b.source, b.source)) if isinstance(b.source, Buffer) else b
            for b in item.bindings
        ]
        return replace(item, bindings=tuple(views), body=relocate(item.body, moved, lambda _, indices: indices))
    return replace(item, body=[relocated(inner, moved) for inner in item.body])


def number_kernels(work: Sequence[Work], name: str) -> tuple[tuple[Kernel, ...], tuple[Step, ...]]:
    kernels: list[Kernel] = []

    def step(item: Work) -> Step:
        if isinstance(item, HostLoop):
            return Repeat(item.var, item.start, item.stop, steps(item.body), item.flag, item.rings)
        if isinstance(item, HostCall | Fetch):
            return item
        assert isinstance(item, Kernel)
        kernels.append(item)
        return Launch(len(kernels) - 1)

    def steps(items: Sequence[Work]) -> tuple[Step, ...]:
        return tuple(step(item) for item in items if getattr(item, "condition", None) is not make.FALSE)

    numbered = steps(work)
    names = [f"{name}_kernel_{k}" if len(kernels) > 1 else f"{name}_kernel" for k in range(len(kernels))]
    return tuple(replace(kernel, name=each) for kernel, each in zip(kernels, names, strict=True)), numbered
