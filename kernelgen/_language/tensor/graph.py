"""Questions about all the operations behind some tensors."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._core.ir.expr import Expr, Var
from kernelgen._core.ir.stmt import Allocate
from kernelgen._core.ir.walk import expressions, statements, variables
from kernelgen._language.tensor.extern import ExternOp
from kernelgen._language.tensor.tensor import ComputeOp, Operation


def host_variables(ops: Sequence[Operation]) -> list[Var]:
    """The sizes and scalars in the shapes and expressions of some operations, ordered by structure."""
    found: list[Expr] = []
    for op in ops:
        found += [size for output in op._outputs for size in output.shape]
        if isinstance(op, ComputeOp):
            found += [*op._definition.inner_expressions, *op._definition.outer_expressions]
            if reduction := op._definition.reduction:
                found += [*reduction.combiner.results, *reduction.combiner.identities]
        elif isinstance(op, ExternOp):
            body = op._code._body
            found += expressions(body)
            found += [size for stmt in statements(body) if isinstance(stmt, Allocate) for size in stmt.buffer.shape]
    return [var for var in variables(*found) if var.is_from_host]
