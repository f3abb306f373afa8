"""Results whose length depends on data. That length is read back once, and has the input's as its bound."""

from __future__ import annotations

from typing import Any

from kernelgen import te, tir
from kernelgen._core.dtype import INT64
from kernelgen._language.tensor.expression import value_type
from kernelgen._language.tensor.producers import open_arms
from kernelgen._language.tensor.tensor import Tensor, buffer_of
from kernelgen.ops import _joining, _scans, _shapes, _sorting
from kernelgen.ops import _types as types
from kernelgen.ops._call import OpCall
from kernelgen.ops._creation import zeros
from kernelgen.ops._elementwise import asarray
from kernelgen.ops._launch import is_for_cpu, work_items
from kernelgen.ops._scatters import scatter
from kernelgen.ops._sizes import ceildiv, greatest, index, length_of, shape_of, tidy, unflatten


def _positions(call: OpCall, mask: Tensor) -> Tensor:
    """Each chunk counts its own, and then writes them after those of the chunks before it."""
    flat, chunk = _shapes.ravel(mask), 4096 if is_for_cpu() else 32
    (n,) = shape_of(flat)
    chunks, counter = tidy(greatest(ceildiv(n, chunk), 1)), value_type(index(n))

    def count(c: Any) -> Any:
        k = te.reduce_axis((0, chunk), "k")
        return te.sum(te.all(c * chunk + k < n, flat(c * chunk + k)).astype(counter), axis=k)

    ends = _scans.cumsum(call.compute([chunks], count, f"{call.name}_counts"), dtype=counter)

    def code(ins: Any, outs: Any) -> Any:
        ib = tir.ir_builder.create()
        picks, totals, found = map(ib.buffer_ptr, [*ins, *outs])
        with work_items(ib, [chunks], is_long=True) as (c,):
            place, i = (ib.allocate(INT64, 1, name, "local") for name in ("place", "i"))
            place[0], i[0], end = te.if_then_else(c > 0, totals[c - 1], 0), c * chunk, ib.let("end", totals[c])
            with ib.while_loop(place[0] < end):
                # A branch would be a coin toss, so what is not picked is written too, and then overwritten.
                found[place[0]] = i[0]
                place[0] += picks[i[0]].astype("bool")
                i[0] += 1
        return ib.get()

    shape = (length_of(ends(chunks - 1), n),)
    positions: Tensor = te.extern([shape], [flat, ends], code, name=f"{call.name}_places", dtype=str(counter))
    return positions


def flatnonzero(x: object) -> Tensor:
    """The row-major position of each element that is not zero."""
    call = OpCall("nonzero")
    mask = call.tensor(x)
    # What one mask picks has one length, which is then plain to see.
    made = vars(buffer_of(mask)).setdefault("positions", {})
    if open_arms.get() not in made:
        made[open_arms.get()] = _positions(call, mask)
    positions = made[open_arms.get()]
    return call.compute(shape_of(positions), lambda i: positions(i).astype(INT64))


def nonzero(x: object) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not zero."""
    call = OpCall("nonzero")
    if not (mask := call.tensor(x)).ndim:
        call.refuse("A scalar has no indices.")
    flat, shape = flatnonzero(mask), shape_of(mask)

    def along(axis: int) -> Tensor:
        return call.compute(shape_of(flat), lambda i: unflatten(flat(i), shape)[axis])

    return tuple(map(along, range(mask.ndim)))


def argwhere(x: object) -> Tensor:
    """A row of indices for each element that is not zero."""
    return _joining.stack(nonzero(x), 1)


def unique(
    x: object, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Tensor | tuple[Tensor, ...]:
    """The different values in order; and where each first is, which one each element is, and how many there are."""
    call = OpCall("unique")
    given = call.tensor(x)
    flat: Any = _shapes.ravel(given)
    order = _sorting.argsort(flat)
    ordered = flat[order] if return_index or return_inverse else _sorting.sort(flat)

    def is_new(i: Any) -> Any:
        return te.any(i == 0, te.all(ordered(i) != ordered(i - 1), ~te.isnan(ordered(i - 1))))

    starts = flatnonzero(opens := call.compute(shape_of(flat), is_new, "opens_run"))
    (n,), (runs,), results = shape_of(flat), shape_of(starts), [asarray(ordered[starts])]
    if return_index:
        results.append(order[starts])
    if return_inverse:
        inverse = scatter(zeros(n, INT64), order, _scans.cumsum(opens) - 1)
        results.append(_shapes.reshape(inverse, shape_of(given)))
    if return_counts:
        last = types.cast(n, INT64)
        results.append(call.compute([runs], lambda i: te.if_then_else(i + 1 < runs, starts(i + 1), last) - starts(i)))
    return tuple(results) if results[1:] else results[0]
