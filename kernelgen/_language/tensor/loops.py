"""`te.loop`, `te.while_loop` and `te.cond`: tensors that are computed by repeating some stages, or by choosing some."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernelgen._core.dtype import INT64
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr
from kernelgen._core.origin import user_origin
from kernelgen._language.tensor.axis import IterVar
from kernelgen._language.tensor.control import Carried, Loop
from kernelgen._language.tensor.expression import PrimExpr, index_of, node_of, scalar_condition
from kernelgen._language.tensor.looping import Fork, Looping, as_buffer, known
from kernelgen._language.tensor.one_or_many import as_list
from kernelgen._language.tensor.remaking import Value
from kernelgen._language.tensor.tensor import Operation, Tensor, buffer_of, tensor_of
from kernelgen._language.tensor.wording import counted
from kernelgen.errors import DefinitionError


class LoopOp(Operation, record=Loop):
    """The last values of what a loop or a branch carries."""

    _producer: Loop

    @property
    def axis(self) -> list[IterVar]:
        """The one axis, which counts the passes."""
        return [self._producer.axis.public]


class CarriedOp(Operation, record=Carried):
    """What a loop's body is given."""


def loop(bounds: Any, init: Any, body: Callable[..., Any], name: str = "i") -> Any:
    """The last `state` of `state = init; for i in range(*bounds): state = body(i, state)`.

    `bounds` is a count, or what `range` takes. The state is a tensor or a scalar, or a list of them, which `body` is
    given one by one. `body` is called once. Shapes in it may follow `i`.
    """
    ends = [index_of(end, "A bound of a loop") for end in as_list(bounds)]
    if not 1 <= len(ends) <= 3:
        raise DefinitionError(
            user_origin(name).explain("The bounds of a loop are a count, (start, stop) or (start, stop, step).")
        )
    start, stop, step = [*[make.ZERO] * (len(ends) == 1), *ends, make.ONE][:3]
    looping = Looping(start, stop, step, str(name))
    states = _carried(looping, init)
    return _like(init, looping.finish(_results(body(PrimExpr(make.cast(looping.index, INT64)), *states), states)))


def while_loop(condition: Callable[..., Any], init: Any, body: Callable[..., Any], name: str = "while") -> Any:
    """The last `state` of `state = init; while condition(state): state = body(state)`. The state is as for `loop`."""
    looping = Looping(make.ZERO, None, name=str(name), enters=_test(condition(*_tensors(map(_value, as_list(init))))))
    states = _carried(looping, init)
    nexts = _results(body(*states), states)
    return _like(init, looping.finish(nexts, _test(condition(*_tensors(nexts)))))


def cond(
    condition: Any, then: Callable[..., Any], otherwise: Callable[..., Any] | None = None, operands: Any = ()
) -> Any:
    """`then(*operands)` if a scalar condition holds, else `otherwise(*operands)`, or the operands if that is None.

    Only the stages of the chosen function run. A result takes the memory of the operand at its position.
    """
    given = list(map(as_buffer, map(_value, as_list(operands))))
    fork = Fork(_test(condition))
    with fork.arm(True):
        thens = list(map(_value, as_list(result := then(*_tensors(given)))))
    with fork.arm(False):
        elses = _results(otherwise(*_tensors(given)) if otherwise else _tensors(given), thens)
    return _like(result, fork.join([*given, *[None] * len(thens)], thens, elses))


def size_from(value: Any, most: Any, name: str = "size") -> PrimExpr:
    """An integer that is read from a tensor and clamped from 0 to `most`, as a variable that may stand in a shape."""
    index = make.op("min", make.op("max", index_of(value, "A size"), 0), index_of(most, "The limit of a size"))
    return PrimExpr(make.cast(known(index, str(name)), INT64))


def _value(given: object) -> Value:
    return buffer_of(given) if isinstance(given, Tensor) else node_of(given)


def _tensors(values: Any) -> list[Tensor]:
    return [tensor_of(as_buffer(value)) for value in values]


def _test(condition: object) -> Expr:
    return scalar_condition(condition, "The condition")


def _carried(looping: Looping, init: Any) -> list[Tensor]:
    return _tensors(looping.carry(_value(each)) for each in as_list(init))


def _results(returned: Any, expected: Sequence[object]) -> list[Value]:
    if returned is None or len(values := as_list(returned)) != len(expected):
        rule = f"The function must return {counted(len(expected), 'value')}, one for each that is carried."
        raise DefinitionError(user_origin("loop").explain(rule))
    return list(map(_value, values))


def _like(given: object, values: Sequence[Value]) -> Any:
    return _tensors(values) if isinstance(given, list | tuple) else _tensors(values)[0]
