"""Checks many gradients in one build, against PyTorch's or against differences of NumPy's values."""

import numpy as np

from kernelgen import ops, te
from tests.ops.checking import Batch, each, normal


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def by_differences(function, arrays, head):
    """Central differences, one element at a time. The arrays are float64."""
    gradients = [np.zeros_like(array) for array in arrays]
    for position, gradient in enumerate(gradients):
        for index in np.ndindex(gradient.shape):
            for sign in (1, -1):
                moved = [array.copy() for array in arrays]
                moved[position][index] += sign * 1e-6
                gradient[index] += sign * np.sum(head * function(*moved)) / 2e-6
    return gradients


def by_torch(function, arrays, head, directions=None):
    """With `directions`, the gradient of the gradients along them."""
    import torch

    def gradients(outputs, heads):
        pairs = [(output, torch.tensor(h)) for output, h in zip(outputs, heads, strict=True) if output.requires_grad]
        if not pairs:
            return list(map(torch.zeros_like, tensors))
        outputs, heads = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, tensors, heads, create_graph=True, materialize_grads=True)

    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    # The fused kernel has no second derivative.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        found = gradients([function(*tensors)], [head])
    return [each.numpy(force=True) for each in (found if directions is None else gradients(found, directions))]


class Gradients(Batch):
    def agree(self, name, ours, oracle, *arrays, differentiate=by_differences):
        """With PyTorch as the oracle, second derivatives are checked too."""
        inputs = [self.tensor(array) for array in arrays]
        output = ops.asarray(ours(*inputs))
        if differentiate is by_torch:
            import torch

            shape = oracle(*map(torch.tensor, arrays)).shape
        else:
            shape = np.shape(oracle(*arrays))
        head = normal(*shape, dtype=output.dtype, seed=7)
        found = te.gradient(output, inputs, self.tensor(head, output.shape))
        tolerance = {"float64": 1e-6, "float32": 2e-5}.get(arrays[0].dtype.name, 2e-2)
        for k, pair in enumerate(zip(found, differentiate(oracle, arrays, head), strict=True)):
            self._expect_where_defined(f"the gradient {k} of {name}", *pair, tolerance)
        if differentiate is by_torch:
            directions = [normal(*array.shape, dtype=array.dtype, seed=8 + k) for k, array in enumerate(arrays)]
            again = te.gradient(
                found, inputs, [self.tensor(d, x.shape) for d, x in zip(directions, inputs, strict=True)]
            )
            for k, pair in enumerate(zip(again, by_torch(oracle, arrays, head, directions), strict=True)):
                self._expect_where_defined(f"the second derivative {k} of {name}", *pair, 10 * tolerance)

    def _expect_where_defined(self, name, result, expected, tolerance):
        """PyTorch's NaN may be an infinity times zero, so anything goes there. At a pole, nothing finite does."""
        if not (is_finite := np.isfinite(expected)).all():
            is_nan, is_pole = (self.tensor(test(expected), result.shape) for test in (np.isnan, np.isinf))
            result = ops.where(is_nan | (is_pole & ~ops.isfinite(result)), np.nan, result)
            expected = np.where(is_finite, expected, np.nan)
        self.expect(name, result, expected, tolerance)

    def all_agree(self, expressions, **modules):
        """Each is `ours -> oracle`, or one text for both. The oracle is PyTorch if `xp` is among the modules."""
        differentiate, convert = (by_torch, modules["xp"].tensor) if "xp" in modules else (by_differences, np.asarray)
        for text in each(expressions):
            ours, _, oracle = text.partition(" -> ")
            used = [name for name in self.names if name in _names_in(compile(ours, "", "eval"))]
            floats = [name for name in used if is_float(self.names[name])]
            arrays = {name: self.names[name] for name in used if isinstance(self.names[name], np.ndarray)}
            own = {"xp": ops, "nn": ops.nn, "te": te, **self.names, **{k: self.tensor(v) for k, v in arrays.items()}}
            theirs = {"xp": np, "np": np, **modules, **self.names, **{k: convert(v) for k, v in arrays.items()}}
            functions = (
                eval(f"lambda {', '.join(floats)}: {body}", scope)
                for body, scope in ((ours, own), (oracle or ours, theirs))
            )
            self.agree(text, *functions, *(self.names[name] for name in floats), differentiate=differentiate)


def _names_in(code):
    return {*code.co_names}.union(*(_names_in(inner) for inner in code.co_consts if hasattr(inner, "co_names")))
