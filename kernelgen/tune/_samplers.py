"""Which point of a space to try next. None is proposed twice."""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import warnings
from collections.abc import Iterator
from typing import Any

from kernelgen._core.extras import need
from kernelgen.tune._moves import Move, Moves, are_numbers
from kernelgen.tune._tree import Descent, Junction, Knob, Knobs, Pick, Value, following

METHODS = ("guided", "random", "grid")
# Optuna is shown this many trials at most, and asked once there are this few.
_MOST_SHOWN, _FEWEST_SHOWN = 200, 8
_ATTEMPTS = 40


class Sampler:
    """The guided search takes turns: a point from Optuna's model of all the trials, and a neighbour of the best."""

    def __init__(self, method: str, seed: int, is_default_good: bool) -> None:
        self.root = Junction()
        self._method, self._rng, self._is_default_good = method, random.Random(seed), is_default_good
        self._knobs: dict[str, Knob] = {}
        # Every option that a knob has had, and the defaults that held in each trial.
        self._options: dict[str, dict[Value, None]] = {}
        self._defaults: dict[frozenset[Any], Knobs] = {}
        self._history: list[tuple[Knobs, float]] = []
        self._moves, self._turn = Moves(), 0
        # With the speed-up that it started from: of the last proposal, and of each trial that has yet to be told.
        self._last_move: tuple[Move, float] | None = None
        self._moved: dict[frozenset[Any], tuple[Move, float]] = {}
        if method == "guided":
            need("optuna", "tune", "kg.tune")

    def learn(self, walk: Descent) -> None:
        walk.finish()
        if self._last_move:
            self._moved[frozenset(walk.taken.items())], self._last_move = self._last_move, None
        self._defaults[frozenset(walk.taken.items())] = {knob.name: knob.default for knob in walk.knobs}
        for knob in walk.knobs:
            self._knobs.setdefault(knob.name, knob)
            self._options.setdefault(knob.name, {}).update(dict.fromkeys(knob.options))

    def tell(self, knobs: Knobs, speedup: float | None) -> None:
        """None is for a candidate that failed."""
        self._history.append((knobs, speedup or 0))
        if moved := self._moved.pop(frozenset(knobs.items()), None):
            self._moves.tell(moved[0], (speedup or 0) / moved[1])

    def tell_duplicate(self, knobs: Knobs) -> None:
        if moved := self._moved.pop(frozenset(knobs.items()), None):
            self._moves.tell_duplicate(moved[0])

    def propose(self) -> Pick | None:
        if self.root.is_exhausted:
            return None
        if self._method == "grid":
            return lambda knob, untried: untried[0]
        self._turn += 1
        count = sum(speedup > 0 for _, speedup in self._history)
        if self._method == "guided" and count >= (1 if self._is_default_good else _FEWEST_SHOWN):
            modelled = [self._modelled()] if count >= _FEWEST_SHOWN and self._turn % 2 else []
            for wanted in itertools.chain(modelled, self._neighbour()):
                if self.root.leads_somewhere_new(following(wanted)):
                    return following(wanted)
        self._last_move = None
        return lambda knob, untried: self._rng.choice(untried)

    def _neighbour(self) -> Iterator[Knobs]:
        """The best with one knob moved and, should all those have been tried, with more and more."""
        taken, speedup = max(self._history, key=lambda trial: trial[1])
        defaults = self._defaults.get(frozenset(taken.items()), {})
        # Values that were only defaults should go on following the other knobs.
        wanted = best = {name: value for name, value in taken.items() if defaults.get(name) != value}
        options = {name: self._ordered(name) for name in [n for n in taken if n in self._options] or self._options}
        for attempt in range(_ATTEMPTS):
            start = best if attempt < _ATTEMPTS // 2 else wanted
            if move := self._moves.pick(taken | start, options, self._rng):
                self._last_move = (move, speedup) if start is best else None
                yield (wanted := start | {move.name: move.new})

    def _modelled(self) -> Knobs:
        optuna = need("optuna", "tune", "kg.tune")
        options = {name: self._ordered(name) for name in self._options}
        # Neighbouring numbers act alike, so Optuna is given their positions.
        space = {
            name: optuna.distributions.IntDistribution(0, len(listed) - 1)
            if are_numbers(listed)
            else optuna.distributions.CategoricalDistribution(range(len(listed)))
            for name, listed in options.items()
        }
        ranked = sorted(self._history, key=lambda trial: -trial[1])
        shown = ranked[: _MOST_SHOWN // 4] + ranked[_MOST_SHOWN // 4 :][:: math.ceil(len(ranked) / _MOST_SHOWN)]
        with _quietly(optuna):
            sampler = optuna.samplers.TPESampler(n_startup_trials=0, multivariate=True, seed=self._rng.getrandbits(32))
            study = optuna.create_study(direction="maximize", sampler=sampler)
            for knobs, speedup in reversed(shown):
                positions = {
                    name: listed.index(knobs[name] if knobs.get(name) in listed else self._knobs[name].default)
                    for name, listed in options.items()
                }
                study.add_trial(optuna.trial.create_trial(params=positions, distributions=space, value=speedup))
            return {name: options[name][position] for name, position in study.ask(space).params.items()}

    def _ordered(self, name: str) -> list[Value]:
        options = list(self._options[name])
        return sorted(options) if are_numbers(options) else options


@contextlib.contextmanager
def _quietly(optuna: Any) -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield
    finally:
        optuna.logging.set_verbosity(level)
