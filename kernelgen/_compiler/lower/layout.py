"""Where the elements of an attached stage's region lie in its storage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kernelgen._core.arith.region import Window
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr


class StorageLayout:
    """One dimension for each of `copies`, given as an index and its extent, then one for each window.

    `alignments` has a factor and an offset for the stride of some of the tensor's dimensions.
    """

    def __init__(
        self,
        tensor_shape: Sequence[Expr],
        windows: Sequence[Window],
        copies: Sequence[tuple[Expr, Expr]],
        alignments: Mapping[int, tuple[int, int]],
    ) -> None:
        self._tensor_shape, self._windows, self._copies = tensor_shape, windows, copies
        extents = [window.extent for window in windows]
        # What lies inside an aligned dimension becomes one padded dimension; innermost first.
        self._merges: list[tuple[int, list[Expr]]] = []
        for position in reversed(range(len(windows))):
            if alignment := alignments.get(windows[position].dimensions[-1]):
                inner = extents[position + 1 :]
                size, (factor, offset) = make.product(inner), alignment
                extents[position + 1 :] = [
                    simplify(make.op("add", size, make.op("floormod", make.op("sub", offset, size), factor)))
                ]
                self._merges.append((position + 1, inner))
        self.shape = (*(extent for _, extent in copies), *extents)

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
            positions.append(make.op("floordiv", offset, window.step))
        return positions

    def of_positions(self, positions: Sequence[Expr]) -> list[Expr]:
        """From the position within each window."""
        address = list(positions)
        for first, extents in self._merges:
            address[first:] = [make.flatten(address[first:], extents)]
        return [*(index for index, _ in self._copies), *address]
