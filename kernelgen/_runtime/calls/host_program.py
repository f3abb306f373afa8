"""The host's program: what a call does around its kernels, as statements of the IR.

`in_python.py` prints it as Python, and `_compiler/host.py` as C. It has two parts. `bind` runs once for each set of
shapes: it finds the sizes, checks them, and computes all that follows from them. The launches then run at each call,
and compute only what depends on the counter of a loop. Each operation has a variable, so no expression is deep.

What is not arithmetic is an `Extern`, which both languages provide:

    extent(position, axis)                   of the array that the call was given
    make_output(position, *extents)          a caller that has given no array there is to make this one
    refuse(number, *values)                  fails, with one of `refusals`
    begin(needs_wide)                        ends the checks, or gives way to the program with 64-bit indices
    reserve(nbytes)                          scratch memory, for the next of the `slots`
    load(number, may_run, threads, shared)   one of `kernels`, once it is seen to be within the device's limits
    find(number, may_run, *extents)          a function for one of `python_steps`, and the shapes of its arrays

    launch(loaded, number, *grid, *block, shared, *args)
    upload(memory, *values)
    call(found, *args)
    fetch(memory, nbytes)                    the integer there, once the queue has run; of many, whether any is not 0
    leave(condition)                         ends the loop
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelgen._core.dtype import HANDLE, INDEX, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.artifact import MAX_NARROW_INDEX
from kernelgen._core.ir.expr import Buffer, Expr, Extern, Op, Var, is_op
from kernelgen._core.ir.model import Invoke, Model, Offloaded
from kernelgen._core.ir.program import (
    FaultFlags,
    Fetch,
    HostCall,
    Kernel,
    Launch,
    Program,
    Repeat,
    Ring,
    ScalarPack,
    Step,
    ring_phase,
)
from kernelgen._core.ir.stmt import Body, Evaluate, For, If, Let, Stmt
from kernelgen._core.ir.walk import expressions, postorder, rebuild, variables
from kernelgen._core.origin import Origin
from kernelgen._runtime.calls.arguments import label
from kernelgen._runtime.calls.scalars import scalar_carrier

ORIGIN = Origin("", 0, "the host's program")
_PASSES_BETWEEN_CHECKS = 64

# A text in pieces, of which an expression stands for its value.
Message = Sequence[str | Expr]


class PythonStep(NamedTuple):
    step: HostCall | Offloaded
    # Each array that it is given, and whether it may write that.
    arrays: tuple[tuple[Buffer, bool], ...]


@dataclass(frozen=True, eq=False)
class HostProgram:
    # What a call gives the launches: its arguments, the weights, the scratch memory, and then memory for `faults`.
    slots: tuple[Var, ...]
    bind: Body
    # The launches of each of the model's calls.
    parts: tuple[Body, ...]
    # The variables of `bind` that the launches read.
    fixed: tuple[Var, ...]
    # The value of each symbolic size, and about how many launches a call makes.
    sizes: tuple[Expr, ...]
    launch_count: Expr
    # The positions of the scalars that `bind` reads. Any other is only handed on.
    shaping_scalars: tuple[int, ...]
    # Each with the position of its function.
    kernels: tuple[tuple[int, Kernel], ...]
    faults: tuple[FaultFlags, ...]
    refusals: tuple[Message, ...]
    python_steps: tuple[PythonStep, ...]

    @property
    def launches(self) -> Body:
        return tuple(stmt for part in self.parts for stmt in part)


def as_model(program: Program) -> Model:
    """A function is a model of one call."""
    return Model(program, (), (Invoke(0, program.params, program.workspaces, program.name),))


def lower_host(model: Model, programs: Sequence[Program], largest_indices: Sequence[Expr | None] = ()) -> HostProgram:
    """`largest_indices` are those of the functions, unless `programs` have 64-bit indices already."""
    return _HostLowering(model, programs).lower(largest_indices)


class _HostLowering:
    def __init__(self, model: Model, programs: Sequence[Program]) -> None:
        self._model, self._programs = model, programs
        owners = (*model.interface.params, *model.weights)
        self._slots: dict[object, Var] = {
            owner: Var(owner.name, owner.dtype if isinstance(owner, Var) else HANDLE) for owner in owners
        }
        self._flags: dict[FaultFlags, Var] = {}
        self._kernels: dict[tuple[int, Kernel], int] = {}
        self._refusals: list[Message] = []
        self._python_steps: list[PythonStep] = []
        self._bind: list[Stmt] = []
        # The variable of `bind` that holds each operation, and the variables that follow a loop's counter.
        self._fixed: dict[Expr, Var] = {}
        self._changing: set[Expr] = set()
        # What the symbolic sizes have become, and each expression and buffer of the function at hand.
        self._sizes: dict[Expr, Expr] = {}
        self._values: dict[Expr, Expr] = {}
        self._homes: dict[object, Var] = self._slots
        # Calls of one function with the same sizes share their values.
        self._by_function: dict[object, dict[Expr, Expr]] = {}
        # The block that is being written, and at most how often a call runs it, as far as `bind` can tell.
        self._block: list[Stmt] = []
        self._times = self._launch_count = make.ZERO

    def lower(self, largest_indices: Sequence[Expr | None]) -> HostProgram:
        interface = self._model.interface
        self._check(interface)
        sizes = tuple(self._value(make.cast(rule.var, INDEX)) for rule in interface.sizes)
        too_large: dict[Expr, None] = {}
        for call in self._model.calls:
            if isinstance(call, Invoke) and largest_indices and (largest := largest_indices[call.function]):
                self._enter(call)
                too_large[self._value(make.op("gt", largest, MAX_NARROW_INDEX))] = None
        self._bind.append(_service("begin", self._value(make.any_of(too_large))))
        self._leave()
        for buffer in interface.workspaces:
            self._reserve(buffer, buffer.dtype, self._shape(buffer))
        parts = tuple(self._part(call) for call in self._model.calls)
        defined = {stmt.var for stmt in self._bind if isinstance(stmt, Let)}
        read = {stmt.value for stmt in self._bind if isinstance(stmt, Let)}
        slots = (*self._slots.values(), *self._flags.values())
        return HostProgram(
            slots,
            tuple(self._bind),
            parts,
            tuple(var for var in variables(*(expr for part in parts for expr in expressions(part))) if var in defined),
            sizes,
            self._launch_count,
            tuple(position for position, slot in enumerate(slots) if slot in read),
            tuple(self._kernels),
            tuple(self._flags),
            tuple(self._refusals),
            tuple(self._python_steps),
        )

    def _check(self, program: Program) -> None:
        """Finds the sizes, and refuses a call whose shapes or scalars do not agree with them."""
        positions = {param: position for position, param in enumerate(program.params)}
        sources = {param: "as passed" for param in program.params if isinstance(param, Var)}

        def given(buffer: Buffer) -> list[Expr]:
            return [self._ask("extent", INDEX, positions[buffer], axis) for axis in range(len(buffer.shape))]

        for rule in program.sizes:
            shape = given(rule.buffer)
            size = self._value(make.op("floordiv", make.op("sub", shape[rule.dimension], rule.offset), rule.scale))
            if size is not shape[rule.dimension]:
                opening = f"{label(program, positions[rule.buffer])} has shape "
                ending = f", whose axis {rule.dimension} would make the size {rule.var.name} negative."
                self._refuse_if(make.op("lt", size, 0), [opening, *_as_tuple(shape), ending])
            # A size may outgrow its declared type. As an index it is then exact, and as a value it wraps.
            self._sizes |= {rule.var: self._value(make.cast(size, rule.var.dtype)), make.cast(rule.var, INDEX): size}
            self._values |= self._sizes
            sources[rule.var] = f"from axis {rule.dimension} of {rule.buffer.name}"
        for buffer, position in positions.items():
            if isinstance(buffer, Var):
                continue
            expected = list(map(self._value, buffer.shape))
            if buffer in program.outputs:
                self._bind.append(_service("make_output", position, *expected))
            shape = given(buffer)
            name, reasons = label(program, position), list[str | Expr]()
            for var in variables(*buffer.shape):
                exact = var if var in positions else make.cast(var, INDEX)
                reasons += [f" {var.name} is ", exact, f", {sources[var]}."]
            differs = make.any_of(make.op("ne", a, b) for a, b in zip(shape, expected, strict=True) if a is not b)
            is_negative = make.any_of(make.op("lt", each, 0) for each in expected if each not in self._sizes.values())
            message = [f"{name} would have a negative size, in the shape ", *_as_tuple(expected), ".", *reasons]
            self._refuse_if(make.all_of([differs, is_negative]), message)
            message = [f"{name} must have shape ", *_as_tuple(expected), ", but has ", *_as_tuple(shape), ".", *reasons]
            self._refuse_if(differs, message)
        for check in program.checks:
            self._refuse_if(make.op("not", check.condition), check.message)

    def _refuse_if(self, condition: Expr, message: Message) -> None:
        if (is_refused := self._value(condition)) is not make.FALSE:
            pieces = [piece if isinstance(piece, str) else self._value(piece) for piece in message]
            values = [piece for piece in pieces if isinstance(piece, Expr)]
            self._bind.append(If(is_refused, (_service("refuse", len(self._refusals), *values),)))
            self._refusals.append(pieces)

    def _enter(self, call: Invoke) -> None:
        """From here on, expressions and buffers are those of the function that is called."""
        program = self._programs[call.function]
        pairs = list(zip((*program.params, *program.workspaces), (*call.args, *call.workspaces), strict=True))
        sizes = [(own, arg) for own, arg in pairs if isinstance(arg, Var) and arg not in self._slots]
        if (key := (call.function, *sizes)) not in self._by_function:
            self._by_function[key] = values = dict(self._sizes)
            for own, size in sizes:
                assert isinstance(own, Var)
                values[own], values[make.cast(own, INDEX)] = self._sizes[size], self._sizes[make.cast(size, INDEX)]
        self._values = self._by_function[key]
        self._homes = {own: self._slots[arg] for own, arg in pairs if arg in self._slots}

    def _leave(self) -> None:
        self._values, self._homes = dict(self._sizes), self._slots

    def _part(self, call: Invoke | Offloaded) -> Body:
        self._block, self._times = [], make.ONE
        if isinstance(call, Offloaded):
            self._leave()
            arrays = tuple((tensor, tensor is call.tensors[-1]) for tensor in call.tensors)
            is_needed = make.all_of(make.op("gt", extent, 0) for extent in call.tensors[-1].shape)
            self._call_python(PythonStep(call, arrays), is_needed, call.args)
        else:
            self._enter(call)
            self._steps(self._programs[call.function].steps, call.function)
        return tuple(self._block)

    def _steps(self, steps: Iterable[Step], function: int) -> None:
        program = self._programs[function]
        for step in steps:
            if isinstance(step, Launch):
                self._launch(program.kernels[step.kernel], function)
            elif isinstance(step, Repeat):
                self._repeat(step, function)
            elif isinstance(step, Fetch):
                fetched = self._fetch(self._homes[step.buffer], step.buffer.dtype.itemsize)
                self._values = {**self._values, step.var: fetched}
            else:
                written = {*program.outputs, *program.workspaces}
                arrays = tuple((arg, arg in written) for arg in step.args if isinstance(arg, Buffer))
                args = [arg for arg in step.args if not isinstance(arg, str)]
                self._call_python(PythonStep(step, arrays), step.condition, args)

    def _repeat(self, loop: Repeat, function: int) -> None:
        start, stop, counter = self._value(loop.start), self._value(loop.stop), Var(loop.var.name, loop.var.dtype)
        outer = self._block, self._values, self._times
        if self._changing.isdisjoint((start, stop)):
            length = make.op("sub", make.cast(stop, INDEX), make.cast(start, INDEX))
            self._times = self._value(make.op("mul", self._times, make.op("max", length, 0)))
        self._block, self._values = [], {**self._values, loop.var: counter}
        self._changing.add(counter)
        if loop.flag:
            flag = self._fetch(self._homes[loop.flag], 1)
            self._block.append(_service("leave", self._named(make.op("eq", flag, 0))))
        homes, done, passes = self._homes, make.op("sub", loop.var, loop.start), make.op("sub", loop.stop, loop.start)
        for ring in loop.rings:
            self._turn(ring, ring_phase(ring, done, None if loop.flag else passes))
        self._steps(loop.steps, function)
        self._homes = homes
        if loop.flag and (faults := self._programs[function].faults):
            self._leave_after_a_fault(counter, faults)
        body, (self._block, self._values, self._times) = tuple(self._block), outer
        self._block.append(For(counter, start, stop, body, "serial", ORIGIN))

    def _turn(self, ring: Ring, phase: Expr) -> None:
        memories, turned = [self._homes[buffer] for buffer in ring], dict[object, Var]()
        for position, buffer in enumerate(ring):
            memory = memories[position]
            for turns in range(1, len(ring)):
                choices = memories[(position + turns) % len(ring)], memory
                memory = self._named(Op("select", HANDLE, self._value(make.op("eq", phase, turns)), *choices))
            turned[buffer] = memory
        self._homes = {**self._homes, **turned}

    def _leave_after_a_fault(self, counter: Var, faults: FaultFlags) -> None:
        """A read out of range gives zero, which could keep a loop going for ever."""
        place = self._named(make.op("floormod", counter, _PASSES_BETWEEN_CHECKS))
        is_due, outer, self._block = self._named(make.op("eq", place, _PASSES_BETWEEN_CHECKS - 1)), self._block, []
        flags = self._fetch(self._flags.setdefault(faults, Var("faults", HANDLE)), 4 * len(faults.messages))
        self._block.append(_service("leave", self._named(make.op("ne", flags, 0))))
        body, self._block = tuple(self._block), outer
        self._when(is_due, body)

    def _fetch(self, memory: Var, nbytes: int) -> Var:
        self._changing.add(var := Var("fetched", INDEX))
        self._block.append(Let(var, Extern("fetch", INDEX, [memory, make.index(nbytes)])))
        return var

    def _launch(self, kernel: Kernel, function: int) -> None:
        extents = list(map(self._value, (*kernel.grid, *kernel.block)))
        condition = make.all_of([kernel.condition, *(make.op("gt", extent, 0) for extent in extents)])
        runs, may_run = self._condition(condition)
        if runs is make.FALSE:
            return
        number = self._kernels.setdefault((function, kernel), len(self._kernels))
        threads = self._value(make.product(extents[3:]))
        shared_bytes = self._value(make.op("max", kernel.dynamic_shared_bytes, 0))
        may_run = may_run if self._changing.isdisjoint((threads, shared_bytes)) else runs
        loaded = self._ask("load", HANDLE, number, may_run, threads, shared_bytes)
        body, args = [], list[Expr]()
        for binding in kernel.bindings:
            source, dtype = binding.source, binding.param.dtype
            if isinstance(source, ScalarPack):
                args.append(self._reserve(source, dtype, [make.index(len(source.values))]))
                body.append(_service("upload", args[-1], *(self._passed(value, dtype) for value in source.values)))
            elif isinstance(source, FaultFlags):
                args.append(self._flags.setdefault(source, Var("faults", HANDLE)))
            else:
                args.append(self._passed(source, dtype))
        self._when(runs, (*body, _service("launch", loaded, number, *extents, shared_bytes, *args)))
        self._launch_count = self._value(make.op("add", self._launch_count, self._times))

    def _call_python(self, step: PythonStep, condition: Expr, args: Sequence[Buffer | Expr]) -> None:
        runs, may_run = self._condition(condition)
        extents = [extent for buffer, _ in step.arrays for extent in self._shape(buffer)]
        found = self._ask("find", HANDLE, len(self._python_steps), may_run, *extents)
        self._python_steps.append(step)
        self._when(runs, (_service("call", found, *(self._passed(arg, arg.dtype) for arg in args)),))

    def _condition(self, condition: Expr) -> tuple[Expr, Expr]:
        """Whether a step runs, and as much of that as `bind` can tell."""
        parts = list(map(self._value, make.conjuncts(condition)))
        known = [make.op("gt", self._times, 0), *(part for part in parts if part not in self._changing)]
        return self._value(make.all_of(parts)), self._value(make.all_of(known))

    def _when(self, condition: Expr, body: Body) -> None:
        self._block += body if condition is make.TRUE else [If(condition, body)]

    def _passed(self, source: Buffer | Expr, dtype: DType) -> Expr:
        """An argument. A scalar that is only widened on its way comes straight from its slot."""
        if isinstance(source, Buffer):
            return self._homes[source]
        slot = self._homes.get(_widened_variable(source))
        return make.cast(slot, dtype) if slot else self._value(make.cast(source, dtype))

    def _reserve(self, owner: Buffer | ScalarPack, dtype: DType, shape: Sequence[Expr]) -> Var:
        if owner not in self._slots:
            self._slots[owner] = Var("scratch", HANDLE)
            self._bind.append(_service("reserve", self._value(make.product([make.index(dtype.itemsize), *shape]))))
        return self._slots[owner]

    def _shape(self, buffer: Buffer) -> list[Expr]:
        return [self._value(make.op("max", extent, 0)) for extent in buffer.shape]

    def _value(self, expr: Expr) -> Expr:
        """A constant, or a variable that is defined as early as it can be."""
        for node in postorder([expr], self._values.__contains__):
            if node in self._homes:
                self._values[node] = self._named(self._homes[node])
            else:
                folded = rebuild(node, [self._values[arg] for arg in node.args])
                self._values[node] = self._named(folded) if isinstance(folded, Op) else folded
        return self._values[expr]

    def _ask(self, service: str, dtype: DType, *args: Expr | int) -> Var:
        return self._named(Extern(service, dtype, list(map(make.index, args))))

    def _named(self, value: Expr) -> Var:
        if not self._changing.isdisjoint(value.args):
            self._changing.add(var := Var("value", value.dtype))
            self._block.append(Let(var, value))
            return var
        if value not in self._fixed:
            self._fixed[value] = Var("value", value.dtype)
            self._bind.append(Let(self._fixed[value], value))
        return self._fixed[value]


def _service(name: str, *args: Expr | int) -> Evaluate:
    return Evaluate(Extern(name, HANDLE, list(map(make.index, args))), ORIGIN)


def _as_tuple(extents: Sequence[Expr]) -> list[str | Expr]:
    pieces = [piece for extent in extents for piece in (", ", extent)]
    return ["(", *pieces[1:], ",)" if len(extents) == 1 else ")"]


def _widened_variable(value: Expr) -> Var | None:
    """The variable that `value` equals, if it is one under casts that lose nothing."""
    types = []
    while is_op(value, "cast"):
        types.append(value.dtype)
        value = value.args[0]
    own = value.dtype
    is_exact = all(
        not (dtype.is_small_float or dtype.is_bool)
        and dtype.is_float == own.is_float
        and np.can_cast(scalar_carrier(own), scalar_carrier(dtype))
        for dtype in types
    )
    return value if isinstance(value, Var) and is_exact else None
