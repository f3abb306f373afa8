"""What a traced function has in place of a float argument or a dynamic size, and of the numbers that it makes of them.

The host does their arithmetic with Python's and NumPy's own operators, and kernels get the results. Arithmetic on
sizes also stays an expression, so that it can be a shape.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from kernelgen._core.arith.exact import as_index
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import FLOAT64, INT32, INT64, DType, parse_dtype
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Const, Expr, Var
from kernelgen._core.ir.operations import PARTS
from kernelgen._core.ir.varying import is_varying
from kernelgen._core.origin import Origin, user_origin
from kernelgen._jit.mentions import is_making_output
from kernelgen._jit.tape import Tape
from kernelgen._language.tensor import context, promote
from kernelgen._language.tensor.expression import NotConstantError, PrimExpr, value_of, whole_operation
from kernelgen._language.tensor.looping import facts_about
from kernelgen._language.tensor.scalars import HostScalar, unwrapped
from kernelgen._language.tensor.type_names import parse_numpy_dtype
from kernelgen.errors import ArgumentError

_HIGHEST_SYMBOLIC_POWER = 8
_OF_TEXT = "Format it inside print(...), a logger's call or a raise, or make the text after the call."


class _OverflowError(ArgumentError, OverflowError):
    """Also an OverflowError, as from NumPy."""


class SizeTrace:
    """Answers a traced function's questions about its sizes."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._sizes: dict[Expr, Any] = {}

    def size(self, extent: Expr) -> Any:
        if extent not in self._sizes:
            plain, tape = value_of(extent), self._tape
            is_of_call = tape.sizes is None or tape.can_evaluate(extent)
            self._sizes[extent] = RuntimeNumber(tape, tape.evaluated(extent), 1, plain._node) if is_of_call else plain
        return self._sizes[extent]

    def decide(self, condition: Expr) -> bool | None:
        tape = self._tape
        if condition.is_pure and is_varying(condition):
            condition = simplify(condition, facts_about(condition))
        if isinstance(condition, Const):
            return bool(condition.value)
        return bool(tape.pin(tape.evaluated(condition))) if tape.can_evaluate(condition) else None


def from_the_host(tape: Tape, position: int, example: Any, name: str) -> RuntimeNumber:
    """One that kernels take as an argument."""

    @functools.cache
    def variable(dtype: DType) -> Var:
        tape.variables[var := Var(name, dtype, is_from_host=True)] = position
        return var

    if isinstance(example, complex | np.complexfloating):
        tape.complex_numbers.add(position)
        steps = {part: tape.add(operator.attrgetter(part), [position]) for part in PARTS}
        parts = [from_the_host(tape, steps[part], getattr(example, part), f"{name}.{part}") for part in PARTS]
        return RuntimeNumber(tape, position, example, make.pair(*(part._node for part in parts)))
    if type(example) is int:
        tape.integers.add(position)
    if not isinstance(example, float):
        return RuntimeNumber(tape, position, example, variable(parse_dtype(np.asarray(example).dtype)))
    node = promote.WeakFloat(name, FLOAT64, is_from_host=True)
    assert isinstance(node, promote.WeakFloat)
    node.rounded, tape.variables[node] = variable, position
    return RuntimeNumber(tape, position, example, node)


def _derived(function: Callable[..., Any], operands: Sequence[Any], symbolic: Callable[[], Any] | None = None) -> Any:
    """`function` of some numbers. A known integer or bool is pinned, unless `symbolic` gives an expression for it."""
    runtime = [x for x in operands if isinstance(x, RuntimeNumber)]
    tape = runtime[0]._tape
    if any(x._tape is not tape for x in runtime):  # a cache has kept one from an earlier trace
        return function(*(x._required_constant() if isinstance(x, RuntimeNumber) else x for x in operands))
    position = tape.add(function, [x._position if isinstance(x, RuntimeNumber) else tape.constant(x) for x in operands])
    example = tape.known[position] if position in tape.known else _example_of(function, operands)
    if symbolic and type(example) is int and all(x._is_size for x in runtime):
        fits = tape.add(lambda value: INT64.holds(value, value), [position])
        if (fits not in tape.known or tape.pin(fits)) and (expression := symbolic()) is not None:
            return RuntimeNumber(tape, position, example, expression._node)
    if position in tape.known and not isinstance(example, float | complex | np.inexact):
        return tape.pin(position)
    name = next((x.name for x in runtime if not x._is_size), "size")
    return from_the_host(tape, position, example, name)


def _example_of(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        try:
            return function(*(x._example if isinstance(x, RuntimeNumber) else x for x in operands))
        except ValueError as error:  # as from math.atanh, for the example alone
            if "domain" not in str(error):
                raise
            return 1.0


def _is_number(value: object) -> bool:
    return isinstance(value, RuntimeNumber) or (not isinstance(value, PrimExpr) and promote.number(value) is not None)


def _of_sizes(name: str, a: Any, b: Any) -> PrimExpr | None:
    """The expression, if it is exact as a shape."""
    count = b if isinstance(b, int) else -1
    if name == "pow":
        return math.prod([PrimExpr(a._node)] * count) if 1 <= count <= _HIGHEST_SYMBOLIC_POWER else None  # type: ignore[return-value]
    is_exact = {"lshift": 0 <= count < 31, "rshift": 0 <= count < 31, "and_": count >= 0 and count & count + 1 == 0}
    if not is_exact.get(name, name in ("add", "sub", "mul", "floordiv", "mod")):
        return None
    if any(isinstance(x, int) and not INT64.holds(x, x) for x in (a, b)):
        return None
    is_wide = any(isinstance(x, int) and not INT32.holds(x, x) for x in (a, b))
    sides = [
        x if isinstance(x, int) else PrimExpr(make.cast(as_index(x._node), INT64) if is_wide else x._node)
        for x in (a, b)
    ]
    result: PrimExpr = getattr(operator, name)(*sides)
    return result


def _binary(name: str, reflected: bool = False) -> Any:
    function, special = getattr(operator, name), name.rstrip("_")
    inherited = getattr(PrimExpr, f"__r{special}__" if reflected else f"__{special}__")
    compares = name in ("lt", "le", "gt", "ge", "eq", "ne")

    def apply(self: RuntimeNumber, other: Any, *modulus: Any) -> Any:
        if modulus:
            return _derived(pow, [self, other, *modulus])
        if not _is_number(other):
            return inherited(self, other)
        operands = [other, self] if reflected else [self, other]
        runtime = [x for x in operands if isinstance(x, RuntimeNumber)]
        if compares and all(x._is_size for x in runtime) and (context.is_in_element() or not self._is_known):
            return inherited(self, other)
        if context.is_in_element() and not all(x._is_size or isinstance(x._example, float | complex) for x in runtime):
            return inherited(self, other)
        return _derived(function, operands, lambda: _of_sizes(name, *operands))

    return apply


def _both_ways(name: str) -> tuple[Any, Any]:
    return _binary(name), _binary(name, reflected=True)


def _unary(function: Any) -> Any:
    def apply(self: RuntimeNumber) -> Any:
        if context.is_in_element() and not isinstance(self._example, float | complex):
            return function(PrimExpr(self._as_node()))
        return _derived(
            function, [self], lambda: None if function is operator.invert else function(PrimExpr(self._node))
        )

    return apply


def _conversion(function: Any) -> Any:
    """To a number of Python's own."""

    def apply(self: RuntimeNumber) -> Any:
        if function is operator.index and isinstance(self._example, float | np.floating):
            operator.index(self._example)  # Python's own error, which a function may catch
        if not self._is_known:
            self._required_constant()
        return self._tape.pin(self._tape.add(function, [self._position]))

    return apply


class RuntimeNumber(HostScalar):
    """A Python number takes the type of the tensor that it meets, and a NumPy scalar keeps its own."""

    __slots__ = ("_example", "_is_known", "_is_size", "_position", "_tape")

    def __init__(self, tape: Tape, position: int, example: Any, node: Expr) -> None:
        super().__init__(node)
        self._tape, self._position, self._is_known = tape, position, position in tape.known
        self._example = tape.known[position] if self._is_known else type(example)(1)
        self._is_size = node not in tape.variables and not node.dtype.is_complex

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("and_")
    __or__, __ror__ = _both_ways("or_")
    __xor__, __rxor__ = _both_ways("xor")
    __lshift__, __rlshift__ = _both_ways("lshift")
    __rshift__, __rrshift__ = _both_ways("rshift")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_binary, ("lt", "le", "gt", "ge", "eq", "ne"))
    __neg__, __pos__, __abs__, __invert__ = map(_unary, (operator.neg, operator.pos, abs, operator.invert))
    __bool__, __int__, __float__, __index__ = map(_conversion, (bool, int, float, operator.index))
    __floor__, __ceil__, __trunc__ = map(_conversion, (math.floor, math.ceil, math.trunc))

    real, imag = (property(_unary(operator.attrgetter(part))) for part in PARTS)
    conjugate = _unary(operator.methodcaller("conjugate"))
    __complex__ = _conversion(complex)

    def derived(self, function: Callable[..., Any], *others: Any) -> Any:
        """`function(self, *others)`, which the host works out for each call."""
        return _derived(function, [self, *others])

    def guarding(self, answer: bool) -> contextlib.AbstractContextManager[None]:
        return self._tape.guarding(self._position, answer)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        return _conversion(round)(self) if digits is None else _derived(round, [self, digits])

    def __hash__(self) -> int:
        if context.is_asked_by_traced_code():
            self._required_constant()
        return hash(self._example if self._is_known else self._node)

    def __repr__(self) -> str:
        return self._text(repr, context.is_asked_by_traced_code())

    def __format__(self, spec: str = "") -> str:
        return self._text(lambda value: format(value, spec), context.is_asked_by_traced_code())

    def _text(self, spell: Callable[[Any], str], is_for_the_user: bool) -> str:
        """A float argument may be printed, by its name. Other text could steer the function, so it needs the value."""
        if is_for_the_user and (self._is_known or not _is_for_output()):
            return spell(self._required_constant(_OF_TEXT))
        return super().__repr__()

    __str__ = __format__

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.asarray(self._required_constant(), dtype)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` asks this where the real class does not match."""
        return type(self._example if context.is_asked_by_traced_code() else self)

    @property
    def name(self) -> str:
        return PrimExpr(self._node.args[0]).name.removesuffix(".real") if self._node.dtype.is_complex else super().name

    @property
    def dtype(self) -> Any:
        if context.is_asked_by_traced_code() and not context.is_in_element():
            return self._example.dtype
        return super().dtype

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_") or not hasattr(self._example, attribute):
            raise AttributeError(f"{type(self._example).__name__!r} object has no attribute {attribute!r}")
        if attribute == "item":
            return lambda: _derived(lambda value: value.item(), [self])
        is_of_type = attribute in ("shape", "ndim", "size", "itemsize")
        return getattr(self._example if is_of_type else self._required_constant(), attribute)

    def astype(self, dtype: object) -> Any:
        if isinstance(self._example, np.generic) and context.is_asked_by_traced_code() and not context.is_in_element():
            return _derived(parse_numpy_dtype(dtype).numpy().type, [self])
        if type(self._example) is int and (target := parse_dtype(dtype)).is_integer:
            self._tape.add(functools.partial(_check_fit, target, user_origin(repr(self))), [self._position])
        return PrimExpr(unwrapped(self._node) if self._is_size else self._node).astype(dtype)

    def _as_node(self) -> Expr:
        """In the body of a stage a size is an int32, as long as it does not wrap."""
        node, tape = self._node, self._tape
        if self._is_size and self._is_known and context.is_in_element() and (wide := unwrapped(node)) is not node:
            return node if tape.pin(tape.add(operator.eq, [tape.evaluated(node), self._position])) else wide
        return node

    def _required_constant(self, *remedies: str) -> Any:
        if self._is_known:
            return self._tape.pin(self._position)
        if self._is_size:
            rule = f"The size {self} is symbolic here, so Python cannot use or test it."
            raise NotConstantError(user_origin(repr(self)).explain(rule, "Leave its axis out of dynamic=."))
        name = self.name
        rule = f"{name} is a float argument, which has no value until the call, so Python cannot use or test it."
        remedies = remedies or (
            f"Arithmetic and NumPy's functions work: {name} ** -0.5, or np.sqrt({name}) for math.sqrt({name}).",
            "np.where and te.if_then_else choose between values.",
        )
        fixing = "To fix its value for a build, bind it with functools.partial before kg.jit."
        raise NotConstantError(user_origin(name).explain(rule, *remedies, fixing))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """`np.sqrt(s)` is computed by the host too. NumPy also calls this for its own values on the left."""
        if method == "__call__" and not options and ufunc.nout == 1 and all(map(_is_number, operands)):
            return _derived(ufunc, operands)
        references = sys.getrefcount(options["out"][0]) if "out" in options else 0
        return whole_operation("_numpy_ufunc")(ufunc, method, operands, options, references)

    def __array_function__(self, function: Any, types: object, args: Any, options: Any) -> Any:
        names, given = list(options), [*args, *options.values()]

        def call(*values: Any) -> Any:
            result = function(*values[: len(args)], **dict(zip(names, values[len(args) :], strict=True)))
            return result[()] if isinstance(result, np.ndarray) else result

        if all(x is None or _is_number(x) for x in given):
            if isinstance(_example_of(call, given), np.generic):
                return _derived(call, given)
            if all(x._is_known for x in given if isinstance(x, RuntimeNumber)):
                return call(*(x._required_constant() if isinstance(x, RuntimeNumber) else x for x in given))
        return whole_operation("_numpy_function")(function, args, options)


def _is_for_output() -> bool:
    """Whether some line of the traced function, or of those that it has called, is printing, logging or raising."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frames = (frame for frame in stack if not str(frame.f_globals.get("__name__")).startswith("kernelgen._jit.flow"))
    theirs = itertools.takewhile(_is_theirs, itertools.dropwhile(lambda frame: not _is_theirs(frame), frames))
    return any(map(is_making_output, theirs))


def _is_theirs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] != "kernelgen"


def _check_fit(dtype: DType, origin: Origin, value: int) -> None:
    if not dtype.holds(value, value):
        remedy = "Use .astype to give the other operand a wider type."
        raise _OverflowError(origin.explain(f"This is {value}, which does not fit {dtype}.", remedy))
