"""Prefetches what a CPU's register tile streams through: a panel, or rows of narrow elements.

A tile of 512-bit vectors takes several cache lines in each step, and the hardware does not bring them to the first
cache in time. A line of narrow elements takes so many instructions that the processor has too few lines on their way
from memory. A prefetch past the end of an array does nothing.
"""

from __future__ import annotations

from dataclasses import replace

from kernelgen._compiler.lower.unroll import trip_count
from kernelgen._compiler.passes.fit.storage import size_in_bytes
from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, int_value, is_op
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Body, For, If, Prefetch, Stmt, Store
from kernelgen._core.ir.walk import expressions, loads, map_statements, statements, substitute, variables
from kernelgen._core.target.capabilities import Capabilities

_LINE_BYTES = 64
_STEPS_AHEAD, _LEAST_VECTORS, _LEAST_ROWS = 6, 3, 4
_BYTES_AHEAD, _LEAST_STREAMED_BYTES = 2048, 2**18
# An array of a kernel's own that is no larger stays in the first cache.
_MOST_RESIDENT_BYTES = 2**14


def prefetch_panels(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    if capabilities.is_gpu:
        return kernel
    body = map_statements(kernel.body, _with_rows_ahead)
    has_wide_vectors = capabilities.vector_bytes >= _LINE_BYTES
    return replace(kernel, body=map_statements(body, _with_prefetches) if has_wide_vectors else body)


def _with_rows_ahead(loop: Stmt) -> Body:
    """What else moves along with the rows, such as their scales, is fetched as many steps ahead."""
    if not isinstance(loop, For) or loop.kind != "serial":
        return (loop,)
    tile = [stmt for stmt in statements(loop.body) if isinstance(stmt, For)]
    if not tile or any(each.kind != "unrolled" or each.start is not make.ZERO for each in tile):
        return (loop,)
    read = [load for load in loads(*expressions(loop.body)) if load.buffer.scope == "global" and load.args[0].is_pure]
    starts = {
        load.buffer: load.args[0].args[0] if is_op(load.args[0], "ramp") else load.args[0] for load in reversed(read)
    }

    def stride(buffer: Buffer, along: For) -> int:
        return (Poly.of(starts[buffer]).split(along.var)[0].constant or 0) * buffer.dtype.itemsize

    for buffer in (load.buffer for load in read if load.dtype.lanes > 1 and load.dtype.bits < 32):
        step, rows = stride(buffer, loop), max(tile, key=lambda each: stride(buffer, each))
        is_large = (int_value(buffer.shape[0]) or 0) * buffer.dtype.itemsize >= _LEAST_STREAMED_BYTES
        if is_large and 0 < step <= _LINE_BYTES < stride(buffer, rows) and _is_reduction(loop, rows):
            ahead = {each.var: each.start for each in tile if each.var is not rows.var}
            ahead[loop.var] = make.op("add", loop.var, _BYTES_AHEAD // step)
            moving = [each for each, index in starts.items() if {rows.var, loop.var} <= set(variables(index))]
            prefetches = tuple(Prefetch(each, (substitute(starts[each], ahead),), loop.origin) for each in moving)
            return (replace(loop, body=(replace(rows, body=prefetches, is_tile=False), *loop.body)),)
    return (loop,)


def _is_reduction(loop: For, rows: For) -> bool:
    """Whether it only updates a tile, and defines no variable that an address could need."""
    others = [stmt for stmt in statements(loop.body) if not isinstance(stmt, For | If)]
    return trip_count(rows) is not None and all(isinstance(s, Store) and s.buffer.scope == "local" for s in others)


def _with_prefetches(loop: Stmt) -> Body:
    match loop:
        case For(kind="serial", body=(For(is_tile=True, body=(For(body=(Store() as store,)) as row,)) as rows,)):
            vectors = trip_count(row) or 0
        case _:
            return (loop,)
    if row.kind != "unrolled" or vectors < _LEAST_VECTORS or (trip_count(rows) or 0) < _LEAST_ROWS:
        return (loop,)
    for load in loads(store.value):
        if load.dtype.itemsize != _LINE_BYTES or not is_op(load.args[0], "ramp") or not load.args[0].is_pure:
            continue
        if load.buffer.scope == "local" and size_in_bytes(load.buffer) <= _MOST_RESIDENT_BYTES:
            continue
        index, lanes = Poly.of(load.args[0].args[0]), load.dtype.lanes
        if [index.split(each.var)[0].constant for each in (loop, rows, row)] == [vectors * lanes, 0, lanes]:
            ahead = make.op("add", index.expr(), _STEPS_AHEAD * vectors * lanes)
            prefetches = replace(row, body=(Prefetch(load.buffer, (ahead,), store.origin),))
            return (replace(loop, body=(prefetches, rows)),)
    return (loop,)
