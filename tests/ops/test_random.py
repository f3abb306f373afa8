import math

import numpy as np

from kernelgen import ops, te
from kernelgen.ops import random
from tests.ops.checking import Batch, values_of

# Key, counter and result, from the known-answer file of Random123 for threefry2x32 with 20 rounds.
KNOWN_ANSWERS = np.uint32(
    [
        [0, 0, 0, 0, 0x6B200159, 0x99BA4EFE],
        [0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0x1CB996FC, 0xBB002BE7],
        [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0],
    ]
)


def test_known_answers(target):
    with Batch(target) as batch:
        x = batch.tensor(KNOWN_ANSWERS)

        def word(i, j):
            return te.if_then_else(j == 0, *random._threefry([x[i, 0], x[i, 1]], [x[i, 2], x[i, 3]]))

        batch.expect("threefry", te.compute((3, 2), word), KNOWN_ANSWERS[:, 4:])
        batch.expect("the first element", random.bits(0, 1, "uint64"), np.uint64([0x99BA4EFE_6B200159]))
        batch.expect("the first key", random.split(-1, 1), KNOWN_ANSWERS[1:2, 4:])


def test_numbers_depend_on_the_seed_and_the_position_alone():
    seed = 2**40 + 5
    first, other = values_of([random.bits(seed, 12), random.bits(5, 12)])
    assert len({*first, *other}) == 24
    with Batch() as batch:
        batch.expect("a shape", random.bits(seed, (2, 3, 2)), first.reshape(2, 3, 2))
        batch.expect("a tensor", random.bits(batch.tensor(np.array(seed)), 12), first)
        batch.expect("a key", random.bits(batch.tensor(np.uint32([5, 2**8])), 12), first)


def distance(sample, distribution):
    """Kolmogorov's statistic, which is above 1.95 one time in a thousand."""
    levels = distribution(np.sort(sample.astype("float64")))
    return abs(levels - (np.arange(sample.size) + 0.5) / sample.size).max() * math.sqrt(sample.size)


def test_distributions():
    n, keys = 20000, random.split(7, 3)
    unit, wide, half, bell, precise, dice, coins, sibling = values_of(
        [
            random.uniform(keys[0], n),
            random.uniform(1, n, -3, ops.full(n, 5.0), "float64"),
            random.uniform(2, n, 1, 2, "float16"),
            random.normal(3, n),
            random.normal(4, n, 10, 2, "float64"),
            random.integers(5, n, -2, 4, "int8"),
            random.bernoulli(6, n, 0.25),
            random.uniform(keys[1], n),
        ]
    )
    normal = np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)
    assert distance(unit, lambda x: x) < 1.95 and distance(wide, lambda x: (x + 3) / 8) < 1.95
    assert distance(bell, normal) < 1.95 and distance(precise, lambda x: normal((x - 10) / 2)) < 1.95
    assert (half.min(), half.max()) == (1, 2 - 2**-10)
    np.testing.assert_allclose(np.bincount(dice + 2) / n, [1 / 6] * 6, atol=0.01)
    assert abs(coins.mean() - 0.25) < 0.01
    assert abs(np.corrcoef([unit, sibling, np.roll(unit, 1)]) - np.eye(3)).max() < 0.03
