"""A number whose type follows data, as `x` does after `if x < 0: x = 0`.

It has one value in the type that its cases have in common, and remembers each case with its condition. An operation is
traced for every case. Mostly they give what the common value gives, and then no kernel needs the conditions.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelgen._core.dtype import BOOL, FLOAT64, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr, Load, is_op
from kernelgen._core.ir.operations import COMPARISONS
from kernelgen._core.ir.size import size_of
from kernelgen._core.ir.walk import mentions, postorder, substitute
from kernelgen._core.target.target import Target, capabilities_of
from kernelgen._jit.flow.python_numbers import LIMIT, checked, magnitude, node_as, unless_out_of_range
from kernelgen._jit.flow.scopes import as_traced
from kernelgen._jit.flow.values import Kind, common_kind, dtype_of, is_traced, scalar_kind, scalar_of
from kernelgen._language.tensor import context
from kernelgen._language.tensor.expression import ExprLike, NotConstantError, PrimExpr, held_node
from kernelgen._language.tensor.looping import as_buffer
from kernelgen._language.tensor.scalars import Element, MixedElement
from kernelgen._language.tensor.tensor import Tensor
from kernelgen._language.tensor.whole import as_tensor
from kernelgen.errors import DefinitionError
from kernelgen.ops import _types as types
from kernelgen.ops._promotion import is_plain_expression

_MOST_CONSTANTS, _MOST_NODES = 4, 256
_MISFIT = "The types of these numbers follow data, and do not go together in this call. Convert them first."


class NumberCase(NamedTuple):
    kind: Kind
    # None if it may have any value.
    constant: Expr | None = None


# Each case with its condition, and its value in its own type. Exactly one of the conditions holds.
Cases = Sequence[tuple[NumberCase, Expr, Expr]]


def has_float64() -> bool:
    return (target := Target.current(allow_none=True)) is None or capabilities_of(target).has_float64


def cases_of(value: Any) -> Cases:
    if isinstance(value, MixedNumber):
        return value.cases
    kind = scalar_kind(value)
    assert kind
    node = node_as(value, dtype_of(kind))
    return [(NumberCase(kind, node if isinstance(node, Const) else None), make.TRUE, node)]


def cases_where(test: Expr, value: Any) -> Cases:
    """Without the constants that fail a test, lest a chain of clamps gather more and more."""
    if not isinstance(value, MixedNumber):
        return cases_of(value)
    node = held_node(value)
    return [
        (case, own, x)
        for case, own, x in value.cases
        if not (case.constant and substitute(test, {node: make.cast(x, node.dtype)}) is make.FALSE)
    ]


def are_mixed(*numbers: Any) -> bool:
    """Python's own numbers widen each other."""
    kinds = set(map(scalar_kind, numbers))
    is_numpys = any(isinstance(kind, DType) for kind in kinds)
    return (len(kinds) > 1 and is_numpys) or any(isinstance(each, MixedNumber) for each in numbers)


def widened(known: Iterable[NumberCase], cases: Cases, kind: Kind, most: int = _MOST_CONSTANTS) -> list[NumberCase]:
    """Enough to tell some more cases apart, for a number of this type."""
    found = list(known)
    for case, _, _ in cases:
        if case not in found and (general := NumberCase(case.kind)) not in found:
            found.append(case if len(found) < most and case.kind != kind else general)
    return sorted(found, key=lambda case: (case.constant is None, isinstance(case.kind, DType)))


def parts(cases: Cases, known: Sequence[NumberCase], kind: Kind) -> list[Expr]:
    """What to keep besides the common value: the conditions but the last, and the values that it does not give."""
    found = []
    for case in known:
        own = [(test, node) for each, test, node in cases if case == (each if each in known else NumberCase(each.kind))]
        found += [make.any_of([test for test, _ in own])] if case != known[-1] else []
        if _needs_a_value(case, kind):
            found.append(_chosen(own, make.constant(0, dtype_of(case.kind))))
    return found


def from_parts(node: Expr, kind: Kind, known: Sequence[NumberCase], kept: Iterable[Expr]) -> Any:
    node, rest, cases = _shallow(node), map(_shallow, kept), list[tuple[NumberCase, Expr, Expr]]()
    for case in known:
        test = next(rest) if case != known[-1] else make.op("not", make.any_of([test for _, test, _ in cases]))
        value = next(rest) if _needs_a_value(case, kind) else case.constant or make.cast(node, dtype_of(case.kind))
        cases += [(case, test, value)] if test is not make.FALSE else []
    kinds = {case.kind for case, _, _ in cases}
    if len(kinds) == 1 and dtype_of(only := cases[0][0].kind) == node.dtype:
        return scalar_of(node, only)
    if len(cases) > _MOST_CONSTANTS and all(each.is_inexact for each in kinds if isinstance(each, DType)):
        return scalar_of(node, kind)  # which only rounds them
    if len(cases) == 1:
        return scalar_of(cases[0][2], cases[0][0].kind)
    return MixedNumber(node, cases) if cases and isinstance(kind, DType) else scalar_of(node, kind)


def _shallow(node: Expr) -> Expr:
    """Choices among choices grow exponentially, unless some are stored."""
    is_large = node.has_branch and not context.is_in_element() and size_of([node]) > _MOST_NODES
    return Load(as_buffer(node), ()) if is_large else node


def untied(first: Any, part: Expr) -> Expr:
    """A maximum is still its first value if no term is above that. Put so, the test does not tie a loop's passes."""
    for case, test, value in first.cases if isinstance(first, MixedNumber) and part.dtype == BOOL else ():
        if case.constant and substitute(part, {test: make.FALSE}) is make.FALSE:
            start, rest = held_node(first), substitute(part, {test: make.TRUE})
            if all(_is_harmless(node, start) for node in postorder([rest]) if node is not start):
                return make.op("and", substitute(rest, {start: make.cast(value, start.dtype)}), test)
    return part


def _is_harmless(node: Expr, value: Expr) -> bool:
    """Whether it reads and checks the same, whatever a value is."""
    if not mentions(node, {value}) or is_op(node, "not"):
        return True
    if is_op(node, *COMPARISONS):
        return all(arg is value or not mentions(arg, {value}) for arg in node.args)
    is_lazy = is_op(node, "select", "and", "or")
    return is_lazy and (not mentions(node.args[0], {value}) or all(arg.is_pure for arg in node.args[1:]))


def _needs_a_value(case: NumberCase, kind: Kind) -> bool:
    dtype = dtype_of(case.kind)
    return case.constant is None and not _is_held(dtype, dtype_of(kind)) and (dtype != FLOAT64 or has_float64())


def _chosen(choices: Sequence[tuple[Expr, Expr]], otherwise: Expr) -> Expr:
    return functools.reduce(lambda rest, choice: make.select(choice[0], choice[1], rest), choices, otherwise)


def one_of(node: Expr, kind: Kind, choices: Sequence[tuple[Expr, Any]]) -> Any:
    """The number that is each of some others where its condition holds. `node` is its value in the common type."""
    cases = [(case, make.op("and", test, own), x) for test, y in choices for case, own, x in cases_where(test, y)]
    known = widened((), cases, kind)
    return from_parts(node, kind, known, parts(cases, known, kind))


def over_cases(function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of some operands, which gives a number."""
    mixed = {id(each): each for each in operands if isinstance(each, MixedNumber)}
    if not mixed:
        return function(*operands)

    def result_of(numbers: Iterable[Any]) -> Any:
        given = dict(zip(mixed, numbers, strict=True))
        try:
            with np.errstate(all="ignore"):
                return function(*(given.get(id(each), each) for each in operands))
        except (NotConstantError, context.SizeError):
            raise
        except (ArithmeticError, TypeError, ValueError, DefinitionError) as error:
            return error

    outcomes, failures = [], []
    for picked in itertools.product(*(each.cases for each in mixed.values())):
        test = make.all_of([test for _, test, _ in picked])
        numbers = [scalar_of(node, case.kind) for case, _, node in picked]
        if isinstance(result := result_of(numbers), Exception):
            failures.append((test, result))
        else:
            outcomes.append((test, result, numbers))
    if not outcomes:
        raise failures[0][1]
    dtype = dtype_of(kind := _holder([result for _, result, _ in outcomes]))

    dtypes = [held_node(each).dtype for each in mixed.values()]

    def in_common_types(numbers: Iterable[Any]) -> Expr | None:
        result = result_of(map(scalar_of, map(_converted, numbers, dtypes), dtypes))
        is_usable = not isinstance(result, Exception) and dtype_of(scalar_kind(result) or bool) == dtype
        return node_as(result, dtype) if is_usable else None

    def is_as_usual(result: Any, numbers: Sequence[Any]) -> bool:
        own = dtype_of(scalar_kind(result) or bool)
        are_integers = any(isinstance(each, DType) and each.is_integer for each in map(scalar_kind, numbers))
        if dtype.is_bool and is_traced(result) and are_integers and all(map(_compares_alike, numbers, dtypes)):
            return True
        # An array has one type, so one of its cases is rounded in any event.
        is_close = not has_float64() or (context.is_in_element() and all(map(_is_about_held, numbers, dtypes)))
        if dtype.is_inexact and own.is_inexact and own.bits > dtype.bits and is_close:
            return True
        return node_as(result, dtype) is in_common_types(numbers)

    usual = in_common_types(Element(held_node(each)) for each in mixed.values())
    others = [
        (test, node_as(result, dtype))
        for test, result, numbers in outcomes
        if usual is None or not is_as_usual(result, numbers)
    ]
    node = _chosen(others[1:], others[0][1]) if usual is None else _chosen(others, usual)
    for test, error in failures:
        rule = _MISFIT if isinstance(error, DefinitionError) else f"Python raises {type(error).__name__} here."
        node = checked(node, make.op("not", test), rule)
    if not are_mixed(*(results := [result for _, result, _ in outcomes])):
        return scalar_of(node, kind, max(map(magnitude, results)) if kind is int else LIMIT)
    return one_of(node, kind, [(test, result) for test, result, _ in outcomes])


def _converted(number: Any, dtype: DType) -> Expr:
    [(_, _, node)] = cases_of(number)
    return make.cast(node, dtype)


def _is_held(dtype: DType, common: DType) -> bool:
    return dtype == common or (dtype.bits < 64 and types.common(dtype, common) == common)


def _compares_alike(number: Any, common: DType) -> bool:
    [(case, _, node)] = cases_of(number)
    is_exact = make.cast(make.cast(node, common), node.dtype) is node if case.constant else _is_held(node.dtype, common)
    return common.bits == 64 and is_exact and (case.constant is not None or not node.dtype.is_inexact)


def _is_about_held(number: Any, common: DType) -> bool:
    if is_traced(number):
        return scalar_kind(number) == common
    return common.is_float and bool(number == 0 or abs(number) >= np.finfo(np.float32).tiny) and common.bits >= 32


def _holder(results: Sequence[Any]) -> Kind:
    """The type of the first, which is from NumPy's numbers, unless it cannot hold another up to rounding."""
    kind = scalar_kind(results[0])
    assert kind
    for result in results[1:]:
        is_rounded = dtype_of(kind).is_inexact and not dtype_of(scalar_kind(result) or bool).is_complex
        if not (is_rounded and is_traced(result)):
            like = scalar_of(make.constant(0, dtype_of(kind)), kind)
            kind = common_kind(like, result.item() if isinstance(result, np.generic) else result)
    return kind


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    function, inherited = getattr(operator, f"__{name}__"), getattr(Element, f"__{'r' * reflected}{name}__")

    def apply(self: MixedNumber, *others: Any) -> Any:
        if context.is_in_element() or not all(map(_is_number, others)):
            return inherited(self, *others)
        operands = (*others, self) if reflected else (self, *others)
        return over_cases(functools.partial(as_traced, function), *map(_in_the_kernel, operands))

    return apply


def _operators(name: str) -> tuple[Callable[..., Any], ...]:
    """Plain, reflected and in place."""
    return _operator(name), _operator(name, reflected=True), _operator(name)


def _is_number(value: Any) -> bool:
    return scalar_kind(value) is not None and not is_plain_expression(value)


def _in_the_kernel(number: Any) -> Any:
    """What the host or a stage computes for one case cannot be seen to equal what it computes for another."""
    if isinstance(number, Element) or not isinstance(number, ExprLike):
        return number
    [(case, _, node)] = cases_of(number)
    return scalar_of(node, case.kind) if node.dtype != FLOAT64 or has_float64() else number


class MixedNumber(MixedElement):
    def __init__(self, node: Expr, cases: Cases) -> None:
        super().__init__(node)
        self.cases = sorted(cases, key=lambda each: (each[0].kind != node.dtype, isinstance(each[0].kind, type)))

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __and__, __rand__, __iand__ = _operators("and")
    __or__, __ror__, __ior__ = _operators("or")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("lshift")
    __rshift__, __rrshift__, __irshift__ = _operators("rshift")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, ("lt", "le", "gt", "ge", "eq", "ne"))
    __neg__, __pos__, __abs__, __invert__ = map(_operator, ("neg", "pos", "abs", "invert"))
    __hash__ = Element.__hash__

    over_cases = staticmethod(over_cases)

    def _as_tensor(self) -> Tensor:
        """An array has one type, which may round a number but must not make it infinite."""
        node = self._node
        for case, test, value in self.cases:
            if value.dtype.is_float and value.dtype.bits > node.dtype.bits and not case.constant:
                kept = unless_out_of_range(node, [value], f"This number does not fit {node.dtype}. Convert it first.")
                node = make.select(test, kept, node)
        return as_tensor(Element(node))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and ufunc.nout == 1 and all(map(_is_number, inputs)):
            return over_cases(ufunc, *map(_in_the_kernel, inputs))
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        node, target = self._node, types.parsed(dtype).scalar
        if target != node.dtype:
            node = node_as(over_cases(lambda x: Element(_converted(x, target)), self), target)
        return PrimExpr(node) if context.is_in_element() else Element(node)
