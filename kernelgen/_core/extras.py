"""The optional packages, as the installed metadata lists them. kernelgen is on no index, so commands name those."""

from __future__ import annotations

import functools
import importlib
import platform
import re
import sys
from collections.abc import Iterable
from typing import Any

from kernelgen.errors import KernelgenError


class MissingExtraError(KernelgenError, ImportError):
    pass


def need(module: str, extra: str, user: str) -> Any:
    """Imports a module of an extra, or says that `user` needs it and how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"{user} needs {package}, which did not load ({error}). Install the extra: {install_command(extra)}"
        ) from None


def own_version() -> str:
    return "".join(_listed("kernelgen", "Version")) or "(not installed)"


@functools.cache
def extras() -> dict[str, list[str]]:
    """The requirements of each extra on this platform. A checkout that is not installed knows of none."""
    return {name: requirements_of("kernelgen", name) for name in _listed("kernelgen", "Provides-Extra")}


def requirements_of(package: str, extra: str) -> list[str]:
    """Those that an extra of an installed package adds."""
    wanted = re.compile(rf"""extra\s*==\s*["']{re.escape(extra)}["']""")
    return _for_this_platform(filter(wanted.search, _listed(package, "Requires-Dist")))


def install_command(extra: str, pip: str = "pip install") -> str:
    """Double quotes suit every common shell."""
    packages = requirements_of("kernelgen", extra) or [f".[{extra}]"]
    return " ".join([pip, *(each if re.fullmatch(r"[\w.-]+", each) else f'"{each}"' for each in packages)])


def _listed(package: str, field: str) -> list[str]:
    from importlib import metadata  # which is slow to import

    return next((found.metadata.get_all(field, []) for found in metadata.distributions(name=package)), [])


def _for_this_platform(lines: Iterable[str]) -> list[str]:
    """The project's markers are all equalities, joined by `and`."""
    found, here = [], {"sys_platform": sys.platform, "platform_machine": platform.machine()}
    for requirement, _, marker in (line.partition(";") for line in lines):
        conditions = re.findall(r"""(\w+)\s*==\s*["'](\w+)""", marker)
        if requirement.strip() and all(here.get(name, value) == value for name, value in conditions):
            found.append(requirement.replace(" ", ""))
    return list(dict.fromkeys(found))
