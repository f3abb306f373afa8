"""Runs a host program's launches as machine code, where that is to be had and pays.

Compiling them takes as long as thousands of launches from Python do. So it waits until a function has made that
many, and a first call is no slower for it. Only a loop is compiled at once, since one call may make any number of
launches. Without a C compiler, the launches stay in Python.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import struct
from collections.abc import Callable, Container
from typing import Any

from kernelgen._core import hooks
from kernelgen._core.dtype import HANDLE
from kernelgen._core.ir.expr import Expr, Extern, Op, is_op
from kernelgen._core.ir.make import ZERO
from kernelgen._core.ir.operations import EXACT_OPERATIONS
from kernelgen._core.ir.stmt import Evaluate, For
from kernelgen._core.ir.walk import expressions, postorder, statements
from kernelgen._runtime.calls.host_program import HostProgram
from kernelgen._runtime.calls.in_python import Prepared, PythonProgram
from kernelgen._runtime.calls.scalars import struct_format
from kernelgen._runtime.devices.backend import Code, NativeLaunches, NativeQueue
from kernelgen._runtime.devices.device import Device
from kernelgen.errors import CompileError

LAUNCHES_BEFORE_COMPILING = 20_000
# Changes whenever the way in which compiled launches are called does, since exported libraries hold some.
_CONVENTION = 1


def symbol_of(python: PythonProgram) -> str:
    """The name of the compiled launches. Programs that share one are the same."""
    formats = [(struct_format(kernel), kernel.dynamic_shared_bytes is ZERO) for _, kernel in python.host.kernels]
    text = repr((_CONVENTION, python.source, formats, [str(slot.dtype) for slot in python.host.slots]))
    return f"kg__launches_{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def is_worth_compiling(host: HostProgram, kind: str = "cpu") -> bool:
    """One launch costs no less from C, and neither does waiting for a device's answer."""
    has_many = sum(isinstance(step, Evaluate) for step in statements(host.launches)) > 1 or _has_loop(host)
    services = ("launch", "fetch", "leave") if kind == "cpu" else ("launch",)
    return has_many and all(_is_the_same_in_c(node, services) for node in postorder(expressions(host.launches)))


def _has_loop(host: HostProgram) -> bool:
    return any(isinstance(step, For) for step in statements(host.launches))


class CompiledProgram:
    """It takes a frame: the program's `slots` and then its `fixed` values, in eight bytes each."""

    def __init__(self, python: PythonProgram, device: Device) -> None:
        self._python, self._kind = python, device.kind
        self._entry: NativeLaunches | None = None
        # How many more launches Python is to make.
        self.patience = -1 if _has_loop(python.host) else LAUNCHES_BEFORE_COMPILING
        self._queue = device._driver()._native_queue() if is_worth_compiling(python.host, device.kind) else None

    def look_in(self, code: Code) -> None:
        """An exported library may hold the launches beside its kernels."""
        if self._queue and not self._entry:
            self._entry = self._queue.find(code, self._symbol)

    def compile(self) -> None:
        """Now, however few launches have been made."""
        if (queue := self._queue) and not self._entry:
            try:
                self._entry = hooks.host_code().compile_launches(self._python.host, self._symbol, self._kind, queue)
            except CompileError:
                self._queue = None

    def launches(self, prepared: Prepared) -> Callable[..., object]:
        """Those that `bind` has given, or their compiled twin from the time that there is one."""
        if (queue := self._queue) is None:
            return prepared.launches
        chosen = None

        def run(*slots: Any) -> None:
            nonlocal chosen
            if chosen is None:
                self.patience -= prepared.launch_count
                if self.patience < 0 and not self._entry:
                    self.compile()
                if self._entry or not self._queue:
                    chosen = self._bound(queue, prepared) or prepared.launches
            (chosen or prepared.launches)(*slots)

        return run

    def _bound(self, queue: NativeQueue, prepared: Prepared) -> Callable[..., object] | None:
        if self._entry is None:
            return None
        pack_slots, pack_fixed, handles = self._layout
        values = list(prepared.fixed)
        kernels = [values[position] for position in handles if values[position]]
        for position in handles:
            values[position] = queue.handle(values[position]) if values[position] else 0
        with contextlib.suppress(struct.error):  # an index has outgrown 64 bits, which only Python can follow
            return queue.bind(self._entry, pack_slots, pack_fixed(*values), kernels, prepared.launch_count)
        return None

    @functools.cached_property
    def _layout(self) -> tuple[Callable[..., bytes], Callable[..., bytes], list[int]]:
        host = self._python.host
        slots, fixed = (struct.Struct("".join(map(_word_format, part))).pack for part in (host.slots, host.fixed))
        return slots, fixed, [position for position, var in enumerate(host.fixed) if var.dtype == HANDLE]

    @functools.cached_property
    def _symbol(self) -> str:
        return symbol_of(self._python)


def _word_format(value: Expr) -> str:
    kind = value.dtype.kind
    return "d" if value.dtype.is_float else "?7x" if kind == "bool" else "Q" if kind in ("uint", "handle") else "q"


def _is_the_same_in_c(node: Expr, services: Container[str]) -> bool:
    """Results must not change when a function is compiled, and compiled code never calls back."""
    if isinstance(node, Extern):
        return node.name in services
    if is_op(node, "cast"):
        return node.dtype.is_float or not node.args[0].dtype.is_float
    return not isinstance(node, Op) or node.name in (*EXACT_OPERATIONS, "select")
