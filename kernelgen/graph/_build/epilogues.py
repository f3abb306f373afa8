"""Keeps the arithmetic that follows a product with that product, and out of the operands of the next."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._auto.analysis.sizes import Sizes, operations_in
from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.walk import loads, variables
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import Producer, definitions_of, made_by


def finished_products(stages: Sequence[Producer], sizes: Sizes) -> list[Producer]:
    """The stages that end a product's epilogue, where another product reads them, directly or through views."""
    definitions = definitions_of(stages)
    following, reduced = set[Buffer](), set[Buffer]()
    for definition in definitions:
        own = sizes.elements(definition.outputs[0])
        is_alike = any(buffer in following and sizes.elements(buffer) == own for buffer in definition.inputs)
        # What reads the statistics of whole rows, as a norm does, cannot be done while a tile is in registers.
        reads_statistics = any(buffer in reduced and sizes.elements(buffer) < own for buffer in definition.inputs)
        if _is_product(definition) or (is_alike and not definition.reduction and not reads_statistics):
            following.update(definition.outputs)
        if definition.reduction or (not reduced.isdisjoint(definition.inputs) and not is_alike):
            reduced.update(definition.outputs)
    operands, found = set[Buffer](), []
    for definition in reversed(definitions):
        is_operand = not operands.isdisjoint(definition.outputs)
        is_view = not definition.reduction and not operations_in(definition.values)
        if _is_product(definition) or (is_operand and is_view):
            operands.update(definition.inputs)
        elif is_operand and not definition.reduction and definition.outputs[0] in following:
            found.append(made_by(definition.outputs[0]))
    return found[::-1]


def _is_product(definition: Definition) -> bool:
    operands = loads(*definition.values)
    return (
        bool(definition.reduction)
        and len(operands) == 2
        and all(set(variables(load)) - set(variables(other)) for load, other in (operands, operands[::-1]))
    )
