"""Which knob to move next. A trial takes seconds, so each should teach something about the moves that are left."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelgen.tune._tree import Knobs, Value

# A smaller change in speed is taken for none.
_FLAT = 1.03
# What the odds of a move are multiplied by: when it is made, when its knob is moved, when that changes nothing,
# and when a step in its direction loses or gains.
_MADE, _SAME_KNOB, _NO_EFFECT, _LOST, _GAINED = 0.05, 0.5, 0.3, 0.1, 4.0
_LEAST_ODDS = 1e-12


class Move(NamedTuple):
    name: str
    old: Value | None
    new: Value
    # The values that lie farther in its direction.
    beyond: Sequence[Value]


class Moves:
    def __init__(self) -> None:
        self._knob_odds = defaultdict[str, float](lambda: 1.0)
        self._value_odds = defaultdict[tuple[str, Value], float](lambda: 1.0)

    def pick(self, now: Knobs, options: Mapping[str, Sequence[Value]], rng: random.Random) -> Move | None:
        """Numbers must be in order. A small step is likelier than a large one."""
        moves, odds = [], []
        for name, listed in options.items():
            own = _moves_of(name, now.get(name), listed)
            total = sum(1 / steps for _, steps in own)
            for move, steps in own:
                moves.append(move)
                odds.append(self._knob_odds[name] * self._value_odds[name, move.new] / steps / total + _LEAST_ODDS)
        if not moves:
            return None
        [move] = rng.choices(moves, odds)
        self._knob_odds[move.name] *= _SAME_KNOB
        self._value_odds[move.name, move.new] *= _MADE
        return move

    def tell(self, move: Move, gain: float) -> None:
        if 1 / _FLAT < gain < _FLAT:
            self._knob_odds[move.name] *= _NO_EFFECT
            return
        for value in move.beyond:
            self._value_odds[move.name, value] *= _GAINED if gain > 1 else _LOST
        if gain > 1:
            if move.old is not None:
                self._value_odds[move.name, move.old] *= _MADE
            # What was learnt of the other knobs may not hold here.
            self._knob_odds.update({name: odds**0.5 for name, odds in self._knob_odds.items()})

    def tell_duplicate(self, move: Move) -> None:
        """It took no trial, and a longer step may yet change the schedule."""
        self._knob_odds[move.name] /= _SAME_KNOB


def are_numbers(options: Sequence[Value]) -> bool:
    return all(isinstance(option, int) for option in options)


def _moves_of(name: str, old: Value | None, listed: Sequence[Value]) -> list[tuple[Move, int]]:
    """Each with the length of its step."""
    if old is None or old not in listed or not are_numbers(listed):
        return [(Move(name, old, value, ()), 1) for value in listed if value != old]
    here = listed.index(old)
    return [
        (Move(name, old, value, listed[:k] if k < here else listed[k + 1 :]), abs(k - here))
        for k, value in enumerate(listed)
        if k != here
    ]
