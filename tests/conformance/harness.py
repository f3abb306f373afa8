"""Builds a schedule, runs it on poisoned outputs, and compares what it wrote with NumPy's answer."""

import warnings

import ml_dtypes
import numpy as np

import kernelgen as kg
from kernelgen import te
from kernelgen._core.target.target import capabilities_of
from kernelgen.backends import resolve_target
from kernelgen.errors import KernelgenWarning

SIGNED = ["int8", "int16", "int32", "int64"]
INTEGERS = [*SIGNED, "uint8", "uint16", "uint32", "uint64"]
SMALL_FLOATS = ["float16", "bfloat16"]
FLOATS = [*SMALL_FLOATS, "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]

# Advice on speed that only some targets give. Any other warning fails a test.
SPEED_ADVICE = "(?s).*(one thread of the GPU|vector loads and stores only)"


def build(s, args, target, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", SPEED_ADVICE, KernelgenWarning)
        return kg.build(s, args, target, **options)


def most_arrays(target):
    """For one kernel."""
    return capabilities_of(resolve_target(target)).max_buffers or 2**20


def held(target, dtypes=DTYPES):
    """Those that the target has."""
    return [dtype for dtype in dtypes if dtype != "float64" or capabilities_of(resolve_target(target)).has_float64]


def batches(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def bind(stage, **axes):
    """`bind(s[C], bx=i, tx=j)` binds to blockIdx.x and threadIdx.x. `v` and `v2` are virtual threads."""
    for short, axis in axes.items():
        family = {"b": "blockIdx", "t": "threadIdx"}.get(short[0])
        stage.bind(axis, te.thread_axis(f"{family}.{short[1]}" if family else "vthread"))


def spread(*tensors, threads=8, lanes=1):
    """A schedule that gives each element of the tensors, or each run of `lanes` of them, a thread."""
    s = te.create_schedule([tensor.op for tensor in tensors])
    for tensor in tensors:
        spread_stage(s[tensor], threads, lanes)
    return s


def spread_stage(stage, threads=8, lanes=1):
    rest = stage.fuse(*stage.op.axis)
    if lanes > 1:
        rest, lane = stage.split(rest, factor=lanes)
        stage.vectorize(lane)
    block, thread = stage.split(rest, factor=threads)
    bind(stage, bx=block, tx=thread)
    return block, thread


def like(array, name="A"):
    return te.placeholder(array.shape, str(array.dtype), name=name)


def sample(shape, dtype="float32", seed=0):
    """Small whole numbers other than zero: their sums are exact in any order, and every term counts."""
    rng = np.random.default_rng(seed)
    signs = 1 if np.dtype(dtype).kind == "u" else rng.choice([-1, 1, 1], shape)
    return np.asarray(rng.integers(1, 10, shape) * signs).astype(dtype)


def poison(expected):
    """An array that differs from `expected` in every element."""
    if expected.dtype == bool:
        return np.asarray(~expected)
    return np.asarray(~expected.view(f"u{expected.itemsize}")).view(expected.dtype)


def is_output(arg):
    return isinstance(arg, te.Tensor) and hasattr(arg.op, "body")


def differences(actual, expected, ulps=0, signed_zeros=False):
    """Where two arrays differ by more than `ulps` steps of their type. One NaN is as good as another."""
    if str(expected.dtype) not in FLOATS:
        return actual.view(f"u{actual.itemsize}") != expected.view(f"u{expected.itemsize}")
    info = ml_dtypes.finfo(expected.dtype)
    with np.errstate(all="ignore"):
        x, y = actual.astype("float64"), expected.astype("float64")
        step = np.maximum(abs(y) * float(info.eps), float(info.smallest_subnormal))
        agree = (x == y) | (np.isfinite(y) & (abs(x - y) <= ulps * step))
    if signed_zeros:
        agree &= np.signbit(x) == np.signbit(y)
    return ~(agree | (np.isnan(x) & np.isnan(y)))


def assert_same(actual, expected, name="the result", ulps=0):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    wrong = differences(actual, expected, ulps)
    assert not wrong.any(), (
        f"{name} is wrong in {wrong.sum()} of {wrong.size} elements, first at {np.argwhere(wrong)[:4].tolist()}: "
        f"{actual[wrong][:4]} should be {expected[wrong][:4]}"
    )


class Built:
    """A module, with the device to run it on. Its methods take a value for each argument: for an output, NumPy's."""

    def __init__(self, s, args, target, **options):
        self.args, self.device = list(args), kg.device(target)
        self.module = build(s, self.args, target, **options)

    def run(self, *values):
        """What the module writes to each output."""
        given, outputs = [], []
        for arg, value in zip(self.args, values, strict=True):
            if is_output(arg):
                value = kg.nd.array(poison(np.asarray(value)), self.device)
                outputs.append(value)
            given.append(kg.nd.array(value, self.device) if isinstance(value, np.ndarray) else value)
        self.module(*given)
        return [output.numpy() for output in outputs]

    def check(self, *values, ulps=0):
        wanted = [(arg.name, value) for arg, value in zip(self.args, values, strict=True) if is_output(arg)]
        for actual, (name, expected) in zip(self.run(*values), wanted, strict=True):
            assert_same(actual, np.asarray(expected), name, ulps)


def check(target, s, values, ulps=0):
    """Builds and runs once. `values` maps each argument to its value."""
    Built(s, values, target).check(*values.values(), ulps=ulps)
