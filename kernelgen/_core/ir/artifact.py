"""What a build hands to the runtime."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelgen._core.ir.expr import Expr
from kernelgen._core.ir.program import Program

MAX_NARROW_INDEX = 2**31 - 1


@dataclass(frozen=True)
class Variant:
    """Source for one width of index, and the program that says how to launch it.

    Each kernel's `name` is its symbol in `source`, and its `bindings` are in parameter order.
    A scalar parameter is an integer, a float32 or a float64, and is given exactly that type.
    """

    program: Program
    source: str


@dataclass(frozen=True)
class Artifact:
    """A program for one target. Its variants differ only in their kernels."""

    default: Variant
    # A call in which this exceeds MAX_NARROW_INDEX needs the wide variant. None if no call does.
    largest_index: Expr | None
    # Generates the variant with 64-bit indices.
    make_wide: Callable[[], Variant]
    # The `_build.Recipe` that `explain` follows. A loaded library has none.
    recipe: Any = None
