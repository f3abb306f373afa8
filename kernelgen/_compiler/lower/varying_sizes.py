"""Sizes that change while a call runs: the memory for tensors that have them, and reading them from data."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kernelgen._compiler.lower import pasting
from kernelgen._compiler.lower.steps import Work, host_expressions, map_kernels, relocated, uses_of, with_values
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.ranges import extreme
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.program import Binding, Fetch, Kernel
from kernelgen._core.ir.stmt import Let, Stmt
from kernelgen._core.ir.varying import Varying, is_varying
from kernelgen._core.ir.walk import allocations, expressions, relocate, substitute_in, variables
from kernelgen._core.origin import Origin
from kernelgen.errors import DefinitionError


def values_for(var: Varying, index: Expr) -> dict[Expr, Expr]:
    return {var.index: index, var: make.cast(index, var.dtype)}


def greatest(size: Expr, facts: Facts) -> Expr | None:
    """A bound that holds all through a call."""
    found = extreme(size, 1, lambda part: part.is_pure and not is_varying(part), facts)
    return found and simplify(make.op("max", found, 0))


def bounded(work: Sequence[Work], changing: Collection[Varying], facts: Facts, origin: Origin) -> list[Work]:
    """Gives each tensor whose shape follows one of some variables the memory for its largest shape."""

    def follows(buffer: Buffer) -> bool:
        return any(var in changing for var in variables(*buffer.shape))

    def largest(buffer: Buffer) -> tuple[Expr, ...]:
        shape = [greatest(extent, facts) for extent in buffer.shape]
        if None in shape:
            size = format_expr(buffer.shape[shape.index(None)])
            rule = f"{buffer.name} needs memory, but nothing limits its size {size}."
            raise DefinitionError(origin.explain(rule, "Take the min of that size and a fixed one."))
        return tuple(filter(None, shape))

    # Elements stay side by side, as a schedule has taken them to be.
    used = dict.fromkeys(buffer for item in work for buffer in uses_of(item).all if follows(buffer))
    flat = {buffer: Buffer(buffer.name, buffer.dtype, (make.product(largest(buffer)),)) for buffer in used}

    def moved(kernel: Kernel) -> Kernel:
        own = [*(a.buffer for a in allocations(kernel.body)), *(b.param for b in kernel.bindings)]
        wider = {b: replace(b, shape=largest(b)) for b in own if isinstance(b, Buffer) and follows(b)}
        if not wider and flat.keys().isdisjoint(uses_of(kernel).all):
            return kernel
        views = [Binding(wider.get(b.param, b.param), b.source) for b in kernel.bindings]  # type: ignore[arg-type]
        body = relocate(kernel.body, flat | wider, lambda b, at: [make.flatten(at, b.shape)] if b in flat else at)
        return replace(kernel, bindings=tuple(views), body=body)

    return [relocated(map_kernels(item, moved), flat) for item in work]


def fetched(work: Sequence[Work], copies: Mapping[Varying, Var], is_one_thread: bool, facts: Facts) -> list[Work]:
    """Gives their values to the sizes that some work reads from data.

    A serial kernel reads one itself, into its `copies` variable. For any other work, the host does.
    """
    result: list[Work] = []
    on_host: dict[Expr, Expr] = {}
    for item in work if copies else ():
        if isinstance(item, Kernel) and (is_one_thread or pasting.is_serial(item, facts)):
            result.append(_reading_sizes(item, copies))
            continue
        for var in variables(*host_expressions(item)):
            if isinstance(var, Varying) and var in copies and var.source and var not in on_host:
                ends = [greatest(end, facts) for end in (var.index, make.op("neg", var.index))]
                reach = (
                    make.op("max", *filter(None, ends)) if all(ends) else make.index(int(var.source.dtype.limits[1]))
                )
                result.append(step := Fetch(Var(var.name, INDEX, is_from_host=True), var.source, reach))
                on_host |= values_for(var, step.var)
        result.append(with_values(item, on_host))
    return result if copies else list(work)


def _reading_sizes(kernel: Kernel, copies: Mapping[Varying, Var]) -> Kernel:
    body: list[Stmt] = []
    values: dict[Expr, Expr] = {}
    for stmt in pasting.body_of(kernel):
        for var in variables(*expressions((stmt,))):
            if isinstance(var, Varying) and var in copies and var.source and var not in values:
                body.append(Let(copies[var], Load(var.source, ())))
                values |= values_for(var, make.cast(copies[var], INDEX))
        body.append(stmt)
    return replace(kernel, body=substitute_in(tuple(body), values), condition=make.TRUE)
