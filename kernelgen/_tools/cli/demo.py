"""`kernelgen demo`."""

from __future__ import annotations

import inspect
import textwrap
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelgen import nd, ops, runtime
from kernelgen._core.target.target import Target, capabilities_of
from kernelgen._jit.function import jit
from kernelgen._runtime.devices.device import device
from kernelgen._tools.cli import products
from kernelgen._tools.cli.devices import describe
from kernelgen._tools.cli.files import output_path
from kernelgen._tools.cli.outcome import Exit, Report
from kernelgen._tools.cli.targets import parse_target, require_device
from kernelgen.errors import ArgumentError

_SIZE, _SIMULATED_SIZE = 512, 32
_LARGEST_SIZE, _LARGEST_SIMULATED_SIZE = 8192, 256
_TIMING_SECONDS = 0.3
# BLAS and OpenMP keep their threads spinning after a call, which slows whoever is next.
_PAUSE_SECONDS = 0.2


def layer(x: Any, w: Any, bias: Any) -> Any:
    return ops.maximum(x @ w + bias, 0)


def execute(options: Namespace) -> Report:
    output = options.output and output_path(options.output, products.SUFFIXES)
    target = parse_target(options.target) or _best_target()
    require_device(target)
    where = device(target)
    is_simulated = where.kind == "sim"
    size = options.size or (_SIMULATED_SIZE if is_simulated else _SIZE)
    if size > (largest := _LARGEST_SIMULATED_SIZE if is_simulated else _LARGEST_SIZE):
        raise ArgumentError(f"On {target.kind}, the demo's size is at most {largest}.")
    x, w = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    bias, function = np.linspace(-1, 1, size, dtype=np.float32), jit(layer, target)
    expected = np.empty_like(x)

    def in_numpy() -> None:
        np.maximum(np.add(np.matmul(x, w, out=expected), bias, out=expected), 0, out=expected)

    # Like kernelgen, NumPy writes to memory that it has. It goes first, while no kernel has started threads.
    in_numpy()
    numpy = 0.0 if is_simulated else _best(in_numpy)
    arrays = [nd.array(each, where) for each in (x, w, bias)]

    start = time.perf_counter()
    result = function(*arrays)
    values, first = result.numpy(), time.perf_counter() - start

    def again() -> None:
        function(*arrays, out=result)
        where.sync()

    times = {} if is_simulated else {"kernelgen": _best(again), "NumPy": numpy}
    is_right = bool(np.allclose(values, expected, rtol=1e-4, atol=1e-5 * size))
    module, name = function.module(*arrays), describe(where)["name"]
    length = module.get_source().count("\n")
    lines = [textwrap.indent(inspect.getsource(layer).replace(": Any", "").replace(" -> Any", ""), "    ")]
    lines.append(f"On {target.kind} ({name}), with {size} x {size} matrices:")
    lines.append(f"  {length} lines of source were scheduled, generated, compiled and run in {first:.2f} s.")
    lines.append(f"  The result {'matches' if is_right else 'DOES NOT MATCH'} NumPy's.")
    lines += [f"  {who:>9}: {t * 1e3:8.3f} ms, {2 * size**3 / t / 1e9:6.1f} GFLOP/s" for who, t in times.items()]
    if is_simulated and not options.target:
        lines.append("Only the simulator can run here. `kernelgen doctor` says what to install.")
    files = products.write(module, output) if output else []
    lines.append(f"Wrote {', '.join(files)}." if files else "`kernelgen demo -o demo.html` shows how it was made.")
    data = {"target": target.kind.name, "device": name, "size": size, "matches_numpy": is_right, "files": files}
    data |= {"first_call_seconds": first, "seconds": times.get("kernelgen"), "numpy_seconds": times.get("NumPy")}
    return Report(data, "\n".join(lines), Exit.OK if is_right else Exit.FAILED)


def _best_target() -> Target:
    # As in a build with no target, ROCm and Metal are used only when asked for: they have never met their drivers.
    # The devices of Vulkan and OpenGL may be slow imitations.
    for kind in filter(runtime.enabled, ("cuda", "opencl")):
        if capabilities_of(device(kind)._target()).is_gpu:
            return Target(kind)
    return Target(next(filter(runtime.enabled, ("c", "opencl", "vulkan", "opengl", "sim"))))


def _best(call: Callable[[], object]) -> float:
    times: list[float] = []
    end = time.perf_counter() + _TIMING_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    time.sleep(_PAUSE_SECONDS)
    return min(times)
