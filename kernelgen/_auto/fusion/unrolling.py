"""Lays out a stage whose short axes are unrolled: each position has a formula of its own, beside the others."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._language.schedule.stage import Stage, plan_of
from kernelgen._language.tensor.axis import Axis


def unroll_innermost(stage: Stage, axes: Sequence[Axis]) -> None:
    """The copies are written out in the IR, so choices between them vanish, and they share their arithmetic."""
    if axes:
        others = [axis for axis in plan_of(stage).leaves if axis not in axes]
        stage.reorder(*(axis.public for axis in (*others, *axes)))
        for axis in axes:
            stage.unroll(axis.public)
        stage.pragma(axes[0].public, "unroll_explicit")
