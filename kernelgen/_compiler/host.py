"""Prints the host's program as C, through the passes and the dialect of the kernels, and compiles its launches.

Both parts of a program take a frame: its `slots` and then its `fixed` values, each in a word of 64 bits. A word holds
an address, an integer, or a float as a double. Each `Extern` becomes a macro of the launcher's templates, which
returns from the part if it fails.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kernelgen._compiler.digest import own_digest
from kernelgen._compiler.emit.source import emit
from kernelgen._compiler.passes import pipeline
from kernelgen._compiler.passes.optimize.representation import represent
from kernelgen._core.cache import DiskEntry
from kernelgen._core.dtype import FLOAT32, FLOAT64, HANDLE, INDEX, INT64, UINT32, UINT64, DType
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Const, Expr, Extern, Load, Op, Var, int_value, is_op
from kernelgen._core.ir.program import Kernel, Program
from kernelgen._core.ir.signature import bind_parameters
from kernelgen._core.ir.stmt import Body, Store
from kernelgen._core.ir.walk import convert, map_statements, with_bound_variable, with_expressions
from kernelgen._core.target.target import Target, capabilities_of
from kernelgen._runtime.calls.host_program import ORIGIN, HostProgram
from kernelgen._runtime.devices.backend import NativeLaunches, NativeQueue
from kernelgen.backends.cpu.compiler import compile_support, find_compiler
from kernelgen.backends.cpu.library import SharedLibrary
from kernelgen.templates.loader import render

# The launcher's template for each kind of device that has one.
LAUNCHERS = {"cpu": "c", "opencl": "opencl", "cuda": "cuda"}
_LEAST, _GREATEST = map(int, INT64.limits)


def compile_launches(host: HostProgram, symbol: str, kind: str, queue: NativeQueue) -> NativeLaunches:
    """For this process. `CompileError` if it has no C compiler."""

    def generate() -> bytes:
        printed = print_hosts([host], binds=False)
        return render("launcher/in_process", kind=LAUNCHERS[kind], symbol=symbol, **printed).encode()

    find_compiler()  # without one, there is no use in generating
    source = DiskEntry([own_digest(), kind, symbol]).read_or_make(generate).decode()
    library = SharedLibrary(compile_support(source))
    library.fill("kg_api", queue.functions)
    launches: NativeLaunches = library.status_function(symbol)
    return launches


def print_hosts(hosts: Sequence[HostProgram], binds: bool) -> dict[str, Any]:
    """What `launcher/parts.j2` needs."""
    frame, call = Buffer("frame", INT64, (make.ONE,)), Var("call", INT64)
    parts = {}
    for number, host in enumerate(hosts):
        parts[f"kg_launches_{number}"] = _InWords(host, frame, call).launches()
        if binds:
            parts[f"kg_bind_{number}"] = _InWords(host, frame, call).bind()
    kernels = tuple(Kernel(f"{name}_code", (), (), body, ORIGIN) for name, body in parts.items())
    program = bind_parameters(Program("host", (frame, call), (frame,), (), (), (), kernels))
    # Any processor runs it. As on a GPU, math functions are the C library's.
    capabilities = replace(capabilities_of(Target("c")), has_half_conversions=False, is_gpu=True)
    finished = pipeline.finish(replace(program, kernels=tuple(map(represent, program.kernels))), capabilities, INT64)
    printed = emit(finished, "c", capabilities)
    sizes = [[_argument_sizes(kernel) for _, kernel in host.kernels] for host in hosts]
    return {"source": printed.source, "parts": dict(zip(parts, printed.program.kernels, strict=True)), "sizes": sizes}


def _argument_sizes(kernel: Kernel) -> str:
    params = (binding.param for binding in kernel.bindings)
    return "".join("P" if isinstance(param, Buffer) else str(param.dtype.itemsize) for param in params)


class _InWords:
    """Gives a part of a program the types that C has, and reads its variables from the frame."""

    def __init__(self, host: HostProgram, frame: Buffer, call: Var) -> None:
        self._host, self._frame, self._call = host, frame, call
        self._places = {var: make.index(position) for position, var in enumerate((*host.slots, *host.fixed))}
        self._converted: dict[Expr, Expr] = {}

    def bind(self) -> Body:
        body = self._body(self._host.bind, self._host.slots)
        kept = (Store(self._frame, (self._places[v],), _word(self._converted[v]), ORIGIN) for v in self._host.fixed)
        return (*body, *kept)

    def launches(self) -> Body:
        return self._body(self._host.launches, list(self._places))

    def _body(self, body: Body, given: Sequence[Var]) -> Body:
        for var in given:
            word, dtype = Load(self._frame, [self._places[var]]), _c_type(var.dtype)
            self._converted[var] = make.cast(make.reinterpret(word, FLOAT64) if dtype.is_float else word, dtype)
        change: Any = functools.partial(convert, rule=self._rule, memo=self._converted)
        return map_statements(body, lambda stmt: [with_bound_variable(with_expressions(stmt, change), change)])

    def _rule(self, node: Expr, args: list[Expr]) -> Expr:
        dtype, is_index = _c_type(node.dtype), node.dtype == INDEX
        if isinstance(node, Var):
            return Var(node.name, dtype)
        # An index that would overflow stays at its limit, so that whatever it is compared with refuses it.
        if isinstance(node, Const):
            return Const(max(_LEAST, min(node.value, _GREATEST)), INT64) if is_index else node
        if isinstance(node, Extern):
            return Extern(f"KG_{node.name.upper()}", INT64, [self._call, *self._words(node, args)])
        assert isinstance(node, Op)
        if is_index and is_op(node, "add", "sub", "mul"):
            return Extern(f"kg_{node.name}", INT64, args)
        if is_index and is_op(node, "neg"):
            return Extern("kg_sub", INT64, [Const(0, INT64), *args])
        if is_index and args[0].dtype == UINT64:
            return make.cast(make.op("min", args[0], _GREATEST), INT64)
        return make.fold(Op(node.name, dtype, *args))

    def _words(self, service: Extern, args: list[Expr]) -> list[Expr]:
        if service.name == "upload":
            return [args[0], Const(args[1].dtype.itemsize, INT64), *map(_bits, args[1:])]
        if service.name != "launch":
            return list(map(_word, args))
        if self._host.kernels[int_value(args[1]) or 0][1].dynamic_shared_bytes is make.ZERO:
            args[8] = Const(-1, INT64)
        return list(map(_bits, args))


def _c_type(dtype: DType) -> DType:
    return INT64 if dtype in (INDEX, HANDLE) else dtype


def _word(value: Expr) -> Expr:
    return make.reinterpret(make.cast(value, FLOAT64), INT64) if value.dtype.is_float else make.cast(value, INT64)


def _bits(value: Expr) -> Expr:
    """A word whose low bytes are what a kernel takes."""
    return _word(make.reinterpret(value, UINT32) if value.dtype == FLOAT32 else value)
