"""Runs many operators in one build, and compares each result with an oracle's."""

import contextlib
import re
import warnings

import ml_dtypes
import numpy as np

import kernelgen as kg
from kernelgen import ops, te
from tests.conformance.harness import build, poison

# For the tests that name no target. `make gpu-check` sets it.
DEFAULT_TARGET = None


def normal(*shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def integers(*shape, low=-9, high=10, dtype="int32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape)).astype(dtype)


def each(expressions):
    """Those that are separated by semicolons or lines. A line that starts with an arrow continues the last."""
    expressions = re.sub(r"\s+->", " ->", expressions)
    return [text.strip() for text in expressions.replace(";", "\n").splitlines() if text.strip()]


def assert_close(actual, expected, name, tolerance=None):
    """Floats may differ by a few roundings of their own size, or of a typical one's."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, err_msg=name)
        return
    if tolerance is None:
        tolerance = float(ml_dtypes.finfo(actual.dtype).eps) * (1 if actual.itemsize == 2 else 16)
    actual, expected = actual.astype("float64"), expected.astype("float64")
    sizes = abs(expected[np.isfinite(expected)])
    typical = np.quantile(sizes, 0.75) if sizes.size else 0
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * typical, err_msg=name)


def schedule_of(outputs, target):
    """Automatic for a target. With none, the plainest, which checks the definitions alone."""
    return kg.auto_schedule(outputs, target) if target else te.create_schedule([tensor.op for tensor in outputs])


class Batch:
    """Collects results, and at the end of its `with` block builds and checks them together."""

    def __init__(self, target=None, **names):
        self.target, self.names = target or DEFAULT_TARGET, names
        self.inputs, self.results, self._tensors = {}, [], {}
        self._context = contextlib.ExitStack()

    def __enter__(self):
        self._context.enter_context(kg.target.Target.from_device(kg.device(self.target or "c")))
        return self

    def __exit__(self, error, *details):
        with self._context:
            if error is None:
                self.check()

    def tensor(self, array, shape=None):
        """The placeholder for an array. The first use may give it a symbolic shape."""
        if id(array) not in self._tensors:
            tensor = te.placeholder(array.shape if shape is None else shape, array.dtype, name=f"x{len(self.inputs)}")
            self.inputs[tensor], self._tensors[id(array)] = array, tensor
        return self._tensors[id(array)]

    def expect(self, name, result, expected, tolerance=None):
        if isinstance(result, list | tuple):
            for position, (part, wanted) in enumerate(zip(result, expected, strict=True)):
                self.expect(f"{name}[{position}]", part, wanted, tolerance)
            return
        result, expected = ops.asarray(result), np.asarray(expected)
        assert (result.dtype, result.ndim) == (str(expected.dtype), expected.ndim), name
        known = tuple(getattr(size, "value", wanted) for size, wanted in zip(result.shape, expected.shape, strict=True))
        assert known == expected.shape, name
        if result in self.inputs or result in [other for _, other, *_ in self.results]:
            result = ops.copy(result)
        self.results.append((name, result, expected, tolerance))

    def like_numpy(self, expressions, tolerance=None):
        """Expressions of the arrays that mean the same for NumPy and `kg.ops`, which they call `xp`.

        `ours -> oracle` gives another expression for NumPy.
        """
        for text in each(expressions):
            ours, _, oracle = text.partition(" -> ")
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)
                expected = eval(oracle or ours, {"xp": np, "np": np, **self.names})
            used = compile(ours, "", "eval").co_names
            arrays = {name: x for name, x in self.names.items() if name in used and isinstance(x, np.ndarray)}
            tensors = {name: self.tensor(array) for name, array in arrays.items()}
            self.expect(text, eval(ours, {"xp": ops, "np": np, **self.names, **tensors}), expected, tolerance)

    def run(self):
        outputs, target = [tensor for _, tensor, *_ in self.results], self.target or "c"
        module, device = build(schedule_of(outputs, self.target), [*self.inputs, *outputs], target), kg.device(target)
        arrays = [kg.nd.array(poison(expected), device) for _, _, expected, _ in self.results]
        module(*(kg.nd.array(array, device) for array in self.inputs.values()), *arrays)
        return [array.numpy() for array in arrays]

    def check(self):
        assert self.results
        for actual, (name, _, expected, tolerance) in zip(self.run(), self.results, strict=True):
            assert_close(actual, expected, name, tolerance)


def like_numpy(expressions, target=None, tolerance=None, **arrays):
    with Batch(target, **arrays) as batch:
        batch.like_numpy(expressions, tolerance)


def values_of(tensors, target=None):
    """The results of operators that have no input."""
    batch = Batch(target)
    for tensor in tensors:
        batch.expect("", tensor, np.zeros([int(size) for size in tensor.shape], tensor.dtype))
    return batch.run()
