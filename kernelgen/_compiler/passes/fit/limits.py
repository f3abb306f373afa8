"""Checks a kernel against the target's limits: now where sizes are constant, else at each call."""

from __future__ import annotations

from collections.abc import Iterator

from kernelgen._compiler.passes.fit.storage import choose_spills, local_bytes_limit, size_in_bytes
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import FLOAT64, INT64, UINT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.program import BLOCK_TAGS, GRID_TAGS, Check, Kernel
from kernelgen._core.ir.stmt import Atomic, Barrier, Let
from kernelgen._core.ir.walk import (
    allocations,
    expressions,
    inner_statements,
    mentions,
    own_expressions,
    postorder,
    statements,
    variables,
)
from kernelgen._core.origin import Origin
from kernelgen._core.target.capabilities import Capabilities
from kernelgen._language.schedule.plan import refuse
from kernelgen._language.tensor.wording import listing
from kernelgen.errors import CompileError


def check_launch(kernel: Kernel, facts: Facts, capabilities: Capabilities) -> Iterator[Check]:
    limits = dict(zip(GRID_TAGS + BLOCK_TAGS, capabilities.max_grid + capabilities.max_block, strict=True))
    bounded: list[tuple[Origin, str, Expr, int, str]] = []
    for axis in kernel.axes:
        remedy = "Split the loop, and bind only one part of it."
        if axis.tag in GRID_TAGS[1:] and limits[axis.tag] < limits[GRID_TAGS[0]]:
            remedy = f"Bind the loop to {GRID_TAGS[0]}, or split it."
        bounded.append((axis.origin, f"The extent of {axis.tag} is ", axis.extent, limits[axis.tag], remedy))
    if len(threads := kernel.thread_axes) > 1:
        what = f"The number of threads in a block ({' x '.join(axis.tag for axis in threads)}) is "
        total = make.product(kernel.block)
        bounded.append(
            (threads[-1].origin, what, total, capabilities.max_threads_per_block, "Bind shorter loops to threads.")
        )
    if kernel.dynamic_shared_bytes is not make.ZERO:
        spilled = choose_spills(kernel, capabilities)
        shared = [a for a in allocations(kernel.body) if a.buffer.scope == "shared" and a.buffer not in spilled]
        static = sum(int(size_in_bytes(a.buffer)) for a in shared if not a.buffer.is_dynamic)
        total, limit = make.op("add", kernel.dynamic_shared_bytes, static), capabilities.max_dynamic_shared_bytes
        bounded.append(
            (shared[0].origin, "The shared memory of a block, in bytes, is ", total, limit, "Use smaller tiles.")
        )
    for origin, what, value, limit, remedy in bounded:
        condition = simplify(make.op("le", value, limit), facts.assume(kernel.condition))
        excess = f", but the target's limit is {limit}."
        if condition is make.FALSE:
            raise refuse(origin, f"{what}{format_expr(value)}{excess}", remedy)
        # What changes from one step of a loop on the host to the next is left to the driver.
        if condition is not make.TRUE and _is_fixed_for_a_call(condition):
            is_launched = make.all_of(filter(_is_fixed_for_a_call, make.conjuncts(kernel.condition)))
            message = (origin.explain(what), value, f"{excess} {remedy}")
            yield Check(make.op("or", make.op("not", is_launched), condition), message)


def _is_fixed_for_a_call(condition: Expr) -> bool:
    return not any(var.dtype.is_index for var in variables(condition))


def check_memory(kernel: Kernel, capabilities: Capabilities) -> None:
    limits = {"shared": capabilities.max_shared_bytes, "local": local_bytes_limit(kernel, capabilities)}
    for scope, limit in limits.items():
        declared = sorted(
            (a for a in allocations(kernel.body) if a.buffer.scope == scope and not a.buffer.is_dynamic),
            key=lambda a: -size_in_bytes(a.buffer),
        )
        # Each array may be padded, so that the next one is aligned for vectors.
        alignment = capabilities.vector_bytes if scope == "shared" else 1
        total = sum(-(-size_in_bytes(allocation.buffer) // alignment) * alignment for allocation in declared)
        if total > limit:
            parts = listing([f"{a.buffer.name} takes {size_in_bytes(a.buffer)}" for a in declared[:3]], "and")
            owner = "block" if scope == "shared" else "thread"
            raise refuse(
                declared[0].origin,
                f"Each {owner} needs {total} bytes of {scope} memory, but the target's limit is {limit}: {parts}.",
                'Use smaller tiles, attach the stage at a loop further in, or give it the scope "global".',
            )


def check_types(kernel: Kernel, capabilities: Capabilities) -> None:
    optional = {FLOAT64: capabilities.has_float64, INT64: capabilities.has_int64, UINT64: capabilities.has_int64}
    nodes = () if all(optional.values()) else postorder(expressions(kernel.body))
    lacking = [str(node.dtype.part.scalar) for node in nodes if not optional.get(node.dtype.part.scalar, True)]
    if not capabilities.has_int64_atomics:
        atomics = [stmt.value.dtype for stmt in statements(kernel.body) if isinstance(stmt, Atomic)]
        lacking += [f"atomic operations on {dtype}" for dtype in atomics if dtype.part.bits == 64]
    if lacking:
        raise CompileError(kernel.origin.explain(f"This kernel uses {lacking[0]}, which the target does not have."))


def check_barriers(kernel: Kernel) -> None:
    """Refuses a barrier in imperative code under a test of the thread index, which would hang a device."""
    varying: set[Expr] = {axis.var for axis in kernel.thread_axes}
    for stmt in statements(kernel.body) if kernel.is_imperative else ():
        if not any(mentions(expr, varying) for expr in own_expressions(stmt)):
            continue
        if isinstance(stmt, Let):
            varying.add(stmt.var)
        elif barrier := next((s for s in statements(inner_statements(stmt)) if isinstance(s, Barrier)), None):
            raise refuse(
                barrier.origin,
                "Only some threads of a block would reach this barrier: "
                f"it depends on `{format_expr(own_expressions(stmt)[-1])}`.",
                "Move it out of that condition or loop.",
            )
