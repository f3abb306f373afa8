"""Named arrays: their conversion to an input's type, and their stored form.

That form is the arrays' little-endian bytes, each at a multiple of 128, sealed like an exported library.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kernelgen._compiler.export import container
from kernelgen._compiler.export.weights import join_arrays, split_arrays
from kernelgen._core.dtype import parse_dtype
from kernelgen._core.files import PathLike, path_of, read_file, write_file
from kernelgen._core.ir.serialize import MALFORMED
from kernelgen._runtime.devices.ndarray import HostArray, NDArray, array
from kernelgen.errors import ArgumentError, DefinitionError, FormatError
from kernelgen.graph._ir.expr import host_array


def converted(values: HostArray, dtype: str, what: str) -> HostArray:
    """Any numbers are rounded to floats, but a whole type takes only values that it holds exactly."""
    wanted = parse_dtype(dtype)
    with np.errstate(invalid="ignore"):
        result = values.astype(wanted.numpy(), copy=False)
    if not wanted.is_float and result is not values and not np.array_equal(result, values):
        raise ArgumentError(f"{what} has the dtype {dtype}, which cannot hold these {values.dtype} values.")
    return result


def checksum(values: HostArray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def save_param_dict(params: Mapping[str, Any], path: PathLike | None = None) -> bytes:
    """Named arrays as bytes, which are also written to `path`, atomically, if there is one."""
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise ArgumentError("save_param_dict takes a dict of arrays by name.")
    arrays = {name: host_array(value, f"The parameter {name!r}") for name, value in params.items()}
    rows = [[name, str(values.dtype), values.shape] for name, values in arrays.items()]
    stored = container.seal(b"".join(join_arrays(arrays.values())), {"parameters": rows})
    if path is not None:
        write_file(path_of(path), stored)
    return stored


def load_param_dict(source: bytes | bytearray | memoryview | PathLike) -> dict[str, NDArray]:
    """The arrays that `save_param_dict` stored, from its bytes or its file. Nothing in them is ever run."""
    if not isinstance(source, bytes | bytearray | memoryview | str | os.PathLike):
        raise ArgumentError(f"Parameters are loaded from bytes or from a path, not from a {type(source).__name__}.")
    path = Path(source if isinstance(source, str | os.PathLike) else "The parameters' data")
    stored = read_file(path) if isinstance(source, str | os.PathLike) else bytes(source)
    body, manifest = container.unseal(stored, path, "save_param_dict")
    try:
        rows = manifest["parameters"]
        arrays = split_arrays(body, [(parse_dtype(dtype), tuple(shape)) for _, dtype, shape in rows])
        return {name: array(values) for (name, _, _), values in zip(rows, arrays, strict=True)}
    except (DefinitionError, *MALFORMED):
        raise FormatError(f"{path} is not from save_param_dict.") from None
