"""Calls of a function that changes some of its arrays. Each of those is an output, in the caller's own memory."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Expr, Var
from kernelgen._core.ir.walk import variables
from kernelgen._jit.arrays import copy_into, overlap
from kernelgen._jit.call import BorrowingCall
from kernelgen._jit.launching import Launcher, launcher, layout_of
from kernelgen._jit.reading import Reading
from kernelgen._jit.signature import ArraySpec, GroupSpec, Overlapping, Signature, is_group, map_group, regroup
from kernelgen._jit.specialisation import Specialisation
from kernelgen._jit.tracing import assemble
from kernelgen._language.tensor.control import Loop
from kernelgen._language.tensor.memory import ArrayView
from kernelgen._language.tensor.producers import Computed
from kernelgen._language.tensor.tensor import producers_behind
from kernelgen._runtime.calls.arguments import OverlapError, repeats_elements
from kernelgen._runtime.devices.host_memory import address_of
from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen._runtime.interop.libraries import NUMPY, ArrayLibrary, library_of
from kernelgen._runtime.interop.views import View
from kernelgen.errors import ArgumentError

# An array is saved from a call that may fail, unless that would cost this many times the call itself.
_MOST_COST_OF_SAVING = 16


class SharedMemoryError(ArgumentError):
    """An array that the function changes overlaps another. Nothing has been launched."""


class ChangingCall(BorrowingCall):
    """The arrays that it changes are the first outputs. The module takes each of them once, as that output."""

    def __init__(self, reading: Reading, specialisation: Specialisation, signature: Signature) -> None:
        super().__init__(reading, specialisation, signature)
        traced, self._forms, self._borrows = reading.traced, signature.arguments, signature.borrows
        self._changed, self._count = traced.changed, len(traced.changed)
        self._names = [tensor.name for tensor in traced.inputs]
        self._sizes = traced.values_of(signature.sizes)
        self._is_foreign = any(isinstance(kind, ArrayLibrary) and kind is not NUMPY for kind in signature.kinds)
        self._needs_owners = self._is_foreign or bool(traced.passed_back)
        self._views = {k: (p, cut) for k, (p, view) in traced.views.items() if (cut := _cutter(view, self._sizes))}
        # Whether the module's own check of overlaps sees the caller's memory. Each kind of call lies alike.
        self._is_direct = False
        self._function = specialisation.function(traced.pairs)
        self._may_fail = bool(self._function._program.faults)
        self._saved = self._worth_saving() if self._is_on_host and self._may_fail else []

    def run(self, arrays: list[Any], scalars: list[Any], out: Any, values: Any = (), roots: Any = ()) -> Any:
        owners = [*_arrays_in(self._forms, values), *self._reading.captured(roots)] if self._needs_owners else arrays
        if out is None and not self._borrows:
            outputs = self._run_on(arrays, scalars, None)
            if self._hands_over:
                outputs[self._count :] = map(self._hand_over, outputs[self._count :])
        else:
            outputs = [None] * self._count + self._run_lent(arrays, scalars, out)
        for position in self._changed if self._is_foreign else ():
            (library_of(owners[position]) or NUMPY).written(owners[position])
        for k, (position, cut) in self._views.items() if out is None and self._kind is NUMPY else ():
            outputs[k] = cut(arrays[position])
        back = [owners[position] for position in reversed(self._reading.traced.passed_back)]
        return assemble(self._result, outputs + back)

    def _run_lent(self, arrays: list[Any], scalars: list[Any], out: Any) -> list[Any]:
        """With `out=`, or with other libraries' arrays on a device. Gives the results."""
        new, count = self._new[self._count :], len(arrays)
        given = [None] * len(new) if out is None else self._flat(out) if is_group(out) else [out]
        if len(given) != len(new):
            raise ArgumentError(f"{self._name} makes {len(new)} arrays, but out= gives {len(given)}.")
        if self._borrows and not self._is_ready:
            self._prepare(arrays)
        if self._borrows:
            self._check([each if type(each) is View else None for each in arrays])
        made = [self._make(arrays, one)[0] if each is None else each for each, one in zip(given, new, strict=True)]
        self._lend(arrays, made, lambda lent, into: self._run_on(lent[:count], scalars, into), self._changed)
        if self._borrows:
            return made
        return [self._hand_over(one) if each is None else each for each, one in zip(given, made, strict=True)]

    def _run_on(self, arrays: list[Any], scalars: list[Any], results: list[Any] | None) -> list[Any]:
        """All the outputs, for arrays that are NumPy's or ours."""
        is_direct = self._is_direct and results is None
        for position in self._changed if is_direct else ():
            is_direct &= type(arrays[position]) is not np.ndarray or arrays[position].flags.writeable
        if not is_direct or self._reading.compiled_in:
            self._check(arrays)
        args = self._inputs(arrays, scalars) if self._takes_more else arrays
        targets = [args[position] for position in self._changed]
        saved = [(arrays[p], _copy_of(arrays[p])) for p in self._saved]
        try:
            if results is not None:
                outputs = self._run_into(args, targets + results, arrays)
            else:
                outputs = targets + (self._launch or self._bind(arrays, args, targets))(args + targets)
        except OverlapError:
            self._check(arrays)
            raise
        except Exception:
            for array, values in saved:
                copy_into(array, values)
            raise
        for position in self._changed if args is not arrays else ():
            if args[position] is not arrays[position]:
                if self._may_fail:
                    self._device.sync()  # which raises before anything is copied back
                copy_into(arrays[position], args[position])
        return outputs

    def _bind(self, arrays: list[Any], args: list[Any], targets: list[Any]) -> Launcher:
        self._is_direct = not (self._copies_in or self._told_apart) and all(map(layout_of, arrays))
        new = self._new[self._count :]
        self._launch = launcher(self._function, args + targets, new, may_overlap=True, unused=self._changed)
        return self._launch

    def _check(self, arrays: list[Any]) -> None:
        named: list[tuple[str, Any]] = [*zip(self._names, arrays, strict=True), *self._reading.compiled_in]
        for position in self._changed:
            (name, array), others = named[position], named[:position] + named[position + 1 :]
            is_numpys = isinstance(array, np.ndarray)
            if not (
                array.flags.writeable if is_numpys else not isinstance(array, NDArray) or array._layout.is_writable
            ):
                raise ArgumentError(f"{self._name} changes {name}, which is read-only.")
            if is_numpys and repeats_elements(array.shape, array.strides, array.itemsize):
                raise ArgumentError(f"{self._name} changes {name}, whose elements may share memory.")
            for other_name, other in others:
                are_views = type(array) is View and type(other) is View
                if array.shares_memory(other) if are_views else overlap(array, other, np.shares_memory):
                    rule = f"{self._name} changes {name}, which shares memory with {other_name}."
                    raise SharedMemoryError(f"{rule} Pass a copy, or pass one array and slice it in the function.")

    def _worth_saving(self) -> list[int]:
        """Kernels go on past an index that is out of range, where NumPy would stop."""
        stages, work = producers_behind(self._reading.traced.outputs), 1
        for stage in stages:
            shape = stage.outputs[0].shape
            if isinstance(stage, Loop) or not self._sizes.keys() >= set(variables(*shape)):
                return self._changed
            if isinstance(stage, Computed) and stage.inputs:
                work += int(np.prod([evaluate(extent, self._sizes) for extent in shape]))
        sizes = [int(np.prod(layout.shape)) for layout in self._layouts]
        return [
            position for k, position in enumerate(self._changed) if sizes[k] <= max(work * _MOST_COST_OF_SAVING, 4096)
        ]


def _copy_of(array: Any) -> Any:
    return array.numpy() if isinstance(array, NDArray) else array.copy()


def _arrays_in(forms: Sequence[Any], values: Any) -> Iterator[Any]:
    """The arrays of a call as it gave them."""
    for form, value in zip(forms, values, strict=True):
        if isinstance(form, ArraySpec):
            yield value
        elif isinstance(form, GroupSpec):
            is_whole = type(value) is form.cls and form.cls is not slice
            names = getattr(form.cls, "__match_args__", ("start", "stop", "step"))
            items = value if is_whole else [getattr(value, name, None) for name in names]
            yield from _arrays_in(form.items, items if form.keys is None else value.values())


def _cutter(view: ArrayView, sizes: Mapping[Var, int]) -> Callable[[Any], Any] | None:
    """What makes a view of a NumPy array, if the sizes of the call say where it lies."""
    found = [view.steps(index) for index in view.indices]
    is_flat = None in found
    lines = [view.steps(view.address)] if is_flat else found
    rows: list[list[Expr]] = [[line[0], *line[1]] for line in lines if line]
    exprs = [*view.shape, *(expr for row in rows for expr in row)]
    if None in lines or not all(expr.is_pure for expr in exprs) or not sizes.keys() >= set(variables(*exprs)):
        return None
    shape = [int(evaluate(extent, sizes)) for extent in view.shape]
    table = np.array([[evaluate(expr, sizes) for expr in row] for row in rows], np.int64)

    def cut(array: np.ndarray[Any, Any]) -> Any:
        array = array.reshape(-1) if is_flat else array
        array = getattr(array, view.part) if view.part else array
        first = array[tuple(slice(start, None) for start in table[:, 0])]
        return np.lib.stride_tricks.as_strided(first, shape, array.strides @ table[:, 1:], writeable=view.is_writable)

    return cut if rows and all(shape) else None


def with_overlaps_as_views(values: Sequence[Any]) -> list[Any] | None:
    """The arguments, in which those that overlap are views of one array. None if there are none that can be."""
    groups: list[list[Any]] = []

    def gather(value: Any) -> None:
        if is_group(value):
            map_group(value, gather) if type(value) is not Overlapping else None
        elif isinstance(value, NDArray) or library_of(value):
            near = [group for group in groups if any(_are_joined(value, each) for each in group)]
            groups[:] = [group for group in groups if not any(group is each for each in near)]
            groups.append([*(each for group in near for each in group), value])

    gather(list(values))
    numbers = {id(each): number for number, group in enumerate(groups) if len(group) > 1 for each in group}
    wholes = {number: _covering(groups[number]) for number in set(numbers.values())}
    given = set[int]()

    def replaced(value: Any) -> Any:
        if is_group(value) and type(value) is not Overlapping:
            form = map_group(value, replaced)
            return regroup(form, form.items)
        if (number := numbers.get(id(value))) is None:
            return value
        whole, place = wholes[number], None
        if any(each is not value for each in groups[number]):
            steps = [stride // whole.itemsize for stride in value.strides]
            place = (address_of(value) - address_of(whole)) // whole.itemsize, value.shape, steps, value.flags.writeable
        is_first = number not in given
        given.add(number)
        return Overlapping(whole if is_first else None, json.dumps([number, place]))

    return list(map(replaced, values)) if numbers else None


def _are_joined(a: Any, b: Any) -> bool:
    if a is b or not (type(a) is type(b) is np.ndarray and a.dtype == b.dtype and np.shares_memory(a, b)):
        return a is b
    return not any(step % a.itemsize for step in (address_of(a) - address_of(b), *a.strides, *b.strides))


def _covering(arrays: Sequence[Any]) -> Any:
    """One array in which all lie. That they share elements shows that the memory between them is there."""
    if all(each is arrays[0] for each in arrays):
        return arrays[0]
    bounds = list(map(np.lib.array_utils.byte_bounds, arrays))
    low, high, size = min(low for low, _ in bounds), max(high for _, high in bounds), arrays[0].itemsize
    anchor = max(arrays, key=lambda each: each.flags.writeable)
    before = (address_of(anchor) - low) // size
    lowest = np.lib.stride_tricks.as_strided(anchor, [before + 1], [-size])[before:]
    return np.lib.stride_tricks.as_strided(lowest, [(high - low) // size], [size])
