"""Evaluates expressions at many points at once.

Every array has three axes that broadcast: output elements, iterations of a reduction, and lanes.
Both sides of a choice are evaluated, so a read out of range counts only where its side is taken.
"""

from __future__ import annotations

import functools
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from kernelgen._core.ir.expr import Buffer, Const, Expr, Load, Op, Var, is_op
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.walk import postorder
from kernelgen.errors import DefinitionError
from kernelgen.testing import _bounds
from kernelgen.testing._bounds import Array, Bounds


class ElementRequest(NamedTuple):
    """For the elements of a tensor at some row-major positions. The answer has one more axis, of lanes."""

    buffer: Buffer
    positions: Array


Result = TypeVar("Result")
# A computation that pauses for the elements that it reads, so that a chain of stages needs no recursion.
Reading = Generator[ElementRequest, Bounds, Result]


class UnmetDefinitionError(DefinitionError):
    """The definition has no meaning for these sizes and inputs."""


def scalar(value: object, dtype: np.dtype[np.generic]) -> Bounds:
    return Bounds.exactly(np.array(value, dtype).reshape(1, 1, 1))


class PointValues:
    """The values of expressions at the points that `variables` describe."""

    def __init__(
        self, variables: Mapping[Var, Bounds], shapes: Mapping[Buffer, tuple[int, ...]], slack: int = 0
    ) -> None:
        self._values: dict[Expr, Bounds] = dict(variables.items())
        self._shapes, self._slack = shapes, slack
        # For the nodes that depend on a read out of range, where they do.
        self._faults: dict[Expr, Array] = {}

    def pure(self, roots: Sequence[Expr]) -> list[Bounds]:
        """The values of expressions that read no tensor."""
        for node in postorder(roots, self._values.__contains__):
            self._values[node] = self._operate(node)
        return [self._values[root] for root in roots]

    def read(self, roots: Sequence[Expr], needed: Array | bool = True) -> Reading[list[Bounds]]:
        """The values of any expressions. They must read in range at the points that are `needed`."""
        for node in postorder(roots, self._values.__contains__):
            self._values[node] = (yield from self._load(node)) if isinstance(node, Load) else self._operate(node)
            self._inherit_faults(node)
        for root in roots:
            if root in self._faults and (self._faults[root] & needed).any():
                raise UnmetDefinitionError(f"{format_expr(self._first_fault(root))} is out of range.")
        return [self._values[root] for root in roots]

    def _first_fault(self, root: Expr) -> Expr:
        return next(node for node in postorder([root]) if node in self._faults)

    def _operate(self, node: Expr) -> Bounds:
        dtype = node.dtype
        if isinstance(node, Const):
            return scalar(node.value, _bounds.carrier(dtype))
        if not isinstance(node, Op):
            raise DefinitionError(f"verify cannot evaluate `{format_expr(node)}` with NumPy.")
        operands, source = [self._values[arg] for arg in node.args], node.args[0].dtype
        match node.name:
            case "select":
                return _bounds.select(operands[0], operands[1], operands[2], dtype)
            case "cast":
                return _bounds.cast(operands[0], source, dtype)
            case "reinterpret":
                return _bounds.reinterpret(operands[0], source, dtype)
            case "broadcast":
                return operands[0]
            case "ramp":
                lanes = Bounds.exactly(np.arange(dtype.lanes, dtype=dtype.numpy()).reshape(1, 1, -1))
                steps = _bounds.apply("mul", [operands[1], lanes], source, dtype)
                return _bounds.apply("add", [operands[0], steps], source, dtype)
            case "real" | "imag":
                return operands[0].map(lambda parts: parts[..., [-(node.name == "imag")]])
            case "pack" | "complex":
                return _bounds.joined(operands, lambda lanes: np.concatenate(np.broadcast_arrays(*lanes), axis=2))
            case "lane":
                return operands[0].map(lambda vector: vector[..., [operands[1].low.item() % vector.shape[2]]])
        return _bounds.apply(node.name, operands, source, dtype, self._slack)

    def _load(self, load: Load) -> Reading[Bounds]:
        position = np.zeros((1, 1, 1), np.int64)
        is_outside = is_open = np.zeros((1, 1, 1), bool)
        for index, extent in zip(map(self._values.__getitem__, load.args), self._shapes[load.buffer], strict=True):
            position = position * extent + index.low
            is_outside = is_outside | (index.high < 0) | (index.low >= extent)
            is_open = is_open if index.is_exact else is_open | index.is_open
        if is_outside.any():
            self._faults[load] = is_outside
        is_skipped = np.broadcast_to(is_outside | is_open, position.shape)
        if is_skipped.all():
            elements = scalar(0, _bounds.carrier(load.dtype))
        else:
            position = np.where(is_skipped, position[~is_skipped][0], position) if is_skipped.any() else position
            elements = yield ElementRequest(load.buffer, position[..., 0])
        return _bounds.unknown_where(is_open, elements, load.dtype)

    def _inherit_faults(self, node: Expr) -> None:
        if not any(arg in self._faults for arg in node.args):
            return
        # Where each operand is certain to be evaluated.
        evaluated: list[Array | bool] = [True] * len(node.args)
        condition = self._values[node.args[0]]
        if is_op(node, "select", "and"):
            evaluated[1] = condition.low
        if is_op(node, "select", "or"):
            evaluated[-1] = ~condition.high
        masks = [self._faults[a] & where for a, where in zip(node.args, evaluated, strict=True) if a in self._faults]
        if (mask := functools.reduce(np.logical_or, masks, self._faults.get(node, np.zeros(1, bool)))).any():
            self._faults[node] = mask
