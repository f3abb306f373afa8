"""Faults that kernels flag while they run, and who is told of them.

Each thread has flags of its own, which it reads at its next synchronisation. Until then the outputs of its calls
point to those flags, so that another thread that is handed one is told too, and no other thread is.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence

import numpy as np

from kernelgen._runtime.devices.backend import BackendDevice
from kernelgen.errors import ArgumentError


class _MatrixError(ArgumentError, np.linalg.LinAlgError):
    """Also what NumPy raises for a matrix that has no solution."""


class _RangeError(ArgumentError, IndexError):
    """Also what NumPy raises for an index that is out of range."""


class FaultMemory:
    """One program's flags on one device, for one caller."""

    def __init__(self, driver: BackendDevice, messages: Sequence[str]) -> None:
        self._driver, self._messages = driver, messages
        self._zeros = np.zeros(4 * max(len(messages), 1), np.uint8)
        self.memory = driver.allocate(self._zeros.nbytes)
        driver.write(self.memory, self._zeros)

    def collect(self, clears: bool) -> list[str]:
        """Waits for the device, and gives the messages of the flags that are set."""
        flags = np.empty_like(self._zeros)
        self._driver.read(self.memory, flags)
        if not flags.any():
            return []
        if clears:
            self._driver.write(self.memory, self._zeros)
        return [
            message if flag == 1 else f"{message} The index was {flag if flag < 0 else flag - 2}."
            for message, flag in zip(self._messages, flags.view(np.int32).tolist(), strict=False)
            if flag
        ]


# The flags that a thread has yet to read, and whether each is its own, to clear. It is emptied once they are read.
Unread = dict[FaultMemory, bool]


class Faults:
    """The unread flags of one device."""

    def __init__(self) -> None:
        # Empty, as it nearly always is, if no thread has any.
        self.by_thread: dict[threading.Thread, Unread] = {}

    def add(self, flags: Iterable[FaultMemory], are_own: bool = True) -> Unread:
        """Gives all that this thread now has."""
        unread = self.by_thread.setdefault(threading.current_thread(), {})
        for each in list(flags):
            unread[each] = are_own or unread.get(each, False)
        return unread

    def of_this_thread(self) -> Unread | None:
        return self.by_thread.get(threading.current_thread()) if self.by_thread else None

    def check(self, threads: Iterable[threading.Thread] = ()) -> None:
        """Reads and forgets this thread's flags, and those of some others."""
        if not self.by_thread:
            return
        messages = []
        for thread in (threading.current_thread(), *threads):
            unread = self.by_thread.pop(thread, {})
            for flags, is_own in unread.items():
                messages += flags.collect(clears=is_own)
            unread.clear()
        if messages:
            text = "\n".join(dict.fromkeys(messages))
            kind = _RangeError if " out of range" in text else ArgumentError
            raise (_MatrixError if "\n  The matrix is " in text else kind)(text)

    def ended_threads(self) -> list[threading.Thread]:
        return [thread for thread in list(self.by_thread) if not thread.is_alive()]
