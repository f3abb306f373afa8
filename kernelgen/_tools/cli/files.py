"""Paths, and NumPy's files. Nothing is ever unpickled."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from kernelgen._core.files import write_file
from kernelgen._runtime.devices.ndarray import HostArray
from kernelgen.errors import ArgumentError, FormatError

_NPY, _ZIP = b"\x93NUMPY", b"PK"
_REMEDY = "Save arrays with numpy.save or numpy.savez."


def typed_path(text: str) -> Path:
    """A shell leaves ~ alone after =, and spaces or quotes come along when a path is pasted."""
    return Path(text if os.path.lexists(text) else os.path.expanduser(text.strip().strip("\"'")))


def input_path(text: str) -> Path:
    if (path := typed_path(text)).is_dir():
        raise ArgumentError(f"{path} is a folder, and not a file.")
    if not path.exists():
        raise ArgumentError(f"There is no file {path}.")
    return path


def output_path(text: str, suffixes: Collection[str] = (), inputs: Collection[Path] = ()) -> Path:
    """Checks before the work what would fail after it. A link is followed, so that it stays a link."""
    path = typed_path(text)
    path = Path(os.path.realpath(path)) if path.is_symlink() else path
    if path.exists() and not path.is_file():
        raise ArgumentError(f"{path} is {'a folder' if path.is_dir() else 'not a plain file'}. Name a file to write.")
    if path.exists() and any(map(path.samefile, inputs)):
        raise ArgumentError(f"{path} is an input, and would be lost. Name another file to write.")
    if suffixes and suffix_of(path) not in suffixes:
        raise ArgumentError(f"The suffix of {path} says what to write, and must be one of {', '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise ArgumentError(f"{path} cannot be written: there is no folder {path.parent}.")
    if not os.access(path.parent, os.W_OK):
        raise ArgumentError(f"{path} cannot be written: its folder is read-only.")
    return path


def suffix_of(path: Path) -> str:
    """Less a library's version, as in libnet.so.1."""
    return next((suffix.lower() for suffix in reversed(path.suffixes) if not suffix[1:].isdigit()), "")


def read_arrays(path: Path) -> HostArray | dict[str, HostArray]:
    """The contents say which kind of file it is, whatever its suffix."""
    with path.open("rb") as file:
        if not (opening := file.peek(64)).startswith((_NPY, _ZIP)):
            raise FormatError(f"{path} {_what_it_is(opening)}. {_REMEDY}")
        try:
            loaded = np.load(file if file.seekable() else io.BytesIO(file.read()), allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return _numeric(loaded, str(path))
            with loaded:
                if any(name.endswith("/data.pkl") for name in loaded.files):
                    raise FormatError(f"{path} is a pickle from torch.save, and kernelgen never loads one. {_REMEDY}")
                # A Mac's archiver adds files of its own.
                names = [name for name in loaded.files if not name.startswith("__MACOSX/")]
                return {name: _numeric(loaded[name], f"{name!r} in {path}") for name in names}
        except FormatError:
            raise
        except Exception as error:  # zip, zlib and the header's parser each have their own
            if "allow_pickle" in str(error):
                raise FormatError(
                    f"{path} holds Python objects, which need a pickle, and kernelgen never loads one. "
                    "Save each array by itself: numpy.savez(path, name=array, ...)."
                ) from None
            raise FormatError(f"{path} is damaged or cut short: {error}") from None


def _what_it_is(opening: bytes) -> str:
    if opening.startswith(b"\x80"):
        return "is a pickle, and kernelgen never loads one"
    if opening.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer"
    return "is not a .npy or .npz file" if opening else "is empty"


def _numeric(array: object, what: str) -> HostArray:
    if not isinstance(array, np.ndarray):
        raise FormatError(f"{what} is not an array. {_REMEDY}")
    if array.dtype.kind not in "biufc":
        remedy = " NumPy does not record bfloat16: save it as float32." if array.dtype.str == "|V2" else ""
        raise FormatError(f"{what} has the dtype {array.dtype}, and not booleans, integers or floats.{remedy}")
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def write_arrays(path: Path, arrays: Mapping[str, HostArray]) -> None:
    """NumPy's files cannot name bfloat16, so it is stored as float32."""
    stored = io.BytesIO()
    plain = {name: each if each.dtype.kind in "biufc" else each.astype(np.float32) for name, each in arrays.items()}
    if suffix_of(path) == ".npy":
        [only] = plain.values()
        np.save(stored, only, allow_pickle=False)
    else:
        # numpy.savez would take an output named "file" for its own parameter.
        with zipfile.ZipFile(stored, "w") as archive:
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    write_file(path, stored.getvalue())
