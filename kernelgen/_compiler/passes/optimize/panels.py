"""Prefetches the panel that a CPU's register tile streams through.

A tile of 512-bit vectors takes several cache lines in each step, and the hardware does not bring them to the first
cache in time. A prefetch past the end of an array does nothing.
"""

from __future__ import annotations

from dataclasses import replace

from kernelgen._compiler.lower.unroll import trip_count
from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import is_op
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Body, For, Prefetch, Stmt, Store
from kernelgen._core.ir.walk import loads, map_statements
from kernelgen._core.target.capabilities import Capabilities

_LINE_BYTES = 64
_STEPS_AHEAD, _LEAST_VECTORS, _LEAST_ROWS = 6, 3, 4


def prefetch_panels(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    if capabilities.is_gpu or capabilities.vector_bytes < _LINE_BYTES:
        return kernel
    return replace(kernel, body=map_statements(kernel.body, _with_prefetches))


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
        index, lanes = Poly.of(load.args[0].args[0]), load.dtype.lanes
        if [index.split(each.var)[0].constant for each in (loop, rows, row)] == [vectors * lanes, 0, lanes]:
            ahead = make.op("add", index.expr(), _STEPS_AHEAD * vectors * lanes)
            prefetches = replace(row, body=(Prefetch(load.buffer, (ahead,), store.origin),))
            return (replace(loop, body=(prefetches, rows)),)
    return (loop,)
