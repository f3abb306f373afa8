"""What an import takes for granted about symbolic sizes, for each run to check."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from kernelgen import ops
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Expr
from kernelgen._core.ir.program import Check
from kernelgen._core.origin import user_origin
from kernelgen._language.tensor.tensor import producer_of
from kernelgen.errors import DefinitionError
from kernelgen.graph._build.tasks import usual_sizes
from kernelgen.graph._ir.expr import Call, Tuple, Var, call
from kernelgen.graph._ir.expr import Expr as GraphExpr
from kernelgen.graph._ir.lowering import stages_of
from kernelgen.graph._ir.walk import operands_first
from kernelgen.graph._onnx.values import Value


class Demands:
    def __init__(self, unrolls: bool = False) -> None:
        # Whether loops are written out where they can be, and whether one was kept for which that might matter.
        self.unrolls, self.could_unroll = unrolls, False
        # The inputs on which counts and conditions depend.
        self.deciding: set[str] = set()
        self._shapes: list[Sequence[Expr]] = []
        self._checks: dict[Expr, Check] = {}
        self._read: dict[GraphExpr, None] = {}
        self._in_bodies: set[GraphExpr] = set()
        # The parameters whose values the import has used, which therefore cannot be replaced.
        self.fixed: set[Var] = set()

    def add_input(self, variable: Var) -> None:
        self._shapes.append(variable.checked_type._extents)

    def add_operands(self, values: Iterable[Value]) -> None:
        self._read.update(dict.fromkeys(value for value in values if isinstance(value, GraphExpr)))

    def add_body(self, nodes: Iterable[GraphExpr]) -> None:
        """The loop or the branch that has these checks them itself, where they run."""
        self._in_bodies.update(nodes)

    def usually_holds(self, condition: Expr) -> bool:
        return bool(evaluate(condition, usual_sizes(self._shapes)))

    def require(self, condition: Expr, rule: str) -> None:
        sizes = make.all_of(make.op("ge", size, 0) for shape in self._shapes for size in shape)
        condition, message = simplify(condition, Facts().assume(sizes)), user_origin("from_onnx").explain(rule)
        if condition is make.FALSE:
            raise DefinitionError(message)
        if condition is not make.TRUE:
            self._checks.setdefault(condition, Check(condition, (message,)))

    def imposed_on(self, outputs: Sequence[Any]) -> list[Any]:
        """The first output carries the checks, with those of operators of which only the shape is used."""
        live, checks = {*operands_first(Tuple(outputs)), *self._in_bodies}, list(self._checks.values())
        for node in operands_first(Tuple(self._read)):
            if isinstance(node, Call) and node not in live:
                checks += [check for stage in stages_of(node) for check in stage.requirements]

        def check_sizes(x: Any) -> Any:
            stage = ops.copy(x)
            producer_of(stage).requirements += tuple(checks)
            return stage

        return [call(check_sizes, outputs[0]), *outputs[1:]] if checks else list(outputs)
