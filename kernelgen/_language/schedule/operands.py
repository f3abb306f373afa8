"""The operands of a contraction, as in `C[m, n] = sum(X[m, k] * Y[k, n])`, whatever arithmetic surrounds them.

An operand is a largest part of the term that reads memory, and does not depend on both a row and a column. `pack`
stores one at a time, `as_matmul` all of them, and the rules of every device choose their tiles from them. Where it is a
sum of products, its `NarrowFactor`s also say which narrow types hold them, and so which instructions can multiply them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from kernelgen._core.arith.facts import compares_indices
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.dtype import BFLOAT16, FLOAT16, FLOAT32, INT32, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Extern, Fault, Load, Op, is_op
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.walk import always_evaluated, loads, mentions, postorder, variables
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.definition import Definition


def is_indexing(node: Expr) -> bool:
    """An index, or a comparison of two. It is judged whole, since `y + dy` may be known where `y` is not."""
    return node.dtype.is_index or compares_indices(node)


def has_effects(roots: Iterable[Expr]) -> bool:
    return any(isinstance(node, Fault | Extern) for node in postorder(roots))


def depending(roots: Sequence[Expr], test: Callable[[Expr], bool]) -> set[Expr]:
    """The values that are made from an index which passes a test."""
    found: set[Expr] = set()
    for node in postorder(roots, is_indexing):
        if any(test(arg) if is_indexing(arg) else arg in found for arg in node.args):
            found.add(node)
    return found


def largest_parts(roots: Sequence[Expr], above: Set[Expr]) -> list[Expr]:
    """The largest subexpressions, apart from those `above`, that depend on more than variables."""
    below = (arg for node in postorder(roots, lambda node: node not in above) for arg in node.args)
    return [part for part in dict.fromkeys((*roots, *below)) if part not in above and not part.is_pure]


@dataclass(frozen=True)
class Operand:
    value: Expr
    # False where a condition decides whether a term evaluates it.
    is_certain: bool

    @property
    def narrowest(self) -> Expr:
        """The value, before it is widened for the arithmetic."""
        part = self.value
        while is_op(part, "cast") and not part.args[0].dtype.is_index and part.args[0].dtype.bits < part.dtype.bits:
            part = part.args[0]
        return part

    @property
    def buffers(self) -> set[Buffer]:
        return {load.buffer for load in loads(self.value)}

    @property
    def reads(self) -> list[Load]:
        """Apart from those that give an index. The first depends on the most axes."""
        found = (node for node in postorder([self.value], is_indexing) if isinstance(node, Load))
        return sorted(found, key=lambda load: -len(variables(load)))

    def uses(self, *axes: Axis) -> bool:
        return mentions(self.value, {axis.var for axis in axes})


@dataclass(frozen=True)
class Operands:
    # Those that use no column, and those that use one.
    left: tuple[Operand, ...]
    right: tuple[Operand, ...]
    accumulator: DType
    # Whether it is a sum of one times the other, to which zeros add nothing.
    is_sum_of_products: bool
    # Why the reduction cannot be restated as a product of matrices; empty if it can.
    obstacle: str

    @property
    def narrowest(self) -> tuple[list[Expr], list[Expr]]:
        """What each side's matrices would hold."""
        left, right = (list(dict.fromkeys(each.narrowest for each in side)) for side in (self.left, self.right))
        return left, right


def find_operands(definition: Definition, rows: Sequence[Axis], columns: Sequence[Axis]) -> Operands:
    """For a reduction of one value. Its other axes are a batch."""
    assert definition.reduction is not None
    reduction, [term] = definition.reduction, definition.values
    row_vars, column_vars = {axis.var for axis in rows}, {axis.var for axis in columns}
    mixed = depending([term], lambda index: mentions(index, row_vars))
    mixed &= depending([term], lambda index: mentions(index, column_vars))
    certain = set(always_evaluated([term], lambda node: node.is_pure))
    operands = [Operand(part, part in certain) for part in largest_parts([term], mixed)]

    stray = [node for node in postorder([term]) if node in mixed and not node.is_pure and not isinstance(node, Op)]
    stray += [each.value for each in operands if each.uses(*rows) and each.uses(*columns)]
    unsure = [each.value for each in operands if not each.is_certain or each.value.dtype.is_index]
    is_boxed = definition.domain is make.TRUE and all(map(is_invariant, (*reduction.starts, *reduction.extents)))
    obstacle = ""
    if not is_boxed or not reduction.where.is_pure or mentions(reduction.where, row_vars | column_vars):
        obstacle = "the range that it reduces differs from one element to the next"
    elif stray:
        obstacle = f"{format_expr(stray[0])} depends on both a row and a column"
    elif unsure:
        obstacle = f"a condition on both a row and a column decides whether {format_expr(unsure[0])} is read"

    is_product = is_op(term, "mul") and set(term.args) == {each.value for each in operands}
    left, is_sum = tuple(each for each in operands if not each.uses(*columns)), _is_sum(definition)
    return Operands(
        left, tuple(each for each in operands if each not in left), term.dtype, is_sum and is_product, obstacle
    )


def _is_sum(definition: Definition) -> bool:
    if definition.reduction is None or len(definition.values) > 1 or definition.values[0].dtype.is_bool:
        return False
    combiner = definition.reduction.combiner
    return combiner.results[0] is make.op("add", combiner.left[0], combiner.right[0])


class _Values(NamedTuple):
    """What an expression may give: the ends of an integer's range, or the 16-bit types that hold a float exactly."""

    low: float
    high: float
    floats: frozenset[DType] = frozenset()


@dataclass(frozen=True)
class NarrowFactor(Operand):
    values: _Values

    def offset_in(self, dtype: DType) -> int | None:
        """What must be taken from it for a type to hold it exactly; None if nothing would do."""
        low, high, floats = self.values
        if dtype.is_float or self.value.dtype.is_float:
            return 0 if dtype in floats else None
        offset = 0 if dtype.holds(low, high) else int(low - dtype.limits[0])
        return offset if dtype.holds(low - offset, high - offset) else None


def find_factors(plan: Plan, plans: Sequence[Plan]) -> tuple[NarrowFactor, NarrowFactor] | str:
    """Of a sum of products in 32 bits, or else why the stage is none. It sees through `plans`, producers first."""
    definition = plan.definition
    if definition is None or not _is_sum(definition):
        return "it is not a sum"
    reduction, [term], [output] = definition.reduction, definition.values, definition.outputs
    # A narrower sum wraps to the low bits of an int32's.
    keeps_low_bits = term.dtype.is_integer and output.dtype.is_integer and output.dtype.bits <= term.dtype.bits <= 32
    if term.dtype not in (INT32, FLOAT32) and not (keeps_low_bits and term.dtype.lanes == 1):
        return f"it is a sum in {term.dtype}"
    assert reduction is not None
    is_boxed = all(map(is_invariant, (*reduction.starts, *reduction.extents)))
    if not is_boxed or not reduction.where.is_pure or definition.domain is not make.TRUE:
        return "the range that it reduces differs from one element to the next"
    is_widened = is_op(term, "cast") and term.dtype.is_integer and term.args[0].dtype.is_integer
    product = term.args[0] if is_widened else term
    if not is_op(product, "mul") or has_effects([term]) or (reduction.init and term.dtype.is_float):
        return "its term is not a plain product, or it is a sum of floats with a first value"
    known = _values_behind(plan, plans)
    left, right = (NarrowFactor(arg, True, known[arg]) for arg in product.args)
    if product is not term and not product.dtype.holds(*_combined("mul", left.values, right.values)[:2]):
        return f"its products may wrap in {product.dtype}"
    return left, right


def fitting_types(factors: Sequence[NarrowFactor], dtypes: Sequence[DType]) -> list[tuple[DType, DType]]:
    """The ways to hold two factors in the first two of an instruction's types."""
    orders = dict.fromkeys([(dtypes[0], dtypes[1]), (dtypes[1], dtypes[0])])
    return [pair for pair in orders if all(f.offset_in(t) is not None for f, t in zip(factors, pair, strict=True))]


def _values_behind(plan: Plan, plans: Sequence[Plan]) -> dict[Expr, _Values]:
    needed, behind = set(plan.inputs), [plan]
    for each in reversed(plans[: plans.index(plan)]):
        if each.definition and not each.definition.reduction and not needed.isdisjoint(each.outputs):
            needed.update(each.inputs)
            behind.append(each)
    known: dict[Expr, _Values] = {}
    stored: dict[Buffer, _Values] = {}
    for definition in (each.definition for each in reversed(behind) if each.definition):
        for node in postorder(definition.values):
            known[node] = _values_of(node, known, stored)
        stored.update(
            (output, known[value]) for output, value in zip(definition.outputs, definition.values, strict=True)
        )
    return known


def _values_of(node: Expr, known: dict[Expr, _Values], stored: dict[Buffer, _Values]) -> _Values:
    dtype, small = node.dtype, (FLOAT16, BFLOAT16)
    whole = _Values(*dtype.limits, frozenset({dtype}.intersection(small)))
    if isinstance(node, Load):
        return stored.get(node.buffer, whole)
    if isinstance(node, Const):
        return _Values(node.value, node.value, frozenset(t for t in small if t.convert(node.value) == node.value))
    if not isinstance(node, Op) or dtype.is_small_float or is_indexing(node):
        return whole
    args = node.args[1:] if node.name == "select" else node.args
    if any(arg.dtype.is_float != dtype.is_float or arg.dtype.is_index for arg in args):
        return whole
    found = known[args[0]] if node.name == "cast" else _combined(node.name, known[args[0]], known[args[-1]])
    if dtype.is_float:
        return whole._replace(floats=found.floats)
    return found if dtype.is_integer and dtype.holds(found.low, found.high) else whole


def _combined(name: str, a: _Values, b: _Values) -> _Values:
    if name == "select":
        return _Values(min(a.low, b.low), max(a.high, b.high), a.floats & b.floats)
    if name not in ("add", "sub", "mul", "min", "max"):
        return _Values(-math.inf, math.inf)
    ends = [make.ON_INDICES[name](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return _Values(min(ends), max(ends), a.floats & b.floats if name in ("min", "max") else frozenset())
