"""What the host works out for each call of a jitted function, from its floats and its symbolic sizes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kernelgen._core.dtype import DType
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Expr, Var
from kernelgen._core.ir.walk import variables
from kernelgen._core.origin import Origin, user_origin
from kernelgen.errors import ArgumentError

Sizes = Mapping[Var, int]
Reader = Callable[[list[Any]], list[Any]]


class _TapeEntry(NamedTuple):
    position: int
    function: Callable[..., Any]
    operands: list[int]
    # The tests that the function has passed on its way here: the position of each, and its answer.
    guards: tuple[tuple[int, bool], ...]


class Tape:
    """Its values are the scalar arguments, the sizes, and then the result of each step.

    What follows from sizes alone is known while tracing. Where Python has used such a value, the value is pinned, and
    the build serves only the calls that agree with it.
    """

    def __init__(self, arguments: int, sizes: Sizes | None) -> None:
        """Without sizes, nothing is known of those that are symbolic."""
        self.sizes, self._sizes_at, self._count = sizes, arguments, arguments + 1
        self._size_steps: list[_TapeEntry] = []
        self._float_steps: list[_TapeEntry] = []
        self._of_sizes = {self._sizes_at}
        self.known: dict[int, Any] = {} if sizes is None else {self._sizes_at: sizes}
        self._pinned: set[int] = set()
        # The positions of the values that kernels take as Python's integers.
        self.integers: set[int] = set()
        self.complex_numbers: set[int] = set()
        self._guards: tuple[tuple[int, bool], ...] = ()
        # Whether a step is there to raise the function's own exception.
        self.may_raise = False
        self._origins: dict[int, Origin] = {}
        # The position of each variable's value.
        self.variables: dict[Var, int] = {}

    def add(self, function: Callable[..., Any], operands: list[int]) -> int:
        """The position of a new step."""
        step = _TapeEntry(self._count, function, operands, self._guards)
        if all(position in self.known for position in operands):
            try:
                self.known[step.position] = function(*map(self.known.get, operands))
            except Exception:  # which the function may catch, so these operands have decided its course
                self._pinned.update(operands)
                raise
        self._count += 1
        if self._of_sizes.issuperset(operands):
            self._of_sizes.add(step.position)
        else:
            self._origins[step.position] = user_origin("arithmetic on floats")
        (self._size_steps if step.position in self._of_sizes else self._float_steps).append(step)
        return step.position

    def constant(self, value: object) -> int:
        return self.add(lambda: value, [])

    def evaluated(self, expression: Expr) -> int:
        return self.add(functools.partial(evaluate, expression), [self._sizes_at])

    def can_evaluate(self, expression: Expr) -> bool:
        return self.sizes is not None and expression.is_pure and self.sizes.keys() >= set(variables(expression))

    def pin(self, position: int) -> Any:
        self._pinned.add(position)
        return self.known[position]

    def pins(self) -> frozenset[int]:
        return frozenset(self._pinned)

    def keep_pins(self, kept: frozenset[int]) -> None:
        """For when the code that made the others has been undone."""
        self._pinned &= kept

    @contextlib.contextmanager
    def guarding(self, position: int, answer: bool) -> Iterator[None]:
        """The steps inside it may fail in a call for which a test has the other answer."""
        before, self._guards = self._guards, (*self._guards, (position, answer))
        try:
            yield
        finally:
            self._guards = before

    def for_sizes(self, sizes: Sizes) -> list[Any] | None:
        """The values after the scalar arguments, as far as sizes give them. None if the function may go another way."""
        values: list[Any] = [None] * self._count
        values[self._sizes_at] = sizes
        for position, function, operands, _ in self._size_steps:
            try:
                values[position] = value = function(*(values[at] for at in operands))
            except Exception:  # a new trace raises it at the user's line
                return None
            traced = self.known.get(position, value)
            if type(value) is not type(traced) or (position in self._pinned and repr(value) != repr(traced)):
                return None
        return values[self._sizes_at :]

    def reader(self, wanted: Sequence[Var], sizes: Sizes) -> Reader:
        """From a call's scalar arguments to the values of some variables."""
        rest, steps = self.for_sizes(sizes), tuple(self._float_steps)
        assert rest is not None
        picks = [(self.variables[var], _safe_magnitude(var.dtype), var.dtype.convert) for var in wanted]

        def read(scalars: list[Any]) -> list[Any]:
            values = scalars + rest
            for position, function, operands, guards in steps:
                try:
                    values[position] = value = function(*[values[at] for at in operands])
                    if isinstance(value, complex) or (type(value) is float and position in self.integers):
                        self._check_type(position, value)
                except Exception as error:
                    if any(values[at] != answer for at, answer in guards):
                        values[position] = 1
                    elif type(error) in (ZeroDivisionError, OverflowError, FloatingPointError) or "domain" in str(
                        error
                    ):
                        remedy = "The function cannot catch that. Test the float first."
                        raise type(error)(self._origins[position].explain(f"{error}.", remedy)) from None
                    else:
                        raise
            return [
                values[at] if abs(values[at]) <= limit else convert(float(values[at])) for at, limit, convert in picks
            ]

        return read

    def _check_type(self, position: int, value: float | complex) -> None:
        if position in self.integers:
            rule = f"With these floats the function computes {value}, where it was traced with an integer."
            raise ArgumentError(self._origins[position].explain(rule, "Make the base a float, as in 2.0 ** n."))
        if position not in self.complex_numbers:
            rule = f"With these floats the function computes {value}, which is not real."
            raise ArgumentError(self._origins[position].explain(rule, "Use np.power, which gives NaN."))


def _safe_magnitude(dtype: DType) -> float:
    """Past its largest value a float type rounds to infinity, which a module would refuse to do."""
    return 6e4 if dtype.is_float else float("inf")
