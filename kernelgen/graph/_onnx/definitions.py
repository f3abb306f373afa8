"""What an operator's name means in a model: a converter, or a function of other operators."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto
from onnx.defs import OpSchema

from kernelgen.errors import FormatError
from kernelgen.graph._onnx import operators
from kernelgen.graph._onnx.reading import ELEMENT_TYPES
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.graph._onnx.values import FourBits, Value, shape_of

# The converters follow the specification between these. Before the first, operators did not broadcast as NumPy does.
OLDEST_OPSET, NEWEST_OPSET = 7, 29

_TAKE_FOUR_BITS = ("QuantizeLinear", "DequantizeLinear", "GatherBlockQuantized")

Opsets = Mapping[str, int]


def domain_of(item: Any) -> str:
    return "" if item.domain == "ai.onnx" else str(item.domain)


def opsets_of(owner: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def title(node: NodeProto) -> str:
    return f"{domain_of(node)}.{node.op_type}".lstrip(".")


def subgraphs(node: NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


@functools.cache
def _schema(operator: str, version: int, domain: str) -> OpSchema | None:
    if domain == operators.microsoft.DOMAIN:
        return operators.microsoft.SCHEMAS.get(operator)
    try:
        return onnx.defs.get_schema(operator, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def has_converter(schema: OpSchema) -> bool:
    return f"{schema.domain}.{schema.name}".lstrip(".") in operators.CONVERTERS and schema.since_version <= NEWEST_OPSET


def schema_of(node: NodeProto, opsets: Opsets) -> OpSchema:
    """That of an operator which has a converter or a body."""
    domain = domain_of(node)
    if not domain and domain not in opsets:
        raise FormatError(f"The model uses {node.op_type}, but names no opset of ONNX's own operators.")
    if not domain and opsets[domain] > onnx.defs.onnx_opset_version():
        raise Unsupported(f"opset {opsets[domain]} is newer than onnx {onnx.__version__}")
    if (schema := _schema(node.op_type, opsets.get(domain, 1), domain)) is None:
        later = None if domain else _schema(node.op_type, NEWEST_OPSET, domain)
        raise Unsupported(f"opset {opsets[domain]} has no such operator" if later else "")
    if not has_converter(schema) and not (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
        raise Unsupported(f"its form of opset {schema.since_version}" if schema.name in operators.CONVERTERS else "")
    oldest = None if domain else _schema(node.op_type, OLDEST_OPSET, domain)
    if oldest and schema.since_version < oldest.since_version:
        raise Unsupported(f"its form of opset {schema.since_version}")
    return schema


def checked_attributes(schema: OpSchema, given: Mapping[str, AttributeProto]) -> dict[str, AttributeProto]:
    """With the defaults."""
    formals: Any = schema.attributes
    for name, attribute in given.items():
        if name not in formals and not name.startswith("_"):
            raise ValueError(f"it has no attribute {name!r} in opset {schema.since_version}.")
        if name in formals and attribute.type != int(formals[name].type):
            raise ValueError(f"the attribute {name!r} must be {formals[name].type.name}.")
    for name, formal in formals.items():
        if formal.required and name not in given:
            raise ValueError(f"the attribute {name!r} is missing.")
    return {**{name: formal.default_value for name, formal in formals.items() if formal.default_value.type}, **given}


def checked_inputs(schema: OpSchema, inputs: Sequence[Value]) -> list[Value]:
    """With None for each that is left out."""
    formals, kinds = schema.inputs, OpSchema.FormalParameterOption
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise ValueError(f"it cannot take {len(inputs)} inputs.")
    dtypes: dict[str, str] = {}
    for position, value in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        # Exporters leave out the `roi` and `scales` of Resize in the opsets that required them too.
        if value is None and formal.option != kinds.Optional and schema.name not in ("Resize", "OptionalHasElement"):
            raise ValueError(f"the input {formal.name!r} is missing.")
        dtype = getattr(value, "dtype", None)
        if isinstance(value, FourBits) and schema.name not in _TAKE_FOUR_BITS:
            raise Unsupported(f"the element type {value.dtype.upper()}")
        if dtype and formal.is_homogeneous and dtypes.setdefault(formal.type_str, dtype) != dtype:
            raise ValueError(f"the input {formal.name!r} is {dtype}, but must be {dtypes[formal.type_str]}.")
    return [*inputs, *[None] * sum(formal.option != kinds.Variadic for formal in formals[len(inputs) :])]


def body_of(
    schema: OpSchema, node: NodeProto, attributes: Mapping[str, AttributeProto], inputs: Sequence[Value], opset: int
) -> FunctionProto:
    """The specification's own definition, which may depend on the attributes and on the inputs' types."""
    plain: Any = schema
    versions = [*plain.function_opset_versions, *plain.context_dependent_function_opset_versions]
    version = max((one for one in versions if one <= opset), default=min(versions))
    if version in plain.function_opset_versions:
        return _function(plain.get_function_with_opset_version(version))
    # A value is present or absent by its name alone.
    names = [name if value is not None else "" for name, value in zip(node.input, inputs, strict=False)]
    resolved = NodeProto(op_type=node.op_type, domain=node.domain, input=names, output=node.output)
    for name, attribute in attributes.items():
        resolved.attribute.append(attribute)
        resolved.attribute[-1].name = name
    types = [_type_of(value).SerializeToString() for value in inputs[: len(names)]]
    body = plain.get_context_dependent_function_with_opset_version(version, resolved.SerializeToString(), types)
    if not body:
        raise Unsupported("these attributes and types, for which the specification gives no body")
    return _function(body)


def _function(serialized: bytes) -> FunctionProto:
    function: FunctionProto = FunctionProto.FromString(serialized)
    return function


def _type_of(value: Value) -> onnx.TypeProto:
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type_of(value[0] if value else None))
    if value is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in shape_of(value)]
    return onnx.helper.make_tensor_type_proto(ELEMENT_TYPES[value.dtype], shape)
