"""The scalars of a jitted function. They are expressions in the body of a stage, and NumPy's scalars outside."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from kernelgen._core.arith.exact import as_index
from kernelgen._core.arith.facts import Facts
from kernelgen._core.dtype import INDEX, INT32, INT64, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.walk import postorder, variables
from kernelgen._language.tensor.expression import PrimExpr, whole_operation
from kernelgen._language.tensor.whole import Whole

if TYPE_CHECKING:
    from kernelgen._language.tensor.tensor import Tensor


def unwrapped(size: Expr) -> Expr:
    """Arithmetic on sizes as a value: in 64 bits, if it could wrap in 32."""
    if size.dtype not in (INT32, INT64) or not size.args:
        return size
    exact = as_index(size)
    facts = Facts()
    for var in variables(size):
        facts = facts.within(make.cast(var, INDEX), make.ZERO, make.index(int(var.dtype.limits[1]) + 1))
    fits = size.dtype == INT32 and all(
        INT32.holds(*facts.interval(part)) for part in postorder([exact]) if part.dtype == INDEX
    )
    return size if fits else make.cast(exact, INT64)


class HostScalar(PrimExpr):
    """A number that the host works out for each call. Its `astype` is as exact as NumPy's."""

    __slots__ = ()
    # A Python or NumPy number of the same type.
    _example: Any
    # Whether that is its value in the call that is being traced. Only what follows from sizes has one.
    _is_known: bool


def example_of(scalar: HostScalar | WeakElement) -> Any:
    return scalar._example  # noqa: SLF001


def is_known_now(scalar: HostScalar) -> bool:
    return scalar._is_known  # noqa: SLF001


class Element(Whole, PrimExpr):
    """`x[0]`, and what is computed from such scalars alone. It makes no stage."""

    name = "scalar"
    shape = ()

    def __init__(self, node: Expr) -> None:
        PrimExpr.__init__(self, node)

    @property
    def _type(self) -> DType:
        return self._node.dtype

    @property
    def _spelling(self) -> str:
        return format_expr(self._node)

    def _as_tensor(self) -> Tensor:
        tensor: Tensor = whole_operation("full")((), PrimExpr(self._node))
        return tensor

    def _compared(self, name: str, other: object) -> Any:
        return whole_operation(name)(self, other)

    def __getitem__(self, indices: Any) -> Any:
        return self._as_tensor()[indices]


class WeakElement(Element):
    """One that is a number of Python's own, such as a loop's index. It takes the type of the tensor that it meets."""

    _example: Any


class MixedElement(Element):
    """One whose type follows data. `over_cases(function, *operands)` gives a function's number for every type."""

    over_cases: Callable[..., Any]
