"""The columns of the table: kernelgen and its peers."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Protocol

import numpy as np

import kernelgen as kg
from benchmarks.device_clock import DeviceClock, clock_for, in_rotation
from benchmarks.results import COMPILED, OWN
from benchmarks.rows.models import RUNTIME, Model
from benchmarks.rows.programs import ScientificProgram, outcome
from benchmarks.rows.scheduled import ByHand
from benchmarks.timing import Sampler, batched, one_by_one
from benchmarks.workload import Array, BenchmarkError, Spelling, Workload

Arrays = Sequence[kg.nd.NDArray]


@dataclass(frozen=True)
class Prepared:
    """A workload that is compiled, with its inputs and its output in place."""

    call: Callable[[], object]
    wait: Callable[[], object]
    read_output: Callable[[], Any]
    # What a reader of its time should know.
    note: str = ""
    # The name and the bytes of each.
    workspaces: Sequence[tuple[str, int]] = ()
    # None where the host's clock times it.
    clock: DeviceClock | None = None
    # Of its arrays, which `call` uses in rotation. `read_output` reads what the first call wrote.
    sets: int = 1
    # Puts back the inputs, where a call changes them.
    restore: Callable[[], object] | None = None

    def sampler(self) -> Sampler:
        if self.restore:
            return one_by_one(self.call, self.wait, self.restore)
        return self.clock.batched(self.call) if self.clock else batched(self.call, self.wait)

    def first_result(self) -> Any:
        self.call()
        self.wait()
        return self.read_output()


class Contestant(Protocol):
    name: str
    # Its version, and what it runs on.
    description: str

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        """Each way that it has to run the row, on copies of its own. The last array is the output."""


def _sets_of(arrays: Sequence[Array], clock: DeviceClock | None, copy: Callable[[Array], Any]) -> list[list[Any]]:
    count = clock.sets_for(sum(array.nbytes for array in arrays)) if clock else 1
    return [list(map(copy, arrays)) for _ in range(count)]


def _program(function: Spelling, arguments: Sequence[Any], device: Any = None) -> Prepared:
    """The arrays are NumPy's, or else the device's. Only those that the first call changes are restored."""
    copy = partial(kg.nd.array, device=device) if device else np.copy
    own: list[Any] = [copy(one) if isinstance(one, np.ndarray) else one for one in arguments]
    results: list[Any] = [None]

    @cache
    def changed() -> list[int]:
        return [k for k, now in enumerate(outcome(None, own)) if not np.array_equal(now, arguments[k])]

    def restore() -> None:
        for k in changed():
            (type(own[k]).copyfrom if device else np.copyto)(own[k], arguments[k])

    def call() -> None:
        results[0] = function(*own)

    return Prepared(call, device.sync if device else lambda: None, lambda: outcome(results[0], own), restore=restore)


class Kernelgen:
    """A spelling is a function for `kg.jit`, or `ByHand`."""

    name = OWN

    def __init__(self, target: str) -> None:
        self.target = target
        self.device, self.clock = kg.device(target), clock_for(target)
        self.description = f"{target} on {self.device.device_name}, {self.device.multi_processor_count} compute units"

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        if isinstance(workload, Model):
            yield self.load(workload, arrays[:-1])
            return
        if isinstance(workload, ScientificProgram):
            device = None if self.device == kg.cpu() else self.device
            yield _program(self.jit(workload.spelled_for(OWN)[0], ()), arrays[:-1], device)
            return
        for spelling in workload.spelled_for(OWN):
            sets = _sets_of(arrays, self.clock, lambda array: kg.nd.array(array, self.device))
            bind, module = self.build(spelling, sets[0])
            call, read = in_rotation(list(map(bind, sets))), sets[0][-1].numpy
            yield Prepared(call, self.device.sync, read, "", _workspaces(module), self.clock, len(sets))

    def build_model(self, mod: Any, params: Any) -> Any:
        return kg.graph.build(mod, self.target, params=params)

    def load(self, model: Model, inputs: Sequence[Array]) -> Prepared:
        module = kg.graph.GraphModule(self.build_model(*model.imported())["default"](self.device))
        module.set_input(**model.named(inputs))
        return Prepared(module.run, self.device.sync, lambda: module.get_output(0).numpy())

    def build(self, spelling: Spelling, examples: Arrays) -> tuple[Callable[[Arrays], Callable[[], object]], Any]:
        """What gives the call for some arrays, and the module behind it."""
        if isinstance(spelling, ByHand):
            module = kg.build(*spelling(self.target), self.target)
            return lambda arrays: partial(module, *arrays), module
        jitted = self.jit(spelling, examples[:-1])
        return lambda arrays: partial(jitted, *arrays[:-1], out=arrays[-1]), jitted.module(*examples[:-1])

    def jit(self, spelling: Spelling, inputs: Arrays) -> Any:
        return kg.jit(spelling, target=self.target)


def _workspaces(module: Any) -> list[tuple[str, int]]:
    buffers = module._artifacts[0].default.program.workspaces
    return [(one.name, math.prod(size.value for size in one.shape) * one.dtype.itemsize) for one in buffers]


class NumPy:
    """A spelling takes the inputs and the output."""

    name = "NumPy"
    description = f"{np.__version__} on the CPU"

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        if isinstance(workload, ScientificProgram):
            yield _program(workload.spelled_for(self.name)[0], arrays[:-1])
            return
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
        self.device = f"cuda:{kg.device(target).device_id}" if on_gpu else "cpu"
        self.clock, self.wait = None, torch.cpu.synchronize
        hardware = f"{torch.get_num_threads()} CPU threads"
        if on_gpu:
            self.clock, self.wait = clock_for(target), partial(torch.cuda.synchronize, self.device)
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
            torch.backends.cudnn.benchmark = True
            hardware = f"{torch.cuda.get_device_name(self.device)}, with cuBLAS and cuDNN, TF32 off"
        self.description = f"{torch.__version__} on {hardware}"

    def tensor(self, array: Array) -> Any:
        """It takes no bfloat16 from NumPy, and gives none, so arrays cross as bytes."""
        as_bytes = self.torch.tensor(array.reshape(-1).view(np.uint8), device=self.device)
        return as_bytes.view(getattr(self.torch, array.dtype.name)).reshape(array.shape)

    def array(self, tensor: Any) -> Array:
        as_bytes: Array = tensor.reshape(-1).view(self.torch.uint8).numpy(force=True)
        return as_bytes.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)

    def function(self, spelling: Spelling) -> Callable[..., Any]:
        return partial(spelling, self.torch)

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        for spelling in workload.spelled_for(self.name):
            function, sets = self.function(spelling), _sets_of(arrays, self.clock, self.tensor)
            call, output = in_rotation([partial(function, *tensors) for tensors in sets]), sets[0][-1]
            result: Any = call()
            allocates = result is not None and result is not output
            read = partial(self.array, result if allocates else output)
            yield Prepared(call, self.wait, read, "allocates" if allocates else "", (), self.clock, len(sets))


class TorchCompile(PyTorch):
    """A spelling takes the `torch` module and the inputs, and gives the result."""

    name = COMPILED

    def __init__(self, target: str) -> None:
        super().__init__(target)
        self.description += ", in its default mode"

    def function(self, spelling: Spelling) -> Callable[..., Any]:
        torch = self.torch
        # Rows share code, and after a few compilations of the same code it would go back to running eagerly.
        torch.compiler.reset()
        compiled = torch.compile(lambda *inputs: spelling(torch, *inputs), fullgraph=True, dynamic=False)
        return lambda *tensors: compiled(*tensors[:-1])

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        try:
            yield from super().prepare(workload, arrays)
        except self.torch._dynamo.exc.TorchDynamoException as error:
            raise BenchmarkError(f"{self.name} failed on {workload.name}: {error}") from None


class Numba:
    """A spelling takes the module `in_numba`, and gives one of its functions. A program's takes nothing."""

    name = "Numba"

    def __init__(self) -> None:
        import numba

        self.compile = numba.njit(parallel=True, fastmath=True, error_model="numpy")
        self.description = f"{numba.__version__} on {numba.config.NUMBA_NUM_THREADS} CPU threads, parallel and fastmath"

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        from benchmarks.rows import in_numba

        for spelling in workload.spelled_for(self.name):
            if isinstance(workload, ScientificProgram):
                yield _program(spelling(), arrays[:-1])
            else:
                own = [array.copy() for array in arrays]
                yield Prepared(partial(self.compile(spelling(in_numba)), *own), lambda: None, own[-1].view)


class OpenVino:
    """Runs models on the CPU, set for latency. Left to itself, it would compute float32 layers in bfloat16."""

    name = "OpenVINO"

    def __init__(self) -> None:
        # Without this package it reports nothing to its makers.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        self.core, threads = openvino.Core(), int(os.environ.get("OMP_NUM_THREADS", 0))
        self.options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,
            # It would pin the calling thread, which the other contestants use too.
            "ENABLE_CPU_PINNING": False,
        }
        self.description = f"{openvino.__version__} on {threads or 'all'} CPU threads"

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        if isinstance(workload, Model):
            model, inputs = self.core.read_model(workload.file()), workload.named(arrays[:-1])
            model.reshape({name: list(array.shape) for name, array in inputs.items()})
            request = self.core.compile_model(model, "CPU", self.options).create_infer_request()
            for name, array in inputs.items():
                request.get_tensor(name).data[...] = array
            call = partial(request.infer, share_outputs=True)
            yield Prepared(call, lambda: None, lambda: request.get_output_tensor(0).data.copy())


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
