"""The arrays that a jitted function makes from numbers alone, such as `np.zeros(n)`.

NumPy's own could not hold a tensor. A `KnownArray` has NumPy compute all that is constant, and goes on as a tensor from
the first write that NumPy cannot make.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen import ops
from kernelgen._core.dtype import DType, parse_dtype
from kernelgen._core.origin import setting
from kernelgen._language.tensor.declare import compute
from kernelgen._language.tensor.expression import ExprLike, whole_operation
from kernelgen._language.tensor.memory import now, runs_once_since, set_order
from kernelgen._language.tensor.producers import open_arms
from kernelgen._language.tensor.tensor import Tensor, buffer_of, make_view, memory_of, unshared
from kernelgen._language.tensor.whole import Whole, constant_array
from kernelgen._runtime.devices.host_memory import address_of
from kernelgen.ops._sizes import flatten, shape_of, unflatten

HostArray = np.ndarray[Any, Any]


class NeedsATensorError(Exception):
    """NumPy cannot do this by itself."""


def strided(whole: Tensor, offset: int, shape: Sequence[int], steps: Sequence[int], is_writable: bool = True) -> Tensor:
    """The view of a tensor that has this offset and these strides, in elements."""
    sizes = shape_of(whole)
    if offset == 0 and tuple(shape) == sizes and is_writable:
        units = [flatten([int(d == k) for d in range(len(sizes))], sizes) for k in range(len(sizes))]
        if all(size == 1 or step == unit for size, step, unit in zip(shape, steps, units, strict=True)):
            return whole

    def element(*i: Any) -> Any:
        return whole(*unflatten(offset + sum(map(operator.mul, i, steps)), [max(size, 1) for size in sizes]))

    return make_view(compute(shape, element, whole.name), whole, is_writable)


class _OwnedMemory:
    """The memory of one of NumPy's arrays and of its views."""

    def __init__(self, owner: HostArray) -> None:
        self.owner, self._born = owner, now()
        self._tensor: Tensor | None = None
        # The views that code which wanted a real array was given.
        self.escaped: weakref.WeakValueDictionary[int, HostArray] = weakref.WeakValueDictionary()

    @property
    def is_known(self) -> bool:
        return self._tensor is None or not memory_of(self._tensor).is_changed

    @property
    def is_numpys_to_write(self) -> bool:
        return self._tensor is None and runs_once_since(self._born)

    def tensor(self) -> Tensor:
        """With its axes in the order in which they lie."""
        if self._tensor is None:
            values = self.owner.transpose(np.argsort([-stride for stride in self.owner.strides], kind="stable"))
            bits = values.reshape(-1, 1).view(f"u{min(values.itemsize, 8)}")
            is_uniform = values.size and (bits == bits[0]).all()
            with setting(open_arms, ()):  # it may be older than the branch that first needs it
                made = ops.full(values.shape, values.flat[0], values.dtype) if is_uniform else ops.asarray(values)
            self._tensor = unshared(made)
            set_order(buffer_of(made), True)
            memory_of(self._tensor).born, memory_of(self._tensor).is_array = self._born, True
        is_seen_elsewhere = "This would change an array that a NumPy array still shares memory with."
        memory_of(self._tensor).protection = is_seen_elsewhere if self.escaped else ""
        return self._tensor


class KnownArray(Whole):
    """Stands for an array of NumPy's."""

    name = "constant"

    def __init__(self, values: HostArray, allocation: _OwnedMemory) -> None:
        self._values, self._allocation = values, allocation

    @property
    def _type(self) -> DType:
        return parse_dtype(self._values.dtype)

    def _as_tensor(self) -> Tensor:
        values, whole = self._values, self._allocation.tensor()
        offset = (address_of(values) - address_of(self._allocation.owner)) // values.itemsize if values.size else 0
        if values.dtype != self._allocation.owner.dtype:
            whole, offset = whole.imag if offset % 2 else whole.real, offset // 2
        steps = [stride // self._allocation.owner.itemsize for stride in values.strides]
        return strided(whole, offset, values.shape, steps, values.flags.writeable)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._values.shape)

    @shape.setter
    def shape(self, new: Any) -> None:
        self._values = self._values.view()
        self._values.shape = new

    def _constant(self) -> Any:
        return self._values if self._allocation.is_known else self

    def _lent(self) -> HostArray:
        """For NumPy to work on."""
        if not self._allocation.is_known:
            raise NeedsATensorError
        lent = self._values.view()
        lent.flags.writeable &= self._allocation.is_numpys_to_write
        return lent

    def _is_array(self) -> bool:
        return True

    def _compared(self, name: str, other: object) -> Any:
        return whole_operation(name)(self, other)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:  # type: ignore[override]
        if not self._allocation.is_known:
            return super().__array__()
        lent = self._allocation.escaped[now()] = self._lent()
        return np.asarray(lent, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        try:
            if method == "at" and type(inputs[0]) is KnownArray and not inputs[0]._lent().flags.writeable:
                raise NeedsATensorError  # some versions of NumPy would write it anyway
            return by_numpy(getattr(ufunc, method), inputs, options)
        except NeedsATensorError:
            return whole_operation("_numpy_ufunc")(ufunc, method, inputs, options, 2**31)

    def __array_function__(self, function: Any, types: object, args: Any, options: Any) -> Any:
        try:
            return by_numpy(function, args, options)
        except NeedsATensorError:
            return super().__array_function__(function, types, args, options)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self._values)))  # type: ignore[index]

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values if self._allocation.is_known else self._as_tensor())

    __hash__ = Whole.__hash__


def _set(array: KnownArray, name: str, value: Any) -> None:
    try:
        by_numpy(setattr, (array, name, value), {})
    except NeedsATensorError:
        setattr(array._as_tensor(), name, value)


def _member(name: str) -> Any:
    """NumPy's own attribute or method while that can be used, and a tensor's from then on."""
    own = getattr(np.ndarray, name)
    function = own if callable(own) else operator.attrgetter(name)

    @functools.wraps(function, ("__name__",), ())
    def member(self: KnownArray, *args: Any, **options: Any) -> Any:
        try:
            return by_numpy(function, (self, *args), options)
        except NeedsATensorError:
            pass
        found = getattr(self._as_tensor(), name)
        result = found(*args, **options) if callable(own) else found
        is_in_place = name[:3] == "__i" and name[3:-2] in _OPERATORS and result is not NotImplemented
        return self if is_in_place else result

    return member if callable(own) else property(member, lambda self, value: _set(self, name, value))


_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
_SPECIAL = "lt le gt ge eq ne neg pos abs invert divmod rdivmod bool int float complex index contains getitem setitem"
_OF_THE_LAYOUT = ("ndim", "size", "dtype", "itemsize", "nbytes", "strides")
# Those that would let NumPy's memory out unseen, or move it.
_LEFT_OUT = ("shape", "flat", "base", "data", "ctypes", "resize", "setflags", *_OF_THE_LAYOUT)

for _name in _OF_THE_LAYOUT:
    setattr(KnownArray, _name, property(operator.attrgetter(f"_values.{_name}")))
for _name in [
    *(name for name in dir(np.ndarray) if not name.startswith("_") and name not in _LEFT_OUT),
    *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")),
    *(f"__{name}__" for name in (*_SPECIAL.split(), "format", "str")),
]:
    setattr(KnownArray, _name, _member(_name))


class _NumpyCall:
    """The arguments of one of NumPy's functions, and whose memory its results are in."""

    def __init__(self, takes_tensors: bool = False) -> None:
        self._takes_tensors = takes_tensors
        self.lent: list[tuple[HostArray, KnownArray]] = []
        self._allocations: dict[int, _OwnedMemory] = {}
        self._outside: list[HostArray] = []
        self._has_foreign = False

    def plain(self, value: Any) -> Any:
        cls = type(value)
        if self._takes_tensors and issubclass(cls, ExprLike):
            return value
        if cls is KnownArray:
            self.lent.append((value._lent(), value))
            self._allocations[id(value._allocation.owner)] = value._allocation
            return self.lent[-1][0]
        if issubclass(cls, ExprLike):
            raise NeedsATensorError
        if cls in (list, tuple):
            return cls(map(self.plain, value))
        if cls is slice:
            return slice(*map(self.plain, (value.start, value.stop, value.step)))
        if issubclass(cls, np.ndarray):
            self._outside.append(value)
        elif not issubclass(cls, np.generic):
            self._has_foreign |= hasattr(cls, "__array__")
        return value

    def wrapped(self, result: Any) -> Any:
        if type(result) in (list, tuple):
            return type(result)(map(self.wrapped, result))
        if type(result) is not np.ndarray:
            return result
        if found := [known for lent, known in self.lent if lent is result]:
            return found[0]
        owner = result
        while type(base := getattr(owner, "base", None)) is np.ndarray or hasattr(base, "__array_interface__"):
            owner = base  # type: ignore[assignment]
        is_plain = result.dtype == owner.dtype and result.dtype.isnative and result.dtype.char in "?bBhHiIlLqQefdFD"
        if allocation := self._allocations.get(id(owner)):
            is_part = owner.dtype.kind == "c" and result.dtype == owner.real.dtype
            if not (is_plain or (is_part and not any(stride % owner.itemsize for stride in result.strides))):
                allocation.escaped[now()] = result
                return result
            result.flags.writeable |= not allocation.is_numpys_to_write and result.base is owner
            return KnownArray(result, allocation)
        is_outside = self._has_foreign or any(np.may_share_memory(owner, each) for each in self._outside)
        if is_outside or not is_plain or owner.base is not None:
            return result
        return KnownArray(result, self._allocations.setdefault(id(owner), _OwnedMemory(owner)))


def by_numpy(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """The result for operands whose values are all known, with each new array as a `KnownArray`."""
    operands = _NumpyCall()
    args, options = operands.plain(list(args)), {key: operands.plain(value) for key, value in options.items()}
    try:
        return operands.wrapped(function(*args, **options))
    except ValueError as error:
        is_ours = any(known._values.flags.writeable and not lent.flags.writeable for lent, known in operands.lent)
        if is_ours and any(word in str(error) for word in ("read-only", "writeable", "not acceptable")):
            raise NeedsATensorError from None
        raise


def known(result: Any, operands: Sequence[Any]) -> Any:
    """A call's result, with a `KnownArray` for each array that is in new memory."""
    noted = _NumpyCall(takes_tensors=True)
    noted.plain([constant_array(each) for each in operands])
    return noted.wrapped(result)


def released(value: Any) -> Any:
    """What may outlive the trace in place of a value."""
    if type(value) is tuple and any(released(item) is not item for item in value):
        return tuple(map(released, value))
    return value._constant() if type(value) is KnownArray else value
