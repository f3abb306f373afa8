"""Where the elements of an attached stage's region lie in its storage."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kernelgen._core.arith.region import Window
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.evaluate import evaluate_arrays
from kernelgen._core.ir.expr import Expr, int_value
from kernelgen._core.ir.walk import substitute
from kernelgen._language.schedule.plan import Plan, refuse

# A layout is checked element by element.
_MAX_LAID_OUT = 2**22


class StorageLayout:
    """One dimension for each of `copies`, given as an index and its extent, then one for each window.

    The plan's layout replaces the dimensions of the windows by its own, or its alignments pad some of them.
    """

    def __init__(self, plan: Plan, windows: Sequence[Window], copies: Sequence[tuple[Expr, Expr]]) -> None:
        self._tensor_shape, self._windows, self._copies = plan.outputs[0].shape, windows, copies
        assert plan.definition is not None
        self._plan, self._axes = plan, [axis.var for axis in plan.definition.axes]
        extents = [window.extent for window in windows]
        # What lies inside an aligned dimension becomes one padded dimension; innermost first.
        self._merges: list[tuple[int, list[Expr]]] = []
        for position in reversed(range(len(windows))):
            if alignment := plan.alignments.get(windows[position].dimensions[-1]):
                inner = extents[position + 1 :]
                size, (factor, offset) = make.product(inner), alignment.what
                extents[position + 1 :] = [
                    simplify(make.op("add", size, make.op("floormod", make.op("sub", offset, size), factor)))
                ]
                self._merges.append((position + 1, inner))
        self.shape = (*(extent for _, extent in copies), *(self._checked_extents() if plan.layout else extents))

    def _checked_extents(self) -> list[Expr]:
        """Those of the layout's indices, each of which is tried at every element."""
        assert self._plan.layout is not None
        name, (indices, origin) = self._plan.name, self._plan.layout
        if self._plan.alignments:
            raise refuse(origin, f"{name} has both a layout and storage_align.", "Leave gaps in the layout instead.")
        size = int_value(make.product(window.extent for window in self._windows))
        if size is None or not 0 < size <= _MAX_LAID_OUT:
            rule = f"A layout needs a fixed number of elements, from 1 to {_MAX_LAID_OUT}, but {name} stores others."
            raise refuse(origin, rule, f"Attach {name} inside a loop that is split by a factor.")
        spans = {window.dimensions[-1]: int_value(window.extent) or 1 for window in self._windows}
        elements = np.indices([spans.get(d, 1) for d in range(len(self._axes))]).reshape(-1, size)
        values = dict(zip(self._axes, elements, strict=True))
        places = np.array([np.broadcast_to(evaluate_arrays(i, values), size) for i in indices]).reshape(-1, size)

        def spell(table: np.ndarray, element: int) -> str:
            return str(table[:, element].tolist())

        if (below := np.flatnonzero((places < 0).any(axis=0))).size:
            where = f"{spell(elements, below[0])} at {spell(places, below[0])}"
            raise refuse(origin, f"The layout puts {name}{where}, which is outside its storage.")
        order = np.lexsort([np.zeros(size), *places])
        if (same := np.flatnonzero((np.diff(places[:, order]) == 0).all(axis=0))).size:
            first, second = order[same[0] :][:2]
            both = f"{name}{spell(elements, first)} and {name}{spell(elements, second)}"
            raise refuse(origin, f"The layout puts both {both} at {spell(places, first)}.")
        return [make.index(int(each.max()) + 1) for each in places]

    def holds(self, indices: Sequence[Expr]) -> Expr:
        """Whether an element lies in the windows, even if it is outside the tensor."""
        return make.all_of(map(make.in_range, self._positions(indices), [window.extent for window in self._windows]))

    def of_element(self, indices: Sequence[Expr]) -> list[Expr]:
        return self.of_positions(self._positions(indices))

    def _positions(self, indices: Sequence[Expr]) -> list[Expr]:
        positions = []
        for window in self._windows:
            part = slice(window.dimensions.start, window.dimensions.stop)
            offset = make.op("sub", make.flatten(indices[part], self._tensor_shape[part]), window.base)
            if window.wraps:
                offset = make.op("floormod", offset, self._tensor_shape[part.start])
            positions.append(make.op("floordiv", offset, window.step))
        return positions

    def of_positions(self, positions: Sequence[Expr]) -> list[Expr]:
        """From the position within each window."""
        address = list(positions)
        for first, extents in self._merges:
            address[first:] = [make.flatten(address[first:], extents)]
        if self._plan.layout:
            values = dict.fromkeys(self._axes, make.ZERO)
            values |= {self._axes[window.dimensions[-1]]: at for window, at in zip(self._windows, address, strict=True)}
            address = [substitute(index, values) for index in self._plan.layout[0]]
        return [*(index for index, _ in self._copies), *address]
