"""A custom operator's backward pass, with PyTorch itself. On the processor, streams and graphs are imitated."""

import contextlib
import importlib

import pytest

import kernelgen as kg
from tests.gpu.libraries import Torch


class OnTheProcessor(Torch):
    def new_stream(self):
        return None

    def on(self, stream):
        return contextlib.nullcontext()

    def stall(self):
        pass

    def capture(self, function):
        results = function()
        return results, lambda: [old.copy_(new) for old, new in zip(results, function(), strict=True)]


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.needs("torch")),
        pytest.param("cuda", marks=pytest.mark.needs("cuda", "cuda-torch")),
    ]
)
def layer(request):
    return Layer(importlib.import_module("torch"), request.param)


def gated(x, w_gate, w_up):
    return kg.ops.nn.softmax(kg.ops.nn.silu(x @ w_gate) * (x @ w_up), axis=-1)


class Layer:
    def __init__(self, torch, device):
        self.torch, self.library = torch, (Torch if device == "cuda" else OnTheProcessor)(torch)
        generator = torch.Generator().manual_seed(0)
        shapes = (70, 48), (70, 48), (48, 100), (48, 100), (70, 100)
        self.x, self.new_x, *self.weights, self.head = (
            (torch.randn(shape, generator=generator) / 3).to(device) for shape in shapes
        )
        self.forward = kg.torch.custom_op(kg.jit(gated))

    def step(self):
        """The output, and the gradients. PyTorch runs a GPU's backward pass on a thread of its own."""
        inputs = [each.detach().requires_grad_() for each in (self.x, *self.weights)]
        output = self.forward(*inputs)
        return [output.detach(), *self.torch.autograd.grad(output, inputs, self.head)]

    def check(self, results):
        """Against the new input. Copies to the host wait for the current stream alone."""
        torch = self.torch
        results = [result.cpu() for result in results]
        x, w_gate, w_up = inputs = [each.cpu().double().requires_grad_() for each in (self.new_x, *self.weights)]
        output = torch.softmax(torch.nn.functional.silu(x @ w_gate) * (x @ w_up), -1)
        expected = [output.detach(), *torch.autograd.grad(output, inputs, self.head.cpu().double())]
        for actual, wanted in zip(results, expected, strict=True):
            torch.testing.assert_close(actual, wanted.float(), rtol=0, atol=2e-5 * wanted.abs().max().item())


def test_a_backward_pass_on_a_side_stream(layer):
    with layer.library.on(layer.library.new_stream()):
        layer.step()
        layer.library.stall()
        layer.x.copy_(layer.new_x)
        layer.check(layer.step())


def test_a_backward_pass_under_torch_compile(layer):
    layer.forward = layer.torch.compile(layer.forward, fullgraph=True, backend="aot_eager")
    layer.x.copy_(layer.new_x)
    layer.check(layer.step())


def test_a_whole_step_is_captured_and_replayed(layer):
    with layer.library.on(layer.library.new_stream()):
        layer.step()
    results, replay = layer.library.capture(layer.step)
    layer.x.copy_(layer.new_x)
    replay()
    layer.check(results)
