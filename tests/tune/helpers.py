"""Subjects to tune, and an executor that makes up its times."""

import json
import random
from concurrent.futures import Executor, Future
from pathlib import Path

import kernelgen as kg
from kernelgen import te, tir
from kernelgen._auto.logs.task import short_digest

DOUBLE = "for (int i = 0; i < 64; ++i) y[i] = 2 * x[i];"
# Bodies of a C function that should double 64 floats.
BODIES = {
    "slow": "for (volatile int wait = 0; wait < 100000; ++wait); " + DOUBLE,
    "wrong": DOUBLE + " y[37] += 0.001f;",
    "lazy": DOUBLE.replace("64", "63"),
    "crash": "*(volatile float*)0 = 1;",
    "hang": "extern int pause(void); for (;;) pause();",
    "broken": "this is not C",
    "fast": DOUBLE,
}


def planted(kinds):
    @kg.tune.template
    def doubled(config):
        kind = config.choose("kind", kinds[0], kinds)
        x = te.placeholder((64,), name="x")
        y = te.compute((64,), lambda i: 2 * x[i], name="y")
        A = te.placeholder((4, 64), name="A")
        B = te.compute(A.shape, lambda i, j: (3 if kind == "other" else 2) * A[i, j], name="B")
        s = te.create_schedule(B.op)
        if kind == "illegal":
            s[B].split(B.op.axis[0], factor=0)
        if kind in BODIES:

            def code(ins, outs):
                return tir.call_extern("int32", "twice", outs[0].access_ptr("w"), ins[0].access_ptr("r"))

            s[B].tensorize(B.op.axis[1], te.decl_tensor_intrin(y.op, code))
            source = f"int twice(float* y, const float* x) {{ {BODIES[kind]} return 0; }}"
            s[B].pragma(B.op.axis[0], "import_c", source)
        return s, [A, B]

    return doubled


@kg.tune.template
def tiled(config, size=64, sizes=(1, 2, 4, 8)):
    A = te.placeholder((size, size), name="A")
    B = te.compute(A.shape, lambda i, j: A[j, i] + 1, name="B")
    s = te.create_schedule(B.op)
    s[B].tile(*B.op.axis, config.choose("rows", 1, sizes), config.choose("columns", 1, sizes))
    return s, [A, B]


def factors_of(recipe):
    """Of the splits and tiles in a candidate."""
    steps = [step for step in recipe["trace"]["steps"] if step[1] in ("split", "tile")]
    return [value for step in steps for value in (*step[2], *step[3].values()) if isinstance(value, int)]


class Scripted(Executor):
    """Answers as workers would, and runs nothing. `seconds(recipe)` gives a time, or a cause of failure.

    Jobs go to its `devices` in turn.
    """

    _max_workers = 1

    def __init__(self, seconds, noise=0.0, devices=("a device",), seed=0):
        self.seconds, self.noise, self.devices, self.random = seconds, noise, devices, random.Random(seed)
        self.jobs, self.measured = [], []

    def submit(self, function, job):
        self.jobs.append(json.loads(json.dumps(job)))
        future = Future()
        future.set_result({"outcome": "ok"} | self.answer(job, self.devices[len(self.jobs) % len(self.devices)]))
        return future

    def answer(self, job, device):
        if job["action"] == "describe":
            return {"device": device, "target": job["target"]}
        if job["action"] == "generate":
            return {"source": short_digest(job["recipe"]["trace"])}
        if job["device"] != device:
            return {"outcome": "elsewhere", "detail": ""}
        self.measured.append(job)
        times = [self.seconds(entry["recipe"]) for entry in job["entries"]]
        for position, time in enumerate(times):
            if isinstance(time, str):
                return {"outcome": time, "detail": "as scripted", "position": position}
        samples = [
            [time * self.random.lognormvariate(0, self.noise) for time in times] for _ in range(job["rounds"][1])
        ]
        return {"samples": samples, "has_reference": True, "preparing": 0}


def tune(subject, *args, **options):
    return kg.tune.tune(subject, *args, **{"target": "c", "progress": False} | options)


def lines_of(log, kind=None):
    records = [json.loads(line) for line in Path(log).read_text().splitlines()]
    return [record for record in records if kind in (None, record["kind"])]
