"""Tries back ends in a child process, since a broken driver may crash or hang. That process runs `serve`."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kernelgen import nd, te
from kernelgen._compiler.build import build
from kernelgen._core.origin import PACKAGE_FOLDER
from kernelgen._core.target.target import Target
from kernelgen._runtime.devices.device import Device, device
from kernelgen._tools.cli.devices import describe
from kernelgen.backends import backend_for, resolve_target
from kernelgen.errors import KernelgenError

PATIENCE_SECONDS = 120
_MOST_LINES = 6

Finding = dict[str, Any]


def probe(kinds: Sequence[str]) -> list[Finding]:
    """One child tries them all in turn. If it dies, the kind that it had reached is to blame, and another goes on."""
    found: list[Finding] = []
    while waiting := kinds[len(found) :]:
        output, ending = _child(waiting)
        reports = {report["kind"]: report for report in map(json.loads, output.splitlines())}
        for kind in waiting:
            found.append(finding := reports.get(kind, _nothing(kind)))
            if finding["state"] is None:
                finding.update(state="broken", problems=[*finding["problems"], ending])
                break
    for finding in found:
        if finding["kind"] == "opencl" and finding["state"] == "broken" and not shutil.which("ld"):
            finding["problems"].append("If this driver is PoCL, it needs the linker ld: apt install binutils")
    return found


def _child(kinds: Sequence[str]) -> tuple[bytes, str]:
    """What it reported, and what to say if that is not all."""
    script = f"import sys; sys.path.insert(0, sys.argv.pop(1)); import {__name__} as probe; probe.serve()"
    command = [sys.executable, "-P", "-c", script, os.path.dirname(PACKAGE_FOLDER), *kinds]
    # With an empty cache, a kernel from an earlier day cannot hide a compiler that has broken since.
    with tempfile.TemporaryDirectory(prefix="kernelgen-", ignore_cleanup_errors=True) as cache:
        environment = os.environ | {"KERNELGEN_CACHE_DIR": cache, "POCL_KERNEL_CACHE": "0", "PYOPENCL_NO_CACHE": "1"}
        try:
            done = subprocess.run(command, env=environment, capture_output=True, timeout=PATIENCE_SECONDS, check=False)
        except subprocess.TimeoutExpired as error:
            return error.stdout or b"", f"Its driver gave no answer in {PATIENCE_SECONDS} s."
    last = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
    how = f"signal {-done.returncode}" if done.returncode < 0 else f"exit code {done.returncode}"
    return done.stdout, f"Its driver ended the process, with {how}. {last}".strip()


def serve() -> None:
    # Drivers print too.
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)
        for kind in sys.argv[1:]:
            for finding in _examine(kind):
                print(json.dumps(finding), file=channel, flush=True)


def _nothing(kind: str) -> Finding:
    return {"kind": kind, "state": None, "devices": [], "compiler": None, "problems": []}


def _examine(kind: str) -> Iterator[Finding]:
    """Gives what is known before each step, and at the end."""
    finding = _nothing(kind)

    def list_devices() -> None:
        (first := device(kind))._driver()
        while (present := Device(first.kind, len(finding["devices"]))).exist:
            finding["devices"].append(describe(present)["name"])

    def find_compiler() -> None:
        finding["compiler"] = backend_for(Target(kind)).check_compiler(resolve_target(kind))

    def run_kernel() -> None:
        _run_kernel(device(kind))

    for step in (list_devices, find_compiler, run_kernel):
        if step is run_kernel and finding["problems"]:
            yield finding | {"state": "missing"}
            return
        yield finding
        try:
            step()
        except Exception as error:
            text = str(error) if isinstance(error, KernelgenError) else f"{type(error).__name__}: {error}"
            text = "\n".join(text.split("\n")[:_MOST_LINES])
            if step is run_kernel:
                text = f"A small kernel failed. {text}"
            finding["problems"] = list(dict.fromkeys([*finding["problems"], text]))
    yield finding | {"state": "broken" if finding["problems"] else "ok"}


def _run_kernel(where: Device) -> None:
    A = te.placeholder((8,), name="A")
    B = te.compute((8,), lambda i: A[i] * 2 + 1, name="B")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
    values = np.arange(8, dtype=np.float32)
    result = nd.array(np.zeros_like(values), where)
    build(s, [A, B], where)(nd.array(values, where), result)
    if not np.array_equal(result.numpy(), values * 2 + 1):
        raise KernelgenError(f"It gave {result.numpy()}, and not {values * 2 + 1}.")
