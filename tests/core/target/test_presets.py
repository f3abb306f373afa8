"""The presets have their GPUs' limits, and automatic schedules stay within them."""

import random

import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen._compiler.passes import pipeline
from kernelgen._core.target.target import capabilities_of
from kernelgen.ops import nn
from tests.auto import random_programs
from tests.auto.programs import blur, repeated, scheduled
from tests.conformance.harness import bind

LIMITS = {"mali": (256, 32), "bifrost": (384, 32), "adreno": (1024, 32), "intel_graphics": (256, 64)}
# Each takes the largest block, or the most shared memory, that it is allowed.
GREEDY = [
    (nn.softmax, (4, 7000)),
    (lambda x, y: x @ y, (1024, 1024), (1024, 1024)),
    (nn.attention, *[(8, 128, 32)] * 3),
    (repeated(blur, 2), (2048, 2048)),
]


@pytest.mark.parametrize("name", LIMITS)
def test_a_schedule_beyond_a_presets_limits_is_refused(name):
    (threads, kibibytes), target = LIMITS[name], getattr(kg.target, name)()

    def build(threads, floats, dtype="float32"):
        A = te.placeholder((floats,), dtype, name="A")
        B = te.compute((threads,), lambda i: A[i] + A[floats - 1 - i], name="B")
        s = te.create_schedule(B.op)
        block, thread = s[B].split(B.op.axis[0], nparts=1)
        row, column = s[B].split(thread, nparts=2)
        bind(s[B], bx=block, ty=row, tx=column)
        s[s.cache_read(A, "shared", [B])].compute_at(s[B], block)
        kg.build(s, [A, B], target)

    build(threads, kibibytes * 256)
    with pytest.raises(kg.ScheduleError, match=f"limit is {threads}"):
        build(threads + 1, kibibytes * 256)
    with pytest.raises(kg.ScheduleError, match="bytes of shared memory"):
        build(threads, kibibytes * 256 + 1)
    with pytest.raises(kg.CompileError, match="float64"):
        build(threads, threads, "float64")


def fit(schedule, args, target):
    """The step of a build that refuses what is beyond a target's limits."""
    pipeline.fit(kg.lower(schedule, args)._programs[0], capabilities_of(kg.target.Target(target)), True)


@pytest.mark.parametrize("name", LIMITS)
def test_automatic_schedules_fit(name):
    target = getattr(kg.target, name)()
    for function, *specs in GREEDY:
        fit(*scheduled(target, function, *specs), target)


@pytest.mark.parametrize(
    "target", [*(f"opencl -device={name}" for name in LIMITS), "cuda -arch=sm_90", "rocm", "metal"]
)
def test_large_random_programs_fit(target, monkeypatch):
    monkeypatch.setattr(random_programs, "EXTENTS", [1, 3, 16, 50, 64, 130, 1000, 4096, 50_000])
    monkeypatch.setattr(random_programs, "MOST_ELEMENTS", 2**26)
    for seed in range(2):
        chain = random_programs.Operators(random.Random(f"{target} {seed}"))
        if chain.inputs[0].dtype != "float64":
            fit(kg.auto_schedule(chain.outputs, target), [*chain.inputs, *chain.outputs], target)
