"""Definitions as JSON, and their fingerprints."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from kernelgen._core.arith.poly import Poly, is_polynomial
from kernelgen._core.ir import expr as ir
from kernelgen._core.ir.program import Check
from kernelgen._core.ir.serialize import IR, MALFORMED, Codec, Form, form_of
from kernelgen._core.ir.varying import Varying, varyings
from kernelgen._core.ir.walk import variables
from kernelgen._core.origin import Origin
from kernelgen._language.tensor.axis import TAG_VARIABLES, Axis
from kernelgen._language.tensor.calls import PackedCall
from kernelgen._language.tensor.control import Carried, Loop
from kernelgen._language.tensor.definition import Definition, Reduction
from kernelgen._language.tensor.expression import PrimExpr, held_node
from kernelgen._language.tensor.extern import TensorIntrin, intrinsic_of
from kernelgen._language.tensor.producers import Code, Computed, Imperative, Input, Producer, TensorBuffer, new_buffer
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.region import UpdateRegion
from kernelgen._language.tensor.tensor import (
    Tensor,
    buffer_of,
    outputs_of,
    producer_of,
    producers_behind,
    tensor_of,
)
from kernelgen._language.tensor.update import Update
from kernelgen._language.tensor.views import BufferView, Intrinsic
from kernelgen.errors import FormatError

FORMAT = 1
# The fields that are only for people. The `name` of an expression that is not a variable says what it does.
_LABELS = ("name", "origin", "labels")


def definition_to_json(outputs: Sequence[Tensor], args: Sequence[Tensor | PrimExpr] = ()) -> dict[str, Any]:
    """Some tensors, all that they depend on, and the arguments of a build. Constants become plain inputs."""
    return {"format": FORMAT, **CODEC.to_json(_root(outputs, args), keeps_ages=True)}


def definition_from_json(stored: Mapping[str, Any]) -> tuple[list[Tensor], list[Tensor | PrimExpr]]:
    """New outputs and arguments that are like those stored. They may call C functions, as the stored ones did."""
    check_format(stored, "definition")
    try:
        _, outputs, args = CODEC.from_json(stored)
        return list(outputs), list(args)
    except MALFORMED as error:
        raise FormatError(f"This stored definition is damaged: {error!r}") from None


def fingerprint(outputs: Sequence[Tensor], args: Sequence[Tensor | PrimExpr] = ()) -> str:
    """The same for definitions that are written alike, whatever their names, tags, lines and process."""
    return digest(_ANONYMOUS.to_json(_root(outputs, args)))


def digest(stored: object) -> str:
    return hashlib.sha256(json.dumps(stored).encode()).hexdigest()


def check_format(stored: object, what: str) -> None:
    found = stored.get("format") if isinstance(stored, Mapping) else None
    if found is None:
        raise FormatError(f"This is not a stored {what}: it has no format.")
    if found != FORMAT:
        raise FormatError(f"This stored {what} has the format {found!r}, and this kernelgen reads format {FORMAT}.")


def _root(outputs: Sequence[Tensor], args: Sequence[Tensor | PrimExpr]) -> tuple[Any, ...]:
    return producers_behind(tensor for tensor in (*outputs, *args) if isinstance(tensor, Tensor)), outputs, args


def _variable_fields(var: ir.Var) -> dict[str, Any]:
    return {"thread": var.name} if TAG_VARIABLES.get(var.name) is var else IR.forms[ir.Var].fields(var)


def _variable(thread: str = "", **fields: Any) -> ir.Var:
    return TAG_VARIABLES[thread] if thread else ir.Var(**fields)


def _producer_form(tag: str, fields: Any, make: Any) -> Form:
    def all_fields(op: Producer) -> dict[str, Any]:
        attrs = [[key, value] for key, value in op.attrs.items() if isinstance(key, str) and _is_plain(value)]
        conditions, messages = [c.condition for c in op.requirements], [c.message for c in op.requirements]
        own = {"name": op.name, "labels": [str(op.tag), attrs, messages], "requirements": conditions, **fields(op)}
        # A variable is made before all else, so what it knows is stored with those who use it.
        known = varyings(op.index) if isinstance(op, Loop) else []
        ranges = [[var, var.start, var.stop, var.source] for var in (*op.varyings, *known)]
        return own | ({"ranges": ranges, "arms": op.arms} if ranges or op.arms else {})

    def labelled(
        labels: Any, requirements: Sequence[ir.Expr], ranges: Any = (), arms: Any = (), **given: Any
    ) -> Producer:
        for var, *known in ranges:
            var.start, var.stop, var.source = known
        op: Producer = make(**given)
        op.arms = arms
        op.tag, op.attrs, op.requirements = labels[0], dict(labels[1]), tuple(map(Check, requirements, labels[2]))
        return op

    return Form(tag, all_fields, labelled)


def _is_plain(value: object) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    return value is None or type(value) in (bool, int, float, str)


def _scan_fields(op: Recurrence) -> dict[str, Any]:
    init, update, state = (list(map(tensor_of, buffers)) for buffers in (op.inits, op.updates, op.states))
    return {"init": init, "update": update, "state": state, "origin": op.origin, "outputs": op.outputs, "time": op.time}


def _scan(name: str, init: Any, update: Any, state: Any, origin: Origin, outputs: Any, time: Axis) -> Recurrence:
    inits, updates, states = (list(map(buffer_of, tensors)) for tensors in (init, update, state))
    op = Recurrence(name, inits, updates, states, origin, outputs)
    op.time = time
    return op


def _extern_fields(op: Imperative) -> dict[str, Any]:
    inputs, views = list(map(tensor_of, op.inputs)), list(op.views.items())
    return {"inputs": inputs, "outputs": op.outputs, "code": op.code, "views": views, "origin": op.origin}


def _extern(inputs: Sequence[Tensor], **fields: Any) -> Imperative:
    return Imperative(inputs=list(map(buffer_of, inputs)), **fields)


def _loop_fields(op: Loop) -> dict[str, Any]:
    carried = {name: list(map(tensor_of, getattr(op, name))) for name in ("inits", "states", "nexts")}
    return carried | {name: getattr(op, name) for name in ("index", "flag", "origin", "outputs", "arm", "axis")}


def _loop(name: str, inits: Any, states: Any, nexts: Any, axis: Axis, index: Varying, **fields: Any) -> Loop:
    first, state, last = (list(map(buffer_of, tensors)) for tensors in (inits, states, nexts))
    op = Loop(index, first, state, last, **fields)
    op.axis = axis
    return op


def _update_fields(op: Update) -> dict[str, Any]:
    own = {"outputs": op.outputs, "origin": op.origin, "region": op.region, "combine": op.combine}
    return {"inputs": list(map(tensor_of, op.inputs)), **own}


def _update(inputs: Sequence[Tensor], **fields: Any) -> Update:
    return Update(base=buffer_of(inputs[0]), patch=buffer_of(inputs[1]), **fields)


def _key(field: str) -> str:
    """What the format calls a field of a view or of an intrinsic."""
    return field if field in ("name", "offset_factor") else "_buffers" if field == "views" else f"_{field}"


def _keyed(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {_key(name): list(value.items()) if name == "views" else value for name, value in fields.items()}


def _view(**fields: Any) -> BufferView:
    view = BufferView(fields["name"], fields["_memory"].dtype, fields["_shape"])
    vars(view).update({name: fields[_key(name)] for name in vars(view)})
    return view


def _intrinsic(name: str, _definition: Any, _buffers: Any, _body: Any, _reset: Any, _update: Any) -> TensorIntrin:
    return TensorIntrin(Intrinsic(name, _definition, dict(_buffers), _body, _reset, _update))


CODEC = Codec(
    IR.forms
    | {cls: form_of(cls) for cls in (Axis, Reduction, Definition, PackedCall, UpdateRegion)}
    | {
        ir.Var: Form("Var", _variable_fields, _variable),
        PrimExpr: Form("PrimExpr", lambda value: {"node": held_node(value)}, PrimExpr),
        TensorBuffer: Form("TensorBuffer", lambda b: {"name": b.name, "dtype": b.dtype, "shape": b.shape}, new_buffer),
        Tensor: Form(
            "Tensor", lambda t: {"op": producer_of(t), "index": t.value_index}, lambda op, index: outputs_of(op)[index]
        ),
        Input: _producer_form("PlaceholderOp", lambda op: {"outputs": op.outputs, "origin": op.origin}, Input),
        Computed: _producer_form("ComputeOp", lambda op: {"definition": op.definition}, Computed),
        Recurrence: _producer_form("ScanOp", _scan_fields, _scan),
        Imperative: _producer_form("ExternOp", _extern_fields, _extern),
        Varying: Form("Varying", lambda var: {"name": var.name}, Varying),
        Carried: _producer_form("CarriedOp", lambda op: {"outputs": op.outputs, "origin": op.origin}, Carried),
        Loop: _producer_form("LoopOp", _loop_fields, _loop),
        Update: _producer_form("UpdateOp", _update_fields, _update),
        Code: Form("Stmt", lambda code: _keyed(vars(code)), lambda _body, _imports: Code(_body, _imports)),
        BufferView: Form("View", lambda view: _keyed(vars(view)), _view),
        TensorIntrin: Form("TensorIntrin", lambda face: _keyed(vars(intrinsic_of(face))), _intrinsic),
    }
)


def _anonymous(cls: type, form: Form) -> Form:
    def fields(node: Any) -> dict[str, Any]:
        return {name: value for name, value in form.fields(node).items() if name not in _LABELS}

    def op_fields(node: ir.Expr) -> dict[str, Any]:
        return (_terms(node) if is_polynomial(node) else None) or form.fields(node)

    if cls is ir.Fault:  # its operand is only for the message
        return form._replace(fields=lambda fault: {"message": fault.message, "dtype": fault.dtype})
    return form._replace(fields=op_fields if issubclass(cls, ir.Expr) and not issubclass(cls, ir.Var) else fields)


def _terms(index: ir.Expr) -> dict[str, Any] | None:
    """A polynomial in the order of its variables' ages. As an expression, it has its sizes in order of name."""

    def age(atom: ir.Expr) -> tuple[Any, ...]:
        return sorted(var.serial for var in variables(atom)), atom.height

    poly = Poly.of(index)
    if index in poly.atoms:
        return None
    terms = [(sorted(monomial, key=age), factor) for monomial, factor in poly.terms.items()]
    return {"terms": sorted(terms, key=lambda term: (list(map(age, term[0])), term[1]))}


_ANONYMOUS = Codec({cls: _anonymous(cls, form) for cls, form in CODEC.forms.items()})
