"""The variables that change while a call runs."""

from __future__ import annotations

from kernelgen._core.dtype import INDEX, INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.ir.walk import sources_first, variables


class Varying(Var):
    """The index of a loop, or an integer that is read from data. Like a size, it is fixed while a stage runs."""

    __slots__ = ("source", "start", "stop")
    # Wherever it has a value, that is from `start` to below `stop`. None where nothing is known.
    start: Expr | None
    stop: Expr | None
    # What must be computed before it has a value, unless it is a loop's.
    source: Buffer | None

    def __new__(cls, name: str, start: Expr | None = None, stop: Expr | None = None) -> Varying:
        node = super().__new__(cls, name, INT64, is_from_host=True)
        assert isinstance(node, Varying)
        node.start, node.stop, node.source = start, stop, None
        return node

    @property
    def index(self) -> Expr:
        return make.cast(self, INDEX)


def is_varying(*roots: Expr) -> bool:
    return any(isinstance(var, Varying) for var in variables(*roots))


def varyings(*roots: Expr) -> list[Varying]:
    """Those in some expressions, each after those in its range."""

    def among(*exprs: Expr | None) -> list[Varying]:
        return [var for var in variables(*filter(None, exprs)) if isinstance(var, Varying)]

    return sources_first(among(*roots), lambda var: among(var.start, var.stop))
