"""Lends views to kernels for one call: on their library's queue, and through copies only where a layout needs one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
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
    device: Device, arrays: Sequence[Any], written: Collection[int], name: str, run: Callable[[list[Any]], object]
) -> None:
    """Calls `run` with an array of ours in place of each view. `written` are the positions of the outputs.

    The work goes to the first view's queue, after all that the arrays' queues have had and before what they get.
    """
    driver = sharing_driver(device)
    current, lent, to_copy, events = driver.current, list(arrays), [], []
    named: list[Queue] = []
    has_own = is_unknown = False
    for position, each in enumerate(arrays):
        if type(each) is not View:
            has_own = has_own or (type(each) is NDArray and each.device is device)
            continue
        if each.form.device is not device:
            raise ArgumentError(f"{name} runs on {device}, but a {type(each.owner).__name__} is on {each.form.device}.")
        if not each.form.is_writable and position in written:
            raise ArgumentError(f"{name}: an output is written, but the array is read-only.")
        lent[position] = each.as_array(driver)
        if lent[position] is None:
            to_copy.append(position)
        if not each.queues:
            is_unknown = True
        elif each.queues[0] not in named:
            named += each.queues
        if each.events:
            events += each.events
    if to_copy:
        run = _through_copies(arrays, to_copy, written, name, run)
    if None not in named and (has_own or is_unknown or current.is_timed):
        named.append(None)
    queue, others = (None, []) if named == [None] else _leading(driver, named)
    for home in others:
        order_unless_captured(driver, home, queue)
    before, current.queue, has_failed = current.queue, queue, True
    try:
        if events:
            driver.wait_for(events)
        try:
            run(lent)
        finally:
            done = None
            for position in written:
                if type(each := arrays[position]) is View and each.events is not None:
                    each.owner.add_event(done := done or driver.mark())
        has_failed = False
    except CaptureError as error:
        raise DeviceError(f"{name} {error}") from None
    finally:
        current.queue = before
        for home in others:
            order_unless_captured(driver, queue, home)
        # A library whose queue is not known could otherwise read too early, or free too early.
        if (is_unknown or device._faults.of_this_thread()) and not isinstance(queue, CapturedQueue):
            driver.finish(queue)
            # Its own synchronisation would not report an index that was out of range.
            if not has_failed:
                device._faults.check()


def _leading(driver: SharingDevice, named: Sequence[Queue]) -> tuple[Queue, list[Queue]]:
    """The queue for the work, and the others. Work that went beside a capture would be missing from its graph."""
    homes = [queue and driver.identify(queue) for queue in named]
    captured = [home for home in homes if isinstance(home, CapturedQueue)]
    first = next(filter(driver.is_in_order, captured or homes), None)
    return first, [home for home in homes if home != first]


def _through_copies(
    views: Sequence[Any], copied: Sequence[int], written: Collection[int], name: str, run: Callable[[list[Any]], object]
) -> Callable[[list[Any]], None]:
    """`run`, with dense copies of some views. It cannot see the overlaps of those, so they are checked here."""
    outputs = [position for position in copied if position in written]
    for position in outputs:
        form, others = views[position].form, (views[other] for other in written if other != position)
        if repeats_elements(form.shape, form.strides, form.dtype.itemsize):
            raise ArgumentError(f"{name}: elements of an output may share memory, as in a broadcast array.")
        if any(type(other) is View and views[position].shares_memory(other) for other in others):
            raise ArgumentError(f"{name}: two outputs share memory.")

    def run_on_copies(lent: list[Any]) -> None:
        for position in copied:
            lent[position] = dense_copy(views[position])
        run(lent)
        for position in outputs:
            hooks.strided_copies().copy(views[position], lent[position], is_into_view=True)

    return run_on_copies


def host_copy(view: View) -> HostArray:
    copies: list[HostArray] = []
    run_borrowed(view.form.device, [view], (), "A copy", lambda lent: copies.append(lent[0].numpy()))
    return copies[0]


def dense_copy(view: View) -> NDArray:
    dense = empty(view.form.shape, str(view.form.dtype), view.form.device)
    hooks.strided_copies().copy(view, dense, is_into_view=False)
    return dense


def refuse_first_call(device: Device, arrays: Sequence[Any], name: str) -> None:
    """Before a first call copies its constants to the device, if it is being captured."""
    driver = sharing_driver(device)
    for queue in (queue for each in arrays if type(each) is View for queue in each.queues):
        if isinstance(named := queue and driver.identify(queue), CapturedQueue):
            raise DeviceError(f"{name} {named.refusal(*FIRST_CALL)}")
