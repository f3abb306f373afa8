"""What ONNX Runtime's quantisers write, beside ONNX Runtime itself."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest

import kernelgen as kg
from tests.graph.onnx.making import loaded, model, outputs
from tests.graph.onnx.test_quantized import built_operators, codes, floats, scales

pytestmark = pytest.mark.needs("models")


def in_runtime(proto, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    # Its 8-bit products saturate on processors without VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


NETWORK = """(float[n, 4, 6, 6] x) => (float[n, 5] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w, bias) b = Relu(a) c = MaxPool<kernel_shape = [2, 2]>(b)
    d = Conv<pads = [1, 1, 1, 1]>(c, v) e = Add(c, d) f = LeakyRelu<alpha = 0.2>(e) g = Sigmoid(f) h = Mul(f, g)
    i = AveragePool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(h) j = Concat<axis = 1>(i, g) k = GlobalAveragePool(j)
    l = Flatten(k) m = Gemm<transB = 1>(l, u, shift) o = MatMul(m, t) y = Softmax(o) }"""


@pytest.mark.parametrize(("form", "kind"), [("QDQ", "QInt8"), ("QOperator", "QUInt8"), ("dynamic", "QUInt8")])
def test_what_the_quantiser_of_onnx_runtime_writes(form, kind, tmp_path):
    from onnxruntime import quantization

    shapes = {"w": (8, 4, 3, 3), "bias": (8,), "v": (8, 8, 3, 3), "u": (5, 16), "shift": (5,), "t": (5, 5)}
    random = np.random.default_rng(1)
    original = model(NETWORK, **{name: random.standard_normal(shape, "float32") / 4 for name, shape in shapes.items()})
    del original.opset_import[1]
    feeds, path, kind = (
        {"x": random.standard_normal((8, 4, 6, 6), "float32")},
        tmp_path / "q.onnx",
        quantization.QuantType[kind],
    )
    if form == "dynamic":
        quantization.quantize_dynamic(original, path, weight_type=kind)
    else:
        reader = SimpleNamespace(get_next=iter([feeds, None]).__next__)
        quantization.quantize_static(
            original, path, reader, quantization.QuantFormat[form], per_channel=True, activation_type=kind
        )
    mod, params = kg.graph.from_onnx(path, {"n": 8})
    kg.graph.build(mod, "c", params=params).export_library(tmp_path / "libq.so")
    module = kg.graph.GraphModule(kg.runtime.load_module(tmp_path / "libq.so")["default"](kg.cpu()))
    [actual], [expected] = outputs(module, feeds), in_runtime(onnx.load(path), feeds)
    # A tie may round the other way, by one step of 1/255.
    np.testing.assert_allclose(actual, expected, atol=1.01 / 255)
    assert np.mean(abs(actual - expected) < 1e-5) > 0.8


def foreign(text, **initializers):
    proto = model(text, 21, **initializers)
    proto.opset_import[1].domain = "com.microsoft"
    return proto


def check_foreign(proto, feeds, tolerance):
    [actual], [expected] = outputs(loaded(*kg.graph.from_onnx(proto)), feeds), in_runtime(proto, feeds)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual.astype("float64"), expected.astype("float64"), atol=tolerance)


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, True), (4, False), (8, True), (2, False)])
def test_matmul_of_few_bits(bits, has_zeros):
    inputs = 'x, w, s, z, "", b' if has_zeros else 'x, w, s, "", "", b'
    text = f"""(float[2, 3, 40] x) => (y) {{
        y = com.microsoft.MatMulNBits<K = 40, N = 5, bits = {bits}, block_size = 16>({inputs}) }}"""
    zeros = {"z": codes("uint8", 5, -(-3 * bits // 8))} if has_zeros else {}
    proto = foreign(text, w=codes("uint8", 5, 3, 2 * bits), s=scales(5, 3), b=floats(5), **zeros)
    check_foreign(proto, {"x": floats(2, 3, 40)}, 1e-4)
    assert "nn.quantized_dense" in built_operators(proto)


@pytest.mark.parametrize(("dtype", "width"), [(ml_dtypes.int4, 32), (ml_dtypes.uint4, 32), (np.uint8, 16)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gather_from_a_table_of_four_bits(dtype, width, has_zeros):
    text = (
        f"(int64[3] i) => (y) {{ y = com.microsoft.GatherBlockQuantized<block_size = 16>(w, i, s{', z' * has_zeros}) }}"
    )
    zeros = {"z": codes(dtype, 6, width // 16)} if has_zeros else {}
    check_foreign(foreign(text, w=codes(dtype, 6, width), s=scales(6, 2), **zeros), {"i": np.int64([5, 0, -2])}, 0)


@pytest.mark.parametrize(
    "node",
    [
        "QLinearWhere(c, x, s, z, x, t, z, t, z)",
        "QLinearAveragePool<kernel_shape = [2], channels_last = 1>(x, s, z, t, z)",
        "QLinearSoftmax<axis = 1, opset = 11>(x, s, z, small, none)",
        "QGemm<transA = 1, alpha = 0.5>(m, s, z, m, t, z)",
    ],
)
def test_attributes_of_other_nodes(node):
    given = {"s": 0.03, "t": 0.07, "small": 1 / 256, "z": np.array(100, "uint8"), "none": np.array(0, "uint8")}
    text = f"(uint8[2, 3, 4] x) => (y) {{ y = com.microsoft.{node} }}"
    proto = foreign(text, c=floats(2, 3, 4) > 0, m=codes("uint8", 3, 4), **given)
    check_foreign(proto, {"x": codes("uint8", 2, 3, 4)}, 1e-5 if "Gemm" in node else 1)
