"""What Mesa's software devices need that no API tells of."""

from __future__ import annotations


def is_mesa_software(device_name: str) -> bool:
    return "llvmpipe" in device_name or "softpipe" in device_name


def driver_options(device_name: str) -> dict[str, bool]:
    return dict.fromkeys(("supports_zero_literals", "supports_cheap_unrolling"), not is_mesa_software(device_name))
