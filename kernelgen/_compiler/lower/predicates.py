"""Checks a store predicate.

A legal one only chooses among threads that hold the same value. The first of those threads stores
it whichever is chosen, so a predicate that passes has no further effect.
"""

from __future__ import annotations

import math

import numpy as np

from kernelgen._compiler.lower.bounds import KernelBounds, StageBounds
from kernelgen._core.arith.facts import Facts
from kernelgen._core.ir import make
from kernelgen._core.ir.evaluate import evaluate_arrays
from kernelgen._core.ir.expr import Expr, Var, int_value
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.walk import substitute, variables
from kernelgen._language.schedule.plan import refuse
from kernelgen._language.tensor.axis import TAG_VARIABLES
from kernelgen._language.tensor.wording import listing

_MAX_ENUMERATED_THREADS = 2**20


def check_store_predicate(stage: StageBounds, kernel: KernelBounds, facts: Facts) -> None:
    if stage.site.plan.store_predicate is None:
        return
    written, origin = stage.site.plan.store_predicate
    launched = {axis.tag: axis for axis in kernel.axes}
    values: dict[Var, Expr] = {
        v: launched[tag].var if tag in launched else make.ZERO for tag, v in TAG_VARIABLES.items()
    }
    values |= {axis.var: position for axis, position in stage.positions.items()} | stage.values
    predicate = substitute(written, values)

    different = {var: extent for var, extent in stage.threads.items() if var not in stage.reduced_threads}
    alike = [axis for axis in kernel.axes if axis.var in kernel.threads and axis.var not in different]
    if kernel.simplify(substitute(predicate, {axis.var: make.ZERO for axis in alike}), facts) is make.TRUE:
        return
    if _some_thread_always_stores(predicate, different, {axis.var: axis.extent for axis in alike}):
        return
    name, tags = stage.site.name, listing([axis.tag for axis in alike], "and")
    raise refuse(
        origin,
        f"`{format_expr(written)}` would leave elements of {name} unwritten: "
        "a predicate may only choose among threads that hold the same value.",
        f"Here those differ in {tags} alone. Remove it: one of them is chosen anyway."
        if tags
        else "Here no two do. Remove it.",
    )


def _some_thread_always_stores(predicate: Expr, different: dict[Var, Expr], alike: dict[Var, Expr]) -> bool:
    extents = {var: int_value(extent) or 0 for var, extent in (different | alike).items()}
    if not predicate.is_pure or not extents.keys() >= set(variables(predicate)):
        return False
    if not 0 < math.prod(extents.values()) <= _MAX_ENUMERATED_THREADS:
        return False
    shape = tuple(extents.values())
    holds = np.broadcast_to(evaluate_arrays(predicate, dict(zip(extents, np.indices(shape), strict=True))), shape)
    return bool(holds.any(axis=tuple(range(len(different), len(shape)))).all())
