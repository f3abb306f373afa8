"""What a back end adds so that kernels can run on other libraries' memory, in their contexts and on their queues."""

from __future__ import annotations

import contextlib
import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias, cast

from kernelgen._core.locks import lock
from kernelgen._runtime.devices.backend import BackendDevice, CapturedQueue, CurrentQueue, Memory
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.faults import Faults

# A driver's stream or queue. None is the device's own.
Queue: TypeAlias = Any
# The reason and the remedy, where compiling or copying constants is refused under a capture.
FIRST_CALL = "this is its first call", "Call it once before the capture."


class SharingDevice(BackendDevice):
    """Its copies and launches go to `current.queue`."""

    # What the start of a kernel's array must be a multiple of.
    alignment: int

    def __init__(self) -> None:
        self.current = CurrentQueue()

    @abstractmethod
    def part(self, memory: Memory, start: int, nbytes: int) -> Memory:
        """Some bytes of borrowed memory, from an aligned start. Whoever owns them must be kept alive."""

    @abstractmethod
    def order(self, first: Queue, then: Queue) -> None:
        """Makes what is given to one queue from now on wait for what another has been given. The host does not wait."""

    @abstractmethod
    def finish(self, queue: Queue) -> None:
        """Waits for one queue."""

    def identify(self, queue: Queue) -> Queue:
        """The queue, as a value that equals another only if work on the two runs in order. Not called for None."""
        return queue

    def lend(self, memory: Memory) -> None:
        """Is told that another library has been given this memory, and may use it on any queue."""

    def is_in_order(self, queue: Queue) -> bool:
        return True

    def wait_for(self, events: Sequence[Any]) -> None:
        """Makes the current queue wait, on a driver whose arrays carry events."""
        raise NotImplementedError

    def mark(self) -> Any:
        """An event for all that the current queue has been given, on such a driver."""
        raise NotImplementedError


class _InContext(Device):
    """A device, as seen from a context that another library made. No array passes between two contexts."""

    __slots__ = ("__weakref__", "_in_context")

    _in_context: SharingDevice

    def _driver(self) -> BackendDevice:
        super()._driver()  # this raises in a forked child
        return self._in_context

    def __repr__(self) -> str:
        return f"{super().__repr__()} in the context of another library"


_contexts: weakref.WeakValueDictionary[Hashable, _InContext] = weakref.WeakValueDictionary()
_lock = lock()


def in_context(plain: Device, context: Hashable, make_driver: Callable[[], SharingDevice]) -> Device:
    """The one device for a context, for as long as any array or module uses it."""
    with _lock:
        if (device := _contexts.get((plain, context))) is None:
            device = _contexts[plain, context] = object.__new__(_InContext)
            device._kind, device._id, device._faults = plain.kind, plain.device_id, Faults()
            device._in_context = make_driver()
        return device


def sharing_driver(device: Device) -> SharingDevice:
    return cast(SharingDevice, device._driver())


def order_unless_captured(driver: SharingDevice, first: Queue, then: Queue) -> None:
    """Nothing runs during a capture, and whoever replays a graph orders it with the work outside."""
    if isinstance(first, CapturedQueue) == isinstance(then, CapturedQueue):
        driver.order(first, then)


@contextlib.contextmanager
def in_step_with(device: Device, homes: Sequence[Queue]) -> Iterator[None]:
    """Work inside comes after all that some other libraries' queues have had, and before what they get."""
    driver = device._driver()
    others = [home for home in homes if home != driver.current.queue]
    for home in others:
        order_unless_captured(sharing_driver(device), home, driver.current.queue)
    try:
        yield
    finally:
        for home in others:
            order_unless_captured(sharing_driver(device), driver.current.queue, home)
