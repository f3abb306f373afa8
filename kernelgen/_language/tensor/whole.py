"""NumPy's operators and methods on whole tensors. Each one is a function of `kernelgen.ops`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from kernelgen._core.dtype import DType
from kernelgen._core.origin import user_origin
from kernelgen._language.tensor import context, promote
from kernelgen._language.tensor.ambiguous import refuse_if_ambiguous
from kernelgen._language.tensor.context import is_in_element
from kernelgen._language.tensor.expression import (
    ExprLike,
    NotConstantError,
    PrimExpr,
    constant_of,
    held_node,
    uses_an_axis,
    whole_operation,
)
from kernelgen._language.tensor.type_names import TypeName, type_name
from kernelgen.errors import DefinitionError

if TYPE_CHECKING:
    from kernelgen._language.tensor.tensor import Tensor

# What a type checker should take for a tensor, though some arguments give an expression or a tuple of tensors.
UsuallyTensor: TypeAlias = "Tensor | Any"


class _NoSuchAttributeError(DefinitionError, AttributeError):
    """Also an AttributeError, as `hasattr` expects. A jitted function gets none, lest it take another branch."""


class _ScalarError(TypeError, AttributeError):
    """NumPy raises an error here too, so a jitted function may catch this one."""


def as_tensor(value: Whole) -> Tensor:
    return value._as_tensor()  # noqa: SLF001


def held_type(value: Whole | PrimExpr) -> DType:
    return value._type if isinstance(value, Whole) else held_node(value).dtype  # noqa: SLF001


def is_array(value: Whole) -> bool:
    """Whether NumPy would have an array here, and not a scalar."""
    return value._is_array()  # noqa: SLF001


def constant_array(value: Any) -> Any:
    """The NumPy array that a value stands for, if its elements are known. Otherwise the value."""
    return value._constant() if isinstance(value, Whole) else value  # noqa: SLF001


def is_negative(index: object) -> bool:
    return isinstance(index, int | np.integer) and bool(index < 0)


def _is_fixed(size: Any) -> bool:
    return isinstance(size, int) or constant_of(size) is not None


def has_dimensions(value: object) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, Whole | np.ndarray) and value.ndim > 0)


def selects_many(index: object) -> bool:
    """Whether an index asks for a part of a tensor, and not for one position."""
    return index is None or index is Ellipsis or isinstance(index, slice) or has_dimensions(index)


def _is_operand(value: object) -> bool:
    return isinstance(value, ExprLike | np.ndarray | list | tuple | range) or promote.number(value) is not None


def _operator(special: str, name: str, reflected: bool = False) -> Callable[..., Any]:
    def apply(self: Whole, *other: object) -> Any:
        # Another library's array is let through, to be refused with a remedy.
        if not all(_is_operand(each) or hasattr(each, "__dlpack__") for each in other):
            return NotImplemented
        if not self._is_whole_beside(*other):
            return getattr(PrimExpr(self._as_node()), special)(*other)
        if name == "multiply" and isinstance(other[0], list | tuple) and context.stands_for_arrays():
            self._refuse_to_repeat()
        if special == "__pow__" and self._type.is_bool and type(other[0]) is int and other[0] == 2:
            return whole_operation("square")(self)  # NumPy's short cut, whose type differs for bools alone
        return whole_operation(name)(*other, self) if reflected else whole_operation(name)(self, *other)

    return apply


def _operators(special: str, name: str, symbol: str) -> tuple[Callable[..., Any], ...]:
    """Plain, reflected and in place."""
    plain = _operator(f"__{special}__", name)
    return plain, _operator(f"__r{special}__", name, reflected=True), _in_place(plain, symbol)


def _in_place(plain: Callable[..., Any], symbol: str) -> Callable[..., Any]:
    def apply(self: Whole, other: object) -> Any:
        result = plain(self, other)
        if result is NotImplemented or not context.stands_for_arrays() or isinstance(self, PrimExpr):
            return result
        return whole_operation("_updated")(self, result, f"{symbol}=")

    return apply


def _equality(special: str, name: str) -> Callable[..., Any]:
    def apply(self: Whole, other: object) -> Any:
        if isinstance(other, str | None) and context.is_asked_by_traced_code() and self._is_array():
            is_numpys = not (is_in_element() or context.current().is_classic)
            return whole_operation("full")(self.shape, name != "equal", "bool") if is_numpys else NotImplemented
        if not _is_operand(other):
            return NotImplemented
        if context.is_asked_by_traced_code():
            return _operator(special, name)(self, other)
        if isinstance(other, Whole) or self._is_whole_beside(other):
            return self._compared(name, other)
        return getattr(PrimExpr(self._as_node()), special)(other)

    return apply


def _method(name: str) -> Callable[..., UsuallyTensor]:
    def apply(self: Whole, *args: Any, **options: Any) -> Any:
        refuse_if_ambiguous(self, name, args, options)
        return whole_operation("_numpy_method")(name, (self, *args), options)

    apply.__name__, apply.__doc__ = name, f"`kg.ops.{name}` of this tensor."
    return apply


class Whole(ExprLike):
    """A tensor, or a part of one."""

    if TYPE_CHECKING:

        @property
        def name(self) -> str: ...

        @property
        def _type(self) -> DType: ...

        @property
        def shape(self) -> tuple[Any, ...]: ...

        def _as_tensor(self) -> Tensor: ...

        def _compared(self, name: str, other: object) -> Any: ...

    @property
    def _spelling(self) -> str:
        """What a message opens with."""
        return self.name

    def _is_whole_beside(self, *others: object) -> bool:
        if any(map(has_dimensions, (self, *others))):
            return True
        return not is_in_element() and not any(map(uses_an_axis, others))

    __add__, __radd__, __iadd__ = _operators("add", "add", "+")
    __sub__, __rsub__, __isub__ = _operators("sub", "subtract", "-")
    __mul__, __rmul__, __imul__ = _operators("mul", "multiply", "*")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv", "divide", "/")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv", "floor_divide", "//")
    __mod__, __rmod__, __imod__ = _operators("mod", "remainder", "%")
    __pow__, __rpow__, __ipow__ = _operators("pow", "power", "**")
    __and__, __rand__, __iand__ = _operators("and", "bitwise_and", "&")
    __or__, __ror__, __ior__ = _operators("or", "bitwise_or", "|")
    __xor__, __rxor__, __ixor__ = _operators("xor", "bitwise_xor", "^")
    __lshift__, __rlshift__, __ilshift__ = _operators("lshift", "left_shift", "<<")
    __rshift__, __rrshift__, __irshift__ = _operators("rshift", "right_shift", ">>")
    __lt__, __le__ = _operator("__lt__", "less"), _operator("__le__", "less_equal")
    __gt__, __ge__ = _operator("__gt__", "greater"), _operator("__ge__", "greater_equal")
    __neg__, __pos__ = _operator("__neg__", "negative"), _operator("__pos__", "positive")
    __abs__, __invert__ = _operator("__abs__", "abs"), _operator("__invert__", "invert")
    __eq__, __ne__ = _equality("__eq__", "equal"), _equality("__ne__", "not_equal")
    _matmul = _method("matmul")

    def __matmul__(self, other: object) -> UsuallyTensor:
        # As in NumPy, this is how an operand asks to do the work itself.
        return NotImplemented if getattr(other, "__array_ufunc__", True) is None else self._matmul(other)

    __imatmul__ = _in_place(__matmul__, "@")

    def __hash__(self) -> int:
        if context.is_asked_by_traced_code() and not self.ndim:
            self._refuse_a_test("A set or a dict cannot look up")
        return object.__hash__(self)

    def __divmod__(self, other: object) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple[Any, Any]:
        return other // self, other % self

    def __rmatmul__(self, other: object) -> UsuallyTensor:
        return whole_operation("matmul")(other, self)

    def equal(self, other: object) -> Any:
        return whole_operation("equal")(self, other) if self._is_whole_beside(other) else super().equal(other)

    def astype(self, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True) -> Any:
        if casting != "unsafe":
            np.zeros(0, self._type.numpy()).astype(dtype, casting=casting)  # raises if NumPy would
        return whole_operation("astype")(self, dtype, copy=copy) if self._is_whole_beside() else super().astype(dtype)

    sum, prod, mean, var, std = map(_method, ["sum", "prod", "mean", "var", "std"])
    min, max, argmin, argmax, any, all = map(_method, ["min", "max", "argmin", "argmax", "any", "all"])
    cumsum, cumprod, argsort, dot, trace = map(_method, ["cumsum", "cumprod", "argsort", "dot", "trace"])
    clip, round, take, repeat, diagonal = map(_method, ["clip", "round", "take", "repeat", "diagonal"])
    squeeze, swapaxes, ravel, copy = map(_method, ["squeeze", "swapaxes", "ravel", "copy"])
    searchsorted, nonzero, fill, put = map(_method, ["searchsorted", "nonzero", "fill", "put"])

    def sort(self, *args: Any, **options: Any) -> None:
        """Sorts an array of a jitted function in place."""
        whole_operation("_sort_in_place")(self, *args, **options)

    @property
    def flat(self) -> Any:
        """The elements in row-major order. A jitted function may assign to them."""
        return whole_operation("_flat")(self)

    @flat.setter
    def flat(self, value: object) -> None:
        self.flat[:] = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        """For `copy.copy` and `copy.deepcopy`."""
        return (self.copy, ("K",)) if context.stands_for_arrays() else super().__reduce_ex__(protocol)

    def flatten(self, order: str = "C") -> UsuallyTensor:
        """`kg.ops.ravel` of this tensor."""
        return self.ravel(order=order)._unshared()  # noqa: SLF001

    def reshape(self, *shape: Any, order: str = "C") -> UsuallyTensor:
        """`kg.ops.reshape` of this tensor. The sizes may be given one by one."""
        return whole_operation("_numpy_method")(
            "reshape", (self, shape[0] if len(shape) == 1 else shape), {"order": order}
        )

    def transpose(self, *axes: Any) -> UsuallyTensor:
        """`kg.ops.transpose` of this tensor. The axes may be given one by one."""
        refuse_if_ambiguous(self, "transpose", axes, {})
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
    def dtype(self) -> TypeName:
        """The type of the elements: a name, which also equals NumPy's type and has its attributes."""
        name: TypeName = type_name(self._type, context.is_asked_by_traced_code() and not is_in_element())
        return name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        """The number of elements: an int, or an expression if a size is symbolic."""
        return math.prod(int(size) if _is_fixed(size) else size for size in self.shape)

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return int(self._type.numpy().itemsize)

    @property
    def nbytes(self) -> Any:
        """The bytes of all the elements."""
        return self.size * self.itemsize

    def conjugate(self) -> Any:
        """`kg.ops.conjugate` of this tensor. A real one is its own."""
        return whole_operation("conjugate")(self) if self._type.is_complex else self

    conj = conjugate

    @property
    def real(self) -> Any:
        """`kg.ops.real` of this tensor. A real one is its own."""
        return whole_operation("real")(self) if self._type.is_complex else self

    @real.setter
    def real(self, value: object) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Any:
        """`kg.ops.imag` of this tensor."""
        return whole_operation("imag")(self)

    @imag.setter
    def imag(self, value: object) -> None:
        self.imag[...] = value

    def __round__(self, digits: int | None = None) -> Any:
        return self._required_constant() if digits is None else self.round(digits)

    def __format__(self, spec: str) -> str:
        if spec:
            rule = "A tensor has no values to format until the kernel runs."
            raise NotConstantError(
                user_origin(self._spelling).explain(rule, "Return it, and format it after the call.")
            )
        return str(self)

    @property
    def __len__(self) -> Callable[[], int]:
        """`hasattr` is how much code tells a scalar from an array."""
        if context.is_asked_by_traced_code() and not self._is_array():
            raise _ScalarError("A scalar has no len().")
        return self._length

    def _length(self) -> int:
        if not self.shape and context.stands_for_arrays():
            raise _ScalarError("An array of no dimensions has no len().")
        if not self.shape or not (_is_fixed(self.shape[0]) or context.stands_for_arrays()):
            raise NotConstantError(f"{self.name} has the shape {self.shape}, so len() has no number to give.")
        return int(self.shape[0])

    def __bool__(self) -> bool:
        if self.ndim and not self._type.is_bool and not context.is_asked_by_traced_code():
            return True  # as in a classic `if bias:`
        self._refuse_a_test("Python's if, and, or, not, in, min and max cannot test")

    def _refuse_a_test(self, what: str) -> NoReturn:
        raise NotConstantError(
            user_origin(self._spelling).explain(
                f"{what} a tensor, whose values are known only when the kernel runs.",
                "Use np.where, np.minimum, np.maximum or the operators &, | and ~. For an option, test `is not None`.",
                "kg.jit can test a single value, but only in a function whose source file it can read.",
            )
        )

    def _refuse_to_repeat(self) -> None:
        if not self._is_array():
            rule = "For NumPy this is a scalar, which repeats a list and does not multiply it."
            raise DefinitionError(
                user_origin(self._spelling).explain(rule, "Make an array of the list, with np.array.")
            )

    def _required_constant(self) -> NoReturn:
        rule = "A tensor's values are known only when the kernel runs, so Python cannot make a number of one."
        remedy = "Use .astype for int() and float(), and NumPy's functions for those of math."
        raise NotConstantError(user_origin(self._spelling).explain(rule, remedy))

    __int__ = __float__ = _required_constant

    def __iter__(self) -> Iterator[Any]:
        if self.ndim and context.stands_for_arrays() and context.is_asked_by_traced_code():
            return (self[position] for position in range(len(self)))  # type: ignore[index]
        if context.stands_for_arrays() and context.is_asked_by_traced_code():
            raise _ScalarError("A scalar cannot be iterated over.")
        raise NotConstantError(f"The tensor {self.name} cannot be iterated over. Index it, or use kg.ops.unstack.")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` asks this where the real class does not match."""
        if not context.is_asked_by_traced_code() or is_in_element():
            return type(self)
        return np.ndarray if self._is_array() else self._type.numpy().type

    def _is_array(self) -> bool:
        return self.ndim > 0

    def _constant(self) -> Any:
        return self

    if not TYPE_CHECKING:

        def __getattr__(self, attribute: str) -> NoReturn:
            if attribute.startswith("_") or not hasattr(np.ndarray, attribute) or hasattr(type(self), attribute):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {attribute!r}")
            rule = f"A tensor has no .{attribute}, as it has neither values nor memory until the kernel runs."
            remedy = "Use a function of NumPy or kg.ops that gives a new tensor, or return this one and go on outside."
            error = DefinitionError if context.is_asked_by_traced_code() else _NoSuchAttributeError
            raise error(user_origin(self._spelling).explain(rule, remedy))

    def __setitem__(self, indices: object, value: object) -> None:
        whole_operation("_assign")(self, indices if isinstance(indices, tuple) else (indices,), value)

    def __array__(self, *args: object, **options: object) -> Any:
        rule = "A tensor holds no values, so NumPy cannot make an array of it."
        remedy = (
            "For np.asarray(x) or np.array([a, b]), write kg.ops.asarray. For np.float32(x), write x.astype.",
            "To index a NumPy array with a tensor, or to pass a list of tensors, make that a tensor in the same way.",
        )
        raise DefinitionError(user_origin(self._spelling).explain(rule, *remedy))

    def __array_function__(self, function: Any, types: object, args: Any, options: Any) -> Any:
        return whole_operation("_numpy_function")(function, args, options)
