"""Caches in memory and on disk. Both are bounded, and neither can make a build fail."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from kernelgen._core.files import replacing

Value = TypeVar("Value")

MAX_DISK_BYTES = 512 << 20
# Changes whenever the layout or the meaning of an entry does.
_FORMAT = b"kernelgen cache 1\n"
_DIGEST_BYTES = hashlib.sha256().digest_size
# Entries are spread over 16 folders, each with its share of the limit, so a write scans only one of them.
_SHARDS = 16
_BLOCK_BYTES = 4096
_OWN_FILE = re.compile(r"[0-9a-f]{64}|\.kernelgen-\w+\.tmp")


class MemoryCache(Generic[Value]):
    """Keeps the values that were used last. It takes no lock, so a fork or an interrupt cannot strand one."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, Value] = OrderedDict()

    def get(self, key: Hashable) -> Value | None:
        try:
            self._values.move_to_end(key)
            return self._values[key]
        except KeyError:
            return None

    def values(self) -> list[Value]:
        return list(self._values.values())

    def put(self, key: Hashable, value: Value) -> Value:
        self._values[key] = value
        while len(self._values) > self._capacity:
            with contextlib.suppress(KeyError):
                self._values.popitem(last=False)
        return value


def cache_folder() -> Path:
    if chosen := os.environ.get("KERNELGEN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    try:
        return platformdirs.user_cache_path("kernelgen", appauthor=False, opinion=False)
    except RuntimeError:  # a user with no home keeps nothing
        return Path(os.devnull, "kernelgen")


class DiskEntry:
    """One file of the cache. `key` must hold everything that its contents depend on."""

    def __init__(self, key: Sequence[str]) -> None:
        self._name = hashlib.sha256(_FORMAT + ascii(list(key)).encode()).hexdigest()
        self._path = cache_folder() / "kernels" / self._name[0] / self._name

    def read(self) -> bytes | None:
        """The contents, or None if the file is missing, unreadable or damaged."""
        try:
            stored = self._path.read_bytes()
        except OSError:
            return None
        contents = stored[len(_FORMAT) + _DIGEST_BYTES :]
        if stored != self._header(contents) + contents:
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)  # eviction goes by this time
        return contents

    def write(self, contents: bytes) -> None:
        """Stores the contents if the disk allows. Other processes see the whole file or none of it."""
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as partial:
                partial.write_bytes(self._header(contents) + contents)
            _evict(self._path.parent)

    def read_or_make(self, make: Callable[[], bytes]) -> bytes:
        if not (contents := self.read()):
            self.write(contents := make())
        return contents

    def _header(self, contents: bytes) -> bytes:
        # The checksum covers the name, so a file that was copied over another is damaged too.
        return _FORMAT + hashlib.sha256(self._name.encode() + contents).digest()


def stored_files() -> dict[Path, os.stat_result]:
    """Every entry, and no file that someone else has put beside them."""
    return _own_files(cache_folder().glob("kernels/[0-9a-f]/*"))


def _own_files(paths: Iterable[Path]) -> dict[Path, os.stat_result]:
    files = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if _OWN_FILE.fullmatch(path.name):
                files[path] = path.stat()
    return files


def _evict(shard: Path) -> None:
    own = _own_files(shard.iterdir())
    files = [(status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path) for path, status in own.items()]
    room = MAX_DISK_BYTES // _SHARDS
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)
