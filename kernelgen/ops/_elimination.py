"""Gaussian elimination of a batch of matrices, in blocks of columns, as imperative code.

One work-item takes a whole matrix where that is small, or on a CPU. Otherwise each step is a kernel of its own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from kernelgen import te, tir
from kernelgen._core.ir.expr import Fault
from kernelgen._language.tensor.expression import PrimExpr
from kernelgen._language.tensor.tensor import Tensor
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._launch import is_for_cpu, work_items
from kernelgen.ops._sizes import Size, ceildiv, is_known, product, same, shape_of, tidy

_BLOCK = 16
# The most elements of a matrix that a work-item keeps to itself.
_MOST_PRIVATE, _MOST_PRIVATE_ON_CPU = 128, 2**13
_LEAST_SHARED_ROWS = 192

Range = tuple[Size, Size]


class _Elimination:
    """`a[b]` is a matrix, padded with the identity to whole blocks, and then its right-hand sides."""

    def __init__(self, count: Size, n: Size, sides: Size, dtype: str) -> None:
        self.ib = tir.ir_builder.create()
        self.block = max(n, 1) if is_known(n) and n < 2 * _BLOCK else _BLOCK
        self.blocks = tidy(ceildiv(n, self.block))
        self.n, self.width = tidy(self.blocks * self.block), tidy(self.blocks * self.block + sides)
        size, self._is_cpu = tidy(self.n * self.width), is_for_cpu()
        self.is_private = is_known(size) and size <= (_MOST_PRIVATE_ON_CPU if self._is_cpu else _MOST_PRIVATE)
        self._count, self._dtype = count, dtype
        self._item: Any = None

    @contextlib.contextmanager
    def matrices(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self.is_private:
                self._allocate(self._count, "global")
            if same(self._count, 1) and (self._is_cpu or self.is_private):
                self._item = 0
            elif self.is_private or self._is_cpu:
                [self._item] = stack.enter_context(work_items(self.ib, [self._count], is_long=self.block > 8))
            if self.is_private:
                self._allocate(1, None)
            yield

    def _allocate(self, count: Size, scope: str | None) -> None:
        # Long rows start at a cache line, and are an odd number of them apart, so that they share no set of the cache.
        stride = self.width if same(self.blocks, 1) else tidy((self.width + 7) // 16 * 16 + 8)
        self.a = self.ib.allocate(self._dtype, (count, self.n, stride), "matrix", scope)
        self.chosen = self.ib.allocate("int32", (count,), "pivot_row", scope)

    def item(self, b: Any) -> Any:
        """Which of the batch `a[b]` is."""
        return self._item if self.is_private else b

    @contextlib.contextmanager
    def each(self, *ranges: Range, is_row: bool = False, is_heavy: bool = False) -> Iterator[list[Any]]:
        """Independent points, after the matrix's own index. The last range `is_row` if the body can be a vector."""
        if self._item is None:
            with work_items(self.ib, [self._count, *(stop - start for start, stop in ranges)]) as (b, *offsets):
                yield [b, *(start + offset for (start, _), offset in zip(ranges, offsets, strict=True))]
            return
        kinds = ["serial"] * len(ranges)
        if is_heavy and is_known(self._item) and not (is_known(self.n) and self.n < _LEAST_SHARED_ROWS):
            kinds[0] = "parallel"
        if is_row and self._is_cpu and self.block > 8:
            kinds[-1] = "vectorize"
        with contextlib.ExitStack() as stack:
            loops = (self.ib.for_range(*ends, "ij"[d], kind=kinds[d]) for d, ends in enumerate(ranges))
            yield [0 if self.is_private else self._item, *map(stack.enter_context, loops)]

    def forward(self, pivots: bool, checked: Callable[[Any], Any]) -> None:
        """Leaves U on and above the diagonal. `checked` gives what to divide by, for an element of the diagonal."""
        ib, a, n = self.ib, self.a, self.n
        with ib.for_range(0, self.blocks, "block") as block:
            first, last = block * self.block, block * self.block + self.block
            with ib.for_range(first, last, "k") as k:
                if pivots:
                    self._pivot(first, k)
                with self.each((k + 1, n)) as (b, i):
                    a[b, i, k] = factor = ib.let("factor", a[b, i, k] * (1 / checked(a[b, k, k])))
                    with ib.for_range(k + 1, last, "j") as j:
                        a[b, i, j] -= factor * a[b, k, j]
            with (
                self.each((last, self.width), is_row=True) as (b, j),
                ib.for_range(first + 1, last, "row") as i,
                ib.for_range(first, i, "k") as k,
            ):
                a[b, i, j] -= a[b, i, k] * a[b, k, j]
            self._subtract((last, n), (last, self.width), first)

    def _pivot(self, first: Any, k: Any) -> None:
        """The row that moves down is negated, which keeps the determinant."""
        ib, a = self.ib, self.a

        def size(value: Any) -> Any:
            return abs(value.real) + abs(value.imag) if types.type_of(value).is_complex else abs(value)

        with self.each() as (b,):
            largest = ib.allocate(size(a[b, k, k]).dtype, 1, "largest", "local")
            self.chosen[b], largest[0] = k, size(a[b, k, k])
            with ib.for_range(k + 1, self.n, "i") as i:
                self.chosen[b] = te.if_then_else(size(a[b, i, k]) > largest[0], i, self.chosen[b])
                largest[0] = te.if_then_else(size(a[b, i, k]) > largest[0], size(a[b, i, k]), largest[0])
        with self.each((first, self.width)) as (b, j):
            row = ib.let("row", self.chosen[b])
            risen = ib.let("risen", a[b, row, j])
            a[b, row, j] = -a[b, k, j]
            a[b, k, j] = risen

    def backward(self, checked: Callable[[Any], Any]) -> None:
        """Turns the right-hand sides into the solutions."""
        ib, a, sides = self.ib, self.a, (self.n, self.width)
        with ib.for_range(0, self.blocks, "done") as done:
            last = self.n - done * self.block
            with self.each(sides, is_row=True) as (b, j), ib.for_range(0, self.block, "step") as step:
                with ib.for_range(last - step, last, "k") as k:
                    a[b, last - 1 - step, j] -= a[b, last - 1 - step, k] * a[b, k, j]
                a[b, last - 1 - step, j] /= checked(a[b, last - 1 - step, last - 1 - step])
            self._subtract((0, last - self.block), sides, last - self.block)

    def _subtract(self, rows: Range, columns: Range, first: Any) -> None:
        if same(self.blocks, 1) or same(self.blocks, 0):
            return
        ib, a, is_apart = self.ib, self.a, self._item is not None
        with self.each(*(rows, columns)[: 2 - is_apart], is_heavy=True) as (b, i, *rest):
            factors = [ib.let("factor", a[b, i, first + k]) for k in range(self.block)]
            with ib.for_range(*columns, "j", kind="vectorize") if is_apart else contextlib.nullcontext(*rest) as j:
                terms = [factor * a[b, first + k, j] for k, factor in enumerate(factors)]
                a[b, i, j] -= sum(terms[2::2], terms[0]) + sum(terms[3::2], terms[1])


def eliminated(call: OpCall, system: Tensor, wanted: str) -> Tensor:
    """`system` has square matrices, each followed by any right-hand sides.

    `wanted` is "solutions", "pivots" or, for matrices that must be positive definite, "triangle".
    """
    *batch, n, width = shape_of(system)
    dtype, sides = types.type_of(system), tidy(width - n)
    columns = {"solutions": sides, "pivots": 1, "triangle": n}[wanted]

    def checked(pivot: Any) -> Any:
        if wanted == "pivots":
            return te.if_then_else(pivot == 0, 1, pivot)
        is_bad, what = (pivot.real <= 0, "not positive definite") if wanted == "triangle" else (pivot == 0, "singular")
        return te.if_then_else(is_bad, PrimExpr(Fault(call.origin.explain(f"The matrix is {what}."), dtype)), pivot)

    def code(ins: Any, outs: Any) -> Any:
        work = _Elimination(product(batch), n, sides, str(dtype))
        source, target = work.ib.buffer_ptr(ins[0]), work.ib.buffer_ptr(outs[0])
        with work.matrices():
            with work.each((0, work.n), (0, work.width)) as (b, i, j):
                given = source[(work.item(b) * n + i) * width + te.if_then_else(j < n, j, j - work.n + n)]
                work.a[b, i, j] = te.if_then_else(te.all(i < n, te.any(j < n, j >= work.n)), given, i == j)
            work.forward(wanted != "triangle", checked)
            if wanted == "solutions":
                work.backward(checked)
            with work.each((0, n), (0, columns)) as (b, i, j):
                value = work.a[b, i, {"solutions": work.n + j, "pivots": i, "triangle": j}[wanted]]
                value = te.if_then_else(i == j, checked(value), value) if wanted == "triangle" else value
                target[(work.item(b) * n + i) * columns + j] = value
        return work.ib.get()

    result: Tensor = te.extern([(*batch, n, columns)], [system], code, name=f"{call.name}_{wanted}", dtype=str(dtype))
    return result
