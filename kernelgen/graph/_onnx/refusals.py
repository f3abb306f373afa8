"""What a valid model may hold that cannot be compiled, gathered into one error."""

from __future__ import annotations

from collections.abc import Iterable

from kernelgen.errors import DefinitionError


class Unsupported(Exception):
    """Raised for one node. `inputs` are those of the model whose values would remove the obstacle."""

    def __init__(self, reason: str = "", inputs: Iterable[str] = ()) -> None:
        super().__init__(reason)
        self.reason, self.inputs = reason, frozenset(inputs)


class UnsupportedModel(DefinitionError):
    """Lists everything in a model that is unsupported."""

    def __init__(self, message: str, inputs: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.inputs = inputs


class Refusals:
    def __init__(self) -> None:
        # For each line of the message, the nodes that it concerns.
        self._places: dict[str, list[str]] = {}
        self._inputs: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, what: str, cause: Unsupported, node: str | None = None) -> None:
        places = self._places.setdefault(f"{what}: {cause.reason}" if cause.reason else what, [])
        places += [] if node is None else [node]
        self._inputs |= cause.inputs

    def error(self, inputs: Iterable[str] = ()) -> UnsupportedModel:
        def where(nodes: list[str]) -> str:
            return f" (at {nodes[0]}{f' and {len(nodes) - 1} more' if nodes[1:] else ''})" if nodes else ""

        lines = [line + where(nodes) for line, nodes in sorted(self._places.items())]
        message = "\n  ".join(["These parts of the ONNX model are not supported:", *lines])
        return UnsupportedModel(message, self._inputs.union(inputs))
