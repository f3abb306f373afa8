"""Questions about all the operations behind some tensors."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._ir.expr import Expr, Var
from kernelgen._ir.walk import variables
from kernelgen._tensor.tensor import ComputeOp, Operation


def host_variables(ops: Sequence[Operation]) -> list[Var]:
    """The sizes and scalars in the shapes and expressions of some operations, ordered by structure."""
    expressions: list[Expr] = []
    for op in ops:
        expressions += [size for output in op._outputs for size in output.shape]
        if isinstance(op, ComputeOp):
            expressions += [*op._definition.inner_expressions, *op._definition.outer_expressions]
    return [var for var in variables(*expressions) if var.is_from_host]
