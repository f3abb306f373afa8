"""Tensors and operations as users hold them. Each is a face for a record of `producers`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np

from kernelgen._core.dtype import DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, int_value
from kernelgen._core.ir.varying import is_varying
from kernelgen._language.tensor import context
from kernelgen._language.tensor.axis import IterVar
from kernelgen._language.tensor.context import is_in_element
from kernelgen._language.tensor.expression import (
    ExprLike,
    PrimExpr,
    expr_of,
    held_node,
    index_of,
    operand,
    uses_an_axis,
    value_of,
    whole_operation,
)
from kernelgen._language.tensor.memory import ArrayView, Memory, view_for
from kernelgen._language.tensor.producers import Computed, Input, Producer, TensorBuffer, made_by, producers_first
from kernelgen._language.tensor.reducers import Reduce, Reduced
from kernelgen._language.tensor.scalars import Element, HostScalar, example_of
from kernelgen._language.tensor.whole import Whole, as_tensor, held_type, is_negative, selects_many
from kernelgen._language.tensor.wording import counted, shown
from kernelgen.errors import DefinitionError

Value = TypeVar("Value")


class Tensor(Whole):
    """A multi-dimensional value. `A[i, j]`, `A[i][j]` and `A(i, j)` read one element.

    As a whole it has the operators, methods and slices of a NumPy array, which define new tensors.
    """

    # What messages call it.
    _phrase = "the tensor {0.name}"

    _view: ArrayView | None = None

    def __init__(self, buffer: Buffer) -> None:
        self._memory = Memory(buffer)

    @property
    def _buffer(self) -> Buffer:
        """Its values now. They change only in a jitted function."""
        return self._memory.buffer if self._view is None else self._view.on(self._memory.buffer)

    @property
    def _form(self) -> Buffer | ArrayView:
        """What has its name and shape, which never change."""
        return self._view or self._memory.first

    @property
    def _producer(self) -> Producer:
        return made_by(self._buffer)

    @property
    def op(self) -> Any:
        """The operation that produces this tensor, of whichever kind it is."""
        return operation_of(self._producer)

    @property
    def value_index(self) -> int:
        """Which of its operation's outputs this is."""
        return self._producer.outputs.index(self._buffer)

    @property
    def name(self) -> str:
        """What loops, source and messages call it."""
        return self._form.name

    @property
    def _type(self) -> DType:
        dtype = self._memory.first.dtype
        return dtype.part if self._view and self._view.part else dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each dimension: as Python ints in a jitted function, and elsewhere as expressions."""
        extents, trace = self._form.shape, context.current().trace
        if trace is None or is_in_element():
            return _ClassicShape(map(value_of, extents))
        return tuple(trace.size(extent) if (fixed := int_value(extent)) is None else fixed for extent in extents)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._form.shape)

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
        if len(given) > self.ndim or not all(map(_is_position, given)) or is_varying(*self._form.shape[: len(given)]):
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
        return Element(held_node(self(*positions)))

    def __call__(self, *indices: object) -> PrimExpr:
        if len(indices) != self.ndim:
            rule = (
                f"{self.name} has {counted(self.ndim, 'dimension')}, but is read with {counted(len(indices), 'index')}"
            )
            raise DefinitionError(f"{rule}, in {self.name}[{', '.join(map(shown, indices)) or '()'}].")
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
        elements = [expr_of(self(*(_lane_of(index, lane) for index in indices))) for lane in range(lanes)]
        return PrimExpr(make.pack(elements))

    def _as_node(self) -> Expr:
        if self.ndim:
            raise DefinitionError(f"{self.name} is a whole tensor. Read one element of it, inside a te.compute.")
        return Load(self._buffer, ())

    def _as_tensor(self) -> Tensor:
        return self

    def _is_array(self) -> bool:
        return self.ndim > 0 or self._memory.is_array or self._view is not None

    def _unshared(self) -> Tensor:
        if not context.stands_for_arrays():
            return self
        twin = Tensor(self._buffer)
        twin._memory.is_array = self._is_array()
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
    return isinstance(index, HostScalar) and type(example_of(index)) is int


def _is_position(index: object) -> bool:
    is_numpys = isinstance(index, np.ndarray | np.generic) and index.dtype.kind in "iu"
    return _is_size(index) or is_numpys or (isinstance(index, int) and not isinstance(index, bool))


class _Equality(Tensor):
    """`a == b` or `a != b`. Lists and dicts only ask for its truth, so it is defined when first used as a tensor."""

    def __init__(self, name: str, a: Whole, b: object) -> None:
        self._question, self._context = (name, a, b), context.current()

    def __getattr__(self, attribute: str) -> Any:
        if attribute != "_memory":
            return super().__getattr__(attribute)  # type: ignore[misc]
        name, a, b = self._question
        with context.changed(**self._context._asdict()):
            self._memory = Memory(buffer_of(whole_operation(name)(a, b)))
        vars(self._memory.first)["face"] = self
        return self._memory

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
        return held_type(self._tensor)

    @property
    def shape(self) -> tuple[Any, ...]:
        whole = self._tensor.shape
        return type(whole)(whole[len(self._indices) :])

    @property
    def op(self) -> Any:
        return self._as_tensor().op

    @property
    def _producer(self) -> Producer:
        return producer_of(self._as_tensor())

    def __getitem__(self, indices: Any) -> Any:
        given = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        if any(map(selects_many, given)) or (isinstance(indices, list) and _lists_rows(self._tensor, indices)):
            return self._as_tensor()[indices]
        return self._tensor[self._indices + given]

    def _as_node(self) -> Expr:
        return expr_of(self._tensor(*self._indices))

    def _as_tensor(self) -> Tensor:
        if any(map(uses_an_axis, self._indices)):
            self._as_node()  # refuses an element's read that has too few indices
        if self._part is None:
            self._part = whole_operation("_select")(self._tensor, self._indices)
        return as_tensor(self._part)

    def _compared(self, name: str, other: object) -> Any:
        return _Equality(name, self, other)

    def __repr__(self) -> str:
        return f"{self.name}[{', '.join(map(repr, self._indices))}]"


class Field(Generic[Value]):
    """An attribute of a face that lives in its record, under the same name."""

    def __init__(self, record: str) -> None:
        self._record = record

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name.lstrip("_")

    def __get__(self, face: object, owner: type | None = None) -> Value:
        value: Any = self if face is None else getattr(getattr(face, self._record), self._name)
        return value  # type: ignore[no-any-return]

    def __set__(self, face: object, value: Value) -> None:
        setattr(getattr(face, self._record), self._name, value)


class Operation:
    """What produces one or more tensors."""

    _phrase = "the operation {0.name}.op"
    name, tag, attrs = Field[str]("_producer"), Field[str]("_producer"), Field[dict[str, Any]]("_producer")

    def __init_subclass__(cls, record: type[Producer]) -> None:
        _FACES[record] = cls

    def __init__(self, producer: Producer) -> None:
        self._producer = producer

    @property
    def num_outputs(self) -> int:
        """How many tensors it produces."""
        return len(self._producer.outputs)

    @property
    def input_tensors(self) -> list[Tensor]:
        """The tensors that it reads."""
        return list(map(tensor_of, self._producer.inputs))

    def output(self, index: int) -> Tensor:
        """One of the tensors that it produces."""
        return tensor_of(self._producer.outputs[index])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


_FACES: dict[type[Producer], type[Operation]] = {}


class PlaceholderOp(Operation, record=Input):
    """An input."""

    @property
    def shape(self) -> tuple[PrimExpr, ...]:
        """The size of each dimension."""
        return self.output(0).shape

    @property
    def dtype(self) -> str:
        """The type of the elements, by name."""
        return self.output(0).dtype


class ComputeOp(Operation, record=Computed):
    """Tensors whose every element is given by an expression."""

    _producer: Computed

    @property
    def axis(self) -> list[IterVar]:
        """An axis for each dimension of the outputs."""
        return [axis.public for axis in self._producer.definition.axes]

    @property
    def reduce_axis(self) -> list[IterVar]:
        """The axes that it reduces over."""
        return [axis.public for axis in self._producer.definition.reduction_axes]

    @property
    def body(self) -> list[PrimExpr] | list[Reduce]:
        """The expression of each output."""
        definition = self._producer.definition
        if (reduction := definition.reduction) is None:
            return [PrimExpr(value) for value in definition.values]
        return [Reduce(Reduced(reduction, definition.values, k, b.dtype)) for k, b in enumerate(definition.outputs)]


def buffer_of(tensor: Tensor) -> Buffer:
    return tensor._buffer  # noqa: SLF001


def memory_of(tensor: Tensor) -> Memory:
    return tensor._memory  # noqa: SLF001


def view_in(tensor: Tensor) -> ArrayView | None:
    """None if the tensor is all of its memory."""
    return tensor._view  # noqa: SLF001


def make_view(stage: Tensor, of: Tensor, is_writable: bool = True) -> Tensor:
    """Gives a new stage, which only picks elements of a tensor, that tensor's memory."""
    memory = memory_of(of)
    stage._view = view_for(buffer_of(stage), memory.buffer, view_in(of), is_writable)  # noqa: SLF001
    stage._memory = memory  # noqa: SLF001
    return stage


def unshared(tensor: Tensor) -> Tensor:
    """What NumPy would copy. It takes no stage, but a write to one leaves the other alone."""
    return tensor._unshared()  # noqa: SLF001


def producer_of(face: Tensor | TensorSlice | Operation) -> Producer:
    return face._producer  # noqa: SLF001


def producers_behind(faces: Iterable[Tensor | Operation]) -> list[Producer]:
    """All that some tensors or operations depend on, themselves included, in an order that can run."""
    return producers_first(list(map(producer_of, faces)))


def tensor_of(buffer: Buffer) -> Tensor:
    assert isinstance(buffer, TensorBuffer)
    face = _face(buffer, Tensor)
    # It may have gone on to stand for other values, or be a view that has another stage outside its branch.
    if memory_of(face).was_written or buffer_of(face) is not buffer:
        face = buffer.face = Tensor(buffer)
    return face


def outputs_of(producer: Producer) -> list[Tensor]:
    return list(map(tensor_of, producer.outputs))


def operation_of(producer: Producer) -> Operation:
    return _face(producer, _FACES[type(producer)])


def _face(record: Any, make_face: Callable[[Any], Value]) -> Value:
    """Faces are compared by identity, so of two threads that make one, only one may win."""
    fields = vars(record)
    face: Value = fields["face"] if "face" in fields else fields.setdefault("face", make_face(record))
    return face
