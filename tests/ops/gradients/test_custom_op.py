"""Jitted functions as PyTorch operators. Plain schedules keep most of these builds short."""

import functools
import inspect

import pytest

import kernelgen as kg
from kernelgen import ops, te

pytestmark = pytest.mark.needs("torch")


@pytest.fixture(autouse=True)
def torch(monkeypatch):
    import torch

    monkeypatch.setattr(
        "kernelgen._auto.logs.task.Task.schedule", lambda task: te.create_schedule([t.op for t in task.outputs])
    )
    torch.manual_seed(0)
    return torch


def layer(xp, x, params, scale=0.5, power=2):
    y = xp.tanh(x @ params["w"] + params["b"]) ** power * scale
    return {"y": y, "best": (xp.argmax(y, 1), xp.cumsum(y, 0)), "power": power}


@functools.cache
def fused():
    return kg.torch.custom_op(
        kg.jit(lambda x, params, scale=0.5, power=2: layer(ops, x, params, scale, power), dynamic={"x": [0]})
    )


def loss_of(function, x, w, b):
    result = function(x * 2, {"w": w.T, "b": b}, scale=1.5)
    return result["y"].sin().sum() + result["best"][1][-1].sum() * result["power"] + result["best"][0].sum()


def arguments(torch, rows=5):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((rows, 3), (4, 3), (4,))]


def assert_agrees(torch, loss, given):
    ours, theirs = loss(*given), loss_of(functools.partial(layer, torch), *given)
    wanted = [each for each in given if each.requires_grad]
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, wanted)], [theirs, *torch.autograd.grad(theirs, wanted)]
    )


def test_values_and_gradients_are_pytorchs(torch):
    loss, (x, w, b) = functools.partial(loss_of, fused()), arguments(torch)
    assert_agrees(torch, loss, [x, w, b])
    assert_agrees(torch, loss, [x.detach()[:2], w, b.detach()])
    with torch.no_grad():
        assert not loss(x, w, b).requires_grad


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_whole_and_keeps_dynamic_sizes_symbolic(torch, backend, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.compiler.reset()
    operator = fused()
    # With nothing else in the graph, Inductor has no C++ to compile.
    compiled = torch.compile(lambda x, params, scale: operator(x, params, scale=scale), backend=backend, fullgraph=True)
    for rows in (5, 6, 7):
        with torch.compiler.set_stance("fail_on_recompile" if rows == 7 else "default"):
            assert_agrees(torch, functools.partial(loss_of, compiled), arguments(torch, rows))


def test_the_backward_pass_repeats_no_product_and_has_a_gradient_itself(torch):
    @kg.torch.custom_op(name="tests::gate")
    @kg.jit
    def gate(x, w):
        return ops.sin(x @ w) * 2

    x, w = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3), (3, 4)))
    y = gate(x, w)
    torch.testing.assert_close(y.grad_fn.saved_tensors[2], x @ w)
    y.grad_fn.saved_tensors[2].data.zero_()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * w.sum(1).expand(2, 3))
    assert hasattr(torch.ops.tests, "gate")
    assert torch.autograd.gradgradcheck(gate, (x, w), fast_mode=True)


def test_a_functions_own_schedule_is_kept(torch):
    scheduled = []

    def schedule(outputs):
        scheduled.append(len(outputs))
        return te.create_schedule(outputs[0].op)

    norm = kg.torch.custom_op(kg.jit(lambda x: x / ops.norm(x), schedule=schedule))
    assert torch.autograd.gradcheck(norm, torch.randn(3, dtype=torch.float64, requires_grad=True))
    assert scheduled == [1]


def test_whatever_watches_pytorch_sees_the_operator(torch):
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Dispatched(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    class Called(torch.overrides.TorchFunctionMode):
        __torch_function__ = Dispatched.__torch_dispatch__

    cube, x = kg.torch.custom_op(kg.jit(lambda x: x**3), name="tests::cube"), torch.tensor([1.0, 2], requires_grad=True)
    y = cube(x)
    for mode in (Dispatched, Called):
        seen.clear()
        with mode():
            cube(x)
        assert any("tests.cube" in name for name in seen)
    seen.clear()
    with Dispatched():
        assert torch.autograd.grad(y, x, torch.ones(2))[0].tolist() == [3, 12]
    assert any("tests.cube" in name for name in seen)
    with torch.autograd.profiler.profile() as profile:
        cube(x)
    assert "tests::cube" in [event.name for event in profile.function_events]
    assert make_fx(lambda x: cube(x))(x)(x * 2).tolist() == [8, 64]
    assert cube(x.to("meta")).is_meta


def test_tensors_that_pytorch_has_left_unfinished(torch):
    cube, x = kg.torch.custom_op(kg.jit(lambda x: x**3)), torch.tensor([1.0, -2], requires_grad=True)
    assert cube(x).tolist() == [1, -8] and cube(x._neg_view()).tolist() == [-1, 8]
    # The gradient of sgn is a tensor of zeros that has no memory.
    assert torch.autograd.grad(cube(x).sgn().sum(), x)[0].tolist() == [0, 0]
    assert torch._from_functional_tensor(cube(torch._to_functional_tensor(x.detach() * 3))).tolist() == [27, -216]


def test_inference_mode_records_nothing_even_with_gradients_enabled(torch):
    cube, x = kg.torch.custom_op(kg.jit(lambda x: x**3)), torch.tensor([1.0, -2], requires_grad=True)
    assert cube(x).requires_grad
    with torch.inference_mode(), torch.enable_grad():
        assert not cube(x).requires_grad and not (x**3).requires_grad


def test_a_repeated_call_sees_what_has_changed(torch):
    state = {"weights": torch.ones(20), "power": 1}
    weigh = kg.torch.custom_op(kg.jit(lambda x: (x * state["weights"]) ** state["power"]))
    x = torch.full((20,), 2.0, requires_grad=True)
    for weight, power in ((1, 1), (1, 1), (3, 1), (3, 2)):
        state.update(weights=torch.full((20,), float(weight)), power=power)
        y = weigh(x)
        assert y[0] == (2 * weight) ** power and not weigh(x.detach()).requires_grad
        assert torch.autograd.grad(y.sum(), x)[0][0] == power * weight * (2 * weight) ** (power - 1)
        with torch.no_grad():
            assert not weigh(x).requires_grad


def test_misuse_names_its_cause(torch):
    double = kg.jit(lambda x: x * 2)
    attempts = {
        "Apply kg.jit first": lambda: kg.torch.custom_op(lambda x: x),
        "namespace::name": lambda: kg.torch.custom_op(double, name="double"),
        "already named": lambda: [kg.torch.custom_op(double, name="tests::twice") for _ in range(2)],
        "needs a tensor": lambda: kg.torch.custom_op(double)(2.0),
        "x is a ndarray": lambda: kg.torch.custom_op(double)(torch.ones(2).numpy()),
        "dtype torch.float8_e5m2": lambda: kg.torch.custom_op(double)(torch.ones(2).to(torch.float8_e5m2)),
    }
    for message, attempt in attempts.items():
        with pytest.raises(kg.ArgumentError, match=message):
            attempt()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_forward_mode_gradient_is_refused_and_never_zero(torch):
    square, x = kg.jit(lambda x: x * x), torch.tensor([1.0, 3.0])
    operator = kg.torch.custom_op(square)
    for function in (square, operator):
        with pytest.raises(kg.ArgumentError, match="forward-mode"):
            torch.func.jvp(function, (x,), (x,))
    assert torch.autograd.functional.jvp(operator, x, x)[1].tolist() == [2, 18]
    assert list(inspect.signature(operator).parameters) == ["x"]
