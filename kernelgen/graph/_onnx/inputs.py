"""The types of a model's inputs: as it declares them, and as the user binds them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from kernelgen import te
from kernelgen._core.dtype import parse_dtype
from kernelgen._language.tensor.expression import PrimExpr
from kernelgen.errors import DefinitionError, FormatError
from kernelgen.graph._onnx.reading import dtype_of
from kernelgen.graph._onnx.refusals import Unsupported
from kernelgen.ops._sizes import Shape, Size, same, tidy

# What exporters call every dimension that they know nothing of.
_NO_NAMES = ("", "?", "None", "-1")


def declared_shape(info: onnx.ValueInfoProto) -> list[int | str | None] | None:
    """For each dimension its size, its name or None."""
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        d.dim_value
        if d.HasField("dim_value") and d.dim_value >= 0
        else None
        if d.dim_param in _NO_NAMES
        else d.dim_param
        for d in info.type.tensor_type.shape.dim
    ]


def declared_dtype(info: onnx.ValueInfoProto) -> str:
    kind = info.type.WhichOneof("value")
    if kind is None:
        raise FormatError(f"The input {info.name!r} has no type.")
    if kind != "tensor_type":
        raise Unsupported(f"the type {kind.removesuffix('_type')}")
    return dtype_of(info.type.tensor_type.elem_type)


class InputTypes:
    """`shape` and `dtype` are as for `from_onnx`."""

    def __init__(self, inputs: Sequence[onnx.ValueInfoProto], required: Sequence[str], shape: Any, dtype: Any) -> None:
        self._declared = {info.name: declared_shape(info) for info in inputs}
        self._dtype = dtype
        self._sizes: dict[str, Size] = {}
        self._given: dict[str, list[Size | None]] = {}
        # For each named dimension, the sizes that it has in the shapes that are given.
        self._implied: dict[str, list[Size]] = {}
        if shape is not None and not isinstance(shape, Mapping):
            if len(required) != 1:
                raise DefinitionError(f"shape= must be a dict, since the model's inputs are {_listed(required)}.")
            shape = {required[0]: shape}
        names = list(dict.fromkeys(d for dims in self._declared.values() for d in dims or () if isinstance(d, str)))
        for name, given in (shape or {}).items():
            if name in self._declared and (name not in names or hasattr(given, "__iter__")):
                self._bind_input(name, given)
            elif name in names:
                self._bind_dimension(name, self._size(given, name))
            else:
                dimensions = f", and their dimensions are named {_listed(names)}" if names else ""
                raise DefinitionError(f"shape= names {name!r}, but the inputs are {_listed(required)}{dimensions}.")
        # Exporters give one name to sizes that may differ, so inputs whose shapes are given need not agree.
        for name, (first, *others) in self._implied.items():
            if name in self._sizes or all(same(first, other) for other in others):
                for size in (first, *others):
                    self._bind_dimension(name, size)
        for name in dtype if isinstance(dtype, Mapping) else ():
            if name not in self._declared:
                raise DefinitionError(f"dtype= names {name!r}, but the inputs are {_listed(required)}.")

    def is_bound(self, name: str) -> bool:
        return name in self._given

    def _size(self, given: Any, what: str) -> Size | None:
        if isinstance(given, str):
            return self._sizes.setdefault(given, te.var(given))
        if given is None or isinstance(given, PrimExpr):
            return None if given is None else tidy(given)
        try:
            size = operator.index(given)
        except TypeError:
            size = -2
        if size < -1:
            raise DefinitionError(f"shape= gives {what!r} the size {given!r}. Use an integer, a name or None.")
        return None if size == -1 else size

    def _bind_input(self, name: str, given: Any) -> None:
        if isinstance(given, str) or not hasattr(given, "__iter__"):
            raise DefinitionError(f"The shape of the input {name!r} must be a tuple, not {given!r}.")
        sizes = self._given[name] = [self._size(size, name) for size in given]
        if (declared := self._declared[name]) is None:
            return
        if len(sizes) != len(declared) or any(
            isinstance(own, int) and isinstance(size, int) and own != size
            for own, size in zip(declared, sizes, strict=True)
        ):
            raise DefinitionError(f"The input {name!r} is given the shape {tuple(given)}, but has {tuple(declared)}.")
        for own, size in zip(declared, sizes, strict=True):
            if isinstance(own, str) and size is not None:
                self._implied.setdefault(own, []).append(size)

    def _bind_dimension(self, name: str, size: Size | None) -> None:
        if size is not None and not same(self._sizes.setdefault(name, size), size):
            raise DefinitionError(f"shape= makes the dimension {name!r} both {self._sizes[name]} and {size}.")

    def shape(self, name: str) -> Shape:
        declared, given = self._declared[name], self._given.get(name)
        if declared is None and given is None:
            raise DefinitionError(f"The model does not give the rank of its input {name!r}. Give its shape in shape=.")

        def size(axis: int) -> Size:
            own, bound = declared[axis] if declared else None, given[axis] if given else None
            if isinstance(own, int) or bound is not None:
                return own if isinstance(own, int) else bound
            return te.var(f"{name}_{axis}") if own is None else self._sizes.setdefault(own, te.var(own))

        return tuple(map(size, range(len(declared or given or ()))))

    def dtype(self, info: onnx.ValueInfoProto) -> str:
        """One dtype for all the inputs serves only those that declare none."""
        if isinstance(self._dtype, Mapping) and info.name in self._dtype:
            return str(parse_dtype(self._dtype[info.name]))
        is_declared = info.type.WhichOneof("value") not in (None, "tensor_type") or info.type.tensor_type.elem_type
        if is_declared or self._dtype is None or isinstance(self._dtype, Mapping):
            return declared_dtype(info)
        return str(parse_dtype(self._dtype))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
