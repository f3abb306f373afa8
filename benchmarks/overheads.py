"""What kernelgen itself costs: importing, lowering, generating source, calling and simulating."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import kernelgen as kg
from benchmarks import schedules
from benchmarks.compare import check
from benchmarks.contestants import Contestant, Prepared, PyTorch
from benchmarks.device_clock import clock_for
from benchmarks.new_sizes import running_new_sizes
from benchmarks.results import Overhead
from benchmarks.timing import Sampler, interleave, seconds_for
from benchmarks.workload import Array

ROOT = Path(__file__).parent.parent
LAUNCH = "overhead-launch"
QUEUED_CALLS = 1000
SHORT_CHAIN, LONG_CHAIN = 20, 200
DOUBLE = "CUDA test double"

# By name, a call and what it must give.
Ways = Mapping[str, tuple[Callable[[], Any], Array]]


def in_fresh_process(name: str, meaning: str, setup: str, statement: str, rounds: int) -> Overhead:
    """Nothing is cached for the statement except Python's bytecode, which an installed package has too."""
    script = f"import time\n{setup}\nstart = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"

    def sample(bytecode: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            settings = {"KERNELGEN_CACHE_DIR": cache, "PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
            return float(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=os.environ | settings))

    with tempfile.TemporaryDirectory() as bytecode:
        timings = interleave({name: partial(sample, bytecode)}, rounds)
    return Overhead(name, timings[name].median, "s", meaning, timings)


def importing(name: str, rounds: int) -> Overhead:
    return in_fresh_process(name, "import kernelgen, after NumPy", "import numpy", "import kernelgen", rounds)


def generating_source(target: str, is_first: bool, name: str, rounds: int) -> Overhead:
    setup = f"import kernelgen as kg\nfrom benchmarks.schedules import matmul\nkg.device({target!r}).sync()"
    statement = f"kg.build(*matmul(1024, 1024, 1024, {target!r}), {target!r}).get_source()"
    if is_first:
        return in_fresh_process(
            name, "the same as a process's first build, which loads Jinja2", setup, statement, rounds
        )
    setup += f"\nkg.build(*matmul(96, 96, 96, {target!r}), {target!r})"
    return in_fresh_process(name, "the 1024 matmul, from definition to source", setup, statement, rounds)


def queueing(call: Callable[[], object], wait: Callable[[], object]) -> Sampler:
    """The host's time alone: waiting inside it would let the device's own time hide the difference."""

    def call_many_times() -> None:
        for _ in range(QUEUED_CALLS):
            call()

    def sample() -> float:
        seconds = seconds_for(call_many_times)
        wait()
        return seconds / QUEUED_CALLS

    return sample


def bare_launch(device_name: str, zeros: np.ndarray) -> Sampler:
    import pyopencl as cl

    devices = (device for platform in cl.get_platforms() for device in platform.get_devices())
    context = cl.Context([next(device for device in devices if device.name.strip() == device_name)])
    queue = cl.CommandQueue(context)
    source = """
        __kernel void add(__global const float* a, __global const float* b, __global float* c) {
            c[get_global_id(0)] = a[get_global_id(0)] + b[get_global_id(0)];
        }
    """
    kernel = cl.Kernel(cl.Program(context, source).build(), "add")
    buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=zeros) for _ in range(3)]
    return queueing(partial(kernel, queue, zeros.shape, zeros.shape, *buffers), queue.finish)


def calling(target: str, name: str, rounds: int) -> Overhead:
    device = kg.device(target)
    zeros = np.zeros(64, np.float32)
    module = kg.build(*schedules.vector_add(zeros.size, target), target)
    checked = queueing(partial(module, *(kg.nd.array(zeros, device) for _ in range(3))), device.sync)
    timings = interleave({"checked": checked, "bare": bare_launch(device.device_name, zeros)}, rounds)
    extra = timings["checked"].median - timings["bare"].median
    return Overhead(name, extra * 1e6, "us", "a checked call, less a bare pyopencl launch", timings)


def small_calls(target: str, peers: Sequence[Contestant]) -> Iterator[tuple[str, Prepared]]:
    """Ways to add two short vectors on the device. The first is a module with kernelgen's own arrays."""
    device, values = kg.device(target), [np.full(64, value, np.float32) for value in (1, 2, 0)]
    module, jitted = kg.build(*schedules.vector_add(64, target), target), kg.jit(lambda a, b: a + b, target=target)

    def ways(arrays: str, copy: Callable[[Array], Any], read: Callable[[Any], Array]) -> Iterator[tuple[str, Prepared]]:
        a, b, c = map(copy, values)
        yield f"module, {arrays}", Prepared(partial(module, a, b, c), device.sync, partial(read, c))
        yield f"kg.jit, {arrays}", Prepared(partial(jitted, a, b), device.sync, lambda: read(jitted(a, b)))

    yield from ways("own arrays", lambda array: kg.nd.array(array, device), kg.nd.NDArray.numpy)
    for peer in peers:
        if isinstance(peer, PyTorch) and peer.device.startswith(device.kind):
            if peer.name == PyTorch.name:
                yield from ways("tensors", peer.tensor, lambda tensor: tensor.numpy(force=True))
            call = partial(peer.function(lambda torch, a, b, *out: a + b), *map(peer.tensor, values))
            yield peer.name, Prepared(call, peer.wait, partial(call().numpy, force=True))


def launching(target: str, peers: Sequence[Contestant], name: str, rounds: int) -> Overhead:
    """By the host's clock. The wait is timed too, since these back ends leave part of each launch for later."""

    def launch_and_wait(prepared: Prepared) -> float:
        return queueing(prepared.call, lambda: None)() + seconds_for(prepared.wait) / QUEUED_CALLS

    samplers = {}
    for way, prepared in small_calls(target, peers):
        check(f"the sum of two vectors ({way})", prepared.first_result(), np.full(64, 3.0))
        samplers[way] = partial(launch_and_wait, prepared)
    timings = interleave(samplers, rounds, pauses=not clock_for(target))
    meaning = f"one of {QUEUED_CALLS:,} queued calls of a small kernel, with its share of the wait"
    return Overhead(name, next(iter(timings.values())).median * 1e6, "us", meaning, timings)


def calling_on_host(target: str, wrap: Callable[[np.ndarray], object], name: str, rounds: int) -> Overhead:
    """A call on the host has finished when it returns, so all of it is timed. No loop is parallel."""
    _, arguments = schedules.vector_add(64, target)
    module = kg.build(kg.te.create_schedule(arguments[-1].op), arguments, target)
    arrays = [wrap(np.zeros(64, np.float32)) for _ in arguments]
    timings = interleave({name: queueing(partial(module, *arrays), kg.cpu().sync)}, rounds)
    return Overhead(name, timings[name].median * 1e6, "us", "a whole checked call of a small kernel", timings)


def checked(ways: Ways, read: Callable[[Any], Array], wait: Callable[[], object]) -> dict[str, Sampler]:
    for way, (call, expected) in ways.items():
        check(way, read(call()), expected)
    return {way: queueing(call, wait) for way, (call, _) in ways.items()}


def first_of(samplers: Mapping[str, Sampler], meaning: str, name: str, rounds: int) -> Overhead:
    """For calls that wake no threads, and so need no pauses."""
    timings = interleave(samplers, rounds, pauses=False)
    return Overhead(name, next(iter(timings.values())).median * 1e6, "us", meaning, timings)


def calling_jitted(target: str, name: str, rounds: int) -> Overhead:
    jit = partial(kg.jit, target=target)
    a, b, out, weights = np.random.default_rng(0).random((4, 16), np.float32).copy()
    table, matrix = np.stack([weights, weights]), a.reshape(4, 4)

    class Layer:
        def __init__(self) -> None:
            self.table = table

        @jit
        def forward(self, x: Any) -> Any:
            return x + self.table

    add, scale, layer = jit(lambda a, b: a + b), jit(lambda a, b, rate=0.5: a + rate * b), Layer()
    any_size = jit(lambda a, b: a + b, dynamic={"a": {0: "n"}, "b": {0: "n"}})
    in_turn, zeros = itertools.cycle([(a, b), (matrix, b.reshape(4, 4))]), np.zeros_like(a)
    ways: Ways = {
        "two arrays": (partial(add, a, b), a + b),
        "four": (partial(jit(lambda a, b, c, d: a + b + c + d), a, b, a, b), 2 * (a + b)),
        "keywords": (partial(add, b=b, a=a), a + b),
        "a float": (partial(scale, a, b, 0.25), a + b / 4),
        "a default": (partial(scale, a, b), a + b / 2),
        "out=": (partial(add, a, b, out=out), a + b),
        "in place": (partial(add, weights, zeros, out=weights), weights.copy()),
        "two results": (partial(jit(lambda a, b: (a + b, a - b)), a, b), np.r_[a + b, a - b]),
        "a dynamic size": (partial(any_size, a, b), a + b),
        "two shapes in turn": (lambda: add(*next(in_turn)), a + b),
        "transposed": (partial(add, matrix.T, matrix), (matrix.T + matrix).ravel()),
        "a captured array": (partial(jit(lambda x: x + table), a), (a + table).ravel()),
        "a method": (lambda: layer.forward(a), (a + table).ravel()),
        "kg.nd": (partial(add, kg.nd.array(a), kg.nd.array(b)), a + b),
        "NumPy": (partial(np.add, a, b), a + b),
    }
    return first_of(checked(ways, np.ravel, kg.cpu().sync), "a whole jitted call on 16 elements", name, rounds)


def calling_operator(target: str, name: str, rounds: int) -> Overhead:
    import torch

    def gelu(xp: Any, x: Any, bias: Any) -> Any:
        y = x + bias
        return 0.5 * y * (1 + xp.tanh(0.7978846 * (y + 0.044715 * y * y * y)))

    def gradient(function: Callable[..., Any]) -> Any:
        return torch.autograd.grad(function(learned, bias), learned, bias)[0]

    x, bias = torch.tensor(np.random.default_rng(0).random((2, 1024), np.float32))
    learned, eager = x.clone().requires_grad_(), partial(gelu, torch)
    jitted = kg.jit(lambda x, bias: gelu(kg.ops, x, bias), target)
    values, slopes = eager(x, bias).numpy(), gradient(eager).numpy()
    ways = {}
    for who, function in (("the operator", kg.torch.custom_op(jitted)), ("PyTorch", eager)):
        ways[who] = partial(function, x, bias), values
        ways[f"{who}, requires_grad"] = partial(function, learned, bias), values
        ways[f"{who}, with backward"] = partial(gradient, function), slopes
    ways["kg.jit"] = partial(jitted, x, bias), values
    samplers = checked(ways, lambda tensor: tensor.numpy(force=True), kg.cpu().sync)
    return first_of(samplers, "a PyTorch operator that adds a bias to 1,024 elements and takes GELU", name, rounds)


def calling_with_foreign_arrays(target: str, name: str, rounds: int) -> Overhead:
    """On the driver's double, a stand-in plays PyTorch, allocates nothing, and kernels are not run while timed."""
    device, values = kg.device(target), [np.full(64, value, np.float32) for value in (1, 2, 0)]
    module, jitted = kg.build(*schedules.vector_add(64, target), target), kg.jit(lambda a, b: a + b, target=target)

    def into_last(*arrays: Any) -> Any:
        module(*arrays)
        return arrays[-1]

    with contextlib.ExitStack() as stack:
        if is_double := device.device_name == DOUBLE:
            stand_ins = importlib.import_module("tests.gpu.stand_ins")
            torch = stack.enter_context(stand_ins.installed("torch"))
        else:
            torch = importlib.import_module("torch")
        a, b, c = (torch.tensor(each, device=f"cuda:{device.device_id}") for each in values)
        if is_double:
            a.new_empty = lambda shape, dtype: c
        ours = [kg.nd.array(each, device) for each in values]
        ways: Ways = {
            "kg.jit": (partial(jitted, a, b), values[0] + values[1]),
            "kg.jit with out=": (partial(jitted, a, a, out=c), 2 * values[0]),
            "a module": (partial(into_last, a, b, c), values[0] + values[1]),
            "a module, with kg.nd arrays": (partial(into_last, *ours), values[0] + values[1]),
        }
        samplers = checked(ways, lambda out: out.numpy() if out is ours[2] else out.numpy(force=True), device.sync)
        meaning = "the host's time to queue a call with PyTorch's CUDA tensors"
        if is_double:
            meaning = "host time on the driver's double, with stand-ins for CUDA tensors: not a GPU's figure"
            stand_ins.attach().cuda_double_skip_kernels(True)
            stack.callback(stand_ins.attach().cuda_double_skip_kernels, False)
        return first_of(samplers, meaning, name, rounds)


def has_cuda_tensors(target: str) -> bool:
    if kg.device(target).device_name == DOUBLE:
        return True
    return bool(importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available())


def lowering(placement: str, name: str, rounds: int) -> Overhead:
    def sample(stages: int) -> float:
        return seconds_for(partial(kg.lower, *schedules.chain(stages, placement)))

    timings = interleave({f"{stages} stages": partial(sample, stages) for stages in (SHORT_CHAIN, LONG_CHAIN)}, rounds)
    short, long = (timing.median for timing in timings.values())
    return Overhead(name, long / short, "x", f"lowering {LONG_CHAIN} chained stages, over {SHORT_CHAIN}", timings)


def simulating(name: str, rounds: int) -> Overhead:
    device = kg.device("sim")
    module = kg.build(*schedules.matmul(64, 64, 64, "sim"), "sim")
    a, b, c = (kg.nd.array(x, device) for x in np.random.default_rng(0).standard_normal((3, 64, 64), np.float32))

    def simulate() -> None:
        module(a, b, c)
        device.sync()

    simulate()
    check("sim's matmul", c.numpy(), a.numpy().astype(np.float64) @ b.numpy())
    timings = interleave({name: partial(seconds_for, simulate)}, rounds)
    return Overhead(name, timings[name].median, "s", "a 64 x 64 x 64 shared-memory matmul on sim", timings)


def overheads_for(target: str, peers: Sequence[Contestant] = ()) -> dict[str, Callable[[str, int], Overhead]]:
    """Each takes its own name and a number of rounds."""
    overheads: dict[str, Callable[[str, int], Overhead]] = {
        "overhead-import": importing,
        "overhead-source": partial(generating_source, target, False),
        "overhead-source-first": partial(generating_source, target, True),
        **{f"overhead-lower-{placement}": partial(lowering, placement) for placement in schedules.PLACEMENTS},
    }
    if kg.target.Target(target).kind.name == "opencl":
        overheads["overhead-call"] = partial(calling, target)
    if kg.device(target) != kg.cpu() and kg.device(target).kind != "sim":
        overheads[LAUNCH] = partial(launching, target, peers)
    if kg.device(target) == kg.cpu():
        overheads["overhead-call"] = partial(calling_on_host, target, kg.nd.array)
        overheads["overhead-call-numpy"] = partial(calling_on_host, target, np.asarray)
        overheads["overhead-jit"] = partial(calling_jitted, target)
        if importlib.util.find_spec("torch"):
            overheads["overhead-operator"] = partial(calling_operator, target)
    if kg.device(target).kind == "cuda" and has_cuda_tensors(target):
        overheads["overhead-foreign"] = partial(calling_with_foreign_arrays, target)
    if kg.device(target).kind != "sim":
        overheads["overhead-new-size"] = partial(running_new_sizes, target)
    if kg.runtime.enabled("sim"):
        overheads["overhead-sim"] = simulating
    return overheads
