"""Inputs whose values are known when they are declared, such as a NumPy array that a traced function uses."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernelgen._core.ir.expr import Buffer
from kernelgen._core.origin import user_origin
from kernelgen._core.subclasses import refuse_subclass
from kernelgen._language.tensor.declare import placeholder
from kernelgen._language.tensor.producers import Input, made_by
from kernelgen._language.tensor.tensor import Tensor, memory_of, producer_of
from kernelgen.errors import ArgumentError, DefinitionError

# An array this small is written into the kernel's source. A larger one is an input that keeps its values.
MOST_LITERALS = 16
OUT_OF_REACH = "This would change a NumPy array that the jitted function cannot follow."


def constant(values: np.ndarray[Any, Any], name: str = "constant") -> Tensor:
    """A placeholder that keeps a copy of its values. `jit` passes them itself; `build` takes it like any input."""
    require_plain(values)
    tensor = placeholder(values.shape, values.dtype, name)
    hold_values(tensor, np.array(values, values.dtype.newbyteorder("="), order="C"))
    memory_of(tensor).is_array, memory_of(tensor).protection = True, OUT_OF_REACH
    return tensor


def hold_values(tensor: Tensor, values: Any) -> None:
    producer = producer_of(tensor)
    assert isinstance(producer, Input)
    producer.values = values


def held_values(buffer: Buffer) -> Any:
    """The array of a constant or of a model's weight, and None for any other tensor."""
    producer = made_by(buffer)
    return producer.values if isinstance(producer, Input) else None


def require_plain(values: object) -> None:
    try:
        refuse_subclass(values)
    except ArgumentError as error:
        raise DefinitionError(user_origin(type(values).__name__).explain(str(error))) from None
