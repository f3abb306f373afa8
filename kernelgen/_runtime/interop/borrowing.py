"""Lends views to kernels for one call: on their library's queue, and through copies only where a layout needs one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernelgen._core import hooks
from kernelgen._runtime.calls.arguments import repeats_elements
from kernelgen._runtime.devices.backend import CapturedQueue, CaptureError
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import HostArray, NDArray, empty
from kernelgen._runtime.devices.sharing import FIRST_CALL, Queue, SharingDevice, order_unless_captured, sharing_driver
from kernelgen._runtime.interop.views import View
from kernelgen.errors import ArgumentError, DeviceError


def run_borrowed(
    device: Device, arrays: Sequence[Any], written: Sequence[int], name: str, run: Callable[[list[Any]], object]
) -> None:
    """Calls `run` with an array of ours in place of each view. `written` are the positions of the outputs."""
    driver = sharing_driver(device)
    lent, views, outputs, to_copy, has_own = list(arrays), [], [], [], False
    for position, each in enumerate(arrays):
        if type(each) is not View:
            has_own = has_own or (type(each) is NDArray and each.device is device)
            continue
        if each.device is not device:
            raise ArgumentError(f"{name} runs on {device}, but a {type(each.owner).__name__} is on {each.device}.")
        views.append(each)
        if position in written:
            if not each.is_writable:
                raise ArgumentError(f"{name}: an output is written, but the array is read-only.")
            outputs.append(each)
        if (array := each.as_array(driver)) is None:
            to_copy.append(position)
        lent[position] = array
    written_back = [position for position in to_copy if position in written] if to_copy else ()
    for position in written_back:
        _check_output(arrays[position], [arrays[other] for other in written if other != position], name)
    with _Queued(device, driver, views, has_own, outputs, name):
        for position in to_copy:
            lent[position] = dense_copy(arrays[position])
        run(lent)
        for position in written_back:
            _copy(arrays[position], lent[position], is_into_view=True)


def _check_output(view: View, others: Sequence[Any], name: str) -> None:
    """For one that goes through a copy, whose overlaps the call cannot see."""
    if repeats_elements(view.shape, view.strides, view.dtype.itemsize):
        raise ArgumentError(f"{name}: elements of an output may share memory, as in a broadcast array.")
    if any(type(other) is View and view.shares_memory(other) for other in others):
        raise ArgumentError(f"{name}: two outputs share memory.")


def host_copy(view: View) -> HostArray:
    driver = sharing_driver(view.device)
    with _Queued(view.device, driver, [view], False, (), "A copy"):
        return (view.as_array(driver) or dense_copy(view)).numpy()


def dense_copy(view: View) -> NDArray:
    dense = empty(view.shape, str(view.dtype), view.device)
    _copy(view, dense, is_into_view=False)
    return dense


def _copy(view: View, dense: NDArray, is_into_view: bool) -> None:
    hooks.strided_copies().copy(view, dense, is_into_view)


class _Queued:
    """Work inside goes to the first view's queue, after all that the arrays' queues have had and before what they get.

    `has_own` says that an array of ours takes part, so that the device's own queue is among them.
    """

    def __init__(
        self,
        device: Device,
        driver: SharingDevice,
        views: Sequence[View],
        has_own: bool,
        outputs: Sequence[View],
        name: str,
    ) -> None:
        self._faults, self._driver, self._outputs, self._name = device._faults, driver, outputs, name
        self._events: list[Any] = []
        self._is_unknown = False
        named: list[Queue] = []
        for view in views:
            self._is_unknown = self._is_unknown or not view.queues
            self._events += view.events or ()
            for queue in view.queues:
                if queue not in named:
                    named.append(queue)
        homes = [queue and driver.identify(queue) for queue in named]
        # Work that went beside a capture would be missing from its graph.
        self._captured = [home for home in homes if isinstance(home, CapturedQueue)]
        self._queue = next(filter(driver.is_in_order, self._captured or homes), None)
        if None not in named and (has_own or self._is_unknown or driver.current.is_timed):
            homes.append(None)
        self._others = [home for home in homes if home != self._queue]

    def __enter__(self) -> None:
        driver = self._driver
        for home in self._others:
            order_unless_captured(driver, home, self._queue)
        self._before, driver.current.queue = driver.current.queue, self._queue
        if self._events:
            try:
                driver.wait_for(self._events)
            except BaseException:
                driver.current.queue = self._before
                raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        driver, done = self._driver, None
        try:
            for view in self._outputs:
                if view.events is not None:
                    view.owner.add_event(done := done or driver.mark())
        finally:
            driver.current.queue = self._before
        for home in self._others:
            order_unless_captured(driver, self._queue, home)
        if isinstance(error, CaptureError):
            raise DeviceError(f"{self._name} {error}") from None
        # A library whose queue is not known could otherwise read too early, or free too early.
        if (self._is_unknown or self._faults.of_this_thread()) and not self._captured:
            driver.finish(self._queue)
            # Its own synchronisation would not report an index that was out of range.
            if error is None:
                self._faults.check()


def refuse_first_call(device: Device, arrays: Sequence[Any], name: str) -> None:
    """Before a first call copies its constants to the device, if it is being captured."""
    driver = sharing_driver(device)
    for queue in (queue for each in arrays if type(each) is View for queue in each.queues):
        if isinstance(named := queue and driver.identify(queue), CapturedQueue):
            raise DeviceError(f"{name} {named.refusal(*FIRST_CALL)}")
