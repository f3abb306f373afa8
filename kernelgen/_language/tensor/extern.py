"""Operations whose code the user writes: `te.extern`, and tensor intrinsics."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir import expr as ir
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr
from kernelgen._core.ir.walk import relocate, substitute_in
from kernelgen._core.origin import Origin, user_origin
from kernelgen._language.tensor import context
from kernelgen._language.tensor.calls import code_of
from kernelgen._language.tensor.declare import current_tag, parse_shape
from kernelgen._language.tensor.one_or_many import as_list, one_or_list
from kernelgen._language.tensor.pointers import Buffer, Stmt, decl_buffer, view_of
from kernelgen._language.tensor.producers import Code, Computed, Imperative, new_buffer, output_names
from kernelgen._language.tensor.tensor import (
    ComputeOp,
    Operation,
    Tensor,
    buffer_of,
    outputs_of,
    producer_of,
    tensor_of,
)
from kernelgen._language.tensor.views import BufferView, Intrinsic, compact_strides
from kernelgen._language.tensor.whole import as_tensor
from kernelgen._language.tensor.wording import shown
from kernelgen.errors import DefinitionError


class ExternOp(Operation, record=Imperative):
    """Tensors that imperative code computes."""

    _producer: Imperative

    @property
    def body(self) -> Stmt:
        """Its statements."""
        return Stmt(self._producer.code)


def _declared(tensor: ir.Buffer, declared: Buffer | None) -> Buffer:
    if declared is None:
        return Buffer(BufferView(tensor.name, tensor.dtype, tensor.shape))
    if not isinstance(declared, Buffer) or (declared.dtype, len(declared.shape)) != (
        str(tensor.dtype),
        len(tensor.shape),
    ):
        rule = f"{shown(declared, opens=True)} cannot stand for {tensor.name}"
        raise DefinitionError(f"{rule}: it must be a decl_buffer of the same dtype and rank.")
    return declared


def extern(
    shape: Any,
    inputs: Sequence[Tensor],
    fcompute: Callable[[list[Buffer], list[Buffer]], object],
    name: str = "extern",
    dtype: Any = None,
    in_buffers: Any = None,
    out_buffers: Any = None,
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
) -> Any:
    """The tensors that the code from `fcompute(ins, outs)` writes; several if `shape` is a list of shapes."""
    name, inputs, origin = str(name), as_list(inputs), user_origin(str(name))
    if wrong := [each for each in inputs if not isinstance(each, Tensor)]:
        raise DefinitionError(origin.explain(f"The inputs of te.extern must be tensors, not {shown(wrong[0])}."))
    inputs = [as_tensor(tensor) for tensor in inputs]
    shapes = (
        list(shape) if isinstance(shape, tuple | list) and shape and isinstance(shape[0], tuple | list) else [shape]
    )
    declared_in = [None] * len(inputs) if in_buffers is None else as_list(in_buffers)
    declared_out = [None] * len(shapes) if out_buffers is None else as_list(out_buffers)
    dtypes = _output_types(dtype, inputs, declared_out, origin)
    if (len(declared_in), len(declared_out), len(dtypes)) != (len(inputs), len(shapes), len(shapes)):
        raise DefinitionError(
            origin.explain("Give one buffer for each input, and one buffer and dtype for each shape.")
        )
    names = output_names(name, len(shapes))
    outputs = [new_buffer(n, parse_dtype(t), parse_shape(s, n)) for n, t, s in zip(names, dtypes, shapes, strict=True)]
    sources = list(map(buffer_of, inputs))
    buffers = list(map(_declared, [*sources, *outputs], [*declared_in, *declared_out]))
    with context.changed(is_in_element=context.current().trace is not None or context.is_in_element()):
        code = code_of(fcompute(buffers[: len(inputs)], buffers[len(inputs) :]))

    values: dict[Expr, Expr] = {}
    pairs = list(zip(map(view_of, buffers), [*sources, *outputs], strict=True))
    for view, tensor in pairs:
        if mismatch := view.bind(tensor.shape, compact_strides(tensor.shape), make.ZERO, values):
            raise DefinitionError(
                origin.explain(f"{mismatch}.", "A tensor is row-major with no gaps: declare strides as te.var.")
            )
    flat = {view.memory: replace(view.memory, shape=(make.product(tensor.shape),)) for view, tensor in pairs}
    body = relocate(substitute_in(code.body, values), flat, lambda _, indices: indices)
    views = {memory: tensor for view, tensor in pairs for memory in (view.memory, flat[view.memory])}
    producer = Imperative(name, sources, outputs, Code(body, code.imports), views, origin)
    producer.tag, producer.attrs = tag or current_tag(), dict(attrs or {})
    return one_or_list(outputs_of(producer))


def _output_types(dtype: Any, inputs: Sequence[Tensor], declared: Sequence[Any], origin: Origin) -> list[Any]:
    if all(isinstance(buffer, Buffer) for buffer in declared):
        return [buffer.dtype for buffer in declared]
    if dtype is None and len({tensor.dtype for tensor in inputs}) != 1:
        raise DefinitionError(origin.explain("The type of the output does not follow from the inputs. Give dtype=."))
    return list(dtype) if isinstance(dtype, tuple | list) else [dtype or inputs[0].dtype] * len(declared)


class TensorIntrin:
    """A small computation, and code that performs it. See `Stage.tensorize`."""

    def __init__(self, intrinsic: Intrinsic) -> None:
        self.name, self._intrinsic = intrinsic.name, intrinsic

    def __repr__(self) -> str:
        return self.name


def intrinsic_of(face: TensorIntrin) -> Intrinsic:
    return face._intrinsic  # noqa: SLF001


def decl_tensor_intrin(
    op: ComputeOp,
    fcompute: Callable[..., Any],
    name: str = "tensor_intrin",
    binds: Mapping[Tensor, Buffer] | None = None,
    scalar_params: Sequence[object] | None = None,
    default_buffer_params: Mapping[str, Any] | None = None,
) -> TensorIntrin:
    """Declares that the code from `fcompute(ins, outs)` computes `op`.

    For a reduction it may give `(body, reset, update)`: all of it, the start of a sum, and the
    addition of one more part. Only then can it be used with reduction loops outside it.
    """
    if not isinstance(op, ComputeOp) or not isinstance(producer := producer_of(op), Computed):
        raise DefinitionError(f"A tensor intrinsic is declared for the op of a te.compute, not for {shown(op)}.")
    options = dict(default_buffer_params or {})

    def declared(buffer: ir.Buffer) -> Buffer:
        t = tensor_of(buffer)
        return _declared(buffer, (binds or {}).get(t) or decl_buffer(t.shape, t.dtype, t.name, **options))

    buffers = {buffer: declared(buffer) for buffer in (*producer.inputs, *producer.outputs)}
    given = [[buffers[buffer] for buffer in side] for side in (producer.inputs, producer.outputs)]
    code = fcompute(*given, *([scalar_params] if scalar_params else []))
    parts = list(code) if isinstance(code, tuple | list) and len(code) == 3 else [code, None, None]
    body, reset, update = (None if part is None else code_of(part) for part in parts)
    views = {buffer: view_of(each) for buffer, each in buffers.items()}
    return TensorIntrin(Intrinsic(str(name), producer.definition, views, body, reset, update))
