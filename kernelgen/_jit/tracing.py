"""Runs a function on placeholders, and gives the definition that it makes."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelgen import ops
from kernelgen._ir.expr import Var
from kernelgen._jit.floats import Tape
from kernelgen._jit.signature import Array, Fixed, Group, Scalar, Size, is_group, leaves, map_group, regroup
from kernelgen._origin import Origin, user_origin
from kernelgen._tensor.constants import constant
from kernelgen._tensor.declare import compute, placeholder, var
from kernelgen._tensor.expression import ExprLike, PrimExpr
from kernelgen._tensor.graph import host_variables
from kernelgen._tensor.scan import ScanOp
from kernelgen._tensor.tensor import PlaceholderOp, Tensor, producers_first
from kernelgen.errors import DefinitionError


class Traced:
    """A module for it takes `args`: the arrays of the call, the constants, the scalars, and then the outputs."""

    def __init__(
        self, function: Callable[..., Any], name: str, arguments: Sequence[Any], keywords: Sequence[str]
    ) -> None:
        self.name = name
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.sizes: dict[str, Any] = {}
        self._tape, self._scalar_count = Tape(sum(isinstance(leaf, Scalar) for leaf in leaves(arguments))), 0
        values = [self._stand_in(argument) for argument in arguments]
        split = len(values) - len(keywords)
        # The function's result, with the position of an output in place of each tensor.
        self.result = self._collect(_run(function, values[:split], dict(zip(keywords, values[split:], strict=True))))
        if not self.outputs:
            raise DefinitionError(
                user_origin(name).explain(
                    f"{name} returns no tensor.", "Return a tensor, or a tuple, list or dict of them."
                )
            )
        stages = producers_first([output.op for output in self.outputs])
        given = {tensor.op for tensor in self.inputs}
        given |= {state.op for op in stages if isinstance(op, ScanOp) for state in op.state_placeholder}
        self.constants = [op.output(0) for op in stages if isinstance(op, PlaceholderOp) and op not in given]
        for tensor in self.constants:
            if tensor.op._values is None:
                rule = f"The placeholder {tensor.name} is not an argument of {name}, so no call can give it values."
                raise DefinitionError(tensor.op._origin.explain(rule, f"Make it a parameter of {name}."))
        scalars = self._scalars(host_variables(stages))
        self.read_scalars = self._tape.reader(scalars) if scalars else None
        self.args: list[Any] = [*self.inputs, *self.constants, *map(PrimExpr, scalars), *self.outputs]

    def _scalars(self, used: Sequence[Var]) -> list[Var]:
        """In the order of the arguments that they come from."""
        positions, sizes = self._tape.variables, {size._node for size in self.sizes.values()}
        for variable in used:
            if variable not in positions and variable not in sizes and not variable.dtype.is_index:
                rule = (
                    f"The variable {variable.name} is not an argument of {self.name}, so no call can give it a value."
                )
                raise DefinitionError(user_origin(self.name).explain(rule, "Pass a float, or use dynamic= for a size."))
        return sorted((variable for variable in used if variable in positions), key=positions.__getitem__)

    def _stand_in(self, argument: Any) -> Any:
        if isinstance(argument, Group):
            return regroup(argument, [self._stand_in(item) for item in argument.items])
        if isinstance(argument, Fixed):
            return argument.value
        if isinstance(argument, Scalar):
            self._scalar_count += 1
            return self._tape.value(self._scalar_count - 1, argument.name, argument.dtype)
        return self._input(argument)

    def _input(self, array: Array) -> Any:
        for size in array.shape:
            if isinstance(size, Size) and size.name not in self.sizes:
                self.sizes[size.name] = var(size.name, size.dtype)
        shape, order = [self.sizes[n.name] if isinstance(n, Size) else n for n in array.shape], array.order
        tensor = placeholder([shape[axis] for axis in order] if order else shape, array.dtype, array.name)
        self.inputs.append(tensor)
        return (
            compute(shape, lambda *i: tensor(*(i[axis] for axis in order)), f"{array.name}.view") if order else tensor
        )

    def _collect(self, value: Any) -> Any:
        if is_group(value):
            return map_group(value, self._collect)
        if isinstance(value, np.ndarray):
            value = constant(value)
        if not isinstance(value, ExprLike):
            if not isinstance(value, int | float | str | np.generic | None):
                rule = f"{self.name} returns a {type(value).__name__}, which a call cannot make anew."
                raise DefinitionError(
                    user_origin(self.name).explain(rule, "Return tensors, in tuples, lists or dicts.")
                )
            return Fixed(type(value), value)
        tensor = ops.asarray(value)
        is_new = not isinstance(tensor.op, PlaceholderOp) and all(tensor._buffer is not t._buffer for t in self.outputs)
        self.outputs.append(tensor if is_new else ops.copy(tensor))
        return len(self.outputs) - 1


def assemble(result: Any, outputs: Sequence[Any]) -> Any:
    """What the function returned, with arrays in place of its tensors."""
    if isinstance(result, int):
        return outputs[result]
    return regroup(result, [assemble(x, outputs) for x in result.items]) if isinstance(result, Group) else result.value


def _run(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except IndexError as error:
        if not str(error).startswith("only integers, slices"):  # NumPy's refusal of an index
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise DefinitionError(
            Origin(place.filename, place.lineno or 0, place.line or place.name).explain(
                "A NumPy array takes only numbers as indices, and not axes or tensors.",
                "Make it a tensor first, with kg.ops.asarray.",
            )
        ) from error
