"""Random programs under automatic schedules: `python -m tests.auto.random_programs RULES TARGET FIRST STOP`.

The rules of one target may be run on another, so that `sim` can check the accesses of a CPU's schedule.
"""

import contextlib
import random
import sys
import traceback
from unittest import mock

import kernelgen as kg
from kernelgen import ops, te
from kernelgen._auto.cpu import costs
from kernelgen._auto.decisions import Decisions
from kernelgen._auto.driver import schedule_automatically
from kernelgen._auto.machine import Machine
from kernelgen._core.ir.walk import variables
from kernelgen._language.tensor.tensor import buffer_of
from kernelgen.ops import nn
from tests.auto.programs import blur, clamped_blur
from tests.properties.choices import Choices
from tests.properties.definitions import Definition
from tests.properties.script import Script

EXTENTS = [1, 2, 3, 4, 7, 8, 12, 16, 17, 24, 31, 48, 50, 64, 130, 300]
MOST_ELEMENTS = 20_000


class RandomDecisions(Decisions):
    def __init__(self, rng):
        super().__init__()
        self._rng = rng

    def choose(self, name, default, options):
        return self._rng.choice([default, *options]) if self._rng.random() < 0.3 else default


@contextlib.contextmanager
def random_machine(rng):
    """Caches so small, and threads so cheap, that small programs take the paths of large ones."""
    scale = rng.choice([1, 16, 128])
    choices = {"cores": [1, 2, 6], "vector_bytes": [16, 32, 64], "vector_registers": [16, 32]}
    facts = {name: rng.choice(values) for name, values in choices.items()}
    facts |= {"first_cache": 2**15 // scale, "second_cache": 2**19 // scale, "last_cache": 2**25 // scale**2}
    read = Machine.__init__

    def pretend(machine):
        read(machine)
        vars(machine).update({} if machine.capabilities.is_gpu else facts)

    points = {name: getattr(costs, name) // scale for name in ("SERIAL_POINTS", "SYMBOLIC_PIECE_POINTS")}
    with mock.patch.object(Machine, "__init__", pretend), mock.patch.multiple(costs, **points):
        yield


class Operators:
    """A chain of operators, some with a second branch, on shapes that are sometimes symbolic."""

    def __init__(self, rng):
        self._rng, self.inputs, self.sizes, self.steps = rng, [], {}, []
        self._dtype = rng.choice(["float32"] * 6 + ["float64", "float16", "int32"])
        self._is_symbolic = rng.random() < 0.15
        shape = []
        for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4, 4])):
            shape.insert(rng.randrange(len(shape) + 1), self._extent(MOST_ELEMENTS // 4 // self._elements(shape)))
        tensors = [self._input(shape)]
        names = [name for name in dir(self) if name.startswith("add_")]
        count = rng.choice([1, 1, 2, 2, 3, 4])
        while len(tensors) <= count:
            name, before = rng.choice(names), len(self.inputs)
            result = getattr(self, name)(tensors[-1], rng.choice(tensors))
            if result is None or result is tensors[-1] or self._elements(result.shape) > MOST_ELEMENTS:
                del self.inputs[before:]
                continue
            self.steps.append(f"{name} {[each.shape for each in self.inputs[before:]]} -> {result.shape}")
            tensors.append(result.astype(self._dtype))
        self.outputs = [tensors[-1], *(tensor for tensor in tensors[1:-1] if rng.random() < 0.1)]

    def _extent(self, most):
        value = self._rng.choice([n for n in EXTENTS if n <= max(most, 1)])
        if not self._is_symbolic or len(self.sizes) >= 2 or self._rng.random() < 0.5:
            return value
        self.sizes[size := te.var(f"n{len(self.sizes)}")] = value
        return size

    def _value(self, size):
        return next((value for var, value in self.sizes.items() if var is size or repr(var) == repr(size)), None) or (
            int(size) if isinstance(size, int | kg.tir.IntImm) else max(self.sizes.values())
        )

    def _elements(self, shape):
        count = 1
        for size in shape:
            count *= self._value(size)
        return max(count, 1)

    def _input(self, shape):
        self.inputs.append(te.placeholder(shape, self._dtype, name=f"x{len(self.inputs)}"))
        return self.inputs[-1]

    def _is_fixed(self, sizes, least=1):
        return all(isinstance(size, kg.tir.IntImm) and int(size) >= least for size in sizes)

    def _axis(self, x):
        return self._rng.randrange(x.ndim)

    def add_arithmetic(self, x, earlier):
        if earlier.shape == x.shape:
            return ops.maximum(x * earlier, 0) + x
        return x * self._input([size if self._rng.random() < 0.6 else 1 for size in x.shape])

    def add_transpose(self, x, _):
        return x.transpose(self._rng.sample(range(x.ndim), x.ndim)) if x.ndim > 1 else None

    def add_reshape(self, x, _):
        if not x.ndim or not self._is_fixed(x.shape):
            return None
        count = self._elements(x.shape)
        last = self._rng.choice([n for n in range(1, min(count, 70) + 1) if count % n == 0])
        return x.reshape(-1, last)

    def add_slice(self, x, _):
        if not x.ndim or not self._is_fixed(x.shape, 2):
            return None
        steps = [slice(start, None, step) for start, step in ((0, 1), (0, 1), (1, 1), (0, 2), (None, -1), (0, 3))]
        return x[tuple(self._rng.choice(steps) for _ in x.shape)]

    def add_pad(self, x, _):
        mode = self._rng.choice(["constant", "edge"])
        return ops.pad(x, [(self._rng.randrange(3), self._rng.randrange(2)) for _ in x.shape], mode) if x.ndim else None

    def add_concatenate(self, x, earlier):
        return ops.concatenate([x, earlier + 1], self._axis(x)) if x.ndim and earlier.shape == x.shape else None

    def add_reduction(self, x, _):
        if not x.ndim:
            return None
        axes = tuple(self._rng.sample(range(x.ndim), self._rng.randint(1, x.ndim)))
        kind = self._rng.choice([ops.sum, ops.sum, ops.max, ops.argmax])
        if kind is ops.argmax:
            return kind(x, axis=axes[0]) if x in self.inputs else None
        return kind(x, axis=axes, keepdims=self._rng.random() < 0.3)

    def add_centring(self, x, _):
        return x - self._rng.choice([ops.sum, ops.max])(x, axis=self._axis(x), keepdims=True) if x.ndim else None

    def add_softmax(self, x, _):
        return nn.softmax(x, self._rng.choice([-1, self._axis(x)])) if x.ndim and "float" in x.dtype else None

    def add_matmul(self, x, _):
        if not x.ndim:
            return None
        columns, batch = self._extent(130), list(x.shape[:-2]) * (self._rng.random() < 0.5)
        if self._rng.random() < 0.5:
            return x @ self._input([*batch, x.shape[-1], columns])
        return x @ self._input([*batch, columns, x.shape[-1]]).mT

    def add_left_matmul(self, x, earlier):
        if x.ndim < 2:
            return None
        return earlier.mT @ x if earlier.shape == x.shape else self._input([self._extent(64), x.shape[-2]]) @ x

    def add_attention(self, x, _):
        if x.ndim < 2 or "float" not in x.dtype:
            return None
        keys = [*x.shape[:-2], self._extent(64), x.shape[-1]]
        return nn.attention(x, self._input(keys), self._input(keys), causal=self._rng.random() < 0.3)

    def add_stencil(self, x, _):
        if x.ndim != 2 or "float" not in x.dtype:
            return None
        return blur(blur(x)) if self._is_fixed(x.shape, 5) and self._rng.random() < 0.5 else clamped_blur(x * x + 1)

    def add_convolution(self, x, _):
        layout = self._rng.choice(["NCHW", "NHWC"])
        if x.ndim != 4 or not self._is_fixed(x.shape[1:]):
            return None
        channels, window = int(x.shape[layout.index("C")]), self._rng.choice([1, 3])
        groups = self._rng.choice([n for n in (1, 1, 2, channels) if channels % n == 0])
        filters = groups * self._rng.choice([1, 3, 8, 20] if groups < 8 else [1, 2])
        shape = [filters, channels // groups, window, window]
        weights = self._input(shape if layout == "NCHW" else [window, window, shape[1], filters])
        strides, dilation = self._rng.choice([1, 1, 2]), self._rng.choice([1, 1, 2])
        return nn.conv2d(x, weights, strides, window // 2 * dilation, dilation, groups, layout)

    def add_pooling(self, x, _):
        return nn.max_pool2d(x, 3, self._rng.choice([1, 2]), 1) if x.ndim == 4 and self._is_fixed(x.shape[2:]) else None


def program(rng):
    """Outputs, arguments, the options of `verify`, and a description."""
    if rng.random() < 0.35:
        script = Script()
        definition = Definition(script, Choices(rng))
        twins = {script[extern]: script[twin] for extern, twin in definition.twins.items()}
        options = {"sizes": definition.sizes, "twins": twins}
        return [script[n] for n in definition.outputs], [script[n] for n in definition.args], options, str(script)
    chain = Operators(rng)
    description = "\n".join([f"{chain.inputs[0]} {chain.sizes}", *chain.steps])
    shapes = repr([tensor.shape for tensor in chain.inputs])
    sizes = {size: value for size, value in chain.sizes.items() if repr(size) in shapes}
    return chain.outputs, [*chain.inputs, *chain.outputs], {"sizes": sizes}, description


def check(seed, rules, target):
    rng = random.Random(seed)
    outputs, args, options, description = program(rng)
    constants = [arg for arg in args if isinstance(getattr(arg, "op", None), te.PlaceholderOp) and rng.random() < 0.2]
    shapes = [buffer_of(arg).shape for arg in args if isinstance(arg, te.Tensor)]
    typical = {size: random.Random(seed).choice([1, 5, 512]) for shape in shapes for size in variables(*shape)}
    choices = {"typical": typical, "decisions": RandomDecisions(rng), "constants": constants}
    try:
        with random_machine(rng):
            schedule = schedule_automatically(outputs, rules, **choices)
        description += f"\n{schedule}"
        kg.testing.verify(schedule, args, target, **options)
    except Exception as error:
        error.add_note(f"Seed {seed}:\n{description}")
        raise


if __name__ == "__main__":
    rules, target, first, stop = sys.argv[1:]
    failures = 0
    for seed in range(int(first), int(stop)):
        try:
            check(seed, rules, target)
        except Exception:
            failures += 1
            print(traceback.format_exc(-4), flush=True)
    print(f"{failures} of {int(stop) - int(first)} failed")
    sys.exit(failures > 0)
