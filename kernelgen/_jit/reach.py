"""Everything that a function can read: the objects that its roots lead to, by the names that its code mentions.

It may find more than is read, which costs time, but must not find less. The code of the user's is followed. That of
libraries is not: it is taken to read what it is given, and every attribute of its own objects.
"""

from __future__ import annotations

import array
import collections
import contextvars
import decimal
import enum
import functools
import importlib.util
import inspect
import io
import logging
import operator
import os
import random
import sys
import sysconfig
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from kernelgen._core.origin import user_origin
from kernelgen._jit import state
from kernelgen._jit.mentions import COMPARISONS, DOT, Mentions, Uses, joined, mentions_of
from kernelgen._jit.state import ATTRIBUTE, CELL, ENTRY, GLOBAL, ITEM, MISSING, SLOT, StateNode
from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen._runtime.interop.libraries import library_of

_MOST_NODES, _MOST_SINGLE_ITEMS = 20_000, 64
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, decimal.Decimal, np.dtype, np.generic)
# What is written to these does not come back.
_SINKS = (io.IOBase, logging.Logger, logging.LoggerAdapter)
_CONTAINERS = (tuple, list, dict, collections.OrderedDict, collections.defaultdict)
_WRAPPERS = (type(functools.cache(id)), property, staticmethod, classmethod, functools.partial)
_ANY_ATTRIBUTE = {"getattr", "vars", "dir", "asdict", "astuple", "attrgetter", "methodcaller", "eval", "exec", "dumps"}
_ANY_ATTRIBUTE |= {"__dict__", "__getattribute__", "__match_args__", "repr", "format", "getmembers"}
_ANY_GLOBAL = {"globals", "eval", "exec"}
_MAKING = {"__init__", "__new__", "__post_init__"}
_NEVER_CALLED = {"__repr__", "__del__", "__init_subclass__", "__class_getitem__", "__set_name__", "__annotate_func__"}
_NEVER_CALLED |= {"__getstate__", "__setstate__", "__getnewargs__", "__replace__"}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_SAME_OBJECT, _SAME_CLASS = "{0} is {1}", "type({0}) is {1}"


class Wrapper:
    """One of our objects that stands for a function of the user's."""

    _function: Any


class Reach:
    def __init__(self, roots: Sequence[Any]) -> None:
        """The first root is the function."""
        self.mentions = Mentions()
        self._own = {"__main__"}
        self._adopt(roots[0])
        # By id: what is taken from each container and class.
        self._uses: dict[int, Uses] = {}
        # A name that is found late applies to what was found early, so the walk is repeated until it finds no more.
        self.nodes: list[StateNode] = []
        before = None
        while not self.is_too_large and before != (before := self._knowledge()):
            self._walk(list(roots))

    @property
    def is_too_large(self) -> bool:
        return len(self.nodes) > _MOST_NODES

    def _knowledge(self) -> tuple[Any, ...]:
        found = self.mentions
        narrow = {key: uses for key, uses in self._uses.items() if uses is not None}
        flags = found.tests_identity, found.constructs, len(self._own), len(found.places)
        return flags, len(found.attributes), dict(found.uses), narrow, len(self.nodes)

    def _walk(self, roots: list[Any]) -> None:
        self.nodes = [root := StateNode(roots, "", "", is_copyable=True)]
        # False if something can change unseen, such as an iterator.
        self.is_complete = True
        # Those of random numbers.
        self.generators: list[Any] = []
        self._found: dict[int, StateNode] = {}
        # The ids of what is made anew at each look.
        self._made: set[int] = set()
        self._instances = collections.Counter[type]()
        self._takes_any = not _ANY_ATTRIBUTE.isdisjoint(self.mentions.places)
        for position, value in enumerate(roots):
            self._add(root, ITEM, position, value, "argument" if position else "")
        for position, node in enumerate(self.nodes):
            if self.is_too_large:
                self.is_complete = False
                break
            if position:
                self._visit(node)
        for cls, count in self._instances.items():
            if count > 1 and self._uses.get(id(cls)) is not None:
                self._uses[id(cls)] = joined(self._uses[id(cls)], COMPARISONS)

    def _add(self, parent: StateNode, way: str, key: Any, value: Any, name: str, uses: Uses = None) -> None:
        is_atom = _is_atom(value)
        if not is_atom:
            self._uses[id(value)] = joined(self._uses.get(id(value), frozenset()), uses)
        if is_atom or (child := self._found.get(id(value))) is None:
            step = key if isinstance(key, int | str) else len(parent.edges)
            child = self._found[id(value)] = StateNode(value, name, f"{parent.path} {way.format('', step)}")
            self.nodes.append(child)
        parent.edges.append(state.Edge(way, key, child))

    def _derive(self, node: StateNode, way: str, uses: Uses = None) -> None:
        """Follows a Python expression of the value `{0}`, which may make a list of what the value holds."""
        value = eval(way.format("x"), {**state.SCOPE, "x": node.value})
        if way.startswith("list("):
            self._made |= {id(value), *(id(item) for item in value if type(item) is tuple)}
        self._add(node, way, None, value, node.name, uses)

    def _visit(self, node: StateNode) -> None:
        value, cls = node.value, type(node.value)
        if _is_atom(value):
            node.tests.append(("{0} is {1} or is_same({0}, {1})", value))
            node.is_passable = isinstance(value, float | np.floating)
        elif cls is FunctionType:
            self._function(node)
        elif cls in (MethodType, functools.partial):
            self._bound(node)
        elif issubclass(cls, type):
            self._class(node)
        elif issubclass(cls, ModuleType):
            self._module(node)
        elif _is_array(value):
            self._array(node)
        elif issubclass(cls, Wrapper):
            self._adopt(value)
            node.tests.append((_SAME_CLASS, cls))
            node.is_copyable = True
            self._add(node, ENTRY, "_function", value._function, node.name)
        elif _is_generator(value):
            node.tests.append((_SAME_CLASS, cls))
            self.generators.append(value)
        elif _package(cls.__module__) == "kernelgen" or issubclass(cls, _SINKS):
            node.tests.append((_SAME_OBJECT, value))
            for key, held in list(getattr(value, "__dict__", {}).items()):
                if type(held) is FunctionType and self._is_users(held.__globals__):
                    self._add(node, ENTRY, key, held, key)
        else:
            self._instance(node)
        is_lasting = not (_is_atom(value) or cls is MethodType or id(value) in self._made)
        if self.mentions.tests_identity and is_lasting:
            node.tests.append(("id({0}) == {1}", id(value)))

    def _function(self, node: StateNode) -> None:
        function = node.value
        code, scope = function.__code__, function.__globals__
        node.tests += [("{0}.__code__ is {1}", code), ("{0}.__globals__ is {1}", scope)]
        node.is_copyable = True
        if is_users := self._is_followed(function):
            found = mentions_of(code)
            self.mentions.add(found)
            names = found.globals if _ANY_GLOBAL.isdisjoint(found.globals) else found.globals | _public(scope)
            self._entries(node, GLOBAL, scope, names, "", absent=names)
            for level, name in sorted(found.imports):
                self._import(node, level, name)
            own = self.mentions.attributes & vars(function).keys()
            self._entries(node, ENTRY, vars(function), own, node.name)
            for key in ("__defaults__", "__kwdefaults__"):
                if held := getattr(function, key):
                    self._add(node, ATTRIBUTE, key, held, "default")
        for position, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            uses = frozenset([DOT]) if name == "__class__" else self.mentions.uses.get(name) if is_users else None
            self._add(node, CELL, position, state.contents_of(cell), name, uses)

    def _import(self, node: StateNode, level: int, name: str) -> None:
        try:
            name = importlib.util.resolve_name("." * level + name, node.value.__globals__.get("__package__"))
        except ImportError:
            return
        for each in dict.fromkeys([_package(name), name]):
            self._add(node, "{1}[0].get({1}[1])", (sys.modules, each), sys.modules.get(each), each)

    def _bound(self, node: StateNode) -> None:
        value = node.value
        node.tests.append((_SAME_CLASS, type(value)))
        node.is_copyable = True
        names = {"__func__": "", "__self__": "self"} if type(value) is MethodType else {}
        for key, name in (names or {"func": "", "args": "argument", "keywords": ""}).items():
            self._add(node, ATTRIBUTE, key, getattr(value, key), name and (node.name or name))

    def _class(self, node: StateNode) -> None:
        cls, found = node.value, self.mentions
        node.tests.append((_SAME_OBJECT, cls))
        uses = self._uses[id(cls)]
        if self._is_users_class(cls):
            unused = set(_NEVER_CALLED)
            if uses is not None and not found.constructs:
                # A dataclass's comparisons mention every field, and need a second object.
                unused |= _MAKING | (COMPARISONS - uses if hasattr(cls, "__dataclass_fields__") else set())
            special = {name for name, x in vars(cls).items() if _is_special(name) and callable(x)} - unused
            if any(map(self._runs_unseen, cls.__mro__)):  # which may call any method
                special |= _public(vars(cls))
            names = found.attributes | special | (_public(vars(cls)) if self._takes_any else set())
            self._entries(node, ENTRY, vars(cls), names - {"__dict__", "__weakref__"}, cls.__name__, found.attributes)
        for position, base in enumerate(cls.__bases__):
            if self._is_users_class(base):
                self._add(node, "{0}.__bases__[{1}]", position, base, base.__name__, uses)
        if self._is_users_class(type(cls)):
            self._derive(node, "type({0})", frozenset([DOT]))

    def _module(self, node: StateNode) -> None:
        module, names = node.value, self.mentions.attributes
        node.tests.append((_SAME_OBJECT, module))
        node.is_copyable, entries = type(module) is ModuleType, vars(module)
        if self._is_users(entries):
            every = names | {"__getattr__"} | (_public(entries) if self._takes_any else set())
            self._entries(node, ENTRY, entries, every, node.name, absent=names)
        elif module is random or module is sys.modules.get("numpy.random"):
            self.generators.append(module)
        elif _package(module.__name__) != "kernelgen":
            if module is np and "random" in names:
                importlib.import_module("numpy.random")
            data = [name for name in names & entries.keys() if self._may_vary(entries[name])]
            self._entries(node, ENTRY, entries, data, node.name)

    def _may_vary(self, value: object) -> bool:
        """Of what a library's module holds."""
        if type(value) is FunctionType:
            return self._is_followed(value)
        return not (isinstance(value, type | np.ufunc) or inspect.isroutine(value) or value is sys.modules)

    def _array(self, node: StateNode) -> None:
        value = node.value
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            node.tests.append(("{0}.shape == {1}", value.shape))
            self._derive(node, "list({0}.ravel().tolist())")
            return
        try:
            node.tests.append(("is_unchanged({0}, {1})", state.snapshot(value)))
        except Exception:  # it has no memory that can be read, as with a sparse tensor
            self.is_complete = False
        node.is_passable = not isinstance(value, bytearray | memoryview | array.array | np.void)
        if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap) and hasattr(value, "__dict__"):
            node.is_passable = False
            self._derive(node, "{0}.__dict__")

    def _instance(self, node: StateNode) -> None:
        value, cls = node.value, type(node.value)
        native = next(base for base in cls.__mro__ if _is_native(base))
        self._instances[cls] += 1
        if any(map(self._is_users_class, cls.__mro__)):
            self._add(node, "type({0})", None, cls, cls.__name__, frozenset([DOT]))
        else:
            node.tests.append((_SAME_CLASS, cls))
        if isinstance(value, enum.Enum):
            node.tests.append((_SAME_OBJECT, value))
            self._entries(node, ENTRY, vars(value), self.mentions.attributes | {"_value_"}, node.name)
            return
        if cls.__eq__ is object.__eq__:  # type: ignore[comparison-overlap]
            node.tests.append(("id({0}) == {1}", id(value)))
        has_dict = bool(cls.__dictoffset__) or (native.__module__ == "_thread" and hasattr(value, "__dict__"))
        if native in _CONTAINERS or native is MappingProxyType:
            self._items(node, self._uses[id(value)] if cls in _CONTAINERS else None)
            node.is_copyable = cls in _CONTAINERS or (native is tuple and not has_dict)
        elif native in (object, SimpleNamespace):
            node.is_copyable = not hasattr(cls, "__del__")
        elif not self._native(node, native):
            return
        names = self.mentions.attributes
        takes_all = self._takes_any or any(map(self._runs_unseen, cls.__mro__))
        if has_dict and cls not in _CONTAINERS:
            entries = vars(value)
            if takes_all:
                node.tests.append(("len({0}.__dict__) == {1}", len(entries)))
            self._entries(node, ENTRY, entries, entries if takes_all else names, node.name, () if takes_all else names)
        for slot in state.slots_of(cls):
            if takes_all or slot.__name__ in names:
                self._add(node, SLOT, slot, state.slot_of(value, slot), f"{node.name}.{slot.__name__}")

    def _native(self, node: StateNode, native: type) -> bool:
        """An object that is written in C. Says whether its attributes are still to be looked at."""
        value = node.value
        if isinstance(value, Iterator):
            self.is_complete = False
        elif isinstance(value, weakref.ref):
            self._derive(node, "{0}()")
        elif native is contextvars.ContextVar:
            self._derive(node, "{0}.get(None)")
        elif native.__module__ == "_thread":
            return True
        elif native is BuiltinMethodType and not isinstance(value.__self__, ModuleType):
            node.tests.append(("{0}.__name__ == {1}", value.__name__))
            self._derive(node, "{0}.__self__")
        elif native in (set, frozenset, collections.deque):
            self._derive(node, "list({0})")
            return True
        else:
            node.tests.append((_SAME_OBJECT, value))
            if native in (operator.attrgetter, operator.methodcaller):
                self.mentions.places.setdefault(native.__name__, user_origin(native.__name__))
            if isinstance(value, _WRAPPERS) or not (callable(value) or inspect.isframe(value) or inspect.iscode(value)):
                self._derive(node, "list(referents({0}))")
        return False

    def _items(self, node: StateNode, uses: Uses) -> None:
        value = node.value
        is_mapping = isinstance(value, dict | MappingProxyType)
        if type(value) not in _CONTAINERS:  # the user's methods must not run
            base = dict if isinstance(value, dict) else list if isinstance(value, list) else tuple
            if not (base is tuple and type(value).__getitem__ is tuple.__getitem__):
                self._derive(node, "list({0}.items())" if type(value) is MappingProxyType else _PLAIN_ITEMS[base])
                return
        node.saved = dict(value) if is_mapping else list(value)
        keys: Iterable[Any] = node.saved if is_mapping else range(len(value))
        if uses is not None and all(_has(value, key) for key in uses):
            keys = sorted(uses, key=repr)
            if is_mapping:
                node.tests.append(("{0}.keys() >= {1}", uses))  # or a defaultdict would grow
            elif any(key < 0 for key in keys):
                node.tests.append(("len({0}) == {1}", len(value)))
                keys = sorted({key % len(value) for key in keys})
        else:
            if not is_mapping:
                node.tests.append(("len({0}) == {1}", len(value)))
            elif all(map(_is_atom, keys)):
                node.tests.append(("are_same({0}, {1})", tuple(keys)))
            else:
                self._derive(node, "list({0})")
            items = list(value.values()) if is_mapping else node.saved
            if len(items) > _MOST_SINGLE_ITEMS and all(map(_is_atom, items)):
                node.tests.append(("are_same({0}.values(), {1})" if is_mapping else "are_same({0}, {1})", items))
                keys = ()
            elif len(items) > _MOST_SINGLE_ITEMS and state.plain_data(items[:1]) and (data := state.plain_data(value)):
                node.tests.append(("as_bytes({0}) == {1}", data))
                keys = ()
            if isinstance(value, collections.defaultdict):
                self._derive(node, "{0}.default_factory")
        for key in keys:
            self._add(node, ITEM, key, node.saved[key], f"{node.name}.{key if isinstance(key, int | str) else 'item'}")

    def _entries(
        self,
        node: StateNode,
        way: str,
        entries: Mapping[str, Any],
        names: Iterable[str],
        owner: str,
        absent: Iterable[str] = (),
    ) -> None:
        """Those of some names that a namespace has. Of the `absent`, those that it lacks must stay away."""
        if lacking := frozenset(absent).difference(entries):
            namespace = "{0}.__globals__" if way == GLOBAL else "{0}.__dict__"
            node.tests.append((namespace + ".keys().isdisjoint({1})", lacking))
        is_by_name = way == GLOBAL or not (self._takes_any or names is entries)
        for name in sorted((name for name in list(names) if name in entries), key=str):
            uses = self.mentions.uses.get(name) if is_by_name else None
            self._add(node, way, name, entries[name], f"{owner}.{name}" if owner else name, uses)

    def _runs_unseen(self, cls: type) -> bool:
        """Whether a class is a library's, and has Python code that the function may run."""
        if _is_native(cls) or self._is_users_class(cls):
            return False
        methods = {name for name, x in vars(cls).items() if isinstance(x, (FunctionType, *_WRAPPERS))}
        special = set(filter(_is_special, methods)) - _MAKING - _NEVER_CALLED - {"__subclasshook__"}
        return bool(special) or not methods.isdisjoint(self.mentions.attributes)

    def _adopt(self, function: Any) -> None:
        """The package of a jitted function is the user's, even if it is installed."""
        while inner := getattr(function, "__wrapped__", None) or getattr(function, "func", None):
            function = inner
        self._own |= {_package(getattr(function, "__module__", None))} - {"kernelgen", "numpy", "builtins"}

    def _is_followed(self, function: FunctionType) -> bool:
        return function is os.getenv or self._is_users(function.__globals__)

    def _is_users(self, scope: Mapping[str, Any]) -> bool:
        package, file = _package(scope.get("__name__")), scope.get("__file__")
        if package in self._own or package == "kernelgen":
            return package != "kernelgen"
        return not _is_installed(file) if isinstance(file, str) else package not in sys.stdlib_module_names

    def _is_users_class(self, cls: type) -> bool:
        module = None if cls.__module__ == "builtins" else sys.modules.get(cls.__module__)
        return not _is_native(cls) and (module is None or self._is_users(vars(module)))


_PLAIN_ITEMS = {dict: "list(dict.items({0}))", list: "list(list.__iter__({0}))", tuple: "list(tuple.__iter__({0}))"}


def _is_atom(value: object) -> bool:
    return value is MISSING or (isinstance(value, _ATOMS) and _is_native(type(value)) and type(value) is not np.void)


def _is_native(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE


def _is_array(value: object) -> bool:
    if isinstance(value, np.ndarray | NDArray | bytearray | memoryview | array.array | np.void):
        return True
    return _package(type(value).__module__) != "kernelgen" and not isinstance(value, dict) and bool(_library(value))


def _library(value: object) -> object:
    try:
        return library_of(value)
    except Exception:  # the class's own __getattr__ or __hash__
        return None


def _is_generator(value: object) -> bool:
    module: Any = sys.modules.get("numpy.random")
    kinds = (module.Generator, module.RandomState, module.BitGenerator, module.SeedSequence) if module else ()
    return isinstance(value, (random.Random, *kinds))


def _has(container: Any, key: Any) -> bool:
    if isinstance(container, dict):
        return key in container
    return type(key) is int and -len(container) <= key < len(container)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _public(entries: Mapping[str, Any]) -> set[str]:
    return {name for name in list(entries) if not _is_special(name) and name != "_abc_impl"}


def _package(module: object) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    standard = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib"))
    return file.startswith(standard) or not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
