"""How long a program would run. A stage that is attached deep inside another may be recomputed millions of times."""

import collections
import math

from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.program import Repeat
from kernelgen._core.ir.stmt import For, While
from kernelgen._core.ir.walk import variables

_RAGGED_EXTENT = 8
# The simulator takes about as long over this many threads as over one.
_THREADS_AT_ONCE = 500


def count_steps(lowered, sizes):
    """Roughly how many statements run one after another. `sizes` holds the symbolic sizes by name."""

    def value(expr):
        named = {var: sizes[var.name] for var in variables(expr) if var.name in sizes and not var.dtype.is_index}
        return evaluate(expr, collections.defaultdict(int, named)) if expr.is_pure else None

    def trips(stmt):
        ends = (value(stmt.start), value(stmt.stop)) if isinstance(stmt, For | Repeat) else (0, 1)
        return _RAGGED_EXTENT if None in ends or isinstance(stmt, While) else max(ends[1] - ends[0], 1)

    def steps(body):
        return sum(1 + trips(s) * steps((*getattr(s, "body", ()), *getattr(s, "otherwise", ()))) for s in body)

    def launched(step):
        if isinstance(step, Repeat):
            return trips(step) * sum(map(launched, step.steps))
        kernel = program.kernels[step.kernel]
        return steps(kernel.body) * (1 + math.prod(value(axis.extent) for axis in kernel.axes) // _THREADS_AT_ONCE)

    (program,) = lowered._programs
    return sum(map(launched, program.steps))
