"""Runs a specialisation on arrays of one kind and shape: makes the outputs, and copies only what must be."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.walk import variables
from kernelgen._jit.arrays import coincide, copy_into, overlap
from kernelgen._jit.reading import Reading
from kernelgen._jit.signature import Fixed, GroupSpec, Signature, is_group, leaves
from kernelgen._jit.specialisation import Pair, Specialisation
from kernelgen._jit.tracing import assemble
from kernelgen._language.tensor.tensor import Tensor
from kernelgen._runtime.calls.arguments import OverlapError, repeats_elements
from kernelgen._runtime.devices import ndarray
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.host_memory import aligned_empty
from kernelgen._runtime.devices.ndarray import Layout, NDArray, numpy_layout
from kernelgen._runtime.devices.sharing import sharing_driver
from kernelgen._runtime.interop.borrowing import refuse_first_call, run_borrowed
from kernelgen._runtime.interop.libraries import NUMPY, ArrayLibrary, library_of
from kernelgen._runtime.interop.views import View
from kernelgen.errors import ArgumentError, DefinitionError

_PLAIN = (np.ndarray, NDArray)
_numpy_type = functools.cache(lambda dtype: dtype.numpy())


class Call:
    def __init__(self, reading: Reading, specialisation: Specialisation, signature: Signature) -> None:
        traced, device, self.holds = reading.traced, specialisation.device, reading.holds
        self._specialisation, self._device, self._name = specialisation, device, traced.name
        self._read_scalars, self._result = traced.scalar_reader(signature.sizes), traced.result
        sizes = traced.values_of(signature.sizes)
        self._layouts = [_layout(output, sizes, device) for output in traced.outputs]
        self._reading = reading
        self._told_apart = traced.told_apart
        self._is_on_host = device.kind == "cpu"
        self._copies_in = not self._is_on_host and any(kind is not device for kind in signature.kinds)
        self._kind = _result_kind(signature.given_kinds, device)
        self._hands_over = self._kind is not device and not (self._kind is NUMPY and self._is_on_host)
        self._makers = [self._maker(layout) for layout in self._layouts]

    @functools.cached_property
    def _constants(self) -> list[NDArray]:
        return self._reading.constants(self._device)

    def run(self, arrays: list[Any], scalars: list[Any], out: Any) -> Any:
        args = self.inputs(arrays, scalars)
        if out is not None:
            outputs = self._run_into(args, out)
        else:
            outputs = [make() for make in self._makers]
            self._specialisation.module()._run_entry(args + outputs)
            if self._hands_over:
                outputs = [self._hand_over(output) for output in outputs]
        return outputs[0] if self._result == 0 else assemble(self._result, outputs)

    def inputs(self, arrays: list[Any], scalars: list[Any]) -> list[Any]:
        """The module's arguments before the outputs."""
        for first, second, origin in self._told_apart:
            if overlap(arrays[first], arrays[second]) and coincide(arrays[first], arrays[second]):
                rule = "This call passes one array for both, which `is` cannot see while the function is traced."
                raise ArgumentError(origin.explain(rule, "Pass None for the second, or a flag, and test that."))
        if self._copies_in:
            arrays = [array if self._is_usable(array) else ndarray.array(array, self._device) for array in arrays]
        if self._constants:
            arrays = arrays + self._constants
        return arrays + self._read_scalars(scalars) if self._read_scalars else arrays

    def _maker(self, layout: Layout) -> Callable[[], Any]:
        if self._is_on_host and self._kind is not self._device:
            return functools.partial(aligned_empty, layout.host_shape, layout.dtype.numpy(), layout.nbytes)
        nbytes = layout.nbytes
        return lambda: NDArray(layout, ndarray.allocate(layout.device, nbytes))

    def _hand_over(self, output: Any) -> Any:
        """An output that was made here, as the kind of array that the caller gave."""
        if isinstance(self._kind, Device):
            return output if self._kind is self._device else output.copyto(self._kind)
        return self._kind.wrap(output if self._is_on_host else output.numpy())

    def _is_usable(self, array: Any) -> bool:
        return array._layout.device is self._device if isinstance(array, NDArray) else self._is_on_host

    def _run_into(self, args: list[Any], out: Any) -> list[Any]:
        given = [out] if type(out) in _PLAIN else list(_flattened(out, self._result, self._name))
        is_plain = list(map(_plain_layout, given)) == self._layouts
        if not is_plain and any(map(_is_foreign, self._counted(given))):
            return self._run_into_foreign(args, given)
        targets = given if is_plain else [self._checked(array, k) for k, array in enumerate(given)]
        if is_plain or all(target is not None and self._is_usable(target) for target in targets):
            # Identity finds the usual update in place, and the module's own check finds any other overlap.
            pairs = [
                (p, k) for k, target in enumerate(targets, len(args)) for p, arg in enumerate(args) if arg is target
            ]
            try:
                if not pairs or self._specialisation.can_merge(pairs):
                    self._launch(args, targets, pairs)
                    return given
            except OverlapError:
                pass
        outputs = self._run_with_care(args, targets)
        return [self._hand_over(new) if array is None else array for array, new in zip(given, outputs, strict=True)]

    def _counted(self, given: list[Any]) -> list[Any]:
        if len(given) != len(self._layouts):
            raise ArgumentError(f"{self._name} has {len(self._layouts)} outputs, but out= gives {len(given)}.")
        return given

    def _run_into_foreign(self, args: list[Any], given: list[Any]) -> list[Any]:
        made = [make() if array is None else array for array, make in zip(given, self._makers, strict=True)]
        self._lend(args, made, self._run_into)
        return [self._hand_over(new) if array is None else array for array, new in zip(given, made, strict=True)]

    def _lend(self, arrays: list[Any], outputs: list[Any], run: Callable[[list[Any], list[Any]], object]) -> None:
        """Passes both as NumPy's or ours, in place of views and of the outputs that are other libraries'."""
        seen, count, foreign = arrays + outputs, len(arrays), []
        for position, each in enumerate(outputs, count):
            if _is_foreign(each):
                foreign.append((library := self._library(each), each))
                seen[position] = library.view(each)
        if home := next((each.device for each in seen if type(each) is View), None):
            run_borrowed(home, seen, range(count, len(seen)), self._name, lambda lent: run(lent[:count], lent[count:]))
        else:
            run(arrays, seen[count:])
        for library, each in foreign:
            library.written(each)

    def _library(self, output: Any) -> ArrayLibrary:
        if (library := library_of(output)) is None:
            raise ArgumentError(f"{self._name}: out= takes arrays, not a {type(output).__name__}.")
        return library

    def _launch(self, args: list[Any], outputs: list[Any], merged: Sequence[Pair]) -> None:
        if merged:
            dropped = dict(merged)
            args = [arg for position, arg in enumerate(args) if position not in dropped]
        self._specialisation.module(tuple(merged))._run_entry(args + outputs)

    def _checked(self, array: Any, position: int) -> Any:
        """One of `out=`, which is NumPy's or ours."""
        wanted = self._layouts[position]
        if array is None:
            return None
        if isinstance(array, NDArray):
            found = array._layout
            fits, is_writable = (found.shape, found.dtype) == (wanted.shape, wanted.dtype), found.is_writable
        else:
            dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
            fits = (array.shape, dtype) == (wanted.host_shape, _numpy_type(wanted.dtype))
            is_writable = array.flags.writeable
            if is_writable and repeats_elements(array.shape, array.strides, array.itemsize):
                raise ArgumentError(f"{self._name}: elements of an output may share memory, as in a broadcast array.")
        if fits and is_writable:
            return array
        label = f"{self._name}: out[{position}]" if len(self._layouts) > 1 else f"{self._name}: out"
        if fits:
            raise ArgumentError(f"{label} is read-only.")
        raise ArgumentError(
            f"{label} must be {wanted.dtype} of shape {wanted.shape}, but is {array.dtype} of shape {array.shape}."
        )

    def _run_with_care(self, args: list[Any], targets: list[Any]) -> list[Any]:
        """Writes each target directly, or in place of the inputs that it is, or else through a temporary."""
        for (first, a), (second, b) in combinations(enumerate(targets), 2):
            if overlap(a, b, np.shares_memory):
                raise ArgumentError(f"{self._name}: out[{first}] and out[{second}] share memory.")
        outputs, merged = [], list[Pair]()
        for k, target in enumerate(targets):
            pairs = [(position, len(args) + k) for position, arg in enumerate(args) if overlap(arg, target)]
            is_direct = target is not None and self._is_usable(target)
            if is_direct and all(coincide(args[p], target) for p, _ in pairs) and self._specialisation.can_merge(pairs):
                merged += pairs
                outputs.append(target)
            else:
                outputs.append(self._makers[k]())
        self._launch(args, outputs, merged)
        for target, output in zip(targets, outputs, strict=True):
            if target is not None and target is not output:
                copy_into(target, output)
        return outputs


class BorrowingCall(Call):
    """One that is given other libraries' arrays on a device, and gives such arrays back."""

    _is_ready = False

    def run(self, arrays: list[Any], scalars: list[Any], out: Any) -> Any:
        if not self._is_ready:
            self._prepare(arrays)

        def into_new(inputs: list[Any], targets: list[Any]) -> None:
            self._specialisation.module()._run_entry(self.inputs(inputs, scalars) + targets)

        def into_given(inputs: list[Any], targets: list[Any]) -> None:
            self._run_into(self.inputs(inputs, scalars), targets)

        if out is None:
            outputs = [self._new(arrays, layout) for layout in self._layouts]
        else:
            given = zip(self._counted(list(_flattened(out, self._result, self._name))), self._layouts, strict=True)
            outputs = [self._new(arrays, layout) if each is None else each for each, layout in given]
        self._lend(arrays, outputs, into_new if out is None else into_given)
        return outputs[0] if self._result == 0 else assemble(self._result, outputs)

    def _prepare(self, arrays: list[Any]) -> None:
        if self._reading.traced.constants:
            refuse_first_call(self._device, arrays, self._name)
            # They are copied on the device's own queue.
            self._reading.constants(self._device)
            sharing_driver(self._device).finish(None)
        self._is_ready = True

    def _new(self, arrays: list[Any], layout: Layout) -> Any:
        """Of the kind of the first array on the device, unless one is ours or its library cannot be asked."""
        model = next(each.owner for each in arrays if type(each) is View)
        library = library_of(model)
        if library and library.empty_like and NDArray not in map(type, arrays):
            return library.empty_like(model, layout)
        return NDArray(layout, ndarray.allocate(self._device, layout.nbytes))


def _is_foreign(array: Any) -> bool:
    return not (array is None or type(array) is np.ndarray or isinstance(array, NDArray))


def _plain_layout(array: Any) -> Layout | None:
    if type(array) is np.ndarray:
        return numpy_layout(array.dtype, array.shape, array.flags.num)
    return array._layout if type(array) is NDArray else None


def _layout(output: Tensor, sizes: Any, device: Device) -> Layout:
    shape = output._buffer.shape
    if unknown := [size for size in variables(*shape) if size not in sizes]:
        rule = f"The shape of {output.name} depends on {unknown[0].name}, which is not the size of an argument."
        raise DefinitionError(output.op._origin.explain(rule))
    extents = tuple(int(evaluate(extent, sizes)) for extent in shape)
    if min(extents, default=0) < 0:
        raise ArgumentError(f"{output.op._origin} would have the shape {extents} in this call.")
    return ndarray._shared_layout(device, output._buffer.dtype, extents, True)


def _result_kind(kinds: Sequence[ArrayLibrary | Device], device: Device) -> ArrayLibrary | Device:
    """That of the arguments. Among several, ours come first and NumPy's last."""
    if device in kinds:
        return device
    return min(kinds, key=lambda kind: (not isinstance(kind, Device), kind is NUMPY), default=NUMPY)


def _flattened(out: Any, result: Any, name: str) -> Iterator[Any]:
    """In the order of the outputs. Dicts and named tuples are matched with the result's by key."""
    if not is_group(out):
        yield out
        return
    forms = (
        dict(zip(_keys(result.cls, result.keys, result.items), result.items, strict=True))
        if isinstance(result, GroupSpec)
        else {}
    )
    wanted = {key: form for key, form in forms.items() if not all(isinstance(leaf, Fixed) for leaf in leaves([form]))}
    items = dict(
        zip(
            _keys(type(out), out if isinstance(out, dict) else None, out),
            out.values() if isinstance(out, dict) else out,
            strict=True,
        )
    )
    if isinstance(out, dict) or (hasattr(out, "_fields") and all(isinstance(key, str) for key in forms)):
        if not (isinstance(result, GroupSpec) and wanted.keys() <= items.keys() <= forms.keys()):
            raise ArgumentError(f"{name} returns tensors under {list(wanted)}, but out= has the keys {list(items)}.")
        pairs = [(items[key], form) for key, form in wanted.items()]
    else:
        pairs = list(zip(out, wanted.values() if len(wanted) == len(out) else [None] * len(out), strict=True))
    for item, form in pairs:
        yield from _flattened(item, form, name)


def _keys(cls: type, keys: Any, items: Sequence[Any]) -> Any:
    return keys if keys is not None else getattr(cls, "_fields", range(len(items)))
