"""Puts nodes in an order in which each follows those that it reads. Files should have one, and not all do."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Container, Sequence

from onnx import GraphProto, NodeProto

from kernelgen.errors import FormatError
from kernelgen.graph._onnx.definitions import subgraphs


def initializer_names(graph: GraphProto) -> list[str]:
    return [*(tensor.name for tensor in graph.initializer), *(one.values.name for one in graph.sparse_initializer)]


def names_read(node: NodeProto) -> set[str]:
    """Its inputs, and what its subgraphs take from around them."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {*(info.name for info in graph.input), *initializer_names(graph)}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {info.name for info in graph.output}.union(*map(names_read, graph.node)) - own
    return names - {""}


def describe(node: NodeProto) -> str:
    return repr(node.name or next(filter(None, node.output), ""))


def in_order(nodes: Sequence[NodeProto], defined: Container[str]) -> list[NodeProto]:
    """As near to the given order as can be."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position:
                raise FormatError(f"The model is damaged: two nodes give the value {name!r}.")
    sorter = graphlib.TopologicalSorter[int]()
    for position, node in enumerate(nodes):
        read = names_read(node)
        if name := next((name for name in read if name not in producers and name not in defined), None):
            raise FormatError(f"The model is damaged: the node {describe(node)} reads {name!r}, which nothing gives.")
        sorter.add(position, *(producers[name] for name in read if name in producers))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        stuck = nodes[min(error.args[1])]
        raise FormatError(f"The model is damaged: the node {describe(stuck)} depends on a cycle of nodes.") from None
    ready, ordered = list[int](), []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        sorter.done(position := heapq.heappop(ready))
        ordered.append(nodes[position])
    return ordered
