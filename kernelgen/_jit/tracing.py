"""Runs a function on placeholders, and gives the definition that it makes."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kernelgen import ops
from kernelgen._ir.expr import Var
from kernelgen._jit.floats import Tape
from kernelgen._jit.signature import Array, Fixed, Group, Held, Scalar, Size, is_group, leaves, map_group, regroup
from kernelgen._origin import Origin, user_origin
from kernelgen._tensor.constants import constant
from kernelgen._tensor.declare import compute, placeholder, var
from kernelgen._tensor.expression import ExprLike, PrimExpr
from kernelgen._tensor.graph import host_variables
from kernelgen._tensor.scan import ScanOp
from kernelgen._tensor.tensor import Operation, PlaceholderOp, Tensor, producers_first
from kernelgen.errors import DefinitionError

# Gives the function and the objects that it is passed, with stand-ins for the captured values.
Roots = Callable[[Sequence[Any]], Sequence[Any]]


class Traced:
    """A module for it takes `args`: the call's arrays and the captured ones, constants, scalars, and then outputs."""

    def __init__(
        self, roots: Roots, name: str, arguments: Sequence[Any], keywords: Sequence[str], captured: Sequence[Any] = ()
    ) -> None:
        self.name = name
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.sizes: dict[str, Any] = {}
        forms = [leaf for leaf in leaves([*arguments, *captured]) if isinstance(leaf, Array | Scalar)]
        self._tape, self._scalar_count = Tape(sum(isinstance(form, Scalar) for form in forms)), 0
        stand_ins = list(map(self._stand_in, forms))
        function, *_ = objects = roots(stand_ins[len(forms) - len(captured) :])
        unplaced = iter(stand_ins)
        values = [_argument(argument, unplaced, objects) for argument in arguments]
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
        self._drop_unread(captured, stages)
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

    def _drop_unread(self, captured: Sequence[Any], stages: Sequence[Operation]) -> None:
        positions = [position for position, form in enumerate(captured) if isinstance(form, Array)]
        count, read = len(self.inputs) - len(positions), set(stages)
        tensors = dict(zip(positions, self.inputs[count:], strict=True))
        # Of the captured arrays that no kernel needs.
        self.unread = [position for position, tensor in tensors.items() if tensor.op not in read]
        self.inputs[count:] = [tensor for tensor in tensors.values() if tensor.op in read]

    def _stand_in(self, argument: Array | Scalar) -> Any:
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


def _argument(form: Any, stand_ins: Iterator[Any], objects: Sequence[Any]) -> Any:
    if isinstance(form, Group):
        return regroup(form, [_argument(item, stand_ins, objects) for item in form.items])
    if isinstance(form, Held):
        return objects[form.position]
    return form.value if isinstance(form, Fixed) else next(stand_ins)


def assemble(result: Any, outputs: Sequence[Any]) -> Any:
    """What the function returned, with arrays in place of its tensors."""
    if isinstance(result, int):
        return outputs[result]
    return regroup(result, [assemble(x, outputs) for x in result.items]) if isinstance(result, Group) else result.value


def wants_a_tensor(error: Exception) -> bool:
    """Whether it comes from NumPy's being given a tensor, as for an index."""
    is_conversion = any(frame.f_code.co_name == "__array__" for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, DefinitionError) and (is_conversion or isinstance(error.__cause__, IndexError))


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
