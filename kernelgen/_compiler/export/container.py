"""The file format: a body, which is a shared library, an object or source, and then one line.

    // kernelgen <manifest> <checksum> format <version>

The manifest is JSON, compressed with zlib and in base64. The checksum is the SHA-256 of all that is
before it. Loaders and linkers ignore the line, and to a C compiler it is a comment. Every later format
keeps the line's last two words.
"""

from __future__ import annotations

import base64
import hashlib
import json
import re
import zlib
from pathlib import Path
from typing import Any

from kernelgen.errors import FormatError

FORMAT_VERSION = 1

_OPENING = b"\n// kernelgen "
_ENDING = re.compile(rb" format (\d{1,9})\n\Z")


def seal(body: bytes | memoryview, manifest: dict[str, Any]) -> bytes:
    text = base64.b64encode(zlib.compress(json.dumps(manifest, separators=(",", ":")).encode()))
    covered = b"".join([body, _OPENING, text])
    return covered + f" {hashlib.sha256(covered).hexdigest()} format {FORMAT_VERSION}\n".encode()


def is_sealed(contents: bytes) -> bool:
    return _ENDING.search(contents[-32:]) is not None


def unseal(contents: bytes, path: Path, writer: str = "export_library") -> tuple[memoryview, dict[str, Any]]:
    """The body, which is not copied, and the manifest."""
    if not (ending := _ENDING.search(contents[-32:])):
        if _OPENING in contents:
            raise FormatError(f"{path} is truncated. Copy or export it again.")
        raise FormatError(f"{path} is not from {writer}, or has been truncated or stripped since.")
    if (version := int(ending[1])) != FORMAT_VERSION:
        raise FormatError(
            f"{path} has the format version {version}, and this kernelgen reads version {FORMAT_VERSION}. "
            "Install a newer kernelgen, or export it again with this one."
        )
    last = len(contents) - len(ending[0])
    end = max(contents.rfind(b" ", 0, last), 0)
    start, covered = contents.rfind(_OPENING, 0, end), memoryview(contents)[:end]
    try:
        if contents[end + 1 : last] == hashlib.sha256(covered).hexdigest().encode():
            manifest = zlib.decompress(base64.b64decode(covered[start + len(_OPENING) :]))
            return covered[:start], dict(json.loads(manifest))
    except (TypeError, ValueError, zlib.error):
        pass
    raise FormatError(f"{path} is damaged: its contents do not match its checksum. Copy or export it again.")
