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
from kernelgen._core.ir.walk import variables
from kernelgen._core.origin import Origin
from kernelgen._language.tensor import pointers
from kernelgen._language.tensor.axis import TAG_VARIABLES, Axis
from kernelgen._language.tensor.calls import PackedCall
from kernelgen._language.tensor.definition import Definition, Reduction
from kernelgen._language.tensor.expression import PrimExpr
from kernelgen._language.tensor.extern import ExternOp, TensorIntrin
from kernelgen._language.tensor.scan import ScanOp
from kernelgen._language.tensor.tensor import (
    ComputeOp,
    Operation,
    PlaceholderOp,
    Tensor,
    _TensorBuffer,
    new_buffer,
    producers_first,
)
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
    ops = producers_first([tensor.op for tensor in (*outputs, *args) if isinstance(tensor, Tensor)])
    return ops, outputs, args


def _variable_fields(var: ir.Var) -> dict[str, Any]:
    return {"thread": var.name} if TAG_VARIABLES.get(var.name) is var else IR.forms[ir.Var].fields(var)


def _variable(thread: str = "", **fields: Any) -> ir.Var:
    return TAG_VARIABLES[thread] if thread else ir.Var(**fields)


def _operation_form(cls: type, fields: Any, make: Any) -> Form:
    def all_fields(op: Operation) -> dict[str, Any]:
        attrs = [[key, value] for key, value in op.attrs.items() if isinstance(key, str) and _is_plain(value)]
        conditions, messages = [c.condition for c in op._requirements], [c.message for c in op._requirements]
        return {"name": op.name, "labels": [str(op.tag), attrs, messages], "requirements": conditions, **fields(op)}

    def labelled(labels: Any, requirements: Sequence[ir.Expr], **given: Any) -> Operation:
        op: Operation = make(**given)
        op.tag, op.attrs, op._requirements = labels[0], dict(labels[1]), tuple(map(Check, requirements, labels[2]))
        return op

    return Form(cls.__name__, all_fields, labelled)


def _is_plain(value: object) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    return value is None or type(value) in (bool, int, float, str)


def _scan_fields(op: ScanOp) -> dict[str, Any]:
    parts = {"init": op.init, "update": op.update, "state": op.state_placeholder}
    return {**parts, "origin": op._origin, "outputs": op._outputs, "time": op._time}


def _extern_fields(op: ExternOp) -> dict[str, Any]:
    views = list(op._views.items())
    return {"inputs": op._inputs, "outputs": op._outputs, "code": op._code, "views": views, "origin": op._origin}


def _scan(name: str, init: Any, update: Any, state: Any, origin: Origin, outputs: Any, time: Axis) -> ScanOp:
    op = ScanOp(name, list(init), list(update), list(state), origin, outputs)
    op._time = time
    return op


def _view(**fields: Any) -> pointers.Buffer:
    view = pointers.Buffer(fields["name"], fields["_memory"].dtype, fields["_shape"])
    vars(view).update({name: fields[name] for name in vars(view)})
    return view


CODEC = Codec(
    IR.forms
    | {cls: form_of(cls) for cls in (Axis, Reduction, Definition, PackedCall, pointers.Stmt)}
    | {
        ir.Var: Form("Var", _variable_fields, _variable),
        PrimExpr: Form("PrimExpr", lambda value: {"node": value._node}, PrimExpr),
        _TensorBuffer: Form("TensorBuffer", lambda b: {"name": b.name, "dtype": b.dtype, "shape": b.shape}, new_buffer),
        Tensor: Form("Tensor", lambda t: {"op": t.op, "index": t.value_index}, lambda op, index: op.output(index)),
        PlaceholderOp: _operation_form(
            PlaceholderOp, lambda op: {"outputs": op._outputs, "origin": op._origin}, PlaceholderOp
        ),
        ComputeOp: _operation_form(ComputeOp, lambda op: {"definition": op._definition}, ComputeOp),
        ScanOp: _operation_form(ScanOp, _scan_fields, _scan),
        ExternOp: _operation_form(ExternOp, _extern_fields, ExternOp),
        pointers.Buffer: Form("View", lambda view: dict(vars(view)), _view),
        TensorIntrin: Form(
            "TensorIntrin",
            lambda intrinsic: vars(intrinsic) | {"_buffers": list(intrinsic._buffers.items())},
            lambda _buffers, **fields: TensorIntrin(_buffers=dict(_buffers), **fields),
        ),
    }
)


def _anonymous(cls: type, form: Form) -> Form:
    def fields(node: Any) -> dict[str, Any]:
        return {name: value for name, value in form.fields(node).items() if name not in _LABELS}

    def op_fields(node: ir.Expr) -> dict[str, Any]:
        return (_terms(node) if is_polynomial(node) else None) or form.fields(node)

    return form._replace(fields=op_fields if issubclass(cls, ir.Expr) and cls is not ir.Var else fields)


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
