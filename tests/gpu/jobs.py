"""Runs commands under a deadline, each in a process group of its own, so that none outlives its step."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
# For an interrupted command to say where it was.
GRACE_SECONDS = 2
KEPT_CHARACTERS = 2**18


@dataclass
class Job:
    command: list
    # None if its time ran out, or it never started.
    code: int | None = None
    output: str = ""
    seconds: float = 0

    def __str__(self):
        ending = "out of time" if self.code is None else f"exit code {self.code}"
        return f"$ {shlex.join(map(str, self.command))}\n{self.output}\n[{ending} after {self.seconds:.1f} s]\n\n"


class _Running:
    def __init__(self, job, environment):
        self.job, self.start = job, time.monotonic()
        # A pipe would stay open for as long as any descendant lived.
        self.file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, job.command)),
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self.file,
            stderr=subprocess.STDOUT,
            process_group=0,
        )

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def wait(self, until):
        # A process that is stuck in a driver may not even die.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(until - time.monotonic(), 0))

    def finish(self):
        self.signal(signal.SIGKILL)
        with self.file:
            self.file.seek(0)
            text, half = self.file.read(), KEPT_CHARACTERS // 2
        self.job.output = text if len(text) <= KEPT_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
        self.job.seconds = time.monotonic() - self.start


def run_all(commands, environment, deadline, at_once=1):
    """Gives a `Job` for each. The deadline is a reading of `time.monotonic`."""
    jobs, running = list(map(Job, commands)), []
    waiting = jobs[::-1]
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                running.append(_Running(waiting.pop(), environment))
            time.sleep(0.02)
            for each in [each for each in running if each.process.poll() is not None]:
                running.remove(each)
                each.job.code = each.process.returncode
                each.finish()
    finally:
        for number in (signal.SIGINT, signal.SIGKILL):
            until = time.monotonic() + GRACE_SECONDS
            for each in running:
                each.signal(number)
            for each in running:
                each.wait(until)
        for each in running:
            each.finish()
    return jobs
