"""`kernelgen doctor`."""

from __future__ import annotations

import os
import platform
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from kernelgen._core.cache import cache_folder
from kernelgen._core.extras import extras, install_command, own_version
from kernelgen._core.target.target import Target
from kernelgen._tools.cli import packages
from kernelgen._tools.cli.outcome import Exit, Report
from kernelgen._tools.cli.probe import Finding, probe
from kernelgen.errors import ArgumentError


def execute(options: Namespace) -> Report:
    kinds, names = Target.list_kinds(), ["c" if name == "cpu" else name for name in options.names]
    if unknown := [name for name in names if name not in kinds and name not in extras()]:
        raise ArgumentError(
            f"{unknown[0]!r} is neither a target ({', '.join(kinds)}) nor an extra ({', '.join(extras())})."
        )
    backends = probe([kind for kind in kinds if kind in names or not names])
    # A name that is both means the back end.
    listed = [_extra(name) for name in extras() if not names or (name in names and name not in kinds)]
    working = [each["kind"] for each in backends if each["state"] == "ok" and each["kind"] != "sim"]
    has_all = all(each["state"] == "ok" for each in backends) and all(each["installed"] for each in listed)
    is_ok = has_all if names else bool(working)
    advice = [] if names or working else _first_steps()
    cache = _cache()
    about = {"version": own_version(), "python": platform.python_version(), "platform": platform.platform()}
    data = {**about, "ok": is_ok, "backends": backends, "extras": listed, "cache": cache, "advice": advice}

    blocks = ["kernelgen {version}, on Python {python} and {platform}".format_map(about)]
    if backends:
        blocks.append(_block("Back ends", _backend_rows(backends)))
    if listed:
        blocks.append(_block("Extras, which are optional", list(map(_extra_row, listed))))
    blocks.append(f"Cache: {cache['folder']}")
    if not cache["is_writable"]:
        blocks[-1] += " cannot be written, so nothing is kept. Name another folder in KERNELGEN_CACHE_DIR."
    if advice:
        opening = "Source can be generated and simulated, but nothing can run it yet. Do one of these:"
        blocks.append("\n".join([opening, *(f"  {each['for']}:\n    {each['command']}" for each in advice)]))
    elif not names:
        blocks.append(f"Kernels run on {', '.join(working)}. Try `kernelgen demo`.")
    return Report(data, "\n\n".join(blocks), Exit.OK if is_ok else Exit.MISSING)


def _extra(name: str) -> dict[str, Any]:
    missing = list(filter(None, map(packages.shortfall, extras()[name])))
    command = install_command(name, packages.pip_command()) if missing else None
    # An extra for another platform asks for nothing here.
    return {"name": name, "installed": bool(extras()[name]) and not missing, "missing": missing, "install": command}


def _cache() -> dict[str, Any]:
    folder = cache_folder().absolute()
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    return {"folder": str(folder), "is_writable": nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)}


def _first_steps() -> list[dict[str, str]]:
    steps = [{"for": "Install a C compiler, to run on the processor", "command": packages.compiler_command()}]
    if extras().get("pocl"):
        purpose = "Without root, install an OpenCL driver for the processor, which needs the linker ld"
        steps.append({"for": purpose, "command": install_command("pocl", packages.pip_command())})
    return steps


def _backend_rows(backends: Sequence[Finding]) -> list[tuple[str, str, list[str]]]:
    """Kinds with the same findings, such as c and llvm, share a row."""
    kinds: dict[tuple[str, ...], list[str]] = {}
    for each in backends:
        details = [f"Device: {name}" for name in each["devices"]]
        if each["compiler"]:
            details.append(f"Compiler: {each['compiler']}")
        details += [line for problem in each["problems"] for line in problem.splitlines()]
        kinds.setdefault((each["state"], *details), []).append(each["kind"])
    return [(state, ", ".join(names), lines) for (state, *lines), names in kinds.items()]


def _extra_row(extra: dict[str, Any]) -> tuple[str, str, list[str]]:
    if extra["installed"]:
        return "ok", extra["name"], [""]
    if not extra["missing"]:
        return "-", extra["name"], ["For another platform"]
    return "missing", extra["name"], [f"Needs {', '.join(extra['missing'])}", extra["install"]]


def _block(heading: str, rows: Sequence[tuple[str, str, list[str]]]) -> str:
    width, lines = max(len(name) for _, name, _ in rows), [heading]
    for state, name, details in rows:
        opening = f"  {state:<7}  {name:<{width}}  "
        lines.append((opening + f"\n{' ' * len(opening)}".join(details)).rstrip())
    return "\n".join(lines)
