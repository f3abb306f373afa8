"""Functions whose implementation is chosen by the target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Generic, ParamSpec, TypeVar, overload

from kernelgen._core.target.target import Target
from kernelgen.errors import ArgumentError

P = ParamSpec("P")
R = TypeVar("R")


class GenericFunction(Generic[P, R]):
    """Calls what is registered for the first of the current target's keys, else the default."""

    def __init__(self, default: Callable[P, R]) -> None:
        functools.update_wrapper(self, default, updated=())
        self._default = default
        self._by_key: dict[str, Callable[P, R]] = {}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.get_packed_func()(*args, **kwargs)

    def get_packed_func(self) -> Callable[P, R]:
        """The implementation for the current target."""
        target = Target.current()
        keys = target.keys if target else ()
        return next((self._by_key[key] for key in keys if key in self._by_key), self._default)

    @overload
    def register(
        self, key: str | Iterable[str], func: None = None, override: bool = False
    ) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
    @overload
    def register(self, key: str | Iterable[str], func: Callable[P, R], override: bool = False) -> Callable[P, R]: ...
    def register(self, key: str | Iterable[str], func: Callable[P, R] | None = None, override: bool = False) -> object:
        """Uses `func` for targets that have the key, or one of the keys. Without `func`, a decorator."""
        keys = list(key) if isinstance(key, Iterable) and not isinstance(key, str) else [key]
        if not all(isinstance(name, str) for name in keys):
            raise ArgumentError(f'register takes a key such as "cuda", or a list of keys, not {key!r}.')

        def add(implementation: Callable[P, R]) -> Callable[P, R]:
            if not override and (taken := [name for name in keys if name in self._by_key]):
                raise ArgumentError(
                    f"{getattr(self, '__name__', 'The function')} already has an implementation for {taken[0]!r}. "
                    "Pass override=True to replace it."
                )
            self._by_key.update(dict.fromkeys(keys, implementation))
            return implementation

        return add if func is None else add(func)


def generic_func(default: Callable[P, R]) -> GenericFunction[P, R]:
    """Makes a function that each target can implement in its own way, through `.register(key)`."""
    return GenericFunction(default)
