"""All that rewritten code calls, and the run of a whole function."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from kernelgen import ops, te
from kernelgen._core.dtype import BOOL
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr
from kernelgen._core.origin import setting, user_origin
from kernelgen._jit.flow.branches import RAISED_AT, and_, choice, not_, or_, require, unless_jumped
from kernelgen._jit.flow.branches import branch as if_
from kernelgen._jit.flow.calls import callee, fold, iterable, rewritten_function
from kernelgen._jit.flow.loops import consuming, for_, while_
from kernelgen._jit.flow.manners import Manner, chosen_manner
from kernelgen._jit.flow.mixed import MixedNumber, over_cases
from kernelgen._jit.flow.python_numbers import TYPES, checked, node_as, number_of, python_type
from kernelgen._jit.flow.scopes import HeldPlace, Tracing, active, as_traced, cells_of, tracing
from kernelgen._jit.flow.values import (
    Jump,
    Maybe,
    array_of,
    dtype_of,
    is_traced,
    is_traced_array,
    scalar_kind,
    scalar_of,
    truth,
    truth_of,
)
from kernelgen._jit.numbers import RuntimeNumber, SizeTrace
from kernelgen._jit.seeing import rewrites, subscripted
from kernelgen._jit.state import MISSING
from kernelgen._jit.tape import Tape
from kernelgen._language.tensor import context
from kernelgen._language.tensor.constants import constant
from kernelgen._language.tensor.expression import ExprLike, PrimExpr, expr_of
from kernelgen._language.tensor.tensor import Tensor, memory_of
from kernelgen._language.tensor.whole import Whole
from kernelgen.errors import DefinitionError

__all__ = ["and_", "callee", "choice", "consuming", "fold", "for_", "if_", "iterable", "not_", "or_", "truth"]
__all__ += ["over_cases", "unless_jumped", "while_"]

BREAK, CONTINUE, Failure = Jump(breaks=make.TRUE), Jump(continues=make.TRUE), AssertionError


class FlowTrace(SizeTrace):
    def size(self, extent: Expr) -> Any:
        """One that follows a loop or data is a number of the kernels'."""
        return found if isinstance(found := super().size(extent), RuntimeNumber) else number_of(extent)

    def require(self, condition: Expr, rule: str) -> None:
        require(number_of(condition), rule)


@contextlib.contextmanager
def following(tape: Tape, manner: Manner) -> Iterator[None]:
    """Within it, the user's functions are rewritten as they are called."""
    state = Tracing(tape, sys.modules[__name__], manner)
    with setting(active, state), setting(rewrites, rewritten_function), setting(chosen_manner, None):
        yield
    state.refuse_changed_copies()


def unless_raised(output: Tensor) -> Tensor:
    """The same values, from a stage that makes the call fail if the function has raised an exception."""
    if (is_fine := tracing().is_fine.get()) is True:
        return output
    test, zero = PrimExpr(node_as(is_fine, BOOL)), te.const(0, output.dtype)
    found: Tensor = te.compute(output.shape, lambda *i: te.if_then_else(test, output(*i), zero), output.name)
    return found


def returning(value: Any) -> Jump:
    return Jump(returns=make.TRUE, value=value)


def result(jump: Jump) -> Any:
    return None if jump.value is MISSING else jump.value


@contextlib.contextmanager
def raising() -> Iterator[None]:
    origin = user_origin("raise")
    try:
        yield
    except Exception as error:
        vars(error)[RAISED_AT] = origin
        raise


def made(thing: Any) -> Any:
    return tracing().note_made(thing)


def bound(value: Any) -> Any:
    """The value of a variable that may have none."""
    if type(value) is not Maybe:
        return value
    rule, is_bound = (
        "Python raises UnboundLocalError here, as a variable has not been given a value.",
        node_as(value.is_bound, BOOL),
    )
    if (decided := context.decide(is_bound)) is False:
        raise UnboundLocalError("cannot access a local variable that is not associated with a value")
    if decided is None and scalar_kind(value.value):
        return over_cases(_checked_number, value.value, is_bound, rule)
    if decided is None:
        require(value.is_bound, rule)
    return value.value


def _checked_number(number: Any, holds: Expr, rule: str) -> Any:
    kind = scalar_kind(number)
    assert kind
    return scalar_of(checked(node_as(number, dtype_of(kind)), holds, rule), kind)


def contains(item: Any, items: Any) -> Any:
    is_listed = type(items) in (tuple, list, set, frozenset, range) and scalar_kind(item) and len(items) <= 64
    if is_listed and any(map(is_traced, (item, *items))) and all(map(scalar_kind, items)):
        return functools.reduce(
            lambda found, each: or_(found, lambda: truth(as_traced(operator.eq, item, each))), items, False
        )
    return as_traced(operator.contains, consuming(items), item)


def compared(a: Any, b: Any, is_equality: bool) -> Any:
    """`a == b` or `a != b`, where one is a tuple."""
    if not (type(a) is type(b) is tuple and len(a) == len(b) and all(map(scalar_kind, a + b))):
        return as_traced(operator.eq if is_equality else operator.ne, a, b)
    same = True
    for x, y in zip(a, b, strict=True):
        same = and_(same, lambda: x is y or truth(as_traced(operator.eq, x, y)))  # noqa: B023
    return same if is_equality else not_(same)


def identical(a: Any, b: Any, *_: bool) -> Any:
    """`a is b`, where data may have chosen either."""
    if a is b:
        return True
    if MixedNumber in (type(a), type(b)):
        return over_cases(identical, a, b)
    if python_type(a) is python_type(b) is bool:
        return truth(a == b)
    doubles = tracing().doubles
    if not (doubles.has_links and is_traced_array(a) and is_traced_array(b)):
        return False
    pair = array_of(a), array_of(b)
    sameness = make.FALSE if memory_of(pair[0]) is memory_of(pair[1]) else doubles.sameness(*pair)
    if sameness is None:
        rule = "Whether these are one array depends on which part of another a loop or a test has left in a variable."
        raise DefinitionError(user_origin("is").explain(rule, "Keep a flag in a variable, and test that."))
    return truth_of(sameness)


def changing_a_global() -> None:
    tracing().note_effect("an assignment to a global")


def rebinding(read: Callable[[], Any]) -> None:
    """Before an assignment to a variable of an outer function."""
    [(name, cell)] = cells_of(read).items()
    _assigning(HeldPlace(cell, name=name), None)


def augmenting(value: Any) -> Any:
    """Before `value += x`, or its kin."""
    if (hasattr(type(value), "__iadd__") or hasattr(type(value), "__ior__")) and not isinstance(value, ExprLike):
        tracing().note_effect("an assignment", value)
    return value


def _assigning(place: HeldPlace, owner: Any) -> None:
    """A place is carried like a variable if it is the function's own, which one that holds a tensor must be."""
    state = tracing()
    if id(owner) in state.made or isinstance(place.get(), Whole):
        state.note_assigned(place, owner)
    else:
        state.note_effect("an assignment", owner)


def target(holder: Any) -> Any:
    """What stands for an object whose item or attribute is assigned."""
    is_ours = type(holder).__module__.startswith("kernelgen.")
    return holder if is_ours or not tracing().regions else _Assigned(holder)


class _Assigned:
    def __init__(self, holder: Any) -> None:
        object.__setattr__(self, "holder", holder)

    def __getattribute__(self, name: str) -> Any:
        return augmenting(getattr(_holder(self), name))

    def __getitem__(self, key: Any) -> Any:
        return augmenting(as_traced(operator.getitem, _holder(self), key))

    def __setattr__(self, name: str, value: Any) -> None:
        holder = _holder(self)
        entries = getattr(holder, "__dict__", {})
        setter: object = type(holder).__setattr__
        is_plain = setter in (object.__setattr__, SimpleNamespace.__setattr__) and name in entries
        if not (isinstance(value, Whole) and getattr(holder, name, MISSING) is value):
            _assigning(HeldPlace(entries, name, name), holder) if is_plain else tracing().note_effect(
                "an assignment", holder
            )
        setattr(holder, name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        holder = _holder(self)
        if type(holder) is list and type(key) is int and -len(holder) <= key < len(holder):
            key %= len(holder)
        elif not (type(holder) is dict and as_traced(operator.contains, holder, key)):
            tracing().note_effect("an assignment", holder)
            return as_traced(operator.setitem, holder, key, value)  # type: ignore[no-any-return]
        if holder[key] is not value:
            _assigning(HeldPlace(holder, key, "item"), holder)
            holder[key] = value
        return None

    def __delattr__(self, name: str) -> None:
        tracing().note_effect("del", _holder(self))
        delattr(_holder(self), name)

    def __delitem__(self, key: Any) -> None:
        tracing().note_effect("del", _holder(self))
        as_traced(operator.delitem, _holder(self), key)


def _holder(stand_in: _Assigned) -> Any:
    return object.__getattribute__(stand_in, "holder")


def table(items: Any) -> Any:
    """What stands for an object that is indexed by more than a constant."""
    return _Table(items) if type(items) in (np.ndarray, list, tuple) else subscripted(items)


class _Table:
    """NumPy's own array, or a list of numbers, becomes a constant if a kernel is to pick from it."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def __getitem__(self, key: Any) -> Any:
        items = self._items
        if type(key) is int:
            return items[key]
        if type(items) is np.ndarray and _has_traced_scalars(key):
            return constant(items)[key]
        if type(items) is not np.ndarray and scalar_kind(key) and _has_traced_scalars(key):
            kinds = set(map(type, items))
            if len(kinds) == 1 and (dtype := TYPES.get(kinds.pop())):
                return number_of(expr_of(ops.asarray(np.array(items, dtype.numpy()))[key]))
        return as_traced(operator.getitem, items, key)


def _has_traced_scalars(key: Any) -> bool:
    if type(key) in (tuple, slice):
        return any(map(_has_traced_scalars, key if type(key) is tuple else (key.start, key.stop, key.step)))
    return is_traced(key) and not isinstance(key, RuntimeNumber) and scalar_kind(key) is not None
