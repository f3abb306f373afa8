"""Processes that do work which may crash or hang, or which needs a core of its own.

A request names a method of a `Service`. Only JSON and raw bytes pass to and from a worker, so nothing is unpickled.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, ClassVar

from kernelgen._core import locks
from kernelgen._core.origin import automatic_calls

# The user's main module is never imported, as it would be by `multiprocessing`.
_START = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import _serve; _serve(*sys.argv[1:3])"
# Whatever a worker prints as Python starts comes before this.
_GREETING = b"kernelgen is listening\n"
_IDLE_SECONDS, _TICK_SECONDS = 120, 0.1
# The exit status of a worker that was not needed for too long.
_RETIRED = 75


class Service:
    """What lives in a worker."""

    # The outcome that each class of error stands for. Any other is an "error", which ends the worker.
    causes: ClassVar[Mapping[str, tuple[type[Exception], ...]]] = {}


class Failure(Exception):
    """A request has no answer. The outcome is one of the service's causes, "error", "crash", "timeout" or "lost"."""

    def __init__(self, outcome: str, detail: str = "") -> None:
        super().__init__(outcome, detail)
        self.outcome, self.detail = outcome, detail


class Worker:
    def __init__(self, service: type[Service], environment: Mapping[str, str]) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, service.__module__, service.__name__, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env={**os.environ, **environment},
            # A group of its own, so that its compilers end with it.
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, _listen(self._process.stdout, at_end=lambda: None)
        _send(self._requests, [_GREETING])

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, seconds: float, request: str, *blobs: bytes, **arguments: Any) -> Any:
        """Calls a method of the service. Its positional arguments are bytes, and its keywords and its result JSON."""
        heading = [request, arguments], list(map(len, blobs))
        _send(self._requests, [json.dumps(heading).encode(), b"\n", *blobs])
        if (reply := self._reply(seconds)) is None:
            detail = self._last_words()
            raise Failure("lost" if self._process.returncode == _RETIRED else "crash", detail)
        (outcome, answer), _ = reply
        if outcome == "error":  # a device may stay broken after a fault
            self.kill()
        if outcome != "ok":
            raise Failure(outcome, answer)
        return answer

    def kill(self) -> None:
        """May be called from any thread."""
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                _kill_group(self._process.pid)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(OSError), self._output:
            self._requests.close()

    def _reply(self, seconds: float) -> Any:
        # Counted in ticks, so that a process that is suspended loses no time.
        for _ in itertools.takewhile(lambda waited: waited <= seconds, itertools.count(0, _TICK_SECONDS)):
            with contextlib.suppress(queue.Empty):
                return self._replies.get(timeout=_TICK_SECONDS)
        self.kill()
        raise Failure("timeout", f"It took more than {seconds:.3g} s.")

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        code = self._process.returncode
        self._output.seek(max(self._output.seek(0, os.SEEK_END) - 400, 0))
        printed = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
        ending = f"{signal.strsignal(-code)} (signal {-code})" if code < 0 else f"Exit status {code}"
        return f"{ending}. {printed}".strip()


class Pool:
    """Workers that start when they are needed, and stay warm from one use to the next."""

    def __init__(self, service: type[Service], environment: Mapping[str, str] | None = None) -> None:
        self._service, self._environment = service, environment or {}
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._lock, self._is_closed = locks.lock(), False

    @contextlib.contextmanager
    def worker(self) -> Iterator[Worker]:
        """One that no other thread has."""
        with self._lock:
            if self._is_closed:
                raise InterruptedError
            for stale in [each for each in self._idle if not each.is_alive]:
                self._idle.remove(stale)
                stale.close()
            worker = self._idle.pop() if self._idle else Worker(self._service, self._environment)
            self._busy.add(worker)
        try:
            yield worker
        except BaseException:
            worker.kill()
            raise
        finally:
            with self._lock:
                self._busy.remove(worker)
                if worker.is_alive:
                    self._idle.append(worker)
                else:
                    worker.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().close()
            for worker in self._busy:
                worker.kill()


def _send(stream: IO[bytes], parts: Sequence[bytes]) -> None:
    """If the other process has ended, the stream from it tells."""
    with contextlib.suppress(OSError):
        stream.writelines(parts)
        stream.flush()


def _listen(stream: IO[bytes], at_end: Callable[[], None]) -> queue.SimpleQueue[Any]:
    """Each message that arrives, with its blobs, and then None. A thread reads, since Windows cannot poll a pipe."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def read() -> None:
        with contextlib.suppress(OSError, ValueError), stream:
            any(line.endswith(_GREETING) for line in stream)
            for message, lengths in map(json.loads, stream):
                messages.put((message, list(map(stream.read, lengths))))
        at_end()
        messages.put(None)

    threading.Thread(target=read, name="kernelgen worker", daemon=True).start()
    return messages


def _kill_group(pid: int) -> None:
    if sys.platform == "win32":
        os.kill(pid, signal.SIGTERM)
    else:
        os.killpg(pid, signal.SIGKILL)


def _serve(module: str, name: str) -> None:
    # A worker ends with its parent, even in a kernel that never returns.
    requests = _listen(os.fdopen(os.dup(0), "rb"), at_end=lambda: _kill_group(os.getpid()))
    _send(replies := os.fdopen(os.dup(1), "wb"), [_GREETING])
    # Drivers print too.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    service: Service = getattr(importlib.import_module(module), name)()
    with contextlib.suppress(queue.Empty), automatic_calls():
        while True:
            (request, arguments), blobs = requests.get(timeout=_IDLE_SECONDS)
            try:
                reply = "ok", getattr(service, request)(*blobs, **arguments)
            except Exception as error:
                outcome = next((cause for cause, kinds in service.causes.items() if isinstance(error, kinds)), "error")
                reply = outcome, f"{type(error).__name__}: {error}" if outcome == "error" else str(error)
            _send(replies, [json.dumps([reply, []]).encode(), b"\n"])
    os._exit(_RETIRED)
