"""Back ends that other packages add. Nothing is looked up until a kind that kernelgen lacks is named or listed."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Any

from kernelgen.errors import DeviceError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "kernelgen.backends"


@functools.cache
def added_kinds() -> dict[str, list[EntryPoint]]:
    from importlib.metadata import entry_points

    found: dict[str, list[EntryPoint]] = {}
    for point in entry_points(group=GROUP):
        # Any other name could not be told from the options of a target string, or from a device's number.
        if re.fullmatch(r"[\w.-]+", point.name):
            found.setdefault(point.name, []).append(point)
    return dict(sorted(found.items()))


def added_backend(kind: str) -> Any:
    first, *others = added_kinds()[kind]
    if others:
        raise DeviceError(f"Both {first.value} and {others[0].value} add a back end named {kind}. Uninstall one.")
    try:
        return first.load()
    except Exception as error:
        raise DeviceError(f"The {kind} back end did not load from {first.value}: {error!r}") from error
