"""One machine's workers, and the lock that keeps the machine quiet while one of them measures."""

from __future__ import annotations

import contextlib
import os
import platform
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from kernelgen._auto.logs.recipe import Json
from kernelgen._core.cache import cache_folder
from kernelgen._core.workers import Failure, Pool, Worker
from kernelgen.errors import DeviceError
from kernelgen.tune._bench import Bench
from kernelgen.tune._statistics import Rounds

# For steps that run no candidate: starting a driver, and evaluating a definition with NumPy.
_PATIENT_SECONDS = 600


@contextlib.contextmanager
def machine_lock(alone: bool = False) -> Iterator[None]:
    """Work that keeps a core busy shares it, among all of this user's processes. A measurement holds it alone."""
    import fcntl

    with _lock_file() as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if a forked child has the file too


def _lock_file() -> IO[bytes]:
    # Several machines may share one cache.
    name = f"tune-{platform.node()}-{os.getuid()}.lock"
    for folder in (cache_folder(), Path(tempfile.gettempdir())):
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            return (folder / name).open("a+b")
    raise DeviceError(f"Tuning needs a lock file, and can write none in {cache_folder()} or the temporary folder.")


class Workshop:
    """Performs jobs, which are data, in workers that stay warm from one to the next."""

    def __init__(self) -> None:
        self._pool = Pool(Bench)

    def perform(self, job: Json) -> Json:
        """The answer has an `outcome`: "ok", a cause of failure, "elsewhere" or "needs examples"."""
        answer: Json = {}
        with contextlib.ExitStack() as held:
            try:
                with machine_lock():  # starting a worker keeps a core busy too
                    worker = held.enter_context(self._pool.worker())
                    self._prepare(worker, job, answer)
                if job["action"] == "measure":
                    with machine_lock(alone=True):
                        answer["samples"] = self._time(worker, job)
            except Failure as failure:
                return answer | {"outcome": failure.outcome, "detail": failure.detail}
        return answer | {"outcome": "ok"}

    def close(self) -> None:
        self._pool.close()

    def _prepare(self, worker: Worker, job: Json, answer: Json) -> None:
        try:
            found = worker.ask(_PATIENT_SECONDS, "describe", **_pick(job, "target", "device_id"))
        except Failure as failure:
            raise Failure("lost", f"A worker did not start: {failure.detail}") from None
        if job["action"] == "describe":
            answer.update(found)
        elif job["action"] == "generate":
            answer["source"] = worker.ask(job["timeout"], "generate", **_pick(job, "recipe", "target"))
        elif found["device"] != job["device"]:
            raise Failure("elsewhere")
        else:
            start = time.perf_counter()
            for position, entry in enumerate(job["entries"]):
                answer.update(position=position, has_witness=False)
                answer.update(self._study(worker, job, entry["standard"]))
                entered = {"position": position, "standard": entry["standard"]["id"], "recipe": entry["recipe"]}
                worker.ask(job["timeout"], "enter", **entered, **_pick(job, "target", "afresh"))
            answer["preparing"] = time.perf_counter() - start

    def _time(self, worker: Worker, job: Json) -> list[list[float]]:
        rounds, samples, start = Rounds(*job["rounds"]), list[list[float]](), time.perf_counter()
        while not rounds.are_enough(samples, time.perf_counter() - start):
            samples.append(worker.ask(job["timeout"] * len(job["entries"]), "time", first=len(samples)))
        return samples

    def _study(self, worker: Worker, job: Json, standard: Json) -> Any:
        seconds = job["timeout"]
        common = {"standard": standard["id"], "target": job["target"]}
        if not worker.ask(seconds, "holds", standard=standard["id"]):
            if standard["has_examples"] and "examples" not in job:
                raise Failure("needs examples")
            examples = job["examples"] if standard["has_examples"] else []
            worker.ask(
                _PATIENT_SECONDS, "study", *examples, recipe=standard["recipe"], device_id=job["device_id"], **common
            )
            worker.ask(2 * seconds, "witness", recipes=standard["witnesses"], **common)
        return worker.ask(seconds, "vouch", standard=standard["id"])


def _pick(job: Json, *names: str) -> Json:
    return {name: job[name] for name in names}


# By process, since a forked child must not talk to its parent's workers.
_machines: dict[int, Workshop] = {}


def perform(job: Json) -> Json:
    """What an executor is given to call, wherever it runs."""
    return _machines.setdefault(os.getpid(), Workshop()).perform(job)
