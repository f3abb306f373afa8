"""A target's options: their names and types, and their spelling in a string."""

from __future__ import annotations

import json
import operator
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from kernelgen.errors import ArgumentError


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a string")
    return value


def _arch(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"sm_\d{2,3}[a-z]?", value):
        raise ValueError("an architecture such as sm_80")
    return value


def _flag(value: object) -> bool:
    spelling = str(value).lower()
    if spelling not in ("0", "1", "false", "true"):
        raise ValueError("0 or 1")
    return spelling in ("1", "true")


def _at_least(least: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = least - 1
        if number < least or isinstance(value, bool):
            raise ValueError(f"a whole number of at least {least}")
        return number

    return read


_count, _positive = _at_least(0), _at_least(1)


def _items(value: object) -> tuple[Any, ...]:
    if isinstance(value, str):
        return tuple(filter(None, value.split(",")))
    if not isinstance(value, list | tuple):
        raise ValueError("a list")
    return tuple(value)


def _names(value: object) -> tuple[str, ...]:
    return tuple(map(_text, _items(value)))


def _extents(value: object) -> tuple[int, ...]:
    if len(_items(value)) != 3:
        raise ValueError("three numbers, for x, y and z")
    return tuple(map(_positive, _items(value)))


_READERS: dict[str, Callable[[Any], Any]] = {
    "arch": _arch,
    **dict.fromkeys(("device", "device_name", "model", "tag", "mcpu", "mtriple", "mabi", "mfloat-abi"), _text),
    **dict.fromkeys(("keys", "libs", "mattr"), _names),
    **dict.fromkeys(("max_block_size", "max_grid_size"), _extents),
    **dict.fromkeys(("from_device", "max_push_constants_size", "opt-level"), _count),
    **dict.fromkeys(("max_shared_memory_per_block", "max_dynamic_shared_memory_per_block"), _count),
    **dict.fromkeys(
        (
            *(f"l{level}_cache_size_bytes" for level in (1, 2, 3)),
            "matrix_depth",
            "max_buffers",
            "max_num_threads",
            "max_threads_per_block",
            "max_local_memory_per_thread",
            "max_local_memory_per_block",
            "max_parameter_bytes",
            "max_vector_lanes",
            "num-cores",
            "registers_per_block",
            "thread_warp_size",
            "vector_bytes",
        ),
        _positive,
    ),
}


def split(text: str) -> dict[str, Any]:
    """The fields of "cuda -arch=sm_90", or of a JSON object. Their values are not yet checked."""
    try:
        if text.lstrip().startswith("{"):
            return dict(json.loads(text))
        kind, *words = shlex.split(text) or [""]
    except ValueError as error:
        raise ArgumentError(f"The target {text!r} cannot be read: {error}.") from None
    fields: dict[str, Any] = {"kind": kind}
    for word in words:
        name, has_value, value = word.lstrip("-").partition("=")
        if not word.startswith("-"):
            raise ArgumentError(f"In the target {text!r}, {word!r} is not an option. Write options as -name=value.")
        if name in fields:
            raise ArgumentError(f"The target {text!r} gives -{name} twice.")
        fields[name] = value if has_value else True
    return fields


def check(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The options with values of their proper types, in order of name."""
    options = {}
    for name, value in fields.items():
        read = _flag if str(name).startswith("supports_") else _READERS.get(name)
        if read is None:
            known = ", ".join(sorted(_READERS))
            raise ArgumentError(f"-{name} is not a target option. The options are {known}, and supports_<feature>.")
        try:
            options[name] = read(value)
        except ValueError as expected:
            raise ArgumentError(f"The target option -{name} needs {expected}, not {value!r}.") from None
    # The classic API has two names for this limit.
    if (limit := options.pop("max_threads_per_block", None)) is not None:
        options["max_num_threads"] = min(limit, options.get("max_num_threads", limit))
    return dict(sorted(options.items()))


def spell(name: str, value: object) -> str:
    if isinstance(value, tuple):
        value = ",".join(map(str, value))
    return f"-{name}={shlex.quote(str(int(value) if isinstance(value, bool) else value))}"
