"""Replaces each read of an inlined stage by that stage's expression.

Expansion starts at the reader and is memoised, so shared subexpressions stay shared. A read of an
"auto_broadcast" argument is expanded too, into one that stands still along dimensions of size 1.
"""

from __future__ import annotations

from collections.abc import Collection, Generator, Iterable, Sequence

from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.simplify import Simplifier
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Op, int_value
from kernelgen._core.ir.size import MAX_EXPRESSION_NODES, is_too_large
from kernelgen._core.ir.walk import postorder, rebuild, solve, substitute
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.plan import Plan, refuse
from kernelgen._language.tensor.definition import Definition
from kernelgen.errors import ScheduleError

_FINGERPRINT_MODULUS = 2**61 - 1


def _too_large(origin: Origin) -> ScheduleError:
    return refuse(
        origin,
        f"The expression has more than {MAX_EXPRESSION_NODES:,} operations, inlined stages included.",
        "Store some of its parts, with compute_root or compute_at.",
    )


class Inliner:
    def __init__(self, inlined: Iterable[Plan], broadcast: Collection[Buffer], facts: Facts) -> None:
        self._bodies = {
            output: (plan.definition.axes, value)
            for plan in inlined
            if plan.definition
            for output, value in zip(plan.outputs, plan.definition.values, strict=True)
        }
        self._broadcast, self._facts, self._simplify = broadcast, facts, Simplifier()

    def __call__(self, definition: Definition) -> Definition:
        if self._would_be_too_large(definition):
            raise _too_large(definition.origin)
        memo: dict[Expr, Expr] = {}

        def expand(node: Expr) -> Generator[Expr, Expr, Expr]:
            args = []
            for arg in node.args:
                args.append((yield arg))
            if isinstance(node, Load) and node.buffer in self._broadcast:
                if definition.values == (node,) and definition.outputs[0].shape == node.buffer.shape:
                    rule = f"{node.buffer.name} is broadcast when it is read, which a copy of it would not be."
                    raise refuse(definition.origin, rule, "Read it directly, or broadcast it in a te.compute.")
                args = [
                    make.select(make.op("eq", n, 1), make.ZERO, i) for i, n in zip(args, node.buffer.shape, strict=True)
                ]
            if not isinstance(node, Load) or node.buffer not in self._bodies:
                return rebuild(node, args)
            axes, value = self._bodies[node.buffer]
            # In normal form, the indices reached by different routes are the same node.
            indices = {axis.var: self._simplify(arg, self._facts) for axis, arg in zip(axes, args, strict=True)}
            return (yield substitute(value, indices))

        expanded = definition.map(lambda expr: solve(expr, expand, memo))
        if is_too_large(expanded.inner_expressions):
            raise _too_large(definition.origin)
        return expanded

    def _would_be_too_large(self, definition: Definition) -> bool:
        """Counts before expanding, by following one element: reads with different indices there stay apart."""
        nodes = 0
        seen: set[tuple[Buffer, tuple[int, ...]]] = set()
        own = (*definition.inner_expressions, *definition.outer_expressions)
        pending: list[tuple[Sequence[Expr], dict[Expr, int]]] = [(own, {})]
        while pending and nodes <= MAX_EXPRESSION_NODES:
            roots, point = pending.pop()
            for node in postorder(roots, point.__contains__):
                nodes += 1
                point[node] = _fingerprint(node, [point[arg] for arg in node.args])
                if isinstance(node, Load) and node.buffer in self._bodies:
                    indices = tuple(point[arg] for arg in node.args)
                    if (node.buffer, indices) not in seen:
                        seen.add((node.buffer, indices))
                        axes, value = self._bodies[node.buffer]
                        pending.append(([value], {axis.var: i for axis, i in zip(axes, indices, strict=True)}))
        return nodes > MAX_EXPRESSION_NODES


def _fingerprint(node: Expr, operands: list[int]) -> int:
    """The value of an index where variables have arbitrary large values; for anything else, a hash."""
    if (
        isinstance(node, Op)
        and node.dtype.is_index
        and node.name in ("add", "sub", "mul", "neg", "floordiv", "floormod")
    ):
        return int(make.ON_INDICES[node.name](*operands)) % _FINGERPRINT_MODULUS
    if (value := int_value(node)) is not None:
        return value
    return (
        hash((node.name if isinstance(node, Op) else id(getattr(node, "buffer", node)), *operands))
        % _FINGERPRINT_MODULUS
    )
