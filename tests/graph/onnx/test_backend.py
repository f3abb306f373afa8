"""`onnx.backend`'s interface. `conformance.py` runs the package's own cases through it."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import kernelgen as kg
from kernelgen.graph import onnx_backend
from kernelgen.graph._onnx.operators import CONVERTERS
from tests.graph.onnx import conformance
from tests.graph.onnx.making import model
from tests.ops.checking import normal

RESHAPE = model("(float[n] x, int64[2] shape) => (y, z) { y = Reshape(x, shape) z = Neg(x) }")


def test_a_model_is_built_again_for_other_shapes_and_for_values_that_it_needs():
    prepared = onnx_backend.prepare(RESHAPE, target="sim")
    for size, shape in ((6, (2, 3)), (6, (3, 2)), (4, (2, 2)), (6, (2, 3))):
        x = normal(size, seed=shape[0])
        results = prepared.run({"shape": np.array(shape), "x": x} if size == 4 else [x, np.array(shape)])
        np.testing.assert_array_equal(results[0], x.reshape(shape), strict=True)
        np.testing.assert_array_equal(results["z"], -x, strict=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([normal(6)], "1 arrays were given"),
        ({"x": normal(6), "size": np.array([2, 3])}, "'size'.* were given"),
        ([np.zeros(6), np.array([2, 3])], "'x' must be float32, not float64"),
        ([normal(6, 1), np.array([2, 3])], r"'x' is given the shape \(6, 1\)"),
    ],
)
def test_wrong_inputs_are_named(inputs, message):
    with pytest.raises(kg.ArgumentError, match=message):
        onnx_backend.run_model(RESHAPE, inputs)


def test_a_node_runs_alone():
    node = onnx.helper.make_node("Clip", ["x", "", "top"], ["y"])
    assert onnx_backend.run_node(node, [np.int32([1, 5]), np.int32(3)])[0].tolist() == [1, 3]


def test_devices_and_models_are_asked_about_without_an_error():
    unknown = model("(float[2] x) => (y) { y = custom.Mystery(x) }")
    assert [onnx_backend.supports_device(name) for name in ("CPU", " cpu ", "TPU")] == [True, True, False]
    assert [onnx_backend.is_compatible(each) for each in (RESHAPE, unknown)] == [True, False]
    with pytest.raises(kg.DefinitionError, match=r"custom\.Mystery"):
        onnx_backend.prepare(unknown)


@pytest.mark.parametrize(
    ("operator", "expected", "verdict"),
    [
        ("Neg", np.float32([-1]), "passed"),
        ("Neg", np.float32([1]), "wrong"),
        ("Neg", np.float64([-1]), "wrong"),
        ("MatMul", np.float32([-1]), "wrong"),
        ("custom.Mystery", np.float32([-1]), "refused"),
    ],
)
def test_the_conformance_run_tells_its_verdicts_apart(operator, expected, verdict):
    proto = model(f"(float[1] x) => (y) {{ y = {operator}(x) }}")
    case = SimpleNamespace(model=proto, data_sets=[([np.float32([1])], [expected])], rtol=1e-3, atol=0)
    assert conformance.judge(case, "sim").verdict == verdict


def test_the_page_lists_every_converter():
    assert {name.removeprefix("com.microsoft.") for name in CONVERTERS} <= conformance.listed_operators()
