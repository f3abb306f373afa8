"""Gets jobs done on one kind of device: on this machine, or wherever an executor runs them."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import CancelledError, Executor, wait
from typing import Any

from kernelgen._auto.logs.recipe import Json
from kernelgen._auto.logs.task import describe_device, stated_target
from kernelgen._core.target.target import Target
from kernelgen._runtime.devices.device import Device, device
from kernelgen.errors import ArgumentError, DeviceError
from kernelgen.tune._machine import Workshop, perform
from kernelgen.tune._statistics import Rounds

# Each worker holds several copies of the arrays, and only one measures at a time.
_MOST_LOCAL_WORKERS = 4
_MOST_LOSSES, _MOST_DETOURS = 3, 200


class Lab:
    def __init__(self, executor: Executor | None, workers: int | None, timeout: float) -> None:
        if executor is not None and not isinstance(executor, Executor):
            hint = " For a Dask client, pass client.get_executor()." * hasattr(executor, "get_executor")
            raise ArgumentError(f"executor= takes a concurrent.futures.Executor, not {executor!r}.{hint}")
        if os.name != "posix":
            raise DeviceError("Tuning needs Linux or macOS. Its logs can be used anywhere.")
        self._executor, self._machine, self._closed = executor, Workshop(), threading.Event()
        self.workers = workers or _workers_of(executor)
        self._common: Json = {"timeout": timeout}
        self.device = ""

    def locate(self, target: Target, where: Device) -> Target:
        """Settles on this machine's kind of device if a worker has it, else on the commonest. Gives its target."""
        self.stated, own = stated_target(target, where), describe_device(where)
        self._common |= {"target": self.stated._fields(), "device_id": where.device_id}
        found = [self._ask({"action": "describe"}) for _ in range(0 if self._executor is None else 1)]
        while self._executor and found[-1].get("device") != (own or None) and len(found) < 4 * self.workers:
            found.append(self._ask({"action": "describe"}))
        counts = collections.Counter(each["device"] for each in found if each.get("device"))
        if self._executor is None:
            where._driver()  # says what is missing
        elif not counts:
            raise DeviceError(f"No worker of the executor has {where}. {found[-1].get('detail', '')}".strip())
        self.device = own if self._executor is None or own in counts else counts.most_common(1)[0][0]
        if self.device != own:
            target = Target(next(each["target"] for each in found if each.get("device") == self.device))
        fields = {name: value for name, value in target._fields().items() if name != "host"}
        self._common |= {"target": fields, "device": self.device}
        return target

    def warm_up(self) -> None:
        self._ask({"action": "describe"})

    def generate(self, recipe: Json) -> Json:
        return self._ask({"action": "generate", "recipe": recipe})

    def measure(
        self, entries: Sequence[Json], examples: Sequence[bytes], rounds: Rounds, grace: float, afresh: bool = False
    ) -> Json:
        """Checks some candidates, and times them in turn. A failure has the `position` of the last that was checked."""
        job = {"action": "measure", "entries": list(entries), "rounds": list(rounds), "afresh": afresh}
        job["timeout"] = self._common["timeout"] + grace
        answer = self._ask(job)
        return self._ask(job | {"examples": list(examples)}) if answer["outcome"] == "needs examples" else answer

    def close(self) -> None:
        self._closed.set()
        self._machine.close()

    def _ask(self, job: Json) -> Json:
        losses = 0
        for _ in range(_MOST_DETOURS):
            # Dask takes calls with equal arguments for one.
            answer = self._perform(self._common | job | {"id": uuid.uuid4().hex})
            if self._closed.is_set():
                raise InterruptedError
            if answer["outcome"] not in ("lost", "elsewhere"):
                return answer
            if (losses := losses + (answer["outcome"] == "lost")) == _MOST_LOSSES:
                return answer
            self._closed.wait(0.1)
        return {"outcome": "lost", "detail": f"No worker with {self.device} took it."}

    def _perform(self, job: Json) -> Json:
        if self._executor is None:
            return self._machine.perform(job)
        try:
            future = self._executor.submit(perform, job)
            while not future.done():
                if self._closed.is_set():
                    future.cancel()
                    raise InterruptedError
                wait([future], 0.2)
            return future.result()
        except (Exception, CancelledError) as error:
            return {"outcome": "lost", "detail": f"The executor failed: {error!r}"}


def _workers_of(executor: Any) -> int:
    """How many jobs it runs at once, which `Executor` has no public way to ask."""
    with contextlib.suppress(AttributeError):
        return int(executor._max_workers)
    with contextlib.suppress(AttributeError):
        return max(int(sum(executor._client.nthreads().values())), 1)
    return min(device("cpu").multi_processor_count, _MOST_LOCAL_WORKERS)
