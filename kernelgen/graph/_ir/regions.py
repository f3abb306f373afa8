"""A part of a graph that a vendor's library computes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernelgen.graph._ir.expr import Expr
from kernelgen.graph._ir.function import Function
from kernelgen.graph._ir.lowering import to_tensors
from kernelgen.graph._ir.operator import Operator


class Region(Operator):
    """Its definition is the function that it replaces. Passes do not look inside."""

    def __init__(self, function: Function, library: str, version: int, description: Mapping[str, Any]) -> None:
        def define(*inputs: Any) -> Any:
            return to_tensors(function.body, dict[Expr, Any](zip(function.params, inputs, strict=True)))[function.body]

        super().__init__(define, f"{library}.{description['pattern']}")
        self.function, self.library, self.version, self.description = function, library, version, description
