"""Locks that a fork cannot strand. A child has only the thread that forked, so it frees what the others held."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def lock() -> threading.Lock:
    _locks.add(new := threading.Lock())
    return new


def reentrant_lock() -> threading.RLock:
    _locks.add(new := threading.RLock())
    return new


def _free_in_child() -> None:
    for each in [*_locks, *_locks_of_properties()]:
        if not getattr(each, "_is_owned", bool)():
            each._at_fork_reinit()
    # An import that another thread had begun would never end.
    imports = importlib._bootstrap._module_locks  # type: ignore[attr-defined]
    for name, reference in list(imports.items()):
        if getattr(reference(), "owner", None) not in (None, threading.get_ident()):
            del imports[name]
            sys.modules.pop(name, None)


def _locks_of_properties() -> list[Any]:
    """Before Python 3.12, each cached_property has one for all its objects."""
    if sys.version_info >= (3, 12):
        return []
    modules = [module for name, module in sys.modules.items() if name.startswith("kernelgen.") and module]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return [x.lock for cls in classes for x in vars(cls).values() if type(x) is functools.cached_property]  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_child)
