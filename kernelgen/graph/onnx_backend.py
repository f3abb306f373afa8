"""kernelgen as an ONNX back end, with the interface of `onnx.backend.base.Backend`.

A prepared model is built when it is run, for the shapes of that run. Where an operator needs an input's value in
order to be built, such as the shape of a Reshape, it is built for that value too.
"""

from kernelgen.graph._onnx import require_onnx

require_onnx()

from kernelgen.graph._onnx.backend import Backend, BackendRep  # noqa: E402

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_node = Backend.run_node
supports_device = Backend.supports_device


def run_model(model: object, inputs: object, device: str = "CPU", **kwargs: object) -> tuple[object, ...]:
    """Prepares a model, and runs it once."""
    return Backend.prepare(model, device, **kwargs).run(inputs)


def __dir__() -> list[str]:
    return __all__
