"""`te.hybrid.script`: a function that is rewritten as for `kg.jit`, and whose loops and tests drive an `ir_builder`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np

from kernelgen import te, tir
from kernelgen._core.origin import Origin, user_origin
from kernelgen._jit.flow.rewriter import FlowSite, running_on
from kernelgen._jit.flow.scopes import variables_of
from kernelgen._language.tensor.builder import Pointer
from kernelgen.errors import DefinitionError
from kernelgen.runtime import convert
from kernelgen.target import Target

_LOOP_KINDS = {"range": "serial", "parallel": "parallel", "vectorize": "vectorize", "unroll": "unroll"}
_TYPES = ["float16", "float32", "float64", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))]
_MATH = ("exp", "log", "power", "round", "sqrt", "tanh")

_EITHER_WAY = {
    "ceil_div": lambda a, b: (a + b - 1) // b,
    "const_range": range,
    "likely": lambda condition: condition,
    "max_num_threads": lambda allow_none=True: (Target.current(allow_none) or Target("opencl")).max_num_threads,
}
_ON_ARRAYS = {
    **_EITHER_WAY,
    **{name: getattr(np, name) for name in (*_MATH, *_TYPES)},
    **dict.fromkeys(_LOOP_KINDS, range),
    **dict.fromkeys(("allocate", "output_tensor"), lambda shape, dtype="float32", scope="": np.zeros(shape, dtype)),
    "bind": lambda tag, extent: range(extent),
    "popcount": np.bitwise_count,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_ON_TENSORS = {
    **_EITHER_WAY,
    **{name: getattr(te, name) for name in (*_MATH, "max", "min", "popcount", "rsqrt", "sigmoid")},
    **{name: functools.partial(tir.Cast, name) for name in _TYPES},
    **{name: lambda *args, name=name: (name, *args) for name in (*_LOOP_KINDS, "bind")},
}


def script(function: FunctionType) -> Callable[..., Any]:
    """Given tensors, the function defines an extern. Given NumPy arrays, it runs as Python."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if any(isinstance(arg, te.Tensor | tir.PrimExpr) for arg in args):
            return _HybridFlow(function).define(args)
        return _with_names(function, _ON_ARRAYS)(*args)

    return call


def _with_names(function: FunctionType, names: dict[str, Any]) -> FunctionType:
    scope = function.__globals__ | names
    return FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)


@dataclass(eq=False)
class _HybridArray:
    flow: _HybridFlow
    pointer: Pointer
    shape: Sequence[Any]
    dtype: str
    buffer: tir.Buffer | None = None

    def __getitem__(self, index: Any) -> Any:
        return self.flow.now("element", self.pointer[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.pointer[index] = value


class _HybridFlow:
    """Has what rewritten code calls."""

    Failure = staticmethod(lambda *_: DefinitionError(user_origin("assert").explain("This assertion fails.")))
    raising = contextlib.nullcontext
    callee = iterable = consuming = table = target = made = bound = truth = augmenting = staticmethod(lambda x: x)

    def __init__(self, function: FunctionType) -> None:
        self._function, self._builder, self._is_lazy = function, tir.ir_builder.create(), False

    def __getattr__(self, name: str) -> Any:
        raise self._refuse("A hybrid function has only assignments, for, while, if and a last return.")

    def define(self, args: Sequence[Any]) -> Any:
        given = inspect.signature(self._function).bind(*args).args
        inputs = {k: self._output(arg.shape, arg.dtype) for k, arg in enumerate(given) if isinstance(arg, te.Tensor)}
        names = _ON_TENSORS | {"allocate": self._allocate, "output_tensor": self._output}
        if (function := running_on(self, _with_names(self._function, names))) is None:
            raise self._refuse("A hybrid function needs its source, as it was when the function was defined.")
        returned = function(*(inputs.get(k, arg) for k, arg in enumerate(given)))
        outputs: Sequence[Any] = returned if isinstance(returned, tuple | list) else [returned]
        if not all(isinstance(each, _HybridArray) and each.buffer and each not in inputs.values() for each in outputs):
            raise self._refuse("A hybrid function ends by returning its output_tensors.")
        return te.extern(
            [list(output.shape) for output in outputs],
            [given[k] for k in inputs],
            lambda *_: self._builder.get(),
            self._function.__name__,
            in_buffers=[memory.buffer for memory in inputs.values()],
            out_buffers=[memory.buffer for memory in outputs],
        )

    def _output(self, shape: Sequence[Any], dtype: str = "float32") -> _HybridArray:
        buffer = tir.decl_buffer(shape, dtype)
        return _HybridArray(self, self._builder.buffer_ptr(buffer), buffer.shape, buffer.dtype, buffer)

    def _allocate(self, shape: Sequence[Any], dtype: str = "float32", scope: str = "global") -> _HybridArray:
        pointer = self._builder.allocate(dtype, shape, scope=None if scope == "global" else scope)
        return _HybridArray(self, pointer, shape, dtype)

    def now(self, name: str, value: Any) -> Any:
        """A later store must not change what has been read."""
        return value if self._is_lazy or hasattr(convert(value), "value") else self._builder.let(name, value)

    def _lazily(self, part: Callable[[], Any]) -> Any:
        """An expression that a kernel may evaluate again, or never."""
        before, self._is_lazy = self._is_lazy, True
        value, self._is_lazy = part(), before
        return value

    def and_(self, first: Any, second: Callable[[], Any]) -> Any:
        return self.now("test", te.all(first, self._lazily(second)))

    def or_(self, first: Any, second: Callable[[], Any]) -> Any:
        return self.now("test", te.any(first, self._lazily(second)))

    not_, contains = staticmethod(tir.Not), staticmethod(lambda item, items: item in items)
    compared = staticmethod(lambda a, b, is_equality: (a == b) == is_equality)

    def choice(self, test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        return self.now("chosen", te.if_then_else(test, self._lazily(then), self._lazily(otherwise)))

    def returning(self, value: Any) -> list[Any]:
        return [value]

    def result(self, returned: list[Any]) -> Any:
        return returned[0]

    def unless_jumped(self, returned: list[Any] | None, rest: Callable[[], Any], site: FlowSite) -> Any:
        return returned or rest()

    @contextlib.contextmanager
    def _in_memory(self, site: FlowSite, *blocks: Any) -> Iterator[Callable[..., Any]]:
        """Keeps the numbers that some blocks assign in memory, and gives a function that runs one of the blocks."""
        places = variables_of(site, *blocks)
        before = {place: place.get() for place in places}
        pointers = {
            place: self._builder.allocate(convert(value).dtype, 1, place.name, "local")
            for place, value in before.items()
            if isinstance(value, int | float | np.generic | tir.PrimExpr) and place.name in site.live | site.carried
        }

        def store() -> None:
            for place, pointer in pointers.items():
                pointer[0] = place.get()

        def load() -> None:
            for place in places:
                place.set(self.now(place.name, pointers[place][0]) if place in pointers else before[place])

        def run(block: Any, *item: Any) -> Any:
            load()
            result = block(*item) if block else None
            if not self._is_lazy:
                if result:
                    raise self._refuse("A hybrid function may only have a last return.", site.origin.line)
                store()
            return result

        store()
        yield run
        load()

    def if_(self, test: Any, then: Any, otherwise: Any, site: FlowSite) -> Any:
        if hasattr(test := convert(test), "value") or site.origin.action == "assert":
            block = then if test else otherwise  # the other need not be valid, and this one may declare names
            return block and block()
        with self._in_memory(site, then, otherwise) as run:
            with self._builder.if_scope(test):
                run(then)
            with self._builder.else_scope():
                run(otherwise)
        return None

    def while_(self, test: Any, body: Any, site: FlowSite) -> None:
        site = replace(site, live=site.assigned)
        with self._in_memory(site, body) as run, self._builder.while_loop(self._lazily(lambda: run(test))):
            run(body)

    def for_(self, items: Any, body: Any, site: FlowSite) -> Any:
        match items:
            case range():
                return next(filter(None, map(body, items)), None)
            case ("bind", tag, extent):
                with self._in_memory(site, body) as run, self._builder.new_scope():
                    self._builder.scope_attr(axis := te.thread_axis(tag), "thread_extent", extent)
                    run(body, axis.var)
            case (str(kind), *ends) if kind in _LOOP_KINDS and len(ends) in (1, 2):
                start, stop = [0, *ends][-2:]
                with (
                    self._in_memory(site, body) as run,
                    self._builder.for_range(start, stop, name=site.index, kind=_LOOP_KINDS[kind]) as index,
                ):
                    run(body, index)
            case _:
                raise self._refuse(f"A loop is over bind, const_range or {', '.join(_LOOP_KINDS)}, with no step.")
        return None

    def _refuse(self, rule: str, line: int = 0) -> DefinitionError:
        code, here = self._function.__code__, user_origin("")
        line = line or (here.line if here.file == code.co_filename else code.co_firstlineno)
        return DefinitionError(Origin(code.co_filename, line, self._function.__name__).explain(rule))
