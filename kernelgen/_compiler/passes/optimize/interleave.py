"""Where a CPU would scatter the lanes of a few vectors over one run of memory, mixes them in registers instead.

That is how the unrolled positions of a short last axis are stored.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from kernelgen._compiler.passes.optimize.permutes import most_sources, permute
from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var, int_value, is_op
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Body, Let, Stmt, Store
from kernelgen._core.ir.walk import used_buffers, with_bodies
from kernelgen._core.target.capabilities import Capabilities


def interleave_stores(kernel: Kernel, capabilities: Capabilities) -> Kernel:
    return kernel if capabilities.is_gpu else replace(kernel, body=_interleaved(kernel.body))


def _interleaved(body: Body) -> Body:
    result: list[Stmt] = []
    for is_plain, group in itertools.groupby(body, lambda stmt: isinstance(stmt, Store | Let)):
        run = list(group)
        lets = [stmt for stmt in run if isinstance(stmt, Let)]
        stores = [stmt for stmt in run if isinstance(stmt, Store)]
        is_free = (
            stores and len({let.var for let in lets}) == len(lets) and stores[0].buffer not in used_buffers((*lets,))
        )
        vectors = _as_vectors(stores) if is_free else None
        result += [*lets, *vectors] if vectors else run if is_plain else [with_bodies(s, _interleaved) for s in run]
    return tuple(result)


def _as_vectors(stores: Sequence[Store]) -> list[Store] | None:
    first, lanes = stores[0], dict[int | None, Expr]()
    for store in stores:
        is_lane = is_op(store.value, "lane") and isinstance(store.value.args[0], Var)
        if not is_lane or store.buffer is not first.buffer or not store.indices or not store.indices[0].is_pure:
            return None
        lanes[(Poly.of(store.indices[0]) - first.indices[0]).constant] = store.value
    sources = {lane.args[0] for lane in lanes.values()}
    dtype = first.value.args[0].dtype
    is_dense = lanes.keys() == set(range(len(sources) * dtype.lanes)) and all(each.dtype == dtype for each in sources)
    if not is_dense or not 1 < len(sources) <= most_sources(dtype):
        return None
    return [
        replace(
            first,
            indices=(make.ramp((Poly.of(first.indices[0]) + start).expr(), make.ONE, dtype.lanes),),
            value=_mixed([lanes[start + k] for k in range(dtype.lanes)]),
        )
        for start in range(0, len(lanes), dtype.lanes)
    ]


def _mixed(lanes: Sequence[Expr]) -> Expr:
    """One vector of some lanes of others, of which each step takes in one more."""
    result, *others = dict.fromkeys(lane.args[0] for lane in lanes)
    wanted = [(lane.args[0], int_value(lane.args[1]) or 0) for lane in lanes]
    held = [position for _, position in wanted]
    for other in others:
        places = [len(lanes) + at if source is other else old for (source, at), old in zip(wanted, held, strict=True)]
        result, held = permute(result, other, places), list(range(len(lanes)))
    return result
