"""Constructors that fold constants. Operands must already have matching types."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from kernelgen._core.dtype import BOOL, FLOAT32, INDEX, DType, Number
from kernelgen._core.ir.expr import Const, Expr, Op, is_op
from kernelgen._core.ir.operations import COMPARISONS, EXACT_OPERATIONS, PARTS
from kernelgen.errors import DefinitionError

TRUE: Expr = Const(True, BOOL)
FALSE: Expr = Const(False, BOOL)
ZERO: Expr = Const(0, INDEX)
ONE: Expr = Const(1, INDEX)

# Python's integers are unbounded, as `index` is.
ON_INDICES: dict[str, Callable[..., Number]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)},
    "floordiv": lambda a, b: a // b if b else 0,
    "floormod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
}


def index(value: int | Expr) -> Expr:
    return value if isinstance(value, Expr) else _index_constant(value)


@functools.lru_cache(maxsize=4096)
def _index_constant(value: int) -> Expr:
    return Const(value, INDEX)


def constant(value: Number, dtype: DType) -> Expr:
    if dtype.is_complex:
        return pair(constant(value.real, dtype.part), constant(value.imag, dtype.part))
    return index(int(value)) if dtype == INDEX else broadcast(Const(value, dtype.scalar), dtype.lanes)


def op(name: str, *args: Expr | Number) -> Expr:
    """An operation from `operations.MEANINGS`. A Python number takes the first expression's type."""
    first, last = args[0], args[-1]
    dtype = first.dtype if isinstance(first, Expr) else last.dtype if isinstance(last, Expr) else INDEX
    operands = [arg if isinstance(arg, Expr) else constant(arg, dtype) for arg in args]
    if dtype.is_complex:
        return _on_pairs(name, *(part for operand in operands for part in parts(operand)))
    result = BOOL.with_lanes(dtype.lanes) if name in COMPARISONS else dtype
    return _folded(name, result, operands) or Op(name, result, *operands)


def pair(real: Expr, imag: Expr) -> Expr:
    """A complex number, from two floats of one type."""
    return fold(Op("complex", real.dtype.as_complex, real, imag))


def parts(value: Expr) -> Sequence[Expr]:
    return [fold(Op(name, value.dtype.part, value)) for name in PARTS]


def _on_pairs(name: str, a: Expr, b: Expr, *other: Expr) -> Expr:
    c, d = other or (a, b)
    match name:
        case "add" | "sub":
            return pair(op(name, a, c), op(name, b, d))
        case "real" | "imag":
            return a if name == "real" else b
        case "neg":
            return pair(op(name, a), op(name, b))
        case "mul":
            return pair(op("sub", op(name, a, c), op(name, b, d)), op("add", op(name, a, d), op(name, b, c)))
        case "eq" | "ne":
            return op("and" if name == "eq" else "or", op(name, a, c), op(name, b, d))
    lack = "no order" if name in (*COMPARISONS, "min", "max") else f"no operation `{name}`"
    raise DefinitionError(f"Complex numbers have {lack}. Use their .real, .imag or abs().")


def _cast_pair(value: Expr, dtype: DType) -> Expr:
    if dtype.is_complex:
        given = parts(value) if value.dtype.is_complex else (value, constant(0, dtype.part))
        return pair(*(cast(part, dtype.part) for part in given))
    if dtype.is_bool:
        return op("ne", value, 0)
    raise DefinitionError(f"As {dtype}, a {value.dtype} would lose its imaginary part. Use its .real, .imag or abs().")


def cast(value: Expr, dtype: DType) -> Expr:
    return fold(Op("cast", dtype.with_lanes(value.dtype.lanes), value))


def reinterpret(value: Expr, dtype: DType) -> Expr:
    return fold(Op("reinterpret", dtype, value))


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return fold(Op("select", then.dtype, condition, then, otherwise))


def broadcast(value: Expr, lanes: int) -> Expr:
    return value if value.dtype.lanes == lanes else Op("broadcast", value.dtype.with_lanes(lanes), value)


def ramp(base: Expr, stride: Expr, lanes: int) -> Expr:
    return Op("ramp", base.dtype.with_lanes(lanes), base, stride)


def pack(lanes: Sequence[Expr]) -> Expr:
    if all(value is lanes[0] for value in lanes):
        return broadcast(lanes[0], len(lanes))
    return Op("pack", lanes[0].dtype.with_lanes(len(lanes)), *lanes)


def lane(vector: Expr, position: int) -> Expr:
    if vector.dtype.lanes == 1:
        return vector
    if is_op(vector, "broadcast", "pack"):
        return vector.args[position % len(vector.args)]
    if is_op(vector, "ramp"):
        return op("add", vector.args[0], op("mul", vector.args[1], position))
    return Op("lane", vector.dtype.scalar, vector, index(position))


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(functools.partial(op, "and"), conditions, TRUE)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(functools.partial(op, "or"), conditions, FALSE)


def conjuncts(condition: Expr) -> list[Expr]:
    """The inverse of `all_of`."""
    found, pending = [], [condition]
    while pending:
        node = pending.pop()
        if is_op(node, "and"):
            pending.extend(reversed(node.args))
        elif node is not TRUE:
            found.append(node)
    return found


def in_range(value: Expr, stop: Expr) -> Expr:
    return op("and", op("ge", value, 0), op("lt", value, stop))


def product(factors: Iterable[Expr]) -> Expr:
    return functools.reduce(functools.partial(op, "mul"), factors, ONE)


def ceildiv(a: Expr, b: Expr | int) -> Expr:
    """For a positive `b`."""
    return op("floordiv", op("add", a, op("sub", b, 1)), b)


def flatten(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The row-major position of an element."""
    position: Expr = ZERO
    for coordinate, extent in zip(indices, shape, strict=True):
        position = op("add", op("mul", position, extent), coordinate)
    return position


def unflatten(position: Expr, shape: Sequence[Expr]) -> list[Expr]:
    """The inverse of `flatten`. The first coordinate is left unbounded."""
    coordinates = []
    for extent in reversed(shape[1:]):
        coordinates.append(op("floormod", position, extent))
        position = op("floordiv", position, extent)
    return [position, *reversed(coordinates)][: len(shape)]


def fold(node: Expr) -> Expr:
    """The node, or a simpler one that has the same value whatever its variables hold."""
    return (_folded(node.name, node.dtype, node.args) or node) if isinstance(node, Op) else node


def _folded(name: str, dtype: DType, args: Sequence[Expr]) -> Expr | None:
    first = args[0]
    if name == "select":
        if isinstance(first, Const):
            return args[1] if first.value else args[2]
        return args[1] if args[1] is args[2] else None
    if name in ("cast", "reinterpret") and first.dtype == dtype:
        return first
    if name == "cast" and (dtype.is_complex or first.dtype.is_complex):
        return _cast_pair(first, dtype)
    if name in PARTS:
        if isinstance(first, Const):
            return constant(getattr(first.value, name), dtype)
        return first.args[PARTS.index(name)] if is_op(first, "complex") else None
    if name == "complex":
        is_whole = is_op(first, "real") and is_op(args[1], "imag") and first.args == args[1].args
        return first.args[0] if is_whole else None
    values = [arg.value for arg in args if isinstance(arg, Const)]
    if len(values) == len(args):
        value = _fold_constants(name, first.dtype, dtype, values)
        return None if value is None else constant(value, dtype)
    if name == "cast" and is_op(first, "broadcast"):
        return broadcast(cast(first.args[0], dtype), dtype.lanes)
    if name == "not" and is_op(first, "not"):
        return first.args[0]
    return _drop_identity(name, *args) if values and len(args) == 2 and not first.dtype.is_float else None


def _fold_constants(name: str, source: DType, dtype: DType, values: list[Number]) -> Number | None:
    if name == "cast":
        representable = dtype.is_float or dtype.is_bool or math.isfinite(values[0])
        return values[0] if representable else None
    if source.is_index or (source.is_bool and name in ON_INDICES):
        return ON_INDICES[name](*values) if name in ON_INDICES else None
    if name not in EXACT_OPERATIONS:
        return None
    # float32 has enough bits that rounding its result once more is still exact.
    scalar = (FLOAT32 if source.is_small_float else source).numpy().type
    with np.errstate(all="ignore"):
        result: Number = EXACT_OPERATIONS[name](*map(scalar, values)).item()
    return result


def _drop_identity(name: str, left: Expr, right: Expr) -> Expr | None:
    if isinstance(left, Const):
        if name not in ("add", "mul", "and", "or"):
            return None
        left, right = right, left
    assert isinstance(right, Const)
    match name, int(right.value):
        case ("add" | "sub" | "or", 0) | ("mul" | "floordiv" | "and", 1):
            return left
        case ("mul" | "and", 0) | ("or", 1):
            return right
    return None
