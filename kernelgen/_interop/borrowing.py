"""Lends views to kernels for one call: on their library's queue, and through copies only where a layout needs one."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from kernelgen._interop.views import View
from kernelgen._runtime.arguments import repeats_elements
from kernelgen._runtime.backend import CapturedQueue, CaptureError
from kernelgen._runtime.device import Device
from kernelgen._runtime.ndarray import HostArray, NDArray, empty
from kernelgen._runtime.sharing import Queue, SharingDevice, sharing_driver
from kernelgen.errors import ArgumentError, DeviceError


@contextlib.contextmanager
def borrowed(device: Device, arrays: Sequence[Any], written: Sequence[int], name: str) -> Iterator[list[Any]]:
    """Gives the arrays with one of ours in place of each view. `written` are the positions of the outputs."""
    views = {position: each for position, each in enumerate(arrays) if isinstance(each, View)}
    outputs = {position: views[position] for position in written if position in views}
    _check(device, list(views.values()), list(outputs.values()), name)
    has_own = any(isinstance(each, NDArray) and each.device is device for each in arrays)
    with queued_with(device, list(views.values()), has_own, list(outputs.values()), name):
        lent, copies = list(arrays), {}
        for position, view in views.items():
            if view.is_usable:
                lent[position] = view.as_array()
            else:
                lent[position] = copies[position] = dense_copy(view)
        yield lent
        for position in outputs.keys() & copies.keys():
            _copy(outputs[position], copies[position], is_into_view=True)


def _check(device: Device, views: Sequence[View], outputs: Sequence[View], name: str) -> None:
    for view in views:
        if view.device is not device:
            raise ArgumentError(f"{name} runs on {device}, but a {type(view.owner).__name__} is on {view.device}.")
    for view in outputs:
        if not view.is_writable:
            raise ArgumentError(f"{name}: an output is written, but the array is read-only.")
        if not view.is_dense and repeats_elements(view.shape, view.strides, view.dtype.itemsize):
            raise ArgumentError(f"{name}: elements of an output may share memory, as in a broadcast array.")
    if any(not (a.is_usable and b.is_usable) and a.shares_memory(b) for a, b in itertools.combinations(outputs, 2)):
        raise ArgumentError(f"{name}: two outputs share memory.")


def host_copy(view: View) -> HostArray:
    with queued_with(view.device, [view], has_own=False):
        return dense_copy(view).numpy()


def dense_copy(view: View) -> NDArray:
    dense = empty(view.shape, str(view.dtype), view.device)
    if view.is_usable:
        return dense.copyfrom(view.as_array())
    _copy(view, dense, is_into_view=False)
    return dense


def _copy(view: View, dense: NDArray, is_into_view: bool) -> None:
    # It needs the compiler, which most calls do not.
    from kernelgen._interop import strided

    strided.copy(view, dense, is_into_view)


def order_unless_captured(driver: SharingDevice, first: Queue, then: Queue) -> None:
    """Nothing runs during a capture, and whoever replays a graph orders it with the work outside."""
    if isinstance(first, CapturedQueue) == isinstance(then, CapturedQueue):
        driver.order(first, then)


@contextlib.contextmanager
def queued_with(
    device: Device, views: Sequence[View], has_own: bool, outputs: Sequence[View] = (), name: str = "A copy"
) -> Iterator[None]:
    """Work inside goes to the first view's queue, after all that the arrays' queues have had and before what they get.

    `has_own` says that an array of ours takes part, so that the device's own queue is among them.
    """
    driver = sharing_driver(device)
    current, before = driver.current, driver.current.queue
    named = dict.fromkeys([queue for view in views for queue in view.queues])
    homes = [None if queue is None else driver.identify(queue) for queue in named]
    # Work that went beside a capture would be missing from its graph.
    captured = [home for home in homes if isinstance(home, CapturedQueue)]
    queue = next(filter(driver.is_in_order, captured or homes), None)
    is_unknown = not all(view.queues for view in views)
    if None not in named and (has_own or is_unknown or current.is_timed):
        homes.append(None)
    others = [home for home in homes if home != queue]
    for home in others:
        order_unless_captured(driver, home, queue)
    current.queue = queue
    try:
        if events := [event for view in views for event in view.events or ()]:
            driver.wait_for(events)
        yield
    except CaptureError as error:
        raise DeviceError(f"{name} {error}") from None
    finally:
        try:
            if with_events := [view for view in outputs if view.events is not None]:
                done = driver.mark()
                for view in with_events:
                    view.owner.add_event(done)
        finally:
            current.queue = before
        for home in others:
            order_unless_captured(driver, queue, home)
        has_faults = not captured and bool(device._faults.of_this_thread())
        # A library whose queue is not known could otherwise read too early, or free too early.
        if has_faults or (is_unknown and not captured):
            driver.finish(queue)
    # Its own synchronisation would not report an index that was out of range.
    if has_faults:
        device._faults.check()
