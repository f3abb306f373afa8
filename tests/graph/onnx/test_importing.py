"""Inputs, parameters, shape arithmetic, and what is refused."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen.graph import from_onnx
from tests.graph.onnx.making import check, loaded, model, operators, outputs
from tests.ops.checking import integers, normal

PAIR = model("(float[batch, n] a, float[batch, 3] b) => (x, y) { x = Neg(a) y = Neg(b) }")


def shapes(mod):
    return "; ".join(", ".join(map(str, param.shape)) for param in mod["main"].params)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (None, "batch, n; batch, 3"),
        ({"batch": 2}, "2, n; 2, 3"),
        ({"a": (2, np.int64(5))}, "2, 5; 2, 3"),
        ({"a": [None, 5]}, "batch, 5; batch, 3"),
        ({"a": (-1, "m")}, "batch, m; batch, 3"),
        ({"a": (2, 5), "b": (4, 3)}, "2, 5; 4, 3"),
    ],
)
def test_shape_binds_inputs_and_dimensions(shape, expected):
    assert shapes(from_onnx(PAIR, shape)[0]) == expected


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"c": (1,)}, "names 'c', but the inputs are 'a', 'b', and their dimensions are named 'batch', 'n'"),
        ({"b": (2, 4)}, r"given the shape \(2, 4\), but has \('batch', 3\)"),
        ({"a": (2,)}, "given the shape"),
        ({"a": (2, 5), "batch": 3}, "'batch' both 3 and 2"),
        ({"n": 1.5}, "the size 1.5"),
        ((2, 5), "must be a dict"),
    ],
)
def test_a_shape_that_cannot_be_is_explained(shape, message):
    with pytest.raises(kg.DefinitionError, match=message):
        from_onnx(PAIR, shape)


def test_weights_are_parameters_that_may_be_replaced_or_frozen():
    proto = model("(float[2] x) => (y) { v = Neg(w) y = Mul(x, v) }", w=[2.0, 3.0], unused=[1.0])
    mod, params = from_onnx(proto)
    assert list(params) == ["w"]
    assert outputs(loaded(mod, {"w": np.float32([5, 7])}), {"x": np.ones(2)})[0].tolist() == [-5, -7]
    mod, params = from_onnx(proto, freeze_params=True)
    assert (params, shapes(mod)) == ({}, "2")


def test_a_weight_that_decides_a_shape_is_no_parameter():
    proto = model('(float[2] x) => (y) { r = Resize(x, "", scale) y = Mul(r, scale) }', scale=[2.0])
    assert from_onnx(proto)[1] == {}
    check(proto, {"x": normal(2)})


@pytest.mark.parametrize(("ir_version", "expected"), [(3, []), (10, ["k"])])
def test_an_initializer_is_the_default_of_an_input_from_ir_version_4(ir_version, expected):
    proto = model("(float[2] x, float k) => (y) { y = Mul(x, k) }", 9, ir_version, k=2.0)
    assert list(from_onnx(proto)[1]) == expected


def test_one_build_of_attention_serves_every_batch_and_length():
    """As TorchScript writes it, with its shapes as tensors."""
    text = """(int64[batch, length] ids, int64[batch, length] mask) => (y) {
        shape = Shape(ids)  b = Gather(shape, zero)  n = Gather(shape, one)
        b1 = Unsqueeze(b, first)  n1 = Unsqueeze(n, first)
        places = Slice(table, first, n1)  words = Gather(table, ids)  x = Add(places, words)
        split = Concat<axis = 0>(b1, n1, rest)  heads = Reshape(x, split)
        q = Transpose<perm = [0, 2, 1, 3]>(heads)  k = Transpose<perm = [0, 2, 3, 1]>(heads)  scores = MatMul(q, k)

        wanted = Concat<axis = 0>(b1, open, n1, n1)  is_open = Equal(wanted, open)  full = Where(is_open, one, wanted)
        rows = Unsqueeze(mask, middle)  square = Expand(rows, full)  is_word = Cast<to = 9>(square)
        steps = Range(zero, n, one)  column = Unsqueeze(steps, open)  is_past = LessOrEqual(steps, column)
        is_seen = And(is_word, is_past)  logits = Where(is_seen, scores, least)

        weights = Softmax(logits)  context = MatMul(weights, q)  joined = Transpose<perm = [0, 2, 1, 3]>(context)
        flat = Concat<axis = 0>(b1, open)  all = Reshape(joined, flat)
        last = Concat<axis = 0>(b1, open, width)  y = Reshape(all, last)
    }"""
    numbers = {"zero": 0, "one": 1, "first": [0], "open": [-1], "rest": [2, -1], "middle": [1, 2], "width": [8]}
    proto = model(text, 16, table=normal(20, 8), least=-1e9, **numbers)

    def feeds(batch, length):
        mask = np.int64(np.arange(length) <= np.arange(batch)[:, None] + length // 2)
        return {"ids": integers(batch, length, low=0, dtype="int64"), "mask": mask}

    mod = check(proto, feeds(1, 1), feeds(3, 5), feeds(2, 19))
    assert str(mod["main"].ret_type) == "Tensor[(batch, length, 8), float32]"
    with pytest.raises(kg.ArgumentError, match="must be equal, but are 20 and 21"):
        loaded(*from_onnx(proto)).run(**feeds(1, 21))


def test_sizes_are_scaled_and_divided_exactly():
    text = """(float[a, b] x) => (halved, cancelled, value) {
        a = Shape<end = 1>(x)  b = Shape<start = 1>(x)  real = Cast<to = 1>(b)
        scaled = Mul(real, half)  low = Floor(scaled)  count = Cast<to = 7>(low)  halved = Slice(x, zero, count, one)
        size = Mul(a, b)  again = Div(size, a)  cancelled = ConstantOfShape(again)
        root = Sqrt(scaled)  value = Div(x, root)
    }"""
    proto = model(text, half=0.5, zero=[0], one=[1])
    mod = check(proto, {"x": normal(2, 7)}, {"x": normal(3, 1)})
    assert str(mod["main"].ret_type.fields[1]) == "Tensor[(b), float32]"


def test_a_shape_may_come_from_any_operators_on_constants():
    text = (
        "(float[16] x) => (y) { c = Pow(two, two) r = Relu(c) n = Cast<to = 7>(r) s = Expand(n, k) y = Reshape(x, s) }"
    )
    assert from_onnx(model(text, two=2.0, k=[2]))[0]["main"].ret_type.shape == (4, 4)


def test_branches_loops_functions_and_omitted_inputs_are_resolved():
    text = """(float[n, 1] x) => (y) {
        last = Shape<start = 1>(x)  is_one = Equal(last, one)
        flat = If(is_one) <
            then_branch = a () => (r) { r = Squeeze(x, one) },
            else_branch = b () => (r) { r = custom.NeverReached(x) }>
        total = Loop(three, yes, flat) <body = c (i, bool go, s) => (bool on, t) { on = Identity(go) t = Add(s, flat) }>
        y = custom.Limit<top = 2.5>(total)
    }
    <domain: "custom", opset_import: ["": 18]> Limit<top>(v) => (w) {
        high = Constant<value_float: float = @top>()  w = Clip(v, "", high)
    }"""
    module = loaded(*from_onnx(model(text, one=[1], three=3, yes=True)))
    assert outputs(module, {"x": np.float32([[-1], [0.5], [1]])})[0].tolist() == [-4, 2, 2.5]


def test_a_product_with_a_bias_keeps_its_factors_in_16_bits():
    mod, _ = from_onnx(model("(float16[2, 2] a, float16[2] c) => (y) { y = Gemm<transB = 1>(a, a, c) }"))
    assert operators(mod) == ["nn.dense", "astype", "add", "astype"]


def test_softmax_keeps_the_meaning_of_its_opset():
    x = normal(2, 3, 4)
    for opset, axes in ((11, (1, 2)), (13, 1)):
        module = loaded(*from_onnx(model("(float[2, 3, 4] x) => (y) { y = Softmax<axis = 1>(x) }", opset)))
        np.testing.assert_allclose(outputs(module, {"x": x})[0], np.exp(x) / np.exp(x).sum(axes, keepdims=True), 1e-5)


def test_one_error_lists_all_that_is_unsupported():
    text = """(float[n] x, int64[1] shape, string[1] text) => (y, z, w) {
        [first] a = custom.Mystery(x)  b = custom.Mystery(a)  y = Det(b)  z = Reshape(x, shape)  w = NonZero(x)
    }"""
    with pytest.raises(kg.DefinitionError) as caught:
        from_onnx(model(text))
    assert str(caught.value).split("\n  ")[1:] == [
        "An input: the element type STRING (at 'text')",
        "Det (at 'y')",
        "NonZero: the shape of its result depends on data (at 'w')",
        "Reshape: the input 'shape' is computed at run time, but must be known at import (at 'z')",
        "custom.Mystery (at 'first' and 1 more)",
    ]


def test_a_node_is_listed_though_it_reads_one_that_is_refused():
    text = "(float[n] x) => (y) { noise = RandomNormalLike(x)  a = Relu(noise)  y = NonZero(a) }"
    with pytest.raises(kg.DefinitionError) as caught:
        from_onnx(model(text))
    assert [line.split()[0] for line in str(caught.value).split("\n  ")[1:]] == ["NonZero:", "RandomNormalLike"]


@pytest.mark.parametrize(("opset", "message"), [(6, "Add: its form of opset 6"), (999, "opset 999 is newer than")])
def test_an_opset_whose_meaning_is_unknown_is_refused(opset, message):
    with pytest.raises(kg.DefinitionError, match=message):
        from_onnx(model("(float[2] x) => (y) { y = Add(x, x) }", opset))


def test_a_shape_error_names_the_node_and_the_users_line():
    with pytest.raises(kg.DefinitionError, match=r"test_importing\.py:\d+: the MatMul node 'y'\n.* 3 and 2"):
        from_onnx(model("(float[2, 3] x) => (y) { y = MatMul(x, x) }"))


NUMBERS = {"one": 1.0, "two": 2.0, "three": 3.0, "half": 0.5, "root": 2**0.5, "inverse": 0.5**0.5, "small": 1e-5}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
NORM = """m = ReduceMean<axes = [-1]>(x)  c = Sub(x, m)  p = Pow(c, two)  v = ReduceMean<axes = [{}]>(p)
    e = Add(v, small)  s = Sqrt(e)  y = Div(c, s)"""
GELU = "d = Div(x, {})  e = Erf(d)  a = Add(e, one)  m = Mul({}, a)  y = Mul(m, half)"
SPELLINGS = [
    (NORM.format(1), "nn.layer_norm"),
    (NORM.format(0), None),
    (GELU.format("root", "x"), "nn.gelu"),
    (GELU.format("two", "x"), None),
    (GELU.format("root", "d"), None),
    ("d = Mul(inverse, x)  e = Erf(d)  a = Add(one, e)  m = Mul(half, a)  y = Mul(x, m)", "nn.gelu"),
    (
        """h = Mul(x, half)  p = Pow(x, three)  c = Mul(p, cubic)  s = Add(x, c)  u = Mul(s, slope)  t = Tanh(u)
        a = Add(t, one)  y = Mul(h, a)""",
        "nn.gelu",
    ),
    (
        "m = ReduceMax<axes = [1]>(x) d = Sub(x, m) e = Exp(d) s = ReduceSum<axes = [1]>(e) l = Log(s) y = Sub(d, l)",
        "nn.log_softmax",
    ),
]


@pytest.mark.parametrize(("nodes", "direct"), SPELLINGS)
def test_an_operator_spelled_in_primitives_is_restored_and_a_likeness_is_not(nodes, direct):
    mod = check(model(f"(float[4, 4] x) => (y) {{ {nodes} }}", 12, **NUMBERS), {"x": normal(4, 4)})
    assert operators(mod) == [direct] if direct else not any("nn." in name for name in operators(mod))
