"""Atomic updates by many points. Those of one element take effect one after another."""

from __future__ import annotations

import numpy as np

from kernelgen._core.ir.meanings import Value
from kernelgen._core.ir.operations import MEANINGS

# An element with more updates than this gets a NumPy call of its own.
_MOST_ROUNDS = 32


def update(operation: str, elements: Value, position: Value, value: Value) -> Value:
    """Applies the updates in the order of the points, and gives what each one found."""
    order = np.argsort(position, kind="stable")
    places, starts, counts = np.unique(position[order], return_index=True, return_counts=True)
    function = MEANINGS.get(operation)
    found, is_crowded = np.empty_like(value), counts > _MOST_ROUNDS
    for place, start, count in zip(places[is_crowded], starts[is_crowded], counts[is_crowded], strict=True):
        points = order[start : start + count]
        history = np.concatenate([elements[place : place + 1], value[points]])
        if isinstance(function, np.ufunc):
            history = function.accumulate(history, dtype=history.dtype)
        found[points], elements[place] = history[:-1], history[-1]
    for turn in range(counts[~is_crowded].max(initial=0)):
        points = order[starts[~is_crowded & (counts > turn)] + turn]
        found[points] = old = elements[position[points]]
        elements[position[points]] = function(old, value[points]) if function else value[points]
    return found


def compare_exchange(elements: Value, position: Value, value: Value, expected: Value) -> Value:
    """Gives what each point found. Those that would change nothing go first, so that few rounds are needed."""
    bits = f"u{value.itemsize}"
    elements, wanted, expected = elements.view(bits), value.view(bits), expected.view(bits)
    found, waiting = np.empty_like(wanted), np.arange(len(position))
    while len(waiting):
        found[waiting] = old = elements[position[waiting]]
        waiting = waiting[(old == expected[waiting]) & (old != wanted[waiting])]
        places, winners = np.unique(position[waiting], return_index=True)
        elements[places] = wanted[waiting[winners]]
        waiting = np.delete(waiting, winners)
    return found.view(value.dtype)
