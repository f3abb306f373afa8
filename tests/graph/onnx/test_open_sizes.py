"""A model gives the same with its sizes open as with them bound, or the run is refused."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen.graph import from_onnx
from tests.graph.onnx.making import check, loaded, model, outputs
from tests.ops.checking import normal


def shape_of(module, **shapes):
    return outputs(module, {name: np.zeros(shape) for name, shape in shapes.items()})[0].shape


def assert_is_as_if_bound(proto, *shapes):
    module = loaded(*from_onnx(proto))
    for shape in shapes:
        feeds = {"x": normal(*shape)}
        expected = outputs(loaded(*from_onnx(proto, shape)), feeds)
        for actual, wanted in zip(outputs(module, feeds), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)
    return module


def test_squeeze_with_no_axes_checks_that_an_open_size_is_not_1():
    module = loaded(*from_onnx(model("(float[n, 3, 1, 1] x) => (y) { y = Squeeze(x) }")))
    assert shape_of(module, x=(2, 3, 1, 1)) == (2, 3)
    with pytest.raises(kg.ArgumentError, match="Squeeze node"):
        shape_of(module, x=(1, 3, 1, 1))


def test_an_operator_checks_its_sizes_though_only_its_shape_is_used():
    text = "(float[n] a, float[m] b) => (y) { c = Add(a, b)  s = Shape(c)  y = ConstantOfShape(s) }"
    module = loaded(*from_onnx(model(text)))
    assert shape_of(module, a=3, b=3) == (3,)
    with pytest.raises(kg.ArgumentError, match=r"(?s)Add node.*must be equal"):
        shape_of(module, a=1, b=3)


def test_a_size_of_zero_is_not_taken_for_itself_where_reshape_would_copy():
    text = "(float[a, b] x) => (y) { s = Shape(x)  t = Gather(s, swap)  y = Reshape(x, t) }"
    module = loaded(*from_onnx(model(text, swap=[1, 0])))
    assert shape_of(module, x=(2, 3)) == (3, 2)
    with pytest.raises(kg.ArgumentError, match="would copy"):
        shape_of(module, x=(2, 0))


def test_split_checks_that_its_last_part_exists():
    module = loaded(*from_onnx(model("(float[n] x) => (a, b, c, d) { a, b, c, d = Split<num_outputs = 4>(x) }")))
    assert shape_of(module, x=7) == (2,)
    with pytest.raises(kg.ArgumentError, match="cannot be split"):
        shape_of(module, x=5)


def test_a_resized_length_is_rounded_as_a_float32():
    proto = model('(float[n] x) => (y) { y = Resize(x, "", scale) }', scale=[1.3])
    assert shape_of(assert_is_as_if_bound(proto, (90,), (10,), (7,)), x=90) == (116,)


def test_floats_of_sizes_are_rounded_as_the_model_would():
    text = """(float[n] x) => (y, z, part) {
        n = Shape(x)  real = Cast<to = 1>(n)  part = Div(real, divisor)  whole = Mul(part, divisor)
        a = Cast<to = 7>(whole)  y = ConstantOfShape(a)
        scaled = Mul(real, scale)  low = Floor(scaled)  b = Cast<to = 7>(low)  z = ConstantOfShape(b)
    }"""
    module = assert_is_as_if_bound(model(text, divisor=41.0, scale=1.3), (1,), (41,), (90,))
    assert shape_of(module, x=1) == (0,)


def test_slices_and_pads_that_pass_an_open_end():
    text = """(float[n] x) => (y, z) {
        y = Slice(x, start, end, axis, step)
        n = Shape(x)  rest = Sub(four, n)  pads = Concat<axis = 0>(rest, four)  z = Pad<mode = "wrap">(x, pads)
    }"""
    assert_is_as_if_bound(model(text, 19, start=[-4], end=[-99], axis=[0], step=[-1], four=[4]), (2,), (4,), (6,))


@pytest.mark.parametrize(
    ("axis", "usual", "result", "other", "message"),
    [
        (0, (1, 5), (5,), (2, 5), "cannot be squeezed"),
        (1, (2, 5), (2, 5), (2, 1), "Only the branch for usual .*shape="),
    ],
)
def test_a_branch_on_an_open_size_is_the_usual_one_and_is_checked(axis, usual, result, other, message):
    """As PyTorch exports `squeeze(axis)`."""
    text = """(float[batch, n] x) => (y) {
        shape = Shape(x)  size = Gather(shape, axis)  is_one = Equal(size, one)
        y = If(is_one)
            <then_branch = a () => (r) { r = Squeeze(x, axis) }, else_branch = b () => (r) { r = Identity(x) }>
    }"""
    module = loaded(*from_onnx(model(text, axis=[axis], one=[1])))
    assert shape_of(module, x=usual) == result
    with pytest.raises(kg.ArgumentError, match=message):
        shape_of(module, x=other)


@pytest.mark.parametrize(("length", "count", "go"), [(2, 0, True), (0, 0, True), (2, 2, False)])
def test_a_loop_of_no_steps_has_empty_outputs(length, count, go):
    text = f"""(float[{length}, n] x, float[n] start) => (y, total) {{
        total, y = Loop(count, go, start) <body = g (i, bool c, s) => (bool on, t, row) {{
            on = Identity(c)  row = Gather(x, i)  t = Add(s, row)
        }}>
    }}"""
    module = loaded(*from_onnx(model(text, count=count, go=go)))
    rows, total = outputs(module, {"x": np.ones((length, 3)), "start": [1, 2, 3]})
    assert (rows.shape, rows.dtype, total.tolist()) == ((0, 3), "float32", [1, 2, 3])


def test_a_scan_and_a_recurrent_layer_of_no_steps_have_empty_outputs():
    text = """(float[0, n, 3] x, float[n, 3] start) => (y, z) {
        total, y = Scan(start, x) <num_scan_inputs = 1, scan_output_axes = [-1], body = g (s, e) => (t, u) {
            t = Add(s, e)  u = Neg(t)
        }>
        z = RNN<hidden_size = 2>(x, w, r)
    }"""
    module = loaded(*from_onnx(model(text, w=normal(1, 2, 3), r=normal(1, 2, 2))))
    found = outputs(module, {"x": np.ones((0, 4, 3)), "start": np.ones((4, 3))})
    assert [each.shape for each in found] == [(4, 3, 0), (0, 1, 4, 2)]


def test_a_product_of_open_sizes_does_not_wrap():
    text = "(float[n] x) => (y, z) { n = Shape(x)  y = Mul(n, n)  z = Cast<to = 1>(y) }"
    check(model(text), {"x": normal(100_000)})
