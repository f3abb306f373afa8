"""Where lowering starts: checks what the user passed, and takes the records out of it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from kernelgen._compiler.lower.pipeline import lower
from kernelgen._core.arith.poly import Poly
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.program import Program
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.schedule.schedule import Schedule, planning_of
from kernelgen._language.tensor import pointers
from kernelgen._language.tensor.expression import PrimExpr, node_of
from kernelgen._language.tensor.producers import Input, first_version
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.tensor import Tensor, buffer_of, producer_of, tensor_of
from kernelgen._language.tensor.wording import shown
from kernelgen.errors import DefinitionError


def lower_schedule(
    schedule: Schedule, args: object, name: str, binds: object, origin: Origin, merged: Sequence[tuple[int, int]] = ()
) -> Program:
    """`merged` are the positions of inputs and of outputs that are one array. The program takes only the output."""
    plans, declared = planning_of(schedule).plans, _declared_buffers(binds, origin)
    broadcast = [tensor for tensor, buffer in declared.items() if pointers.view_of(buffer).broadcasts]
    params = _parameters(args, declared, plans, origin)
    buffers = {position: param for position, param in enumerate(params) if isinstance(param, Buffer)}
    in_place = {buffers[source]: buffers[output] for source, output in merged}
    in_place |= _left_out_inputs(
        plans, [each for each in buffers.values() if each not in in_place.values()], params, origin
    )
    return lower(plans, tuple(param for param in params if param not in in_place), broadcast, name, origin, in_place)


def _left_out_inputs(
    plans: Sequence[Plan], outputs: Sequence[Buffer], params: Sequence[Buffer | Var], origin: Origin
) -> dict[Buffer, Buffer]:
    """An input may be left out of the arguments if one of them is an update of it. That array is then both."""
    states = {state for plan in plans if isinstance(plan.producer, Recurrence) for state in plan.producer.states}
    found = {}
    for plan in plans:
        if plan.is_input and (source := plan.outputs[0]) not in params and source not in states:
            updates = [output for output in outputs if first_version(output) is source]
            if len(updates) != 1:
                raise DefinitionError(origin.explain(f"The input {plan.name} is read, but is not among the arguments."))
            found[source] = updates[0]
    return found


def _declared_buffers(binds: object, origin: Origin) -> dict[Buffer, pointers.Buffer]:
    """`binds` by the tensors' own buffers.

    A call reads an array of any strides and offset as its logical value, so those need no code.
    """
    declared = {}
    for tensor, view in binds.items() if isinstance(binds, Mapping) else [(binds, None)] if binds else ():
        if not isinstance(tensor, Tensor) or not isinstance(view, pointers.Buffer):
            raise DefinitionError(origin.explain("binds= maps tensors to buffers from tir.decl_buffer."))
        sizes = zip(pointers.view_of(view).shape, buffer_of(tensor).shape, strict=False)
        if (view.dtype, len(view.shape)) != (tensor.dtype, tensor.ndim) or any(
            (Poly.of(a) - b).constant for a, b in sizes
        ):
            raise DefinitionError(origin.explain(f"{view!r} does not have the dtype and shape of {tensor!r}."))
        declared[buffer_of(tensor)] = view
    return declared


def _parameters(
    args: object, declared: Mapping[Buffer, pointers.Buffer], plans: Sequence[Plan], origin: Origin
) -> tuple[Buffer | Var, ...]:
    if not isinstance(args, Iterable) or isinstance(args, Tensor | str):
        raise DefinitionError(
            origin.explain(
                f"The arguments must be a list of tensors and variables, such as [A, B, C], not {shown(args)}."
            )
        )
    scheduled = {output for plan in plans for output in plan.outputs}
    params: dict[Buffer | Var, None] = {}
    for given in args:
        arg = next((tensor_of(tensor) for tensor, view in declared.items() if view is given), given)
        param = buffer_of(arg) if isinstance(arg, Tensor) else node_of(arg) if isinstance(arg, PrimExpr) else None
        if not isinstance(param, Buffer | Var):
            rule = f"Each argument must be a tensor or a te.var, not {shown(arg)}."
        elif param in params:
            rule = f"{param.name} is listed twice among the arguments."
        elif isinstance(arg, Tensor) and not isinstance(producer_of(arg), Input) and param not in scheduled:
            rule = f"The schedule does not compute the argument {param.name}. Add its op to te.create_schedule."
        else:
            params[param] = None
            continue
        raise DefinitionError(origin.explain(rule))
    return tuple(params)
