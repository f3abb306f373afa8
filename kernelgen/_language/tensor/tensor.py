"""Tensors, and the operations that produce them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelgen._core.dtype import DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, int_value
from kernelgen._core.ir.program import Check
from kernelgen._core.origin import Origin
from kernelgen._language.tensor import context
from kernelgen._language.tensor.aliases import Memory
from kernelgen._language.tensor.axis import IterVar
from kernelgen._language.tensor.context import is_in_element
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.expression import ExprLike, PrimExpr, index_of, operand, value_of, whole_operation
from kernelgen._language.tensor.reducers import Reduce
from kernelgen._language.tensor.scalars import Element, HostScalar
from kernelgen._language.tensor.whole import Whole, is_negative, selects_many, uses_an_axis
from kernelgen.errors import DefinitionError


@dataclass(frozen=True, eq=False, repr=False)
class _TensorBuffer(Buffer):
    """Lets a load lead back to the tensor that it reads, and so to the whole graph."""

    tensor: Tensor = field(kw_only=True)


class Tensor(Whole):
    """A multi-dimensional value. `A[i, j]`, `A[i][j]` and `A(i, j)` read one element.

    As a whole it has the operators, methods and slices of a NumPy array, which define new tensors.
    """

    # Makes the rule for its gradient, if that is not to follow from its definition.
    _gradient_rule: Callable[[], Any] | None = None

    def __init__(self, name: str, dtype: DType, shape: Sequence[Expr]) -> None:
        self._buffer: Buffer = _TensorBuffer(name, dtype, tuple(shape), tensor=self)
        self._op: Operation  # set by the operation that adopts this tensor

    @property
    def op(self) -> Any:
        """The operation that produces this tensor, of whichever kind it is."""
        return self._op

    @property
    def value_index(self) -> int:
        """Which of its operation's outputs this is."""
        return self._op._outputs.index(self._buffer)

    @property
    def name(self) -> str:
        """What loops, source and messages call it."""
        return self._buffer.name

    @property
    def _type(self) -> DType:
        return self._buffer.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each dimension: as Python ints in a jitted function, and elsewhere as expressions."""
        extents, trace = self._buffer.shape, context.current().trace
        if trace is None or is_in_element():
            return _ClassicShape(map(value_of, extents))
        return tuple(trace.size(extent) if (fixed := int_value(extent)) is None else fixed for extent in extents)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._buffer.shape)

    def __getitem__(self, indices: Any) -> Any:
        if isinstance(indices, list) and _lists_rows(self, indices):
            return whole_operation("_select")(self, (indices,))
        given = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        if any(map(selects_many, given)):
            return whole_operation("_select")(self, given)
        if context.stands_for_arrays() and not any(map(uses_an_axis, given)):
            return self._picked(given)
        if not is_in_element() and any(map(is_negative, given)):
            if len(given) < self.ndim and not any(map(uses_an_axis, given)):
                return whole_operation("_select")(self, given)
            ends = (*self.shape, *[0] * len(given))
            given = tuple(i + end if is_negative(i) else i for i, end in zip(given, ends, strict=False))
        return TensorSlice(self, given) if len(given) < self.ndim else self(*given)

    def _picked(self, given: tuple[Any, ...]) -> Any:
        """By NumPy's rules, for indices that are all scalars."""
        if len(given) > self.ndim or not all(map(_is_position, given)):
            return whole_operation("_select")(self, given)
        shape = self.shape
        if not all(-size <= (i if _is_size(i) else int(i)) < size for i, size in zip(given, shape, strict=False)):
            return whole_operation("_select")(self, given)  # which says what is wrong
        positions = tuple(
            i + shape[d] if i < 0 else i for d, i in enumerate(i if _is_size(i) else int(i) for i in given)
        )
        if len(given) < self.ndim:
            return (
                whole_operation("_select")(self, given)
                if any(map(is_negative, given))
                else TensorSlice(self, positions)
            )
        return Element(self(*positions)._node)

    def __call__(self, *indices: object) -> PrimExpr:
        self._check_is_current()
        if len(indices) != self.ndim:
            raise DefinitionError(f"{self.name} has {self.ndim} dimensions, but is read with {len(indices)} indices.")
        if any(isinstance(index, slice) or index is None or index is Ellipsis for index in indices):
            raise DefinitionError(f"{self.name} is read one element at a time: give an index for each dimension.")
        nodes = [operand(index) for index in indices]
        lanes = max((node.dtype.lanes for node in nodes if isinstance(node, Expr)), default=1)
        if lanes > 1:
            return self._gather(nodes, lanes)
        return PrimExpr(Load(self._buffer, [index_of(index, f"An index of {self.name}") for index in indices]))

    def _gather(self, indices: list[Any], lanes: int) -> PrimExpr:
        if self._buffer.dtype.lanes > 1:
            raise DefinitionError(f"{self.name} holds vectors, so its indices must be scalars.")
        elements = [self(*(_lane_of(index, lane) for index in indices))._as_node() for lane in range(lanes)]
        return PrimExpr(make.pack(elements))

    def _as_node(self) -> Expr:
        if self.ndim:
            raise DefinitionError(f"{self.name} is a whole tensor. Read one element of it, inside a te.compute.")
        self._check_is_current()
        return Load(self._buffer, ())

    def _as_tensor(self) -> Tensor:
        self._check_is_current()
        return self

    @functools.cached_property
    def _memory(self) -> Memory:
        return Memory()

    def _check_is_current(self) -> None:
        if context.current().trace is not None:
            self._memory.check()

    def _is_array(self) -> bool:
        return self.ndim > 0 or self._memory.is_array

    def _unshared(self) -> Tensor:
        """What NumPy would copy. It takes no stage, but `+=` tells the two apart."""
        if not context.stands_for_arrays():
            return self
        twin = object.__new__(Tensor)
        twin._buffer, twin._op, twin._memory = self._buffer, self._op, Memory(is_array=self._memory.is_array)
        return twin

    def _compared(self, name: str, other: object) -> Any:
        return _Equality(name, self, other)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype!r})"


def _lists_rows(tensor: Tensor, indices: list[object]) -> bool:
    """Classic programs give an element's indices as a list. For NumPy, a list of numbers picks rows."""
    if context.stands_for_arrays():
        return not any(map(uses_an_axis, indices))
    return not is_in_element() and not any(isinstance(index, ExprLike | slice) for index in indices)


def _is_size(index: object) -> bool:
    return isinstance(index, HostScalar) and type(index._example) is int


def _is_position(index: object) -> bool:
    is_numpys = isinstance(index, np.ndarray | np.generic) and index.dtype.kind in "iu"
    return _is_size(index) or is_numpys or (isinstance(index, int) and not isinstance(index, bool))


class _Equality(Tensor):
    """`a == b` or `a != b`. Lists and dicts only ask for its truth, so it is defined when first used as a tensor."""

    def __init__(self, name: str, a: Whole, b: object) -> None:
        self._question, self._context = (name, a, b), context.current()

    def __getattr__(self, attribute: str) -> Any:
        if attribute not in ("_buffer", "_op"):
            return super().__getattr__(attribute)  # type: ignore[misc]
        name, a, b = self._question
        with context.changed(**self._context._asdict()):
            result = whole_operation(name)(a, b)
        self._buffer, self._op = result._buffer, result._op
        object.__setattr__(self._buffer, "tensor", self)
        return getattr(self, attribute)

    def __bool__(self) -> bool:
        name, a, b = self._question
        if (not isinstance(b, ExprLike) and a.ndim == 0) or context.is_asked_by_traced_code():
            self._refuse_a_test("Python's if, and, or, not and in cannot test")
        return (a is b) == (name == "equal")


def _lane_of(index: Any, lane: int) -> object:
    return PrimExpr(make.lane(index, lane)) if isinstance(index, Expr) else index


class _ClassicShape(tuple[PrimExpr, ...]):
    """A tuple that also equals, and can be joined to, a list: classic programs use both."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | list) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Any) -> Any:
        return [*self, *other] if isinstance(other, list) else (*self, *other)

    def __radd__(self, other: Any) -> Any:
        return [*other, *self] if isinstance(other, list) else (*other, *self)

    __hash__ = tuple.__hash__


class TensorSlice(Whole):
    """A tensor with some of its indices given. Used as a whole, it is that part of the tensor."""

    def __init__(self, tensor: Tensor, indices: tuple[object, ...]) -> None:
        self._tensor, self._indices = tensor, indices
        self._part: Tensor | None = None

    @property
    def name(self) -> str:
        return self._tensor.name

    @property
    def _type(self) -> DType:
        return self._tensor._type

    @property
    def shape(self) -> tuple[Any, ...]:
        whole = self._tensor.shape
        return type(whole)(whole[len(self._indices) :])

    @property
    def op(self) -> Any:
        return self._as_tensor().op

    def __getitem__(self, indices: Any) -> Any:
        given = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        if any(map(selects_many, given)) or (isinstance(indices, list) and _lists_rows(self._tensor, indices)):
            return self._as_tensor()[indices]
        return self._tensor[self._indices + given]

    def _as_node(self) -> Expr:
        return self._tensor(*self._indices)._as_node()

    def _as_tensor(self) -> Tensor:
        if any(map(uses_an_axis, self._indices)):
            self._as_node()  # refuses an element's read that has too few indices
        if self._part is None:
            self._part = whole_operation("_select")(self._tensor, self._indices)
        return self._part._as_tensor()

    def _compared(self, name: str, other: object) -> Any:
        return _Equality(name, self, other)


class Operation:
    """What produces one or more tensors."""

    def __init__(
        self,
        name: str,
        outputs: Sequence[Buffer],
        origin: Origin,
        tag: str = "",
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.tag, self.attrs = name, tag, dict(attrs or {})
        self._outputs, self._origin = tuple(outputs), origin
        # What a call's sizes must meet for the operation to have a meaning.
        self._requirements: tuple[Check, ...] = ()
        for tensor in map(tensor_of, outputs):
            # A schedule's rewritten operation shares its outputs with the one that the user defined.
            if not hasattr(tensor, "_op"):
                tensor._op = self

    @property
    def num_outputs(self) -> int:
        """How many tensors it produces."""
        return len(self._outputs)

    @property
    def input_tensors(self) -> list[Tensor]:
        """The tensors that it reads."""
        return []

    def output(self, index: int) -> Tensor:
        """One of the tensors that it produces."""
        return tensor_of(self._outputs[index])

    @property
    def _tensors(self) -> list[Tensor]:
        return list(map(tensor_of, self._outputs))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class PlaceholderOp(Operation):
    """An input."""

    # The NumPy array that a constant holds.
    _values: Any = None

    @property
    def shape(self) -> tuple[PrimExpr, ...]:
        """The size of each dimension."""
        return self.output(0).shape

    @property
    def dtype(self) -> str:
        """The type of the elements, by name."""
        return self.output(0).dtype


class ComputeOp(Operation):
    """Tensors whose every element is given by an expression."""

    def __init__(
        self, name: str, definition: Definition, tag: str = "", attrs: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(name, definition.outputs, definition.origin, tag, attrs)
        self._definition = definition

    @property
    def axis(self) -> list[IterVar]:
        """An axis for each dimension of the outputs."""
        return [axis.public for axis in self._definition.axes]

    @property
    def reduce_axis(self) -> list[IterVar]:
        """The axes that it reduces over."""
        return [axis.public for axis in self._definition.reduction_axes]

    @property
    def body(self) -> list[PrimExpr] | list[Reduce]:
        """The expression of each output."""
        values, reduction = self._definition.values, self._definition.reduction
        if reduction is None:
            return [PrimExpr(value) for value in values]
        return [Reduce(reduction, values, position, output.dtype) for position, output in enumerate(self._outputs)]

    @property
    def input_tensors(self) -> list[Tensor]:
        return [tensor_of(buffer) for buffer in self._definition.inputs]


def tensor_of(buffer: Buffer) -> Tensor:
    assert isinstance(buffer, _TensorBuffer)
    return buffer.tensor


def new_buffer(name: str, dtype: DType, shape: Sequence[Expr]) -> Buffer:
    """The buffer of a new tensor, for an operation to adopt."""
    return Tensor(name, dtype, shape)._buffer


def output_names(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}.v{position}" for position in range(count)]


def producers_first(outputs: Sequence[Operation]) -> list[Operation]:
    """The operations that some outputs depend on, themselves included, in an order that can run."""
    ordered: dict[Operation, None] = {}
    stack = [(op, False) for op in reversed(outputs)]
    while stack:
        op, expanded = stack.pop()
        if expanded:
            ordered[op] = None
        elif op not in ordered:
            stack.append((op, True))
            stack.extend((tensor.op, False) for tensor in reversed(op.input_tensors))
    return list(ordered)
