"""The columns of the table: kernelgen and its peers."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

import kernelgen as kg
from benchmarks.results import OWN
from benchmarks.rows.models import RUNTIME, Model
from benchmarks.rows.scheduled import ByHand
from benchmarks.workload import Array, Spelling, Workload


@dataclass(frozen=True)
class Prepared:
    """A workload that is compiled, with its inputs and its output in place."""

    call: Callable[[], object]
    wait: Callable[[], object]
    read_output: Callable[[], Array]
    # What a reader of its time should know.
    note: str = ""
    # The name and the bytes of each.
    workspaces: Sequence[tuple[str, int]] = ()

    def first_result(self) -> Array:
        self.call()
        self.wait()
        return self.read_output()


class Contestant(Protocol):
    name: str
    # Its version, and what it runs on.
    description: str

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        """Each way that it has to run the row, on copies of its own. The last array is the output."""


class Kernelgen:
    """A spelling is a function for `kg.jit`, or `ByHand`."""

    name = OWN

    def __init__(self, target: str) -> None:
        self.target = target
        self.device = kg.device(target)
        self.description = f"{target} on {self.device.device_name}, {self.device.multi_processor_count} compute units"

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        if isinstance(workload, Model):
            yield self.load(workload, arrays[:-1])
            return
        for spelling in workload.spelled_for(OWN):
            copies = [kg.nd.array(array, self.device) for array in arrays]
            call, module = self.build(spelling, copies)
            yield Prepared(call, self.device.sync, copies[-1].numpy, workspaces=_workspaces(module))

    def build_model(self, mod: Any, params: Any) -> Any:
        return kg.graph.build(mod, self.target, params=params)

    def load(self, model: Model, inputs: Sequence[Array]) -> Prepared:
        module = kg.graph.GraphModule(self.build_model(*model.imported())["default"](self.device))
        module.set_input(**model.named(inputs))
        return Prepared(module.run, self.device.sync, lambda: module.get_output(0).numpy())

    def build(self, spelling: Spelling, arrays: Sequence[kg.nd.NDArray]) -> tuple[Callable[[], object], Any]:
        """The call, and the module behind it."""
        if isinstance(spelling, ByHand):
            module = kg.build(*spelling(self.target), self.target)
            return partial(module, *arrays), module
        jitted = kg.jit(spelling, target=self.target)
        return partial(jitted, *arrays[:-1], out=arrays[-1]), jitted.module(*arrays[:-1])


def _workspaces(module: Any) -> list[tuple[str, int]]:
    buffers = module._artifacts[0].default.program.workspaces
    return [(one.name, math.prod(size.value for size in one.shape) * one.dtype.itemsize) for one in buffers]


class NumPy:
    """A spelling takes the inputs and the output."""

    name = "NumPy"
    description = f"{np.__version__} on the CPU"

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        inputs = [array.copy() for array in arrays[:-1]]
        for spelling in workload.spelled_for(self.name):
            output = arrays[-1].copy()
            yield Prepared(partial(spelling, *inputs, output), lambda: None, output.view)


class PyTorch:
    """A spelling takes the `torch` module, the inputs and the output. One with no use for the output gives its own.

    On CUDA, its matmul is cuBLAS's and its convolution cuDNN's.
    """

    name = "PyTorch"

    def __init__(self, target: str) -> None:
        import torch

        self.torch = torch
        on_gpu = kg.target.Target(target).kind.name == "cuda" and torch.cuda.is_available()
        self.device = "cuda" if on_gpu else "cpu"
        if on_gpu:
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
            torch.backends.cudnn.benchmark = True
        hardware = f"{torch.cuda.get_device_name()}, TF32 off" if on_gpu else f"{torch.get_num_threads()} CPU threads"
        self.description = f"{torch.__version__} on {hardware}"

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        inputs = [self.torch.tensor(array, device=self.device) for array in arrays[:-1]]
        for spelling in workload.spelled_for(self.name):
            output = self.torch.tensor(arrays[-1], device=self.device)
            call = partial(spelling, self.torch, *inputs, output)
            result = call()
            allocates = result is not None and result is not output
            read = partial((result if allocates else output).numpy, force=True)
            yield Prepared(call, getattr(self.torch, self.device).synchronize, read, "allocates" if allocates else "")


class OnnxRuntime:
    """Runs models on the CPU, with all its optimisations, on inputs and an output that are bound ahead."""

    name = RUNTIME

    def __init__(self) -> None:
        import onnxruntime

        self.runtime, self.options = onnxruntime, onnxruntime.SessionOptions()
        # It does not read this variable itself. Zero is a thread for each core.
        threads = self.options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
        self.description = f"{onnxruntime.__version__} on {threads or 'all'} CPU threads"

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        if isinstance(workload, Model):
            session = self.runtime.InferenceSession(workload.file(), self.options, ["CPUExecutionProvider"])
            *inputs, output = values = [self.runtime.OrtValue.ortvalue_from_numpy(array.copy()) for array in arrays]
            binding = session.io_binding()
            for name, value in workload.named(inputs).items():
                binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(session.get_outputs()[0].name, output)
            # The binding does not keep the arrays alive.
            yield Prepared(partial(session.run_with_iobinding, binding), lambda: None, lambda: values[-1].numpy())
