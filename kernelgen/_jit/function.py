"""`jit`, and the functions that it makes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple, Self, overload

import numpy as np

from kernelgen._auto.logs.log import Log, Record
from kernelgen._auto.logs.lookup import chosen_schedule, tuned_schedule
from kernelgen._auto.logs.task import Task
from kernelgen._core.cache import MemoryCache
from kernelgen._core.files import PathLike
from kernelgen._core.locks import reentrant_lock
from kernelgen._core.origin import hide_own_frames
from kernelgen._core.target.target import (
    Target,
    TargetLike,
    completed_by,
    is_open_to_a_device,
    run_in_force,
    stated_options,
)
from kernelgen._jit.binding import Parameters
from kernelgen._jit.call import BorrowingCall, JitCall
from kernelgen._jit.changing import ChangingCall, SharedMemoryError, with_overlaps_as_views
from kernelgen._jit.flow.calls import callee
from kernelgen._jit.flow.counts import counts_of
from kernelgen._jit.reach import Wrapper
from kernelgen._jit.reading import Reader, Reading
from kernelgen._jit.signature import IsTracedError, Signature, describe, is_group, leaves, map_group
from kernelgen._jit.specialisation import Scheduler, Specialisation
from kernelgen._jit.tracing import Roots, Traced
from kernelgen._language.schedule.replay import replay, trace_to_json
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor import context
from kernelgen._language.tensor.constants import constant, held_values
from kernelgen._language.tensor.expression import held_node
from kernelgen._language.tensor.stored import definition_to_json, digest
from kernelgen._language.tensor.tensor import buffer_of
from kernelgen._runtime.calls.module import Module
from kernelgen._runtime.devices.device import Device, cpu, device
from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen._runtime.interop.borrowing import host_copy
from kernelgen._runtime.interop.libraries import is_under_torch_compile, library_of, outside_torch_compile
from kernelgen._runtime.interop.views import View
from kernelgen.backends import resolve_target
from kernelgen.errors import ArgumentError, DefinitionError

MAX_SIGNATURES = 256
_MAX_CALLS, _MAX_READINGS = 1024, 8


class _Learned:
    """What has been worked out for a function, or for a method of one object."""

    def __init__(self, parameters: Parameters, name: str, unrolls: bool) -> None:
        self.parameters = parameters
        # The parameters that say how often a loop runs. A schedule of the user's is written for the unrolled stages.
        self.counts: dict[str, bool] | None = {} if unrolls else None
        self.calls: dict[tuple[Any, ...], JitCall] = {}
        self.reader = Reader(name, unrolls)
        # By signature, the latest first.
        self.readings: MemoryCache[list[Reading]] = MemoryCache(MAX_SIGNATURES)
        # By signature and definition.
        self.builds: MemoryCache[Specialisation] = MemoryCache(MAX_SIGNATURES)
        self.lock = reentrant_lock()
        # What `kg.tune` has chosen, by definition and device.
        self.tuned: dict[tuple[str, Device], Record] = {}


class _DryRun(NamedTuple):
    """A call that is looked at, and not run."""

    reading: Reading
    specialisation: Specialisation
    signature: Signature
    arrays: list[Any]
    scalars: list[Any]

    def inputs(self) -> list[Any]:
        """The module's arrays before its outputs, as NumPy's or ours."""
        given = [host_copy(each) if isinstance(each, View) else each for each in self.arrays]
        return given + [held_values(buffer_of(tensor)) for tensor in self.reading.traced.constants]

    def floats(self) -> list[Any]:
        read = self.reading.traced.scalar_reader(self.signature.sizes)
        return read(list(self.scalars)) if read else []


class Jitted(Wrapper):
    """A function of tensors that is called with arrays. `jit` makes one."""

    __name__: str
    __qualname__: str

    def __init__(
        self, function: Callable[..., Any], target: Any, dynamic: Any, schedule: Scheduler | None, log: PathLike | None
    ) -> None:
        if not callable(function):
            raise ArgumentError(f"kg.jit takes a function, not {function!r}. Give a target as kg.jit(target=...).")
        self.__name__ = self.__qualname__ = getattr(getattr(function, "func", function), "__name__", "function")
        functools.update_wrapper(self, function)
        if schedule is not None and log is not None:
            raise ArgumentError(f"{self.__name__} takes its schedule from schedule= or from log=, and not from both.")
        self._function, self._scheduler = function, schedule
        self._log = None if log is None else Log(log).path
        self._target = target if target is None or isinstance(target, Device) else Target(target)
        self._memory = _Learned(parameters := Parameters(function, self.__name__), self.__name__, schedule is not None)
        self._dynamic = parameters.parse_dynamic({} if dynamic is None else dynamic)
        self._has_own_out = "out" in parameters
        # By the id of an object, for a method. The object is held only if nothing can tell when it is gone.
        self._of_objects: dict[int, tuple[_Learned, object]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_under_torch_compile():
            return outside_torch_compile(self.__call__)(*args, **kwargs)
        out = kwargs.pop("out", None) if kwargs and not self._has_own_out else None
        memory = self._memory
        arrays: list[Any] = []
        scalars: list[Any] = []
        roots = [self._function]
        parameters = memory.parameters
        values, keywords = (args, ()) if len(args) == parameters.count and not kwargs else parameters.bind(args, kwargs)
        try:
            key = (describe(values, arrays, scalars, roots), keywords, None if arrays else _device_of(out))
        except IsTracedError:
            pass
        else:
            call = memory.calls.get(key)
            if call is None or not call.holds(roots, arrays, scalars):
                try:
                    call = self._prepare(key, roots, arrays, scalars)
                except (DefinitionError, ArgumentError) as error:
                    hide_own_frames(error)
                    raise
            try:
                return call.run(arrays, scalars, out, values, roots)
            except SharedMemoryError:
                if (joined := with_overlaps_as_views(values)) is None:
                    raise
            count = len(joined) - len(keywords)
            named = dict(zip(keywords, joined[count:], strict=True))
            return self(*joined[:count], **named, **({} if out is None else {"out": out}))
        return self._inline(args, kwargs, out)

    def schedule(self, /, *args: Any, **kwargs: Any) -> Schedule:
        """A copy of the schedule that a call with these arguments runs."""
        found = self._specialisation(args, kwargs)
        stored = trace_to_json(found.schedule, found.task.args)
        return replay(stored, found.schedule.outputs, found.task.args, allow_code=True)

    def module(self, /, *args: Any, **kwargs: Any) -> Module:
        """The module that such a call runs. It takes the arrays, any constants, the floats, and then the outputs."""
        call = self._for_call(args, kwargs)
        return call.specialisation.module(call.reading.traced.pairs)

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The kernels that such a call runs. This needs no device."""
        return self.module(*args, **kwargs).get_source()

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None:
            return self
        bound, method = object.__new__(type(self)), MethodType(self._function, instance)
        memory, _ = self._of_objects.get(id(instance)) or self._remember(instance, method)
        bound.__dict__ = dict(vars(self), _function=method, _memory=memory, __wrapped__=method)
        return bound

    def __reduce__(self) -> Any:
        function = self._function
        return (getattr, (function.__self__, self.__name__)) if isinstance(function, MethodType) else self.__qualname__

    def __repr__(self) -> str:
        return f"<jitted function {self.__qualname__}>"

    def _remember(self, instance: object, method: Callable[..., Any]) -> tuple[_Learned, object]:
        held = None
        try:
            weakref.finalize(instance, self._of_objects.pop, id(instance), None).atexit = False
        except TypeError:
            held = instance
        return self._of_objects.setdefault(
            id(instance),
            (_Learned(Parameters(method, self.__name__), self.__name__, self._scheduler is not None), held),
        )

    def _inline(self, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Any:
        def traced(value: Any) -> Any:
            return constant(value) if isinstance(value, np.ndarray) else value

        if out is not None:
            raise ArgumentError(f"{self.__name__} is given tensors, which have no memory, so it takes no out=.")
        function = callee(self._function) if context.stands_for_arrays() else self._function
        return function(*map(traced, args), **{name: traced(value) for name, value in kwargs.items()})

    def _specialisation(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Specialisation:
        return self._for_call(args, kwargs).specialisation

    def _for_call(self, args: Sequence[Any], kwargs: Mapping[str, Any], is_tuning: bool = False) -> _DryRun:
        values, keywords = self._memory.parameters.bind(args, kwargs)
        roots, arrays, scalars = [self._function], list[Any](), list[Any]()
        try:
            key = describe(values, arrays, scalars, roots), keywords, None
        except IsTracedError:
            raise ArgumentError(f"Give {self.__name__} arrays as a call would, and not tensors.") from None
        return _DryRun(*self._specialise(key, roots, arrays, scalars, is_tuning), arrays, scalars)

    def _prepare(self, key: tuple[Any, ...], roots: list[Any], arrays: list[Any], scalars: list[Any]) -> JitCall:
        reading, specialisation, signature = self._specialise(key, roots, arrays, scalars)
        calls = self._memory.calls
        if len(calls) >= _MAX_CALLS:
            calls.clear()
        kind = ChangingCall if reading.traced.is_procedure else BorrowingCall if signature.borrows else JitCall
        call = calls[key] = kind(reading, specialisation, signature)
        return call

    def _specialise(
        self, key: tuple[Any, ...], roots: list[Any], arrays: list[Any], scalars: list[Any], is_tuning: bool = False
    ) -> tuple[Reading, Specialisation, Signature]:
        """Also appends the captured values to the call's own. A dynamic size of 1 is fixed if it is to be broadcast."""
        fixed, first = set[str](), None
        while True:
            try:
                return self._specialise_with(fixed, key, roots, arrays, scalars, is_tuning)
            except context.SizeError as error:
                if fixed.issuperset(error.to_fix):
                    raise
                fixed, first = fixed.union(error.to_fix), first or error
            except DefinitionError as error:
                if first and str(error).partition("\n")[0] == str(first).partition("\n")[0]:
                    raise first from None
                raise

    def _specialise_with(
        self,
        fixed: set[str],
        key: tuple[Any, ...],
        roots: list[Any],
        arrays: list[Any],
        scalars: list[Any],
        is_tuning: bool,
    ) -> tuple[Reading, Specialisation, Signature]:
        memory, (described, keywords, home) = self._memory, key
        if memory.counts is None and any(type(each) is tuple and each[0] is int for each in described):
            memory.counts = counts_of(self._function)
        names = memory.parameters.names(len(described), keywords)
        signature = Signature(described, names, self._dynamic, fixed, memory.counts)
        if home is not None and not signature.kinds:
            signature.kinds = signature.given_kinds = [home]
        where = self._device(signature.devices or ({home: "out"} if home and home.kind != "cpu" else {}))
        counts = len(arrays), len(scalars)
        with memory.lock:
            reading = self._read(signature.arguments, keywords, where, roots, arrays, scalars, sizes=signature.sizes)
            signature.capture(reading.described, reading.passed_names)
            if home is None and not signature.given_kinds and (found := set(signature.devices) - {where}):
                del (
                    arrays[counts[0] :],
                    scalars[counts[1] :],
                )  # with no array among its arguments, it follows the others
                return self._specialise_with(fixed, (*key[:2], found.pop()), roots, arrays, scalars, is_tuning)
            if elsewhere := [f"{name} is on {home}" for home, name in signature.devices.items() if home is not where]:
                raise ArgumentError(f"{self.__name__} runs on {where}, but {elsewhere[0]}. Give kg.jit that target.")
            traced = reading.traced

            @context.changed(is_classic=False, trace=None)  # another jitted function may be making this call
            def build(scheduler: Callable[[Task], Schedule]) -> Specialisation:
                return run_in_force(
                    self._target_on(where),
                    lambda: Specialisation(traced, scheduler, Target.current(allow_none=False), where),
                )

            if is_tuning:
                return reading, build(Task.schedule), signature
            if reading.specialisation is None:
                same = keywords, where, digest(definition_to_json(traced.outputs, traced.args))
                reading.specialisation = memory.builds.get(same) or memory.builds.put(same, build(self._schedule_of))
            return reading, reading.specialisation, signature

    def _read(
        self,
        arguments: tuple[Any, ...],
        keywords: tuple[str, ...],
        where: Device,
        roots: list[Any],
        arrays: list[Any],
        scalars: list[Any],
        may_pass: bool = True,
        sizes: Mapping[str, int] | None = None,
    ) -> Reading:
        """An earlier trace that still holds, or a new one."""
        memory, key = self._memory, (arguments, keywords, where, may_pass)

        def trace(made: Roots, captured: Sequence[Any]) -> Traced:
            return run_in_force(
                self._target_on(where), lambda: Traced(made, self.__name__, arguments, keywords, captured, sizes)
            )

        with memory.lock:
            known = memory.readings.get(key) or []
            fitting = (each for each in known if each.traced.accepts(sizes))
            reading = next((each for each in fitting if each.holds(roots, arrays, scalars)), None)
            reading = reading or memory.reader.read(roots, trace, arrays, scalars, may_pass)
            others = [each for each in known if each is not reading and each.is_worth_keeping]
            memory.readings.put(key, [reading, *others][:_MAX_READINGS])
            return reading

    def _schedule_of(self, task: Task) -> Schedule:
        if self._scheduler is not None:
            return self._scheduler(list(task.outputs))
        if self._memory.tuned and (choice := self._memory.tuned.get((task.definition, task.device))):
            return chosen_schedule(choice, task)
        return (tuned_schedule(Log(self._log), task) if self._log else None) or task.schedule()

    def _example(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Task, dict[Any, Any], list[Any]]:
        """What a tuner needs of a call: its task, the values of its sizes and scalars, and its input arrays."""
        if self._scheduler is not None:
            raise ArgumentError(f"{self.__name__} has a schedule= of its own. To tune that, write it as a template.")
        call = self._for_call(args, kwargs, is_tuning=True)
        traced = call.reading.traced
        known: dict[Any, Any] = traced.values_of(call.signature.sizes)
        floats = traced.args[len(traced.inputs) + len(traced.constants) : -len(traced.outputs)]
        known |= {held_node(arg): np.asarray(value).item() for arg, value in zip(floats, call.floats(), strict=True)}
        return call.specialisation.task, known, call.inputs()

    def _adopt(self, task: Task, choice: Record) -> None:
        memory = self._memory
        with memory.lock:
            memory.tuned[task.definition, task.device] = choice
            memory.readings, memory.builds = MemoryCache(MAX_SIGNATURES), MemoryCache(MAX_SIGNATURES)
            memory.calls = {}

    def _device(self, homes: Mapping[Device, str]) -> Device:
        """Where a call runs, given the devices of its arrays that are not on the host."""
        places = [f"{name} is on {home}" for home, name in homes.items()]
        if len(homes) > 1:
            raise ArgumentError(f"{self.__name__}: {places[0]}, but {places[1]}. Move one with .copyto(device).")
        home = next(iter(homes), None)
        if self._target is None:
            return home or cpu()
        named = device(self._target)
        is_open = isinstance(self._target, Target) and "from_device" not in stated_options(self._target)
        if home and not (home.kind == named.kind and (is_open or home.device_id == named.device_id)):
            raise ArgumentError(f"{self.__name__} runs on {named}, but {places[0]}. Move it with .copyto(device).")
        return home or named

    def _target_on(self, where: Device) -> Target:
        stated = self._target
        if not isinstance(stated, Target):
            return resolve_target(where)
        is_elsewhere = where is not device(stated) and is_open_to_a_device(stated)
        return completed_by(stated, where._target()) if is_elsewhere else resolve_target(stated)


def _form_of(out: Any) -> Any:
    return map_group(out, _form_of) if is_group(out) else out


def _device_of(out: Any) -> Device | None:
    first = next(leaves([_form_of(out)]), None)
    if first is None or isinstance(first, NDArray):
        return None if first is None else first.device
    seen = (library := library_of(first)) and library.view(first)
    return seen.form.device if isinstance(seen, View) else None


@overload
def jit(
    fn: Callable[..., Any],
    target: TargetLike | Device | None = None,
    *,
    dynamic: Mapping[str, Any] | None = None,
    schedule: Scheduler | None = None,
    log: PathLike | None = None,
) -> Jitted: ...
@overload
def jit(
    fn: None = None,
    target: TargetLike | Device | None = None,
    *,
    dynamic: Mapping[str, Any] | None = None,
    schedule: Scheduler | None = None,
    log: PathLike | None = None,
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    target: TargetLike | Device | None = None,
    *,
    dynamic: Mapping[str, Any] | None = None,
    schedule: Scheduler | None = None,
    log: PathLike | None = None,
) -> Any:
    """Makes a function of tensors into one of arrays, which is traced and built once for each signature.

    Without a target it runs where its arguments live. `dynamic` keeps axes symbolic, as in `{"x": [0]}`, or
    `{"x": {0: "n"}, "y": {0: "n"}}` for sizes that are the same. `schedule(outputs)` replaces `auto_schedule`,
    and so does the winner in a `log` that `kg.tune` has written.
    """
    if fn is None:
        return functools.partial(jit, target=target, dynamic=dynamic, schedule=schedule, log=log)
    return Jitted(fn, target, dynamic, schedule, log)
