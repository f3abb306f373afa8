"""The converters. An operator that has none is expanded from its body in the specification, if there is one."""

from kernelgen.graph._onnx.node import CONVERTERS
from kernelgen.graph._onnx.operators import (
    control,
    creation,
    elementwise,
    indexing,
    layers,
    microsoft,
    quantized,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
    windows,
)

__all__ = [
    "CONVERTERS", "control", "creation", "elementwise", "indexing", "layers", "microsoft", "quantized", "recurrent",
    "reductions", "resampling", "sequences", "shapes", "windows",
]  # fmt: skip
