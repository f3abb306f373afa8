import json

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import graph
from kernelgen.graph import nn, transform
from kernelgen.graph._build import winograd
from kernelgen.graph._build.tasks import tasks_of
from kernelgen.graph._ir.walk import operands_first
from tests.graph import networks
from tests.graph.networks import assert_close, conv, longer, normal, operators, run, value_of


def bound(network):
    return graph.IRModule.from_expr(graph.bind_params_by_name(network.mod["main"], network.params))


def calls_of(lib):
    return json.loads(lib.get_graph_json())["calls"]


def test_binding_leaves_the_other_inputs_and_copies():
    x, w, values = graph.var("x", shape=(3,)), graph.var("w", shape=(3,)), np.ones(3)
    function = graph.bind_params_by_name(graph.Function([x, w], x * w), {"w": values, "unused": 1})
    values[:] = 5
    assert function.params == [x]
    np.testing.assert_array_equal(function.body.args[1].data.numpy(), np.ones(3, np.float32), strict=True)
    with pytest.raises(kg.ArgumentError, match=r"w is a Tensor\[\(3\), float32\], but its array is a Tensor\[\(4\)"):
        graph.bind_params_by_name(x * w, {"w": np.ones(4)})


def test_constants_are_folded_unless_they_would_grow():
    w, x = normal(4, 3), graph.var("x", shape=(2000, 2000, 3))
    total = graph.sum(graph.exp(graph.transpose(graph.const(w))), axis=1)
    folded = transform.FoldConstant()(x * total + graph.zeros(x.shape))
    assert operators(folded) == ["multiply", "zeros", "add"]
    assert_close(folded.args[0].args[1].data.numpy(), np.exp(w).sum(0))


def test_common_and_dead_code_go():
    x = graph.var("x", shape=(3,))
    y = graph.exp(x + graph.const(1.0)) * graph.exp(x + graph.const(1.0)) + (x + 0.0) * (x + -0.0)
    y = graph.TupleGetItem(graph.Tuple([graph.sin(x), y]), 1)
    passes = transform.Sequential([transform.DeadCodeElimination(), transform.EliminateCommonSubexpr()])
    assert operators(passes(y)) == ["add", "exp", "multiply", "add", "add", "multiply", "add"]
    with graph.PassContext(disabled_pass=["EliminateCommonSubexpr"]):
        assert operators(passes(y)).count("exp") == 2


def test_batch_norms_go_into_the_weights():
    names = operators(transform.FoldScaleAxis()(bound(networks.residual())))
    assert names[:5] == ["nn.conv2d", "nn.bias_add", "nn.relu", "nn.conv2d", "nn.bias_add"]


STATISTICS = [graph.const(np.abs(normal(4, seed=seed)) + 0.1) for seed in range(4)]


@pytest.mark.parametrize(
    ("layer", "axis", "kept"),
    [
        (lambda x: nn.conv2d(x, graph.const(normal(1, 1, 2, 4)), layout="NHWC", groups=2), 3, 2),
        longer(lambda x: nn.conv2d_transpose(x, graph.const(normal(4, 4, 1, 1))), 1, 2),
        (lambda x: nn.dense(x, graph.const(normal(4, 4)), graph.const(normal(4))) * graph.const(normal(4)), -1, 2),
        (lambda x: x @ graph.const(normal(4, 4)) + graph.const(normal(1, 4)), 3, 2),
        (lambda x: x @ graph.const(normal(4, 4)), 1, 4),
    ],
)
def test_folding_scales_keeps_the_values(layer, axis, kept):
    x, values = graph.var("x", shape=(1, 4, 2, 4)), normal(1, 4, 2, 4)
    y = nn.batch_norm(layer(x), *STATISTICS, axis=axis)[0]
    folded = transform.FoldScaleAxis()(y)
    assert len(operators(folded)) == kept
    assert_close(value_of(folded, x=values), value_of(y, x=values))


def test_a_layer_that_something_else_reads_keeps_its_weights():
    y = nn.dense(graph.var("x", shape=(2, 4)), graph.const(normal(4, 4)))
    folded = transform.FoldScaleAxis()(nn.batch_norm(y, *STATISTICS)[0] + y)
    assert operators(folded).count("nn.dense") == 1
    assert folded.args[1] is y


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_mixed_precision_narrows_only_the_operands_of_products(dtype):
    mod = transform.ToMixedPrecision(dtype)(networks.encoder().mod)
    calls = [node for node in operands_first(mod["main"].body) if isinstance(node, graph.Call)]
    for node in calls:
        types = {arg.dtype for arg in node.args}, node.dtype
        if node.op.name in ("nn.dense", "matmul"):
            assert types == ({dtype}, "float32")
        elif node.op.name in ("nn.softmax", "nn.layer_norm"):
            assert types == ({"float32"}, "float32")
    assert {"nn.dense", "matmul", "nn.softmax", "nn.layer_norm"} <= set(operators(mod))
    assert mod["main"].checked_type == networks.encoder().mod["main"].checked_type
    with pytest.raises(kg.ArgumentError, match='"float16" or "bfloat16"'):
        transform.ToMixedPrecision("int8")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), longer("bfloat16", 1e-2)])
def test_mixed_precision_sums_in_32_bits_and_halves_the_weights(dtype, tolerance):
    x, w = np.abs(normal(2, 4096)) * 8, np.abs(normal(64, 4096)) * 8  # the sums are past what a float16 holds
    mod = transform.ToMixedPrecision(dtype)(nn.dense(graph.var("x", shape=x.shape), graph.var("w", shape=w.shape)))
    lib = graph.build(mod, "c", params={"w": w})
    assert_close(result := run(lib, "c", x=x), x @ w.T, tolerance)
    assert not np.allclose(result, x @ w.T, rtol=2e-6)
    *flags, packed = sorted(weight.numpy().nbytes for weight in lib.get_params().values())
    assert packed == w.nbytes // 2
    assert flags in ([], [4])  # with a bfloat16 instruction, one word says whether any weight is too small for it


def test_equal_layers_share_their_code_and_their_memory():
    y = x = graph.var("x", shape=(4, 16))
    weights = [normal(16, 16, seed=seed) / 4 for seed in range(8)]
    expected = values = normal(4, 16)
    for w in weights:
        y, expected = graph.tanh(nn.dense(y, graph.const(w))), np.tanh(expected @ w.T)
    lib = graph.build(graph.Function([x], y), "c")
    assert len(calls_of(lib)) == 8
    assert len({call["function"] for call in calls_of(lib)}) == 1
    assert len(json.loads(lib.get_graph_json())["memory"]) == 2
    assert_close(run(lib, "c", x=values), expected)


def test_fusion_can_be_turned_off():
    y = graph.exp(graph.var("x", shape=(4,))) + 1
    assert len(calls_of(graph.build(y, "sim"))) == 1
    with graph.PassContext(opt_level=0):
        lib = graph.build(y, "sim")
    assert len(calls_of(lib)) == 2
    assert_close(run(lib, "sim", x=normal(4)), np.exp(normal(4)) + 1)


@pytest.mark.needs("long-models")
def test_channels_go_last_between_convolutions_on_a_processor():
    x, w = normal(1, 8, 5, 6), [normal(16, 8, 3, 3), normal(16, 1, 3, 3, seed=1)]
    first = nn.relu(nn.conv2d(graph.var("x", shape=x.shape), graph.const(w[0]), padding=1))
    module = graph.GraphModule(graph.build(nn.conv2d(first, graph.const(w[1]), groups=16), "c")["default"]())
    assert any(call.shapes.endswith("1x5x6x16") for call in module.profile(x=x, repeat=1).calls)
    assert_close(module.get_output(0).numpy(), conv(np.maximum(conv(x, w[0], padding=1), 0), w[1], groups=16))


def test_a_batch_norm_is_not_folded_into_16_bits():
    x, w = graph.var("x", shape=(1, 2), dtype="float16"), graph.const(np.eye(2), "float16")
    gamma, beta, mean, variance = (graph.const([value] * 2, "float16") for value in (100, 0, 1000, 1))
    lib = graph.build(nn.batch_norm(nn.dense(x, w), gamma, beta, mean, variance)[0], "sim")
    assert run(lib, "sim", x=np.float16([[1000, 1002]])).tolist() == [[0, 200]]


@pytest.mark.parametrize(
    ("target", "height", "width", "tile"), [("c", 5, 4, 2), longer("c", 8, 12, 4), longer("opencl", 8, 7, 4)]
)
def test_winograd_gives_the_convolution(target, height, width, tile, monkeypatch):
    monkeypatch.setattr(winograd, "_best_tile", lambda *_: tile)
    x, w, bias = normal(2, 16, height, width), normal(8, 16, 3, 3, seed=1), normal(8, 1, 1)
    y = nn.conv2d(graph.var("x", shape=(2, height, width, 16)), graph.const(w), padding=1, data_layout="NHWC")
    with graph.PassContext(required_pass=["Winograd"]):
        lib = graph.build(nn.relu(y + bias.ravel()), target)
    assert any("patches" in call["function"] for call in calls_of(lib))
    assert_close(
        run(lib, target, x=x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2),
        np.maximum(conv(x, w, padding=1) + bias, 0),
        3e-6,
    )


@pytest.mark.parametrize(
    ("size", "options", "is_used"),
    [(56, {}, True), (8, {}, False), (112, {"strides": 2}, False), (56, {"dilation": 2}, False)],
)
def test_winograd_is_for_large_plain_convolutions(size, options, is_used):
    x, w = graph.var("x", shape=("n", size, size, 64)), graph.const(normal(3, 3, 64, 64))
    y = nn.conv2d(x, w, padding=1, layout="NHWC", **options)
    with graph.PassContext(required_pass=["Winograd"]):
        assert any("patches" in task.name for task in tasks_of(y, "c")) == is_used


def test_by_default_a_pixel_changes_only_its_window(monkeypatch):
    monkeypatch.setattr(winograd, "_best_tile", lambda *_: 4)
    x, w = normal(1, 8, 8, 8), graph.const(normal(3, 3, 8, 8, seed=1))
    with graph.PassContext(opt_level=3):
        lib = graph.build(nn.conv2d(graph.var("x", shape=x.shape), w, padding=1, layout="NHWC"), "c")
    plain, is_outside = run(lib, "c", x=x), np.ones(x.shape, bool)
    is_outside[:, :3, :3] = False
    for x[0, 1, 1, 0] in (1e9, np.nan, -3.4e38):
        np.testing.assert_array_equal(run(lib, "c", x=x)[is_outside], plain[is_outside])
