"""From a whole model to a module and its parameters."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from kernelgen._core.dtype import parse_dtype
from kernelgen.errors import DefinitionError, FormatError
from kernelgen.graph._ir.expr import Constant, Tuple, var
from kernelgen.graph._ir.function import Function, IRModule, free_vars
from kernelgen.graph._ir.walk import substitute
from kernelgen.graph._onnx.definitions import opsets_of
from kernelgen.graph._onnx.demands import Demands
from kernelgen.graph._onnx.folding import MOST_ELEMENTS
from kernelgen.graph._onnx.idioms import restore_operators
from kernelgen.graph._onnx.inputs import InputTypes
from kernelgen.graph._onnx.ordering import initializer_names
from kernelgen.graph._onnx.reading import Array, Source
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.values import FourBits, Known, Value, expression_of
from kernelgen.graph._onnx.walk import REFUSED, Scope, Walk


def required_inputs(source: Source) -> list[str]:
    """An input that is also an initializer has that as its default."""
    defaults = set(initializer_names(source.model.graph))
    return [info.name for info in source.model.graph.input if info.name not in defaults]


def _is_weight(value: Known) -> bool:
    """The others are scalars, shapes and axes, which are better written into kernels."""
    return value.array.size > MOST_ELEMENTS or (parse_dtype(value.dtype).is_float and value.ndim > 0)


def convert(
    source: Source,
    types: InputTypes,
    freezes: bool = False,
    fixed: Mapping[str, Array] | None = None,
    opset: int | None = None,
) -> tuple[Any, dict[str, Array]]:
    """The module, and the values of its parameters. The inputs that are `fixed` become constants.

    Loops stay loops, unless the model then cannot be imported: a shape may follow an index, for example.
    """
    demands = Demands()
    try:
        return _converted(source, types, freezes, fixed, opset, demands)
    except (DefinitionError, FormatError):
        if not demands.could_unroll:
            raise
    return _converted(source, types, freezes, fixed, opset, Demands(unrolls=True))


def _converted(
    source: Source, types: InputTypes, freezes: bool, fixed: Mapping[str, Array] | None, opset: int | None,
    demands: Demands,
) -> tuple[Any, dict[str, Array]]:  # fmt: skip
    main, walk = source.model.graph, Walk(source, demands)
    # Before IR version 4, every initializer had to be listed as an input.
    values, declared = walk.initializers(main), {info.name for info in main.input if source.model.ir_version >= 4}
    inputs, weights = [], {}
    for info in main.input:
        if fixed and info.name in fixed:
            values[info.name] = Known(fixed[info.name])
        elif info.name not in values or types.is_bound(info.name):
            try:
                dtype = types.dtype(info)
                values[info.name] = var(info.name, shape=types.shape(info.name), dtype=dtype)
                inputs.append(values[info.name])
                walk.demands.add_input(values[info.name])
            except Unsupported as cause:
                walk.refusals.add("An input", cause, repr(info.name))
                values[info.name] = REFUSED
    for name, given in values.items():
        value = given.stored if isinstance(given, FourBits) else given
        if (
            isinstance(value, Known)
            and not freezes
            and name not in (fixed or ())
            and (name in declared or _is_weight(value))
        ):
            value.expression = var(name, shape=value.shape, dtype=value.dtype)
            weights[name] = value
    opsets = opsets_of(source.model) | ({} if opset is None else {"": opset})
    names = [info.name for info in main.output]
    results = walk.run(main.node, names, Scope(ChainMap(values), opsets, {}))
    constants = {x.expression: Constant(x.array) for x in weights.values() if x.expression in walk.demands.fixed}
    body = restore_operators(substitute(_body(walk, names, results), constants))
    used = {variable.name_hint for variable in free_vars(body)}
    weights = {name: value for name, value in weights.items() if name in used}
    function = Function([*inputs, *(value.expression for value in weights.values())], body)
    return IRModule.from_expr(function), {name: value.array for name, value in weights.items()}


def _body(walk: Walk, names: list[str], results: list[Value]) -> Any:
    for name, result in zip(names, results, strict=True):
        if isinstance(result, list | FourBits | None):
            kind = "optional" if result is None else "sequence" if isinstance(result, list) else result.dtype.upper()
            walk.refusals.add("An output", Unsupported(f"the type {kind}"), repr(name))
    if any(result is REFUSED or isinstance(result, list | FourBits | None) for result in results):
        raise walk.refusals.error(walk.demands.deciding)
    expressions = walk.demands.imposed_on(list(map(expression_of, results)))
    return expressions[0] if len(expressions) == 1 else Tuple(expressions)
