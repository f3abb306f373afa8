"""Tuning logs: JSON Lines, with a record for each trial and one for each final choice."""

from __future__ import annotations

import codecs
import contextlib
import functools
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kernelgen._auto.logs.task import Key
from kernelgen._core.files import PathLike, reporting
from kernelgen._core.origin import user_origin
from kernelgen.errors import ArgumentError, FormatError

FORMAT = 1

# Where a record starts in the middle of a line: after a torn one, or where logs were joined.
_OPENING = re.compile(r'(?=\{\s*"format"\s*:\s*\d+\s*,\s*"kind")')
_PADDING = " \t\0\ufeff\x1a,"


@dataclass(frozen=True)
class Record:
    # "trial", or "choice" for the end of a run.
    kind: str
    key: Key
    name: str
    knobs: Mapping[str, int | str]
    outcome: str = "ok"
    # Digests: of its schedule, of the one that `speedup` is relative to, and of its generated source.
    schedule: str = ""
    baseline: str = ""
    source: str = ""
    seconds: float | None = None
    speedup: float | None = None
    # Of a choice: the schedule, unless it is the default, a template's or holds code; and the digests of the losers.
    trace: Mapping[str, Any] | None = None
    rivals: Sequence[str] = ()
    date: str = field(default_factory=lambda: _in_utc(datetime.now(UTC)))

    def to_line(self) -> str:
        rest = {name: value for name, value in vars(self).items() if name != "key" and value not in (None, (), "")}
        return json.dumps({"format": FORMAT, "kind": self.kind, **self.key._asdict(), **rest}, separators=(",", ":"))


class Log:
    """The records in a file when it is first asked for them. One that is missing has none."""

    def __init__(self, path: PathLike) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"log= takes the path of a file, not {path!r}.")
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self._origin, self._said = user_origin(f"log={str(self.path)!r}"), set[str]()

    def records_of(self, definition: str) -> list[Record]:
        """Oldest first."""
        return self._by_definition.get(definition, [])

    @functools.cached_property
    def records(self) -> list[Record]:
        stored = b""
        with reporting(f"The log {self.path} cannot be read"), contextlib.suppress(FileNotFoundError):
            stored = self.path.read_bytes()
        if stored.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise FormatError(f"{self.path} is UTF-16 text, and a tuning log is UTF-8. Save it as UTF-8.")
        records, skipped = {}, list[str]()
        has_objects = has_text = False
        for number, text in _pieces(stored.decode("utf-8-sig", errors="replace")):
            try:
                fields = json.loads(text)
                has_objects |= isinstance(fields, dict)
                record = _record(fields)
                records[record.to_line()] = record
            except (ValueError, RecursionError) as error:
                has_text |= not text.startswith("{")
                if not _is_torn(text, error):
                    skipped.append(f"line {number} {'is not JSON' if type(error) is not _RecordError else error}")
        if has_text and not has_objects:
            raise FormatError(f"{self.path} is not a tuning log, which has a JSON object on each line: {skipped[0]}.")
        if skipped:
            self.warn(f"{len(skipped)} of its records cannot be used, and are skipped: {skipped[0]}.")
        return sorted(records.values(), key=lambda record: record.date)

    def warn(self, problem: str) -> None:
        if problem not in self._said:
            self._said.add(problem)
            self._origin.warn(problem)

    @functools.cached_property
    def _by_definition(self) -> dict[str, list[Record]]:
        grouped = defaultdict[str, list[Record]](list)
        for record in self.records:
            grouped[record.key.definition].append(record)
        return grouped


def standing_choices(records: Sequence[Record]) -> list[Record]:
    """The choices that no later run has overturned, the fastest first."""
    standing, beaten = [], set[str]()
    for record in reversed(records):
        if record.kind == "choice" and record.schedule not in beaten:
            standing.append(record)
            beaten.update(record.rivals, [record.schedule])
    return sorted(standing, key=lambda record: -(record.speedup or 1))


def _in_utc(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds")


class _RecordError(ValueError):
    pass


def _pieces(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        yield from ((number, text) for piece in _OPENING.split(line) if (text := piece.strip(_PADDING)))


def _is_torn(text: str, error: Exception) -> bool:
    """Whether a record was cut short, as a kill leaves it."""
    if not isinstance(error, json.JSONDecodeError) or not text.startswith("{"):
        return False
    rest = text[error.pos :]
    return error.msg.startswith("Unterminated string") or (len(rest) < len("false") and "}" not in rest)


def _record(fields: Any) -> Record:
    if not isinstance(fields, dict) or fields.get("format") is None:
        raise _RecordError("is not one of kernelgen's")
    if fields["format"] != FORMAT:
        raise _RecordError(f"has the format {fields['format']!r}, and this kernelgen reads format {FORMAT}")

    def read(name: str, kind: Any, default: Any = ...) -> Any:
        value = fields.get(name)
        if value is None and default is not ...:
            return default
        if not isinstance(value, kind) or (isinstance(value, int | float) and not 0 < value < math.inf):
            raise _RecordError(f"has no valid {name}")
        return value.strip() if isinstance(value, str) else value

    kind, outcome = read("kind", str).lower(), read("outcome", str).lower()
    knobs = {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in read("knobs", dict).items()}
    if kind not in ("trial", "choice") or not all(isinstance(value, int | str) for value in knobs.values()):
        raise _RecordError("has no valid kind or knobs")
    key = Key(read("definition", str), read("shapes", str, ""), read("target", str), read("device", str))
    texts = {name: read(name, str, "") for name in ("name", "schedule", "source", "baseline", "date")}
    with contextlib.suppress(ValueError, OverflowError):  # records are ordered by this text
        texts["date"] = _in_utc(datetime.fromisoformat(texts["date"]))
    times = {name: read(name, int | float, ... if outcome == "ok" else None) for name in ("seconds", "speedup")}
    trace, rivals = read("trace", dict, None), tuple(map(str, read("rivals", list, ())))
    return Record(kind, key, knobs=knobs, outcome=outcome, trace=trace, rivals=rivals, **texts, **times)
