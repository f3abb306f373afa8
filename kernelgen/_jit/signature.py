"""What a build depends on in a call's arguments.

`describe` runs at every call, so it gives what is quick to compare. `Signature` runs once for each of those, and leaves
out what makes no difference to the build: the kind of an array, and the sizes that stay symbolic.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kernelgen._core.dtype import INT32, INT64, DType, parse_dtype
from kernelgen._language.tensor.expression import ExprLike
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.ndarray import HostArray, Layout, NDArray, numpy_layout
from kernelgen._runtime.interop.libraries import NUMPY, PYTORCH, ArrayLibrary, library_of
from kernelgen._runtime.interop.views import View, ViewForm
from kernelgen.errors import ArgumentError, DefinitionError
from kernelgen.ops._sparse import CompressedMatrix, fields_of

# By parameter and axis, the name of a size. Sizes without a name are not tied to any other.
Dynamic = Mapping[str, Mapping[int, str | None]]

_NUMPY_ARRAY, _C_CONTIGUOUS = np.ndarray, 1


class Size(NamedTuple):
    name: str
    dtype: DType


class ArraySpec(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | Size, ...]
    # The axes from the largest stride to the smallest, if the array is a transposed view.
    order: tuple[int, ...] | None
    is_from_pytorch: bool = False
    # False if it may have gaps, which decide whether NumPy's reshape gives a view.
    is_dense: bool = True


class Scalar(NamedTuple):
    name: str
    # None for a Python float or complex number.
    dtype: DType | None
    is_complex: bool = False


class GroupSpec(NamedTuple):
    """A list, a tuple or, if it has keys, a dict."""

    cls: type
    keys: tuple[Hashable, ...] | None
    items: tuple[Any, ...]

    def named(self, name: str) -> Iterator[tuple[Any, str]]:
        """Each item, with a name for it under that of the group."""
        for key, item in zip(self.keys or range(len(self.items)), self.items, strict=True):
            yield item, f"{name}.{key}"


class Overlapping(NamedTuple):
    """Is passed in place of each of some arguments that share memory."""

    # An array in which they all lie. Only the first of them has it.
    whole: Any
    # As JSON: a number for that array, and null or this one's offset, shape and strides, and whether it is writable.
    place: str


class Fixed(NamedTuple):
    # Keeps 1, 1.0 and True apart.
    cls: type
    value: Any


class Held(NamedTuple):
    """An object that the function may look into. What it reads there is checked like a global."""

    cls: type
    # Among the roots of the call.
    position: int
    # The object, if it is hashable, so that a call finds its own trace at once.
    key: Hashable = None


@dataclass(frozen=True, slots=True, eq=False)
class Foreign:
    """An array of NumPy or another library. Those that are alike share one of these, which is compared by identity."""

    library: ArrayLibrary
    # None on the host.
    device: Device | None
    dtype: Any
    shape: tuple[int, ...]
    order: tuple[int, ...] | None
    # Whether kernels can read it where it lies.
    is_usable: bool


_foreign = functools.lru_cache(maxsize=4096)(Foreign)


class IsTracedError(Exception):
    """An argument is a tensor or an expression, so the call is part of a definition."""


def describe(values: Iterable[Any], arrays: list[Any], scalars: list[Any], roots: list[Any]) -> tuple[Any, ...]:
    """Also appends the arrays, as NumPy's, ours or views, the values that are passed at run time, and other objects.

    Our array is described by its `Layout`, and any other is `Foreign`. A Python float is `float`, a NumPy float
    `(dtype,)`, a container a `GroupSpec`, a value that is fixed for the build `(cls, value)`, and any other object is
    `Held`.
    """
    described: list[Any] = []
    for value in values:
        cls = type(value)
        if cls is _NUMPY_ARRAY:
            if found := _row_major(NUMPY, value.dtype, value.shape, value.flags.num):
                arrays.append(value)
            described.append(found or _describe_host(NUMPY, value, arrays))
        elif cls is NDArray:
            arrays.append(value)
            described.append(value._layout)
        elif cls is float:
            scalars.append(value)
            described.append(float)
        elif cls is int or cls is str or cls is bool or value is None:
            described.append((cls, value))
        else:
            described.append(_describe_other(value, arrays, scalars, roots))
    return tuple(described)


@functools.lru_cache(maxsize=4096)
def _row_major(library: ArrayLibrary, dtype: np.dtype[Any], shape: tuple[int, ...], flags: int) -> Foreign | None:
    is_usable = numpy_layout(dtype, shape, flags) is not None
    return _foreign(library, None, dtype, shape, None, is_usable) if flags & _C_CONTIGUOUS else None


@functools.lru_cache(maxsize=4096)
def _untransposed(library: ArrayLibrary, form: ViewForm) -> Foreign:
    return _foreign(library, form.device, form.dtype, form.shape, None, form.dense)


def _describe_host(library: ArrayLibrary, array: HostArray, arrays: list[Any]) -> Foreign:
    if found := _row_major(library, array.dtype, array.shape, array.flags.num):
        arrays.append(array)
        return found
    order = _by_stride(array.strides)
    in_memory = array.transpose(order)
    found = _row_major(library, array.dtype, in_memory.shape, in_memory.flags.num)
    arrays.append(in_memory if found else array)
    return _foreign(library, None, array.dtype, array.shape, found and order, bool(found and found.is_usable))


def _describe_view(library: ArrayLibrary, view: View, arrays: list[Any]) -> Foreign:
    form = view.form
    if not form.dense and (in_memory := view.transposed(order := _by_stride(form.strides))).form.dense:
        arrays.append(in_memory)
        return _foreign(library, form.device, form.dtype, form.shape, order, True)
    arrays.append(view)
    return _untransposed(library, form)


@functools.lru_cache(maxsize=4096)
def _by_stride(strides: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))


def _describe_other(value: Any, arrays: list[Any], scalars: list[Any], roots: list[Any]) -> Any:
    cls: type = type(value)
    if isinstance(value, np.generic):
        if not isinstance(value, np.inexact) and value.dtype.name != "bfloat16":
            return cls, value
        scalars.append(value)
        return (value.dtype,)
    if isinstance(value, ExprLike):
        raise IsTracedError
    if library := library_of(value):
        seen = library.view(value)
        if isinstance(seen, View):
            return _describe_view(library, seen, arrays)
        return _describe_host(library, seen, arrays)
    if isinstance(value, float | complex):
        kind = float if isinstance(value, float) else complex
        scalars.append(kind(value))  # type: ignore[arg-type]
        return kind
    if cls.__module__.startswith("scipy.sparse.") and hasattr(value, "tocsr"):
        if not (fields := fields_of(value)):
            raise ArgumentError(f"A jitted function cannot take a {cls.__name__}. Pass a matrix's .tocsr().")
        return GroupSpec(CompressedMatrix, None, describe(fields, arrays, scalars, roots))
    if cls is slice:
        return GroupSpec(cls, None, describe((value.start, value.stop, value.step), arrays, scalars, roots))
    if is_group(value):
        keys = tuple(value) if isinstance(value, dict) else None
        watch_group(cls, keys, roots)
        return GroupSpec(cls, keys, describe(value if keys is None else value.values(), arrays, scalars, roots))
    return hold(value, roots)


def watch_group(cls: type, keys: tuple[Hashable, ...] | None, roots: list[Any]) -> None:
    """Keys may be equal but differ, and a subclass may have methods."""
    if cls not in (tuple, list, dict):
        roots.append(cls)
    if keys is not None and not all(type(key) is str for key in keys):
        roots.append(dict.fromkeys(keys))


def hold(value: Any, roots: list[Any]) -> Held:
    cls: type = type(value)
    roots.append(value)
    try:
        hash(value)
    except TypeError:
        if not (hasattr(value, "__dict__") or hasattr(cls, "__slots__")):
            raise ArgumentError(
                f"A jitted function cannot take a {cls.__name__}, which is not hashable. It takes arrays, numbers, "
                "lists, tuples and dicts of them, hashable values, and objects with attributes."
            ) from None
        return Held(cls, len(roots) - 1)
    return Held(cls, len(roots) - 1, value)


def is_group(value: object) -> bool:
    return (
        type(value) in (tuple, list)
        or (isinstance(value, dict) and type(value).__getitem__ is dict.__getitem__ and _has_only_items(value))
        or (isinstance(value, tuple) and hasattr(value, "_make"))
    )


def _has_only_items(value: dict[Any, Any]) -> bool:
    """`regroup` could not make its attributes anew."""
    return not type(value).__dictoffset__ or not vars(value)


def map_group(value: Any, convert: Callable[[Any], Any]) -> GroupSpec:
    """The form of a list, a tuple or a dict, with each of its items converted."""
    keys = tuple(value) if isinstance(value, dict) else None
    return GroupSpec(type(value), keys, tuple(map(convert, value if keys is None else value.values())))


def leaves(forms: Iterable[Any]) -> Iterator[Any]:
    for form in forms:
        if isinstance(form, GroupSpec):
            yield from leaves(form.items)
        else:
            yield form


def regroup(group: GroupSpec, items: Sequence[Any]) -> Any:
    if group.keys is not None:
        base: Any = OrderedDict if issubclass(group.cls, OrderedDict) else dict
        made: Any = dict.__new__(group.cls)  # a subclass's __init__ may take anything
        for key, item in zip(group.keys, items, strict=True):
            base.__setitem__(made, key, item)
        return made
    if group.cls is slice:
        return slice(*items)
    make: Callable[[Any], Any] = getattr(group.cls, "_make", group.cls)
    return make(items)


class Signature:
    """The general form of some described arguments, and what was particular to them."""

    def __init__(
        self,
        described: Sequence[Any],
        names: Sequence[tuple[str, str]],
        dynamic: Dynamic,
        fixed: Collection[str] = (),
        counts: Mapping[str, bool] | None = None,
    ) -> None:
        """`names` gives each argument's parameter, and its own name. The sizes named in `fixed` are not symbolic.

        An int among the `counts` is a symbolic size too, unless it seems to repeat the length of an array.
        """
        self._fixed = fixed
        self.sizes: dict[str, int] = {}
        # The first array on each device, the host's apart.
        self.devices: dict[Device, str] = {}
        self.kinds: list[ArrayLibrary | Device] = []
        # Whether an array is another library's, on a device.
        self.borrows = False
        self._sources: dict[str, str] = {}
        self.arguments = tuple(
            self._generalise(each, name, dynamic.get(name) or dynamic.get(parameter, {}))
            for each, (parameter, name) in zip(described, names, strict=True)
        )
        lengths = {n for each in leaves(self.arguments) if isinstance(each, ArraySpec) for n in each.shape}
        self.arguments = tuple(
            self._counting(each, name, lengths if counts[name] else ()) if counts and name in counts else each
            for each, (_, name) in zip(self.arguments, names, strict=True)
        )
        # Those of the arguments themselves, which decide that of the results.
        self.given_kinds = list(self.kinds)

    def capture(self, described: Sequence[Any], names: Sequence[str]) -> None:
        """Adds values that the function reads by itself, and kernels are passed."""
        for each, name in zip(described, names, strict=True):
            self._generalise(each, name, {})

    def _counting(self, argument: Any, name: str, lengths: Collection[Any]) -> Any:
        is_a_count = isinstance(argument, Fixed) and argument.cls is int and 0 <= argument.value < 2**31 - 1
        if not is_a_count or argument.value in lengths or name in self._fixed or name in self.sizes:
            return argument
        self.sizes[name] = argument.value
        return Size(name, INT32)

    def _generalise(self, described: Any, name: str, axes: Mapping[int, str | None]) -> Any:
        if isinstance(described, GroupSpec):
            axes = {} if described.cls is Overlapping else axes
            return described._replace(items=tuple(self._generalise(*each, axes) for each in described.named(name)))
        if isinstance(described, Held):
            return described._replace(key=None)
        if isinstance(described, Layout):
            self.kinds.append(described.device)
            if described.device.kind != "cpu":
                self.devices.setdefault(described.device, name)
            return ArraySpec(name, described.dtype, self._shape(described.shape, name, axes), None)
        if isinstance(described, Foreign):
            self.kinds.append(described.device or described.library)
            if described.device:
                self.devices.setdefault(described.device, name)
                self.borrows = True
            dtype, shape = _dtype(described.dtype, name), self._shape(described.shape, name, axes)
            return ArraySpec(name, dtype, shape, described.order, described.library is PYTORCH, described.is_usable)
        if described is float or described is complex:
            return Scalar(name, None, described is complex)
        if len(described) == 1:
            return Scalar(name, _dtype(described[0], name))
        return Fixed(*described)

    def _shape(self, shape: tuple[int, ...], name: str, axes: Mapping[int, str | None]) -> tuple[int | Size, ...]:
        general: list[int | Size] = list(shape)
        for axis, given in axes.items():
            if not -len(shape) <= axis < len(shape):
                raise ArgumentError(f"dynamic= names axis {axis} of {name}, whose shape is {shape}.")
            size, extent = given or f"{name}.shape[{axis % len(shape)}]", shape[axis]
            source = self._sources.setdefault(size, f"axis {axis} of {name}")
            if self.sizes.setdefault(size, extent) != extent:
                raise ArgumentError(
                    f"The size {size} is {self.sizes[size]} in {source}, but {extent} in axis {axis} of {name}."
                )
            if size not in self._fixed:
                general[axis] = Size(size, INT32 if INT32.holds(0, extent) else INT64)
        return tuple(general)


def _dtype(dtype: np.dtype[Any], name: str) -> DType:
    try:
        return parse_dtype(dtype)
    except DefinitionError:
        raise ArgumentError(
            f"{name} has the dtype {dtype}. Kernels take booleans, integers, floats of up to 64 bits and complex pairs."
        ) from None
