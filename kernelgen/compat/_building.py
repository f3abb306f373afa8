"""Old ways to lower and to build, and to hold functions in between."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import kernelgen as kg
from kernelgen import graph, te, tir
from kernelgen._compiler.build import Lowered
from kernelgen.compat._adapt import instance_of, old_class, with_old_keywords
from kernelgen.compat._hardware import todays
from kernelgen.compat._left_out import explain
from kernelgen.errors import ArgumentError, CompileError
from kernelgen.runtime import Module
from kernelgen.target import Target


def _lower(inp: Any, args: Any = None, name: str = "main", binds: Any = None, simple_mode: bool = False) -> Lowered:
    if isinstance(inp, Lowered):
        return inp
    if simple_mode and isinstance(inp, te.Schedule):  # made to be printed, so inputs need not be listed
        args = list(dict.fromkeys([*(args or ()), *_inputs(inp)]))
    return kg.lower(inp, args, name, binds=binds)


def _inputs(schedule: te.Schedule) -> list[te.Tensor]:
    ops = [stage.op for stage in schedule.stages]
    states = {state.op for op in ops if isinstance(op, te.ScanOp) for state in op.state_placeholder}
    return [op.output(0) for op in ops if isinstance(op, te.PlaceholderOp) and op not in states]


def _build(
    inputs: Any,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    name: str = "default_function",
    binds: Any = None,
) -> Module:
    if isinstance(inputs, Mapping):
        if len(inputs) != 1:
            raise ArgumentError(f"A module is built for one target, not {len(inputs)}. Call build once for each.")
        [(target, inputs)] = inputs.items()
    elif target is None and isinstance(args, str | Target):
        target = args
    return kg.build(inputs, args, todays(target) or Target.current() or "llvm", todays(target_host), name, binds=binds)


lower = with_old_keywords(_lower, sch="inp", inputs="inp")
build = with_old_keywords(_build, sch="inputs", runtime=None)


def function_named(module: Lowered, name: str) -> Lowered:
    found = [program for program in module._programs if program.name == name]
    if not found:
        raise KeyError(name)
    return Lowered(*found)


def with_attr(function: Lowered, key: str | Mapping[str, Any], value: Any = None) -> Lowered:
    """Only the name has an effect. Other attributes instruct passes that kernelgen does not have."""
    name = (key if isinstance(key, Mapping) else {key: value}).get("global_symbol")
    return Lowered(*(replace(program, name=str(name or program.name)) for program in function._programs))


class _Undecided(graph.IRModule):
    """An empty module. It holds graphs, unless the first thing that it is given is lowered."""

    def update(self, other: Any) -> None:
        if isinstance(other, Lowered) and not self.functions:
            vars(self).clear()
            vars(self).update(vars(other))
            self.__class__ = Lowered  # type: ignore[assignment]
        else:
            super().update(other)


def _module_from(expr: Any, functions: Mapping[str, Any] | None = None) -> Any:
    return Lowered(*expr._programs) if isinstance(expr, Lowered) else graph.IRModule.from_expr(expr, functions)


def _module_of(functions: Mapping[str, Any] | None = None) -> Any:
    if not functions or not any(isinstance(function, Lowered) for function in functions.values()):
        return _Undecided(functions)
    module = Lowered()
    for name, function in functions.items():
        module.update(with_attr(function, "global_symbol", name))
    return module


def _function_of(params: Sequence[Any], body: Any) -> Lowered:
    """Statements over `decl_buffer`s, as an extern whose outputs are all of them, since it may write any."""
    buffers = [param for param in params if isinstance(param, tir.Buffer)]
    outputs = te.extern([buffer.shape for buffer in buffers], [], lambda *_: body, "main", out_buffers=buffers)
    tensors = iter(outputs if len(buffers) > 1 else [outputs])
    return create_prim_func([next(tensors) if isinstance(param, tir.Buffer) else param for param in params])


def create_prim_func(ops: Sequence[Any]) -> Lowered:
    """The default schedule of the computed tensors among `ops`, which are its parameters."""
    computed = [each for each in ops if isinstance(each, te.Tensor) and not isinstance(each.op, te.PlaceholderOp)]
    return kg.lower(te.create_schedule(computed), ops)


IRModule = old_class("IRModule", _module_of, instance_of(Lowered, graph.IRModule), from_expr=_module_from)
PrimFunc = old_class("PrimFunc", _function_of, instance_of(Lowered))


class PassContext(graph.PassContext, contextlib.ContextDecorator):
    """The options for the classic passes over loops change no value, so they are only kept."""

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Any = None,
        disabled_pass: Any = None,
        *,
        config: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(opt_level, required_pass, disabled_pass, config)
        # A pass of the user's own might change values, and so cannot be ignored.
        if self.config.get("tir.add_lower_pass") or options.get("add_lower_pass"):
            raise CompileError(explain("add_lower_pass"))
        vars(self).update(options)
