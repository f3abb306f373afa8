"""Compares a whole message with what is expected, in which `...` stands for any part of one line.

The message must open with the file and number of the line that the calling test marks with `# blamed`.
"""

import inspect
import re
from pathlib import Path

import pytest

import kernelgen as kg
from kernelgen.errors import KernelgenWarning


def refused(call, *lines, error=kg.ScheduleError):
    return pytest.raises(error, match=_pattern(call, lines))


def warned(call, *lines):
    return pytest.warns(KernelgenWarning, match=_pattern(call, lines))


def _pattern(call, lines):
    test = inspect.currentframe().f_back.f_back
    source, first = inspect.getsourcelines(test)
    (number,) = [number for number, line in enumerate(source, first) if line.rstrip().endswith("# blamed")]
    message = "\n  ".join([f"{Path(test.f_code.co_filename).name}:{number}: {call}", *lines])
    return "^" + ".*".join(map(re.escape, message.split("..."))) + "$"
