"""Reads ONNX models. The `onnx` package is imported when the first is read."""

from __future__ import annotations

from typing import Any

from kernelgen import nd
from kernelgen._core.extras import need
from kernelgen.graph._ir.function import IRModule


def require_onnx() -> None:
    need("onnx", "onnx", "Reading ONNX models")


def from_onnx(
    model_or_path: Any = None,
    shape: Any = None,
    dtype: Any = "float32",
    opset: int | None = None,
    freeze_params: bool = False,
    convert_config: object = None,
    *,
    model: Any = None,
) -> tuple[IRModule, dict[str, nd.NDArray]]:
    """The module of an ONNX model, and its weights by name. The model is a `ModelProto`, a path, bytes or a file.

    `shape` maps the names of inputs to shapes, or those of dimensions to sizes. The sizes that it leaves open are
    symbolic. `dtype` may map inputs to other types than they declare. `opset` replaces the model's own. With
    `freeze_params` the weights are constants in the module, and the dict is empty. `convert_config` is ignored.
    """
    require_onnx()
    from kernelgen.graph._onnx.inputs import InputTypes
    from kernelgen.graph._onnx.model import convert, required_inputs
    from kernelgen.graph._onnx.reading import read

    source = read(model_or_path if model is None else model)
    types = InputTypes(source.model.graph.input, required_inputs(source), shape, dtype)
    module, weights = convert(source, types, freeze_params, opset=opset)
    return module, {name: nd.array(weights.pop(name)) for name in list(weights)}
