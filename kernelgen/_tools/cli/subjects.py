"""What `compile`, `run` and `tune` work on: something in a Python file, an ONNX model, or a library."""

from __future__ import annotations

import inspect
import os
import re
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kernelgen import runtime
from kernelgen._auto.driver import auto_schedule
from kernelgen._compiler.build import Lowered, _generate, build, lower
from kernelgen._compiler.export.container import is_sealed
from kernelgen._core.target.target import Target, stated_options
from kernelgen._jit.function import Jitted, jit
from kernelgen._language.schedule.schedule import Schedule
from kernelgen._language.tensor.producers import Input
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.tensor import PlaceholderOp, Tensor, outputs_of, producer_of, producers_behind
from kernelgen._runtime.calls.module import Module
from kernelgen._tools.cli import scripts
from kernelgen._tools.cli.files import input_path, suffix_of, typed_path
from kernelgen._tools.cli.products import BINARY_SUFFIXES
from kernelgen._tools.cli.targets import HOST, parse_target
from kernelgen._tools.cli.values import Given, Shape, assign, parse_values
from kernelgen.backends import resolve_target
from kernelgen.errors import ArgumentError, FormatError

_PYTORCH_SUFFIXES = (".pt", ".pt2", ".pth", ".ckpt", ".safetensors")
# A binary ONNX model opens with its version, which is field 1.
_ONNX_OPENING = b"\x08"


class Invocation(NamedTuple):
    """A jitted function or a template, with its arguments."""

    function: Any
    args: list[Any]
    kwargs: dict[str, Any]


class Network(NamedTuple):
    mod: Any
    params: Mapping[str, Any]
    output_names: Sequence[str] = ()


Subject = Invocation | Network | Module


@dataclass
class CommandLine:
    """The parts of a command line that those three share."""

    path: Path
    name: str | None
    values: list[Given]
    stated_target: Target | None
    typical: dict[str, int]
    log: Path | None = None
    # Whether the arrays that shapes stand for will be read.
    runs: bool = False
    default_target: Target = HOST
    # Of a model's inputs, once an ONNX file has said which they are.
    assigned: dict[str, Any] | None = field(default=None, init=False)

    @classmethod
    def of(cls, options: Namespace, runs: bool, log: str | None = None) -> CommandLine:
        file, name = options.file, None
        if not os.path.lexists(typed_path(file)) and (found := re.fullmatch(r"(.+?)::? *([^\W\d][\w.]*) *", file)):
            file, name = found.groups()
        path, values, target = input_path(file), parse_values(options.values), parse_target(options.target)
        return cls(path, name, values, target, dict(options.typical), input_path(log) if log else None, runs)

    @property
    def target(self) -> Target:
        return self.stated_target or self.default_target

    @property
    def files(self) -> list[Path]:
        return [self.path, *filter(None, [self.log, *(each.file for each in self.values)])]

    def subject(self) -> Subject:
        if suffix_of(self.path) == ".py":
            scope = scripts.run_file(self.path)
            self.name, value = scripts.find(scope, self.name, self.path)
            if isinstance(value, Schedule) and self.values:
                names = [str(each.value) for each in self.values]
                value, self.values = (value, [scripts.find(scope, name, self.path)[1] for name in names]), []
            return self._from_python(value)
        if self.name is not None:
            raise ArgumentError(f"Only a Python file takes a name after its own, and {self.path} does not end in .py.")
        with self.path.open("rb") as file:
            opening = file.read(1)
            file.seek(max(self.path.stat().st_size - 32, 0))
            is_library = is_sealed(file.read()) or suffix_of(self.path) in BINARY_SUFFIXES
        if is_library:
            return self._built(runtime.load_module(self.path))
        if opening == _ONNX_OPENING or suffix_of(self.path).startswith((".onnx", ".pb", ".textproto", ".prototxt")):
            return self._from_onnx()
        message = f"{self.path} is not a Python file, an ONNX model or a library that kernelgen wrote."
        if suffix_of(self.path) in _PYTORCH_SUFFIXES:
            message += " Export a PyTorch model with torch.onnx.export."
        raise FormatError(message)

    def module(self, subject: Subject) -> Module:
        if isinstance(subject, Network):
            from kernelgen import graph

            return graph.build(subject.mod, self.target, params=subject.params, sizes=self.typical, log=self.log)
        if not isinstance(subject, Invocation):
            return subject
        function, args, kwargs = subject
        if isinstance(function, Jitted):
            return function.module(*args, **kwargs)
        with resolve_target(self.target) as target:
            scheduled = function.tuned(*args, log=self.log, **kwargs) if self.log else function(*args, **kwargs)
        return build(scheduled[0], scheduled[1], target, name=str(self.name))

    def _from_onnx(self) -> Network:
        from kernelgen.graph._onnx import from_onnx, require_onnx

        require_onnx()
        from kernelgen.graph._onnx.inputs import declared_shape
        from kernelgen.graph._onnx.model import required_inputs
        from kernelgen.graph._onnx.reading import read

        source = read(self.path)
        required, outputs = required_inputs(source), [info.name for info in source.model.graph.output]
        declared = {info.name: declared_shape(info) or () for info in source.model.graph.input}
        dimensions = [size for sizes in declared.values() for size in sizes if isinstance(size, str)]
        del source  # it holds the weights, and they are about to be read again
        shapes, dtypes = dict[str, Any](), dict[str, str]()
        given = assign(self.values, required, [*declared, *dimensions])
        for name, value in given.items():
            if isinstance(value, Shape):
                shapes[name] = [None if size == "" else size for size in value.sizes]
                dtypes |= {name: value.dtype} if value.dtype else {}
            elif isinstance(value, str) or value is None:
                raise ArgumentError(f"{name} takes a shape such as 1x3x224x224, a size or a .npy file, not {value!r}.")
            else:
                shapes[name] = list(np.shape(value)) if name in declared else value
        self.assigned = {name: value for name, value in given.items() if name in declared}
        return Network(*from_onnx(self.path, shapes, dtypes), outputs)

    def _from_python(self, value: Any) -> Subject:
        first, second = value if isinstance(value, tuple | list) and len(value) == 2 else (value, None)
        if scripts.is_graph(first):
            return Network(first, second or {})
        if isinstance(value, Module):
            return self._built(value)
        if scripts.is_template(value):
            return Invocation(value, *self._arguments())
        if isinstance(value, Jitted):
            return self._jitted(value)
        if callable(value) and not isinstance(value, Tensor):
            has_arrays = any(isinstance(each.value, Shape | np.ndarray) for each in self.values)
            return self._jitted(jit(value)) if has_arrays else self._from_python(self._called(value))
        self._refuse_values_and_log("has its schedule and its arguments already")
        if isinstance(first, Schedule):
            value = lower(first, second or _arguments_of(first), str(self.name))
        elif tensors := _tensors(value):
            outputs = [tensor for tensor in tensors if not isinstance(tensor.op, PlaceholderOp)]
            schedule = auto_schedule(outputs, resolve_target(self.target))
            value = lower(schedule, tensors if len(tensors) > len(outputs) else _arguments_of(schedule), str(self.name))
        if not isinstance(value, Lowered):
            raise ArgumentError(
                f"{self.name} gives a {type(value).__name__}, and not a jitted function, a module, a model, tensors, "
                "or a schedule and its arguments."
            )
        return build(value, target=self.target)

    def _called(self, function: Callable[..., Any]) -> Any:
        """A function of sizes. It is given the target too, if it has a parameter of that name."""
        (args, kwargs), signature = self._arguments(), inspect.signature(function)
        with resolve_target(self.target) as target:
            if "target" in list(signature.parameters)[len(args) :]:
                kwargs.setdefault("target", target)
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise ArgumentError(
                    f"{self.name}{signature}: {error}. Give values after the file, such as 1024, or 64x64 for an array."
                ) from None
            self.values = []
            return function(*args, **kwargs)

    def _jitted(self, function: Jitted) -> Invocation:
        parameters, (args, kwargs) = function._memory.parameters, self._arguments()
        try:
            parameters.bind(args, kwargs)
        except ArgumentError as error:
            raise ArgumentError(f"{error} Give values after the file, such as 64x64 for an array.") from None
        names = (name for name, _ in parameters.names(len(args), ()))
        dynamic = dict(function._dynamic)
        for each in self.values:
            name = each.name or next(names)
            if isinstance(each.value, Shape):
                axes = {k: size or None for k, size in enumerate(each.value.sizes) if isinstance(size, str)}
                dynamic |= {name: {**dynamic.get(name, {}), **axes}} if axes else {}
        if own := function._target:
            self.default_target = own if isinstance(own, Target) else parse_target(repr(own)) or HOST
        log = self.log or function._log
        return Invocation(Jitted(function._function, self.target, dynamic, function._scheduler, log), args, kwargs)

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        def made(value: Any) -> Any:
            return value.example(self.typical, self.runs) if isinstance(value, Shape) else value

        args = [made(each.value) for each in self.values if each.name is None]
        return args, {each.name: made(each.value) for each in self.values if each.name is not None}

    def _built(self, module: Module) -> Module:
        """A module of schedules is generated again for another target."""
        if not self.runs:
            self._refuse_values_and_log("is built already")
        stated, own = self.stated_target, module._target
        if stated is None or (stated.kind.device_kind == own.kind.device_kind and not stated_options(stated)):
            self.stated_target = own
            return module
        if module._model is not None or not all(artifact.recipe for artifact in module._artifacts):
            if stated.kind.device_kind == own.kind.device_kind and stated_options(stated).keys() == {"from_device"}:
                return module
            raise ArgumentError(f"{self.name or self.path} is built already, for {own.kind}. Leave out --target.")
        target, recipes = resolve_target(stated), [artifact.recipe for artifact in module._artifacts]
        return Module([replace(_generate(r.program(), target, r.check_indices), recipe=r) for r in recipes], target)

    def _refuse_values_and_log(self, because: str) -> None:
        if self.values or self.log:
            raise ArgumentError(
                f"{self.name or self.path} {because}, so it takes no {'values' if self.values else 'log'}."
            )


def _tensors(value: Any) -> list[Tensor]:
    listed = list(value) if isinstance(value, tuple | list) else [value]
    return listed if all(isinstance(each, Tensor) for each in listed) else []


def _arguments_of(schedule: Schedule) -> list[Tensor]:
    stages = producers_behind(schedule.outputs)
    states = {state for op in stages if isinstance(op, Recurrence) for state in op.states}
    inputs = [op for op in stages if isinstance(op, Input) and op.outputs[0] not in states]
    return [tensor for op in (*inputs, *map(producer_of, schedule.outputs)) for tensor in outputs_of(op)]
