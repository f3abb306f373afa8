"""The operands of a contraction: the parts of its term that some axis leaves unchanged, and that `pack` can store."""

from __future__ import annotations

from dataclasses import dataclass

from kernelgen._auto.analysis.describe import Analysis, unclamped
from kernelgen._core.arith.facts import compares_indices
from kernelgen._core.arith.poly import Poly, is_invariant, is_polynomial
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Extern, Fault, Load
from kernelgen._core.ir.walk import always_evaluated, loads, mentions, postorder, variables
from kernelgen._language.schedule.packing import largest_parts
from kernelgen._language.tensor.axis import IterVar
from kernelgen._language.tensor.expression import PrimExpr
from kernelgen._language.tensor.tensor import Tensor, tensor_of


@dataclass(frozen=True, eq=False)
class Operand:
    value: Expr
    # The reader's axes.
    axes: list[IterVar]

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(load.buffer for load in loads(self.value)))

    @property
    def load(self) -> Load:
        """The read that depends on the most axes, apart from those that give an index."""
        values = postorder([self.value], lambda node: node.dtype.is_index)
        return max((node for node in values if isinstance(node, Load)), key=lambda load: len(variables(load)))

    @property
    def tensor(self) -> Tensor:
        """The one to name to `pack`."""
        return tensor_of(self.load.buffer)

    @property
    def is_plain(self) -> bool:
        return isinstance(self.value, Load) and unclamped(self.value) is self.value

    @property
    def may_fail(self) -> bool:
        return any(isinstance(node, Fault | Extern) for node in postorder([self.value]))

    def uses(self, axis: IterVar) -> bool:
        return mentions(self.value, {axis._axis.var})


def operands_of(analysis: Analysis, reader: Tensor, without: IterVar) -> list[Operand]:
    """Those that do not depend on one axis of a reduction whose loops are still its axes. No two share a tensor."""
    definition, op = analysis.simplified(reader), analysis.schedule[reader].op
    assert definition.reduction is not None
    is_certain = definition.reduction.where is make.TRUE
    certain = always_evaluated(definition.values, lambda node: node.is_pure) if is_certain else []
    operands: list[Operand] = []
    for value in largest_parts(definition.values, lambda index: not mentions(index, {without._axis.var})):
        operand = Operand(value, [*op.axis, *op.reduce_axis])
        has_read = any(isinstance(node, Load) for node in postorder([value], lambda node: node.dtype.is_index))
        if not has_read or (operand.may_fail and value not in certain):
            return []
        if all(set(operand.buffers).isdisjoint(other.buffers) for other in operands):
            operands.append(operand)
    return operands


def as_stored(operand: Operand) -> list[PrimExpr] | None:
    """The dimensions with which `pack` keeps the shape of an operand's tensor, so that windows still overlap."""
    axes: dict[Expr, IterVar] = {axis._axis.var: axis for axis in operand.axes if operand.uses(axis)}
    dimensions: list[PrimExpr] = []
    seen: list[Expr] = []
    sums = {}
    for index in map(Poly.of, map(unclamped, operand.load.args)):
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
    if sums and (operand.may_fail or not all(_only_through(operand.value, steps) for steps in sums.values())):
        return None
    return dimensions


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
