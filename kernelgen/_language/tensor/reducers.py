"""Reductions: `sum`, `min`, `max` and reducers that users define."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernelgen._core.dtype import FLOAT32, INT32, DType, parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var, is_op
from kernelgen._core.ir.stmt import Combiner
from kernelgen._core.ir.walk import convert, postorder, variables
from kernelgen._language.tensor import arithmetic, promote
from kernelgen._language.tensor.axis import Axis, IterVar, axis_of
from kernelgen._language.tensor.definition import Reduction
from kernelgen._language.tensor.expression import ExprLike, PrimExpr, node_of, operand, scalar_condition
from kernelgen._language.tensor.one_or_many import as_list
from kernelgen._language.tensor.wording import counted, shown
from kernelgen.errors import DefinitionError


class Reduced(NamedTuple):
    """The record behind a `Reduce`."""

    reduction: Reduction
    sources: tuple[Expr, ...]
    position: int
    dtype: DType


class Reduce(ExprLike):
    """One result of a reduction. It must be the whole body of a `compute`."""

    __slots__ = ("_result",)

    def __init__(self, result: Reduced) -> None:
        self._result = result

    def _as_node(self) -> Expr:
        raise DefinitionError(
            f"A reduction must be the whole body of a te.compute, but `{self}` is used inside another expression. "
            "Give it a te.compute of its own, and read that tensor."
        )

    @property
    def dtype(self) -> str:
        return str(self._result.dtype)

    @property
    def axis(self) -> list[IterVar]:
        return [axis.public for axis in self._result.reduction.axes]

    @property
    def source(self) -> list[PrimExpr]:
        return [PrimExpr(source) for source in self._result.sources]

    def __repr__(self) -> str:
        return f"{self._result.reduction.combiner.name}({', '.join(map(repr, self.source))}, axis={self.axis})"


def reduced_of(value: object) -> Reduced | None:
    return value._result if isinstance(value, Reduce) else None  # noqa: SLF001


class Reducer:
    """A commutative and associative operation, to be called as `reducer(value, axis=k)`."""

    def __init__(self, combine: Callable[..., Any], identity: Callable[..., Any], name: str) -> None:
        self._combine, self._identity, self.__name__ = combine, identity, name

    def __call__(self, expr: Any, *others: Any, **options: Any) -> Any:
        """`reducer(expr, axis, where=None, init=None)` reduces `expr` over `axis`, at the points where `where` holds.

        Given plain values in place of an axis, as in `te.max(a, b)`, it combines them.
        """
        is_axis = bool(others) and (found := axis_of(others[0])) is not None and found.is_reduction
        if others and not options and not is_axis and not isinstance(others[0], Sequence):
            return functools.reduce(self._combine, others, expr)
        return self._reduce(expr, *others, **options)

    def _reduce(self, expr: Any, axis: Any = None, where: Any = None, init: Any = None) -> Any:
        if axis is None:
            raise DefinitionError(f"te.{self.__name__} needs axis=, a te.reduce_axis or a list of them.")
        is_tuple = isinstance(expr, Sequence)
        given = [node_of(value) for value in as_list(expr)]
        sources = tuple(map(self._accumulated, given))
        axes = _reduction_axes(as_list(axis))
        reduction = Reduction(
            self._combiner([source.dtype for source in sources], is_tuple),
            axes,
            tuple(axis.start for axis in axes),
            tuple(axis.extent for axis in axes),
            make.TRUE if where is None else scalar_condition(where, "where="),
            () if init is None else self._converted(init, [source.dtype for source in sources], "init"),
        )
        results = tuple(
            Reduce(Reduced(reduction, sources, position, (value if value.dtype.is_float else sources[position]).dtype))
            for position, value in enumerate(given)
        )
        return results if is_tuple else results[0]

    def _accumulated(self, source: Expr) -> Expr:
        """The source, in the type that partial results have."""
        return source

    def _combiner(self, dtypes: list[DType], is_tuple: bool) -> Combiner:
        left, right = (tuple(Var(name, dtype) for dtype in dtypes) for name in "xy")
        sides = [tuple(map(PrimExpr, side)) if is_tuple else PrimExpr(side[0]) for side in (left, right)]
        results = self._converted(self._combine(*sides), dtypes, "the combining function")
        identities = self._converted(self._identity(*map(str, dtypes)), dtypes, "the identity")
        if not all(e.is_pure for e in results + identities) or any(
            v.dtype.is_index for v in variables(*results, *identities)
        ):
            raise DefinitionError(
                f"The reducer {self.__name__} may use its operands and scalars, but no tensor or axis."
            )
        return Combiner(self.__name__, left, right, results, identities)

    def _converted(self, values: Any, dtypes: list[DType], role: str) -> tuple[Expr, ...]:
        listed = as_list(values)
        if len(listed) != len(dtypes):
            raise DefinitionError(
                f"{self.__name__} reduces {counted(len(dtypes), 'value')}, but {role} gives {len(listed)}."
            )
        return tuple(promote.convert(operand(value), dtype) for value, dtype in zip(listed, dtypes, strict=True))


def identity_value(reducer: Reducer, dtype: DType) -> Any:
    return reducer._identity(str(dtype))  # noqa: SLF001


class _Sum(Reducer):
    def _accumulated(self, source: Expr) -> Expr:
        if source.dtype.is_bool:
            return make.cast(source, INT32)
        if not source.dtype.is_small_float:
            return source
        # The product and the partial sums are float32, so that the result is rounded only once.
        products = postorder([source], lambda node: not is_op(node, "mul"))
        widened = {
            factor: make.cast(factor, FLOAT32)
            for product in products
            for factor in product.args
            if not is_op(factor, "mul")
        }
        if not widened:
            return make.cast(source, FLOAT32)
        return convert(source, lambda _, factors: make.op("mul", *factors), widened)


def _reduction_axes(values: list[Any]) -> tuple[Axis, ...]:
    axes: list[Axis] = []
    for value in values:
        axis = axis_of(value)
        if axis is None or not axis.is_reduction:
            raise DefinitionError(
                f"{shown(value, opens=True)} cannot be reduced over. Make the axis with te.reduce_axis((start, stop))."
            )
        if axis in axes:
            raise DefinitionError(f"The axis {axis.name} is listed twice in one reduction.")
        axes.append(axis)
    return tuple(axes)


def comm_reducer(fcombine: Callable[..., Any], fidentity: Callable[..., Any], name: str = "reduce") -> Reducer:
    """A reducer from `fcombine(x, y)` and `fidentity(dtype)`; both may work on tuples."""
    try:
        inspect.signature(fcombine).bind(None, None)
    except TypeError:
        raise DefinitionError("The combining function of a reducer takes two arguments.") from None
    return Reducer(fcombine, fidentity, str(name))


def _pairwise(name: str) -> Callable[[object, object], PrimExpr]:
    return lambda a, b: PrimExpr(arithmetic.binary(name, operand(a), operand(b)))


def _extreme(end: int) -> Callable[[str], float]:
    return lambda dtype: parse_dtype(dtype).limits[end]


sum = _Sum(_pairwise("add"), lambda dtype: 0, "sum")
min = Reducer(_pairwise("min"), _extreme(1), "min")
max = Reducer(_pairwise("max"), _extreme(0), "max")
sum.__doc__ = "`sum(expr, axis, where=None, init=None)`: adds `expr` over one or more axes, where `where` holds."
min.__doc__ = "`min(expr, axis, where=None, init=None)`: the least `expr` over some axes. `min(a, b)`: the lesser."
max.__doc__ = "`max(expr, axis, where=None, init=None)`: the greatest `expr` over some axes. `max(a, b)`: the greater."
