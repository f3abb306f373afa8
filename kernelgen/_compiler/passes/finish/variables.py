"""Tidies scalar variables. A stage that is attached as one element is one, so such stages make chains of copies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kernelgen._core.ir.expr import Buffer, Load
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Allocate, Body, Let, Stmt, Store
from kernelgen._core.ir.walk import relocate, used_buffers, with_bodies, written_buffers

Declarations = dict[Buffer, Allocate]


def merge_copies(kernel: Kernel) -> Kernel:
    """Where `b = a` is all that sets `b`, and `a` is not set again, `b` takes the place of `a` from the start."""

    def merged(body: Body, declared: Declarations) -> Body:
        writes = [(buffer, k) for k, stmt in enumerate(body) for buffer in written_buffers((stmt,))]
        first, last = dict(reversed(writes)), dict(writes)
        moved, copies = dict[Buffer, Buffer](), set[int]()
        for k, stmt in reversed(list(enumerate(body))):
            if isinstance(stmt, Store) and isinstance(stmt.value, Load) and stmt.buffer in declared:
                source, target = stmt.value.buffer, stmt.buffer
                is_final = source in declared and source not in moved and last.get(source, k) < k
                if is_final and first[target] == last[target]:
                    moved[source] = moved.get(target, target)
                    copies.add(k)
        kept = [declared[buffer] for buffer in declared if buffer not in moved]
        rest = [stmt for k, stmt in enumerate(body) if k not in copies and not _is_variable(stmt)]
        return (*kept, *relocate(tuple(rest), moved, lambda *_: ())) if moved else body

    return replace(kernel, body=_where_declared(kernel.body, merged))


def declare_late(kernel: Kernel) -> Kernel:
    """Each variable is declared just before its first use, and one that only hands a value to a `Let` is dropped."""

    def sunk(body: Body, declared: Declarations) -> Body:
        result: list[Stmt] = []
        for k, stmt in enumerate(body):
            match (*result[-2:], stmt):
                case (Allocate(buffer), Store(value=value) as store, Let(var, Load(args=()) as read)) if (
                    buffer is store.buffer is read.buffer and buffer not in used_buffers(body[k + 1 :])
                ):
                    result[-2:] = [Let(var, value)]
                    continue
            used = used_buffers((stmt,)) if declared else ()
            result += [declared.pop(buffer) for buffer in used if buffer in declared]
            result += [] if _is_variable(stmt) else [stmt]
        return tuple(result)

    return replace(kernel, body=_where_declared(kernel.body, sunk))


def _is_variable(stmt: Stmt) -> bool:
    return isinstance(stmt, Allocate) and not stmt.buffer.shape


def _where_declared(body: Body, change: Callable[[Body, Declarations], Body]) -> Body:
    body = tuple(with_bodies(stmt, lambda inner: _where_declared(inner, change)) for stmt in body)
    declared = {stmt.buffer: stmt for stmt in body if isinstance(stmt, Allocate) and _is_variable(stmt)}
    return change(body, declared) if declared else body
