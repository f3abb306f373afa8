"""Quantised models, against ONNX's reference."""

import ml_dtypes
import numpy as np
import pytest

import kernelgen as kg
from kernelgen.errors import DefinitionError, FormatError
from kernelgen.graph.transform import _optimized
from tests.graph.onnx.making import check, loaded, model, operators, outputs

RANDOM = np.random.default_rng(0)


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(RANDOM.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def scales(*shape):
    """Powers of two, so that the reference's floats are exact."""
    return np.asarray(2.0 ** RANDOM.integers(-7, -4, shape), "float32")


def floats(*shape):
    return RANDOM.standard_normal(shape, "float32")


def built_operators(proto):
    return operators({"main": _optimized(kg.graph.from_onnx(proto, freeze_params=True)[0]["main"])})


def weight_bytes(proto):
    mod, params = kg.graph.from_onnx(proto)
    return sum(array.numpy().nbytes for array in kg.graph.build(mod, "c", params=params).get_params().values())


PRODUCTS = {
    "padded": ("n, 4, 5, 5", (8, 4, 3, 3), 0, "Conv<pads = [1, 0, 2, 1], strides = [1, 2]>"),
    "grouped": ("n, 4, 5, 5", (6, 2, 2, 2), 0, 'Conv<group = 2, auto_pad = "SAME_LOWER", dilations = [2, 1]>'),
    "depthwise": ("n, 8, 5", (8, 1, 3), 0, "Conv<group = 8, pads = [1, 1]>"),
    "matmul": ("n, 3, 7", (7, 5), 1, "MatMul"),
    "gemm": ("n, 7", (5, 7), 0, "Gemm<transB = 1, alpha = 0.5>"),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(("left", "right", "per_channel"), [("uint8", "int8", True), ("int8", "uint8", False)])
def test_products_of_dequantised_tensors_are_exact_in_integers(name, left, right, per_channel):
    shape, weights, axis, operator = PRODUCTS[name]
    each = [weights[axis]] * per_channel
    text = f"""({left}[{shape}] x) => (y) {{
        a = DequantizeLinear(x, xs, xz) b = DequantizeLinear<axis = {axis}>(w, ws, wz) y = {operator}(a, b) }}"""
    given = {"xs": scales(), "xz": codes(left), "ws": scales(*each), "wz": codes(right, *each)}
    proto = model(text, 21, w=codes(right, *weights), **given)
    cases = ({"x": codes(left, n, *map(int, shape.split(",")[1:]))} for n in (1, 2))
    check(proto, *cases, target="c" if name in ("padded", "matmul") else "sim")
    assert "dequantize" not in built_operators(proto)


def test_integer_nodes_take_zero_points_that_are_inputs():
    text = """(uint8[2, 3, 5] a, uint8[5, 4] b, uint8[2, 3, 1] p, uint8[4] q, uint8 z, uint8[2, 3, 2] w) => (y, v) {
        y = MatMulInteger(a, b, p, q) v = ConvInteger<pads = [1, 1]>(a, w, z, z) }"""
    shapes = {"a": (2, 3, 5), "b": (5, 4), "p": (2, 3, 1), "q": (4,), "z": (), "w": (2, 3, 2)}
    check(model(text), {name: codes("uint8", *shape) for name, shape in shapes.items()})


def test_a_scale_along_the_sum_is_not_taken_out_of_it():
    text = "(int8[3, 4] x) => (y) { a = DequantizeLinear(x, s) b = DequantizeLinear<axis = 0>(w, s) y = MatMul(a, b) }"
    check(model(text, 21, w=codes("int8", 4, 4), s=np.float32([1, 2, 4, 8])), {"x": codes("int8", 3, 4)})


def test_a_sum_that_could_overflow_int32_stays_in_floats():
    text = "(uint8[1, 70000] x) => (y) { a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) y = MatMul(a, b) }"
    proto = model(text, 21, w=np.full((70000, 1), -128, "int8"), s=1.0)
    [total] = outputs(loaded(*kg.graph.from_onnx(proto), "c"), {"x": np.full((1, 70000), 255, "uint8")})
    np.testing.assert_allclose(total, [[-128 * 255 * 70000]], rtol=1e-4)


@pytest.mark.parametrize(("scale", "is_narrow"), [(0.25, True), (-0.25, False)])
def test_pools_and_reshapes_work_on_the_integers_if_that_keeps_their_order(scale, is_narrow):
    text = """(int8[1, 2, 4, 4] x) => (y) {
        a = DequantizeLinear(x, s, z) b = MaxPool<kernel_shape = [2, 2]>(a) c = Flatten(b) y = QuantizeLinear(c, s, z)
    }"""
    proto = model(text, 21, s=scale, z=np.array(3, "int8"))
    check(proto, {"x": codes("int8", 1, 2, 4, 4)})
    assert ("dequantize" not in built_operators(proto)) == is_narrow


def test_dynamic_quantisation():
    proto = model("(float[n, 9] x) => (y, scale, zero) { y, scale, zero = DynamicQuantizeLinear(x) }")
    cases = floats(3, 9), abs(floats(1, 9)), -abs(floats(40, 9))
    mod = check(proto, *({"x": x} for x in cases), target="c")
    y, scale, zero = outputs(loaded(mod, {}, "c"), {"x": np.zeros((1, 9), "float32")})
    assert (y.any(), scale, zero) == (False, 1, 0)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
@pytest.mark.parametrize(("axis", "operator"), [(0, "MatMul"), (1, "MatMul"), (1, "Gemm<transB = 1>")])
def test_blocked_weights(dtype, axis, operator):
    text = f"""(float[2, 11] x) => (y) {{
        b = DequantizeLinear<axis = {axis}, block_size = 4>(w, s, z) y = {operator}(x, b) }}"""
    blocks = (11, 3) if axis else (3, 11)
    proto = model(text, 21, w=codes(dtype, 11, 11), s=scales(*blocks), z=codes(dtype, *blocks))
    check(proto, {"x": np.round(floats(2, 11) * 8)})
    assert ("nn.quantized_dense" in built_operators(proto)) == (not axis or "Gemm" in operator)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_activations_of_four_bits_saturate(dtype):
    text = "(float[20] x) => (y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    check(model(text, 21, s=0.5, z=np.array(2, dtype)), {"x": np.linspace(-9, 9, 20, dtype="float32")})


@pytest.mark.parametrize("body", ["y = QuantizeLinear(x, s, z)", "y = Transpose(z)"])
def test_four_bits_are_refused_elsewhere(body):
    with pytest.raises(DefinitionError, match="type INT4"):
        kg.graph.from_onnx(model(f"(float[2] x) => (y) {{ {body} }}", 21, s=0.5, z=np.array(2, ml_dtypes.int4)))


def test_the_number_of_scales_is_checked():
    text = "(int8[2, 9] x) => (y) { y = DequantizeLinear<axis = 1, block_size = 4>(x, s) }"
    with pytest.raises(DefinitionError, match="2 scales or zero points where 3"):
        kg.graph.from_onnx(model(text, 21, s=scales(2, 2)))
    with pytest.raises(FormatError, match="no axis 2"):
        kg.graph.from_onnx(model(text.replace("axis = 1", "axis = 2"), 21, s=scales(2, 3)))


@pytest.mark.parametrize(
    ("x", "operator", "dtype", "shape"),
    [
        ("uint8[32, 128]", "MatMul", np.int8, (128, 128)),
        ("float[32, 128]", "MatMul", np.int8, (128, 128)),
        ("float[32, 128]", "MatMul", ml_dtypes.int4, (128, 128)),
        ("float[1, 32, 8, 8]", "Conv", ml_dtypes.int4, (64, 32, 2, 2)),
    ],
)
def test_weights_stay_as_small_as_in_the_file(x, operator, dtype, shape):
    first = "Identity(x)" if "float" in x else "DequantizeLinear(x, s)"
    text = f"({x} x) => (y) {{ a = {first} b = DequantizeLinear(w, s) y = {operator}(a, b) }}"
    proto = model(text, 21, w=codes(dtype, *shape), s=0.5)
    assert weight_bytes(proto) < 1.1 * proto.ByteSize()
