"""Random index expressions over small loop nests, and their values at every point, in plain Python."""

import itertools
import operator

from hypothesis import given
from hypothesis import strategies as st

from kernelgen._core.arith.facts import Facts
from kernelgen._core.dtype import BOOL, INDEX, INT32
from kernelgen._core.ir.expr import Const, Op, Var
from kernelgen._core.ir.printer import format_expr
from tests.properties.choices import Choices
from tests.properties.fuzz import repeatable

COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
_OPERATIONS = {name: getattr(operator, name) for name in ["add", "sub", "mul", "neg", "abs", *COMPARISONS]} | {
    "floordiv": lambda a, b: a // b if b else 0,
    "floormod": lambda a, b: a % b if b else 0,
    "truncdiv": lambda a, b: int(a / b) if b else 0,
    "truncmod": lambda a, b: a - b * int(a / b) if b else 0,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "bit_and": operator.and_,
    "min": min,
    "max": max,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "not": operator.not_,
    "select": lambda test, a, b: a if test else b,
    "cast": int,
}


def for_random_choices(test):
    """Runs `test(choices)` on the same random choices in every run."""

    @repeatable(120)
    @given(st.randoms(use_true_random=False))
    def run(rng):
        test(Choices(rng))

    return run


def value(expr, point):
    if isinstance(expr, Const):
        return expr.value
    if isinstance(expr, Var):
        return point[expr]
    result = _OPERATIONS[expr.name](*(value(arg, point) for arg in expr.args))
    return expr.dtype.convert(result) if expr.dtype.is_integer else result


def op(name, *args):
    """A node that is not folded."""
    args = [Const(arg, INDEX) if isinstance(arg, int) else arg for arg in args]
    return Op(name, BOOL if name in COMPARISONS else args[-1].dtype, *args)


class Nest:
    """Up to three loops, whose extents may be symbolic, empty or triangular, and perhaps a guard."""

    def __init__(self, choices, is_box=False):
        self.choices = choices
        size_variables = [Var(name, INT32) for name in "nm"[: choices.below(3)]]
        self.sizes = [Op("cast", INDEX, var) for var in size_variables]
        self.facts = Facts()
        for size in self.sizes:
            self.facts = self.facts.assume(op("ge", size, 0))
        self.points = [
            dict(zip(size_variables, p, strict=True)) for p in itertools.product((0, 1, 2, 5), repeat=len(self.sizes))
        ]
        # For each loop, its start and stop, and the facts and the points outside it.
        self.loops = {}
        for name in "ijk"[: 1 + choices.below(3)]:
            start = Const(0 if is_box else choices.pick([0, 0, 0, 1, -3]), INDEX)
            stop = (
                op("add", choices.pick(list(self.loops)), 1)
                if self.loops and not is_box and choices.one_in(6)
                else self.extent()
            )
            var = Var(name, INDEX)
            self.loops[var] = start, stop, self.facts, self.points
            self.facts = self.facts.within(var, start, stop)
            self.points = [p | {var: v} for p in self.points for v in range(value(start, p), value(stop, p))]
        if not is_box and choices.one_in(2):
            guard = self.condition(1)
            self.facts, self.points = self.facts.assume(guard), [p for p in self.points if value(guard, p)]

    def extent(self):
        choices = self.choices
        if not self.sizes or choices.one_in(2):
            return Const(choices.pick([4, 2, 3, 1, 6, 8]), INDEX)
        size = choices.pick(self.sizes)
        return choices.pick([size, size, op("add", size, 2), op("floordiv", op("add", size, 1), 2), op("mul", size, 2)])

    def index(self, depth=3):
        choices, form = self.choices, self.choices.below(12) if depth else 0
        if form < 2:
            return choices.pick([*self.loops, *self.loops, *self.sizes, Const(choices.pick([1, 0, 3, -2, 7]), INDEX)])
        a = self.index(depth - 1)
        if form < 4:
            return op("add", op("mul", a, self.extent()), self.index(depth - 1))
        if form < 7:
            divisor = choices.pick([self.extent()] * 6 + [-2, 0, op("mul", self.extent(), self.extent())])
            return op(choices.pick(["floordiv", "floormod"]), a, divisor)
        if form == 7:
            divisor = self.extent()
            return op("add", op("mul", op("floordiv", a, divisor), self.extent()), op("floormod", a, divisor))
        if form == 8 and choices.one_in(2):
            return op("select", self.condition(0), a, self.index(depth - 1))
        return op(choices.pick(["add", "sub", "min", "max", "mul", "floordiv", "floormod"]), a, self.index(depth - 1))

    def condition(self, depth=2):
        test = op(self.choices.pick(COMPARISONS), self.index(depth + 1), self.index(depth))
        form = self.choices.pick(["", "", "", "not", "and", "or"]) if depth else ""
        return op(form, test, *[self.condition(depth - 1)][: form != "not"]) if form else test

    def describe(self, point, *expressions):
        known = "; ".join(map(format_expr, self.facts.assumptions))
        at = ", ".join(f"{var.name} = {number}" for var, number in point.items())
        return f"{' | '.join(map(format_expr, expressions))}\n  given {known}\n  at {at}"
