"""Finds out when a driver has cut a kernel's loops short.

Mesa's llvmpipe, in some versions, gives each thread 65,535 iterations for all of its loops together, and then goes on
without a word. A guarded shader ends with a loop that shows whether that has happened, whatever the version.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kernelgen._core import locks
from kernelgen._core.origin import Origin
from kernelgen._runtime.devices.backend import HostBytes, Memory
from kernelgen.errors import DeviceError

FLAG_BYTES = 4
Transfer = Callable[[Memory, HostBytes], None]


class Flag(NamedTuple):
    memory: Memory
    origin: Origin


class LoopGuard:
    def __init__(self, device_name: str, read: Transfer, write: Transfer) -> None:
        self._device_name, self._read, self._write = device_name, read, write
        self._lock = locks.lock()
        # The flags of the kernels that have been launched since the last check, and by whom.
        self._unread: dict[Flag, set[threading.Thread]] = {}
        # One thread may find what spoils the results of another, which must then hear of it too.
        self._untold = weakref.WeakKeyDictionary[threading.Thread, Origin]()

    def clear(self, flag: Flag) -> None:
        self._write(flag.memory, np.zeros(FLAG_BYTES, np.uint8))

    def launch(self, flag: Flag, dispatch: Callable[..., None], *args: object) -> None:
        with self._lock:
            self._unread.setdefault(flag, set()).add(threading.current_thread())
            dispatch(*args)

    def check(self) -> None:
        this_thread, value = threading.current_thread(), np.empty(FLAG_BYTES, np.uint8)
        with self._lock:
            for flag, threads in list(self._unread.items()):
                self._read(flag.memory, value)
                if value.any():
                    for thread in (*threads, this_thread):
                        self._untold.setdefault(thread, flag.origin)
                    self.clear(flag)
                del self._unread[flag]
            origin = self._untold.pop(this_thread, None)
        if origin is not None:
            raise DeviceError(
                origin.explain(
                    f"The driver of {self._device_name} cut this kernel's loops short, so what it wrote is wrong. "
                    "It allows a thread about 65,535 iterations in all.",
                    "Spread the work over more threads, or use a newer Mesa, such as conda-forge's mesa-lavapipe 26.",
                )
            )
