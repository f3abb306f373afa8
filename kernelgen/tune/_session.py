"""One call of `tune`: shares a budget among searches, and keeps the workers busy."""

from __future__ import annotations

import contextvars
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelgen._auto.logs.log import Log
from kernelgen._core import locks
from kernelgen.errors import DeviceError, ScheduleError
from kernelgen.tune._lab import Lab
from kernelgen.tune._machine import machine_lock
from kernelgen.tune._result import DROPPED, Result, Trial, describe_failures
from kernelgen.tune._search import Search
from kernelgen.tune._spaces import Candidate

# Opening a search evaluates its definition and pays for a final, which costs about this many trials.
_OPENING_TRIALS = 6
_MOST_LOST_IN_A_ROW = 3


@dataclass(frozen=True)
class Budget:
    trials: float = math.inf
    seconds: float = math.inf
    # The most trials in a row that may find nothing better.
    patience: float = math.inf


class Session:
    def __init__(self, searches: Sequence[Search], lab: Lab, budget: Budget, start: float) -> None:
        self._searches, self._lab, self._budget, self._start = searches, lab, budget, start
        self._changed, self._error = threading.Condition(locks.reentrant_lock()), list[BaseException]()
        self._in_flight, self._spent_on = Counter[Search](), Counter[Search]()
        self._lost = self._fruitless = 0
        self.spent = 0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def share_spent(self) -> float:
        """Of the budget. It stays under 1, since the final is still to come."""
        return min(max(self.spent / self._budget.trials, self.elapsed / self._budget.seconds), 0.99)

    @property
    def best_speedup(self) -> float:
        before = [(search.space.count * search.default_seconds, search.best_speedup) for search in self._searches]
        after = sum(seconds / speedup for seconds, speedup in before)
        return sum(seconds for seconds, _ in before) / after if after else 1.0

    def run(self, log: Log | None, observe: Callable[[Trial], None]) -> Result:
        if log is not None:
            self._spent_on.update({search: search.resume(log) for search in self._searches})
            self.spent = self._spent_on.total()
        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(self._work, observe), daemon=True)
            for _ in range(self._lab.workers)
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException as interrupt:
            self._stop(interrupt)
        if self._error:
            raise self._error[0]
        return self._finish()

    def _work(self, observe: Callable[[Trial], None]) -> None:
        try:
            self._lab.warm_up()
            while found := self._next():
                search, candidate = found
                best = search.best_speedup
                trial = search.attempt(candidate)
                with self._changed:
                    self._in_flight[search] -= 1
                    self._count(search, trial, best)
                    observe(trial)
                    self._changed.notify_all()
        except BaseException as error:
            self._stop(error)

    def _stop(self, error: BaseException) -> None:
        self._error.append(error)
        self._lab.close()
        with self._changed:
            self._changed.notify_all()

    def _count(self, search: Search, trial: Trial, best: float) -> None:
        self._lost = self._lost + 1 if trial.outcome == "lost" else 0
        if self._lost == _MOST_LOST_IN_A_ROW:
            raise DeviceError(f"Tuning stopped, since {self._lost} trials in a row were lost. {trial.detail}")
        if trial.outcome not in DROPPED:
            self.spent += 1
            self._spent_on[search] += 1
            self._fruitless = 0 if (trial.speedup or 0) > best else self._fruitless + 1

    def _next(self) -> tuple[Search, Candidate] | None:
        while True:
            with self._changed:
                if self._error or self._is_spent():
                    return None
                # Until a search has its baseline, there is nothing to time a second candidate beside.
                free = [s for s in self._searches if not s.is_over and (s.baseline or not self._in_flight[s])]
                if not free or self.spent + self._in_flight.total() >= self._budget.trials:
                    if not self._in_flight.total():
                        return None
                    self._changed.wait()
                    continue
                search = max(free, key=self._priority)
                if not search.baseline and self._is_waiting_worthier(search):
                    self._changed.wait()
                    continue
                with machine_lock():
                    candidate = search.propose()
                if candidate:
                    self._in_flight[search] += 1
                    return search, candidate

    def _is_spent(self) -> bool:
        budget = self._budget
        kept = min(sum(search.seconds_to_finish for search in self._searches), budget.seconds / 2)
        has_begun = self._in_flight.total() or any(search.baseline for search in self._searches)
        is_late = self.elapsed >= budget.seconds - kept and (has_begun or self.spent)
        return bool(is_late or self._fruitless >= budget.patience)

    def _is_waiting_worthier(self, search: Search) -> bool:
        """Keeps an idle worker from opening a cheap kernel, only because a costly one is still being opened."""
        opening = [each for each in self._searches if self._in_flight[each] and not each.baseline]
        return any(self._priority(each) > _OPENING_TRIALS * self._priority(search) for each in opening)

    def _priority(self, search: Search) -> float:
        """Trials go to kernels in proportion to the time that they take. An estimate stands in until it is known."""
        timed = [each for each in self._searches if each.baseline]
        rate = sum(each.default_seconds for each in timed) / (sum(each.space.cost for each in timed) or 1) or 1
        if not search.baseline:
            return search.space.count * search.space.cost * rate / _OPENING_TRIALS
        seconds = search.space.count * search.default_seconds / search.best_speedup
        return seconds / (self._spent_on[search] + self._in_flight[search] + 1)

    def _finish(self) -> Result:
        kernels = [search.finish() for search in self._searches if search.baseline]
        trials = [trial for search in self._searches for trial in search.trials]
        if not kernels:
            what = "its default schedule fails" if self._searches[0].space.is_default_good else "no candidate works"
            lines = [f"{self._searches[0].space.name} cannot be tuned, since {what}.", *describe_failures(trials)]
            raise ScheduleError("\n".join(lines))
        return Result(kernels, trials, self._lab.device, self.elapsed, len(self._searches) - len(kernels))
