"""Runs a test on each target that this machine has."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from kernelgen._core.target.target import Target, TargetLike
from kernelgen._runtime.devices.device import Device, device
from kernelgen.runtime import enabled

Test = TypeVar("Test", bound=Callable[..., Any])


def device_enabled(target: TargetLike) -> bool:
    """Whether kernels for `target` can be built and run here."""
    return enabled(target)


def enabled_targets() -> list[tuple[str, Device]]:
    """A `(target, device)` pair for each kind that can run here."""
    # `c` is left out because it is `llvm` under another name.
    return [(kind, device(kind)) for kind in Target.list_kinds() if kind != "c" and enabled(kind)]


def parametrize_targets(*targets: Any) -> Any:
    """Runs a test once for each target, as its arguments `target` and, if it takes one, `dev`.

    Targets that cannot run here are skipped. With no targets, it takes the enabled ones.
    """
    if len(targets) == 1 and callable(targets[0]):
        return _parametrize(targets[0], (), ())
    return lambda test: _parametrize(test, targets, ())


def exclude_targets(*targets: TargetLike) -> Callable[[Test], Test]:
    """As `parametrize_targets`, with which it combines, but leaves out the kinds of these targets."""
    return lambda test: _parametrize(test, (), targets)


def _parametrize(test: Test, chosen: tuple[TargetLike, ...], excluded: tuple[TargetLike, ...]) -> Test:
    import pytest

    # The two decorators come in either order, so the later one replaces the mark of the earlier.
    earlier_chosen, earlier_excluded, earlier_mark = vars(test).get("_kernelgen_targets", ((), (), None))
    chosen, excluded = earlier_chosen + chosen, earlier_excluded + excluded
    vars(test)["pytestmark"] = [mark for mark in vars(test).get("pytestmark", []) if mark is not earlier_mark]

    names = [name for name in ("target", "dev") if name in inspect.signature(test).parameters] or ["target"]
    left_out = {device(target).kind for target in excluded}
    cases = [
        pytest.param(
            *(target if name == "target" else device(target) for name in names),
            id=str(target),
            marks=pytest.mark.skipif(not enabled(target), reason=f"{target} cannot run here"),
        )
        for target in chosen or [kind for kind, _ in enabled_targets()]
        if device(target).kind not in left_out
    ]
    decorator = pytest.mark.parametrize(names, cases)
    vars(test)["_kernelgen_targets"] = chosen, excluded, decorator.mark
    decorator(test)
    return test
