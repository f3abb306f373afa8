"""`+=` and its kin under `kg.jit`.

A tensor never changes, so `y += 1` binds a new one to `y`. That is NumPy's effect unless the old values can still be
seen: through another name or a view, which are refused if they are used again, or by the caller.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from kernelgen._core.origin import Origin
from kernelgen.errors import DefinitionError


@dataclass
class Memory:
    """What a NumPy array would share with its views."""

    # The argument that lies here, or whatever else belongs to the caller.
    argument: str = ""
    # Whether this is an array even with no dimensions. NumPy's results are scalars then, which never change.
    is_array: bool = False
    overwritten_at: Origin | None = None
    # The arguments that `is` has found to be other arrays, and where.
    told_from: dict[str, Origin] = field(default_factory=dict)

    def check(self) -> None:
        if (place := self.overwritten_at) is not None:
            rebound = "np.f(..., out=a)" if place.action == "out=" else f"a {place.action[:-1]} b"
            raise DefinitionError(
                place.explain(
                    "This changes an array that has another name or a view, which is used later or returned.",
                    f"A tensor cannot follow that. Write `a = {rebound}`, and go on with that name.",
                )
            )
