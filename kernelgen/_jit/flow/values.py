"""What a variable may hold where two paths meet, and the one type that it then has."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen import ops
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import BOOL, FLOAT64, INT64, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr
from kernelgen._core.origin import Origin
from kernelgen._jit.flow.python_numbers import LIMIT, TYPES, PythonNumber, magnitude, node_as, number_of, python_type
from kernelgen._jit.flow.scopes import as_traced
from kernelgen._jit.numbers import RuntimeNumber
from kernelgen._jit.signature import GroupSpec, is_group, map_group, regroup
from kernelgen._jit.state import MISSING
from kernelgen._language.tensor import context
from kernelgen._language.tensor.constants import constant
from kernelgen._language.tensor.expression import ExprLike, PrimExpr, constant_of, expr_of, held_node, value_of
from kernelgen._language.tensor.looping import facts_about
from kernelgen._language.tensor.scalars import Element, MixedElement, is_known_now
from kernelgen._language.tensor.tensor import Tensor, buffer_of, memory_of
from kernelgen._language.tensor.whole import Whole, as_tensor, constant_array, is_array
from kernelgen.errors import DefinitionError
from kernelgen.ops import _types as types
from kernelgen.ops._promotion import common_type, kind_of

# A scalar's type: NumPy's, or the class of a Python number.
Kind = DType | type


class Maybe(NamedTuple):
    """What a variable holds that only some paths have bound."""

    value: Any
    is_bound: Any


class MismatchError(DefinitionError):
    """A variable has no one type."""


def refuse_mismatch(origin: Origin, name: str, a: Any, b: Any) -> MismatchError:
    rule = f"{name} may be {_described(a)} or {_described(b)} here, and which it is depends on data."
    return MismatchError(origin.explain(rule, "Give it one dtype and shape on every path."))


def _described(value: Any) -> str:
    if is_an_array(value):
        return f"an array of {value.dtype} with the shape {tuple(value.shape)}"
    if is_group(value):
        return f"a {type(value).__name__} of {len(value)}"
    return "a number" if scalar_kind(value) else repr(value) if isinstance(value, str | None) else "an object"


def is_traced(value: Any) -> bool:
    """Whether only a call can tell its value."""
    if isinstance(value, RuntimeNumber):
        return not is_known_now(value)
    if isinstance(value, PrimExpr) and not isinstance(value, Whole):
        return constant_of(value) is None
    return isinstance(constant_array(value), ExprLike)


def truth(value: Any) -> Any:
    """`bool(value)`, which may be a number that is known only later."""
    if type(value) is bool:
        return value
    if not is_traced(value) or (isinstance(value, Whole) and any(type(n) is not int or n != 1 for n in value.shape)):
        return as_traced(bool, value)
    if isinstance(value, RuntimeNumber):
        return value if python_type(value) is bool else value.derived(bool)
    if isinstance(value, MixedElement):
        return truth_of(node_as(value, BOOL))
    node = expr_of(as_tensor(value)(*[0] * value.ndim) if isinstance(value, Whole) and value.ndim else value)
    return truth_of(make.cast(node, BOOL))


def truth_of(condition: Expr) -> Any:
    condition = simplify(condition, facts_about(condition)) if condition.is_pure else condition
    return number_of(condition)


def is_an_array(value: Any) -> bool:
    return is_array(value) if isinstance(value, Whole) else type(value) is np.ndarray and value.dtype.kind in "biufc"


def is_traced_array(value: Any) -> bool:
    return isinstance(value, Whole) and is_array(value)


def array_of(value: Any) -> Tensor:
    return as_tensor(value) if isinstance(value, Whole) else constant(value)


def new_array(buffer: Buffer) -> Tensor:
    memory_of(array := Tensor(buffer)).is_array = True
    return array


def are_alike(a: Tensor, b: Tensor) -> bool:
    x, y = buffer_of(a), buffer_of(b)
    facts = facts_about(*x.shape, *y.shape)
    sizes = (Poly.of(simplify(m, facts)) == Poly.of(simplify(n, facts)) for m, n in zip(x.shape, y.shape, strict=True))
    return (x.dtype, len(x.shape)) == (y.dtype, len(y.shape)) and all(sizes)


def scalar_kind(value: Any) -> Kind | None:
    if found := python_type(value):
        return found
    is_scalar = isinstance(value, ExprLike | np.number | np.bool_) and not is_an_array(value)
    return kind_of(value) if is_scalar else None


def dtype_of(kind: Kind) -> DType:
    return kind if isinstance(kind, DType) else TYPES[kind]


def common_kind(a: Any, b: Any) -> Kind:
    """That of their sum, unless it could not hold one of them."""
    weak, strong = sorted((a, b), key=lambda value: python_type(value) is None)
    first, second = scalar_kind(weak), scalar_kind(strong)
    assert first and second
    if not isinstance(second, DType):
        return max(first, second, key=list(TYPES).index)  # type: ignore[arg-type]
    if isinstance(first, DType) or first is bool:
        return types.common(dtype_of(first), second)
    if first is complex:
        return common_type([second, first])
    if second.is_inexact:
        with np.errstate(over="ignore"):
            overflows = type(weak) in (int, float) and math.isfinite(weak) and np.isinf(second.numpy().type(weak))
        return types.common(second, FLOAT64) if overflows else second
    if first is float or second.is_bool:
        return TYPES[first]
    # One that nothing is known of is checked when the kernel runs.
    most = weak if type(weak) is int else magnitude(weak)
    return second if second.holds(most, most) or (most >= 2**31 and type(weak) is not int) else INT64


def scalar_of(node: Expr, kind: Kind, bound: float = LIMIT) -> Any:
    if not isinstance(kind, DType):
        return number_of(node, bound)
    return kind.numpy().type(node.value) if isinstance(node, Const) else Element(node)


def are_equal(a: Any, b: Any) -> bool:
    """Whether one value can stand for another that is no array."""
    if a is b or type(a) is not type(b) or isinstance(a, MixedElement):
        return a is b
    if isinstance(a, PythonNumber | Element):
        return held_node(a) is held_node(b)
    return isinstance(a, int | float | complex | str | np.generic | np.dtype | range) and repr(a) == repr(b)


def blank_like(value: Any) -> Any:
    """For a path on which nothing will read it."""
    if is_group(value):
        return regroup(group := map_group(value, blank_like), group.items)
    if is_an_array(value):
        like = buffer_of(array_of(value))
        with context.changed(trace=None):
            return new_array(buffer_of(ops.zeros(list(map(value_of, like.shape)), like.dtype)))
    kind = scalar_kind(value)
    return value if kind is None else scalar_of(node_as(False, dtype_of(kind)), kind)


def flattened(value: Any) -> tuple[Any, list[Any]]:
    """The form of nested containers, and what is in them."""
    leaves: list[Any] = []

    def form(item: Any) -> Any:
        return map_group(item, form) if is_group(item) else leaves.append(item)

    return form(value), leaves


def unflattened(form: Any, leaves: Sequence[Any]) -> Any:
    def build(part: Any, rest: Iterator[Any]) -> Any:
        if not isinstance(part, GroupSpec):
            return next(rest)
        made = regroup(part, [build(item, rest) for item in part.items])
        return made.value if type(made) is Maybe and made.is_bound is True else made

    return build(form, iter(leaves))


def as_maybe(value: Any, like: Any) -> Maybe:
    if value is MISSING:
        return Maybe(blank_like(like.value if type(like) is Maybe else like), False)
    return value if type(value) is Maybe else Maybe(value, True)


class Jump(NamedTuple):
    """Whether a block has ended early, and how."""

    breaks: Expr = make.FALSE
    continues: Expr = make.FALSE
    returns: Expr = make.FALSE
    value: Any = MISSING

    @property
    def happens(self) -> Expr:
        return make.any_of(self[:3])


STAYS = Jump()
