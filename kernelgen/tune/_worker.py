"""A process that runs candidates, and may crash or hang doing so. Only JSON and raw bytes pass to and from it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

from kernelgen._core.origin import automatic_calls
from kernelgen.errors import CompileError, DefinitionError, ScheduleError, SimulationError

# The user's main module is never imported, as it would be by `multiprocessing`.
_START = "import sys; sys.path[:] = sys.argv[2:]; from kernelgen.tune._worker import serve; serve(int(sys.argv[1]))"
_IDLE_SECONDS, _TICK_SECONDS = 120, 0.1
# The exit status of a worker that was not needed for too long.
_RETIRED = 75


class Failure(Exception):
    """Why a candidate has no time."""

    def __init__(self, outcome: str, detail: str = "") -> None:
        super().__init__(outcome, detail)
        self.outcome, self.detail = outcome, detail


class Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                # A group of its own, so that its compilers end with it.
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, seconds: float, request: str, examples: Sequence[bytes] | None = None, **arguments: Any) -> Any:
        try:
            self._connection.send_bytes(json.dumps([request, arguments, examples and len(examples)]).encode())
            for example in examples or ():
                self._connection.send_bytes(example)
            # Counted in ticks, so that a process that is suspended loses no time.
            if not any(self._connection.poll(_TICK_SECONDS) for _ in range(int(seconds / _TICK_SECONDS) + 1)):
                self.kill()
                raise Failure("timeout", f"It took more than {seconds:.3g} s.")
            outcome, answer = json.loads(self._connection.recv_bytes())
        except (OSError, EOFError, ValueError):
            detail = self._last_words()
            raise Failure("lost" if self._process.returncode == _RETIRED else "crash", detail) from None
        if outcome == "error":  # a device may stay broken after a fault
            self.kill()
        if outcome != "ok":
            raise Failure(outcome, answer)
        return answer

    def kill(self) -> None:
        """May be called from any thread."""
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        for stream in (self._connection, self._output, self._process.stdin):
            assert stream is not None
            stream.close()

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        code = self._process.returncode
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - 400, 0))
        printed = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"{signal.strsignal(-code) if code < 0 else f'Exit status {code}'}. {printed}".strip()


def serve(descriptor: int) -> None:
    import resource

    from kernelgen.tune._bench import Bench
    from kernelgen.tune._oracle import WrongError

    threading.Thread(target=_end_with_parent, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    causes = {
        "refused": (ScheduleError, DefinitionError),
        "compile error": (CompileError,),
        "wrong": (WrongError, SimulationError),
    }
    connection, bench = Connection(descriptor), Bench()
    while connection.poll(_IDLE_SECONDS):
        request, arguments, count = json.loads(connection.recv_bytes())
        if count is not None:
            arguments["examples"] = [connection.recv_bytes() for _ in range(count or 0)]
        try:
            with automatic_calls():
                reply = "ok", getattr(bench, request)(**arguments)
        except Exception as error:
            outcome = next((name for name, classes in causes.items() if isinstance(error, classes)), "error")
            reply = outcome, f"{type(error).__name__}: {error}" if outcome == "error" else str(error)
        connection.send_bytes(json.dumps(reply).encode())
    os._exit(_RETIRED)


def _end_with_parent() -> None:
    """Even in a kernel that never returns. Nothing is ever written to this pipe, which closes with the parent."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)
