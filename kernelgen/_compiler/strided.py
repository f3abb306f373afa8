"""Copies on a device between a view in any layout and a dense array."""

from __future__ import annotations

import functools
import math
from typing import Any

from kernelgen import te, tir
from kernelgen._compiler.build import build
from kernelgen._core.dtype import UINT64, DType
from kernelgen._runtime.calls.module import Module
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import NDArray, _shared_layout
from kernelgen._runtime.devices.sharing import sharing_driver
from kernelgen._runtime.interop.views import View
from kernelgen.ops._launch import work_items
from kernelgen.ops._sizes import flatten


def copy(view: View, dense: NDArray, is_into_view: bool) -> None:
    """Touches none of the view's gaps."""
    device, itemsize = view.form.device, view.form.dtype.itemsize
    axes = [(size, stride) for size, stride in zip(view.form.shape, view.form.strides, strict=True) if size != 1]
    # Elements that are not even aligned to their own size go in pieces.
    unit = math.gcd(itemsize, UINT64.itemsize, view.offset, *(stride for _, stride in axes))
    axes += [(itemsize // unit, unit)] if unit < itemsize or not axes else []
    reaches = [(size - 1) * stride for size, stride in axes]
    low = view.offset + sum(reach for reach in reaches if reach < 0)
    high = view.offset + sum(reach for reach in reaches if reach > 0)
    driver, dtype = sharing_driver(device), DType("uint", 8 * unit)
    start = low - low % driver.alignment
    count = (high - start) // unit + 1
    span = NDArray(_shared_layout(device, dtype, (count,), True), driver.part(view.memory, start, count * unit))
    packed = NDArray(_shared_layout(device, dtype, tuple(size for size, _ in axes), True), dense._memory)
    steps = [(view.offset - start) // unit, *(stride // unit for _, stride in axes)]
    _module(device, dtype, len(axes), is_into_view)(span, packed, *steps)


@functools.lru_cache(maxsize=64)
def _module(device: Device, dtype: DType, rank: int, is_into_view: bool) -> Module:
    shape = [te.var(f"size{d}", "int64") for d in range(rank)]
    first, *steps = (te.var(f"step{d}", "int64") for d in range(rank + 1))
    span = [te.var("count", "int64")]
    source_shape, target_shape = (shape, span) if is_into_view else (span, shape)

    def code(ins: Any, outs: Any) -> Any:
        ib = tir.ir_builder.create()
        with work_items(ib, shape) as point:
            in_view = first + sum(i * step for i, step in zip(point, steps, strict=True))
            in_dense = flatten(point, shape)
            to, at = (in_view, in_dense) if is_into_view else (in_dense, in_view)
            ib.buffer_ptr(outs[0])[to] = ib.buffer_ptr(ins[0])[at]
        return ib.get()

    source = te.placeholder(source_shape, dtype, "source")
    target = te.extern([target_shape], [source], code, name="target")
    arrays = [target, source] if is_into_view else [source, target]
    return build(te.create_schedule(target.op), [*arrays, first, *steps], device._target(), name="strided_copy")
