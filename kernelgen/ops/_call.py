"""One use of an operator: it checks the operands, and makes the stages."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from kernelgen import te
from kernelgen._core.arith.poly import is_invariant
from kernelgen._core.ir import make
from kernelgen._core.ir.program import Check
from kernelgen._core.ir.walk import postorder, variables
from kernelgen._core.origin import user_origin
from kernelgen._language.tensor import context, promote
from kernelgen._language.tensor.constants import MOST_LITERALS, constant, require_plain
from kernelgen._language.tensor.expression import ExprLike, PrimExpr, uses_an_axis, value_of, whole_operation
from kernelgen._language.tensor.looping import known
from kernelgen._language.tensor.scalars import MixedElement
from kernelgen._language.tensor.tensor import Tensor, make_view, producer_of
from kernelgen._language.tensor.whole import Whole, as_tensor, constant_array, held_type, is_array
from kernelgen._language.tensor.wording import counted, shown
from kernelgen.errors import DefinitionError
from kernelgen.ops._promotion import alone, common_type, kind_of
from kernelgen.ops._sizes import Shape, Size, flatten, index, is_known, same, same_shape, shape_of, simplest, tidy

Axes = int | Sequence[int] | None


class OpCall:
    """A rule that symbolic sizes may or may not meet goes with the later stages, and is checked at each call."""

    def __init__(self, name: str, gives_a_view: bool = False, is_writable: bool = True) -> None:
        """Where NumPy's result is a view of the first operand, ours shares its memory too."""
        self.name, self.gives_a_view, self._is_writable = name, gives_a_view, is_writable
        self.origin = user_origin(name)
        self._operands: list[Tensor] = []
        self._open: list[Check] = []

    def tensor(self, value: object) -> Tensor:
        """An operand as a tensor. Messages give its shape."""
        if isinstance(value, Whole):
            tensor = as_tensor(value)
        elif uses_an_axis(value):
            self.refuse(f"`{value}` is one element of a te.compute, so it cannot be mixed with a whole tensor.")
        elif isinstance(value, ExprLike) or promote.number(value) is not None:
            typed = alone(value) if isinstance(value, PrimExpr) or not isinstance(value, ExprLike) else value
            tensor = te.compute((), lambda: typed, name="scalar")
        else:
            tensor = self._constant(value)
        self._operands.append(tensor)
        return tensor

    def _constant(self, value: object) -> Tensor:
        if not isinstance(value, np.ndarray | list | tuple | range):
            remedy = "Inside kg.jit, pass an array as an argument. Elsewhere, declare it with te.placeholder."
            kind = type(value).__name__
            kind = f"{type(value).__module__}.{kind}" if kind == Tensor.__name__ else kind
            self.refuse(f"Expected a tensor, not {kind}.", remedy)
        require_plain(value)
        if _holds_a_tensor(value):  # NumPy would ask a loop's index for its value
            return self._stacked(list(value))
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, DefinitionError):
            if isinstance(value, list | tuple) and any(isinstance(item, ExprLike | list | tuple) for item in value):
                return self._stacked(value)
            array = np.asarray(None)
        if array.dtype.kind in "OUS":
            self.refuse("A list must hold rows of real numbers, all of one length.", "Join tensors with kg.ops.stack.")
        if array.dtype == np.float64 and not isinstance(value, np.ndarray) and context.current().is_classic:
            array = array.astype(np.float32)
        if array.size > MOST_LITERALS:
            return constant(array)
        values = [te.const(item, array.dtype) for item in array.ravel().tolist() or [0]]
        return self.compute(array.shape, lambda *i: _look_up(values, flatten(i, array.shape)), "constant")

    def _stacked(self, rows: Sequence[object]) -> Tensor:
        tensors = [OpCall(self.name).tensor(row) for row in rows]
        if not all(same_shape(shape_of(row), shape_of(tensors[0])) for row in tensors):
            self.refuse("A list must hold rows of real numbers, all of one length.", "Join tensors with kg.ops.stack.")
        if any(isinstance(row, MixedElement) for row in rows):  # its own type may have rounded it
            dtype, pairs = common_type(list(map(kind_of, tensors))), zip(rows, tensors, strict=True)
            tensors = [as_tensor(row.astype(dtype)) if isinstance(row, MixedElement) else x for row, x in pairs]
        stacked: Tensor = whole_operation("stack")(tensors)
        return stacked

    def refuse(self, rule: str, *remedy: str, kind: type[DefinitionError] = DefinitionError) -> NoReturn:
        raise kind(self.origin.explain(rule, *self._shapes(), *remedy)) from None

    def _shapes(self) -> list[str]:
        shapes = dict.fromkeys(f"{tensor.name} has the shape {tensor.shape}" for tensor in self._operands)
        return [", ".join(shapes) + "."] if shapes else []

    def require(self, a: Size, comparison: str, b: Size, rule: str) -> None:
        """Demands that two sizes compare so. `rule` may hold `{0}` and `{1}`, for their values."""
        condition = simplest(make.op(comparison, index(a), index(b)))
        pieces = re.split(r"\{([01])\}", rule)  # other braces may be part of a user's names

        def said_of(*sizes: Size) -> str:
            return "".join(str(sizes[int(piece)]) if k % 2 else piece for k, piece in enumerate(pieces))

        if (trace := context.current().trace) and not is_known(tidy(a), tidy(b)) and trace.decide(condition) is False:
            values = [int(trace.size(index(side))) for side in (a, b)]
            ones = [index(side) for side, value in zip((a, b), values, strict=True) if value == 1]
            to_fix = [variable.name for variable in variables(*ones)]
            raise context.SizeError(self.origin.explain(said_of(*values), *self._shapes()), to_fix)
        if condition is make.FALSE:
            self.refuse(said_of(a, b))
        if condition is not make.TRUE:
            message = [index((a, b)[int(piece)]) if k % 2 else piece for k, piece in enumerate(pieces)]
            shapes = "".join(f"\n  {line}" for line in self._shapes())
            self._open.append(Check(condition, (f"{self.origin}\n  ", *message, shapes)))

    def agree(self, a: Size, b: Size, what: str) -> Size:
        """The one size that both must be."""
        if not same(a, b):
            self.require(a, "eq", b, f"{what} must be equal, but are {{0}} and {{1}}.")
        # The simpler one, since what follows is proved and compiled with it.
        return b if is_known(b) else min(a, b, key=lambda size: len(list(postorder([index(size)]))))

    def broadcast(self, *shapes: Sequence[Size]) -> Shape:
        """NumPy's broadcasting. A symbolic size must be equal, and `kg.jit` fixes one that turns out to be 1."""
        result = []
        for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            common: Size = 1
            for size in sizes:
                if not same(size, 1):
                    common = size if same(common, 1) else self.agree(common, size, "Sizes that are broadcast together")
            result.append(common)
        return tuple(reversed(result))

    def broadcast_to(self, shape: Sequence[Size], target: Sequence[Size], what: str) -> None:
        if len(shape) > len(target):
            self.refuse(f"{what} has more dimensions than the shape {tuple(target)}.")
        for size, wanted in zip(reversed(shape), reversed(target), strict=False):
            if not same(size, 1) and not same(size, wanted):
                self.require(size, "eq", wanted, f"{what} has a size of {{0}}, which cannot be broadcast to {{1}}.")

    def integer(self, value: Any, what: str, minimum: int | None = None) -> int:
        try:
            number = operator.index(value)
        except TypeError:
            self.refuse(f"{what} must be an integer that is known before the call, not {shown(value)}.")
        if minimum is not None and number < minimum:
            self.refuse(f"{what} must be at least {minimum}, not {number}.")
        return number

    def counts(self, values: Any, what: str) -> Shape:
        """`sizes` of which those that are known are not negative."""
        return tuple(self.integer(n, what, 0) if is_known(n) else n for n in self.sizes(values, what))

    def size(self, value: object, what: str) -> Size:
        """An integer of any sign, which may be symbolic. In a jitted function it may follow a loop, or data."""
        if isinstance(value, Whole) and not value.ndim and held_type(value).is_integer and context.stands_for_arrays():
            value = value_of(known(index(value)))
        is_integer = isinstance(value, int | np.integer) or (isinstance(value, PrimExpr) and "int" in value.dtype)
        if not is_integer or not is_invariant(index(value)):
            self.refuse(f"{what} must be an integer or an expression of sizes, not {shown(value)}.")
        return tidy(value)

    def sizes(self, values: Any, what: str) -> Shape:
        return tuple(self.size(value, what) for value in listed(values))

    def axis(self, axis: Any, rank: int) -> int:
        number = self.integer(axis, "An axis")
        if not -rank <= number < rank:
            self.refuse(f"There is no axis {number} among {counted(rank, 'dimension')}.")
        return number % rank

    def axes(self, axes: Axes, rank: int) -> tuple[int, ...]:
        """Every axis, for None."""
        found = tuple(range(rank)) if axes is None else tuple(self.axis(axis, rank) for axis in listed(axes))
        if len(set(found)) < len(found):
            self.refuse(f"An axis is repeated in {axes}.")
        return found

    def choice(self, value: object, choices: Collection[str], what: str) -> str:
        spelling = str(value).strip().lower()
        if spelling not in choices:
            self.refuse(f"{what} must be one of {', '.join(choices)}; not {shown(value)}.")
        return spelling

    def compute(self, shape: Sequence[Size], element: Callable[..., Any], name: str = "") -> Tensor:
        """A stage. Of several results, the first."""
        try:
            result = te.compute(shape, element, name=name or self.name)
        except DefinitionError as error:
            if str(error).startswith(str(self.origin._replace(action=""))):
                raise
            raise DefinitionError(self.origin.explain(str(error))) from None
        stage = self.guard(result[0] if isinstance(result, tuple) else result)
        is_view = self.gives_a_view and not name and context.stands_for_arrays() and is_array(self._operands[0])
        return make_view(stage, self._operands[0], self._is_writable) if is_view else stage

    def guard(self, stage: Tensor) -> Tensor:
        """Makes a new stage carry the rules that are still open."""
        producer_of(stage).requirements += tuple(self._open)
        return stage

    def unchanged(self, tensor: Tensor) -> Tensor:
        """The tensor itself, unless a stage is needed to carry a rule."""
        return self.compute(shape_of(tensor), lambda *i: tensor(*i)) if self._open else tensor


def _holds_a_tensor(value: object) -> bool:
    items = map(constant_array, value) if isinstance(value, list | tuple) else ()
    return any(isinstance(item, Whole) or _holds_a_tensor(item) for item in items)


def listed(values: Any) -> tuple[Any, ...]:
    is_one = isinstance(values, ExprLike | str) or promote.number(values) is not None
    return (values,) if is_one or not isinstance(values, Iterable) else tuple(values)


def _look_up(values: Sequence[PrimExpr], position: Any, first: int = 0) -> PrimExpr:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    low, high = _look_up(values[:half], position, first), _look_up(values[half:], position, first + half)
    return te.if_then_else(position < first + half, low, high)
