"""Finds the functions in whatever `explain` is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernelgen._core.ir.artifact import Artifact
from kernelgen._core.target.target import Target
from kernelgen._jit.function import Jitted
from kernelgen._runtime.calls import arguments
from kernelgen._runtime.calls.function import ModuleFunction
from kernelgen._runtime.calls.module import Module
from kernelgen.errors import ArgumentError


class Explained(NamedTuple):
    artifact: Artifact
    target: Target
    # The user's own values for its first parameters.
    args: Sequence[Any] | None = None


def cases_of(
    subject: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[str, list[Explained], Module | None]:
    """A title, the functions, and the model that they belong to, if any."""
    if isinstance(subject, Jitted):
        return subject.__name__, _of_jitted(subject, args, kwargs), None
    if isinstance(subject, ModuleFunction):
        subject = Module(subject._artifacts, subject._target)
    if not isinstance(subject, Module):
        from kernelgen import graph

        message = (
            "explain takes a jitted function, or what kg.build, kg.graph.build or load_module gave, "
            f"and not a {type(subject).__name__}."
        )
        if isinstance(subject, graph.GraphModule):
            message += " Give it the library that the GraphModule was made from."
        raise ArgumentError(message)
    if kwargs:
        raise ArgumentError("kwargs= is for a jitted function. A module takes its arguments by position.")
    cases = [Explained(artifact, subject._target) for artifact in subject._artifacts]
    if subject._model is not None:
        if args:
            raise ArgumentError("A model is explained without inputs. Give its symbolic sizes as sizes=.")
        return subject.entry_name, cases, subject
    if args:
        if len(args) != len((entry := cases[0].artifact.default.program).params):
            raise arguments.count_error(entry, len(args))
        cases[0] = cases[0]._replace(args=args)
    return subject.entry_name, cases, None


def _of_jitted(function: Jitted, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Explained]:
    if not (args or kwargs) and (seen := function._memory.builds.values()):
        modules = [module for each in seen for module in list(each._modules.values()) or [each.module()]]
        return [Explained(module._artifacts[0], module._target) for module in modules]
    try:
        function._memory.parameters.bind(args, kwargs)
    except ArgumentError:
        if args or kwargs:
            raise
        name = function.__name__
        raise ArgumentError(
            f"{name} has not been called, so it has no kernels. Call it, or give arguments: kg.explain({name}, x)."
        ) from None
    call = function._for_call(args, kwargs)
    traced, given = call.reading.traced, [*call.inputs(), *call.floats()]
    given = [each for k, each in enumerate(given) if k not in traced.changed] + [given[k] for k in traced.changed]
    return [Explained(call.specialisation.module(traced.pairs)._artifacts[0], call.specialisation.target, given)]
