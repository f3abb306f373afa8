"""Cuts the code of a `te.extern` into kernels, and into the loops and calls that the host runs.

A block that gives thread extents is a kernel. What stands between such blocks is a kernel of one
thread, unless it only sets up local values for the one block after it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from kernelgen._compiler.lower.fusable import marked_body
from kernelgen._compiler.lower.steps import HostLoop, Work
from kernelgen._compiler.lower.unroll import mark_register_tiles
from kernelgen._core.arith.exact import exact_comparisons
from kernelgen._core.arith.facts import Facts, negate
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.scoped import kernel_facts
from kernelgen._core.arith.simplify import Simplifier, guarded
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.program import Binding, HostCall, Kernel, LaunchAxis
from kernelgen._core.ir.stmt import Allocate, Body, Compound, Evaluate, For, If, Stmt, Store
from kernelgen._core.ir.walk import (
    allocations,
    bound_variable,
    expressions,
    map_expressions,
    map_statements,
    own_expressions,
    postorder,
    relocate,
    statements,
    substitute_in,
    used_buffers,
    variables,
    with_bodies,
    written_buffers,
)
from kernelgen._core.origin import Origin
from kernelgen._language.tensor.axis import TAG_VARIABLES
from kernelgen._language.tensor.calls import PackedCall
from kernelgen._language.tensor.producers import Imperative
from kernelgen.errors import DefinitionError

_TAGS = {var: tag for tag, var in TAG_VARIABLES.items()}


def lower_extern(op: Imperative, facts: Facts) -> list[Work]:
    body = map_statements(marked_body(op.code.body), _unwrap_scope)
    ranges = {stmt.var: (stmt.start, stmt.stop) for stmt in statements(body) if isinstance(stmt, For)}
    body = map_expressions(body, exact_comparisons(op.views.values(), ranges))
    cutter = _KernelCutter(op, facts)
    return cutter.finish(cutter.cut(body, make.TRUE))


def on_its_tensors(kernel: Kernel, facts: Facts) -> Kernel:
    """Without its flat views, code for one thread can be pasted into a loop's kernel."""
    tensors = {
        b.param: b.source for b in kernel.bindings if isinstance(b.param, Buffer) and isinstance(b.source, Buffer)
    }
    body = relocate(kernel.body, tensors, lambda view, at: make.unflatten(at[0], tensors[view].shape))
    return replace(kernel, bindings=(), body=Simplifier().body(body, kernel_facts(kernel, facts)))


def _unwrap_scope(stmt: Stmt) -> Body:
    return stmt.body if isinstance(stmt, If) and stmt.condition is make.TRUE else (stmt,)


def _is_launch(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind == "bound"


def _is_host_call(stmt: Stmt) -> bool:
    return isinstance(stmt, Evaluate) and isinstance(stmt.expr, PackedCall)


def _needs_host(stmt: Stmt) -> bool:
    return any(_is_launch(inner) or _is_host_call(inner) for inner in statements((stmt,)))


def _kernels(work: Sequence[Work]) -> Iterator[Kernel]:
    for item in work:
        yield from _kernels(item.body) if isinstance(item, HostLoop) else [item] if isinstance(item, Kernel) else []


def check_is_self_contained(body: Body, origin: Origin, outside: Sequence[Var] | None = None) -> None:
    """Refuses what cannot stand inside a kernel; and, if `outside` is given, any variable that is not declared."""
    if any(isinstance(node, PackedCall) for node in postorder(expressions(body))):
        rule = (
            "call_packed runs on the host, so it must be a statement outside thread scopes and data-dependent control."
        )
        raise DefinitionError(origin.explain(rule, "Use call_extern for a C function."))
    if any(map(_is_launch, statements(body))):
        raise DefinitionError(origin.explain("A tensor intrinsic cannot give thread extents. Bind the stage's loops."))
    if outside is not None:
        _check_declared(body, {*outside}, origin)


def _check_declared(body: Body, outside: Collection[Var | Buffer | None], origin: Origin) -> None:
    declared = set(outside)
    for stmt in body:
        used: list[Var | Buffer] = [var for var in variables(*own_expressions(stmt)) if not var.is_from_host]
        used += [buffer for buffer in used_buffers((with_bodies(stmt, lambda _: ()),)) if buffer.scope != "global"]
        if missing := next((item for item in used if item not in declared), None):
            remedy = 'Give it a "thread_extent" with ib.scope_attr.' if missing in _TAGS else "Use it inside its block."
            raise DefinitionError(getattr(stmt, "origin", origin).explain(f"{missing.name} has no value here.", remedy))
        if isinstance(stmt, Compound):
            for inner in (stmt.body, stmt.otherwise if isinstance(stmt, If) else ()):
                _check_declared(inner, {*declared, bound_variable(stmt)}, origin)
        else:
            declared.add(stmt.buffer if isinstance(stmt, Allocate) else bound_variable(stmt))


class _KernelCutter:
    def __init__(self, op: Imperative, facts: Facts) -> None:
        self._op, self._facts, self._simplify = op, facts, Simplifier()
        # What is declared on the host, outside any kernel.
        self._declared: list[Allocate] = []

    def cut(self, body: Body, condition: Expr) -> list[Work]:
        hosted = [stmt for stmt in body if _needs_host(stmt)]
        others = tuple(stmt for stmt in body if not _needs_host(stmt))
        is_setup = all(b.scope == "local" for b in written_buffers(others)) and not any(
            isinstance(s, Evaluate) for s in statements(others)
        )
        if not hosted or (
            hosted == [body[-1]] and _is_launch(body[-1]) and is_setup and not self._uses_declared(others)
        ):
            return [self._kernel(body, condition)] if body else []
        work: list[Work] = []
        run: list[Stmt] = []
        pending = list(body)
        while pending:
            stmt = pending.pop(0)
            if isinstance(stmt, Allocate):
                self._declared.append(stmt)
            elif _needs_host(stmt):
                work += [*self.cut(tuple(run), condition), *self._host_statement(stmt, condition)]
                run = []
            elif (var := bound_variable(stmt)) and not isinstance(stmt, For):
                kept = Buffer(var.name, var.dtype, (make.ONE,), "local")
                self._declared.append(Allocate(kept, self._op.origin))
                run += [stmt, Store(kept, (make.ZERO,), var, self._op.origin)]
                pending = list(substitute_in(tuple(pending), {var: Load(kept, [make.ZERO])}))
            else:
                run.append(stmt)
        return [*work, *self.cut(tuple(run), condition)]

    def _uses_declared(self, body: Body) -> bool:
        return not {allocation.buffer for allocation in self._declared}.isdisjoint(written_buffers(body))

    def _host_statement(self, stmt: Stmt, condition: Expr) -> list[Work]:
        is_decided = all(map(is_invariant, own_expressions(stmt)))
        if (
            isinstance(stmt, Evaluate)
            and isinstance(call := stmt.expr, PackedCall)
            and all(map(is_invariant, call.args))
        ):
            args = [
                call.args[p] if isinstance(p, int) else self._op.views.get(p, p) if isinstance(p, Buffer) else p
                for p in call.pieces
            ]
            return [HostCall(call.name, tuple(args), stmt.origin, condition)]
        if isinstance(stmt, If) and is_decided:
            sides = ((stmt.body, stmt.condition), (stmt.otherwise, negate(stmt.condition)))
            return [item for body, test in sides for item in self.cut(body, make.op("and", condition, test))]
        if isinstance(stmt, For) and is_decided and not _is_launch(stmt):
            step = Var(stmt.var.name, INDEX, is_from_host=True)
            inside = make.all_of([condition, make.op("ge", step, stmt.start), make.op("lt", step, stmt.stop)])
            return [HostLoop(step, stmt.start, stmt.stop, self.cut(substitute_in(stmt.body, {stmt.var: step}), inside))]
        if not _is_launch(stmt):
            rule = "A loop or condition around a kernel or call_packed runs on the host, so it cannot read tensors."
            raise DefinitionError(
                getattr(stmt, "origin", self._op.origin).explain(rule, "Put it inside the kernel, after scope_attr.")
            )
        return [self._kernel((stmt,), condition)]

    def _kernel(self, body: Body, condition: Expr) -> Kernel:
        facts = self._facts.assume(condition)
        axes: dict[Var, LaunchAxis] = {}
        for loop in statements(body):
            if isinstance(loop, For) and _is_launch(loop):
                if not is_invariant(loop.stop):
                    raise DefinitionError(
                        loop.origin.explain("A thread extent may use sizes and scalars, but no tensor or index.")
                    )
                extent = make.op("max", axes[loop.var].extent, loop.stop) if loop.var in axes else loop.stop
                axes[loop.var] = LaunchAxis(_TAGS[loop.var], loop.var, self._simplify(extent, facts), loop.origin)

        def unbind(loop: Stmt) -> Body:
            return (
                guarded(make.op("lt", loop.var, loop.stop), loop.body)
                if isinstance(loop, For) and _is_launch(loop)
                else (loop,)
            )

        launch = tuple(axes[var] for var in _TAGS if var in axes)
        is_launched = make.all_of(
            [condition, *(self._simplify(make.op("gt", axis.extent, 0), facts) for axis in launch)]
        )
        return Kernel("", (), launch, map_statements(body, unbind), self._op.origin, is_launched, is_imperative=True)

    def finish(self, work: list[Work]) -> list[Work]:
        """Gives each kernel what the host declared: in device memory if one thread writes it for others."""
        kernels = list(_kernels(work))
        moved = {}
        for buffer in (allocation.buffer for allocation in self._declared):
            users = [kernel for kernel in kernels if buffer in used_buffers(kernel.body)]
            is_kept = len(users) > 1 or any(isinstance(item, HostLoop) for item in work)
            if is_kept and any(not kernel.axes and buffer in written_buffers(kernel.body) for kernel in users):
                moved[buffer] = Buffer(buffer.name, buffer.dtype, buffer.shape)

        def complete(item: Work) -> Work:
            if isinstance(item, HostLoop):
                return replace(item, body=list(map(complete, item.body)))
            if not isinstance(item, Kernel):
                return item
            used = used_buffers(item.body)
            body = (*(allocation for allocation in self._declared if allocation.buffer in used), *item.body)
            # A global allocation is a workspace, which the program declares.
            workspaces = {a.buffer: a.buffer for a in allocations(body) if a.buffer.scope == "global"}
            known = {*self._op.views, *workspaces}
            if stranger := next((b for b in used if b.scope == "global" and b not in known), None):
                raise DefinitionError(
                    item.origin.explain(f"{stranger.name} is used, but is not among the inputs of this te.extern.")
                )
            body = relocate(body, moved | workspaces, lambda _, indices: indices)
            check_is_self_contained(body, item.origin, [axis.var for axis in item.axes])
            bindings = tuple(Binding(view, tensor) for view, tensor in self._op.views.items())
            body = mark_register_tiles(self._simplify.body(body, kernel_facts(item, self._facts)))
            return replace(item, bindings=bindings, body=body)

        return list(map(complete, work))
