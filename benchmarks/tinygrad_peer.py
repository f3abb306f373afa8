"""tinygrad as a peer, on kernelgen's OpenCL device."""

from __future__ import annotations

import importlib.metadata
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import kernelgen as kg
from benchmarks.contestants import Prepared
from benchmarks.workload import Array, BenchmarkError, Spelling, Workload


def _store(spelling: Spelling, *tensors: Any) -> None:
    tensors[-1].assign(spelling(*tensors[:-1])).realize()


class Tinygrad:
    """A spelling takes the inputs, and gives the result."""

    name = "tinygrad"

    def __init__(self, target: str) -> None:
        if kg.target.Target(target).kind.name != "opencl":
            raise BenchmarkError("tinygrad is compared only on OpenCL")
        import tinygrad

        self.tinygrad = tinygrad
        try:
            self.device = tinygrad.Device["CL"]
        except Exception as error:  # Which kind depends on what is missing.
            raise BenchmarkError(f"tinygrad has no OpenCL device: {error}") from None
        theirs, ours = self.device.device_name.strip(), kg.device(target).device_name
        if theirs != ours:
            raise BenchmarkError(f"tinygrad runs on {theirs}, and kernelgen on {ours}")
        self.description = f"{importlib.metadata.version('tinygrad')} on {theirs}, BEAM={os.environ.get('BEAM', 0)}"

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        for spelling in workload.spelled_for(self.name):
            tensors = [self.tinygrad.Tensor(array.copy(), device="CL").clone().realize() for array in arrays]
            call = partial(self.tinygrad.TinyJit(partial(_store, spelling)), *tensors)
            # The second call records the kernels that later ones replay.
            call()
            call()
            yield Prepared(call, self.device.synchronize, tensors[-1].numpy)
