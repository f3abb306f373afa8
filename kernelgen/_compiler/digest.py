"""What tells one copy of kernelgen from another, in the keys of generated source."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

from kernelgen import backends, templates
from kernelgen._core.origin import PACKAGE_FOLDER


@functools.cache
def own_digest() -> str:
    """Changes with any of kernelgen's code and templates."""
    roots = [Path(PACKAGE_FOLDER), Path(*backends.__path__), Path(*templates.__path__)]
    total = hashlib.sha256()
    for root in roots:
        for folder, inner, names in os.walk(root):
            inner[:] = sorted(name for name in inner if name != "__pycache__" and Path(folder, name) not in roots)
            for name in sorted(name for name in names if name.endswith((".py", ".pyc", ".j2"))):
                total.update(name.encode() + Path(folder, name).read_bytes())
    return total.hexdigest()
