"""A node as its converter sees it, and the table of converters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from kernelgen import ops
from kernelgen._core.ir import make
from kernelgen._core.origin import user_origin
from kernelgen.errors import DefinitionError
from kernelgen.graph._ir.expr import Constant, call
from kernelgen.graph._ir.function import free_vars
from kernelgen.graph._onnx.demands import Demands
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.symbolic import Ratio, Symbolic
from kernelgen.graph._onnx.values import Known, Value
from kernelgen.graph._passes.folding import fold_constants
from kernelgen.ops._sizes import Size, index

# Takes the node and then its inputs, and gives a value or a tuple of them.
Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}
BIND = "For these sizes, import the model with shape=."


def converts(*operators: str) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register


@dataclass
class Node:
    operator: str
    # The opset in which the operator last changed.
    version: int
    # With that version's defaults. A tensor is a `Known`, and a graph a function from inputs to outputs.
    attributes: dict[str, Any]
    # By the specification's names.
    inputs: dict[str, Value]
    # For each output, whether the model names it.
    outputs: Sequence[bool]
    demands: Demands
    # What its subgraphs may take from around them.
    outer: Sequence[Value] = ()

    def __getitem__(self, name: str) -> Any:
        return self.attributes.get(name)

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and self.outputs[output]

    def choice(self, name: str, meanings: dict[Any, Any], default: Any = None) -> Any:
        """What an attribute's value stands for."""
        value = self.attributes.get(name, default)
        if value not in meanings:
            raise Unsupported(f"{name}={value!r}")
        return meanings[value]

    def reject(self, rule: str) -> NoReturn:
        """The node is against the specification, at least with these shapes."""
        raise DefinitionError(user_origin(self.operator).explain(rule))

    def require(self, a: Size, comparison: str, b: Size, rule: str) -> None:
        """Sizes that are symbolic are checked at each run."""
        self.demands.require(make.op(comparison, index(a), index(b)), rule)

    def axis(self, rank: int, axis: int | None = None) -> int:
        """By default the attribute of that name. The result is not negative."""
        axis = self["axis"] if axis is None else axis
        if not -rank <= axis < rank:
            self.reject(f"There is no axis {axis} among {rank} dimensions.")
        return axis % rank

    def items(self, name: str) -> list[Any] | None:
        """The elements of an input that must be known now, or of the attribute that it once was."""
        if self.inputs.get(name) is None:
            given = self[name]
            return None if given is None else list(given) if isinstance(given, list) else [given]
        return self.known_items(self.inputs[name], f"the input {name!r}")

    def known_items(self, value: Value, what: str) -> list[Any]:
        if isinstance(value, Known):
            self.demands.fixed.update([] if value.expression is None else free_vars(value.expression))
            return list(value.array.ravel().tolist())
        if inputs := [variable.name_hint for variable in free_vars(value)]:
            raise Unsupported(f"{what} is computed at run time, but must be known at import", inputs)
        if not isinstance(folded := fold_constants(call(ops.copy, value)), Constant):
            raise Unsupported(f"{what} is computed from symbolic sizes, which shape= can bind")
        return list(folded._values.ravel().tolist())

    def sizes(self, name: str) -> Any:
        """Integers, which may be symbolic."""
        items = self.items(name)
        return None if items is None else [_size(item, name) for item in items]

    def numbers(self, name: str) -> Any:
        items = self.items(name)
        return None if items is None else [number(item, f"the input {name!r}") for item in items]


def number(item: Any, what: str) -> Any:
    if isinstance(item, Symbolic):
        raise Unsupported(f"{what} depends on the symbolic size {item.size}, which shape= can bind")
    return item


def _size(item: Any, name: str) -> Size:
    return item.size if isinstance(item, Ratio) and item.below == 1 else int(number(item, f"the input {name!r}"))
