"""`kernelgen cache`."""

from __future__ import annotations

from argparse import Namespace

from kernelgen._core.cache import MAX_DISK_BYTES, cache_folder, stored_files
from kernelgen._tools.cli.outcome import Report, in_bytes


def execute(options: Namespace) -> Report:
    folder = str(cache_folder())
    if options.action == "path":
        return Report({"folder": folder}, folder)
    files = stored_files()
    size = sum(status.st_size for status in files.values())
    data = {"folder": folder, "entries": len(files), "bytes": size}
    amount = f"{len(files):,} {'entry' if len(files) == 1 else 'entries'}, {in_bytes(size)}"
    if options.action == "info":
        return Report(
            data | {"limit_bytes": MAX_DISK_BYTES}, f"{folder}: {amount} of at most {in_bytes(MAX_DISK_BYTES)}"
        )
    for path in files:
        path.unlink(missing_ok=True)
    return Report(data, f"Removed {amount}, from {folder}")
