"""The call that a page shows: the user's own, or one that is made up."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen._core.dtype import Number
from kernelgen._core.ir.evaluate import evaluate, shape_of
from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.ir.program import Program
from kernelgen._core.ir.walk import variables
from kernelgen._language.tensor.expression import PrimExpr
from kernelgen._runtime.calls import arguments
from kernelgen._runtime.calls.in_python import bind_sizes
from kernelgen._runtime.calls.scalars import scalar_reader
from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen._runtime.interop.entries import on_host
from kernelgen.errors import ArgumentError

# Tried in turn for the sizes that are left open, until the program's checks pass.
_GUESSES = (64, 256, 1024, 8, 1, 0)


class Example(NamedTuple):
    """It goes by position, since a program from the cache has variables of its own."""

    # None if no guess suits the program.
    numbers: Sequence[Number] | None
    arrays: Mapping[int, Any]

    def values_in(self, program: Program) -> dict[Var, Number]:
        return dict(zip(_unknowns(program), self.numbers or (), strict=False))


def by_name(sizes: Mapping[Any, Any], programs: Sequence[Program]) -> dict[str, float]:
    if not isinstance(sizes, Mapping):
        raise ArgumentError(f'sizes= maps names to numbers, as in {{"n": 1024}}, and is not {sizes!r}.')
    unknowns = {var.name: var for program in programs for var in _unknowns(program)}
    named = {str(key.name if isinstance(key, PrimExpr) else key): value for key, value in sizes.items()}
    for name, value in named.items():
        if name not in unknowns:
            raise ArgumentError(
                f"sizes= names {name!r}, but the sizes and scalars are: {', '.join(unknowns) or 'none'}."
            )
        if not isinstance(value, numbers.Real if unknowns[name].dtype.is_float else numbers.Integral):
            raise ArgumentError(f"sizes= gives the {unknowns[name].dtype} {name} the value {value!r}.")
    return named


def example_for(program: Program, args: Sequence[Any] | None, named: Mapping[str, float]) -> Example:
    unknowns = _unknowns(program)
    if args is not None:
        arrays, values = _bind(program, args)
        return Example([values[var] for var in unknowns], arrays)
    for values in _proposals(unknowns, named):
        buffers = [param for param in program.params if isinstance(param, Buffer)]
        shapes = {buffer: shape_of(buffer, values) for buffer in buffers}
        try:
            for buffer, shape in shapes.items():
                if min(shape, default=0) < 0:
                    raise ArgumentError(f"These sizes give {buffer.name} the shape {shape}, which is negative.")
            bind_sizes(program, shapes, {var: values[var] for var in program.params if isinstance(var, Var)})
        except ArgumentError:
            if unknowns and all(var.name in named for var in unknowns):
                raise
        else:
            return Example(list(values.values()), {})
    return Example(None, {})


def known_value(amount: Expr, values: Mapping[Var, Number]) -> int | None:
    """None if it depends on data, or on a variable that has no value."""
    is_known = amount.is_pure and values.keys() >= set(variables(amount))
    return int(evaluate(amount, values)) if is_known else None


def _unknowns(program: Program) -> list[Var]:
    scalars = [param for param in program.params if isinstance(param, Var)]
    return list(dict.fromkeys([*scalars, *(rule.var for rule in program.sizes)]))


def _proposals(unknowns: Sequence[Var], named: Mapping[str, float]) -> Iterator[dict[Var, Number]]:
    def value(var: Var, guess: int) -> Number:
        made_up = min(guess, int(var.dtype.limits[1])) if var.dtype.is_integer else var.dtype.convert(1)
        return (float if var.dtype.is_float else int)(named.get(var.name, made_up))

    return ({var: value(var, guess) for var in unknowns} for guess in _GUESSES)


def _bind(program: Program, args: Sequence[Any]) -> tuple[dict[int, Any], dict[Var, Number]]:
    arrays, shapes, scalars = {}, {}, {}
    for position, (param, given) in enumerate(zip(program.params, args, strict=False)):
        label = arguments.label(program, position)
        if isinstance(param, Var):
            scalars[param] = scalar_reader(param.dtype, label)(given).item()
            continue
        array = arrays[position] = given if isinstance(given, NDArray) else np.asarray(on_host(given))
        dtype, rank = param.dtype, len(param.shape)
        is_typed = getattr(array.dtype, "name", array.dtype) in (str(dtype), str(dtype.scalar))
        if not is_typed or len(array.shape) not in (rank, rank + (dtype.lanes > 1)):
            raise ArgumentError(
                f"{label} must be a {dtype} array of rank {rank}, but is {array.dtype} of shape {array.shape}."
            )
        shapes[param] = tuple(array.shape[:rank])
    return arrays, bind_sizes(program, shapes, scalars)
