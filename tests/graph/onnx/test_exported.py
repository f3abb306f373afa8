"""What both of PyTorch's exporters write, with every size dynamic, beside PyTorch itself."""

import warnings

import pytest

import kernelgen as kg
from tests.graph.onnx.making import loaded, outputs, relative_error
from tests.ops.checking import integers, normal

pytestmark = pytest.mark.needs("models")


@pytest.mark.parametrize(
    ("name", "dynamo", "opset"),
    [
        *[("Mobile", False, 11), ("UNet", False, 12), ("Vision", False, 13), ("Decoder", False, 14)],
        *[("Mobile", True, 18), ("UNet", True, 21), ("Vision", True, 20), ("Decoder", True, 23)],
        *[("Recurrent", False, 17), ("Stepping", False, 17)],
    ],
)
def test_one_build_of_an_exported_network_serves_every_size(tmp_path, name, dynamo, opset):
    import torch

    from tests.graph.onnx import networks

    torch.manual_seed(0)
    network, path = getattr(networks, name)().eval(), tmp_path / "model.onnx"
    if name == "Decoder":
        axes = {0: "batch", 1: "length"}
        cases = [integers(*shape, low=0, high=50, dtype="int64") for shape in ((2, 7), (1, 1), (3, 33))]
    elif name in ("Recurrent", "Stepping"):
        axes, cases = {0: "batch", 1: "length"}, [normal(*shape, 6) for shape in ((1, 7), (2, 1), (3, 33))]
    else:
        axes = {0: "batch", 2: "height", 3: "width"}
        cases = [normal(*shape) for shape in ((2, 3, 16, 20), (1, 3, 9, 35), (3, 3, 23, 8))]
    with warnings.catch_warnings(action="ignore"):
        options = {"dynamic_shapes": [axes], "verbose": False} if dynamo else {"dynamic_axes": {"x": axes}}
        example = (torch.from_numpy(cases[0]),)
        given = torch.jit.script(network) if name == "Stepping" else network
        torch.onnx.export(given, example, str(path), input_names=["x"], opset_version=opset, dynamo=dynamo, **options)
    module = loaded(*kg.graph.from_onnx(path), "c")
    for x in cases:
        assert relative_error(outputs(module, {"x": x})[0], network(torch.from_numpy(x)).numpy(force=True)) < 1e-5
