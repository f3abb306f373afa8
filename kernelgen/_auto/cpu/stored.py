"""Which operands of a contraction can be copied, and the shape in which a copy keeps its windows overlapping."""

from __future__ import annotations

from kernelgen._auto.analysis.describe import unclamped
from kernelgen._core.arith.facts import compares_indices
from kernelgen._core.arith.poly import Poly, is_invariant, is_polynomial
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Load
from kernelgen._core.ir.walk import postorder, variables
from kernelgen._language.schedule.operands import Operand, Operands, has_effects
from kernelgen._language.tensor.axis import IterVar
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.expression import PrimExpr


def storable(operands: Operands, definition: Definition) -> tuple[list[Operand], list[Operand]]:
    """Of each side, those that `pack` can store. It is given a tensor, so no two of a side share one."""
    assert definition.reduction is not None
    is_filtered = definition.reduction.where is not make.TRUE
    unsafe = {
        buffer
        for each in (*operands.left, *operands.right)
        if not each.reads or (has_effects([each.value]) and (is_filtered or not each.is_certain))
        for buffer in each.buffers
    }
    sides: tuple[list[Operand], list[Operand]] = [], []
    for side, found in zip(sides, (operands.left, operands.right), strict=True):
        for each in found:
            if each.reads and each.buffers.isdisjoint(unsafe.union(*(other.buffers for other in side))):
                side.append(each)
    return sides


def as_stored(operand: Operand, definition: Definition) -> list[PrimExpr] | None:
    """The dimensions with which `pack` keeps the shape of an operand's tensor. None if no copy is needed or right."""
    if isinstance(operand.value, Load) and unclamped(operand.value) is operand.value:
        return None
    axes: dict[Expr, IterVar] = {axis.var: axis.public for axis in definition.ranges if operand.uses(axis)}
    dimensions: list[PrimExpr] = []
    seen: list[Expr] = []
    sums = {}
    for index in map(Poly.of, map(unclamped, operand.reads[0].args)):
        moving, _ = index.partition(lambda monomial: not all(map(is_invariant, monomial)))
        if len(moving.terms) > 1 and moving.degree == 1 and all(atom in axes for atom in moving.atoms):
            steps = {atom: moving.terms[atom,] for atom in moving.atoms}
            if any(abs(step) == 1 for step in steps.values()) and not any(atom in seen for atom in steps):
                terms = [axes[atom] * step if step != 1 else axes[atom] for atom, step in steps.items()]
                dimensions.append(sum(terms[1:], terms[0]))
                seen += steps
                sums[index] = steps
                continue
        fresh = [var for var in variables(index.expr()) if var in axes and var not in seen]
        dimensions += [axes[var] for var in fresh]
        seen += fresh
    dimensions = [*(axis for var, axis in axes.items() if var not in seen), *dimensions]
    is_exact = all(_only_through(operand.value, steps) and not has_effects([operand.value]) for steps in sums.values())
    return dimensions if is_exact else None


def _only_through(value: Expr, steps: dict[Expr, int]) -> bool:
    """Whether a value depends on some axes only through one sum of them."""
    (first, first_step), *others = steps.items()
    for index in _indices(value):
        poly = Poly.of(index)
        scale = poly.split(first)[0]
        if any(poly.split(var)[0] * first_step != scale * step for var, step in others):
            return False
    return True


def _indices(value: Expr) -> list[Expr]:
    """The whole sums that a value's index arithmetic is made of."""
    found = []
    for node in postorder([value]):
        if compares_indices(node):
            found.append(make.op("sub", *node.args))
        elif not is_polynomial(node):
            found += [arg for arg in node.args if arg.dtype.is_index]
    return found
