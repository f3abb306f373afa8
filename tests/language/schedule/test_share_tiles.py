"""`share_tiles` gives the values of the plain schedule, and stores nothing as large as the product."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen.errors import ScheduleError
from tests.ops.checking import normal

MASKS = {
    "none": lambda s, i, j, bias: s + bias[i, j] * 0,
    "causal": lambda s, i, j, bias: te.if_then_else(j <= i, s, -np.inf),
    "window": lambda s, i, j, bias: s + te.if_then_else(te.all(j <= i, i - j < 3), 0.0, -1e9),
    "array": lambda s, i, j, bias: te.tanh(s) * 3 + bias[i, j],
}


class Readers:
    """Of the weights of two heads: a sum along each axis, a greatest, and a sum over the heads."""

    def __init__(self, rows, columns, mask):
        q, k = te.placeholder((2, rows, 3), name="q"), te.placeholder((2, columns, 3), name="k")
        bias, heads = te.placeholder((rows, columns), name="bias"), te.reduce_axis((0, 2), "h")
        d, i, j = (te.reduce_axis((0, n), name) for n, name in ((3, "d"), (rows, "i"), (columns, "j")))
        scores = te.compute((2, rows, columns), lambda h, i, j: te.sum(q[h, i, d] * k[h, j, d], d), name="scores")
        e = te.compute(scores.shape, lambda h, i, j: te.exp(MASKS[mask](scores[h, i, j], i, j, bias)), name="e")
        self.across = te.compute(q.shape, lambda h, i, f: te.sum(e[h, i, j] * k[h, j, f], j), name="across")
        self.down = te.compute((2, 3, columns), lambda h, f, j: te.sum(q[h, i, f] * e[h, i, j], i), name="down")
        self.most = te.compute((2, rows), lambda h, i: te.max(-e[h, i, j], j), name="most")
        self.total = te.compute(bias.shape, lambda i, j: te.sum(e[heads, i, j], heads), name="total")
        self.inputs, self.recomputed = [q, k, bias], [scores, e]

    def share(self, s, tensors):
        def loops(tensor):
            named = {axis.name: axis for axis in (*tensor.op.axis, *tensor.op.reduce_axis)}
            return [named[name] for name in "hji"]

        return s.share_tiles(tensors, list(map(loops, tensors)), [1, 4, 2], self.recomputed)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.slow
def test_values_are_those_of_the_plain_schedule_at_any_size_and_with_infinities(mask):
    r = Readers(te.var("n"), te.var("m"), mask) if mask == "none" else Readers(9, 11, mask)
    outputs = [r.across, r.down, r.total, *[r.most] * (mask == "none")]
    plain, shared = te.create_schedule(outputs), te.create_schedule(outputs)
    tiles = r.share(shared, outputs)
    assert bool(tiles.others) == (mask != "none")
    modules = [kg.build(s, [*r.inputs, *outputs], "c") for s in (plain, shared)]
    assert "workspace scores:" not in str(kg.lower(shared, [*r.inputs, *outputs]))
    cases = [(9, 11, odd) for odd in (1, np.inf, np.nan, 1e12)]
    for n, m, odd in cases + [(1, 1, 1), (0, 5, 1), (5, 0, 1)] * (mask == "none"):
        q, k, bias = normal(2, n, 3), normal(2, m, 3, seed=1), np.triu(np.full((n, m), -np.inf, "float32"), 1)
        k[1, -1:, 0] *= odd
        bias = np.zeros_like(bias) if mask == "none" else bias
        found = [[np.full(each, 7, "float32") for each in (q.shape, (2, 3, m), (n, m), (2, n))] for _ in modules]
        for module, arrays in zip(modules, found, strict=True):
            module(q, k, bias, *arrays[: len(outputs)])
        for wanted, got in zip(*found, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


def test_misuse_is_refused():
    r = Readers(8, 8, "none")
    both, args = [r.across, r.down], [*r.inputs, r.across, r.down]
    with pytest.raises(ScheduleError, match="same extents"):
        te.create_schedule(both).share_tiles(both, [r.across.op.axis, r.down.op.axis], [1, 4, 2], r.recomputed)
    with pytest.raises(ScheduleError, match="must follow from the shared loops alone"):
        te.create_schedule(both).share_tiles([r.down], [r.down.op.axis], [1, 4, 2], r.recomputed)
    s = te.create_schedule(both)
    s[r.down].parallel(r.share(s, both).loops[1][1])
    with pytest.raises(ScheduleError, match="if no stage sums over it"):
        kg.lower(s, args)
    s = te.create_schedule(both)
    s[r.across].split(r.share(s, both).loops[0][0], factor=2)
    with pytest.raises(ScheduleError, match="alike in every stage"):
        kg.lower(s, args)
