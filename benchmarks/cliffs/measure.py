"""Builds one point, checks it against NumPy, and takes its figures."""

from __future__ import annotations

import inspect
import math
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import kernelgen as kg
from benchmarks.cliffs.family import Point
from benchmarks.workload import Array, BenchmarkError
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Var, int_value
from kernelgen._core.ir.walk import substitute, variables

Figures = dict[str, float]
# Of the largest expected value, by the bytes of a real number.
_TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-10}
# Beside less data, the tiles that each core keeps would seem large.
_LEAST_DATA_BYTES = 4 << 20
_SAMPLING_SECONDS, _LEAST_SAMPLES = 0.02, 3


def measure(point: Point, target: str, is_run: bool) -> Figures:
    """If it is not run, nothing is compiled and no device is needed."""
    program, is_run = point.family.spellings[point.spelling], is_run and point.is_run
    arrays = point.arrays(are_filled=is_run)
    named = zip(inspect.signature(program).parameters, point.axes, strict=False)
    dynamic = {name: {d: axis for d, axis in enumerate(axes) if axis in point.dynamic} for name, axes in named}
    jitted = kg.jit(program, target, dynamic={name: axes for name, axes in dynamic.items() if axes})
    start = _processor_seconds()
    module = jitted.module(*arrays)
    built = module._artifacts[0].default.program
    outputs = [_elements(buffer, point) for buffer in built.outputs]
    data = sum(array.nbytes for array in arrays)
    data += sum(count * buffer.dtype.itemsize for count, buffer in zip(outputs, built.outputs, strict=True))
    workspaces = sum(_elements(buffer, point) * buffer.dtype.itemsize for buffer in built.workspaces)
    figures: Figures = {"memory": 1 + workspaces / max(data, _LEAST_DATA_BYTES), "kernels": len(built.kernels)}
    if target != "sim":
        figures["source"] = len(module.get_source())
    if not is_run:
        return figures
    # Wider elements are more work, while narrower ones need not be less.
    width = max(np.dtype(point.dtype).itemsize / np.dtype(point.family.dtypes[0]).itemsize, 1)
    work = max(data / np.dtype(point.family.dtypes[0]).itemsize, point.elements + sum(outputs)) + point.work * width
    if target == "sim":
        results: list[Array] = []
        figures["traffic"] = _traffic(lambda: results.append(jitted(*arrays))) / work
        result = results[0]
    else:
        result = jitted(*arrays)
        figures["first call"] = _processor_seconds() - start
        device = kg.device(target)
        *there, out = (each if target == "c" else kg.nd.array(each, device) for each in (*arrays, result.copy("K")))

        def call() -> None:
            jitted(*there, out=out)
            device.sync()

        figures["seconds"] = _least_seconds(call)
        figures["time"] = figures["seconds"] / work
    _check(point, arrays, result)
    return figures


def _processor_seconds() -> float:
    """With the compiler's. Other work on the machine does not add to them."""
    return sum(os.times()[:4])


def _elements(buffer: Any, point: Point) -> int:
    size = make.product(buffer.shape)
    values: dict[Var, Any] = {var: make.constant(point.sizes[var.name], var.dtype) for var in variables(size)}
    return int_value(substitute(size, values)) or 0


def _least_seconds(call: Callable[[], object]) -> float:
    least, total, count = math.inf, 0.0, 0
    while total < _SAMPLING_SECONDS or count < _LEAST_SAMPLES:
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        least, total, count = min(least, seconds), total + min(seconds, 2 * least), count + 1
    return least


def _traffic(call: Callable[[], object]) -> int:
    from kernelgen.backends.sim import traffic

    with traffic.recording() as launches:
        call()
    return traffic.summarize(launches).global_bytes


def _check(point: Point, arrays: list[Array], result: Array) -> None:
    reference = point.family.reference or next(iter(point.family.spellings.values()))
    expected = reference(*(a.astype(np.result_type(a, np.float64)) if a.dtype.kind in "fc" else a for a in arrays))
    tolerance = _TOLERANCES[result.real.itemsize] if result.dtype.kind in "fc" else 0
    allowed = tolerance * np.abs(expected).max()
    if result.shape != np.shape(expected) or not np.allclose(result, expected, rtol=0, atol=allowed):
        raise BenchmarkError("its result is not NumPy's")
