import json

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import graph, te
from kernelgen.graph._build import compiling
from tests.graph.networks import assert_close, built, embedder, encoder, normal, residual, run


@pytest.fixture
def module():
    return graph.GraphModule(built(residual, "c")["default"](kg.cpu()))


def test_a_convolutional_network(target):
    x = normal(1, 3, 6, 6)
    assert_close(run(built(residual, target), target, x=x), residual().reference(x))


def test_one_build_serves_every_batch_and_length(target, device):
    module = graph.GraphModule(built(embedder, target)["default"](device))
    for shape in [(1, 3), (2, 7), (0, 4), (1, 1), (1, 3)]:
        tokens = np.random.default_rng(0).integers(0, 11, shape)
        module.set_input("tokens", tokens)
        module.run()
        assert_close(module.get_output(0).numpy(), embedder().reference(tokens))


def test_attention_of_any_length():
    for shape in [(2, 5), (1, 2)]:
        tokens = np.random.default_rng(0).integers(0, 11, shape)
        assert_close(run(built(encoder, "sim"), "sim", tokens=tokens), encoder().reference(tokens))


def test_an_index_outside_a_table_is_an_error_and_the_model_goes_on():
    module = graph.GraphModule(built(embedder, "c")["default"](kg.cpu()))
    with pytest.raises(kg.ArgumentError, match=r"networks\.py"):
        module.run(tokens=[[11]]), module.get_output(0).numpy()
    module.run(tokens=[[10, 2]])
    assert_close(module.get_output(0).numpy(), embedder().reference(np.array([[10, 2]])))


def test_sizes_must_agree_and_meet_the_operators_rules():
    x, y = graph.var("x", shape=("n",)), graph.var("y", shape=("n",))
    lib = graph.build(graph.reshape(x + y, (-1, 2)), "sim")
    assert run(lib, "sim", x=[1, 2, 3, 4], y=[1, 1, 1, 1]).tolist() == [[2, 3], [4, 5]]
    with pytest.raises(kg.ArgumentError, match=r"must have shape \(2,\)"):
        run(lib, "sim", x=[1, 2], y=[1])
    with pytest.raises(kg.ArgumentError, match=r"test_running.py:\d+: reshape"):
        run(lib, "sim", x=[1], y=[1])


def test_outputs_may_be_nested_repeated_inputs_or_constants():
    x, unused = graph.var("x", shape=(3,), dtype="int32"), graph.var("unused", shape=(2,))
    body = graph.Tuple([x, graph.Tuple([-x, -x]), graph.const([1.5, 2]), graph.cumsum(x)])
    outputs = run(graph.build(graph.Function([x, unused], body), "sim"), "sim", x=[1, 2, 3])
    assert [each.tolist() for each in outputs] == [[1, 2, 3], [-1, -2, -3], [-1, -2, -3], [1.5, 2], [1, 3, 6]]


def test_a_scan_is_one_call():
    def running(x):
        state = te.placeholder(x.shape)
        first = te.compute((1, 3), lambda _, j: x[0, j])
        return te.scan(first, te.compute(x.shape, lambda t, j: state[t - 1, j] * 2 + x[t, j]), state)

    lib = graph.build(graph.call(running, graph.var("x", shape=("steps", 3)) + 1) * 2, "sim")
    assert run(lib, "sim", x=np.zeros((3, 3)))[:, 0].tolist() == [2, 6, 14]


def test_inputs_are_copied_from_any_device_and_outputs_are_kept(module):
    x = normal(1, 3, 6, 6)
    module.set_input("x", kg.nd.array(x, kg.device("sim")))
    module.set_input(**residual().params)
    module.run()
    first = module.get_output(0)
    module.set_input(0, given := np.asfortranarray(-x, np.float64))
    given[:] = 0
    module.run()
    assert_close(first.numpy(), residual().reference(x))
    assert_close(module.get_output(0, kg.nd.empty((1, 5))).numpy(), residual().reference(-x))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m: m.run(), "set_input has given it 'x'"),
        (lambda m: m.get_output(0), "before it has run"),
        (lambda m: m.get_output(1), "no output 1"),
        (lambda m: m.set_input("y", 0), "no input 'y'. It has 'x'"),
        (lambda m: m.set_input("x", normal(3, 6, 6)), r"shape \(1, 3, 6, 6\), but has \(3, 6, 6\)"),
        (lambda m: m.set_input("b2", np.zeros(5)), "compiled into the model"),
        (lambda m: built(residual, "c")["default"](kg.device("sim")), "built for cpu"),
        (lambda m: graph.GraphModule(built(residual, "c")), r'lib\["default"\]'),
        (lambda m: graph.build(embedder().mod, "c", sizes={"width": 3}), "batch"),
    ],
)
def test_misuse_is_explained(module, misuse, message):
    with pytest.raises(kg.ArgumentError, match=message):
        misuse(module)


def test_the_older_form():
    text, lib, params = built(residual, "c")
    module = graph.create(text, lib, kg.cpu())
    module.load_params(graph.save_param_dict(params))
    module.set_input(**params)
    module.run(x=(x := normal(1, 3, 6, 6)))
    assert_close(module.get_output(0).numpy(), residual().reference(x))
    with pytest.raises(kg.FormatError, match="not that of this library"):
        graph.create(built(embedder, "c").get_graph_json(), lib, kg.cpu())


def test_timing_and_the_profile(module):
    timing = module.module.time_evaluator("run", kg.cpu(), number=2, repeat=3)()
    assert len(timing.results) == 3
    assert timing.min > 0
    profile = module.profile(repeat=2)
    calls = json.loads(built(residual, "c").get_graph_json())["calls"]
    assert [entry.name for entry in profile.calls] == [call["function"] for call in calls]
    assert sum("nn.conv2d" in entry.operators for entry in profile.calls) >= 2
    assert str(profile).splitlines()[-1].split()[:2] == ["Total", str(len(calls))]


def test_helpers_generate_the_kernels_and_progress_is_shown(monkeypatch, capfd):
    monkeypatch.setattr(compiling, "_LEAST_TASKS_FOR_HELPERS", 2)
    monkeypatch.setattr(compiling, "_cores", lambda: 2)
    monkeypatch.setattr("kernelgen._compiler.cached_build._generate", None)
    x = graph.var("x", shape=(3,))
    lib = graph.build(graph.Tuple([x * 17, x - 19]), "c", progress=True)
    assert [each.tolist() for each in run(lib, "c", x=[0, 1, 2])] == [[0, 17, 34], [-19, -18, -17]]
    assert capfd.readouterr().err.startswith("kernelgen: ")


def test_source_for_an_absent_gpu():
    assert "__global__" in graph.build(residual().mod, "cuda", params=residual().params).get_source()


def test_weights_are_packed_once_for_every_batch():
    x = graph.var("x", shape=("batch", 64))
    library = graph.build(graph.nn.dense(x, graph.const(normal(96, 64))), "c", sizes={"batch": 64})
    assert [len(artifact.default.program.kernels) for artifact in library._artifacts] == [1]
