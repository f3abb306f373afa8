"""Chooses the products that may skip their rounding, by fusing with the one addition that reads them.

The choice is made once, on the definitions, so every copy of a stage has the same value: inlined or recomputed, in a
vector or in its tail. A product is rounded if anything else reads it, or reads one that is written alike, as in
`x * s - (x * s).min()`. So is each side of `a * b - c * d`, which is then zero where the two are equal.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from kernelgen._core.ir.expr import Buffer, Const, Expr, Load, Op, Var, is_op
from kernelgen._core.ir.operations import FUSABLE
from kernelgen._core.ir.stmt import Body
from kernelgen._core.ir.walk import convert, expressions, map_expressions, postorder, rebuild, rewrite
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import IS_SHARED

_MOST_CHOICES = 4


class _StageExpressions:
    """The expressions of one stage. A node's readers are nodes, the position of a value, or None for anything else."""

    def __init__(self, values: Sequence[Expr], others: Sequence[Expr], definition: Definition | None = None) -> None:
        self.definition = definition
        self.nodes = list(postorder([*values, *others]))
        self.readers: dict[Expr, list[Expr | int | None]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for arg in node.args:
                self.readers[arg].append(node)
        for position, root in [*enumerate(values), *((None, root) for root in others)]:
            self.readers[root].append(position)


class _Position(NamedTuple):
    scope: _StageExpressions
    node: Expr


class _Chooser:
    def __init__(self, scopes: Sequence[_StageExpressions], stored: Collection[Buffer]) -> None:
        """Producers come first."""
        self._stored = stored
        self._loads: dict[Buffer, list[_Position]] = collections.defaultdict(list)
        # Expressions that differ at most in their indices have one number. It is 0 for those that read no data.
        self._forms: dict[_Position, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._of_buffers: dict[Buffer, int] = {}
        self._products: list[_Position] = []
        for scope in scopes:
            self._survey(scope)

    def _survey(self, scope: _StageExpressions) -> None:
        for node in scope.nodes:
            place = _Position(scope, node)
            self._forms[place] = self._form(place)
            if isinstance(node, Load):
                self._loads[node.buffer].append(place)
            elif is_op(node, "mul") and node.dtype.is_float and node.dtype.bits >= 32 and self._forms[place]:
                self._products.append(place)
        if (definition := scope.definition) and not definition.reduction:
            forms = [self._forms[_Position(scope, value)] for value in definition.values]
            self._of_buffers.update(zip(definition.outputs, forms, strict=True))

    def _form(self, place: _Position) -> int:
        scope, node = place
        key: Hashable = node
        if isinstance(node, Load):
            if node.buffer in self._of_buffers:
                return self._of_buffers[node.buffer]
            key = node.buffer
        elif isinstance(node, Op):
            forms = [self._forms[_Position(scope, arg)] for arg in node.args]
            if not any(forms):
                return 0
            key = node.name, *(sorted(forms) if is_op(node, "add", "mul") else forms)
        elif (
            isinstance(node, Const)
            or node.dtype.is_integer
            or node.dtype.is_index
            or (isinstance(node, Var) and node.is_from_host)
        ):
            return 0
        return self._numbers.setdefault(key, len(self._numbers) + 1)

    def choose(self, shared: Collection[_StageExpressions]) -> set[_Position]:
        sums = {place: None if place.scope in shared else self._sum_of(place) for place in self._products}
        forms = {self._forms[place] for place in self._products}
        chosen, rounded = set[_Position](), set[Hashable]()
        for place, found in sums.items():
            is_difference = found and is_op(found.node, "sub")
            if found is None or (
                is_difference and all(self._forms[found._replace(node=x)] in forms for x in found.node.args)
            ):
                rounded.add(self._likeness(place))
        for place, found in sums.items():
            # Each term of a long sum is rounded differently anyway.
            if found and (self._is_step(found) or self._likeness(place) not in rounded):
                chosen.add(place)
        return chosen

    def _likeness(self, product: _Position) -> Hashable:
        return self._forms[product], frozenset(arg for arg in product.node.args if isinstance(arg, Const))

    def _sum_of(self, place: _Position) -> _Position | None:
        """The addition that alone reads a value, through any copies of it. A reduction's may also read a choice."""
        (scope, node), choices = place, 0
        while len(readers := scope.readers.get(node, [])) == 1:
            [reader], definition = readers, scope.definition
            if isinstance(reader, Expr):
                if is_op(reader, "add", "sub"):
                    return found if self._is_step(found := _Position(scope, reader)) or not choices else None
                if not is_op(reader, "select") or choices == _MOST_CHOICES:
                    return None
                node, choices = reader, choices + 1
            elif reader is None or definition is None:
                return None
            elif definition.reduction:
                node = definition.reduction.combiner.right[reader]
            elif (output := definition.outputs[reader]) not in self._stored and len(self._loads[output]) == 1:
                scope, node = self._loads[output][0]
            elif output not in self._stored and not choices and _are_apart(self._loads[output]):
                sums = [self._sum_of(load) for load in self._loads[output]]
                return sums[0] if all(found and is_op(found.node, "add") for found in sums) else None
            else:
                return None
        return None

    @staticmethod
    def _is_step(addition: _Position) -> bool:
        reduction = addition.scope.definition.reduction if addition.scope.definition else None
        return reduction is not None and any(arg in reduction.combiner.left for arg in addition.node.args)


def _are_apart(reads: Sequence[_Position]) -> bool:
    """Whether each reads other elements, as the terms of a reduction that is written out do."""
    columns = zip(*(read.node.args for read in reads), strict=True)
    return any(len({index for index in column if isinstance(index, Const)}) == len(reads) for column in columns)


def _marker(scope: _StageExpressions, chosen: Collection[_Position]) -> Callable[[Expr], Expr]:
    memo: dict[Expr, Expr] = {}

    def mark(node: Expr, args: list[Expr]) -> Expr:
        return Op(FUSABLE, node.dtype, *args) if _Position(scope, node) in chosen else rebuild(node, args)

    return lambda root: convert(root, mark, memo)


def marked_definitions(plans: Sequence[Plan], whole: Collection[Plan]) -> Mapping[Plan, Definition]:
    """Those of the stages that are needed, with the chosen products renamed. The `whole` ones are seen from outside."""
    scopes: dict[Plan, _StageExpressions] = {}
    read = {output for plan in whole for output in plan.outputs}
    for plan in reversed(plans):
        if (definition := plan.definition) and not read.isdisjoint(plan.outputs):
            read.update(definition.inputs)
            others = [*definition.inner_expressions[len(definition.values) :], *definition.outer_expressions]
            others += definition.reduction.combiner.results if definition.reduction else ()
            scopes[plan] = _StageExpressions(definition.values, others, definition)
    chooser = _Chooser(list(scopes.values())[::-1], {output for plan in whole for output in plan.outputs})
    chosen = chooser.choose({scope for plan, scope in scopes.items() if plan.producer.attrs.get(IS_SHARED)})
    changed, marked = {place.scope for place in chosen}, {}
    for plan, scope in scopes.items():
        definition = scope.definition
        assert definition is not None
        if scope in changed:
            definition = definition.map(mark := _marker(scope, chosen))
            if reduction := definition.reduction:
                combiner = replace(reduction.combiner, results=tuple(map(mark, reduction.combiner.results)))
                definition = replace(definition, reduction=replace(reduction, combiner=combiner))
        marked[plan] = definition
    return marked


def marked_body(body: Body) -> Body:
    """The same for imperative code."""
    scope = _StageExpressions((), expressions(body))
    chosen = _Chooser([scope], ()).choose(())
    return map_expressions(body, _marker(scope, chosen)) if chosen else body


def unmarked(expr: Expr) -> Expr:
    return rewrite(expr, lambda node: Op("mul", node.dtype, *node.args) if is_op(node, FUSABLE) else node)
