"""Runs many operators in one build, and compares each result with an oracle's."""

import warnings

import ml_dtypes
import numpy as np

import kernelgen as kg
from kernelgen import ops, te
from tests.conformance.harness import build, poison


def normal(*shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def integers(*shape, low=-9, high=10, dtype="int32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape)).astype(dtype)


def assert_close(actual, expected, name, tolerance=None):
    """Floats may differ by a few roundings of the largest value."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, err_msg=name)
        return
    tolerance = tolerance or float(ml_dtypes.finfo(actual.dtype).eps) * (1 if actual.itemsize == 2 else 16)
    actual, expected = actual.astype("float64"), expected.astype("float64")
    scale = np.median(np.append(abs(expected[np.isfinite(expected)]), 0)) + abs(expected[abs(expected) < 10]).max(
        initial=0
    )
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, err_msg=name)


class Batch:
    """Collects results, to build and check them together."""

    def __init__(self):
        self.inputs, self.results, self._known = {}, [], {}

    def tensor(self, array, shape=None):
        """The placeholder for an array. A `shape` may be symbolic."""
        if shape is None and id(array) in self._known:
            return self._known[id(array)]
        tensor = te.placeholder(array.shape if shape is None else shape, array.dtype, name=f"x{len(self.inputs)}")
        self.inputs[tensor] = array
        if shape is None:
            self._known[id(array)] = tensor
        return tensor

    def expect(self, name, result, expected, tolerance=None):
        if isinstance(result, list | tuple):
            for position, (part, wanted) in enumerate(zip(result, expected, strict=True)):
                self.expect(f"{name}[{position}]", part, wanted, tolerance)
            return
        result = ops.asarray(result)
        if result in self.inputs or any(result is other for _, other, *_ in self.results):
            result = ops.copy(result)
        self.results.append((f"{name} (result {len(self.results)})", result, np.asarray(expected), tolerance))

    def like_numpy(self, text, tolerance=None, **arrays):
        """An expression that means the same for NumPy and for `kg.ops`, which it calls `xp`."""
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            expected = eval(text, {"xp": np, "np": np, **arrays})
        tensors = {name: self._known.get(id(array)) for name, array in arrays.items()}
        tensors = {name: self.tensor(arrays[name]) if t is None else t for name, t in tensors.items()}
        self.expect(text, eval(text, {"xp": ops, "np": np, **tensors}), expected, tolerance)

    def symbolic(self, array, *shape):
        """Makes later expressions see `array` with this shape."""
        self._known[id(array)] = self.tensor(array, shape)
        return self._known[id(array)]

    def run(self, target, scheduled=True):
        outputs = [tensor for _, tensor, *_ in self.results]
        schedule = te.create_schedule([tensor.op for tensor in outputs])
        module, device = build(schedule, [*self.inputs, *outputs], target), kg.device(target)
        arrays = [kg.nd.array(poison(expected.astype(t.dtype)), device) for _, t, expected, _ in self.results]
        module(*(kg.nd.array(array, device) for array in self.inputs.values()), *arrays)
        return [array.numpy() for array in arrays]

    def check(self, target="c", scheduled=True):
        for name, tensor, expected, _ in self.results:
            assert (tensor.dtype, tensor.ndim) == (str(expected.dtype), expected.ndim), name
            for size, wanted in zip(tensor.shape, expected.shape, strict=True):
                assert getattr(size, "value", wanted) == wanted, f"{name}: {tensor.shape} is not {expected.shape}"
        for actual, (name, _, expected, tolerance) in zip(self.run(target, scheduled), self.results, strict=True):
            assert_close(actual, expected, name, tolerance)


def like_numpy(target, expressions, tolerance=None, **arrays):
    """Checks expressions that are separated by semicolons or lines."""
    batch = Batch()
    for text in each(expressions):
        batch.like_numpy(text, tolerance, **arrays)
    batch.check(target)


def each(expressions):
    return [text.strip() for text in expressions.replace(";", "\n").splitlines() if text.strip()]
