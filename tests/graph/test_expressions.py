"""Types, printing, the classic arguments, and errors."""

import inspect

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import graph, te
from kernelgen.graph import nn
from tests.graph.networks import normal, operators, value_of

IMAGE = graph.var("image", shape=(2, 4, 9, 7))


def test_every_operator_is_in_the_graph():
    assert set(kg.ops.__all__) - set(graph.__all__) == {"fft", "linalg", "random"}
    assert set(kg.ops.nn.__all__) <= set(nn.__all__)
    assert isinstance(graph.var("x"), graph.Var)
    assert graph.variance(IMAGE, axis=1, ddof=1).shape == (2, 9, 7)


def test_a_module_prints_one_typed_line_for_each_operator():
    x = graph.var("x", shape=("batch", 3, 8, 8))
    y = nn.relu(nn.conv2d(x, graph.var("w/0"), channels=4, kernel_size=3, padding=1)) * graph.const(2.0)
    assert str(graph.IRModule.from_expr(y)).splitlines() == [
        'def @main(%x: Tensor[(batch, 3, 8, 8), float32], %"w/0": Tensor[(4, 3, 3, 3), float32])'
        " -> Tensor[(batch, 4, 8, 8), float32] {",
        '  %0 = nn.conv2d(%x, %"w/0", padding=1, layout="NCHW", kernel_layout="OIHW");'
        "  // Tensor[(batch, 4, 8, 8), float32]",
        "  %1 = nn.relu(%0);  // Tensor[(batch, 4, 8, 8), float32]",
        "  multiply(%1, const(2.0, float32))  // Tensor[(batch, 4, 8, 8), float32]",
        "}",
    ]


@pytest.mark.parametrize(
    ("layer", "options", "weight", "result"),
    [
        (nn.conv2d, {"strides": (2, 1), "padding": (1, 0, 2, 0)}, (6, 4, 3, 2), (2, 6, 5, 6)),
        (nn.conv2d, {"groups": 2, "out_layout": "NHWC"}, (6, 2, 3, 2), (2, 7, 6, 6)),
        (nn.conv2d, {"data_layout": "NHWC", "kernel_layout": "HWIO"}, (3, 2, 7, 6), (2, 2, 8, 6)),
        (nn.conv2d, {"data_layout": "NHWC", "out_layout": "NCHW"}, (6, 7, 3, 2), (2, 6, 2, 8)),
        (nn.conv2d_transpose, {"strides": 2, "output_padding": (1, 0)}, (4, 6, 3, 2), (2, 6, 20, 14)),
    ],
)
def test_a_weight_takes_the_shape_that_its_layer_implies(layer, options, weight, result):
    w = graph.var("w")
    y = layer(IMAGE, w, channels=6, kernel_size=(3, 2), out_dtype="float64", **options)
    assert (w.checked_type, y.checked_type) == (graph.TensorType(weight), graph.TensorType(result, "float64"))


def test_the_arguments_of_ops_work_too():
    assert nn.conv2d(IMAGE, graph.const(normal(3, 3, 7, 5)), layout="NHWC").shape == (2, 2, 7, 5)
    assert nn.max_pool2d(IMAGE, kernel_size=2).shape == (2, 4, 4, 3)
    assert nn.max_pool2d(IMAGE, pool_size=2).shape == (2, 4, 8, 6)
    assert nn.dense(IMAGE, graph.const(normal(3, 7)), graph.const(normal(3))).attrs.bias.shape == (3,)
    assert not nn.avg_pool2d(IMAGE, 3, padding=1).attrs.count_include_pad
    assert nn.conv2d(IMAGE, graph.const(normal(4, 2, 3, 3)), groups=4, channels=8).shape == (2, 8, 7, 5)
    assert graph.sum(IMAGE, axis=-1, exclude=True).shape == (7,)
    assert graph.sum(IMAGE, 0, "float64", keepdims=True).checked_type == graph.TensorType((1, 4, 9, 7), "float64")
    gamma = graph.const(normal(4))
    assert nn.batch_norm(IMAGE, gamma).shape == IMAGE.shape
    for norm in (nn.group_norm(IMAGE, 2, gamma), nn.group_norm(IMAGE, 2, gamma=gamma)):
        assert (norm.attrs.groups, norm.attrs.gamma, norm.attrs.beta) == (2, gamma, None)


def test_a_folded_cast_rounds_once_as_a_kernel_does():
    just_past_a_tie = np.full(2, 1 + 2**-8 + 2**-40)
    x = graph.var("x", shape=(2,), dtype="float64")
    assert value_of(x.astype("bfloat16"), x=just_past_a_tie).astype(np.float64).tolist() == [1 + 2**-7] * 2


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda x: graph.reshape(x, newshape=(0, -3, -2)), lambda x: x.reshape(2, 36, 7)),
        (lambda x: graph.reshape(x, (0, -4, -1, 2, -1)), lambda x: x.reshape(2, 2, 2, 63)),
        (lambda x: graph.clip(x, a_min=0, a_max=0.5), lambda x: x.clip(0, 0.5)),
        (lambda x: graph.strided_slice(x, [1, 0], [4, 6], [1, 2], axes=[1, 3]), lambda x: x[:, 1:4, :, 0:6:2]),
        (lambda x: graph.expand_dims(x, 1, num_newaxis=2), lambda x: x[:, None, None]),
        (lambda x: nn.leaky_relu(data=x, alpha=0.5), lambda x: np.where(x > 0, x, x / 2)),
        (lambda x: nn.pad(x, [(0, 0)] * 3 + [(1, 2)]), lambda x: np.pad(x, [(0, 0)] * 3 + [(1, 2)])),
        (lambda x: graph.concatenate(graph.split(x, 2, 1), axis=0), lambda x: np.concatenate(np.split(x, 2, 1))),
        (lambda x: graph.cast(9 * x, "int32") / graph.const(2), lambda x: np.trunc(np.trunc(9 * x) / 2)),
        (
            lambda x: graph.call(lambda t: te.compute((4,), lambda i: t[0, i, i, 0]), x),
            lambda x: x[0, :, :4, 0].diagonal(),
        ),
    ],
)
def test_classic_arguments_have_their_classic_meanings(write, expected):
    x = normal(*IMAGE.shape)
    np.testing.assert_array_equal(value_of(write(IMAGE), image=x), expected(x))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: IMAGE + graph.var("y", shape=(5,)), r"image has the shape \(2, 4, 9, 7\), y has the shape \(5,\)"),
        (lambda: nn.conv2d(IMAGE, graph.var("w", shape=(8, 3, 3, 3))), "channels.* 4 and 3"),
        (lambda: nn.conv2d(IMAGE, graph.var("w", shape=(8, 4, 3, 3)), kernel_size=5), r"\(any, 4, 5, 5\)"),
        (lambda: nn.conv2d(IMAGE, graph.var("w", shape=(8, 4, 3, 3)), out_layout="NCHW4c"), "out_layout"),
        (lambda: nn.conv2d(IMAGE, IMAGE, stride=2), "unexpected keyword argument 'stride'"),
        (lambda: nn.dense(IMAGE, graph.var("w", shape=(8, 7)), units=9), r"units=9.*\(9, 7\)"),
        (lambda: nn.conv2d(IMAGE, graph.var("w", shape=(4, 4, 3, 3)), 1, 0, 1, 1, "NHWC"), "layout by name"),
        (lambda: graph.sum(IMAGE, 0, "float64"), "keepdims, and not 'float64'"),
        (lambda: graph.reshape(IMAGE, (0, 0, 0, 0, 0)), "does not suit"),
        (lambda: graph.split(IMAGE, 2)[2], "no field 2"),
        (lambda: bool(IMAGE > 0), "graph.where"),
        (lambda: graph.transform.InferType()(nn.relu(graph.var("x"))), "x has no shape"),
        (lambda: graph.build(graph.Function([], IMAGE), "c"), "uses image"),
    ],
)
def test_an_error_names_the_users_line(write, message):
    with pytest.raises(
        kg.DefinitionError, match=f"(?s)^test_expressions.py:{write.__code__.co_firstlineno}: .*{message}"
    ):
        write()


def test_an_error_that_waits_for_the_parameters_still_names_the_operators_line():
    y, line = nn.dense(IMAGE, graph.var("w")), inspect.currentframe().f_lineno
    with pytest.raises(kg.DefinitionError, match=f"(?s)^test_expressions.py:{line}: nn.dense.*7 and 6"):
        graph.build(y, "c", params={"w": normal(3, 6)})


def test_a_deep_graph_needs_no_recursion():
    y = x = graph.var("x", shape=(2,))
    for _ in range(1500):
        y = y + x
    mod = graph.transform.EliminateCommonSubexpr()(graph.IRModule.from_expr(y))
    assert operators(mod) == ["add"] * 1500
    assert len(str(mod).splitlines()) == 1502
