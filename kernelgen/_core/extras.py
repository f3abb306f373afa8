"""The optional packages, as the project's metadata lists them. kernelgen is on no index, so commands name those."""

from __future__ import annotations

import contextlib
import functools
import platform
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from configparser import ConfigParser


@functools.cache
def _checkout() -> ConfigParser | None:
    """The settings beside the package. A checkout may not be installed, or may have changed since it was."""
    import configparser

    settings = configparser.ConfigParser()
    with contextlib.suppress(configparser.Error, UnicodeError):
        settings.read(Path(__file__).parents[2] / "setup.cfg", encoding="utf-8")
    return settings if settings.get("metadata", "name", fallback="") == "kernelgen" else None


def own_version() -> str:
    if settings := _checkout():
        return settings["metadata"]["version"]
    from importlib import metadata

    try:
        return metadata.version("kernelgen")
    except metadata.PackageNotFoundError:
        return "unknown"


@functools.cache
def extras() -> dict[str, list[str]]:
    """The requirements of each extra on this platform."""
    from importlib import metadata

    if settings := _checkout():
        listed = settings.items("options.extras_require")
        return {name: _for_this_platform(text.split("\n")) for name, text in listed}
    try:
        names = metadata.metadata("kernelgen").get_all("Provides-Extra") or ()
    except metadata.PackageNotFoundError:
        return {}
    return {name: requirements_of("kernelgen", name) for name in names}


def requirements_of(package: str, extra: str) -> list[str]:
    """Those that an extra of an installed package adds."""
    from importlib import metadata

    wanted = re.compile(rf"""extra\s*==\s*["']{re.escape(extra)}["']""")
    return _for_this_platform(filter(wanted.search, metadata.requires(package) or ()))


def install_command(extra: str, pip: str = "pip install") -> str:
    """Double quotes suit every common shell."""
    packages = extras().get(extra) or [f".[{extra}]"]
    return " ".join([pip, *(each if re.fullmatch(r"[\w.-]+", each) else f'"{each}"' for each in packages)])


def _for_this_platform(lines: Iterable[str]) -> list[str]:
    """The project's markers are all equalities, joined by `and`."""
    found, here = [], {"sys_platform": sys.platform, "platform_machine": platform.machine()}
    for requirement, _, marker in (line.partition(";") for line in lines):
        conditions = re.findall(r"""(\w+)\s*==\s*["'](\w+)""", marker)
        if requirement.strip() and all(here.get(name, value) == value for name, value in conditions):
            found.append(requirement.replace(" ", ""))
    return list(dict.fromkeys(found))
