"""`explain`, which gathers the parts of the page, and the page itself."""

from __future__ import annotations

import functools
import numbers
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kernelgen._core.files import PathLike, path_of, write_file
from kernelgen._core.ir.model import Invoke
from kernelgen._core.printable import printable
from kernelgen._core.target.target import capabilities_of
from kernelgen._runtime.calls.module import Module
from kernelgen._tools.explain import examples, memory
from kernelgen._tools.explain.colours import Painter
from kernelgen._tools.explain.history import History, follow
from kernelgen._tools.explain.simulation import Findings, simulate
from kernelgen._tools.explain.subjects import Explained, cases_of
from kernelgen.backends import backend_for
from kernelgen.errors import ArgumentError
from kernelgen.templates.loader import render


class Explanation:
    """A page of HTML that needs no other file and runs no script. A notebook shows it inline."""

    def __init__(self, title: str, values: Mapping[str, Any]) -> None:
        self._title, self._values = title, values

    @functools.cached_property
    def html(self) -> str:
        """The whole document."""
        return self._render(is_whole=True)

    def save(self, path: PathLike) -> Path:
        """Writes the document atomically, and gives its absolute path."""
        place = path_of(path).expanduser().absolute()
        write_file(place, self.html.encode())
        return place

    def _repr_html_(self) -> str:
        return self._render(is_whole=False)

    def __repr__(self) -> str:
        return f"<Explanation of {self._title!r}: show it in a notebook, or .save('page.html')>"

    def _render(self, is_whole: bool) -> str:
        return printable(render("explain/page", title=self._title, is_whole=is_whole, **self._values))


class _Section(NamedTuple):
    """One function."""

    name: str
    signature: str
    target: str
    # The name of the source's dialect.
    language: str
    source: str
    is_gpu: bool
    sizes: str
    arguments: list[memory.ArrayRow]
    workspaces: list[memory.ArrayRow]
    launches: list[memory.LaunchRow]
    history: History | None
    findings: Findings | None


def explain(
    subject: Any,
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    sizes: Mapping[Any, float] | None = None,
    seconds: float = 5,
) -> Explanation:
    """A page with the definition, the schedule, each pass, the source, the launches and the simulator's findings.

    `subject` is a module, a jitted function or a model. `args` and `kwargs` are those of a call, and are not changed.
    Without them a jitted function is shown for each signature that it has seen, and `sizes` gives symbolic sizes and
    scalars their values. The simulator may take `seconds` in all.
    """
    if not isinstance(seconds, numbers.Real) or not seconds >= 0:
        raise ArgumentError(f"seconds= takes a number from 0, not {seconds!r}.")
    title, cases, model = cases_of(subject, args, kwargs or {})
    named = examples.by_name(sizes or {}, [case.artifact.default.program for case in cases])
    sections, left = [], float(seconds)
    for position, case in enumerate(cases):
        history = follow(case.artifact, case.target)
        example = examples.example_for(case.artifact.default.program, case.args, named)
        # What one function leaves goes to the others.
        start, share = time.thread_time(), max(left / (len(cases) - position), seconds / len(cases))
        findings = history and simulate(history, case.target, example, share)
        left -= time.thread_time() - start
        sections.append(_section(case, example, history, findings))
    return Explanation(title, {"sections": sections, "model": model and _model(model, named), "paint": Painter()})


def _section(
    case: Explained, example: examples.Example, history: History | None, findings: Findings | None
) -> _Section:
    program, capabilities = case.artifact.default.program, capabilities_of(case.target)
    values = example.values_in(program)
    arguments = memory.arguments(program, values)
    return _Section(
        program.name,
        ", ".join(f"{each.name}: {each.type}" for each in arguments),
        str(case.target),
        backend_for(case.target).dialect or "python",
        case.artifact.default.source,
        capabilities.is_gpu,
        ", ".join(f"{var.name} = {value}" for var, value in values.items()),
        arguments,
        [memory.array(buffer, "workspace", values) for buffer in program.workspaces],
        memory.launches(program, history.finished if history else (), capabilities, values),
        history,
        findings,
    )


def _model(library: Module, named: Mapping[str, float]) -> dict[str, Any]:
    assert library._model is not None
    model, names = library._model, list(library._functions)
    values = examples.example_for(model.interface, None, named).values_in(model.interface)
    return {
        "arguments": memory.arguments(model.interface, values),
        "weights": memory.total_bytes(model.weights, values),
        "memory": memory.total_bytes(model.interface.workspaces, values),
        "calls": [
            (names[call.function] if isinstance(call, Invoke) else f"{call.library} (a vendor's library)", call.label)
            for call in model.calls
        ],
    }
