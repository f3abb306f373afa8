"""The C statements that run a whole model, as `graph/_instance.py` does in Python."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from kernelgen._compiler.export.contents import ExportedFunction, ExportedVariant
from kernelgen._compiler.export.launcher_body import Body
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.artifact import Variant
from kernelgen._core.ir.expr import Expr, Var
from kernelgen._core.ir.model import Invoke, Model


def entry_of(model: Model) -> ExportedFunction:
    """The model as a function that has no kernels of its own."""
    return ExportedFunction((ExportedVariant(Variant(model.interface, "")),), None)


class ModelBody(Body):
    def __init__(self, model: Model, functions: Sequence[ExportedFunction]) -> None:
        super().__init__(entry_of(model), len(functions), {})
        self._model, self._functions = model, functions
        self._weights = {weight: position for position, weight in enumerate(model.weights)}
        # The model's memory for each parameter and workspace of the function that is being called.
        self._homes: dict[object, object] = {}

    def _work(self) -> None:
        self._add(self._spell.place_weights())
        self._reserve(self._model.interface.workspaces)
        for call in self._model.calls:
            assert isinstance(call, Invoke)
            self._function, self._number = self._functions[call.function], call.function
            names: dict[Expr, str] = {}
            for own, size in zip(self._function.program.params, call.args, strict=True):
                if isinstance(own, Var) and isinstance(size, Var):
                    names |= {own: self._value(size), make.cast(own, INDEX): self._value(make.cast(size, INDEX))}
            self._add(self._spell.scope(self._block(partial(self._invoke, call), names)))

    def _invoke(self, call: Invoke) -> None:
        def run(variant: int) -> None:
            program = self._function.variants[variant].variant.program
            self._homes = dict(zip((*program.params, *program.workspaces), (*call.args, *call.workspaces), strict=True))
            self._run_steps(variant)

        self._in_each_variant(run)

    def _memory(self, owner: object) -> str:
        home = self._homes.get(owner, owner)
        return str(self._spell.pass_weight(self._weights[home])) if home in self._weights else super()._memory(home)
