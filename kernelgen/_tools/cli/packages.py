"""Which extras are installed, and the commands that install things on this machine."""

from __future__ import annotations

import importlib.util
import operator
import re
import shlex
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from kernelgen._core.extras import requirements_of

_BOUNDS = {">=": operator.ge, "<": operator.lt, "!=": operator.ne}
# By the program that shows which kind of system this is.
_COMPILERS = {
    "apt-get": "sudo apt install gcc libc6-dev",
    "dnf": "sudo dnf install gcc",
    "pacman": "sudo pacman -S gcc",
    "zypper": "sudo zypper install gcc",
    "apk": "sudo apk add build-base",
    "xcode-select": "xcode-select --install",
    "conda": "conda install -c conda-forge c-compiler",
}


def shortfall(requirement: str) -> str:
    """What is wrong with what is installed, or nothing. No package is imported."""
    name, extra = re.findall(r"^([\w.-]+)(?:\[(\w+)\])?", requirement)[0]
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return str(name)
    for sign, bound in re.findall(r"(>=|<|!=)([\d.]+)", requirement):
        if not _BOUNDS[sign](_release(version), _release(bound)):
            return f"{name}{sign}{bound} (found {version})"
    return ", ".join(filter(None, map(shortfall, requirements_of(name, extra) if extra else ())))


def _release(version: str) -> tuple[int, ...]:
    """Four numbers, so that 3.6 equals 3.6.0."""
    numbers = [int(number or 0) for number in re.findall(r"^[\d.]*", version)[0].split(".")]
    return (*numbers, 0, 0, 0)[:4]


def pip_command() -> str:
    """One that installs into the environment of this process, which need not be the active one."""
    if (pip := shutil.which("pip")) and Path(pip).parent == Path(sysconfig.get_path("scripts")):
        return "pip install"
    if importlib.util.find_spec("pip") is None and shutil.which("uv"):
        return f"uv pip install --python {shlex.quote(sys.executable)}"
    return f"{shlex.quote(sys.executable)} -m pip install"


def compiler_command() -> str:
    command = _COMPILERS[next(filter(shutil.which, _COMPILERS), "apt-get")]
    return command if shutil.which("sudo") else command.removeprefix("sudo ")
