import json

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import graph
from kernelgen.graph import nn, offload
from tests.compiler.export.c_caller import Library, Refused
from tests.graph.networks import assert_close, conv, normal, residual, run


class InNumPy(offload.Plugin):
    name, device_kind, versions = "numpy", "cpu", (2, 3, 5)
    patterns = (
        offload.Pattern("dense", bias=True, since=2),
        offload.Pattern("dense", bias=True, activations=["relu"], since=3),
        offload.Pattern("conv2d", bias=True, activations=["relu"], accepts=lambda r: r["inputs"][0]["shape"][1] > 3),
    )

    def __init__(self, *installed):
        self.installed, self.used = installed, []

    def installed_versions(self, device):
        return self.installed

    def prepare(self, region, inputs, output, version):
        (x, w, *bias), y = map(offload.memory_of, inputs), offload.memory_of(output)
        self.used.append(version)

        def compute():
            y[:] = (x @ w.T if region["operator"] == "dense" else conv(x, w, padding=1)) + sum(
                each.reshape(-1, *[1] * (y.ndim - 2)) for each in bias
            )
            y[:] = np.maximum(y, 0) if region["activation"] else y

        return compute


def described(mod):
    found = json.loads(offload.partitions(mod))
    return [region["pattern"] for region in found["partitions"]], found["operators_left"]


X, W, B = graph.var("x", shape=("n", 4)), graph.const(normal(3, 4)), graph.const(normal(3))


@pytest.mark.parametrize(
    ("write", "patterns", "left"),
    [
        (lambda y: y, ["dense"], 0),
        (lambda y: nn.relu(nn.bias_add(y, B)), ["dense_bias_relu"], 0),
        (lambda y: graph.clip(graph.reshape(B, (1, 3)) + y, 0, None), ["dense_bias_relu"], 0),
        (lambda y: graph.tanh(y + B), ["dense_bias"], 1),
        (lambda y: nn.relu(y + B) * y, ["dense"], 3),
        (lambda y: y + graph.var("column", shape=("n", 1)), ["dense"], 1),
        (lambda y: nn.relu(y + y), ["dense"], 2),
    ],
)
def test_a_layer_takes_what_only_it_feeds(write, patterns, left):
    assert described(graph.partition_for(InNumPy(), write(nn.dense(X, W)))) == (patterns, left)


def test_the_rest_is_compiled():
    mod = graph.partition_for(InNumPy(2), residual().mod, residual().params)
    assert described(mod) == (["conv2d_bias", "dense_bias"], 7)
    region = json.loads(offload.partitions(mod))["partitions"][0]
    assert region["attributes"]["padding"] == [1, 1, 1, 1]
    assert region["inputs"][1] == {"shape": [8, 8, 3, 3], "dtype": "float32", "is_constant": True}
    x = normal(1, 3, 6, 6)
    assert_close(run(graph.build(mod, "c"), "c", x=x), residual().reference(x))
    with pytest.raises(kg.ArgumentError, match="runs on cpu, but the target is sim"):
        graph.build(mod, "sim")


def test_loading_picks_a_version_that_both_sides_have(tmp_path):
    library = Library(graph.build(graph.partition_for(InNumPy(), nn.relu(nn.dense(X, W) + B)), "c"), tmp_path)
    lib, x = kg.runtime.load_module(library.path), normal(5, 4)
    plugin = offload.register(InNumPy(1, 3, 4))
    assert_close(run(lib, "c", x=x), np.maximum(x @ normal(3, 4).T + normal(3), 0))
    assert plugin.used == [3]
    for installed, found in [((1, 2, 4), "offers 1, 2, 4"), ((), "was not found")]:
        offload.register(InNumPy(*installed))
        with pytest.raises(kg.DeviceError, match=f"needs version 3 or later .* numpy.* {found}.* speaks 2, 3, 5"):
            lib["default"](kg.cpu())
    with pytest.raises(Refused, match="offloads to numpy"):
        library("run", x, np.empty((5, 3), np.float32))


def test_a_library_is_told_of_each_new_weight():
    plugin = InNumPy(2)
    _, lib, params = graph.build(graph.partition_for(plugin, nn.dense(X, W)), "c")
    module, [name] = graph.GraphModule(lib["default"](kg.cpu())), params
    for count in (1, 2):
        module.run(x=normal(5, 4), **{name: normal(3, 4, seed=count)})
        assert len(plugin.used) == count


def test_an_unknown_library_lists_the_known():
    with pytest.raises(kg.ArgumentError, match="'cudnn'; there are ones for clblast"):
        graph.partition_for("cudnn", X)


@pytest.mark.needs("clblast")
def test_clblast_computes_a_network():
    mod = graph.partition_for("clblast", residual().mod, residual().params)
    assert described(mod) == (["conv2d_bias_relu", "conv2d_bias", "dense_bias"], 4)
    x = normal(1, 3, 6, 6)
    assert_close(run(graph.build(mod, "opencl"), "opencl", x=x), residual().reference(x))


@pytest.mark.needs("clblast")
def test_clblast_takes_any_layout_padding_and_batch():
    w, matrix = normal(3, 2, 5, 6), normal(6, 7, seed=1)
    options = {"data_layout": "NHWC", "kernel_layout": "HWIO", "strides": (2, 1), "dilation": (1, 2)}
    y = nn.conv2d(graph.var("x", shape=("n", 9, 8, 5)), graph.const(w), padding=(1, 2, 0, 3), **options)
    mod = graph.partition_for("clblast", graph.sigmoid(graph.clip(y, 0, 6) @ graph.const(matrix)))
    assert described(mod) == (["conv2d_relu6", "dense_sigmoid"], 0)
    module = graph.GraphModule(graph.build(mod, "opencl")["default"](kg.opencl()))
    for batch in (1, 3):
        module.run(x=(x := normal(batch, 9, 8, 5)))
        padded = np.pad(x.transpose(0, 3, 1, 2), [(0, 0), (0, 0), (1, 0), (2, 3)])
        hidden = conv(padded, w.transpose(3, 2, 0, 1), (2, 1), 0, (1, 2)).transpose(0, 2, 3, 1).clip(0, 6)
        assert_close(module.get_output(0).numpy(), 1 / (1 + np.exp(-hidden @ matrix)))
