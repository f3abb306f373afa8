"""NumPy's operators and methods on whole tensors. Each one is a function of `kernelgen.ops`."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from kernelgen._ir.walk import variables
from kernelgen._origin import user_origin
from kernelgen._tensor import promote
from kernelgen._tensor.expression import ExprLike, NotConstantError, PrimExpr, whole_operation
from kernelgen.errors import DefinitionError

if TYPE_CHECKING:
    from kernelgen._tensor.tensor import Tensor

# What a type checker should take for a tensor, though some arguments give an expression or a tuple of tensors.
UsuallyTensor: TypeAlias = "Tensor | Any"

_in_element = contextvars.ContextVar("kernelgen_in_element", default=False)
is_in_element = _in_element.get


@contextlib.contextmanager
def defining_an_element() -> Iterator[None]:
    """Inside, a tensor of no dimensions is a scalar, and a negative index is out of range."""
    token = _in_element.set(True)
    try:
        yield
    finally:
        _in_element.reset(token)


def uses_an_axis(value: object) -> bool:
    return isinstance(value, PrimExpr) and any(var.dtype.is_index for var in variables(value._node))


def is_negative(index: object) -> bool:
    return isinstance(index, int | np.integer) and bool(index < 0)


def _has_dimensions(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, Whole | np.ndarray) and value.ndim > 0)


def selects_many(index: object) -> bool:
    """Whether an index asks for a part of a tensor, and not for one position."""
    return index is None or index is Ellipsis or isinstance(index, slice) or _has_dimensions(index)


def _is_operand(value: object) -> bool:
    return isinstance(value, ExprLike | np.ndarray | list | tuple) or promote.number(value) is not None


def _operator(special: str, name: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Whole, *other: object) -> Any:
        # Another library's array is let through, to be refused with a remedy.
        if not all(_is_operand(each) or hasattr(each, "__dlpack__") for each in other):
            return NotImplemented
        if not self._is_whole_beside(*other):
            return getattr(PrimExpr(self._as_node()), special)(*other)
        return whole_operation(name)(*other, self) if reflected else whole_operation(name)(self, *other)

    return apply


def _operators(special: str, name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(f"__{special}__", name), _operator(f"__r{special}__", name, reflected=True)


def _equality(special: str, name: str) -> Callable[..., Any]:
    def apply(self: Whole, other: object) -> Any:
        if not _is_operand(other):
            return NotImplemented
        if isinstance(other, Whole) or self._is_whole_beside(other):
            return self._compared(name, other)
        return getattr(PrimExpr(self._as_node()), special)(other)

    return apply


def _method(name: str) -> Callable[..., UsuallyTensor]:
    def apply(self: Whole, *args: Any, **options: Any) -> Any:
        return whole_operation(name)(self, *args, **options)

    apply.__name__, apply.__doc__ = name, f"`kg.ops.{name}` of this tensor."
    return apply


class Whole(ExprLike):
    """A tensor, or a part of one."""

    if TYPE_CHECKING:

        @property
        def name(self) -> str: ...

        @property
        def dtype(self) -> str: ...

        @property
        def shape(self) -> tuple[PrimExpr, ...]: ...

        def _as_tensor(self) -> Tensor: ...

        def _compared(self, name: str, other: object) -> Any: ...

    def _is_whole_beside(self, *others: object) -> bool:
        if any(map(_has_dimensions, (self, *others))):
            return True
        return not is_in_element() and not any(map(uses_an_axis, others))

    __add__, __radd__ = _operators("add", "add")
    __sub__, __rsub__ = _operators("sub", "subtract")
    __mul__, __rmul__ = _operators("mul", "multiply")
    __truediv__, __rtruediv__ = _operators("truediv", "divide")
    __floordiv__, __rfloordiv__ = _operators("floordiv", "floor_divide")
    __mod__, __rmod__ = _operators("mod", "remainder")
    __pow__, __rpow__ = _operators("pow", "power")
    __and__, __rand__ = _operators("and", "bitwise_and")
    __or__, __ror__ = _operators("or", "bitwise_or")
    __xor__, __rxor__ = _operators("xor", "bitwise_xor")
    __lshift__, __rlshift__ = _operators("lshift", "left_shift")
    __rshift__, __rrshift__ = _operators("rshift", "right_shift")
    __lt__, __le__ = _operator("__lt__", "less"), _operator("__le__", "less_equal")
    __gt__, __ge__ = _operator("__gt__", "greater"), _operator("__ge__", "greater_equal")
    __neg__, __pos__ = _operator("__neg__", "negative"), _operator("__pos__", "positive")
    __abs__, __invert__ = _operator("__abs__", "abs"), _operator("__invert__", "invert")
    __eq__, __ne__ = _equality("__eq__", "equal"), _equality("__ne__", "not_equal")
    __hash__ = object.__hash__
    __matmul__ = _method("matmul")

    def __rmatmul__(self, other: object) -> UsuallyTensor:
        return whole_operation("matmul")(other, self)

    def equal(self, other: object) -> Any:
        return whole_operation("equal")(self, other) if self._is_whole_beside(other) else super().equal(other)

    def astype(self, dtype: object, copy: bool = True) -> Any:
        return whole_operation("astype")(self, dtype) if self._is_whole_beside() else super().astype(dtype)

    sum, prod, mean, var, std = map(_method, ["sum", "prod", "mean", "var", "std"])
    min, max, argmin, argmax, any, all = map(_method, ["min", "max", "argmin", "argmax", "any", "all"])
    cumsum, cumprod, argsort, dot, trace = map(_method, ["cumsum", "cumprod", "argsort", "dot", "trace"])
    clip, round, take, repeat, diagonal = map(_method, ["clip", "round", "take", "repeat", "diagonal"])
    squeeze, swapaxes, ravel, flatten, copy = map(_method, ["squeeze", "swapaxes", "ravel", "ravel", "copy"])

    def reshape(self, *shape: Any) -> UsuallyTensor:
        """`kg.ops.reshape` of this tensor. The sizes may be given one by one."""
        return whole_operation("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> UsuallyTensor:
        """`kg.ops.transpose` of this tensor. The axes may be given one by one."""
        return whole_operation("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> UsuallyTensor:
        """With the axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> UsuallyTensor:
        """With the last two axes swapped."""
        return whole_operation("matrix_transpose")(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        """The number of elements: an int, or an expression if a size is symbolic."""
        return math.prod(size if size._constant() is None else int(size) for size in self.shape)

    def __len__(self) -> int:
        if not self.shape or self.shape[0]._constant() is None:
            raise NotConstantError(f"{self.name} has the shape {self.shape}, so len() has no number to give.")
        return int(self.shape[0])

    def __bool__(self) -> bool:
        if self.ndim and self.dtype != "bool":
            return True  # as in `if bias:`
        rule = "Python's if, and, or and not cannot test a tensor, whose values are known only when the kernel runs."
        raise DefinitionError(user_origin(self.name).explain(rule, "Use kg.ops.where, or the operators &, | and ~."))

    def __iter__(self) -> Iterator[Any]:
        raise TypeError(f"The tensor {self.name} cannot be iterated over. Index it, or use kg.ops.unstack.")

    def __setitem__(self, indices: object, value: object) -> None:
        remedy = "Make a new one with kg.ops.where, concatenate, pad or scatter."
        raise DefinitionError(user_origin(self.name).explain("A tensor cannot be changed once it is defined.", remedy))

    def __array__(self, *args: object, **options: object) -> Any:
        rule = "A tensor holds no values, so NumPy cannot make an array of it."
        raise DefinitionError(user_origin(self.name).explain(rule, "Use the functions of kg.ops."))

    def __array_function__(self, function: Any, types: object, args: Any, options: Any) -> Any:
        return whole_operation("_numpy_function")(function, args, options)
