"""Whole trained networks at a batch of one. Their weights are constants, which everyone may pack ahead."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import kernelgen as kg
from benchmarks import models
from benchmarks.workload import Array, Shape, Workload

RUNTIME = "ONNX Runtime"


@dataclass(frozen=True, kw_only=True)
class Model(Workload):
    """kernelgen's and ONNX Runtime's spelling is a function that gives the ONNX file."""

    # For each input, by name, a function that gives its values from a random generator and a shape.
    feeds: Mapping[str, Callable[[np.random.Generator, Shape], Array]]
    # The float32 model that a quantised one was made from, which is then the reference.
    original: Callable[[], Path] | None = None

    def file(self) -> Path:
        return Path(self.spelled_for(RUNTIME)[0]())

    def named(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.feeds, inputs, strict=True))

    def imported(self) -> Any:
        """The module and its parameters."""
        return kg.graph.from_onnx(self.file(), self.named(self.inputs))

    def arrays(self) -> list[Array]:
        random = np.random.default_rng(0)
        inputs = [feed(random, shape) for feed, shape in zip(self.feeds.values(), self.inputs, strict=True)]
        return [*inputs, np.full(self.output, np.nan, self.dtype)]

    def reference(self, inputs: Sequence[Array]) -> Array:
        return self.in_runtime(self.original or self.file, inputs)

    def slack(self, inputs: Sequence[Array], expected: Array) -> float:
        """One tie that rounds the other way changes every later layer, so no two runtimes agree on each element."""
        return 2 * float(np.abs(self.in_runtime(self.file, inputs) - expected).max()) if self.original else 0.0

    def in_runtime(self, file: Callable[[], Path], inputs: Sequence[Array]) -> Array:
        import onnxruntime

        session = onnxruntime.InferenceSession(file(), providers=["CPUExecutionProvider"])
        return np.asarray(session.run(None, self.named(inputs))[0], np.float64)


def spellings(file: Callable[[], Path], module: Callable[[], Any]) -> dict[str, Any]:
    on_device = functools.cache(lambda device: module().to(device))

    def in_torch(torch: Any, *tensors: Any) -> Any:
        network = on_device(tensors[0].device)
        with torch.inference_mode():
            return network(*tensors[:-1])

    return {"kernelgen": file, RUNTIME: file, "PyTorch": in_torch}


def quantized(row: Model, file: Callable[[], Path]) -> Model:
    return replace(row, spellings={"kernelgen": file, RUNTIME: file}, original=row.file)


def resnet18(name: str) -> Model:
    return Model(
        name,
        "model",
        inputs=((1, 3, 224, 224),),
        output=(1, 1000),
        operations=2 * 1_814_073_344,
        spellings=spellings(models.resnet18_file, models.resnet18_module),
        feeds={"image": lambda random, shape: random.standard_normal(shape, np.float32)},
    )


def minilm(name: str, length: int) -> Model:
    layers, width, words = 6, 384, 30522
    return Model(
        name,
        "model",
        inputs=((1, length),) * 3,
        output=(1, length, width),
        operations=2 * layers * length * width * (12 * width + 2 * length),
        spellings=spellings(models.minilm_file, models.minilm_module),
        feeds={
            "input_ids": lambda random, shape: random.integers(0, words, shape),
            "attention_mask": lambda random, shape: np.ones(shape, np.int64),
            "token_type_ids": lambda random, shape: np.zeros(shape, np.int64),
        },
    )
