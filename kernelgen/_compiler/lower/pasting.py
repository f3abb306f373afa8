"""Pastes the kernels that one thread runs into one, and keeps what only that thread needs in its own memory."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from kernelgen._compiler.lower.plain_kernels import PlainKernel
from kernelgen._compiler.lower.steps import Work, uses_of
from kernelgen._core.arith.facts import Facts, negate
from kernelgen._core.arith.scoped import kernel_facts
from kernelgen._core.arith.simplify import Simplifier, guarded, simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Load, int_value
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Allocate, Body, For, If, Stmt, Store, While, is_parallel
from kernelgen._core.ir.walk import (
    allocations,
    inner_statements,
    map_statements,
    mentions,
    relocate,
    statements,
    synchronizes,
    used_buffers,
    written_buffers,
)
from kernelgen._core.origin import without_warnings

# A longer copy is worth spreading over the device.
_MOST_SERIAL_COPY = 2**10
# In elements. A larger array would not stay in registers, so a workspace serves as well.
_MOST_PRIVATE = 64


@dataclass(frozen=True, eq=False, repr=False)
class _PrivateArray(Buffer):
    original: Buffer | None = None


def is_serial(item: Work, facts: Facts, is_one_thread: bool = False) -> bool:
    """Whether it is a kernel for one thread. Where `is_one_thread`, that thread runs the parallel loops too."""
    if not isinstance(item, Kernel) or item.axes or item.bindings:
        return False
    if isinstance(item, PlainKernel) and not is_one_thread:
        return _points(item.body, facts) <= _MOST_SERIAL_COPY
    return is_one_thread or not any(map(is_parallel, statements(item.body)))


def _points(body: Body, facts: Facts) -> float:
    total = 0.0
    for stmt in body:
        extent = make.op("sub", stmt.stop, stmt.start) if isinstance(stmt, For) else make.ONE
        count = max(facts.interval(extent)[1], 1)
        total += count * max(_points(inner_statements(stmt), facts), 1)
    return total


def body_of(kernel: Kernel) -> Body:
    return guarded(kernel.condition, kernel.body)


def joined(work: Sequence[Work], is_one_thread: bool, facts: Facts) -> list[Work]:
    """With one kernel for each run of serial ones."""
    work = [item for item in work if not isinstance(item, Kernel) or (item.body and item.condition is not make.FALSE)]
    result: list[Work] = []
    for is_run, run in itertools.groupby(work, lambda item: is_serial(item, facts, is_one_thread)):
        items = list(run)
        result += [_pasted([each for each in items if isinstance(each, Kernel)], facts)] if is_run else items
    match result:
        # Each thread of a bound inner loop repeats what the outer pass does before it.
        case [Kernel(axes=()) as first, Kernel(axes=(_, *_), bindings=()) as last] if is_one_thread:
            private = uses_of(first).written
            if (
                not synchronizes(last.body)
                and all(not b.shape for b in private)
                and private.isdisjoint(uses_of(last).written)
            ):
                return [replace(_pasted([first, last], facts), axes=last.axes)]
    return result


def _pasted(kernels: Sequence[Kernel], facts: Facts) -> Kernel:
    body: list[Stmt] = []
    for stmt in (stmt for kernel in kernels for stmt in map_statements(body_of(kernel), _in_order)):
        last = body[-1] if body else None
        if isinstance(stmt, If) and isinstance(last, If) and _are_opposite(last, stmt, facts):
            body[-1] = replace(last, otherwise=stmt.body)
        else:
            body.append(stmt)
    labels = {node: name for kernel in kernels for node, name in kernel.labels.items()}
    summary = tuple(formula for kernel in kernels for formula in kernel.summary)
    return Kernel("", (), (), tuple(body), without_warnings(kernels[-1].origin), labels=labels, summary=summary)


def _in_order(stmt: Stmt) -> list[Stmt]:
    return [replace(stmt, kind="serial") if isinstance(stmt, For) and is_parallel(stmt) else stmt]


def _are_opposite(first: If, second: If, facts: Facts) -> bool:
    if first.otherwise or second.otherwise or not first.condition.is_pure:
        return False
    return simplify(negate(first.condition), facts) is simplify(second.condition, facts)


def with_private_arrays(work: Sequence[Work], kept: Collection[Buffer], is_one_thread: bool) -> list[Work]:
    """What one thread writes for itself alone is local. If it has rivals, which `is_one_thread` says, it must be."""
    uses = list(map(uses_of, work))
    users = collections.Counter(buffer for each in uses for buffer in each.all)

    def changed(item: Work, written: Collection[Buffer]) -> Work:
        if type(item) is not Kernel or item.bindings:
            return item
        if not is_one_thread and (item.axes or any(map(is_parallel, statements(item.body)))):
            return item
        own = [b for b in used_buffers(item.body) if b in written and b not in kept and users[b] == 1]
        sizes = {buffer: int_value(make.product(buffer.shape)) for buffer in own}
        own = [b for b, size in sizes.items() if is_one_thread or (size is not None and size <= _MOST_PRIVATE)]
        moved: dict[Buffer, Buffer] = {
            b: _PrivateArray(b.name, b.dtype, b.shape, "local", may_spill=bool(b.shape), original=b) for b in own
        }
        declared = [Allocate(buffer, item.origin) for buffer in moved.values()]
        return replace(item, body=(*declared, *relocate(item.body, moved, lambda _, indices: indices)))

    return [changed(item, each.written) for item, each in zip(work, uses, strict=True)]


def origins_of_private_arrays(kernel: Kernel) -> set[Buffer]:
    arrays = [allocation.buffer for allocation in allocations(kernel.body)]
    return {array.original for array in arrays if isinstance(array, _PrivateArray) and array.original}


def with_scalars_in_registers(kernel: Kernel, facts: Facts) -> Kernel:
    """A scalar that a kernel's loops change, and others read, is written to memory once."""
    if type(kernel) is not Kernel or kernel.bindings:
        return kernel
    body, origin = kernel.body, kernel.origin
    loops = tuple(stmt for stmt in statements(body) if isinstance(stmt, For | While))
    is_alone = not kernel.axes and not any(map(is_parallel, loops))
    for scalar in (b for b in written_buffers(loops) if is_alone and not b.shape and b.scope == "global"):
        own = Buffer(f"{scalar.name}.now", scalar.dtype, (), "local")
        first = next(stmt for stmt in body if scalar in used_buffers((stmt,)))
        is_set = isinstance(first, Store) and first.buffer is scalar and not mentions(first.value, {Load(scalar, ())})
        start = () if is_set else (Store(own, (), Load(scalar, ()), origin),)
        moved = relocate(body, {scalar: own}, lambda _, indices: indices)
        body = (Allocate(own, origin), *start, *moved, Store(scalar, (), Load(own, ()), origin))
    return replace(kernel, body=Simplifier().body(body, kernel_facts(kernel, facts)))
