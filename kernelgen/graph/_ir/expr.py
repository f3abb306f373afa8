"""Expressions. They never change, are compared by identity, and are typed as soon as their operands are."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen import ops
from kernelgen._core import hooks
from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir.walk import sources_first
from kernelgen._core.origin import Origin, user_origin
from kernelgen._core.subclasses import refuse_subclass
from kernelgen._language.tensor.expression import PrimExpr
from kernelgen._runtime.devices.ndarray import HostArray, NDArray, array
from kernelgen.errors import DefinitionError
from kernelgen.graph._ir.operator import OperandSlot, Operator, map_leaves
from kernelgen.graph._ir.types import TensorType, TupleType, Type


def _method(define: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Expr, *other: Any) -> Any:
        if not all(isinstance(x, Expr | PrimExpr | NDArray | np.ndarray | np.generic | int | float) for x in other):
            return NotImplemented
        other = tuple(Constant(x) if isinstance(x, NDArray | np.ndarray) else x for x in other)
        return call(define, *other, self) if reflected else call(define, self, *other)

    return apply


def _methods(define: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _method(define), _method(define, reflected=True)


def divide(lhs: Any, rhs: Any) -> Any:
    """Integers give an integer, rounded towards zero."""
    are_whole = all(isinstance(x, int) or "int" in str(getattr(x, "dtype", "")) for x in (lhs, rhs))
    return (ops.trunc_divide if are_whole else ops.divide)(lhs, rhs)


class Expr:
    """A value in a graph. It has Python's arithmetic, comparing and bitwise operators."""

    # None while it depends on a variable that has no type.
    _type: Type | None = None
    _operands: tuple[Expr, ...] = ()
    _origin: Origin

    # NumPy then leaves `array + expression` to the expression.
    __array_ufunc__ = None

    __add__, __radd__ = _methods(ops.add)
    __sub__, __rsub__ = _methods(ops.subtract)
    __mul__, __rmul__ = _methods(ops.multiply)
    __truediv__, __rtruediv__ = _methods(divide)
    __floordiv__, __rfloordiv__ = _methods(ops.floor_divide)
    __mod__, __rmod__ = _methods(ops.mod)
    __pow__, __rpow__ = _methods(ops.power)
    __matmul__, __rmatmul__ = _methods(ops.matmul)
    __and__, __rand__ = _methods(ops.bitwise_and)
    __or__, __ror__ = _methods(ops.bitwise_or)
    __xor__, __rxor__ = _methods(ops.bitwise_xor)
    __lshift__, __rlshift__ = _methods(ops.left_shift)
    __rshift__, __rrshift__ = _methods(ops.right_shift)
    __lt__, __le__, __gt__, __ge__ = map(_method, (ops.less, ops.less_equal, ops.greater, ops.greater_equal))
    __neg__, __abs__, __invert__ = map(_method, (ops.negative, ops.abs, ops.invert))

    @property
    def checked_type(self) -> Any:
        """A `TensorType`, a `TupleType` or a `FuncType`."""
        return self._type or typed(self)._type

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each dimension."""
        return self._tensor_type.shape

    @property
    def dtype(self) -> str:
        """The type of the elements, by name."""
        return self._tensor_type.dtype

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self._tensor_type.ndim

    @property
    def _tensor_type(self) -> TensorType:
        if not isinstance(kind := self.checked_type, TensorType):
            raise DefinitionError(self._origin.explain(f"This gives a tuple, {kind}. Choose a field, as with [0]."))
        return kind

    def astype(self, dtype: object) -> Call:
        """The elements converted to another type."""
        return call(ops.astype, self, str(parse_dtype(dtype)))

    def __getitem__(self, index: Any) -> Expr:
        """A field of a tuple, or a part of a tensor."""
        is_tensor = isinstance(self._type, TensorType) or (self._type is None and not isinstance(index, int))
        return call(_part, self, index) if is_tensor else TupleGetItem(self, index)

    def __len__(self) -> int:
        if not isinstance(kind := self.checked_type, TupleType):
            raise TypeError(f"Only a tuple has fields, and this is a {kind}.")
        return len(kind.fields)

    def __iter__(self) -> Iterator[Expr]:
        return iter([self[position] for position in range(len(self))])

    def __bool__(self) -> bool:
        if isinstance(self._type, TensorType) and self._type.dtype == "bool":
            rule = "Python's if, and, or and not cannot test a tensor, whose values are known only when the model runs."
            raise DefinitionError(user_origin("if").explain(rule, "Use graph.where."))
        return True

    def _with(self, operands: Sequence[Expr]) -> Expr:
        """The same expression of other operands."""
        return self

    def astext(self, show_meta_data: bool = False) -> str:
        """The graph behind this, as text."""
        text: str = hooks.graph_printer().format_graph(self)
        return text

    def __repr__(self) -> str:
        return self.astext()


def typed(root: Expr) -> Expr:
    """The same expression with every type known. A variable may have been given its own since it was first used."""
    done: dict[Expr, Expr] = {}
    for node in sources_first([root], lambda node: () if node._type else node._operands):
        if isinstance(node, Var) and node._type is None:
            rule = f"The variable {node.name_hint} has no shape, and none follows from its uses."
            raise DefinitionError(node._origin.explain(rule, "Declare it with shape=, or give its array in params."))
        done[node] = node if node._type else node._with([done[operand] for operand in node._operands])
    return done[root]


def _part(x: Any, index: Any) -> Any:
    return ops.asarray(x[index])


class Var(Expr):
    """An input or a parameter. Make one with `var`."""

    def __init__(self, name_hint: str, type_annotation: Type | None = None) -> None:
        self._origin = user_origin(f"var({name_hint!r})")
        if not isinstance(type_annotation, TensorType | TupleType | None):
            raise DefinitionError(self._origin.explain(f"A variable's type is a TensorType, not {type_annotation!r}."))
        self.name_hint, self._type = str(name_hint), type_annotation
        # For a variable that has no shape yet, the dtype that it was declared with.
        self._dtype: str | None = None

    @property
    def type_annotation(self) -> Any:
        """Its type, or None while that is unknown."""
        return self._type


class Constant(Expr):
    """Keeps its own copy of an array."""

    def __init__(self, data: Any) -> None:
        self._keep(np.array(host_array(data, "A constant"), order="C"))

    @classmethod
    def _sharing(cls, values: HostArray) -> Constant:
        """Without a copy, of values that nothing changes while the constant is in use."""
        made = cls.__new__(cls)
        made._keep(values.view())
        return made

    def _keep(self, values: HostArray) -> None:
        values.flags.writeable = False
        self._values, self._type, self._origin = values, TensorType(values.shape, values.dtype), user_origin("const")

    @property
    def data(self) -> NDArray:
        """A copy of the values."""
        return array(self._values)


def host_array(data: Any, what: str) -> HostArray:
    """The values of a NumPy array, an NDArray, a PyTorch tensor or a list, shared where they can be."""
    if isinstance(data, Constant):
        return data._values
    refuse_subclass(data)
    is_on_host = isinstance(data, NDArray) and data.device.kind == "cpu"
    try:
        values = data._host_view() if is_on_host else np.asarray(data.detach() if hasattr(data, "detach") else data)
        parse_dtype(dtype := values.dtype.newbyteorder("="))
    except (TypeError, ValueError, DefinitionError):
        rule = f"{what} must be an array of booleans, integers or floats, not this {type(data).__name__}."
        raise DefinitionError(user_origin("const").explain(rule)) from None
    return np.asarray(values, dtype)


class Attrs(Mapping[str, Any]):
    """Named values, which are also attributes."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(f"There is no attribute {name!r}.")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class Call(Expr):
    """An operator of some `args`. Made by `call`, or by the operator's own function."""

    def __init__(self, op: Operator, arguments: Mapping[str, Any], args: Sequence[Expr], origin: Origin) -> None:
        self.op, self._arguments, self._operands, self._origin = op, arguments, tuple(args), origin
        if all(types := [arg._type for arg in args]):
            names = [arg.name_hint if isinstance(arg, Var) else f"operand {k + 1}" for k, arg in enumerate(args)]
            self._type = op.infer(arguments, list(filter(None, types)), names, origin)

    @classmethod
    def _of(cls, op: Operator, values: Mapping[str, Any], origin: Origin) -> Call:
        args: list[Expr] = []

        def operand(arg: Expr) -> OperandSlot:
            args.append(arg)
            return OperandSlot(len(args) - 1)

        return cls(op, map_leaves(dict(values), operand, Expr), args, origin)

    @property
    def args(self) -> tuple[Expr, ...]:
        """The operands that are expressions."""
        return self._operands

    @property
    def attrs(self) -> Attrs:
        """Every argument of the operator's function, by name."""
        return Attrs(map_leaves(dict(self._arguments), lambda slot: self._operands[slot.position], OperandSlot))

    def _with(self, operands: Sequence[Expr]) -> Call:
        return Call(self.op, self._arguments, operands, self._origin)

    def _changed(self, **values: Any) -> Call:
        return Call._of(self.op, {**self.attrs, **values}, self._origin)


def call(define: Callable[..., Any] | Operator, /, *args: Any, **options: Any) -> Call:
    """The expression for a function of `te` tensors, such as any of `kg.ops`.

    The function is given a tensor in place of each expression among its arguments, in lists too, and must
    give a tensor or a tuple of them. It may be called several times.
    """
    op = define if isinstance(define, Operator) else Operator(define)
    origin = user_origin(op.name)
    return Call._of(op, op.bind(args, options, origin), origin)


def expression(value: object, what: str) -> Expr:
    if isinstance(value, list | tuple):
        return Tuple(value)
    if not isinstance(value, Expr):
        rule = f"{what} must be an expression of a graph, not {type(value).__name__}."
        raise DefinitionError(user_origin("graph").explain(rule, "Make one with graph.var or graph.const."))
    return value


class Tuple(Expr):
    """Several expressions as one, such as the results of a function."""

    def __init__(self, fields: Iterable[Expr]) -> None:
        self._operands = tuple(expression(field, "A tuple's field") for field in fields)
        self._origin = user_origin("Tuple")
        if all(types := [field._type for field in self._operands]):
            self._type = TupleType(filter(None, types))

    @property
    def fields(self) -> tuple[Expr, ...]:
        """Its expressions, in order."""
        return self._operands

    def __getitem__(self, index: Any) -> Expr:
        return self._operands[index]  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self._operands)

    def astuple(self) -> Tuple:
        """The tuple itself."""
        return self

    def _with(self, operands: Sequence[Expr]) -> Tuple:
        return Tuple(operands)


class TupleGetItem(Expr):
    """One field of a tuple."""

    def __init__(self, tuple_value: Expr, index: int, origin: Origin | None = None) -> None:
        self._operands, self._origin = (expression(tuple_value, "A tuple"),), origin or user_origin("TupleGetItem")
        self.index = operator.index(index)
        if (kind := self.tuple_value._type) is not None:
            if not isinstance(kind, TupleType) or not -len(kind.fields) <= self.index < len(kind.fields):
                raise DefinitionError(self._origin.explain(f"A value of the type {kind} has no field {index}."))
            self.index %= len(kind.fields)
            self._type = kind.fields[self.index]

    @property
    def tuple_value(self) -> Expr:
        """The tuple that it is taken from."""
        return self._operands[0]

    def _with(self, operands: Sequence[Expr]) -> Expr:
        [whole] = operands
        item = TupleGetItem(whole, self.index, self._origin)
        return whole[self.index] if isinstance(whole, Tuple) else item


def var(name_hint: str, type_annotation: Any = None, shape: Any = None, dtype: object = None) -> Var:
    """An input or a weight, of float32 by default. A size may be a name such as "batch", which each run binds.

    Without a shape, it takes the one that a layer's attributes imply, or that of the array that is bound to it.
    """
    if isinstance(type_annotation, list | tuple) and shape is None:
        type_annotation, shape = None, type_annotation
    if type_annotation is not None and shape is not None:
        raise DefinitionError(user_origin(f"var({name_hint!r})").explain("Give a type or a shape, and not both."))
    if isinstance(type_annotation, str):
        type_annotation = TensorType((), type_annotation)
    made = Var(name_hint, type_annotation if shape is None else TensorType(shape, dtype or "float32"))
    made._dtype = None if dtype is None else str(parse_dtype(dtype))
    return made


def const(value: Any, dtype: object = None) -> Constant:
    """A constant tensor. Python's numbers, alone or in lists, give float32 and int32 by default."""
    values = host_array(value, "A constant")
    if dtype is not None:
        values = values.astype(parse_dtype(dtype).numpy(), copy=False)
    elif isinstance(value, int | float | list | tuple) and values.dtype.itemsize == 8:
        narrow = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
        values = narrow if values.dtype.kind == "f" or np.array_equal(narrow, values) else values
    return Constant(values)
