"""Puts a call's arguments in one order, however it spells them."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from kernelgen._jit.signature import Dynamic
from kernelgen._language.tensor.wording import shown
from kernelgen.errors import ArgumentError

_Parameter = inspect.Parameter


class _Marker(NamedTuple):
    """Stands for one of a call's arguments."""

    position: int


class _Order(NamedTuple):
    """For one spelling of a call."""

    # From its arguments and then the defaults that it needs, to the same in the order of the parameters.
    pick: Callable[[list[Any]], Sequence[Any]]
    defaults: list[Any]
    keywords: tuple[str, ...]


class _CallError(ArgumentError, TypeError):
    """Also a TypeError, as from any other function."""


def _owner_of_defaults(function: Any) -> FunctionType | None:
    while True:
        function = inspect.unwrap(getattr(function, "__func__", function))
        if not isinstance(function, functools.partial | MethodType):
            break
        function = getattr(function, "func", function)
    function = function if isinstance(function, FunctionType) else type(function).__call__
    return function if isinstance(function, FunctionType) else None


class Parameters:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        # A method's object is not kept alive. Any other gives the same signature.
        self._function = MethodType(function.__func__, object()) if isinstance(function, MethodType) else function
        self._name, self._owner = name, _owner_of_defaults(function)
        self._read()

    def _read(self) -> None:
        function, owner = self._function, self._owner
        self._defaults = owner and owner.__defaults__
        self._keyword_defaults = list(((owner and owner.__kwdefaults__) or {}).values())
        try:
            self.signature = inspect.signature(function)
        except ValueError:
            self.signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = self.signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
        self._rest = {p.kind: p.name for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        # A call with this many arguments and no keyword is in order already.
        self.count = len(self._positional) if len(self._positional) == len(parameters) else -1
        # A partial's keywords look like defaults, but it passes them itself, as they are.
        self._fixed = function.keywords if isinstance(function, functools.partial) else {}
        self._orders: dict[tuple[Any, ...], _Order] = {}

    def _has_other_defaults(self, owner: FunctionType) -> bool:
        if owner.__defaults__ is not self._defaults:
            return True
        now, before = owner.__kwdefaults__ or {}, self._keyword_defaults
        return len(now) != len(before) or (bool(now) and not all(map(operator.is_, now.values(), before)))

    def __contains__(self, name: str) -> bool:
        return name in self.signature.parameters

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], tuple[str, ...]]:
        """Every argument, defaults included, and the keywords of the last ones, which cannot go by position."""
        order = self._orders.get(spelling := (len(args), *kwargs))
        if (order is None or order.defaults) and self._owner and self._has_other_defaults(self._owner):
            self._read()
            order = None
        pick, defaults, keywords = order or self._orders.setdefault(spelling, self._order(len(args), *kwargs))
        return pick([*args, *kwargs.values(), *defaults]), keywords

    def names(self, count: int, keywords: Sequence[str]) -> list[tuple[str, str]]:
        """The parameter that takes each of some bound arguments, and a name for the argument."""
        rest, options = self._rest.get(_Parameter.VAR_POSITIONAL, ""), self._rest.get(_Parameter.VAR_KEYWORD, "")
        extra = [(rest, f"{rest}.{k}") for k in range(count - len(keywords) - len(self._positional))]
        return [
            *((name, name) for name in self._positional),
            *extra,
            *((k if k in self else options, k) for k in keywords),
        ]

    def parse_dynamic(self, dynamic: Any) -> Dynamic:
        usage = 'dynamic= maps parameters to axes, as in {"x": [0]}, or to named axes, as in {"x": {0: "n"}}.'
        if not isinstance(dynamic, Mapping):
            raise ArgumentError(f"{usage} It was given {shown(dynamic)}.")
        parsed = {}
        for name, axes in dynamic.items():
            if name not in self and _Parameter.VAR_KEYWORD not in self._rest:
                raise ArgumentError(
                    f"dynamic= names {name!r}, which is not a parameter of {self._name}{self.signature}."
                )
            named = axes if isinstance(axes, Mapping) else dict.fromkeys(axes if isinstance(axes, Iterable) else [axes])
            if not all(hasattr(axis, "__index__") and isinstance(size, str | None) for axis, size in named.items()):
                raise ArgumentError(usage)
            parsed[name] = {operator.index(axis): size for axis, size in named.items()}
        return parsed

    def _order(self, count: int, *names: str) -> _Order:
        try:
            bound = self.signature.bind(
                *map(_Marker, range(count)), **{n: _Marker(count + k) for k, n in enumerate(names)}
            )
        except TypeError as error:
            raise _CallError(f"{self._name}{self.signature}: {error}.") from None
        bound.apply_defaults()
        for name in self._fixed.keys() - names:
            bound.arguments.pop(name, None)
        positions, defaults = [], list[Any]()
        for value in (*bound.args, *bound.kwargs.values()):
            positions.append(value.position if isinstance(value, _Marker) else count + len(names) + len(defaults))
            if not isinstance(value, _Marker):
                defaults.append(value)
        pick = tuple if positions == sorted(positions) else operator.itemgetter(*positions)
        return _Order(pick, defaults, tuple(bound.kwargs))
