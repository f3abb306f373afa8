"""The layers of `kg.ops.nn` as functions of expressions, which also take the classic arguments."""

from typing import TYPE_CHECKING, Any

from kernelgen import ops
from kernelgen.graph._ir.classic_layers import layers
from kernelgen.graph._ir.classic_operators import operators_of

# Packing works on arrays, before there is a graph.
_LAYERS = {**operators_of(ops.nn, layers()), "quantize_weights": ops.nn.quantize_weights}
globals().update(_LAYERS)
__all__ = sorted(_LAYERS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


def __dir__() -> list[str]:
    return __all__
