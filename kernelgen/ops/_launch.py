"""Kernels of independent work-items, for what a `te.compute` cannot say.

They use no barrier and no shared memory, so they are right on every target. The current target only decides how
much one work-item does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from kernelgen import te
from kernelgen._core.target.target import Target, capabilities_of
from kernelgen._language.tensor.builder import IRBuilder
from kernelgen.ops._sizes import Shape, Size, ceildiv, product, tidy, unflatten, wide

_THREADS = 128


def is_for_cpu() -> bool:
    target = Target.current()
    return target is not None and not capabilities_of(target).is_gpu


@contextlib.contextmanager
def work_items(ib: IRBuilder, shape: Sequence[Size], is_long: bool = False) -> Iterator[list[Any]]:
    """A kernel with a work-item for each point of `shape`. A CPU shares out those that are long one by one."""
    count, threads = product(shape), 1 if is_long and is_for_cpu() else _THREADS
    block, thread = te.thread_axis("blockIdx.x"), te.thread_axis("threadIdx.x")
    with ib.new_scope():
        ib.scope_attr(block, "thread_extent", tidy(ceildiv(count, threads)))
        ib.scope_attr(thread, "thread_extent", threads)
        item = wide(block) * threads + thread
        with ib.if_scope(item < wide(count)):
            yield unflatten(item, shape)


def kept(ib: IRBuilder, name: str, value: Size) -> Any:
    """Computed once. `ib.let` would spell an expression of indices out again in every subscript of a loop."""
    cell = ib.allocate("int64", 1, name, "local")
    cell[0] = wide(value)
    return ib.let(name, cell[0])


def around(shape: Shape, axis: int) -> tuple[Size, Size, Size]:
    """The number of elements before an axis, along it, and after it."""
    return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])
