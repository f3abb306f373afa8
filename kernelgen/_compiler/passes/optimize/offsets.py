"""Lets a row be read in vectors at an offset that comes from data, as in `best[c - weight[i]]`.

Arithmetic on data may wrap, and so tells nothing of the lanes. Once the offset is a variable that is known to be
modest, it is index arithmetic, whose tests are made once for each vector.
"""

from __future__ import annotations

from dataclasses import replace

from kernelgen._core.arith.exact import as_index
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.scoped import inner_facts, with_scoped_bodies
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.dtype import INDEX, INT32, INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr, Load, Op, Var, is_op
from kernelgen._core.ir.operations import COMPARISONS
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Body, For, If, Let, Stmt
from kernelgen._core.ir.walk import (
    bound_variable,
    expressions,
    loads,
    map_expressions,
    mentions,
    postorder,
    rewrite,
    statements,
    substitute_in,
    written_buffers,
)
from kernelgen._core.target.capabilities import Capabilities

_MODEST = 2**29


def name_offsets(kernel: Kernel, facts: Facts, simplify: Simplifier, capabilities: Capabilities) -> Kernel:
    def changed(body: Body, known: Facts) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, For) and stmt.kind == "vectorized" and (offsets := _offsets(stmt, known)):
                result += _with_names(stmt, offsets, known, simplify)
            else:
                result.append(with_scoped_bodies(stmt, inner_facts(stmt, known), changed))
        return tuple(result)

    return kernel if capabilities.is_gpu else replace(kernel, body=changed(kernel.body, facts))


def _offsets(loop: For, facts: Facts) -> list[Load]:
    """The integers that are added to the loop's variable in an address, and can be read before it starts."""
    indices = [index for read in loads(*expressions(loop.body)) for index in read.args if not index.is_pure]
    sums = [node for node in postorder(indices) if is_op(node, "add", "sub") and node.dtype.is_integer]
    found = [
        read
        for node in sums
        for moving, other in (node.args, node.args[::-1])
        if moving.is_pure and mentions(moving, {loop.var})
        for read in loads(other)
        if read.dtype.is_integer
    ]
    own, written = {loop.var, *filter(None, map(bound_variable, statements(loop.body)))}, written_buffers(loop.body)
    return [
        read
        for read in dict.fromkeys(found)
        if read.buffer not in written and not mentions(read, own)
        if all(
            i.is_pure and facts.proves(make.in_range(i, n)) for i, n in zip(read.args, read.buffer.shape, strict=True)
        )
    ]


def _with_names(loop: For, offsets: list[Load], facts: Facts, simplify: Simplifier) -> Body:
    lets = [Let(Var(f"{read.buffer.name}.value", INT32), make.cast(read, INT32)) for read in offsets]
    names = {let.var for let in lets}
    values: dict[Expr, Expr] = {read: make.cast(let.var, read.dtype) for read, let in zip(offsets, lets, strict=True)}
    tests = [make.op("eq", read, value) for read, value in values.items()]
    tests += [
        make.op(name, make.cast(let.var, INDEX), end)
        for let in lets
        for name, end in (("gt", -_MODEST), ("lt", _MODEST))
    ]

    def exact(node: Expr) -> Expr:
        is_address, is_test = is_op(node, "cast") and node.dtype.is_index, is_op(node, *COMPARISONS)
        if not (is_address or is_test) or node.args[0].dtype != INT64 or not mentions(node, names):
            return node
        if not all(map(_cannot_wrap, postorder(node.args, lambda part: part.dtype.is_index or part.dtype.is_bool))):
            return node
        assert isinstance(node, Op)
        return as_index(node.args[0]) if is_address else make.op(node.name, *map(as_index, node.args))

    fast = map_expressions(substitute_in((loop,), values), lambda expr: rewrite(expr, exact))
    return (*lets, *simplify.body((If(make.all_of(tests), fast, (replace(loop, kind="serial"),)),), facts))


def _cannot_wrap(part: Expr) -> bool:
    """Of a 64-bit sum of positions and 32-bit numbers."""
    if isinstance(part, Var | Const):
        return part.dtype == INT32 or (isinstance(part, Const) and abs(part.value) < _MODEST)
    return part.is_pure and part.dtype == INT64 and is_op(part, "add", "sub", "select", "cast")
