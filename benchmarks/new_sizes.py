"""What a model pays for a size that it has not seen."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import numpy as np

import kernelgen as kg
from benchmarks.compare import check
from benchmarks.results import Overhead
from benchmarks.timing import Timing, seconds_for
from benchmarks.workload import Array
from kernelgen import graph
from kernelgen.graph import nn

# As deep as the larger BERT, and narrow, so that the kernels' own time does not drown the difference.
LAYERS, HEADS, WIDTH, WORDS = 24, 4, 32, 100
LONGEST, LENGTHS_A_ROUND = 48, 8


def weights() -> dict[str, Array]:
    random = np.random.default_rng(0)
    shapes = {"q": (WIDTH, WIDTH), "k": (WIDTH, WIDTH), "v": (WIDTH, WIDTH), "out": (WIDTH, WIDTH)}
    shapes |= {"up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH)}
    named = {f"{name}{layer}": shape for layer, (name, shape) in itertools.product(range(LAYERS), shapes.items())}
    named["words"] = (WORDS, WIDTH)
    return {name: random.standard_normal(shape, np.float32) / shape[1] ** 0.5 for name, shape in named.items()}


def encoder(x: Any, w: dict[str, Any], library: Any, softmax: Any) -> Any:
    """Of embedded words, with `graph` or NumPy as the library."""

    def heads(y: Any) -> Any:
        return library.transpose(library.reshape(y, (-1, HEADS, WIDTH // HEADS)), (1, 0, 2))

    def normalized(y: Any) -> Any:
        centred = y - library.mean(y, -1, keepdims=True)
        return centred / library.sqrt(library.mean(centred * centred, -1, keepdims=True) + 1e-5)

    def dense(y: Any, name: str) -> Any:
        return y @ library.transpose(w[name], (1, 0))

    for layer in range(LAYERS):
        q, k, v = (heads(dense(x, f"{name}{layer}")) for name in "qkv")
        mixed = softmax(q @ library.transpose(k, (0, 2, 1)) * (WIDTH // HEADS) ** -0.5) @ v
        x = normalized(x + dense(library.reshape(library.transpose(mixed, (1, 0, 2)), (-1, WIDTH)), f"out{layer}"))
        x = normalized(x + dense(library.maximum(dense(x, f"up{layer}"), 0.0), f"down{layer}"))
    return x


def running_new_sizes(target: str, name: str, rounds: int) -> Overhead:
    """Each length comes once, in no order, and is run twice. A run sets its input, and waits for the device."""
    values, tokens, device = weights(), graph.var("tokens", shape=("length",), dtype="int32"), kg.device(target)
    constants = {key: graph.const(value) for key, value in values.items()}
    body = encoder(nn.embedding(tokens, constants["words"]), constants, graph, nn.softmax)
    library = graph.build(body, target, sizes={"length": LONGEST // 2}, progress=False)
    model, random = graph.GraphModule(library["default"](device)), np.random.default_rng(0)

    def run(words: Array) -> float:
        return seconds_for(partial(model.run, tokens=words)) + seconds_for(device.sync)

    lengths = random.permutation(LONGEST)[: 1 + LENGTHS_A_ROUND * rounds] + 1
    first, *others = (random.integers(0, WORDS, length, np.int32) for length in lengths)
    run(first)
    expected = encoder(values["words"][first], values, np, lambda s: np.exp(s) / np.exp(s).sum(-1, keepdims=True))
    check("the encoder's output", model.get_output(0).numpy(), expected)
    new, repeated = np.transpose([(run(words), run(words)) for words in others]).tolist()
    timings = {"new": Timing.of(new), "repeated": Timing.of(repeated)}
    meaning = "a transformer's run with a length that it has not seen, less a repeated run"
    return Overhead(name, float(np.median(np.subtract(new, repeated))) * 1e3, "ms", meaning, timings)
