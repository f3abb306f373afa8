"""`x[mask]`, whose length depends on data. As long as it can, it stands for all of `x` beside the mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernelgen._core.dtype import DType
from kernelgen._core.ir.expr import Buffer, Expr, Load
from kernelgen._core.ir.walk import rewrite
from kernelgen._language.tensor import promote
from kernelgen._language.tensor.expression import PrimExpr, whole_operation
from kernelgen._language.tensor.producers import Computed, made_by
from kernelgen._language.tensor.tensor import Tensor, buffer_of, make_view, unshared
from kernelgen._language.tensor.whole import Whole, held_type
from kernelgen.ops._call import OpCall
from kernelgen.ops._shapes import expand_dims
from kernelgen.ops._sizes import product, same, shape_of, unflatten

_MOST_STAGES_COMPARED = 12


class Masked(Whole):
    """The elements of `full` that `mask` picks. Its own `axis` stands for as many of theirs as the mask has."""

    def __init__(self, full: Tensor, mask: Tensor, axis: int, is_view: bool = False) -> None:
        """`full` is its memory, which its views share."""
        self.full, self.mask, self.axis = full if is_view else unshared(full), unshared(mask), axis

    @property
    def name(self) -> str:
        return f"{self.full.name}[{self.mask.name}]"

    @property
    def _type(self) -> DType:
        return held_type(self.full)

    @property
    def ndim(self) -> int:
        return self.full.ndim - self.mask.ndim + 1

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._as_tensor().shape

    @property
    def size(self) -> Any:
        others = shape_of(self.full)[: self.axis] + shape_of(self.full)[self.axis + self.mask.ndim :]
        return whole_operation("count_nonzero")(self.mask)[()] * product(others)

    def _as_tensor(self) -> Tensor:
        """The picked elements side by side, whose number is then read back."""
        positions, shape = whole_operation("flatnonzero")(self.mask), shape_of(self.full)
        first, end = self.axis, self.axis + self.mask.ndim

        def element(*i: Any) -> Any:
            return self.full(*i[:first], *unflatten(positions(i[first]), shape[first:end]), *i[first + 1 :])

        picked = OpCall("picked").compute([*shape[:first], *shape_of(positions), *shape[end:]], element)
        return make_view(picked, self.full)

    def _compared(self, name: str, other: object) -> Any:
        return whole_operation(name)(self, other)

    def like(self, full: Tensor) -> Masked:
        """The same elements of a tensor that has the same axes from the mask's on."""
        return Masked(full, self.mask, self.axis + full.ndim - self.full.ndim)

    def beside(self, operand: Any) -> Any:
        """What to broadcast with `full` for an operand of this. None if the operand has a length of its own."""
        after, ours = self.ndim - self.axis - 1, buffer_of(self.mask)
        if isinstance(operand, Masked):
            is_alike = operand.ndim - operand.axis - 1 == after and _agree(ours, buffer_of(operand.mask))
            return operand.full if is_alike else None
        if isinstance(operand, PrimExpr) or promote.number(operand) is not None:
            return operand
        tensor = OpCall(self.name).tensor(operand)
        if (place := tensor.ndim - after - 1) < 0:
            return tensor
        if not same(shape_of(tensor)[place], 1):
            return None
        return expand_dims(tensor[(*[slice(None)] * place, 0, ...)], range(place, place + self.mask.ndim))

    def __getitem__(self, indices: Any) -> Any:
        """`x[mask][:, None]` and `x[mask][:, 0]` need no length."""
        key = indices if isinstance(indices, tuple) else (indices,)
        is_basic = all(part is None or isinstance(part, slice | int) for part in key)
        if self.axis == 0 and key and is_basic and key[0] == slice(None):
            return Masked(self.full[(*key[:1] * self.mask.ndim, *key[1:])], self.mask, 0, is_view=True)
        return self._as_tensor()[indices]


def unmasked(operands: Sequence[Any]) -> tuple[Masked, list[Any]] | None:
    """One operand that is masked, and what to use for each, if an element-wise function can ignore the mask."""
    first = next((x for x in operands if isinstance(x, Masked)), None)
    fulls = [] if first is None else list(map(first.beside, operands))
    return None if first is None or any(x is None for x in fulls) else (first, fulls)


def _agree(a: Buffer, b: Buffer, depth: int = _MOST_STAGES_COMPARED) -> bool:
    """Whether two tensors were defined alike, as the masks are in `x[x < 0] = -x[x < 0]`."""
    if a is b:
        return True
    first, second = made_by(a), made_by(b)
    if not (isinstance(first, Computed) and isinstance(second, Computed) and depth and a.shape == b.shape):
        return False
    ours, theirs = first.definition, second.definition
    if ours.reduction or theirs.reduction or len(ours.values) > 1 or len(ours.inputs) != len(theirs.inputs):
        return False
    inputs = dict(zip(theirs.inputs, ours.inputs, strict=True))
    axes: dict[Expr, Expr] = {old.var: new.var for old, new in zip(theirs.axes, ours.axes, strict=True)}

    def ours_for(node: Expr) -> Expr:
        return Load(inputs[node.buffer], node.args) if isinstance(node, Load) else axes.get(node, node)

    are_alike = all(old.dtype == new.dtype and _agree(old, new, depth - 1) for old, new in inputs.items())
    return are_alike and rewrite(theirs.values[0], ours_for) is ours.values[0]
