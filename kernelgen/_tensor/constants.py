"""Inputs whose values are known when they are declared, such as a NumPy array that a traced function uses."""

from __future__ import annotations

from typing import Any

import numpy as np

from kernelgen._tensor.declare import placeholder
from kernelgen._tensor.tensor import Tensor


def constant(values: np.ndarray[Any, Any], name: str = "constant") -> Tensor:
    """A placeholder that keeps a copy of its values. `jit` passes them itself; `build` takes it like any input."""
    tensor = placeholder(values.shape, values.dtype, name)
    tensor.op._values = np.array(values, values.dtype.newbyteorder("="), order="C")
    return tensor
