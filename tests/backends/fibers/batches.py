"""Checks many sources in one run of a real compiler, whose start costs more than a kernel does."""

import os
import re

SIZE = 150


class Batches:
    def __init__(self):
        self._tests = {}

    def add(self, source):
        self._tests.setdefault(source, re.sub(r"[^\w/.:\[\]-]", "_", os.environ.get("PYTEST_CURRENT_TEST", "")))

    def __iter__(self):
        """In a batch each source has a namespace, names of its own for what has C's linkage, and its test's name."""
        parts = []
        for number, (source, test) in enumerate(self._tests.items()):
            source = re.sub(r"(kernel void \w+)\(", rf"\1_{number}(", source.replace('extern "C" ', 'extern "C++" '))
            parts.append(f'namespace source_{number} {{\n#line 1 "{test}"\n{source}\n}}\n')
        return iter(["".join(parts[start : start + SIZE]) for start in range(0, len(parts), SIZE)])
