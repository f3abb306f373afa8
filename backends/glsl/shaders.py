"""Cuts a module's source into one shader for each kernel."""

from __future__ import annotations

import re
from typing import NamedTuple

from kernelgen.templates.loader import render

_SECTION = re.compile(r"^#ifdef KERNEL_(\w+)\n(.*?)^#endif\n", re.DOTALL | re.MULTILINE)
_LOOP = re.compile(r"\b(for|while)\s*\(")


class Shader(NamedTuple):
    text: str
    # Whether it takes a `LoopGuard`'s flag, in the binding after that of its scalars.
    is_guarded: bool


def shaders_in(source: str, guards_loops: bool) -> dict[str, Shader]:
    shared, shaders = _SECTION.sub("", source).rstrip(), {}
    for name, section in _SECTION.findall(source):
        text = f"{shared}\n\n{section}"
        if is_guarded := guards_loops and bool(_LOOP.search(text)):
            text = render("support/loop_guard", shader=text, binding=section.count(" buffer Array") + 1)
        shaders[name] = Shader(text, is_guarded)
    return shaders
