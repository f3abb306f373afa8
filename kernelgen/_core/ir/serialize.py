"""The IR as JSON: a table of nodes, in which each comes after those that it refers to.

A node is an object with its class under "@", and then its constructor's arguments by name. A reference
is {"#": position}, or {"$": anything} for a node that the reader already has. Renaming or removing an
argument changes the format; adding one with a default does not.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kernelgen._core.dtype import DType
from kernelgen._core.ir import expr, instructions, model, program, stmt
from kernelgen._core.origin import Origin

# What reading a malformed table raises.
MALFORMED = (AttributeError, LookupError, TypeError, ValueError, struct.error)


class Form(NamedTuple):
    """How the objects of one class are stored: `make(**fields(node))` is like `node`."""

    name: str
    fields: Callable[[Any], dict[str, Any]]
    make: Callable[..., Any]


def form_of(cls: type) -> Form:
    """For a class that keeps its constructor's arguments as attributes."""

    def fields(node: Any) -> dict[str, Any]:
        return {
            name: node.args if name == "indices" and isinstance(node, expr.Expr) else getattr(node, name)
            for name in _parameters(cls)
        }

    return Form(cls.__name__, fields, cls)


class Codec:
    """Stores objects of some classes. A subclass that has no form of its own is stored as its base."""

    def __init__(self, forms: Mapping[type, Form]) -> None:
        self.forms = dict(forms)
        self._makers = {form.name: form.make for form in forms.values()}
        self._form_of: Callable[[type], Form | None] = functools.cache(
            lambda cls: next((forms[base] for base in cls.__mro__ if base in forms), None)
        )

    def to_json(self, root: object, known: Mapping[int, Any] | None = None, keeps_ages: bool = False) -> dict[str, Any]:
        """`root` is a node, a plain value or a tuple of them. `known` stands in for some nodes, by their `id`.

        The order of terms in generated source depends on which variables are older. `keeps_ages` preserves that.
        """
        references: dict[object, Any] = {key: {"$": stand_in} for key, stand_in in (known or {}).items()}
        table: list[dict[str, Any]] = []
        # This also keeps the nodes that a form makes up, whose ids must not be reused.
        nodes: list[object] = []

        def encode(value: Any) -> Any:
            if self._form_of(type(value)):
                return references[_key(value)]
            if isinstance(value, tuple | list):
                return [encode(item) for item in value]
            # JSON has no NaN or infinity.
            return {"float": struct.pack(">d", value).hex()} if isinstance(value, float) else value

        pending: list[tuple[object, dict[str, Any] | None]] = [(node, None) for node in self._nodes_in(root)]
        pending.reverse()
        while pending:
            node, fields = pending.pop()
            if _key(node) in references:
                continue
            form = self._form_of(type(node))
            assert form is not None
            if fields is None:
                fields = form.fields(node)
                pending.append((node, fields))
                pending += [(child, None) for child in self._nodes_in(list(fields.values()))][::-1]
            else:
                references[_key(node)] = {"#": len(table)}
                table.append({"@": form.name, **{name: encode(value) for name, value in fields.items()}})
                nodes.append(node)
        return {"nodes": table, "root": encode(root), **({"first": _oldest_first(nodes)} if keeps_ages else {})}

    def from_json(self, stored: Mapping[str, Any], known: Callable[[Any], object] = {}.__getitem__) -> Any:
        """Makes objects of this codec's classes, and no others. A malformed table raises one of `MALFORMED`."""
        rows, nodes = stored["nodes"], dict[int, Any]()

        def decode(value: Any) -> Any:
            if not isinstance(value, dict):
                return tuple(map(decode, value)) if isinstance(value, list) else value
            if "float" in value:
                return struct.unpack(">d", bytes.fromhex(value["float"]))[0]
            return nodes[value["#"]] if "#" in value else known(value["$"])

        for position in dict.fromkeys([*stored.get("first", ()), *range(len(rows))]):
            row = rows[position]
            nodes[position] = self._makers[row["@"]](**{name: decode(v) for name, v in row.items() if name != "@"})
        return decode(stored["root"])

    def _nodes_in(self, value: object) -> Iterator[object]:
        if self._form_of(type(value)):
            yield value
        elif isinstance(value, tuple | list):
            for item in value:
                yield from self._nodes_in(item)


def _key(node: object) -> object:
    return node if isinstance(node, tuple) else id(node)


def _oldest_first(nodes: Sequence[object]) -> list[int]:
    """The positions of the variables, after those of the types that they need."""
    ages = {k: getattr(node, "serial", -1) for k, node in enumerate(nodes) if isinstance(node, DType | expr.Var)}
    return sorted(ages, key=ages.__getitem__)


@functools.cache
def _parameters(cls: type) -> Sequence[str]:
    # These only steer passes and source, which is printed by now. Fingerprints hold loops, and must not change.
    return [name for name in inspect.signature(cls).parameters if name not in ("labels", "summary", "is_tile")]


def _buffer_fields(buffer: expr.Buffer) -> dict[str, Any]:
    """Fingerprints hold `is_double`, which once stood for two stages, and not `stages`."""
    fields = form_of(expr.Buffer).fields(buffer)
    stages = fields.pop("stages")
    return fields | ({"stages": stages} if stages > 1 else {"is_double": False})


def _buffer(is_double: bool = False, stages: int = 1, **fields: Any) -> expr.Buffer:
    return expr.Buffer(**fields, stages=2 if is_double else stages)


_MODULES = (expr, instructions, stmt, program, model)
_DEFINED = [value for module in _MODULES for value in vars(module).values() if isinstance(value, type)]
_NODES = (DType, *(cls for cls in _DEFINED if dataclasses.is_dataclass(cls) or issubclass(cls, expr.Expr)))

IR = Codec(
    {cls: form_of(cls) for cls in _NODES}
    | {
        expr.Op: form_of(expr.Op)._replace(make=lambda name, dtype, args: expr.Op(name, dtype, *args)),
        expr.Buffer: Form("Buffer", _buffer_fields, _buffer),
        expr.HelperCall: form_of(expr.HelperCall)._replace(name="Call"),
        expr.HelperFunction: form_of(expr.HelperFunction)._replace(name="Function"),
        # What is stored does not give away the folders of the machine that made it.
        Origin: Form("Origin", lambda at: at._replace(file=os.path.basename(at.file))._asdict(), Origin),
    }
)
to_json, from_json = IR.to_json, IR.from_json
