"""The plan of memory that a function's workspaces and a model's tensors share."""

import itertools
import random

from kernelgen._compiler.passes.fit.storage import size_in_bytes
from kernelgen._compiler.passes.optimize.workspaces import groups_to_share
from kernelgen._core.dtype import FLOAT32
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer


def buffers_of(*sizes):
    return [Buffer(f"b{k}", FLOAT32, (make.index(size),)) for k, size in enumerate(sizes)]


def test_a_small_buffer_takes_the_memory_of_a_large_one_that_comes_later():
    small, middle, large = buffers_of(1, 2, 3)
    uses = [[small], [small, middle], [middle, large]]
    assert groups_to_share(uses, size_in_bytes, lambda *_: True) == [[large, small], [middle]]
    assert groups_to_share(uses, size_in_bytes, lambda *_: False) == [[large], [middle], [small]]


def test_buffers_that_share_are_never_alive_together():
    rng = random.Random(0)
    for _ in range(200):
        buffers = buffers_of(*rng.choices(range(1, 5), k=12))
        uses = [rng.sample(buffers, 2) for _ in range(10)]
        steps = {buffer: [k for k, used in enumerate(uses) if buffer in used] for used in uses for buffer in used}
        groups = groups_to_share(uses, size_in_bytes, lambda *_: True)
        assert sorted(each.name for group in groups for each in group) == sorted(each.name for each in steps)
        for group in groups:
            assert size_in_bytes(group[0]) == max(map(size_in_bytes, group))
            for a, b in itertools.combinations(group, 2):
                assert steps[a][-1] < steps[b][0] or steps[b][-1] < steps[a][0]
