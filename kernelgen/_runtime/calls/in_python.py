"""Prints the host's program as Python. That needs no compiler, and serves every back end.

For a sum of two vectors on a GPU, less its checks, it gives:

    def bind(shapes, scalars, refuse, reserve, load, find, upload, fetch):
        v0 = shapes[0][0]
        v1 = v0 > 0
        v2 = load(0, v1, 1, 0)
        v3 = int32(v0)
        def launches(s0, s1, s2):
            if v1:
                v2.launch((v0, 1, 1), (1, 1, 1), [s0, s1, s2, v3])
        return launches, ...

None of the user's text is in that source.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from kernelgen._core.dtype import HANDLE, Number
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Buffer, Const, Expr, Extern, Op, Var
from kernelgen._core.ir.model import Model
from kernelgen._core.ir.program import Program
from kernelgen._core.ir.stmt import Body, Evaluate, For, If, Let
from kernelgen._runtime.calls.host_program import HostProgram, lower_host
from kernelgen._runtime.calls.scalars import scalar_carrier
from kernelgen.errors import ArgumentError

# By position. None for a scalar, and for an output that is yet to be made.
Shapes = list[tuple[int, ...] | None]

_SYMBOLS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "and": "and", "or": "or"}
_ON_ANYTHING = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _SYMBOLS.items()}
_ON_ANYTHING |= {"not": "not {0}", "select": "{1} if {0} else {2}"}
# Python's integers are unbounded, as `index` is.
_ON_INTEGERS = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}", "cast": "+{0}"},
    **{"floordiv": "{0} // {1} if {1} else 0", "floormod": "{0} % {1} if {1} else 0"},
    **{"min": "{0} if {0} < {1} else {1}", "max": "{0} if {0} > {1} else {1}"},
}


class Prepared(NamedTuple):
    """What `bind` gives."""

    # Takes the `slots`.
    launches: Callable[..., Any]
    fixed: tuple[Any, ...]
    sizes: tuple[int, ...]
    launch_count: int


class PythonProgram:
    """For a kind of device. With `pauses`, the launches are a generator that stops after each of the model's calls."""

    def __init__(self, host: HostProgram, kind: str, pauses: bool = False) -> None:
        printer = _PythonPrinter(host, kind == "cpu")
        self.host, self.source = host, printer.source(pauses)
        exec(compile(self.source, "<the host's program>", "exec"), printer.namespace)
        self._bind = printer.namespace["bind"]

    def bind(self, shapes: Shapes, scalars: Sequence[Any], *services: Any) -> Prepared | None:
        """Fills in the shapes of outputs. None if the call needs 64-bit indices, and this program has not."""
        found = self._bind(shapes, scalars, self._refuse, *services)
        return found and Prepared(*found)

    def _refuse(self, number: int, *values: Number) -> NoReturn:
        rest = iter(values)
        pieces = (piece if isinstance(piece, str) else str(next(rest)) for piece in self.host.refusals[number])
        raise ArgumentError("".join(pieces))


def bind_sizes(
    program: Program, shapes: Mapping[Buffer, tuple[int, ...]], scalars: Mapping[Var, Number]
) -> dict[Var, Number]:
    """The values of the scalars and sizes, once the shapes that are given and every condition agree with them."""
    given: Shapes = [shapes.get(param) if isinstance(param, Buffer) else None for param in program.params]
    slots = [
        scalar_carrier(param.dtype)(param.dtype.convert(scalars.get(param, 0))) if isinstance(param, Var) else None
        for param in program.params
    ]
    absent = tuple(param for param in program.params if isinstance(param, Buffer) and param not in shapes)
    checks = lower_host(Model(replace(program, outputs=absent, workspaces=()), (), ()), ())
    prepared = PythonProgram(checks, "cpu").bind(given, slots, None, None, None, None, None)
    assert prepared is not None
    return {**scalars, **{rule.var: size for rule, size in zip(program.sizes, prepared.sizes, strict=True)}}


class _PythonPrinter:
    def __init__(self, host: HostProgram, is_on_host: bool) -> None:
        self._host, self._is_on_host = host, is_on_host
        self._fresh = (f"v{number}" for number in itertools.count())
        self._names: dict[Expr, str] = {slot: f"s{position}" for position, slot in enumerate(host.slots)}
        self._slots, self._fixed = dict(self._names), set(host.fixed)
        # The arguments that `bind` converts, since they are the same at each call.
        self._converted: dict[str, str] = {}
        self.namespace: dict[str, Any] = {}

    def source(self, pauses: bool) -> str:
        host, bind = self._host, list(self._lines(self._host.bind))
        launches = [line for part in host.parts for line in (*self._lines(part), *["yield"] * pauses)]
        bind += [f"{name} = {value}" for value, name in self._converted.items()]
        bind += _block(f"def launches({', '.join(self._slots.values())})", launches)
        results = self._tuple(host.fixed), self._tuple(host.sizes), self._text(host.launch_count)
        bind.append(f"return launches, {', '.join(results)}")
        return "\n".join(_block("def bind(shapes, scalars, refuse, reserve, load, find, upload, fetch)", bind))

    def _lines(self, body: Body) -> Iterator[str]:
        for stmt in body:
            match stmt:
                case Let():
                    yield f"{self._declare(stmt.var)} = {self._value(stmt.value)}"
                case If():
                    yield from _block(f"if {self._text(stmt.condition)}", self._lines(stmt.body))
                case For():
                    ends = self._tuple((stmt.start, stmt.stop))
                    yield from _block(f"for {self._declare(stmt.var)} in range{ends}", self._lines(stmt.body))
                case _:
                    assert isinstance(stmt, Evaluate)
                    yield self._value(stmt.expr)

    def _declare(self, var: Var) -> str:
        self._names[var] = next(self._fresh)
        return self._names[var]

    def _value(self, value: Expr) -> str:
        if isinstance(value, Op):
            return self._operation(value)
        if isinstance(value, Extern):
            return self._service(value.name, value.args)
        return f"scalars[{self._slots[value][1:]}].item()"

    def _operation(self, node: Op) -> str:
        args, dtype, sources = list(map(self._text, node.args)), node.dtype, [arg.dtype for arg in node.args]
        has_floats = any(each.is_float for each in sources)
        if node.name in _ON_ANYTHING:
            return _ON_ANYTHING[node.name].format(*args)
        if node.name in _ON_INTEGERS and not has_floats and (dtype.is_index or dtype.is_integer):
            exact, least = _ON_INTEGERS[node.name].format(*args), dtype.limits[0]
            return exact if dtype.is_index else f"(({exact}) + {-least}) % {1 << dtype.bits} - {-least}"

        def evaluated(*values: Number) -> Number:
            return evaluate(node.with_args(list(map(Const, values, sources))), {})

        # Floats that are equal may differ, as 0 and -0 do.
        name = "_".join(map(str, (node.name, dtype, "of", *sources)))
        self.namespace[name] = evaluated if has_floats else functools.lru_cache(256)(evaluated)
        return f"{name}({', '.join(args)})"

    def _service(self, name: str, args: Sequence[Expr]) -> str:
        first = self._text(args[0])
        match name:
            case "extent":
                return f"shapes[{first}][{self._text(args[1])}]"
            case "make_output":
                return f"if shapes[{first}] is None: shapes[{first}] = {self._tuple(args[1:])}"
            case "begin":
                return f"if {first}: return None"
            case "leave":
                return f"if {first}: break"
            case "launch" if self._is_on_host:
                return f"{first}.entry({first}.pack({self._passed(args[9:])}))"
            case "launch":
                return f"{first}.launch({self._tuple(args[2:5])}, {self._tuple(args[5:8])}, [{self._passed(args[9:])}])"
            case "upload":
                return f"upload({first}, [{self._passed(args[1:])}])"
            case "call":
                return f"{first}{self._tuple(arg.args[0] if arg.args else arg for arg in args[1:])}"
        return f"{name}{self._tuple(args)}"

    def _passed(self, args: Sequence[Expr]) -> str:
        """Memory, and NumPy scalars of exactly the types that a kernel takes."""

        def passed(arg: Expr) -> str:
            if arg in self._slots or arg.dtype == HANDLE:
                return self._names[arg]
            carrier = scalar_carrier(arg.dtype)
            self.namespace[carrier.__name__] = carrier
            text = f"{carrier.__name__}({self._text(arg.args[0] if arg.args else arg)})"
            is_fixed = isinstance(arg, Const) or arg in self._fixed
            return self._converted.setdefault(text, next(self._fresh)) if is_fixed else text

        return ", ".join(map(passed, args))

    def _tuple(self, values: Iterable[Expr]) -> str:
        return f"({''.join(f'{self._text(value)}, ' for value in values)})"

    def _text(self, value: Expr) -> str:
        if not isinstance(value, Const):
            return self._names[value]
        return f"float('{value.value!r}')" if value.dtype.is_float else repr(value.value)


def _block(opening: str, lines: Iterable[str]) -> list[str]:
    return [f"{opening}:", *(f"    {line}" for line in list(lines) or ["pass"])]
