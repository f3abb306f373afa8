"""Runs a user's Python file, and finds the kernel in it."""

from __future__ import annotations

import codecs
import functools
import inspect
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelgen._compiler.build import Lowered
from kernelgen._jit.function import Jitted
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._runtime.calls.module import Module
from kernelgen.errors import ArgumentError, FormatError


def run_file(path: Path) -> dict[str, Any]:
    """As an import would, so what is under `if __name__ == "__main__"` does not run."""
    stored = path.read_bytes()
    try:
        # Windows PowerShell writes UTF-16, which Python does not read.
        source = stored.decode("utf-16") if stored.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else stored
        code = compile(source, str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        if getattr(error, "lineno", None):
            raise
        raise FormatError(f"{path} is not Python source: {error}") from None
    module = types.ModuleType(path.stem if path.stem not in sys.modules else "_kernelgen_script")
    module.__file__, sys.modules[module.__name__] = str(path), module
    sys.path.insert(0, str(path.resolve().parent))
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        exec(code, vars(module))
    except SystemExit:
        raise ArgumentError(
            f'{path} exits as it is imported. Put its main program under `if __name__ == "__main__":`.'
        ) from None
    finally:
        sys.argv = arguments
    return vars(module)


def find(scope: Mapping[str, Any], name: str | None, path: Path) -> tuple[str, Any]:
    """Without a name: the file's only kernel, else its only schedule, else its only function."""
    public = {key: value for key, value in scope.items() if not key.startswith("_") and key != "main"}
    ranks = {key: rank for key, value in public.items() if (rank := _rank(value, scope["__name__"]))}
    if name is not None:
        first, *rest = name.split(".")
        try:
            return name.rpartition(".")[2], functools.reduce(getattr, rest, scope[first])
        except (KeyError, AttributeError):
            raise ArgumentError(f"{path} has no {name!r}. It has {', '.join(ranks) or 'no kernel'}.") from None
    best = [key for key, rank in ranks.items() if rank == min(ranks.values())]
    if not best:
        raise ArgumentError(f"{path} defines no jitted function, module, model, schedule or function.")
    if len(best) > 1:
        raise ArgumentError(f"{path} has {', '.join(best)}. Name one, as in {path}:{best[0]}.")
    return best[0], scope[best[0]]


def is_graph(value: object) -> bool:
    return _is_a(value, "kernelgen.graph", "IRModule", "Function")


def is_template(value: object) -> bool:
    return _is_a(value, "kernelgen.tune", "Template")


def _is_a(value: object, module: str, *classes: str) -> bool:
    """Without loading a module that the user's file has not: those two would make a command a third slower."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in classes))


def _rank(value: Any, home: str) -> int:
    if isinstance(value, Jitted | Module | Lowered) or is_template(value):
        return 1
    first = value[0] if isinstance(value, tuple) and len(value) == 2 else value
    if isinstance(first, Schedule) or is_graph(first):
        return 2
    return 3 if inspect.isfunction(value) and value.__module__ == home else 0
