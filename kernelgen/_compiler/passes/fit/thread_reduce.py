"""Expands a reduction across threads, for any number of them.

Threads that are consecutive in a warp first combine through shuffles, where the target has them.
Otherwise they combine in a tree in shared memory. Either way, the scratch space is free again when
the expansion ends, so a loop may run it many times.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from kernelgen._compiler.lower.nest import combine_into
from kernelgen._compiler.passes.fit.launch import linear_index
from kernelgen._core.arith.simplify import guarded
from kernelgen._core.dtype import INT32, UINT16, UINT32
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Op, int_value
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Allocate, Barrier, Body, Stmt, Store, ThreadReduce
from kernelgen._core.ir.walk import map_statements
from kernelgen._core.target.capabilities import Capabilities


def expand_thread_reductions(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    def expand(stmt: Stmt) -> Body:
        return _Expansion(stmt, kernel, capabilities).build() if isinstance(stmt, ThreadReduce) else (stmt,)

    return replace(kernel, body=map_statements(kernel.body, expand))


def _name(accumulator: Buffer, role: str) -> str:
    return f"{accumulator.name.removesuffix('.acc')}.{role}"


def _powers_of_two_below(count: int) -> list[int]:
    return [1 << shift for shift in range((count - 1).bit_length())]


class _Expansion:
    def __init__(self, stmt: ThreadReduce, kernel: Kernel, capabilities: Capabilities) -> None:
        self._stmt, self._capabilities = stmt, capabilities
        axes = [axis for axis in kernel.thread_axes if axis.extent is not make.ONE]
        reduced = [axis for axis in axes if axis.var in stmt.threads]
        # A group is the threads that share one result.
        self._member, self._group_size = linear_index(reduced)
        self._group, self._groups = linear_index([axis for axis in axes if axis not in reduced])
        self._thread, self._threads = linear_index(axes)
        self._is_consecutive = axes[: len(reduced)] == reduced

    def build(self) -> Body:
        group_size, threads = int_value(self._group_size), int_value(self._threads)
        if group_size == 1:
            return ()
        if self._capabilities.has_warp_shuffle and self._is_consecutive and group_size and threads:
            return self._with_shuffles(group_size, threads)
        most = min(self._capabilities.max_threads_per_block, 2**31)
        return self._with_tree(
            group_size or most, threads or (most if self._capabilities.has_blocks else self._threads)
        )

    def _scratch(self, size: Expr | int) -> tuple[list[Buffer], Body]:
        shape = (make.index(size),)
        buffers = [Buffer(_name(b, "partial"), b.dtype, shape, "shared", may_spill=True) for b in self._stmt.buffers]
        return buffers, tuple(Allocate(buffer, self._stmt.origin) for buffer in buffers)

    def _own(self) -> list[Expr]:
        return [Load(buffer, self._stmt.indices) for buffer in self._stmt.buffers]

    def _store(self, buffers: Sequence[Buffer], indices: Sequence[Expr], values: Sequence[Expr]) -> Body:
        return tuple(
            Store(b, tuple(indices), value, self._stmt.origin) for b, value in zip(buffers, values, strict=True)
        )

    def _set_own(self, values: Sequence[Expr]) -> Body:
        return self._store(self._stmt.buffers, self._stmt.indices, values)

    def _add_to_own(self, values: Sequence[Expr]) -> Body:
        stmt = self._stmt
        return combine_into(stmt.combiner, stmt.buffers, stmt.indices, values, stmt.origin)

    def _with_tree(self, most_members: int, most_threads: Expr | int) -> Body:
        stmt, barrier = self._stmt, Barrier(self._stmt.origin)
        scratch, declarations = self._scratch(most_threads)
        # Neighbouring threads get neighbouring slots, which lie in different banks.
        step = make.ONE if self._is_consecutive else self._groups
        first = make.op("mul", self._group, self._group_size) if self._is_consecutive else self._group
        slot = make.op("add", first, make.op("mul", self._member, step))
        body = [*declarations, *self._store(scratch, [slot], self._own()), barrier]
        for stride in reversed(_powers_of_two_below(most_members)):
            has_partner = make.op("lt", self._member, make.op("min", make.op("sub", self._group_size, stride), stride))
            partners = [Load(buffer, [make.op("add", slot, make.op("mul", step, stride))]) for buffer in scratch]
            body += [
                *guarded(has_partner, combine_into(stmt.combiner, scratch, [slot], partners, stmt.origin)),
                barrier,
            ]
        return (*body, *self._set_own([Load(buffer, [first]) for buffer in scratch]), barrier)

    def _with_shuffles(self, group_size: int, threads: int) -> Body:
        """The first thread of a group in each warp ends up with the total of that part of the group."""
        warp, origin = self._capabilities.warp_size, self._stmt.origin
        lane = make.op("floormod", self._thread, warp)
        is_in_last_warp = make.op("ge", self._thread, threads - threads % warp)
        mask = make.select(is_in_last_warp, make.constant((1 << threads % warp) - 1, UINT32), make.constant(-1, UINT32))
        others = [Buffer(_name(buffer, "other"), buffer.dtype, (), "local") for buffer in self._stmt.buffers]
        body: list[Stmt] = [Allocate(buffer, origin) for buffer in others]
        # In a part that starts a warp and is a power of two long, stray lanes never reach the first.
        is_aligned = group_size % warp == 0 or warp % group_size == 0
        distances = _powers_of_two_below(min(group_size, warp))
        for distance in distances:
            has_partner = make.op(
                "and", make.op("lt", lane, warp - distance), make.op("lt", self._member, group_size - distance)
            )
            body += self._store(
                others, (), [_shuffled("shuffle_down", mask, own, make.index(distance)) for own in self._own()]
            )
            body += guarded(make.TRUE if is_aligned else has_partner, self._add_to_own([Load(b, ()) for b in others]))
        if warp % group_size == 0 or threads <= warp:
            leader = make.op("sub", lane, self._member)
            return (*body, *self._set_own([_shuffled("shuffle", mask, own, leader) for own in self._own()]))
        return (*body, *self._join_warps(group_size, threads, lane))

    def _join_warps(self, group_size: int, threads: int, lane: Expr) -> Body:
        warp, barrier = self._capabilities.warp_size, Barrier(self._stmt.origin)
        most_parts = max((start % warp + group_size - 1) // warp + 1 for start in range(0, threads, group_size))
        scratch, declarations = self._scratch(threads // group_size * most_parts)
        start = make.op("mul", self._group, group_size)

        def part_of(thread: Expr) -> Expr:
            return make.op("sub", make.op("floordiv", thread, warp), make.op("floordiv", start, warp))

        def slot(part: Expr | int) -> list[Expr]:
            return [make.op("add", make.op("mul", self._group, most_parts), part)]

        leads = (
            make.op("eq", lane, 0) if group_size % warp == 0 else make.op("eq", make.op("min", lane, self._member), 0)
        )
        body = [*declarations, *guarded(leads, self._store(scratch, slot(part_of(self._thread)), self._own())), barrier]
        body += self._set_own([Load(buffer, slot(0)) for buffer in scratch])
        for part in range(1, most_parts):
            exists = make.op("ge", part_of(make.op("add", start, group_size - 1)), part)
            body += guarded(exists, self._add_to_own([Load(buffer, slot(part)) for buffer in scratch]))
        return (*body, barrier)


def _shuffled(name: str, mask: Expr, value: Expr, where: Expr) -> Expr:
    """Shuffles move 32 or 64 bits, so a narrower value travels in an int32."""
    dtype = value.dtype
    if dtype.bits >= 32:
        return Op(name, dtype, mask, value, make.cast(where, INT32))
    bits = make.reinterpret(value, UINT16.with_lanes(dtype.lanes)) if dtype.is_float else value
    moved = make.cast(_shuffled(name, mask, make.cast(bits, INT32), where), bits.dtype)
    return make.reinterpret(moved, dtype)
