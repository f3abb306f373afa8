"""A node of 16-bit floats is rounded once, however many operators it is made of."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence

from kernelgen import ops
from kernelgen.errors import FormatError
from kernelgen.graph._ir.expr import Call
from kernelgen.graph._ir.layers import is_call
from kernelgen.graph._onnx.values import Value
from kernelgen.graph._passes.precision import PRODUCTS, summed_wide

# The 16-bit results that the innermost node has computed so far.
_steps: contextvars.ContextVar[list[Value] | None] = contextvars.ContextVar("kernelgen_steps", default=None)


def is_narrow(value: Value) -> bool:
    return getattr(value, "dtype", None) in ("float16", "bfloat16")


def note_rounding(*values: Value) -> None:
    if (steps := _steps.get()) is not None:
        steps.extend(filter(is_narrow, values))


def rounded_once(
    convert: Callable[[Sequence[Value]], Sequence[Value]], inputs: Sequence[Value], cast: Callable[[Value, str], Value]
) -> Sequence[Value]:
    """A conversion that rounds a value on the way is done again in float32. The first gives the results' types."""
    narrow = [x.dtype for x in inputs if is_narrow(x)]

    def widely() -> Sequence[Value]:
        return convert([cast(x, "float32") if is_narrow(x) else x for x in inputs])

    token = _steps.set(steps := list[Value]())
    try:
        results = convert(inputs)
    except FormatError:  # some of the specification's bodies have constants that suit only float32
        if not narrow:
            raise
        results = [cast(x, narrow[0]) if getattr(x, "dtype", None) == "float32" else x for x in widely()]
    else:
        if narrow and not set(map(id, steps)) <= set(map(id, results)):
            pairs = zip(results, widely(), strict=True)
            results = [cast(new, old.dtype) if is_narrow(old) else new for old, new in pairs]
    finally:
        _steps.reset(token)
    note_rounding(*results if steps else ())
    return results


def with_narrow_factors(call: Call) -> Call:
    """A product of widened operands reads them as they were, which is as exact, and takes half the memory."""
    if not is_call(call, *PRODUCTS) or not all(is_call(x, ops.astype) and x.dtype == "float32" for x in call.args):
        return call
    factors = [widened._operands[0] for widened in call.args]
    is_alike = all(is_narrow(factor) and factor.dtype == factors[0].dtype for factor in factors)
    return summed_wide(call._with(factors)) if is_alike else call
