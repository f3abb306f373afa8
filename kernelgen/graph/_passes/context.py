"""The settings under which passes and builds run."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable, Mapping
from typing import Any, Self

from kernelgen._core.origin import user_origin
from kernelgen.errors import ArgumentError

_entered: contextvars.ContextVar[tuple[PassContext, ...]] = contextvars.ContextVar("kernelgen_passes", default=())
# These can change a result by more than rounding, so no `opt_level` turns them on.
_ONLY_IF_REQUIRED = ("Winograd",)


def _listed(names: Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


class PassContext:
    """A context manager. At `opt_level=0` a build runs only the passes that are required, and otherwise all.

    "Winograd" runs only if it is required. Passes are named as in `graph.transform`. `config` is kept for the user's
    own passes.
    """

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Iterable[str] | None = None,
        disabled_pass: Iterable[str] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        if not hasattr(opt_level, "__index__") or opt_level < 0:
            rule = f"opt_level is a whole number from 0, not {opt_level!r}."
            raise ArgumentError(user_origin("PassContext").explain(rule))
        self.opt_level: int = int(opt_level)
        self.config = dict(config or {})
        self.required_pass, self.disabled_pass = _listed(required_pass), _listed(disabled_pass)

    @staticmethod
    def current() -> PassContext:
        """The innermost context that has been entered, or the default."""
        return (_entered.get() or (PassContext(),))[-1]

    def enables(self, name: str) -> bool:
        """Whether `build` runs the pass of that name."""
        is_usual = self.opt_level > 0 and name not in _ONLY_IF_REQUIRED
        return name not in self.disabled_pass and (is_usual or name in self.required_pass)

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])
