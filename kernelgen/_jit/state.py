"""A picture of some Python objects: a test of whether they are still so, and a copy with some values replaced."""

from __future__ import annotations

import copy
import functools
import gc
import marshal
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from kernelgen._runtime.devices.ndarray import NDArray
from kernelgen._runtime.interop.borrowing import host_copy
from kernelgen._runtime.interop.libraries import library_of
from kernelgen._runtime.interop.views import View
from kernelgen.ops._sparse import CompressedMatrix, fields_of

MISSING = object()

# Where an object keeps another, as Python. `{0}` is the object, and `{1}` the key.
ITEM, GLOBAL, ENTRY = "{0}[{1}]", "{0}.__globals__[{1}]", "{0}.__dict__[{1}]"
ATTRIBUTE, CELL = "getattr({0}, {1}, MISSING)", "contents_of({0}.__closure__[{1}])"
SLOT = "slot_of({0}, {1})"
UNCHANGED = "is_unchanged({0}, {1})"
_PLACES = (ITEM, GLOBAL, ENTRY, ATTRIBUTE, CELL, SLOT)


class Edge(NamedTuple):
    way: str
    key: Any
    child: StateNode


@dataclass(eq=False)
class StateNode:
    value: Any
    # What the user calls it, and a key that tells it from every other node, in later pictures too.
    name: str
    path: str
    # Conditions in Python, each on the value `{0}` and a constant `{1}`.
    tests: list[tuple[str, Any]] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    # Whether a copy can stand for it.
    is_copyable: bool = False
    # An array or a float, which a kernel could be passed.
    is_passable: bool = False
    # The items of a list or a dict.
    saved: Any = None


# From the roots to the values of some nodes, or to None if anything else has changed.
Check = Callable[[Sequence[Any]], tuple[Any, ...] | None]


def checker(nodes: Sequence[StateNode], passed: Sequence[StateNode] = ()) -> Check:
    """The first node is the list of roots. It runs at every call, so it is compiled. It keeps no root alive."""
    scope: dict[str, Any] = dict(SCOPE)
    names, lines, untested = {nodes[0]: "v0"}, list[str](), set(passed)

    def spell(template: str, node: StateNode, constant: Any) -> str:
        scope[name := f"c{len(scope)}"] = constant
        return template.format(names[node], name)

    for node in nodes:
        if node not in untested:
            lines += [f"if not ({spell(test, node, constant)}): return None" for test, constant in node.tests]
        for way, key, child in node.edges:
            if child in names:
                lines.append(f"if {spell(way, node, key)} is not {names[child]}: return None")
            else:
                lines.append(f"{names.setdefault(child, f'v{len(names)}')} = {spell(way, node, key)}")
    lines.append(f"return ({''.join(f'{names[node]},' for node in passed)})")
    body = "".join(f"  {line}\n" for line in lines)
    exec(f"def check(v0):\n try:\n{body} except Exception: return None", scope)
    check: Check = scope.pop("check")
    return check


def replaceable(nodes: Sequence[StateNode]) -> list[StateNode]:
    """The arrays and floats that are reached only through what can be copied."""
    held = [edge.child for node in nodes for edge in node.edges if not (node.is_copyable and edge.way in _PLACES)]
    fixed = _closure(held, lambda node: (edge.child for edge in node.edges))
    return [node for node in nodes if node.is_passable and node not in fixed]


def holders(nodes: Sequence[StateNode], held: Iterable[StateNode]) -> set[StateNode]:
    """Some nodes, and all that lead to them."""
    parents: dict[StateNode, list[StateNode]] = {node: [] for node in nodes}
    for node in nodes:
        for edge in node.edges:
            parents[edge.child].append(node)
    return _closure(held, parents.__getitem__)


def _closure(first: Iterable[StateNode], neighbours: Callable[[StateNode], Iterable[StateNode]]) -> set[StateNode]:
    found, pending = set[StateNode](), list(first)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found


def replaced(nodes: Sequence[StateNode], values: Mapping[StateNode, Any]) -> Any:
    """The roots, with other values for some `replaceable` nodes. What leads to those is copied, and nothing changed."""
    copied, made, unfilled = holders(nodes, values), dict(values), list[StateNode]()

    def make(node: StateNode) -> Any:
        if node in copied and node not in made:
            if isinstance(node.value, tuple | MethodType | functools.partial):
                made[node] = _rebuilt(node.value, {edge.key: make(edge.child) for edge in node.edges})
            elif fields := fields_of(node.value):
                parts = {id(edge.child.value): make(edge.child) for edge in node.edges}
                made[node] = CompressedMatrix._make([*(parts.get(id(x), x) for x in fields[:3]), *fields[3:]])
            else:  # these may be in a cycle, so they are filled later
                made[node] = _copy(node.value)
                unfilled.append(node)
        return made.get(node, node.value)

    roots = make(nodes[0])
    for node in unfilled:
        for way, key, child in node.edges:
            if child in copied:
                put(made[node], way, key, make(child))
    return roots


def _rebuilt(value: Any, parts: Mapping[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [parts.get(position, item) for position, item in enumerate(value)])
    if isinstance(value, MethodType):
        return MethodType(parts["__func__"], parts["__self__"])
    return functools.partial(parts["func"], *parts["args"], **parts["keywords"])


def _copy(value: Any) -> Any:
    if isinstance(value, list | dict):
        return copy.copy(value)
    new: Any
    if isinstance(value, FunctionType):
        cells = tuple(CellType() if (x := contents_of(c)) is MISSING else CellType(x) for c in value.__closure__ or ())
        new = FunctionType(value.__code__, dict(value.__globals__), value.__name__, value.__defaults__, cells)
        new.__kwdefaults__ = value.__kwdefaults__
        return functools.update_wrapper(new, value)
    base = next(base for base in (ModuleType, SimpleNamespace, object) if isinstance(value, base))
    new = base.__new__(type(value))
    if type(value).__dictoffset__:
        vars(new).update(vars(value))
    for slot in slots_of(type(value)):
        if (held := slot_of(value, slot)) is not MISSING:
            slot.__set__(new, held)
    return new


def put(holder: Any, way: str, key: Any, value: Any) -> None:
    """Stores a value as Python would, but without the user's own methods. MISSING deletes."""
    if way == CELL:
        holder.__closure__[key].cell_contents = None if value is MISSING else value
    elif way == SLOT:
        key.__delete__(holder) if value is MISSING else key.__set__(holder, value)
    elif way == ATTRIBUTE or isinstance(holder, type):
        delattr(holder, key) if value is MISSING else setattr(holder, key, value)
    else:
        items = holder.__globals__ if way == GLOBAL else vars(holder) if way == ENTRY else holder
        items.__delitem__(key) if value is MISSING else items.__setitem__(key, value)


def restore(nodes: Sequence[StateNode]) -> None:
    """Takes back what a trace has changed, as far as the picture tells."""
    for node in nodes[1:]:
        holder = node.value
        for way, key, child in node.edges:
            is_stored = way in (GLOBAL, ENTRY, CELL, SLOT)
            if is_stored and eval(way.format("x", "key"), {**SCOPE, "x": holder, "key": key}) is not child.value:
                put(holder, way, key, child.value)
        if isinstance(holder, list) and node.saved is not None:
            holder[:] = node.saved
        elif (
            isinstance(holder, dict) and node.saved is not None and not _are_same(holder.values(), node.saved.values())
        ):
            holder.clear()
            holder.update(node.saved)
        for test, before in node.tests:
            if test == UNCHANGED and not _is_unchanged(holder, before) and (now := on_host(holder)).shape == before[2]:
                now[...] = np.frombuffer(before[3], before[1]).reshape(before[2])


def slots_of(cls: type) -> list[Any]:
    return [
        x
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for x in vars(base).values()
        if type(x) is MemberDescriptorType
    ]


def slot_of(holder: object, slot: Any) -> Any:
    try:
        return slot.__get__(holder)
    except AttributeError:
        return MISSING


def contents_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def on_host(array: Any) -> np.ndarray[Any, Any]:
    """Any kind of array or buffer, as NumPy's. Only what is on a device is copied."""
    if isinstance(array, NDArray):
        return array._host_view() if array.device.kind == "cpu" else array.numpy()
    if isinstance(array, np.ndarray | np.void) or not (library := library_of(array)):
        return np.asarray(array)
    seen = library.view(array.detach() if hasattr(array, "detach") else array)
    return host_copy(seen) if isinstance(seen, View) else seen


def snapshot(array: Any) -> tuple[Any, ...]:
    values = on_host(array)
    return type(array), values.dtype, values.shape, values.tobytes()


def _is_unchanged(array: Any, before: tuple[Any, ...]) -> bool:
    cls, dtype, shape, contents = before
    if type(array) is not cls:
        return False
    values = array if cls is np.ndarray else on_host(array)
    # startswith compares with an array's memory where it lies.
    return bool(values.shape == shape and values.dtype == dtype and contents.startswith(values.ravel()))


def plain_data(container: Any) -> bytes | None:
    """The bytes of containers that hold only one another, strings and Python's numbers."""
    try:
        data = _as_bytes(container)
        return data if marshal.loads(data) == container else None  # an array would come back as bytes
    except (ValueError, TypeError):
        return None


def _as_bytes(container: Any) -> bytes:
    return marshal.dumps(container, 2)  # later formats depend on what is shared


def _is_same(a: object, b: object) -> bool:
    """Unlike ==, it tells 1 from 1.0 and True, and 0.0 from -0.0, and takes NaN for itself."""
    if type(a) is not type(b):
        return False
    if isinstance(a, np.generic | float | complex):
        return np.asarray(a).tobytes() == np.asarray(b).tobytes() and repr(a) == repr(b)
    return a == b and (type(a) in (int, str, bytes) or repr(a) == repr(b))


def _are_same(items: Collection[Any], before: Collection[Any]) -> bool:
    return len(items) == len(before) and (all(map(operator.is_, items, before)) or all(map(_is_same, items, before)))


SCOPE: dict[str, Any] = {
    "MISSING": MISSING,
    "contents_of": contents_of,
    "slot_of": slot_of,
    "referents": gc.get_referents,
}
SCOPE |= {"is_same": _is_same, "are_same": _are_same, "as_bytes": _as_bytes, "is_unchanged": _is_unchanged}
