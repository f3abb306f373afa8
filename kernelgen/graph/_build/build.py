"""`build`: passes, then one function for each distinct kernel, then the weights and the memory plan."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelgen import nd
from kernelgen._auto.logs.log import Log
from kernelgen._auto.logs.lookup import log_in_force
from kernelgen._auto.logs.task import Task
from kernelgen._compiler.preparation import WithConstants
from kernelgen._core.ir.artifact import Artifact, Variant
from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.ir.model import Invoke, Model, Offloaded
from kernelgen._core.ir.program import Check, HostCall, Program, nested_steps
from kernelgen._core.ir.walk import substitute
from kernelgen._core.origin import user_origin
from kernelgen._core.progress import Progress
from kernelgen._core.target.target import Target, TargetLike
from kernelgen._language.tensor.constants import held_values
from kernelgen._runtime.calls.module import Module
from kernelgen._runtime.devices.device import Device, device
from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen.backends import resolve_target
from kernelgen.errors import ArgumentError
from kernelgen.graph._build.compiling import compile_tasks
from kernelgen.graph._build.memory import share_memory
from kernelgen.graph._build.tasks import Cut, Piece, cut
from kernelgen.graph._ir.expr import host_array
from kernelgen.graph._ir.function import arrays_for, as_function, with_constants
from kernelgen.graph._ir.parameters import checksum
from kernelgen.graph._ir.regions import Region
from kernelgen.graph._offload.plugins import find_plugin
from kernelgen.graph._run.library import Library
from kernelgen.graph.transform import _optimized

# A model with this many would otherwise stop to compile its launches within its first thousand runs.
_LEAST_CALLS_TO_COMPILE = 20


def build(
    mod: Any,
    target: TargetLike | Device | None = None,
    target_host: TargetLike | None = None,
    params: Mapping[str, Any] | None = None,
    mod_name: str = "default",
    *,
    sizes: Mapping[Any, int] | None = None,
    log: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Library:
    """Compiles a module, a function or an expression. The parameters that `params` names become weights.

    `sizes` gives typical values of symbolic sizes, by name; the result is right for any. `log` is a tuning log.
    Progress is shown on stderr once a build is slow, unless `progress` says always or never.
    """
    function, resolved = as_function(mod), resolve_target(target, target_host)
    with Progress(progress) as shown:
        arrays = arrays_for(function, params)
        bound = _checksums({param.name_hint: array for param, array in arrays.items()}, params or {})
        shown.say("simplifying the graph")
        parts = cut(_optimized(with_constants(function, arrays, copies=False)), resolved, sizes)
        _check_libraries(parts.pieces, resolved)
        tasks = {piece.identity: piece.work for piece in reversed(parts.pieces) if isinstance(piece.work, Task)}
        tuned = Log(log) if log else log_in_force.get()
        linker = _Linker(parts, compile_tasks(dict(reversed(tasks.items())), tuned, shown))
        for piece in shown.over(parts.pieces, "preparing weights"):
            linker.add(piece)
        weights = list(linker.weights.values())
        library = Library(linker.artifacts(), resolved, linker.model(bound), weights, name=mod_name)
        if len(parts.pieces) >= _LEAST_CALLS_TO_COMPILE and (where := device(resolved)).exist:
            shown.say("compiling the launches")
            library._whole._executor(where).compiled.compile()
    return library


def _checksums(arrays: Mapping[str, Any], params: Mapping[Any, Any]) -> tuple[tuple[str, str, int], ...]:
    """Names that the function lacks count too, since they may have been bound before."""
    others = {name: value for name, value in params.items() if isinstance(name, str) and name not in arrays}
    named = {**{name: host_array(value, f"The parameter {name!r}") for name, value in others.items()}, **arrays}
    return tuple((name, str(array.dtype), checksum(array)) for name, array in named.items())


def _check_libraries(pieces: Sequence[Piece], target: Target) -> None:
    for library in {piece.work.library for piece in pieces if isinstance(piece.work, Region)}:
        if (kind := find_plugin(library).device_kind) != target.kind.device_kind:
            rule = f"The model is partitioned for {library}, which runs on {kind}, but the target is {target.kind}."
            raise ArgumentError(user_origin("build").explain(rule))


class _Linker:
    def __init__(self, parts: Cut, compiled: Mapping[str, WithConstants]) -> None:
        self._parts, self._compiled = parts, compiled
        self._positions = {identity: position for position, identity in enumerate(compiled)}
        self._calls: list[Invoke | Offloaded] = []
        self._checks = {check.condition: check for check in parts.interface.checks}
        self.weights: dict[Buffer, NDArray] = {}
        self._packed: dict[tuple[object, ...], list[Buffer]] = {}

    def add(self, piece: Piece) -> None:
        if isinstance(region := piece.work, Region):
            tensors = tuple(self._kept(arg) for arg in piece.args if isinstance(arg, Buffer))
            description = json.dumps(region.description)
            types = tuple(Buffer(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors)
            self._calls.append(Offloaded(region.library, region.version, description, types, tensors, piece.label))
            return
        compiled = self._compiled[piece.identity]
        program, args = _program(compiled.each_call), list(piece.args)
        args += self._pack(piece, compiled, compiled.once) if compiled.once else []
        used: set[object] = {binding.source for kernel in program.kernels for binding in kernel.bindings}
        used.update(arg for step in nested_steps(program.steps) if isinstance(step, HostCall) for arg in step.args)
        pairs = list(zip(program.params, args, strict=True))
        sizes: dict[Expr, Expr] = {own: arg for own, arg in pairs if isinstance(own, Var) and isinstance(arg, Var)}
        for check in program.checks:
            message = tuple(each if isinstance(each, str) else substitute(each, sizes) for each in check.message)
            condition = substitute(check.condition, sizes)
            self._checks.setdefault(condition, Check(condition, message))
        given = tuple(arg if isinstance(arg, Var) else self._kept(arg) if own in used else None for own, arg in pairs)
        workspaces = tuple(replace(b, shape=tuple(substitute(n, sizes) for n in b.shape)) for b in program.workspaces)
        self._calls.append(Invoke(self._positions[piece.identity], given, workspaces, piece.label))

    def _kept(self, buffer: Buffer) -> Buffer:
        if buffer not in self.weights and (values := held_values(buffer)) is not None:
            self.weights[buffer] = nd.array(values)
        return buffer

    def _pack(self, piece: Piece, compiled: WithConstants, once: Module) -> list[Buffer]:
        constants = [arg for arg in piece.args if isinstance(arg, Buffer) and held_values(arg) is not None]
        program, where = _program(once), device(once._target)
        read = {binding.source for kernel in program.kernels for binding in kernel.bindings}
        key = piece.identity, *(arg for arg, own in zip(constants, program.params, strict=False) if own in read)
        if key not in self._packed:
            made = compiled.storage(where)
            given = [
                held_values(arg) if where.kind == "cpu" else nd.array(held_values(arg), where) for arg in constants
            ]
            once(*given, *made)
            where.sync()
            self._packed[key] = [Buffer(buffer.name, buffer.dtype, buffer.shape) for buffer in program.outputs]
            self.weights.update(zip(self._packed[key], made, strict=True))
        return self._packed[key]

    def artifacts(self) -> list[Artifact]:
        """Each has a name of its own."""
        counters: dict[str, itertools.count[int]] = {}

        def renamed(module: Module) -> Artifact:
            [artifact], stem = module._artifacts, module.entry_name
            program = replace(_program(module), name=f"{stem}_{next(counters.setdefault(stem, itertools.count()))}")
            return replace(artifact, default=Variant(program, artifact.default.source))

        return [renamed(compiled.each_call) for compiled in self._compiled.values()]

    def model(self, bound: tuple[tuple[str, str, int], ...]) -> Model:
        interface = self._parts.interface
        taken = {*(param.name for param in interface.params), *(name for name, _, _ in bound)}
        names = (name for k in itertools.count() if (name := f"p{k}") not in taken)
        homes = {buffer: Buffer(next(names), buffer.dtype, buffer.shape) for buffer in self.weights}
        weights = tuple(homes.values())
        for position, param in enumerate(interface.params, -len(interface.params) + len(interface.outputs)):
            assert isinstance(param, Buffer)
            homes[param] = Buffer(f"output{position}" if position >= 0 else param.name, param.dtype, param.shape)
        uses = [[b for b in _memory_of(call) if isinstance(b, Buffer) and b not in homes] for call in self._calls]
        blocks = share_memory(uses, self._parts.typical)
        homes |= blocks

        def placed(given: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(homes.get(each, each) for each in given)

        calls = [replace(call, args=placed(call.args)) for call in self._calls]
        calls = [replace(c, workspaces=placed(c.workspaces)) if isinstance(c, Invoke) else c for c in calls]
        interface = replace(
            interface,
            params=placed(interface.params),
            outputs=placed(interface.outputs),
            sizes=tuple(replace(rule, buffer=homes[rule.buffer]) for rule in interface.sizes),
            checks=tuple(self._checks.values()),
            workspaces=tuple(dict.fromkeys(blocks.values())),
        )
        return Model(interface, weights, tuple(calls), bound)


def _program(module: Module) -> Program:
    return module._artifacts[0].default.program


def _memory_of(call: Invoke | Offloaded) -> tuple[object, ...]:
    return (*call.args, *call.workspaces) if isinstance(call, Invoke) else call.args
