"""Passes. Each is called with a module, a function or an expression, and gives a new one of the same kind."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from kernelgen._core.dtype import parse_dtype
from kernelgen._core.origin import user_origin
from kernelgen.errors import ArgumentError
from kernelgen.graph._ir.expr import Expr
from kernelgen.graph._ir.function import Function, IRModule, as_function
from kernelgen.graph._passes.context import PassContext
from kernelgen.graph._passes.folding import fold_constants
from kernelgen.graph._passes.integers import use_integers
from kernelgen.graph._passes.precision import to_mixed_precision
from kernelgen.graph._passes.scales import fold_scales
from kernelgen.graph._passes.simplify import drop_dead_code, share_common_code

__all__ = [
    "DeadCodeElimination",
    "EliminateCommonSubexpr",
    "FoldConstant",
    "FoldScaleAxis",
    "InferType",
    "Pass",
    "PassContext",
    "Sequential",
    "ToMixedPrecision",
]


class Pass:
    """Applies `change` to each function, once its types are known."""

    def __init__(self, name: str, change: Callable[[Function], Function]) -> None:
        self.name, self._change = name, change

    def __call__(self, mod: Any) -> Any:
        if isinstance(mod, IRModule):
            return IRModule({name: self(function) for name, function in mod.functions.items()})
        changed = self._change(as_function(mod)._checked())
        return changed if isinstance(mod, Function) else changed.body

    def __repr__(self) -> str:
        return f"<pass {self.name}>"


def _on_bodies(name: str, change: Callable[[Expr], Expr]) -> Pass:
    return Pass(name, lambda function: function._with(change(function.body)))


def Sequential(passes: Iterable[Pass], opt_level: int = 0, name: str = "Sequential") -> Pass:
    """Runs passes in order, except those that the current `PassContext` turns off."""
    listed = list(passes)
    if not all(isinstance(each, Pass) for each in listed):
        rule = "Sequential takes a list of passes, such as [transform.FoldConstant()]."
        raise ArgumentError(user_origin("Sequential").explain(rule))

    def run(function: Function) -> Function:
        for each in listed:
            function = function if each.name in PassContext.current().disabled_pass else each(function)
        return function

    return Pass(name, run)


def InferType() -> Pass:
    """Checks that every type is known. An operator checks its operands as soon as theirs are."""
    return Pass("InferType", lambda function: function)


def FoldConstant(fold_qnn: bool = False) -> Pass:
    """Computes what depends on constants alone, unless that would store far more than it replaces."""
    return _on_bodies("FoldConstant", fold_constants)


def FoldScaleAxis() -> Pass:
    """Folds a batch norm with constant statistics, or any constant factor of each channel, into the layer before."""
    return _on_bodies("FoldScaleAxis", fold_scales)


def DeadCodeElimination() -> Pass:
    """Drops what no result depends on."""
    return _on_bodies("DeadCodeElimination", drop_dead_code)


def EliminateCommonSubexpr() -> Pass:
    """Makes one call of those that have the same operator and operands."""
    return _on_bodies("EliminateCommonSubexpr", share_common_code)


def ToMixedPrecision(mixed_precision_type: str = "float16", missing_op_mode: int = 1) -> Pass:
    """Rounds the float32 operands of products and convolutions to "float16" or "bfloat16".

    Their sums, softmax, norms and all other arithmetic stay in float32, as do the inputs and outputs.
    """
    if not (dtype := parse_dtype(mixed_precision_type)).is_small_float or dtype.lanes > 1:
        rule = f'Mixed precision is "float16" or "bfloat16", not {mixed_precision_type!r}.'
        raise ArgumentError(user_origin("ToMixedPrecision").explain(rule))

    def change(body: Expr) -> Expr:
        # Scales go into weights before those are rounded.
        return to_mixed_precision(fold_scales(body), str(dtype))

    return _on_bodies("ToMixedPrecision", change)


def _optimized(function: Function) -> Function:
    """What `build` does to a graph before it forms kernels."""
    function = function._checked()
    integers = _on_bodies("IntegerProducts", use_integers)
    for each in (DeadCodeElimination(), EliminateCommonSubexpr(), FoldConstant(), integers, FoldScaleAxis()):
        function = each(function) if PassContext.current().enables(each.name) else function
    return function


def __dir__() -> list[str]:
    return __all__
