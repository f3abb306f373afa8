"""Tries back ends in a child process, since a broken driver may crash or hang."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelgen import nd, te
from kernelgen._compiler.build import build
from kernelgen._core.target.target import Target
from kernelgen._core.workers import Failure, Pool, Service
from kernelgen._runtime.devices.device import device
from kernelgen._tools.cli.devices import describe
from kernelgen.backends import backend_for, resolve_target
from kernelgen.errors import KernelgenError

PATIENCE_SECONDS = 120
_MOST_LINES = 6

Finding = dict[str, Any]


def probe(kinds: Sequence[str]) -> list[Finding]:
    """One child tries them all in turn. If it dies, the kind that it had reached is to blame, and another goes on."""
    # With an empty cache, a kernel from an earlier day cannot hide a compiler that has broken since.
    with tempfile.TemporaryDirectory(prefix="kernelgen-", ignore_cleanup_errors=True) as cache:
        environment = {"KERNELGEN_CACHE_DIR": cache, "POCL_KERNEL_CACHE": "0", "PYOPENCL_NO_CACHE": "1"}
        with contextlib.closing(Pool(_Examiner, environment)) as children:
            return [_examine(kind, children) for kind in kinds]


def _examine(kind: str, children: Pool) -> Finding:
    found: Finding = {"kind": kind, "state": "ok", "devices": [], "compiler": None}
    problems: list[str] = []
    for step in ("devices", "compiler", "kernel"):
        if step == "kernel" and problems:
            break
        try:
            with children.worker() as child:
                answer, problem = child.ask(PATIENCE_SECONDS, "attempt", step=step, kind=kind)
        except Failure as failure:
            silence = f"gave no answer in {PATIENCE_SECONDS} s."
            ending = silence if failure.outcome == "timeout" else f"ended the process: {failure.detail}"
            found["state"] = "broken"
            problems.append(f"Its driver {ending}")
            break
        if problem:
            found["state"] = "broken" if step == "kernel" else "missing"
            problems.append(f"A small kernel failed. {problem}" if step == "kernel" else problem)
        elif step in found:
            found[step] = answer
    if kind == "opencl" and found["state"] == "broken" and not shutil.which("ld"):
        problems.append("If this driver is PoCL, it needs the linker ld: apt install binutils")
    return found | {"problems": list(dict.fromkeys(problems))}


class _Examiner(Service):
    def attempt(self, step: str, kind: str) -> tuple[Any, str]:
        """What the step finds, or else what is wrong."""
        try:
            return {"devices": _device_names, "compiler": _compiler_name, "kernel": _run_kernel}[step](kind), ""
        except Exception as error:
            text = str(error) if isinstance(error, KernelgenError) else f"{type(error).__name__}: {error}"
            return None, "\n".join(text.split("\n")[:_MOST_LINES])


def _device_names(kind: str) -> list[str]:
    device(kind)._driver()  # says what is missing
    present = itertools.takewhile(lambda each: each.exist, (device(kind, number) for number in itertools.count()))
    return [describe(each)["name"] for each in present]


def _compiler_name(kind: str) -> str | None:
    return backend_for(Target(kind)).check_compiler(resolve_target(kind))


def _run_kernel(kind: str) -> None:
    where = device(kind)
    A = te.placeholder((8,), name="A")
    B = te.compute((8,), lambda i: A[i] * 2 + 1, name="B")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], te.thread_axis("threadIdx.x"))
    values = np.arange(8, dtype=np.float32)
    result = nd.array(np.zeros_like(values), where)
    build(s, [A, B], where)(nd.array(values, where), result)
    if not np.array_equal(result.numpy(), values * 2 + 1):
        raise KernelgenError(f"It gave {result.numpy()}, and not {values * 2 + 1}.")
