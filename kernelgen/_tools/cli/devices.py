"""`kernelgen devices`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from kernelgen._auto.logs.task import processor_name
from kernelgen._core.printable import table
from kernelgen._core.target.target import capabilities_of
from kernelgen._runtime.devices.device import Device, devices
from kernelgen._tools.cli.outcome import Report, in_bytes


def execute(options: Namespace) -> Report:
    found = list(map(describe, devices()))
    rows: list[tuple[str, ...]] = [("TARGET", "NAME", "VERSION", "UNITS", "THREADS/BLOCK", "SHARED/BLOCK", "WARP")]
    for each in found:
        shared = each["max_shared_memory_per_block"]
        cells = [each[key] for key in ("target", "name", "version", "units", "max_threads_per_block")]
        rows.append(tuple(cell or "-" for cell in (*cells, shared and in_bytes(shared), each["warp_size"])))
    return Report({"devices": found}, table(rows))


def describe(device: Device) -> dict[str, Any]:
    target = device._target()
    limits = ("max_threads_per_block", "max_shared_memory_per_block", "warp_size")
    return {
        "target": f"{target.kind.name}:{device.device_id}" if device.device_id else target.kind.name,
        "kind": device.kind,
        "id": device.device_id,
        "name": processor_name() if device.kind == "cpu" else device.device_name,
        "version": device.compute_version or None,
        "units": device.multi_processor_count,
        **{limit: getattr(device, limit) if capabilities_of(target).has_blocks else None for limit in limits},
    }
