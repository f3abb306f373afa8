"""The search of one space: its trials, and then the final between the best of them and the default."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from kernelgen._auto.logs.log import Log, Record, standing_choices
from kernelgen._auto.logs.recipe import Json
from kernelgen._auto.logs.task import Key, short_digest
from kernelgen._core import locks
from kernelgen.errors import DeviceError, KernelgenError, ScheduleError
from kernelgen.tune import _statistics
from kernelgen.tune._lab import Lab
from kernelgen.tune._result import DROPPED, KernelResult, Trial
from kernelgen.tune._samplers import Sampler
from kernelgen.tune._spaces import Candidate, Space
from kernelgen.tune._statistics import Rounds
from kernelgen.tune._tree import Descent, Junction, Knobs, following

_TRIAL, _HEAT, _FINAL = Rounds(3, 12, 0.3), Rounds(5, 25, 0.6), Rounds(7, 60, 1.2)
_FINALISTS = 4
# A yardstick that takes longer than this is replaced by a candidate that is twice as fast.
_SLOW_SECONDS = 0.03
_DEFAULT_GRACE_SECONDS = 200
_MOST_DROPPED_IN_A_ROW = 1000


class Search:
    """`attempt` may run in several threads at once. The other methods may not."""

    def __init__(self, space: Space, lab: Lab, sampler: Sampler, write: Callable[[Record], None]) -> None:
        self.space, self._lab, self._sampler, self._write = space, lab, sampler, write
        self._key = Key(space.definition, space.shapes, str(lab.stated), lab.device)
        self.trials: list[Trial] = []
        self.is_over = self._has_begun = False
        self._lock, self._has_reference = locks.reentrant_lock(), True
        # The default or, if a template's fails, the first candidate that works. All speed-ups are relative to it.
        self.baseline: Candidate | None = None
        self.default_seconds = self._preparing_seconds = 0.0
        # What trials are timed beside, with its speed-up. It moves on only when the baseline is far too slow.
        self._yardstick: tuple[Candidate, float] | None = None
        self._standards: dict[Any, Json] = {}
        self._tried: set[frozenset[Any]] = set()
        self._seen: set[str] = set()
        self._timed: dict[str, Record] = {}
        self._earlier_choices: list[Record] = []
        self._dropped = 0

    @property
    def best_speedup(self) -> float:
        return max((record.speedup or 1 for record in list(self._timed.values())), default=1.0)

    @property
    def seconds_to_finish(self) -> float:
        if self.best_speedup <= 1 and not self._earlier_choices:
            return 0
        best = self.default_seconds / self.best_speedup
        heat, final = _FINALISTS * _HEAT.fewest * best, _FINAL.fewest * (best + self.default_seconds)
        return 0.5 + 4 * _FINALISTS * best + max(heat, _HEAT.seconds) + max(final, _FINAL.seconds)

    @property
    def _grace(self) -> float:
        """Seconds on top of the time limit. The rules' default is waited for, since nothing can be done without it."""
        if not self.baseline:
            return _DEFAULT_GRACE_SECONDS * self.space.is_default_good
        return 10 * self.default_seconds + 2 * self._preparing_seconds

    def resume(self, log: Log) -> int:
        """Takes up the trials in a log. Gives how many of them belong to a run that did not finish."""
        records = [record for record in log.records_of(self._key.definition) if record.key == self._key]
        self._earlier_choices = standing_choices(records)[:_FINALISTS]
        trials = [record for record in records if record.kind == "trial"]
        if not trials:
            return 0
        default = self._make(Descent(Junction(), following({})))
        default_id = default.id if isinstance(default, Candidate) else ""
        has_failed = not default_id or any(r.schedule == default_id and r.outcome != "ok" for r in trials)
        # With rules, a default that failed is tried again, since nothing can be done without it.
        is_replaced = has_failed and not self.space.is_default_good
        baselines = [r for r in trials if r.outcome == "ok" and r.schedule == r.baseline]
        for record in reversed([r for r in baselines if is_replaced or r.schedule == default_id]):
            if candidate := self.space.remake(record):
                self._adopt(candidate, record.seconds or 0)
                break
        known = (
            {self.baseline.id if self.baseline else "", ""} if is_replaced else {default_id} if self.baseline else ()
        )
        if stale := sum(record.baseline not in (*known, "") for record in trials):
            log.warn(f"{stale} trials of {self.space.name} were timed beside another default, and are skipped.")
        kept = [record for record in trials if record.baseline in known]
        for record in kept:
            self._seen.update([record.schedule, record.source])
            self._note(record, "", is_resumed=True)
        if kept:
            self._has_begun = True
            # The sampler moves on from the best, so it must know their knobs.
            for knobs in [{}, *(dict(record.knobs) for record in self._ranked()[:_FINALISTS])]:
                self._make(walk := Descent(self._sampler.root, following(knobs)))
                self._sampler.learn(walk)
        ended = max((record.date for record in records if record.kind == "choice"), default="")
        return sum(record.date > ended and record.outcome not in DROPPED for record in kept)

    def propose(self) -> Candidate | None:
        """None if that proposal needs no worker."""
        with self._lock:
            pick = self._sampler.propose() if self._has_begun else following({})
            self._has_begun = True
            is_hopeless = self.space.is_default_good and self.trials and not self.baseline
            if pick is None or is_hopeless or self._dropped > _MOST_DROPPED_IN_A_ROW:
                self.is_over = True
                return None
            made = self._make(walk := Descent(self._sampler.root, pick))
            self._sampler.learn(walk)
            if frozenset(walk.taken.items()) in self._tried:
                return None
            if not isinstance(made, Candidate):
                self._report(self._record(walk.taken, "refused"), str(made))
            elif made.id in self._seen:
                self._report(self._record(walk.taken, "duplicate"))
            else:
                self._seen.add(made.id)
                return made
            return None

    def attempt(self, candidate: Candidate) -> Trial:
        answer = self._lab.generate(candidate.recipe)
        known = {"schedule": candidate.id, "source": answer.get("source", "")}
        with self._lock:
            if answer["outcome"] == "ok" and answer["source"] in self._seen:
                return self._report(self._record(candidate.knobs, "duplicate"))
            self._seen.add(known["source"])
            beside, scale = ([self._yardstick[0]], self._yardstick[1]) if self._yardstick else ([], 1.0)
            entries = [self._entry(each) for each in (*beside, candidate)]
        if answer["outcome"] == "ok":
            rounds = _TRIAL._replace(bar=self.best_speedup / scale)
            answer = self._lab.measure(entries, self.space.examples, rounds, self._grace)
        if answer["outcome"] != "ok":
            if answer.get("position", len(beside)) < len(beside):
                self._yardstick = (self.baseline or beside[0], 1.0)
                answer = {"outcome": "lost", "detail": f"What it was to be timed beside failed. {answer['detail']}"}
            elif answer.get("has_witness") and answer["has_reference"]:  # only its schedule is at fault
                self._standards.setdefault(candidate.signature, entries[-1]["standard"])
            return self._report(self._record(candidate.knobs, answer["outcome"], **known), answer["detail"])
        samples = answer["samples"]
        seconds, speedup = _statistics.seconds(samples, -1), _statistics.speedup(samples, -1) * scale
        with self._lock:
            self._standards.setdefault(candidate.signature, entries[-1]["standard"])
            self._has_reference &= answer["has_reference"]
            if not self.baseline:
                self._adopt(candidate, seconds)
                self._preparing_seconds = answer["preparing"]
            if speedup > 2 * scale and min(row[0] for row in samples) > _SLOW_SECONDS:
                self._yardstick = candidate, speedup
            return self._report(self._record(candidate.knobs, "ok", seconds=seconds, speedup=speedup, **known))

    def finish(self) -> KernelResult:
        baseline = self.baseline
        assert baseline is not None
        records = [*self._earlier_choices, *(each for each in self._ranked()[:_FINALISTS] if (each.speedup or 0) > 1)]
        remade = {each.id: each for each in map(self.space.remake, records) if each and each.id != baseline.id}
        winner, seconds, speedup = self._decide(baseline, list(remade.values()))
        choice = self._record(winner.knobs, "ok", schedule=winner.id, seconds=seconds, speedup=speedup)
        rivals = sorted({baseline.id, *(record.schedule for record in records)} - {winner.id})
        choice = self.space.with_trace(dataclasses.replace(choice, kind="choice", rivals=tuple(rivals)), winner)
        self._write(choice)
        space, args = self.space, list(winner.args)
        return KernelResult(
            space.name, space.count, winner.schedule, args, winner.knobs, seconds, speedup, self._has_reference, choice
        )

    def _ranked(self) -> list[Record]:
        return sorted(self._timed.values(), key=lambda record: -(record.speedup or 0))

    def _decide(self, baseline: Candidate, finalists: list[Candidate]) -> tuple[Candidate, float, float]:
        """A heat picks one finalist, and new samples test it: those that picked it would flatter it."""
        while finalists:
            best = finalists[0]
            if len(finalists) > 1:
                if not (samples := self._race(finalists, finalists, _HEAT)):
                    continue
                best = finalists[max(range(len(finalists)), key=lambda k: _statistics.speedup(samples, k))]
            if samples := self._race([baseline, best], finalists, _FINAL):
                if _statistics.is_faster(samples, 1):
                    return best, _statistics.seconds(samples, 1), _statistics.speedup(samples, 1)
                return baseline, _statistics.seconds(samples, 0), 1.0
        return baseline, self.default_seconds, 1.0

    def _race(self, racers: Sequence[Candidate], finalists: list[Candidate], rounds: Rounds) -> Any:
        """The samples or, if a finalist fails, nothing: it is then struck off."""
        entries = list(map(self._entry, racers))
        answer = self._lab.measure(entries, self.space.examples, rounds, self._grace, afresh=rounds is _FINAL)
        if answer["outcome"] == "ok":
            self._has_reference &= answer["has_reference"]
            return answer["samples"]
        failed = racers[answer.get("position", 0)]
        if answer["outcome"] == "lost" or failed is self.baseline:
            raise DeviceError(f"The final of {self.space.name} could not be held. {answer['detail']}")
        finalists[:] = [each for each in finalists if each is not failed]
        self._report(self._record(failed.knobs, answer["outcome"], schedule=failed.id), answer["detail"])
        return None

    def _make(self, walk: Descent) -> Candidate | Exception:
        try:
            return self.space.make(walk)
        except Exception as error:
            is_default = all(walk.taken[knob.name] == knob.default for knob in walk.knobs)
            if is_default and (self.space.is_default_good or not isinstance(error, ScheduleError)):
                raise
            return error if isinstance(error, KernelgenError) else KernelgenError(f"{type(error).__name__}: {error}")

    def _adopt(self, baseline: Candidate, seconds: float) -> None:
        self._standards.setdefault(baseline.signature, self._entry(baseline)["standard"])
        self.baseline, self._yardstick, self.default_seconds = baseline, (baseline, 1.0), seconds

    def _entry(self, candidate: Candidate) -> Json:
        """It is held to the definition of the first candidate that took the same arguments."""
        standard = self._standards.get(candidate.signature) or {
            "id": short_digest([candidate.recipe, self.space.examples_id]),
            "recipe": candidate.recipe,
            "witnesses": self.space.witnesses(candidate),
            "has_examples": bool(self.space.examples),
        }
        return {"recipe": candidate.recipe, "standard": standard}

    def _record(self, knobs: Knobs, outcome: str, **fields: Any) -> Record:
        baseline = self.baseline.id if self.baseline else ""
        return Record("trial", self._key, self.space.name, knobs, outcome, baseline=baseline, **fields)

    def _report(self, record: Record, detail: str = "") -> Trial:
        if record.outcome != "lost":  # that is no fault of the candidate's
            self._write(record)
        return self._note(record, detail)

    def _note(self, record: Record, detail: str, is_resumed: bool = False) -> Trial:
        knobs = dict(record.knobs)
        trial = Trial(self.space.name, knobs, record.outcome, detail, record.seconds, record.speedup, is_resumed)
        with self._lock:
            self.trials.append(trial)
            self._dropped = self._dropped + 1 if record.outcome in DROPPED and not is_resumed else 0
            self._tried.add(frozenset(knobs.items()))
            self._timed.pop(record.schedule, None)
            if record.outcome == "ok":
                self._timed[record.schedule] = record
            if record.outcome == "duplicate":
                self._sampler.tell_duplicate(knobs)
            elif record.outcome != "lost":
                self._sampler.tell(knobs, record.speedup)
        return trial
