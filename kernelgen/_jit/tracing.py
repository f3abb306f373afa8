"""Runs a function on placeholders, and gives the definition that it makes."""

from __future__ import annotations

import functools
import json
import operator
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen import ops
from kernelgen._core.ir.expr import Expr, Var
from kernelgen._core.ir.varying import is_varying
from kernelgen._core.origin import origin_of, user_origin
from kernelgen._jit.effects import refusing_caught_errors
from kernelgen._jit.flow.calls import callee
from kernelgen._jit.flow.doubles import refuse_spoiled
from kernelgen._jit.flow.manners import Manner, chosen_manner
from kernelgen._jit.flow.runtime import FlowTrace, following, unless_raised
from kernelgen._jit.known import strided
from kernelgen._jit.numbers import from_the_host
from kernelgen._jit.seeing import sees_through
from kernelgen._jit.signature import (
    ArraySpec,
    Fixed,
    GroupSpec,
    Held,
    Overlapping,
    Scalar,
    Size,
    is_group,
    leaves,
    map_group,
    regroup,
)
from kernelgen._jit.tape import Reader, Tape
from kernelgen._jit.trimming import Trimmed, with_its_shape
from kernelgen._language.tensor import context
from kernelgen._language.tensor.constants import OUT_OF_REACH, constant, held_values
from kernelgen._language.tensor.declare import compute, placeholder, refuse_numpy_index, var
from kernelgen._language.tensor.expression import ExprLike, NotConstantError, PrimExpr, held_node, index_of
from kernelgen._language.tensor.memory import ArrayView, Memory, journal, set_order
from kernelgen._language.tensor.producers import Input, Producer, host_variables, made_by
from kernelgen._language.tensor.pruning import pruned
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.tensor import (
    Tensor,
    buffer_of,
    make_view,
    memory_of,
    producer_of,
    producers_behind,
    tensor_of,
    view_in,
)
from kernelgen._language.tensor.type_names import TypeName
from kernelgen._language.tensor.whole import Whole, constant_array
from kernelgen.errors import DefinitionError

# Gives the function and the objects that it is passed, with stand-ins for the captured values.
Roots = Callable[[Sequence[Any]], Sequence[Any]]

_BLAMES_A_STAND_IN = re.compile(
    r"'(Tensor|TensorSlice|Element|RuntimeNumber|PythonNumber)'|type (Tensor|Element) |^Whole\.|with a sequence"
)
_CALLS_A_SIZE = re.compile(r"'(int|RuntimeNumber)' object is not callable")


class Traced:
    """A module for it takes `args`: the call's arrays and the captured ones, constants, scalars, and then outputs.

    The first outputs are the last values of the arrays that the function has `changed`, and the others its results.
    """

    def __init__(
        self,
        roots: Roots,
        name: str,
        arguments: Sequence[Any],
        keywords: Sequence[str],
        captured: Sequence[Any] = (),
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        """`sizes` are those of one call. Without them, the function cannot branch on a symbolic size."""
        self.name = name
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        # What the function has for each input.
        self._arrays: dict[Memory, Tensor] = {}
        forms = [leaf for leaf in leaves([*arguments, *captured]) if isinstance(leaf, ArraySpec | Scalar | Size)]
        symbolic = {
            n.name: n for form in forms if isinstance(form, ArraySpec) for n in form.shape if isinstance(n, Size)
        }
        counts = [form for form in forms if isinstance(form, Size)]
        self.sizes: dict[str, Any] = {size.name: var(*size) for size in (*symbolic.values(), *counts)}
        floats = sum(isinstance(form, Scalar) for form in forms)
        self._tape, self._scalar_count = Tape(floats, None if sizes is None else self.values_of(sizes)), 0
        self._manner, self._trace = chosen_manner.get() or Manner(lambda scope: False), FlowTrace(self._tape)
        stand_ins = list(map(self._stand_in, forms))
        function, *_ = objects = roots(stand_ins[len(forms) - len(captured) :])
        unplaced, wholes = iter(stand_ins), dict[int, Tensor]()
        values = [_argument(argument, unplaced, objects, wholes) for argument in arguments]
        # PyTorch mixes types as the classic rules do.
        is_classic = any(isinstance(form, ArraySpec) and form.is_from_pytorch for form in forms)
        semantics = context.changed(is_in_element=False, is_classic=is_classic, trace=self._trace)
        with semantics, journal(is_outermost=True) as written, following(self._tape, self._manner):
            returned = _run(callee(function), name, values, keywords)
            if not self._arrays.keys() >= written.before.keys():
                raise DefinitionError(user_origin(name).explain(OUT_OF_REACH, "Pass it as an argument."))
            self._changed = [memory for memory in self._arrays if memory.is_changed]
            for memory in self._changed:
                self._add_output(Tensor(memory.buffer), memory.first.shape)
            self._passed_back: list[Memory] = []
            self._views: dict[int, tuple[Memory, ArrayView]] = {}
            # The function's result, with the position of an output in place of each tensor, or from -1 down, of one
            # of the arrays that are `passed_back`.
            self.result = self._collect(returned)
            # Whether it is called for what it does. With these sizes that may be nothing.
            self.is_procedure = bool(self._changed or (not self.outputs and sees_through.get()))
            if self.is_procedure and not self.outputs:
                self.outputs.append(ops.zeros((), "bool"))
            self.outputs[:1] = map(unless_raised, self.outputs[:1])
        if not self.outputs:
            raise DefinitionError(
                user_origin(name).explain(
                    f"{name} returns no tensor, and changes no array.",
                    "Return a tensor, or a tuple, list or dict of them.",
                )
            )
        refuse_spoiled(producers_behind(self.outputs))
        self.outputs = list(map(tensor_of, pruned(list(map(buffer_of, self.outputs)))))
        stages = producers_behind(self.outputs)
        self._drop_unread(captured, stages)
        places = {buffer_of(tensor): position for position, tensor in enumerate(self.inputs)}
        # Positions among the inputs: of what is changed, what is returned as it is, and what an output is a view of.
        self.changed, self.passed_back = (
            [places[m.first] for m in each] for each in (self._changed, self._passed_back)
        )
        self.views = {k: (places[m.first], view) for k, (m, view) in self._views.items() if m.first in places}
        positions = {tensor.name: position for position, tensor in enumerate(self.inputs)}
        # The inputs that the function has taken to be different arrays.
        self.told_apart = [
            (positions[memory_of(each).argument], positions[other], origin)
            for each in stand_ins
            if isinstance(each, Tensor) and memory_of(each).argument in positions
            for other, origin in memory_of(each).told_from.items()
            if other in positions and other != memory_of(each).argument
        ]
        given = {producer_of(tensor) for tensor in self.inputs}
        given |= {made_by(state) for op in stages if isinstance(op, Recurrence) for state in op.states}
        self.constants = [tensor_of(op.outputs[0]) for op in stages if isinstance(op, Input) and op not in given]
        for tensor in self.constants:
            if held_values(buffer_of(tensor)) is None:
                rule = f"The placeholder {tensor.name} is not an argument of {name}, so no call can give it values."
                raise DefinitionError(producer_of(tensor).origin.explain(rule, f"Make it a parameter of {name}."))
        self._passed = self._scalars(used := host_variables(stages), counts)
        for count in counts:
            assert sizes is not None
            others = [{**sizes, count.name: sizes[count.name] + more} for more in (1, 2, 16)]
            is_idle = not (self._manner.has_kept_loops and any(map(self.accepts, others)))
            self._manner.has_idle_counts |= is_idle and held_node(self.sizes[count.name]) in used
        del self._manner  # which leads to all that the function can read
        self.args: list[Any] = [*self.inputs, *self.constants, *map(PrimExpr, self._passed), *self.outputs]
        # The positions among those of each changed input, and of its output.
        self.pairs = tuple((p, k) for k, p in enumerate(self.changed, len(self.args) - len(self.outputs)))

    def values_of(self, sizes: Mapping[str, int]) -> dict[Var, int]:
        return {var: sizes[name] for name, size in self.sizes.items() if isinstance(var := held_node(size), Var)}

    def accepts(self, sizes: Mapping[str, int] | None) -> bool:
        """Whether the function would do the same with these sizes."""
        if sizes is None or self._tape.sizes is None:
            return sizes is None and self._tape.sizes is None
        return self._tape.for_sizes(self.values_of(sizes)) is not None

    def scalar_reader(self, sizes: Mapping[str, int]) -> Reader | None:
        """From the floats of a call to the scalars of the module, if it has any."""
        return self._tape.reader(self._passed, self.values_of(sizes)) if self._passed or self._tape.may_raise else None

    def _scalars(self, used: Sequence[Var], counts: Sequence[Size]) -> list[Var]:
        """In the order of the arguments that they come from."""
        positions, sizes = self._tape.variables, {held_node(size) for size in self.sizes.values()}
        for variable in (held_node(self.sizes[count.name]) for count in counts):
            assert isinstance(variable, Var)
            positions[variable] = self._tape.evaluated(variable)
        for variable in used:
            if variable not in positions and variable not in sizes and not variable.dtype.is_index:
                rule = (
                    f"The variable {variable.name} is not an argument of {self.name}, so no call can give it a value."
                )
                raise DefinitionError(user_origin(self.name).explain(rule, "Pass a float, or use dynamic= for a size."))
        return sorted((variable for variable in used if variable in positions), key=positions.__getitem__)

    def _drop_unread(self, captured: Sequence[Any], stages: Sequence[Producer]) -> None:
        positions = [position for position, form in enumerate(captured) if isinstance(form, ArraySpec)]
        # How many of the inputs are arguments.
        self.given = count = len(self.inputs) - len(positions)
        read = {*stages, *(made_by(memory.first) for memory in (*self._changed, *self._passed_back))}
        tensors = dict(zip(positions, self.inputs[count:], strict=True))
        # Of the captured arrays that no kernel needs.
        self.unread = [position for position, tensor in tensors.items() if producer_of(tensor) not in read]
        self.inputs[count:] = [tensor for tensor in tensors.values() if producer_of(tensor) in read]

    def _stand_in(self, argument: ArraySpec | Scalar | Size) -> Any:
        if isinstance(argument, Size):
            count = self._trace.size(index_of(self.sizes[argument.name], argument.name))
            self._manner.has_counts = not self._manner.fixes_counts
            return count if self._manner.has_counts else operator.index(count)
        if isinstance(argument, Scalar):
            self._scalar_count += 1
            example = (1j if argument.is_complex else 1.0) if argument.dtype is None else argument.dtype.numpy().type(1)
            return from_the_host(self._tape, self._scalar_count - 1, example, argument.name)
        return self._input(argument)

    def _input(self, array: ArraySpec) -> Any:
        shape, order = [self.sizes[n.name] if isinstance(n, Size) else n for n in array.shape], array.order
        tensor = placeholder([shape[axis] for axis in order] if order else shape, array.dtype, array.name)
        self.inputs.append(tensor)
        whole = Tensor(buffer_of(tensor))
        memory_of(whole).argument, memory_of(whole).is_array = array.name, True
        set_order(buffer_of(tensor), array.is_dense)
        given = whole
        if order:
            given = make_view(compute(shape, lambda *i: whole(*(i[d] for d in order)), f"{array.name}.view"), whole)
        self._arrays[memory_of(whole)] = given
        return given

    def _collect(self, value: Any) -> Any:
        if is_group(value) or isinstance(value, dict):
            return map_group(value, self._collect)
        if isinstance(value := constant_array(value), np.ndarray):
            value = constant(value)
        if isinstance(value, TypeName | np.dtype):
            value = np.dtype(value)
        if not isinstance(value, ExprLike):
            if not isinstance(value, int | float | complex | str | np.generic | np.dtype | None):
                rule = f"{self.name} returns a {type(value).__name__}, which a call cannot make anew."
                raise DefinitionError(
                    user_origin(self.name).explain(rule, "Return tensors, in tuples, lists or dicts.")
                )
            return Fixed(type(value), value)
        tensor = ops.asarray(value)
        if is_varying(*buffer_of(tensor).shape):
            return GroupSpec(Trimmed, None, tuple(map(self._collect, with_its_shape(tensor))))
        memory, view = memory_of(tensor), view_in(tensor)
        if self._changed and memory in self._arrays:
            if view is view_in(self._arrays[memory]):
                self._passed_back.append(memory)
                return -len(self._passed_back)
            if view is not None:
                self._views[len(self.outputs)] = memory, view
        return self._add_output(tensor, buffer_of(tensor).shape)

    def _add_output(self, tensor: Tensor, shape: tuple[Expr, ...]) -> int:
        buffer = buffer_of(tensor)
        is_new = not isinstance(producer_of(tensor), Input) and buffer not in map(buffer_of, self.outputs)
        if buffer.shape != shape:
            buffer = buffer_of(compute(list(map(PrimExpr, shape)), lambda *i: tensor(*i), tensor.name))
        self.outputs.append(tensor_of(buffer) if is_new else ops.copy(tensor_of(buffer)))
        return len(self.outputs) - 1


def _argument(form: Any, stand_ins: Iterator[Any], objects: Sequence[Any], wholes: dict[int, Tensor]) -> Any:
    if isinstance(form, GroupSpec):
        items = [_argument(item, stand_ins, objects, wholes) for item in form.items]
        if form.cls is not Overlapping:
            return regroup(form, items)
        number, place = json.loads(items[1])
        whole = wholes.setdefault(number, items[0])
        return whole if place is None else strided(whole, *place)
    if isinstance(form, Held):
        return objects[form.position]
    return form.value if isinstance(form, Fixed) else next(stand_ins)


def assemble(result: Any, outputs: Sequence[Any]) -> Any:
    """What the function returned, with arrays in place of its tensors."""
    if isinstance(result, int):
        return outputs[result]
    return (
        regroup(result, [assemble(x, outputs) for x in result.items]) if isinstance(result, GroupSpec) else result.value
    )


def assembler(result: Any) -> Callable[[Sequence[Any]], Any]:
    """`assemble` for one result, which is quicker if that is one tensor or a plain sequence of them."""
    if isinstance(result, GroupSpec) and result.cls in (tuple, list) and all(type(x) is int for x in result.items):
        return result.cls
    return operator.itemgetter(result) if isinstance(result, int) else functools.partial(assemble, result)


def wants_a_tensor(error: Exception) -> bool:
    """Whether it comes from NumPy's being given a tensor: as an index, say, or to store."""
    frames = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    is_refused = bool(frames & {"__array__", "writable"}) or "element with a sequence" in str(error)
    return isinstance(error, DefinitionError) and (is_refused or isinstance(error.__cause__, IndexError))


def _run(function: Callable[..., Any], name: str, values: Sequence[Any], keywords: Sequence[str]) -> Any:
    split, before = len(values) - len(keywords), _contents(values)
    try:
        with refusing_caught_errors():
            result = function(*values[:split], **dict(zip(keywords, values[split:], strict=True)))
    except IndexError as error:
        refuse_numpy_index(error)
        raise
    except DefinitionError as error:
        if not re.match(r"[^\n]+:\d+: ", str(error)):
            error.args = (origin_of(error).explain(str(error)),)
        raise
    except (TypeError, ValueError, AttributeError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if _CALLS_A_SIZE.match(str(error)) and "size" in frame.f_code.co_names:
            rule = "As in NumPy, a tensor's .size is the number of its elements, and not a method."
            raise DefinitionError(origin_of(error).explain(rule, "Write x.shape[0] for x.size(0).")) from error
        if not _BLAMES_A_STAND_IN.search(str(error)) and frame.f_globals.get("__name__") != Whole.__module__:
            raise
        remedy = (
            "A tensor has no values yet, and only part of NumPy's interface. Write this with the functions of kg.ops."
        )
        raise NotConstantError(origin_of(error).explain(f"{error}.".replace("..", "."), remedy)) from error
    if list(map(id, before)) != list(map(id, _contents(values))):
        raise DefinitionError(
            user_origin(name).explain(
                f"{name} changes a list or a dict that it is passed, and the caller would not see that.",
                "Change a copy, made by list(...) or dict(...), and return it.",
            )
        )
    return result


def _contents(group: Any) -> list[Any]:
    items = [*group, *group.values()] if isinstance(group, dict) else group
    return [each for item in items for each in (item, *(_contents(item) if is_group(item) else ()))]
