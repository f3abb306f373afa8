"""The values on a command line: shapes, files of arrays, numbers and strings."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelgen._core.dtype import parse_dtype
from kernelgen._runtime.devices.ndarray import HostArray
from kernelgen._tools.cli.files import input_path, read_arrays
from kernelgen.errors import ArgumentError, DefinitionError, KernelgenWarning

_TYPICAL_SIZE = 128
_WORDS = {"true": True, "false": False, "none": None}
_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "long": "int64"}
_SHORT_DTYPES = {"f": "float", "fp": "float", "bf": "bfloat", "i": "int", "u": "uint"}
_SIZE = re.compile(r"\d+|[^\W\d]\w*|-1|\?")


class Shape(NamedTuple):
    """Stands for an array. A size that is text is symbolic, and has no name if that is empty."""

    sizes: tuple[int | str, ...]
    dtype: str | None

    def example(self, typical: Mapping[str, int], is_read: bool, dtype: str = "float32") -> HostArray:
        """Random floats, or else zeros, which are in range as indices and take no memory until they are read."""
        shape = [typical.get(size, _TYPICAL_SIZE) if isinstance(size, str) else size for size in self.sizes]
        element = parse_dtype(self.dtype or dtype)
        try:
            if is_read and element.is_float:
                return np.asarray(np.random.default_rng(shape).random(shape, np.float32), element.numpy())
            return np.zeros(shape, element.numpy())
        except (MemoryError, ValueError):
            raise ArgumentError(f"An array of shape {tuple(shape)} is too large for this machine.") from None


class Given(NamedTuple):
    name: str | None
    value: Any
    file: Path | None = None
    # Whether its name is that in a .npz file, which may hold more than is needed.
    is_from_archive: bool = False


def parse_values(words: Sequence[str]) -> list[Given]:
    given = [each for word in words for each in _parse(word)]
    names = [each.name for each in given if each.name is not None]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ArgumentError(f"{repeated!r} is given twice.")
    return given


def assign(given: Sequence[Given], names: Sequence[str], others: Sequence[str] = ()) -> dict[str, Any]:
    """Values by name. Those without one go to the `names` that are left, in order. `others` go only by name."""
    if len(given) == len(names) == 1 and given[0].is_from_archive and given[0].name not in others:
        return {names[0]: given[0].value}
    listed, found = ", ".join(map(repr, names)) or "none", {}
    for each in given:
        if each.name in (*names, *others):
            found[str(each.name)] = each.value
        elif each.is_from_archive:
            warnings.warn(f"{each.name!r} in {each.file} is not an input, and is left out.", KernelgenWarning, 1)
        elif each.name is not None:
            close = difflib.get_close_matches(each.name, [*names, *others], 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ArgumentError(f"There is no input {each.name!r}. The inputs are {listed}.{hint}")
    unnamed, left = [each.value for each in given if each.name is None], [n for n in names if n not in found]
    if len(unnamed) > len(left):
        raise ArgumentError(f"There are {len(unnamed) - len(left)} values too many. The inputs are {listed}.")
    return found | dict(zip(left, unnamed, strict=False))


def _parse(word: str) -> Iterator[Given]:
    before, has_name, after = word.partition("=")
    name, text = (before.strip(), after) if has_name and not os.path.lexists(word) else (None, word)
    value = _literal(text.strip())
    is_file = isinstance(value, str) and (value.lower().endswith((".npy", ".npz")) or re.search(r"[./\\]", value))
    if not is_file:
        yield Given(name, value)
    elif not isinstance(arrays := read_arrays(path := input_path(text)), dict):
        yield Given(name, arrays, path)
    elif name is None:
        # numpy.savez calls an array that has no name arr_0, and so on.
        for key, array in arrays.items():
            yield Given(None, array, path) if re.fullmatch(r"arr_\d+", key) else Given(key, array, path, True)
    elif name in arrays or len(arrays) == 1:
        yield Given(name, arrays.get(name, next(iter(arrays.values()))), path)
    else:
        raise ArgumentError(f"{path} has no array {name!r}. It has {', '.join(map(repr, arrays)) or 'none'}.")


def _literal(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return _shape(text) or text


def _shape(text: str) -> Shape | None:
    found = re.fullmatch(r"(\w*) *[\[(](.*)[\])](?: *: *(\w+))?", text)
    is_plainly_one = bool(found)
    if found:
        dtype, listed = found[1] or found[3], found[2]
    else:
        listed, _, dtype = text.partition(":")
    is_crossed = "," not in listed and re.search(r"\d", listed)
    sizes = [size.strip() for size in re.split("[xX*\N{MULTIPLICATION SIGN}]" if is_crossed else ",", listed)]
    sizes = sizes if sizes[-1] or is_crossed else sizes[:-1]
    is_plainly_one |= any(map(str.isdecimal, sizes)) and bool(dtype or len(sizes) > 1 or "," in listed)
    if not is_plainly_one or re.search(r"\.np[yz]$|[/\\]", text, re.IGNORECASE):
        return None
    if not all(map(_SIZE.fullmatch, sizes)):
        raise ArgumentError(f"{text!r} is not a shape. Write one as in 64x64, 1024:int32 or 'float16[n,128]'.")
    parsed = tuple(int(size) if size.isdecimal() else "" if size in ("-1", "?") else size for size in sizes)
    return Shape(parsed, _dtype(dtype.strip().lower(), text) if dtype else None)


def _dtype(name: str, text: str) -> str:
    stem = name.rstrip("0123456789")
    try:
        return str(parse_dtype(_DTYPES.get(name) or _SHORT_DTYPES.get(stem, stem) + name[len(stem) :]))
    except DefinitionError:
        raise ArgumentError(f"In {text!r}, {name!r} is not a dtype such as float32, float16, int64 or bool.") from None
