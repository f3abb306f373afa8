"""The operands of a contraction, as in `C[m, n] = sum(X[m, k] * Y[k, n])`, whatever arithmetic surrounds them.

An operand is a largest part of the term that reads memory, and does not depend on both a row and a column. `pack`
stores one at a time, `as_matmul` all of them, and the rules of every device choose their tiles from them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass

from kernelgen._core.arith.facts import compares_indices
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.dtype import DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Extern, Fault, Load, Op, is_op
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.walk import always_evaluated, loads, mentions, postorder, variables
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

    combiner = reduction.combiner
    is_sum = not term.dtype.is_bool and combiner.results[0] is make.op("add", combiner.left[0], combiner.right[0])
    is_product = is_op(term, "mul") and set(term.args) == {each.value for each in operands}
    left = tuple(each for each in operands if not each.uses(*columns))
    return Operands(
        left, tuple(each for each in operands if each not in left), term.dtype, is_sum and is_product, obstacle
    )
