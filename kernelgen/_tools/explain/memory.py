"""The rows of a page's tables: arguments, workspaces, and each kernel's launch and memory."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import Number
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Var, int_value
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.program import Kernel, Program
from kernelgen._core.ir.stmt import PARALLEL_KINDS, For
from kernelgen._core.ir.walk import allocations, statements, variables
from kernelgen._core.target.capabilities import Capabilities
from kernelgen._tools.explain.examples import known_value

Values = Mapping[Var, Number]


class ArrayRow(NamedTuple):
    name: str
    role: str
    type: str
    bytes: str


class LaunchRow(NamedTuple):
    name: str
    line: str
    # What is said of it, by heading.
    facts: dict[str, str]


def arguments(program: Program, values: Values) -> list[ArrayRow]:
    return [
        array(param, "output" if param in program.outputs else "input", values)
        if isinstance(param, Buffer)
        else ArrayRow(param.name, "scalar", str(param.dtype), "")
        for param in program.params
    ]


def array(buffer: Buffer, role: str, values: Values) -> ArrayRow:
    return ArrayRow(buffer.name, role, _type(buffer), total_bytes([buffer], values))


def total_bytes(buffers: Iterable[Buffer], values: Values) -> str:
    sizes = [make.product([*buffer.shape, make.index(buffer.dtype.itemsize)]) for buffer in buffers]
    total = functools.reduce(lambda a, b: make.op("add", a, b), sizes, make.ZERO)
    return _amount(simplify(total, Facts()), values)


def launches(
    program: Program, finished: Sequence[Kernel], capabilities: Capabilities, values: Values
) -> list[LaunchRow]:
    """A stored kernel has no loops, so those are taken from `finished`, if that lists the same kernels."""
    looped = finished if len(finished) == len(program.kernels) else program.kernels
    rows = []
    for kernel, whole in zip(program.kernels, looped, strict=True):
        if capabilities.has_blocks:
            facts = {"Grid": _extents(kernel.grid, values), "Block": _extents(kernel.block, values)}
            facts["Shared memory of a block"] = _allocated(kernel, "shared", values)
            if kernel.dynamic_shared_bytes is not make.ZERO:
                facts["Dynamic shared memory"] = f"{_amount(kernel.dynamic_shared_bytes, values)} bytes"
            facts["Local memory of a thread"] = _allocated(kernel, "local", values)
        else:
            loops = [s for s in statements(whole.body) if isinstance(s, For) and s.kind in PARALLEL_KINDS]
            # A stored kernel has variables of its own, so these go by name.
            known = {var.name: value for var, value in values.items()}
            own = {var: known[var.name] for var in variables(*(s.stop for s in loops)) if var.name in known}
            shown = "; ".join(dict.fromkeys(f"{loop.var.name} < {_amount(loop.stop, own)}" for loop in loops))
            facts = {"Launch": "One call on the host"} | ({"Parallel loops": shown or "None"} if finished else {})
            facts["Local memory of a thread"] = _allocated(kernel, "", values)
        passed = [binding.source.name for binding in kernel.bindings if isinstance(binding.source, Buffer)]
        rows.append(LaunchRow(kernel.name, str(kernel.origin), facts | {"Arrays": ", ".join(passed) or "None"}))
    return rows


def _allocated(kernel: Kernel, scope: str, values: Values) -> str:
    """Of any scope, if none is given. Scalars are left out."""
    found = dict.fromkeys(allocation.buffer for allocation in allocations(kernel.body))
    buffers = [b for b in found if scope in ("", b.scope) and not b.is_dynamic and (b.shape or b.scope == "shared")]
    parts = ", ".join(dict.fromkeys(f"{buffer.name}: {_type(buffer)}" for buffer in buffers))
    return f"{total_bytes(buffers, values)} bytes ({parts})" if buffers else "None"


def _type(buffer: Buffer) -> str:
    return f"{buffer.dtype}[{', '.join(map(format_expr, buffer.shape))}]"


def _extents(extents: Sequence[Expr], values: Values) -> str:
    amounts = [_amount(extent, values) for extent in extents]
    return " \N{MULTIPLICATION SIGN} ".join(f"({each})" if " " in each else each for each in amounts)


def _amount(amount: Expr, values: Values) -> str:
    if (constant := int_value(amount)) is not None:
        return f"{constant:,}"
    value = known_value(amount, values)
    return format_expr(amount) if value is None else f"{format_expr(amount)} = {value:,}"
