"""Keeps the arithmetic that follows a product with that product, and out of the operands of the next."""

from __future__ import annotations

from collections.abc import Sequence

from kernelgen._auto.analysis.sizes import Sizes, operations_in
from kernelgen._core.ir.expr import Buffer
from kernelgen._core.ir.walk import loads, variables
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import Producer, definitions_of, made_by
from kernelgen.graph._ir.quantized import QUANTIZE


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


def quantized_results(stages: Sequence[Producer], sizes: Sizes) -> list[Producer]:
    """The stages that quantise, so that it is their integers that go to memory, and not the floats around them.

    Of those that lead only to the next such stage, element by element, the last is left to join it in one epilogue.
    """
    definitions, readers = definitions_of(stages), dict[Buffer, list[Definition]]()
    for definition in definitions:
        for buffer in definition.inputs:
            readers.setdefault(buffer, []).append(definition)
    quantized, joined, found = {op.outputs[0] for op in stages if op.name == QUANTIZE}, set[Buffer](), []

    def next_after(buffer: Buffer) -> Buffer | None:
        while len(own := readers.get(buffer, [])) == 1 and not own[0].reduction:
            if sizes.elements(own[0].outputs[0]) != sizes.elements(buffer):
                break
            if (buffer := own[0].outputs[0]) in quantized:
                return buffer
        return None

    for buffer in (each.outputs[0] for each in reversed(definitions) if each.outputs[0] in quantized):
        if (following := next_after(buffer)) is not None and following not in joined:
            joined.add(following)
        elif sizes.elements(buffer) > 1:
            found.append(made_by(buffer))
    return found[::-1]


def _is_product(definition: Definition) -> bool:
    operands = loads(*definition.values)
    return (
        bool(definition.reduction)
        and len(operands) == 2
        and all(set(variables(load)) - set(variables(other)) for load, other in (operands, operands[::-1]))
    )
