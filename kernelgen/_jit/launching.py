"""Binds a function to some arguments, and writes the few lines of Python that launch it on any that are like them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from kernelgen._runtime.calls.function import ModuleFunction
from kernelgen._runtime.devices.ndarray import Layout, NDArray, numpy_layout

# Takes a function's first arguments, makes the others, and gives those.
Launcher = Callable[[Sequence[Any]], list[Any]]


class NewArray(NamedTuple):
    """An output that each call makes."""

    layout: Layout
    cls: type
    make: Callable[[], Any]


def layout_of(array: Any) -> Layout | None:
    """None unless it is NumPy's or ours, and kernels can use it as it lies."""
    if type(array) is np.ndarray:
        return numpy_layout(array.dtype, array.shape, array.flags.num)
    return array._layout if isinstance(array, NDArray) else None


def launcher(
    function: ModuleFunction,
    given: Sequence[Any],
    new: Sequence[NewArray] = (),
    *,
    may_overlap: bool = False,
    unused: Collection[int] = (),
) -> Launcher:
    """For arguments of the classes and layouts of those `given`. Unless they `may_overlap`, outputs are fresh.

    The function is not passed those at the `unused` positions. For two NumPy arrays and a new one, this writes:

        def launch(args):
            [a0, a1] = args
            a2 = make2()
            run(slot0(a0), slot1(a1), slot2(a2))
            if faults.by_thread: pass_on_faults(device, [a0, a1, a2], True)
            return [a2]
    """
    numbers = itertools.count()
    taken = [f"unused{k}" if k in unused else f"a{next(numbers)}" for k in range(len(given))]
    given = [arg for k, arg in enumerate(given) if k not in unused]
    readers, count = dict(function.scalar_readers), len(given)
    classes = [*map(type, given), *(each.cls for each in new)]
    layouts = [layout_of(arg) for k, arg in enumerate(given) if k not in readers] + [each.layout for each in new]
    names = [f"a{k}" for k in range(len(classes))]
    scope: dict[str, Any] = {f"make{k}": each.make for k, each in enumerate(new, count)}
    lines = [f"a{k} = make{k}()" for k in range(count, len(names))]
    if function.shaping_scalars or not all(layouts):  # then each call is bound anew, or runs on copies
        scope["run"] = function.run
        lines.append(f"run([{', '.join(names)}])")
    else:
        scalars = [readers[k](given[k]) if k in readers else None for k in range(len(names))]
        bound = function.bind(list(filter(None, layouts)), scalars)
        is_guarded = may_overlap or any(layout and layout.homes for layout in layouts)
        scope |= {"run": bound.run if is_guarded else bound.launch, "pass_on_faults": function.pass_on_faults}
        scope |= {"device": bound.device, "faults": bound.device._faults}
        scope |= {f"slot{k}": readers.get(k, function.share) for k in range(len(names))}
        slots = ", ".join(
            f"a{k}._memory" if issubclass(c, NDArray) else f"slot{k}(a{k})" for k, c in enumerate(classes)
        )
        lines.append(f"run([{slots}])" if is_guarded else f"run({slots})")
        has_numpy = np.ndarray in classes
        lines.append(f"if faults.by_thread: pass_on_faults(device, [{', '.join(names)}], {has_numpy})")
    lines = ["def launch(args):", f"[{', '.join(taken)}] = args", *lines, f"return [{', '.join(names[count:])}]"]
    exec(_compiled("\n    ".join(lines)), scope)
    launch: Launcher = scope.pop("launch")
    return launch


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """The text is the same for every shape."""
    return compile(source, __file__ + " (a launcher)", "exec")
