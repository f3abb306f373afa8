"""Operations whose code the user writes: `te.extern`, and tensor intrinsics."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir import expr as ir
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr
from kernelgen._core.ir.walk import relocate, substitute_in
from kernelgen._core.origin import Origin, user_origin
from kernelgen._language.tensor import context
from kernelgen._language.tensor.calls import as_statement
from kernelgen._language.tensor.declare import current_tag, parse_shape
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.one_or_many import as_list, one_or_list
from kernelgen._language.tensor.pointers import Buffer, Stmt, compact_strides, decl_buffer
from kernelgen._language.tensor.tensor import ComputeOp, Operation, Tensor, new_buffer, output_names
from kernelgen.errors import DefinitionError


class ExternOp(Operation):
    """Tensors that imperative code computes."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[ir.Buffer],
        code: Stmt,
        views: Mapping[ir.Buffer, ir.Buffer],
        origin: Origin,
    ) -> None:
        super().__init__(name, outputs, origin)
        self._inputs, self._code = list(inputs), code
        # The tensor's buffer for each flat buffer that the code uses.
        self._views = dict(views)

    @property
    def input_tensors(self) -> list[Tensor]:
        return list(self._inputs)

    @property
    def body(self) -> Stmt:
        """Its statements."""
        return self._code


def _view(tensor: ir.Buffer, declared: Buffer | None = None) -> Buffer:
    if declared is None:
        return Buffer(tensor.name, tensor.dtype, tensor.shape)
    if not isinstance(declared, Buffer) or (declared._memory.dtype, len(declared._shape)) != (
        tensor.dtype,
        len(tensor.shape),
    ):
        raise DefinitionError(
            f"{declared!r} cannot stand for {tensor.name}: it must be a decl_buffer of the same dtype and rank."
        )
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
    if not all(isinstance(tensor, Tensor) for tensor in inputs):
        raise DefinitionError(origin.explain("The inputs of te.extern must be tensors."))
    inputs = [tensor._as_tensor() for tensor in inputs]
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
    tensors = [*(tensor._buffer for tensor in inputs), *outputs]
    views = list(map(_view, tensors, [*declared_in, *declared_out]))
    with context.changed(is_in_element=context.current().trace is not None or context.is_in_element()):
        code = as_statement(fcompute(views[: len(inputs)], views[len(inputs) :]))

    values: dict[Expr, Expr] = {}
    for view, tensor in zip(views, tensors, strict=True):
        if mismatch := view._bind(tensor.shape, compact_strides(tensor.shape), make.ZERO, values):
            raise DefinitionError(
                origin.explain(f"{mismatch}.", "A tensor is row-major with no gaps: declare strides as te.var.")
            )
    flat = {
        view._memory: replace(view._memory, shape=(make.product(t.shape),))
        for view, t in zip(views, tensors, strict=True)
    }
    body = relocate(substitute_in(code._body, values), flat, lambda _, indices: indices)
    sources = {
        memory: tensor
        for view, tensor in zip(views, tensors, strict=True)
        for memory in (view._memory, flat[view._memory])
    }
    op = ExternOp(name, inputs, outputs, Stmt(body, code._imports), sources, origin)
    op.tag, op.attrs = tag or current_tag(), dict(attrs or {})
    return one_or_list(op._tensors)


def _output_types(dtype: Any, inputs: Sequence[Tensor], declared: Sequence[Any], origin: Origin) -> list[Any]:
    if all(isinstance(buffer, Buffer) for buffer in declared):
        return [buffer.dtype for buffer in declared]
    if dtype is None and len({tensor.dtype for tensor in inputs}) != 1:
        raise DefinitionError(origin.explain("The type of the output does not follow from the inputs. Give dtype=."))
    return list(dtype) if isinstance(dtype, tuple | list) else [dtype or inputs[0].dtype] * len(declared)


@dataclass(frozen=True, eq=False, repr=False)
class TensorIntrin:
    """A small computation, and code that performs it. See `Stage.tensorize`."""

    name: str
    _definition: Definition
    # The buffer that the code uses for each tensor of the definition.
    _buffers: dict[ir.Buffer, Buffer]
    # The whole computation; and for a reduction, optionally, its start and one more part of it.
    _body: Stmt | None
    _reset: Stmt | None
    _update: Stmt | None

    def __repr__(self) -> str:
        return self.name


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
    if not isinstance(op, ComputeOp):
        raise DefinitionError(f"A tensor intrinsic is declared for the op of a te.compute, not for {op!r}.")
    inputs, outputs = op.input_tensors, op._tensors
    options = dict(default_buffer_params or {})
    buffers = {
        t._buffer: _view(t._buffer, (binds or {}).get(t) or decl_buffer(t.shape, t.dtype, t.name, **options))
        for t in (*inputs, *outputs)
    }
    given = [[buffers[tensor._buffer] for tensor in side] for side in (inputs, outputs)]
    code = fcompute(*given, *([scalar_params] if scalar_params else []))
    parts = list(code) if isinstance(code, tuple | list) and len(code) == 3 else [code, None, None]
    body, reset, update = (None if part is None else as_statement(part) for part in parts)
    return TensorIntrin(str(name), op._definition, buffers, body, reset, update)
