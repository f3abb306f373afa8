"""Runs a specialisation on arrays of one kind and shape: makes the outputs, and copies only what must be."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.walk import variables
from kernelgen._jit.arrays import coincide, copy_into, overlap
from kernelgen._jit.launching import Launcher, NewArray, launcher, layout_of
from kernelgen._jit.reading import Reading
from kernelgen._jit.signature import Fixed, GroupSpec, Signature, is_group, leaves
from kernelgen._jit.specialisation import Pair, Specialisation
from kernelgen._jit.tracing import assembler
from kernelgen._language.tensor.tensor import Tensor, buffer_of, producer_of
from kernelgen._runtime.calls.arguments import OverlapError, repeats_elements
from kernelgen._runtime.devices import ndarray
from kernelgen._runtime.devices.device import Device
from kernelgen._runtime.devices.host_memory import aligned_empty
from kernelgen._runtime.devices.ndarray import Layout, NDArray
from kernelgen._runtime.devices.sharing import sharing_driver
from kernelgen._runtime.interop.borrowing import refuse_first_call, run_borrowed
from kernelgen._runtime.interop.libraries import NUMPY, ArrayLibrary, library_of
from kernelgen._runtime.interop.views import View
from kernelgen.errors import ArgumentError, DefinitionError

_PLAIN = (np.ndarray, NDArray)


class JitCall:
    """Every call that it runs is described alike, so the module is bound once, and not checked again."""

    def __init__(self, reading: Reading, specialisation: Specialisation, signature: Signature) -> None:
        traced, device, self.holds = reading.traced, specialisation.device, reading.holds
        self._specialisation, self._device, self._name = specialisation, device, traced.name
        self._read_scalars, self._result = traced.scalar_reader(signature.sizes), traced.result
        sizes = traced.values_of(signature.sizes)
        self._layouts = [_layout(output, sizes, device) for output in traced.outputs]
        self._reading, self._told_apart, self._assemble = reading, traced.told_apart, assembler(traced.result)
        self._is_on_host = device.kind == "cpu"
        self._copies_in = not self._is_on_host and any(kind is not device for kind in signature.kinds)
        self._takes_more = bool(self._told_apart or self._copies_in or traced.constants or self._read_scalars)
        self._kind = _result_kind(signature.given_kinds, device)
        self._hands_over = self._kind is not device and not (self._kind is NUMPY and self._is_on_host)
        self._new = [self._new_array(layout) for layout in self._layouts]
        self._launch: Launcher | None = None
        # By the layouts of `out=`, and the inputs that it repeats. None where it cannot be written directly.
        self._writers: dict[tuple[Any, ...], Launcher | None] = {}

    def run(self, arrays: list[Any], scalars: list[Any], out: Any, values: Any = (), roots: Any = ()) -> Any:
        """The arrays were found in the `values` of the arguments, and through the `roots`."""
        args = self._inputs(arrays, scalars) if self._takes_more else arrays
        if out is not None:
            return self._assemble(self._run_into(args, [out] if type(out) in _PLAIN else self._flat(out)))
        if self._launch is None:
            self._launch = launcher(self._specialisation.function(), args, self._new)
        outputs = self._launch(args)
        return self._assemble(list(map(self._hand_over, outputs)) if self._hands_over else outputs)

    def _inputs(self, arrays: list[Any], scalars: list[Any]) -> list[Any]:
        """The module's arguments before the outputs."""
        for first, second, origin in self._told_apart:
            if overlap(arrays[first], arrays[second]) and coincide(arrays[first], arrays[second]):
                rule = "This call passes one array for both, which `is` cannot see while the function is traced."
                raise ArgumentError(origin.explain(rule, "Pass None for the second, or a flag, and test that."))
        if self._copies_in:
            arrays = [array if self._is_usable(array) else ndarray.array(array, self._device) for array in arrays]
        if self._reading.traced.constants:
            arrays = arrays + self._reading.constants(self._device)
        return arrays + self._read_scalars(scalars) if self._read_scalars else arrays

    def _new_array(self, layout: Layout) -> NewArray:
        nbytes = layout.nbytes
        if self._is_on_host and self._kind is not self._device:
            make = functools.partial(aligned_empty, layout.host_shape, layout.dtype.numpy(), nbytes)
            return NewArray(layout, np.ndarray, make)
        return NewArray(layout, NDArray, lambda: NDArray(layout, ndarray.allocate(layout.device, nbytes)))

    def _hand_over(self, output: Any) -> Any:
        """An output that was made here, as the kind of array that the caller gave."""
        if isinstance(self._kind, Device):
            return output if self._kind is self._device else output.copyto(self._kind)
        return self._kind.wrap(output if self._is_on_host else output.numpy())

    def _is_usable(self, array: Any) -> bool:
        return array._layout.device is self._device if isinstance(array, NDArray) else self._is_on_host

    def _flat(self, out: Any) -> list[Any]:
        is_flat = type(out) is tuple and self._assemble is tuple and not any(map(is_group, out))
        return list(out if is_flat else _flattened(out, self._result, self._name))

    def _run_into(self, args: list[Any], given: list[Any], varying: Sequence[Any] = ()) -> list[Any]:
        """`varying` are the arguments whose layouts may differ from call to call."""
        found: list[Any] = [*map(layout_of, varying)]
        for target in given:
            # Identity finds the usual update in place, and the module's own check finds any other overlap.
            found += type(target), layout_of(target), *map(operator.is_, args, itertools.repeat(target))
        if (key := tuple(found)) not in self._writers:
            if any(map(_is_foreign, self._counted(given))):
                return self._run_into_foreign(args, given)
            self._writers[key] = self._writer(args, given)
        if write := self._writers[key]:
            try:
                write(args + given)
                return given
            except OverlapError:
                pass
        outputs = self._run_with_care(args, [self._checked(array, k) for k, array in enumerate(given)])
        return [self._hand_over(new) if array is None else array for array, new in zip(given, outputs, strict=True)]

    def _writer(self, args: list[Any], given: list[Any]) -> Launcher | None:
        targets = [self._checked(array, k) for k, array in enumerate(given)]
        pairs = [(p, k) for k, target in enumerate(given, len(args)) for p, arg in enumerate(args) if arg is target]
        if not all(layout_of(each) and self._is_usable(each) for each in targets):
            return None
        if not self._specialisation.can_merge(pairs):
            return None
        return launcher(self._specialisation.function(pairs), args + given, may_overlap=True, unused=dict(pairs))

    def _counted(self, given: list[Any]) -> list[Any]:
        if len(given) != len(self._layouts):
            raise ArgumentError(f"{self._name} has {len(self._layouts)} outputs, but out= gives {len(given)}.")
        return given

    def _run_into_foreign(self, args: list[Any], given: list[Any]) -> list[Any]:
        made = [new.make() if array is None else array for array, new in zip(given, self._new, strict=True)]
        self._lend(args, made, self._run_into)
        return [self._hand_over(new) if array is None else array for array, new in zip(given, made, strict=True)]

    def _lend(
        self,
        arrays: list[Any],
        outputs: list[Any],
        run: Callable[[list[Any], list[Any]], object],
        changed: Sequence[int] = (),
    ) -> None:
        """Passes both as NumPy's or ours, in place of views and of the outputs that are other libraries'."""
        seen, count, foreign = arrays + outputs, len(arrays), []
        for position, each in enumerate(outputs, count):
            if _is_foreign(each):
                if (library := library_of(each)) is None:
                    raise ArgumentError(f"{self._name}: out= takes arrays, not a {type(each).__name__}.")
                foreign.append((library, each))
                seen[position] = library.view(each)
        if home := next((each.form.device for each in seen if type(each) is View), None):
            written = [*changed, *range(count, len(seen))]
            run_borrowed(home, seen, written, self._name, lambda lent: run(lent[:count], lent[count:]))
        else:
            run(arrays, seen[count:])
        for library, each in foreign:
            library.written(each)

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
            fits = (array.shape, dtype) == (wanted.host_shape, wanted.dtype.numpy())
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
        for (first, a), (second, b) in itertools.combinations(enumerate(targets), 2):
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
                outputs.append(self._new[k].make())
        unused = dict(merged)
        self._specialisation.function(merged).run([arg for p, arg in enumerate(args) if p not in unused] + outputs)
        for target, output in zip(targets, outputs, strict=True):
            if target is not None and target is not output:
                copy_into(target, output)
        return outputs


class BorrowingCall(JitCall):
    """One that is given other libraries' arrays on a device, and gives such arrays back."""

    # Where the array is that new ones are to be like, and its library. None if they are to be ours.
    _model: tuple[int, ArrayLibrary] | None = None
    _is_ready = False

    def run(self, arrays: list[Any], scalars: list[Any], out: Any, values: Any = (), roots: Any = ()) -> Any:
        if not self._is_ready:
            self._prepare(arrays)
        if out is not None:
            given = zip(self._counted([out] if not is_group(out) else self._flat(out)), self._new, strict=True)
            outputs = [self._make(arrays, new)[0] if each is None else each for each, new in given]
            self._lend(arrays, outputs, lambda lent, into: self._run_into(self._inputs(lent, scalars), into, lent))
            return self._assemble(outputs)

        def launch(lent: list[Any]) -> None:
            args = self._inputs(lent[:count], scalars) + lent[count:] if self._takes_more else lent
            if self._launch is None:
                self._launch = launcher(self._specialisation.function(), args)
            self._launch(args)

        count, outputs, seen = len(arrays), [], arrays.copy()
        for new in self._new:
            output, view = self._make(arrays, new)
            outputs.append(output)
            seen.append(view)
        run_borrowed(self._device, seen, range(count, len(seen)), self._name, launch)
        return self._assemble(outputs)

    def _prepare(self, arrays: list[Any]) -> None:
        if self._reading.traced.constants:
            refuse_first_call(self._device, arrays, self._name)
            # They are copied on the device's own queue.
            self._reading.constants(self._device)
            sharing_driver(self._device).finish(None)
        # Results are of the kind of the first array on the device, unless one is ours or its library cannot be asked.
        classes = list(map(type, arrays))
        library = library_of(arrays[position := classes.index(View)].owner)
        if library and library.empty_like and NDArray not in classes:
            self._model = position, library
        self._is_ready = True

    def _make(self, arrays: list[Any], new: NewArray) -> tuple[Any, Any]:
        """An output, and the same as a view or an array of ours."""
        if self._model is None:
            return (output := new.make()), output
        position, library = self._model
        assert library.empty_like
        return (output := library.empty_like(arrays[position].owner, new.layout)), library.view(output)


def _is_foreign(array: Any) -> bool:
    return not (array is None or type(array) is np.ndarray or isinstance(array, NDArray))


def _layout(output: Tensor, sizes: Any, device: Device) -> Layout:
    shape = buffer_of(output).shape
    if unknown := [size for size in variables(*shape) if size not in sizes]:
        rule = f"The shape of {output.name} depends on {unknown[0].name}, which is not the size of an argument."
        raise DefinitionError(producer_of(output).origin.explain(rule))
    extents = tuple(int(evaluate(extent, sizes)) for extent in shape)
    if min(extents, default=0) < 0:
        raise ArgumentError(f"{producer_of(output).origin} would have the shape {extents} in this call.")
    return ndarray._shared_layout(device, buffer_of(output).dtype, extents, True)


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
    wanted = {key: form for key, form in forms.items() if any(map(_is_made, leaves([form])))}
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


def _is_made(leaf: Fixed | int) -> bool:
    return isinstance(leaf, int) and leaf >= 0


def _keys(cls: type, keys: Any, items: Sequence[Any]) -> Any:
    return keys if keys is not None else getattr(cls, "_fields", range(len(items)))
