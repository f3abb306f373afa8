"""Stands in for PyObjC's core."""

import contextlib
import threading

pools = threading.local()


@contextlib.contextmanager
def autorelease_pool():
    pools.depth = getattr(pools, "depth", 0) + 1
    try:
        yield
    finally:
        pools.depth -= 1
