"""Lends views to kernels for one call: on their library's queue, and through copies only where a layout needs one."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from kernelgen._interop.views import View
from kernelgen._runtime.arguments import repeats_elements
from kernelgen._runtime.device import Device
from kernelgen._runtime.ndarray import HostArray, NDArray, empty
from kernelgen._runtime.sharing import Queue, sharing_driver
from kernelgen.errors import ArgumentError


@contextlib.contextmanager
def borrowed(device: Device, arrays: Sequence[Any], written: Sequence[int], name: str) -> Iterator[list[Any]]:
    """Gives the arrays with one of ours in place of each view. `written` are the positions of the outputs."""
    views = {position: each for position, each in enumerate(arrays) if isinstance(each, View)}
    outputs = {position: views[position] for position in written if position in views}
    _check(device, list(views.values()), list(outputs.values()), name)
    has_own = any(isinstance(each, NDArray) and each.device is device for each in arrays)
    with queued_with(device, list(views.values()), has_own, list(outputs.values())):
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


@contextlib.contextmanager
def queued_with(device: Device, views: Sequence[View], has_own: bool, outputs: Sequence[View] = ()) -> Iterator[None]:
    """Work inside goes to the first view's queue, after all that the arrays' queues have had and before what they get.

    `has_own` says that an array of ours takes part, so that the device's own queue is among them.
    """
    driver = sharing_driver(device)
    homes: list[Queue] = [queue for view in views for queue in view.queues or [None]]
    if has_own:
        homes.append(None)
    named = (queue for view in views for queue in view.queues)
    queue, before = next(filter(driver.is_in_order, named), None), driver.current.queue
    others = [home for home in dict.fromkeys(homes) if home != queue]
    for home in others:
        driver.order(home, queue)
    driver.current.queue = queue
    try:
        if events := [event for view in views for event in view.events or ()]:
            driver.wait_for(events)
        yield
    finally:
        try:
            if with_events := [view for view in outputs if view.events is not None]:
                done = driver.mark()
                for view in with_events:
                    view.owner.add_event(done)
        finally:
            driver.current.queue = before
        for home in others:
            driver.order(queue, home)
        # A library whose queue is not known could otherwise read too early, or free too early.
        if device._unread_faults or not all(view.queues for view in views):
            driver.finish(queue)
    # Its own synchronisation would not report an index that was out of range.
    if device._unread_faults:
        device.sync()
