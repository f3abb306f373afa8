"""Computes once what neighbouring stores have in common, such as the distance behind three components of a force."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.scoped import inner_facts, with_scoped_bodies
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Extern, Fault, Load, Op, Var, is_op
from kernelgen._core.ir.naming import name_for
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Body, Let, Stmt, Store
from kernelgen._core.ir.walk import always_evaluated, postorder, substitute, with_expressions


def share_between_stores(kernel: Kernel, facts: Facts, simplify: Simplifier) -> Kernel:
    def shared(body: Body, known: Facts) -> Body:
        result: list[Stmt] = []
        for is_plain, run in itertools.groupby(body, lambda stmt: isinstance(stmt, Store | Let)):
            if is_plain:
                result += _shared_in([stmt for stmt in run if isinstance(stmt, Store | Let)], known, simplify)
            else:
                result += [with_scoped_bodies(stmt, inner_facts(stmt, known), shared) for stmt in run]
        return tuple(result)

    return replace(kernel, body=shared(kernel.body, facts))


def _shared_in(run: Sequence[Store | Let], facts: Facts, simplify: Simplifier) -> Sequence[Stmt]:
    reached = [list(postorder([stmt.value], lambda node: node.is_pure)) for stmt in run] if len(run) > 1 else []
    users = collections.Counter(node for nodes in reached for node in nodes)
    common = {node for node, count in users.items() if count > 1 and _is_worth_a_name(node)}
    bound = [stmt.var for stmt in run if isinstance(stmt, Let)]  # a copy of some code may define its variables again
    if not any(isinstance(node, Op) for node in common) or len(set(bound)) < len(bound):
        return run
    common -= _unmovable(run, facts, simplify)
    uses = collections.Counter([*(stmt.value for stmt in run), *(arg for node in users for arg in node.args)])
    result, names = list[Stmt](), dict[Expr, Expr]()
    for stmt, nodes in zip(run, reached, strict=True):
        for node in (node for node in nodes if node in common and uses[node] > 1 and node not in names):
            result.append(Let(variable := Var(name_for(value := substitute(node, names)), node.dtype), value))
            names[node] = variable
        result.append(with_expressions(stmt, functools.partial(substitute, replacements=names)))
    return result


def _unmovable(run: Sequence[Store | Let], facts: Facts, simplify: Simplifier) -> set[Expr]:
    """What the stores change, and what is only safe to evaluate behind its condition."""
    written, values = {stmt.buffer for stmt in run if isinstance(stmt, Store)}, [stmt.value for stmt in run]
    certain, found = set(always_evaluated(values, lambda node: node.is_pure)), set[Expr]()

    def exists(load: Load) -> bool:
        ends = [make.lane(index, lane) for index in load.args for lane in (0, index.dtype.lanes - 1)]
        return all(simplify(make.in_range(end, load.buffer.shape[0]), facts) is make.TRUE for end in ends)

    for node in postorder(values, lambda node: node.is_pure):
        is_unsafe = isinstance(node, Load) and (node.buffer in written or not (node in certain or exists(node)))
        if is_unsafe or isinstance(node, Fault | Extern) or not found.isdisjoint(node.args):
            found.add(node)
    return found


def _is_worth_a_name(node: Expr) -> bool:
    """Later passes read indices and conditions where they stand."""
    return node.dtype.is_float and bool(node.args) and not is_op(node, "broadcast", "lane", "narrow")
