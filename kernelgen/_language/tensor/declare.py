"""Declaring variables, inputs and computed tensors."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import DType, parse_dtype
from kernelgen._core.ir.expr import Expr, Var, int_value
from kernelgen._core.ir.size import MAX_EXPRESSION_NODES, is_too_large
from kernelgen._core.ir.walk import variables
from kernelgen._core.origin import Origin, origin_of, user_origin
from kernelgen._language.tensor import context
from kernelgen._language.tensor.axis import data_axis, dimension_names
from kernelgen._language.tensor.definition import Definition, Reduction
from kernelgen._language.tensor.expression import ExprLike, PrimExpr, index_of, node_of
from kernelgen._language.tensor.one_or_many import as_list
from kernelgen._language.tensor.producers import Computed, Input, new_buffer, output_names
from kernelgen._language.tensor.reducers import reduced_of
from kernelgen._language.tensor.tensor import Tensor, outputs_of
from kernelgen._language.tensor.whole import UsuallyTensor
from kernelgen._language.tensor.wording import counted, shown
from kernelgen.errors import DefinitionError

MAX_RANK = 32

_scope_tag = contextvars.ContextVar("kernelgen_tag", default="")


def var(name: str = "tindex", dtype: object = "int32") -> PrimExpr:
    """A value that is known at the call: a scalar argument, or a size found from the arrays."""
    parsed = parse_dtype(dtype)
    if parsed.lanes > 1:
        raise DefinitionError(f"A variable is a scalar, but {name} is declared {parsed}.")
    if parsed.is_complex:
        raise DefinitionError(f"A variable is real, but {name} is declared {parsed}. Join two with te.complex.")
    return PrimExpr(Var(str(name), parsed, is_from_host=True))


def size_var(name: str = "size", dtype: object = "int32") -> PrimExpr:
    """A variable that stands for a size."""
    return var(name, dtype)


def placeholder(shape: Any, dtype: object = None, name: str = "placeholder") -> Tensor:
    """An input tensor, of float32 unless `dtype` says otherwise."""
    buffer = new_buffer(str(name), parse_dtype("float32" if dtype is None else dtype), parse_shape(shape, name))
    return outputs_of(Input(str(name), [buffer], user_origin(str(name))))[0]


def compute(
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> UsuallyTensor:
    """The tensor whose element at `indices` is `fcompute(*indices)`; several, if that is a tuple."""
    name, extents = str(name), parse_shape(shape, name)
    axes = tuple(map(data_axis, _axis_names(fcompute, len(extents), name), extents))
    try:
        with context.changed(is_in_element=True):
            body = fcompute(*(axis.public.var for axis in axes))
    except IndexError as error:
        refuse_numpy_index(error)
        raise
    values, reduction, dtypes = _unpack(as_list(body), name)
    outputs = [new_buffer(n, dtype, extents) for n, dtype in zip(output_names(name, len(dtypes)), dtypes, strict=True)]
    definition = Definition(tuple(outputs), axes, values, reduction, user_origin(name))
    if is_too_large(definition.inner_expressions):
        rule = f"The expression has more than {MAX_EXPRESSION_NODES:,} operations."
        raise DefinitionError(definition.origin.explain(rule, "Use te.sum for a long sum, or several stages."))
    _check_axes_are_bound(definition)
    tensors = outputs_of(Computed(name, definition, tag or current_tag(), attrs))
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def refuse_numpy_index(error: IndexError) -> None:
    """NumPy hides the error that an axis or a tensor raises when it is taken for a number."""
    if str(error).startswith("only integers, slices"):
        rule = "A NumPy array takes only numbers as indices, and not axes or tensors."
        raise DefinitionError(origin_of(error).explain(rule, "Make it a tensor first, with kg.ops.asarray.")) from error


@contextlib.contextmanager
def tag_scope(tag: str) -> Iterator[None]:
    """Gives `tag` to the operations made inside it. It is also a decorator."""
    token = _scope_tag.set(tag)
    try:
        yield
    finally:
        _scope_tag.reset(token)


def current_tag() -> str:
    return _scope_tag.get()


def parse_shape(shape: Any, name: str) -> tuple[Expr, ...]:
    sizes = list(shape) if isinstance(shape, Iterable) and not isinstance(shape, ExprLike | str) else [shape]
    if len(sizes) > MAX_RANK:
        raise DefinitionError(f"{name} has {counted(len(sizes), 'dimension')}; the limit is {MAX_RANK}.")
    extents = tuple(simplify(index_of(size, f"A size of {name}")) for size in sizes)
    for size, extent in zip(sizes, extents, strict=True):
        if not is_invariant(extent):
            raise DefinitionError(
                f"A size of {name} may use numbers and te.var only, but {size!r} uses an axis or a tensor."
            )
        if not 0 <= (known := int_value(extent) or 0) < 2**63:
            reason = "is negative" if known < 0 else "needs more than 63 bits"
            raise DefinitionError(f"{size!r} cannot be a size of {name}: it {reason}.")
    return extents


def _axis_names(fcompute: Callable[..., Any], rank: int, name: str) -> list[str]:
    signature = None
    try:
        signature = inspect.signature(fcompute)
        bound = signature.bind(*range(rank))
    except (TypeError, ValueError):
        given = shown(fcompute) if signature is None else f"a function of {signature}"
        rule = f"{name} has {counted(rank, 'dimension')}, so it needs a function of {counted(rank, 'index')}"
        raise DefinitionError(f"{rule}, not {given}.") from None
    named = [parameter for parameter, position in bound.arguments.items() if not isinstance(position, tuple)]
    return named + (dimension_names(rank) if rank > 1 else ["element"] * rank)[len(named) :]


def _unpack(results: list[Any], name: str) -> tuple[tuple[Expr, ...], Reduction | None, Sequence[DType]]:
    if not results or any(result is None for result in results):
        raise DefinitionError(f"The function that computes {name} returns nothing.")
    if not (parts := list(filter(None, map(reduced_of, results)))):
        values = tuple(map(node_of, results))
        return values, None, [value.dtype for value in values]
    reduction, sources, *_ = parts[0]
    expected = [(reduction, position) for position in range(len(sources))]
    if len(parts) != len(results) or [(part.reduction, part.position) for part in parts] != expected:
        raise DefinitionError(
            f"The outputs of {name} must be all the results of one reduction, in order. "
            "Reduce a tuple with te.comm_reducer, or use a te.compute for each output."
        )
    return sources, reduction, [part.dtype for part in parts]


def _check_axes_are_bound(definition: Definition) -> None:
    data = {axis.var for axis in definition.axes}
    every = data | {axis.var for axis in definition.reduction_axes}
    for expressions, bound in ((definition.inner_expressions, every), (definition.outer_expressions, data)):
        for variable in variables(*expressions):
            if variable.dtype.is_index and variable not in bound:
                raise _unbound_axis(definition.origin, variable, is_reduced=variable in every)


def _unbound_axis(origin: Origin, variable: Var, is_reduced: bool) -> DefinitionError:
    if is_reduced:
        rule = f"{variable.name} is being reduced over, so it has no value in init= or in the range of another axis."
        return DefinitionError(origin.explain(rule, "Use where= to leave points out of a reduction."))
    rule = f"{variable.name} is neither an index of {origin.action} nor an axis that it reduces over."
    return DefinitionError(origin.explain(rule, f"To reduce over it, use te.sum(..., axis={variable.name})."))
