"""From files and protocol buffers to models and arrays. Whatever is wrong with them is a `FormatError`."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from kernelgen.errors import DefinitionError, FormatError
from kernelgen.graph._ir.quantized import pack, unpack_array
from kernelgen.graph._onnx.refusals import Unsupported

Array = np.ndarray[Any, Any]

_DTYPES = {
    TensorProto.BOOL: "bool",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
    **{getattr(TensorProto, name.upper()): name for b in (8, 16, 32, 64) for name in (f"int{b}", f"uint{b}")},
}
ELEMENT_TYPES = {name: code for code, name in _DTYPES.items()}
FOUR_BITS: dict[int, str] = {TensorProto.INT4: "int4", TensorProto.UINT4: "uint4"}


def dtype_of(element_type: int) -> str:
    if element_type in _DTYPES:
        return _DTYPES[element_type]
    if element_type == TensorProto.UNDEFINED or element_type not in TensorProto.DataType.values():
        raise FormatError(f"{element_type} is not an element type that this version of onnx knows.")
    raise Unsupported(f"the element type {TensorProto.DataType.Name(element_type)}")


class Source(NamedTuple):
    """A model, and its file if it came from one."""

    model: onnx.ModelProto
    path: Path | None

    def array(self, tensor: Any) -> Array:
        """The values of a dense or a sparse tensor."""
        try:
            return self._dense(tensor) if isinstance(tensor, TensorProto) else self._scattered(tensor)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name
            raise FormatError(f"The data of the tensor {name!r} is damaged: {error}") from None

    def pairs(self, tensor: TensorProto) -> Array:
        """The bytes of a tensor of 4-bit integers, with each row starting a new byte."""
        *rows, length = tensor.dims or [1]
        count = math.prod(rows) * length
        if min([*rows, length]) < 0:
            raise FormatError(f"The data of the tensor {tensor.name!r} is damaged: its shape is {list(tensor.dims)}")
        as_bytes = TensorProto()
        as_bytes.CopyFrom(tensor)
        as_bytes.data_type, as_bytes.dims[:] = TensorProto.UINT8, [(count + 1) // 2]
        data = self.array(as_bytes)
        if length % 2:
            data = pack(unpack_array(data, 4, count, "uint8").reshape(-1, length), 4)
        return data.reshape(*rows, (length + 1) // 2)

    def _dense(self, tensor: TensorProto) -> Array:
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(ELEMENT_TYPES[dtype_of(tensor.data_type)]))
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {list(tensor.dims)}")
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file, offset = self._data_file(entries.get("location", ""), tensor.name), int(entries.get("offset", 0))
        size = math.prod(tensor.dims) * dtype.itemsize
        if int(entries.get("length", size)) != size:
            raise ValueError(f"its shape needs {size} bytes, but its length is {entries['length']}")
        if not 0 <= offset <= file.stat().st_size - size:
            raise ValueError(f"{entries['location']} is too short to hold {size} bytes at {offset}")
        values = np.fromfile(file, np.uint8, size, offset=offset).view(dtype).reshape(tuple(tensor.dims))
        return values if np.little_endian else values.byteswap()

    def _scattered(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self._dense(tensor.values), self._dense(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense

    def _data_file(self, location: str, name: str) -> Path:
        where = f"The tensor {name!r} keeps its data in {location!r}"
        if self.path is None:
            raise FormatError(f"{where}. Give the model's path, so that the file can be found.")
        relative = Path(os.path.normpath(location.replace("\\", "/")))
        file = Path(os.path.realpath(self.path.parent / relative))
        is_beside = file.parent == self.path.resolve().parent or any(map(file.is_relative_to, _folders(self.path)))
        if relative.is_absolute() or ".." in relative.parts or not is_beside:
            raise FormatError(f"{where}, which is outside the model's folder.")
        if not file.is_file():
            raise FormatError(f"{where}, but {self.path.parent} has no such file.")
        return file


def _folders(path: Path) -> list[Path]:
    """Where a model's data may lie: in its folder, or among the `blobs` of a cache that the model's link leads to."""
    folder = path.parent.resolve()
    stores = [parent for parent in path.resolve().parents[:2] if parent.name == "blobs" and path.is_symlink()]
    # Hugging Face keeps small files with their repository, and large ones in a store for all.
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots" and stores]
    return [folder, *stores, *(root / "blobs" for own in repositories[:1] for root in (own, own.parent))]


def read(given: object) -> Source:
    """From a `ModelProto`, its bytes, a path or a binary file."""
    if isinstance(given, onnx.ModelProto):
        return _checked(Source(given, None), "The model")
    if isinstance(given, bytes | bytearray | memoryview):
        return _parsed(bytes(given), None)
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser().absolute()
        return _parsed(path.read_bytes(), path)
    if hasattr(given, "read"):
        name = getattr(given, "name", None)
        return _parsed(given.read(), Path(name).absolute() if isinstance(name, str) else None)
    raise DefinitionError(f"Expected an ONNX model, its path or its bytes, not {type(given).__name__}.")


def _parsed(content: bytes, path: Path | None) -> Source:
    what = str(path or "The data")
    if content[:40].startswith(b"version https://git-lfs"):
        raise FormatError(f"{what} is a Git LFS pointer, and not the model itself. Fetch it with `git lfs pull`.")
    form = path and onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    try:
        text = content if form in (None, "protobuf") else content.decode("utf-8-sig")
        model = onnx.load_model_from_string(text, form or "protobuf")
    except Exception as error:  # each form's parser has errors of its own
        raise FormatError(f"{what} is not an ONNX model, or is damaged or cut short: {error}") from None
    return _checked(Source(model, path), what)


def _checked(source: Source, what: str) -> Source:
    """A file that is cut between two fields still parses."""
    model = source.model
    for part, is_present in (
        ("graph", model.HasField("graph")),
        ("outputs", model.graph.output),
        ("opset", model.opset_import),
    ):
        if not is_present:
            raise FormatError(f"{what} is not an ONNX model, or is damaged or cut short: it has no {part}.")
    return source
