"""Converts graphs and functions, node by node. A node that is refused does not stop it, so one error lists them all."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from kernelgen._core.origin import attributed_to, user_origin
from kernelgen.errors import DefinitionError, FormatError
from kernelgen.graph._onnx import definitions
from kernelgen.graph._onnx.definitions import Opsets, domain_of, opsets_of, subgraphs, title
from kernelgen.graph._onnx.demands import Demands
from kernelgen.graph._onnx.folding import cast
from kernelgen.graph._onnx.node import CONVERTERS, Node
from kernelgen.graph._onnx.ordering import describe, in_order, initializer_names, names_read
from kernelgen.graph._onnx.reading import FOUR_BITS, Source
from kernelgen.graph._onnx.refusals import Refusals, Unsupported, UnsupportedModel
from kernelgen.graph._onnx.rounding import rounded_once
from kernelgen.graph._onnx.values import FourBits, Known, Value

# After functions are expanded and loops unrolled.
MOST_NODES, DEEPEST_NESTING = 200_000, 64

# The value of whatever depends on something that was refused.
REFUSED = object()
# What a converter raises for a node that is against the specification.
_INVALID = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


class _RefusedInside(Exception):
    """A subgraph's result depends on something that was refused."""


class Scope(NamedTuple):
    values: ChainMap[str, Value]
    opsets: Opsets
    # Those of the call, inside a function.
    attributes: Mapping[str, AttributeProto]
    # The node of the model whose body, by the specification, this is.
    within: NodeProto | None = None
    depth: int = 0


class Walk:
    def __init__(self, source: Source, demands: Demands | None = None) -> None:
        self._source, self._origin = source, user_origin("from_onnx")
        self._functions = {(domain_of(f), f.name, f.overload): f for f in source.model.functions}
        self._surveyed: set[tuple[str, str, str]] = set()
        self._count = 0
        self.refusals, self.demands = Refusals(), demands or Demands()

    def initializers(self, graph: GraphProto) -> dict[str, Value]:
        found: dict[str, Value] = {}
        for name, tensor in zip(initializer_names(graph), [*graph.initializer, *graph.sparse_initializer], strict=True):
            try:
                if dtype := FOUR_BITS.get(getattr(tensor, "data_type", 0)):
                    found[name] = FourBits(Known(self._source.pairs(tensor)), dtype, tuple(tensor.dims))
                else:
                    found[name] = Known(self._source.array(tensor))
            except Unsupported as cause:
                self.refusals.add("An initializer", cause, repr(name))
                found[name] = REFUSED
        return found

    def run(self, nodes: Sequence[NodeProto], outputs: Iterable[str], scope: Scope) -> list[Value]:
        if scope.depth > DEEPEST_NESTING:
            raise FormatError(f"Functions and subgraphs are nested over {DEEPEST_NESTING} deep, or call themselves.")
        for node in in_order(nodes, scope.values):
            self._count += 1
            if self._count > MOST_NODES:
                raise UnsupportedModel(f"The model expands to over {MOST_NODES} nodes, which is the limit.")
            results = self._results(node, scope)
            scope.values.update((name, value) for name, value in zip(node.output, results, strict=False) if name)
        try:
            return [scope.values[name] for name in outputs]
        except KeyError as error:
            raise FormatError(f"The model is damaged: nothing gives the output {error}.") from None

    def survey(self, nodes: Iterable[NodeProto], opsets: Opsets, enters_branches: bool = True) -> None:
        """Refuses what it can by name alone."""
        for node in nodes:
            if (key := (domain_of(node), node.op_type, node.overload)) not in self._functions:
                try:
                    definitions.schema_of(node, opsets)
                except Unsupported as cause:
                    self.refusals.add(title(node), cause, describe(node))
            elif key not in self._surveyed:
                self._surveyed.add(key)
                self.survey(self._functions[key].node, {**opsets, **opsets_of(self._functions[key])}, enters_branches)
            for graph in subgraphs(node) if enters_branches else ():
                self.survey(graph.node, opsets)

    def _results(self, node: NodeProto, scope: Scope) -> Sequence[Value]:
        own = scope.within or node
        try:
            if any(scope.values[name] is REFUSED for name in names_read(node)):
                self.survey([] if scope.within else [node], scope.opsets)
                self._probe(node, scope)
                return [REFUSED] * len(node.output)
            with attributed_to(self._origin._replace(action=f"the {title(own)} node {describe(own)}")):
                results = self._convert(node, scope)
            if any(node.output[len(results) :]):
                raise ValueError(f"it cannot give {len(node.output)} outputs.")
            return results
        except Unsupported as cause:
            if scope.within:
                raise Unsupported(f"its body needs {title(node)}: {cause.reason}".rstrip(": "), cause.inputs) from None
            self.refusals.add(title(node), cause, describe(node))
            self.survey([inner for graph in subgraphs(node) for inner in graph.node], scope.opsets)
        except _RefusedInside:
            pass
        except DefinitionError:  # it names the node already, and may also be one of Python's errors
            raise
        except _INVALID as error:
            raise FormatError(f"The {title(own)} node {describe(own)} is not valid: {error}") from error
        return [REFUSED] * len(node.output)

    def _probe(self, node: NodeProto, scope: Scope) -> None:
        """A converter may find its node unsupported before it stumbles on an input that was refused."""
        with contextlib.suppress(Unsupported):
            if scope.within or any(subgraphs(node)):
                return
            if not definitions.has_converter(definitions.schema_of(node, scope.opsets)):
                return
            try:
                self._convert(node, scope)
            except Unsupported as cause:
                self.refusals.add(title(node), cause, describe(node))
            except (*_INVALID, DefinitionError):
                pass

    def _convert(self, node: NodeProto, scope: Scope) -> Sequence[Value]:
        inputs = [scope.values[name] if name else None for name in node.input]
        self.demands.add_operands(inputs)
        attributes = {
            one.name: scope.attributes[one.ref_attr_name] if one.ref_attr_name else one
            for one in node.attribute
            if not one.ref_attr_name or one.ref_attr_name in scope.attributes
        }
        if function := self._functions.get((domain_of(node), node.op_type, node.overload)):
            return self._call(function, node, inputs, attributes, scope)
        schema = definitions.schema_of(node, scope.opsets)
        complete, inputs = (
            definitions.checked_attributes(schema, attributes),
            definitions.checked_inputs(schema, inputs),
        )

        def convert(given: Sequence[Value]) -> Sequence[Value]:
            if not definitions.has_converter(schema):
                body = definitions.body_of(schema, node, attributes, given, scope.opsets.get(schema.domain, 1))
                return self._call(body, node, given, complete, scope._replace(within=scope.within or node))
            view = Node(
                node.op_type,
                schema.since_version,
                {name: self._attribute(attribute, scope) for name, attribute in complete.items()},
                {formal.name: value for formal, value in zip(schema.inputs, given, strict=False)},
                list(map(bool, node.output)),
                self.demands,
                [scope.values[name] for name in names_read(node)] if any(subgraphs(node)) else (),
            )
            results = CONVERTERS[title(node)](view, *given)
            return results if isinstance(results, tuple) else [results]

        # The nodes of a subgraph have types of their own.
        return convert(inputs) if any(subgraphs(node)) else rounded_once(convert, inputs, cast)

    def _attribute(self, attribute: AttributeProto, scope: Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
            return Known(self._source.array(value))
        if attribute.type == AttributeProto.GRAPH:
            return functools.partial(self._subgraph, value, scope)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _subgraph(self, graph: GraphProto, scope: Scope, *inputs: Value) -> list[Value]:
        if len(inputs) != len(graph.input):
            raise ValueError(f"its subgraph must take {len(inputs)} inputs, not {len(graph.input)}.")
        own = self.initializers(graph) | {info.name: value for info, value in zip(graph.input, inputs, strict=True)}
        inner = scope._replace(values=scope.values.new_child(own), depth=scope.depth + 1)
        results = self.run(graph.node, [info.name for info in graph.output], inner)
        if any(result is REFUSED for result in results):
            raise _RefusedInside
        return results

    def _call(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: Sequence[Value],
        attributes: Mapping[str, AttributeProto],
        scope: Scope,
    ) -> list[Value]:
        values = dict.fromkeys([*function.input, *function.output]) | dict(zip(function.input, inputs, strict=False))
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        opsets = {**scope.opsets, **opsets_of(function)}
        inner = Scope(ChainMap(values), opsets, {**defaults, **attributes}, scope.within, scope.depth + 1)
        return self.run(function.node, function.output[: len(node.output)], inner)
