"""Turns each expression from a DAG into statements, with a variable for every shared or long part.

What only one side of a condition may evaluate stays inside that side, which becomes an `if` where
it needs statements of its own. A fault becomes a store to its flag.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import replace

from kernelgen._compiler.passes.functions.formulas import NAMED
from kernelgen._core.dtype import BOOL, HANDLE
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import (
    Buffer,
    Const,
    Expr,
    Extern,
    Fault,
    HelperCall,
    HelperFunction,
    Load,
    Op,
    Var,
    is_op,
    strict_operands,
)
from kernelgen._core.ir.naming import index_names, name_for
from kernelgen._core.ir.operations import COMPARISONS
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Allocate, Body, For, If, Let, Stmt, Store, While
from kernelgen._core.ir.walk import (
    always_evaluated,
    bound_variable,
    expressions,
    map_statements,
    mentions,
    nesting,
    own_expressions,
    postorder,
    solve,
    synchronizes,
    with_bodies,
    with_expressions,
    written_buffers,
)
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.plan import refuse

# In nodes: a longer expression is cut into statements, and a longer side of a choice makes it an `if`,
# and a shorter index is repeated and not named.
_LONG, _LONG_SIDE, _SHORT_INDEX = 48, 20, 7
# C compilers stop at 256 brackets.
_MAX_NESTING = 120
# Later statements use the variables of earlier ones, up to so many. Each looks so many statements ahead.
_MOST_REMEMBERED, _LOOK_AHEAD = 32, 3
_ROUNDED = ("add", "sub", "mul", "div", "neg", "fma", "sqrt")


class Sequencer:
    """One instance serves all the kernels of a source, which then share its helpers."""

    def __init__(self, flags: Buffer, messages: Sequence[str], needs_precise: bool) -> None:
        self._flags, self._messages, self.needs_precise = flags, list(messages), needs_precise
        self._functions: dict[HelperFunction, HelperFunction] = {}

    def kernel(self, kernel: Kernel) -> Kernel:
        body = self._opened(kernel.body, [axis.var for axis in kernel.axes], {}, kernel)
        body = map_statements(body, self._ended_by_faults) if self._messages else body
        if nesting(body) > _MAX_NESTING:
            rule = f"Loops and conditions are nested more than {_MAX_NESTING} deep."
            raise refuse(kernel.origin, rule, "Store some parts of the expression, with compute_root or compute_at.")
        return replace(kernel, body=body)

    def _ended_by_faults(self, loop: Stmt) -> list[Stmt]:
        """A read out of range gives zero, which could keep a loop going for ever."""
        if not isinstance(loop, While) or self._flags not in written_buffers(loop.body) or synchronizes(loop.body):
            return [loop]
        is_sound, origin = Buffer("is_sound", BOOL, (), "local"), loop.origin

        def noted(stmt: Stmt) -> list[Stmt]:
            is_report = isinstance(stmt, Store) and stmt.buffer is self._flags
            return [stmt, Store(is_sound, (), make.FALSE, origin)] if is_report else [stmt]

        ended = While(make.op("and", Load(is_sound, ()), loop.condition), map_statements(loop.body, noted), origin)
        return [Allocate(is_sound, origin), Store(is_sound, (), make.TRUE, origin), ended]

    def report(self, fault: Fault, flag: Sequence[Expr], origin: Origin) -> Store:
        slot = Const(self._messages.index(fault.message), self._flags.dtype)
        return Store(self._flags, (slot,), flag[0] if flag else Const(1, self._flags.dtype), origin)

    def function(self, function: HelperFunction, kernel: Kernel) -> HelperFunction:
        if function not in self._functions:
            statement = _Statement([function.result], {}, self, kernel)
            body = (*self._body(function.body, {}, kernel), *statement.run())
            self._functions[function] = replace(function, body=body, result=statement.values[function.result])
        return self._functions[function]

    def _opened(self, body: Body, counters: Sequence[Var], named: dict[Expr, Expr], kernel: Kernel) -> Body:
        """The body of a fused loop or launch opens with the axes that it stands for."""
        parts = [node for node in kernel.labels if _divided(node) in counters]
        used = set(postorder(expressions(body))) if parts else set()
        lets = [Let(Var(kernel.labels[part], part.dtype), part) for part in parts if part in used]
        return (*lets, *self._body(body, named | {let.value: let.var for let in lets}, kernel))

    def _body(self, body: Body, outer: dict[Expr, Expr], kernel: Kernel) -> Body:
        result: list[Stmt] = []
        named = outer
        for position, stmt in enumerate(body):
            statement = _Statement(own_expressions(stmt), named, self, kernel)
            if isinstance(stmt, While) and _Statement([stmt.condition], named, self, kernel).run():
                result.extend(self._body(_with_flag(stmt), named, kernel))
                continue
            if isinstance(stmt, If):
                statement.share_with(stmt.body)
            if isinstance(stmt, Store):
                statement.update_in_place(stmt)
            if isinstance(stmt, Store | Let):
                statement.share_with_next(body[position + 1 : position + 1 + _LOOK_AHEAD])
            if isinstance(stmt, Let) or (isinstance(stmt, Store) and stmt.buffer.scope == "local"):
                statement.assign_to_variable(stmt.value)
            result.extend(statement.run())
            named, counters = statement.lasting_names(), [stmt.var] if isinstance(stmt, For) else []
            change = functools.partial(self._opened, counters=counters, named=named, kernel=kernel)
            result.append(with_bodies(with_expressions(stmt, statement.values.__getitem__), change))
            # A copy of some code may define its variables again.
            is_stale = (var := bound_variable(stmt)) and any(mentions(node, {var}) for node in named)
            if is_stale or len(named) > len(outer) + _MOST_REMEMBERED:
                named = outer
        return tuple(result)


def _divided(node: Expr) -> Expr | None:
    """What a chain of divisions and remainders by constants starts from."""
    start = node
    while is_op(start, "truncdiv", "truncmod") and isinstance(start.args[1], Const):
        start = start.args[0]
    return None if start is node else start


def _with_flag(loop: While) -> Body:
    """The same loop for a condition that needs statements, which then run before each test."""
    flag = Buffer("goes_on", BOOL, (), "local")
    test = Store(flag, (), loop.condition, loop.origin)
    return Allocate(flag, loop.origin), test, While(Load(flag, ()), (*loop.body, test), loop.origin)


def _parts_to_name(roots: Sequence[Expr], nodes: Iterable[Expr]) -> set[Expr]:
    """Where only variables are precise, all arithmetic on floats must end in one.

    A comparison needs its own, because a compiler makes a branch of `?:`, and that forgets where its test was bound.
    """
    named, inexact = set(), set[Expr]()
    for node in nodes:
        if is_op(node, *COMPARISONS) and node.args[0].dtype.is_float:
            named.add(node)
        elif not node.dtype.is_float:
            named |= inexact.intersection(node.args)
        elif is_op(node, *_ROUNDED) or not inexact.isdisjoint(node.args):
            inexact.add(node)
    return named | inexact.intersection(roots)


def _is_trivial(node: Expr) -> bool:
    inner = node.args[0] if is_op(node, "broadcast", "lane", "cast") else node
    has_no_variable = is_op(node, "ramp", "narrow") or node.dtype == HANDLE  # none can have its type
    return (not inner.args and not isinstance(inner, Extern)) or is_op(node, "lane") or has_no_variable


class _Evaluated:
    """Some expressions that are evaluated together, and the statements that must come before them."""

    def __init__(self, roots: Sequence[Expr]) -> None:
        self.roots = roots
        self.extra: list[Expr] = []
        self.statements: list[Stmt] = []
        self.results: list[Expr] = []


class _Statement:
    """The expressions of one statement. `values` has what each node has become."""

    def __init__(self, roots: Sequence[Expr], named: Mapping[Expr, Expr], sequencer: Sequencer, kernel: Kernel) -> None:
        self._sequencer, self._kernel, self._top = sequencer, kernel, _Evaluated(roots)
        self.values = dict(named)
        self._order = {node: position for position, node in enumerate(postorder(roots, named.__contains__))}
        self._uses = collections.Counter([*roots, *(arg for node in self._order for arg in node.args)])
        self._shared = {node for node in self._order if self._uses[node] > 1}
        self._indices = index_names(self._order)
        self._sizes: dict[Expr, int] = {}
        self._precise = _parts_to_name(roots, self._order) if sequencer.needs_precise else set()

    def assign_to_variable(self, value: Expr) -> None:
        self._precise.discard(value)

    def share_with(self, guarded: Body) -> None:
        """An index that the user named is shared by a guard and what it guards."""
        if labelled := [node for node in self._order if node in self._kernel.labels]:
            self._shared.update(set(postorder(expressions(guarded))).intersection(labelled))

    def share_with_next(self, following: Body) -> None:
        """Integer arithmetic that the next statements repeat is written once."""
        if later := [expr for stmt in following if isinstance(stmt, Store | Let) for expr in own_expressions(stmt)]:
            repeated = set(postorder(later)).intersection(self._reached(self._top.roots))
            common = {n for n in repeated if n.is_pure and n.height > 1 and n.dtype.is_integer and n.dtype.lanes == 1}
            self._shared |= common.difference(*(node.args for node in common))

    def update_in_place(self, store: Store) -> None:
        """The index of `x[i] = x[i] + y` is printed only once, as `x[i] += y`."""
        target = Load(store.buffer, store.indices)
        self._indices |= index_names([target])
        if self._uses[target] == 1 and store.value.args[:1] == (target,):
            self._shared.difference_update(index for index in store.indices if self._uses[index] == 2)

    def lasting_names(self) -> dict[Expr, Expr]:
        return {node: var for node, var in self.values.items() if isinstance(var, Var) and node.is_pure and node.args}

    def run(self) -> Body:
        # A shared part that is harmless to evaluate is named once, and not in each side that uses it.
        harmless = set(self._reached(self._top.roots)) | self.values.keys()
        for node in self._order:
            may_trap = is_op(node, "truncdiv", "truncmod") and not isinstance(node.args[1], Const)
            may_overflow = is_op(node, "add", "sub", "mul", "neg") and node.dtype.kind == "int" and not node.is_pure
            may_harm = may_trap or may_overflow or isinstance(node, Load | Fault | Extern)
            if not may_harm and harmless.issuperset(node.args):
                harmless.add(node)
        self._top.extra = [node for node in self._order if node in harmless and node in self._shared]
        return tuple(solve(self._top, self._evaluate).statements)

    def _reached(self, roots: Sequence[Expr]) -> list[Expr]:
        # What both sides of a choice need may lie below a part that has a name already.
        reached = always_evaluated(roots, lambda node: node in self.values or node not in self._order)
        return sorted(reached, key=self._order.__getitem__)

    def _evaluate(self, region: _Evaluated) -> Generator[_Evaluated, _Evaluated, _Evaluated]:
        nodes = self._reached([*region.extra, *region.roots])
        for node in nodes:
            args = [self.values[arg] for arg in strict_operands(node)]
            sides = []
            for side in node.args[len(args) :]:
                sides.append((yield _Evaluated([side])))
            if isinstance(node, Fault):
                region.statements.append(self._sequencer.report(node, args, self._kernel.origin))
                self.values[node] = make.constant(0, node.dtype)
            elif any(side.statements or self._is_long_side(node, side) for side in sides):
                self.values[node] = self._branch(node, args[0], sides, region)
            else:
                self.values[node] = self._inline_or_name(node, [*args, *(side.results[0] for side in sides)], region)
        region.results = [self.values[root] for root in region.roots]
        if region is not self._top:  # what one side has named is out of scope after it
            for node in nodes:
                del self.values[node]
        return region

    def _is_long_side(self, node: Expr, side: _Evaluated) -> bool:
        return is_op(node, "select") and self._sizes.get(side.results[0], 1) > _LONG_SIDE

    def _inline_or_name(self, node: Expr, args: list[Expr], region: _Evaluated) -> Expr:
        if isinstance(node, Op) and node.name.startswith(NAMED):
            region.statements.append(Let(variable := Var(node.name.removeprefix(NAMED), node.dtype), args[0]))
            return variable
        value = (
            HelperCall(self._sequencer.function(node.function, self._kernel), args)
            if isinstance(node, HelperCall)
            else node.with_args(args)
        )
        # A chain of alternatives reads well at any length, and needs no brackets.
        size = 1 + sum(self._sizes.get(arg, 1) for arg in (args[:2] if is_op(node, "select") else args))
        is_short_index = node in self._indices and size <= _SHORT_INDEX and node not in self._kernel.labels
        is_long = size > _LONG and node not in region.roots and not is_op(node, "pack")
        is_shared = node in self._shared and not is_short_index
        if _is_trivial(value) or not (is_long or is_shared or node in self._precise):
            self._sizes[value] = size
            return value
        variable = Var(self._name(node, value), value.dtype)
        region.statements.append(Let(variable, value))
        return variable

    def _name(self, node: Expr, value: Expr) -> str:
        return self._kernel.labels.get(node) or self._indices.get(node) or name_for(value)

    def _branch(self, node: Expr, condition: Expr, sides: list[_Evaluated], region: _Evaluated) -> Expr:
        origin, last = self._kernel.origin, sides[-1]
        # A chain of alternatives shares one variable, and so stays a flat chain of `else if`.
        inherited = [s for s in last.statements if isinstance(s, Allocate) and Load(s.buffer, ()) is last.results[0]]
        variable = Buffer(self._name(node, node), last.results[0].dtype, (), "local")
        declaration = inherited[0] if inherited else Allocate(variable, origin)
        result = Load(declaration.buffer, ())

        def assign(value: Expr) -> Body:
            return () if value is result else (Store(result.buffer, (), value, origin),)

        bodies = [(*(s for s in side.statements if s is not declaration), *assign(side.results[0])) for side in sides]
        if is_op(node, "and", "or"):
            bodies = [*bodies, assign(make.FALSE)] if is_op(node, "and") else [assign(make.TRUE), *bodies]
        region.statements += [declaration, If(condition, *bodies)]
        return result
