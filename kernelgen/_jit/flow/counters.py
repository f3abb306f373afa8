"""Integers that each pass adds the same amount to. They follow from the index, and may give `while` a count."""

from __future__ import annotations

from kernelgen._core.arith.exact import as_index
from kernelgen._core.arith.poly import Poly
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX, INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr, Var, is_op
from kernelgen._core.ir.walk import rewrite, variables


def is_of_a_pass(exprs: list[Expr], index: Expr) -> bool:
    """Whether they have a loop's index, or a variable that was made after it."""
    first = max(var.serial for var in variables(index))
    return any(var.serial >= first for var in variables(*exprs))


def stride_of(first: Expr, last: Expr, index: Expr) -> Expr | None:
    """What a pass adds, if that is fixed for the loop."""
    own = Var("own", INT64)
    if not (last := rewrite(last, lambda node: own if node is first else node)).is_pure:
        return None
    stride = (Poly.of(as_index(last)) - Poly.of(make.cast(own, INDEX))).expr()
    return None if is_of_a_pass([stride], index) else stride


def counter(init: Expr, stride: Expr, done: Expr) -> Expr:
    """Its value after some passes."""
    gone = make.op("mul", stride, done)
    if init.is_pure:
        return make.cast(simplify(make.op("add", as_index(init), gone)), INT64)
    return make.op("add", init, make.cast(simplify(gone), INT64))


def conjuncts_of(test: Expr, holds: bool = True) -> list[Expr]:
    """What follows from a test that Python's `and`, `or` and `not` have made."""
    if is_op(test, "not"):
        return conjuncts_of(test.args[0], not holds)
    if is_op(test, "and" if holds else "or"):
        return [part for each in test.args for part in conjuncts_of(each, holds)]
    if is_op(test, "select") and (ruled_out := make.FALSE if holds else make.TRUE) in test.args[1:]:
        is_first = test.args[2] is ruled_out
        return [*conjuncts_of(test.args[0], is_first), *conjuncts_of(test.args[2 - is_first], holds)]
    return [test if holds else make.op("not", test)]


def stop_of(continues: Expr, start: Expr, index: Expr) -> Expr | None:
    """For a loop that runs at least once, and then for as long as its index meets a bound."""
    test = simplify(continues) if continues.is_pure else continues
    if not is_op(test, "lt", "le", "gt", "ge") or not test.is_pure or not test.args[0].dtype.is_index:
        return None
    low, high = test.args if is_op(test, "lt", "le") else test.args[::-1]
    slope, rest = (Poly.of(high) - Poly.of(low)).split(index)
    room = make.op("add", rest.expr(), int(is_op(test, "le", "ge")))
    if (slope.constant or 0) >= 0 or is_of_a_pass([room], index):
        return None
    last = make.ceildiv(room, -(slope.constant or 0))
    return simplify(make.op("add", make.op("max", last, start), 1))
