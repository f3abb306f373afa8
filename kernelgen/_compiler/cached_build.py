"""Builds whose generated source is kept on disk, so that another process neither lowers nor generates it."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from kernelgen import backends
from kernelgen._compiler.build import Recipe, Scheduled, _generate, _lower
from kernelgen._compiler.digest import own_digest
from kernelgen._compiler.emit.dialect import layered
from kernelgen._compiler.export.contents import storable
from kernelgen._core.cache import DiskEntry
from kernelgen._core.ir.artifact import Artifact, Variant
from kernelgen._core.ir.program import Program
from kernelgen._core.ir.serialize import MALFORMED, from_json, to_json
from kernelgen._core.origin import user_origin
from kernelgen._core.target.target import Target
from kernelgen._language.schedule.replay import trace_to_json
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.stored import definition_to_json, digest
from kernelgen._runtime.calls.module import Module


class CachedBuild:
    """`CachedBuild(schedule, args, target, name).module()` is what `build` gives, for a target that is resolved.

    The schedule must not change afterwards. Warnings are given only by the build that generates the source.
    Builds that are given one `identity`, such as a fingerprint, share their source whatever their names and lines.
    If that decides the schedule too, `schedule` may be a function, which is called only if source must be generated.
    """

    def __init__(
        self,
        schedule: Schedule | Callable[[], Schedule],
        args: Sequence[Any],
        target: Target,
        name: str,
        identity: str = "",
    ) -> None:
        self._schedule, self.args, self._target, self._name = schedule, args, target, name
        self._origin = user_origin(name)
        trace = ""
        if isinstance(schedule, Schedule):
            # Names and lines are in the key, unlike in a fingerprint, because source and messages hold them.
            identity = identity or digest(definition_to_json([op.output(0) for op in schedule.outputs], args))
            trace = digest(trace_to_json(schedule, args))
        details = [str(target), repr(target.keys), repr(dict(target.attrs))]
        if ":" in (dialect := backends.backend_for(target).dialect or ""):
            details.append(layered(dialect))  # another package's template may change while kernelgen does not
        self._key = [own_digest(), identity, trace, name, *details]

    @functools.cached_property
    def program(self) -> Program:
        return _lower(self.made_schedule(), self.args, self._name, None, self._origin)

    def merged(self, pairs: Sequence[tuple[int, int]]) -> Module:
        """The module in which each of some inputs is one array with an output. A pair has their positions."""
        lowered = functools.cache(
            lambda: _lower(self.made_schedule(), self.args, self._name, None, self._origin, pairs)
        )
        return self._module(repr(tuple(pairs)), lowered if pairs else lambda: self.program, self._target)

    def made_schedule(self) -> Schedule:
        return self._schedule if isinstance(self._schedule, Schedule) else self._schedule()

    def has(self, variation: str) -> bool:
        """Whether `module` would find its source."""
        return DiskEntry([*self._key, f"default {variation}"]).read() is not None

    def module(
        self,
        variation: str = "",
        change: Callable[[Program], Program] = lambda program: program,
        elsewhere: Target | None = None,
    ) -> Module:
        """`change` is applied to the lowered program, and `variation` must say all that it depends on.

        `elsewhere` is a target to generate the source for, in place of the one that the schedule is for.
        """
        target, variation = (elsewhere, f"{variation} on {elsewhere}") if elsewhere else (self._target, variation)
        return self._module(variation, lambda: change(self.program), target)

    def _module(self, variation: str, lowered: Callable[[], Program], target: Target) -> Module:
        generated = functools.cache(lambda: _generate(lowered(), target, True))

        def stored(variant: Variant) -> tuple[Program, str]:
            return storable(variant.program, target), variant.source

        program, source, largest_index = self.remember(
            f"default {variation}", lambda: (*stored(generated().default), generated().largest_index)
        )

        @functools.cache
        def wide() -> Variant:
            def make() -> tuple[Any, ...]:
                return _interface(generated().default.program), *stored(generated().make_wide())

            # A call binds the default variant's parameters and sizes, so this one must have the very same.
            return Variant(*self.remember(f"wide {variation}", make, _interface(program)))

        scheduled = Scheduled(self.made_schedule, self.args, self._name, self._origin)
        recipe = Recipe(lowered, scheduled)
        return Module([Artifact(Variant(program, source), largest_index, wide, recipe)], target)

    def remember(self, question: str, answer: Callable[[], tuple[Any, ...]], shared: Sequence[object] = ()) -> Any:
        """What `answer` gave for this build in any process: IR nodes, plain values and tuples of them.

        With `shared` nodes, the answer opens with a list of its own nodes, which those replace.
        """
        entry = DiskEntry([*self._key, question])
        with contextlib.suppress(*MALFORMED):
            return from_json(json.loads(entry.read() or b""), shared.__getitem__)
        found = answer()
        own, found = (found[0], found[1:]) if shared else ((), found)
        stored = to_json(found, {id(node): position for position, node in enumerate(own)})
        entry.write(json.dumps(stored).encode())
        return from_json(stored, shared.__getitem__) if shared else found


def _interface(program: Program) -> list[object]:
    return [*program.params, *(rule.var for rule in program.sizes)]
