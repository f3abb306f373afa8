"""Loops, branches and recurrent layers that run inside a built model."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen.graph import from_onnx
from tests.graph.onnx.making import check, loaded, model, operators, outputs

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(0, 0.5, shape).astype("float32")


def check_with_onnx_runtime(proto, cases):
    import onnxruntime

    module, oracle = loaded(*from_onnx(proto)), onnxruntime.InferenceSession(proto.SerializeToString())
    for feeds in cases:
        for actual, expected in zip(outputs(module, feeds), oracle.run(None, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def layer(kind, options="", length="n", directions=1):
    gates, last = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * 5, ", c" * (kind == "LSTM")
    text = f"""(float[{length}, b, 3] x, int32[b] lengths, float[{directions}, b, 5] first) => (y, h{last}) {{
        y, h{last} = {kind}<hidden_size = 5{options}>(x, w, r, bias, lengths, first)
    }}"""
    w, r = normal(directions, gates, 3), normal(directions, gates, 5)
    return model(text, w=w, r=r, bias=normal(directions, 2 * gates))


def sequences(directions):
    for lengths in ([6, 2, 4], [1]):
        x, first = normal(max(lengths), len(lengths), 3), normal(directions, len(lengths), 5)
        yield {"x": x, "lengths": np.int32(lengths), "first": first}


def test_a_recurrent_layer_takes_any_length(target):
    text = "(float[n, batch, 3] x) => (y, h) { y, h = LSTM<hidden_size = 5>(x, w, r) }"
    proto = model(text, w=normal(1, 20, 3), r=normal(1, 20, 5))
    check(proto, {"x": normal(6, 3, 3)}, {"x": normal(1, 2, 3)}, target=target)


@pytest.mark.needs("models")
@pytest.mark.parametrize(
    ("kind", "options"), [("RNN", ""), ("LSTM", ""), ("GRU", ""), ("GRU", ", linear_before_reset = 1")]
)
def test_recurrent_layers_run_both_ways(kind, options):
    check_with_onnx_runtime(layer(kind, f', direction = "bidirectional"{options}', directions=2), sequences(2))


def test_a_longer_layer_is_no_larger_and_projects_its_input_before_the_loop():
    short, long = (operators(from_onnx(layer("GRU", length=length))[0]) for length in (3, 5000))
    assert short == long
    assert long.index("nn.dense") < long.index("loop")


STEPS = """(float[n, 4] x, float[4] start, int64 count, float limit) => (repeated, grown, passes, chosen) {
    repeated = Loop(count, "", start) <body = a (int64 i, bool c, float[4] s) => (bool on, float[4] t) {
        on = Identity(c)  row = Gather(x, i)  product = MatMul(s, w)  t = Add(product, row)
    }>
    top = ReduceMax<keepdims = 0>(start)  enters = Less(top, limit)
    grown, passes = Loop(endless, enters, start, zero) <body = b
        (int64 i, bool c, float[4] s, int64 k) => (bool on, float[4] t, int64 next) {
        size = Abs(s)  t = Add(size, size)  most = ReduceMax<keepdims = 0>(t)  on = Less(most, limit)
        next = Add(k, one)
    }>
    chosen = If(enters) <
        then_branch = yes () => (float[4] r) { product = MatMul(grown, w)  r = Tanh(product) },
        else_branch = no () => (float[4] r) { r = Gather(x, count) }>
}"""


W = normal(4, 4)


def built_steps(target):
    mod, params = from_onnx(model(STEPS, w=W, endless=2**63 - 1, zero=0, one=1))
    return kg.graph.build(mod, target, params=params)


def check_steps(library, target):
    module, x, start = kg.graph.GraphModule(library["default"](kg.device(target))), normal(6, 4), normal(4)
    # In the first case, the branch that is not taken would read outside `x`.
    for count, limit in (6, 90), (0, -9), (-1, 3):
        repeated, grown, passes = start, start, 0
        for row in x[: max(count, 0)]:
            repeated = repeated @ W + row
        while grown.max() < limit:
            grown, passes = 2 * abs(grown), passes + 1
        expected = repeated, grown, passes, np.tanh(grown @ W) if passes else x[count]
        found = outputs(module, {"x": x, "start": start, "count": count, "limit": limit})
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)


def test_counts_and_conditions_may_be_data(target):
    check_steps(built_steps(target), target)


def test_an_exported_model_has_its_loops(tmp_path):
    built_steps("c").export_library(path := tmp_path / "steps.so")
    check_steps(kg.runtime.load_module(path), "c")


@pytest.mark.needs("models")
def test_rows_are_stacked_over_an_open_length():
    text = """(float[n, 3] x, float[3] start) => (total, rows, joined, sums, turned) {
        shape = Shape(x)  length = Gather(shape, zero)  empty = SequenceEmpty()  one = SequenceInsert(empty, start)
        total, list, rows = Loop(length, yes, start, one) <body = a
            (int64 i, bool c, float[3] s, seq(float[3]) before)
            => (bool on, float[3] t, seq(float[3]) after, float[3] u) {
            on = Identity(c)  row = Gather(x, i)  t = Add(s, row)  after = SequenceInsert(before, t)  u = Mul(s, row)
        }>
        joined = ConcatFromSequence<axis = -1>(list)
        sums, turned = Scan(start, x, rows) <
            num_scan_inputs = 2, scan_input_directions = [1, 0], scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[3] s, float[3] e, float[3] f) => (float[3] t, float[3] u) { t = Add(s, e)  u = Sub(t, f) }>
    }"""
    cases = [{"x": normal(n, 3), "start": normal(3)} for n in (5, 1)]
    check_with_onnx_runtime(model(text, zero=0, yes=True), cases)


GROWING = """(float[2] x{}) => (y) {{
    y = Loop(count, "", x) <body = a (int64 i, bool c, float[?] s) => (bool on, float[?] t) {{
        on = Identity(c)  t = Concat<axis = 0>(s, x)
    }}>
}}"""


def test_a_loop_whose_shapes_change_is_unrolled_or_refused():
    module = loaded(*from_onnx(model(GROWING.format(""), count=3)))
    assert outputs(module, {"x": [1, 2]})[0].tolist() == [1, 2] * 4
    with pytest.raises(kg.DefinitionError, match=r"Loop: .*carries is float32\[2\] before a step, and float32\[4\]"):
        from_onnx(model(GROWING.format(", int64 count")))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (
            'y = Loop(n, "") <body = a (i, c) => (on, row) { on = Identity(c)  row = Neg(x) }>',
            "number of steps depends",
        ),
        (
            "y = If(go) <then_branch = a () => (r) { r = Neg(x) }, else_branch = b () => (r) { r = ReduceSum(x) }>",
            r"the branches give .*\(2\).* and .*\(1\)",
        ),
    ],
)
def test_a_shape_cannot_follow_a_count_or_a_condition_that_is_data(node, message):
    with pytest.raises(kg.DefinitionError, match=message):
        from_onnx(model(f"(float[2] x, int64 n, bool go) => (y) {{ {node} }}"))
