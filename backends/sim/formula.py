"""Evaluates expressions at many points.

Every node is computed once at every point, which is harmless because a load out of range reads some
other element. Then a pass from the roots finds the points at which a lazy evaluation would have
reached each load, and only there is it checked. Both passes are linear in the size of the DAG.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from kernelgen._core.ir.expr import Const, Expr, Extern, Op, Var, is_op
from kernelgen._core.ir.meanings import Function, Value, constant, meaning
from kernelgen._core.ir.operations import SHUFFLES
from kernelgen._core.ir.walk import postorder
from kernelgen.backends.sim.externs import library_function
from kernelgen.backends.sim.points import Points


class Effect(NamedTuple):
    """A node that does more than compute: its value, and what to do at the points that needed it."""

    value: Value
    happen: Callable[[Points], object]


class Formula:
    """Some expressions, as a list of steps. Points hold the values of variables and of the `given` nodes."""

    def __init__(self, roots: Sequence[Expr], given: Container[Expr]) -> None:
        self._nodes = list(postorder(roots))
        slots = {node: slot for slot, node in enumerate(self._nodes)}
        self._roots = [slots[root] for root in roots]
        self._constants = [constant(node) if isinstance(node, Const) else None for node in self._nodes]
        self._inputs: list[tuple[int, Expr]] = []
        self._steps: list[tuple[int, Function | None, list[int]]] = []
        # The operands of each node that is an effect or is above one.
        self._above_effects: dict[int, list[int]] = {}
        self._is_lazy = False
        for slot, node in enumerate(self._nodes):
            if isinstance(node, Var) or node in given:
                self._inputs.append((slot, node))
            elif not isinstance(node, Const):
                args = [slots[arg] for arg in node.args]
                function = _function(node)
                self._steps.append((slot, function, args))
                if function is None or any(arg in self._above_effects for arg in args):
                    self._above_effects[slot] = args
                if is_op(node, "select", "and", "or") and any(arg in self._above_effects for arg in args[1:]):
                    self._is_lazy = True

    def __len__(self) -> int:
        return len(self._nodes)

    def evaluate(self, points: Points, begin: Callable[[Expr, list[Value], Points], Effect]) -> list[Value]:
        values = self._constants.copy()
        effects: dict[int, Effect] = {}
        for slot, node in self._inputs:
            values[slot] = points[node]
        for slot, function, args in self._steps:
            operands = [values[arg] for arg in args]
            if function is None:
                effects[slot] = effect = begin(self._nodes[slot], operands, points)
                values[slot] = effect.value
            else:
                values[slot] = function(*operands)
        needs = self._needs(values) if self._is_lazy else None
        for slot, effect in effects.items():
            if reached := points.where(np.True_ if needs is None else needs[slot]):
                effect.happen(reached)
        return [values[root] for root in self._roots]

    def _needs(self, values: list[Value]) -> dict[int, Value]:
        """Where each effect is reached."""
        needs: dict[int, Value] = dict.fromkeys(self._roots, np.True_)
        for slot, args in reversed(self._above_effects.items()):
            node = self._nodes[slot]
            for position, arg in enumerate(args):
                if arg in self._above_effects:
                    need = needs[slot]
                    if position and is_op(node, "select", "and", "or"):
                        is_taken_if_true = position == 1 and not is_op(node, "or")
                        need = need & (values[args[0]] if is_taken_if_true else ~values[args[0]])
                    needs[arg] = needs[arg] | need if arg in needs else need
        return needs


def _function(node: Expr) -> Function | None:
    """None for an effect."""
    if isinstance(node, Extern):
        return library_function(node)
    return meaning(node) if isinstance(node, Op) and node.name not in SHUFFLES else None
