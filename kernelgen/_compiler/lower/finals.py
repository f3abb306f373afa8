"""Brings tensors to the memory where they must end: an output's, or that of what a loop carries.

A tensor is made there if that memory is free by then. Otherwise it is copied at the end. On the host's loops, buffers
that would only pass their contents round, as the two grids of a stencil do, change places instead.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelgen._compiler.lower import in_place
from kernelgen._compiler.lower.plain_kernels import Box, PlainKernel, copy_kernel
from kernelgen._compiler.lower.steps import HostLoop, MemoryUses, Work, relocated, uses_of
from kernelgen._core.arith.facts import Facts, negate
from kernelgen._core.arith.simplify import guarded, simplify
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load
from kernelgen._core.ir.program import Kernel, Ring, ring_phase
from kernelgen._core.origin import Origin


@dataclass(frozen=True, eq=False)
class _RingCopy(PlainKernel):
    """One of the copies that give each buffer of a ring the contents of the next."""

    ring: Ring = ()
    # If the ring's last buffer is carried too: the copies that give its heir what the next pass needs of it, and all.
    refills: tuple[PlainKernel, ...] = ()


def brought_home(
    work: list[Work],
    finals: Mapping[Buffer, Buffer],
    made: Collection[Buffer],
    lost: Mapping[Buffer, Box],
    facts: Facts,
    origin: Origin,
) -> list[Work]:
    """`finals` has, for each memory, the one that holds what must end in it. `made` are those that the work fills.

    `lost` has the boxes of those memories whose first values the work does not need.
    """
    moves = {home: source for home, source in finals.items() if home is not source}
    local = {source for source in moves.values() if source in made and source not in finals}
    uses, moved = list(map(uses_of, work)), dict[Buffer, Buffer]()
    for home, source in moves.items():
        is_free = home not in moves.values() and source in local and source not in moved
        if is_free and _make_room(work, uses, home, source, facts):
            moved[source] = home
    moves = {home: moved.get(source, source) for home, source in moves.items() if moved.get(source) is not home}
    rings = _rings(moves, local | (lost.keys() - moves.keys()))
    others = {home: source for home, source in moves.items() if not any(home in ring for ring in rings)}
    copies: list[Kernel] = [*_all_at_once(others, facts, origin)]
    for ring in rings:
        own = _all_at_once({home: moves[home] for home in ring if home in moves}, facts, origin)
        boxes = (lost[ring[-1]], None) if ring[-1] in lost and ring[-1] not in moves else ()
        refills = tuple(copy_kernel(ring[0], ring[-1], facts, origin, box) for box in boxes)
        copies += [_RingCopy(**vars(each), ring=ring, refills=refills if each is own[0] else ()) for each in own]
    return [*(relocated(item, moved) for item in work), *copies]


def _make_room(work: list[Work], uses: Sequence[MemoryUses], home: Buffer, tensor: Buffer, facts: Facts) -> bool:
    """Whether each element of `home` is used for the last time before that of `tensor` is first written."""
    last = max((position for position, each in enumerate(uses) if home in each.all), default=-1)
    first = min((position for position, each in enumerate(uses) if tensor in each.all), default=len(uses))
    if last != first:
        return last < first
    kernel = work[first]
    if not isinstance(kernel, Kernel) or home in uses[first].written:
        return False
    if is_safe := in_place.may_overwrite(kernel, home, tensor, facts):
        work[first] = in_place.fenced(kernel, home, tensor)
    return is_safe


def _all_at_once(moves: Mapping[Buffer, Buffer], facts: Facts, origin: Origin) -> list[PlainKernel]:
    """Copies that each read their source as it was before any of them."""
    left, copies = dict(moves), []
    while left:
        if home := next((each for each in left if each not in left.values()), None):
            copies.append(copy_kernel(home, left.pop(home), facts, origin))
            continue
        first = next(iter(left))
        spare = Buffer(f"{first.name}.old", first.dtype, first.shape)
        copies.append(copy_kernel(spare, first, facts, origin))
        left = {home: spare if source is first else source for home, source in left.items()}
    return copies


def _rings(moves: Mapping[Buffer, Buffer], local: Collection[Buffer]) -> list[Ring]:
    """The chains of moves that close, or that end in a buffer whose contents are all, or mostly, not needed again."""
    readers, rings = collections.Counter(moves.values()), list[Ring]()
    for head in moves:
        ring = [head]
        while (source := moves.get(ring[-1])) and source not in ring and readers[source] == 1:
            ring.append(source)
        is_whole = (source is head and readers[head] == 1) or (ring[-1] in local and not readers[head])
        if is_whole and not any(head in other for other in rings):
            rings.append(tuple(ring))
    return rings


def with_rings(loop: HostLoop, has_stop: bool) -> HostLoop:
    """The copies of a ring then run only as often as it takes for each buffer to end in its own place."""
    is_open = loop.flag is not None
    copies = [item for item in loop.body if isinstance(item, _RingCopy) and (len(item.ring) == 2 or not is_open)]
    rings = tuple(dict.fromkeys(copy.ring for copy in copies))
    passes, done = make.op("sub", loop.stop, loop.start), make.op("sub", loop.var, loop.start)
    ends = make.op("ge", make.op("add", done, 1), passes) if has_stop else make.FALSE

    def when_needed(copy: _RingCopy) -> list[Kernel]:
        def only_if(condition: Expr, kernel: Kernel) -> Kernel:
            return replace(kernel, condition=make.op("and", kernel.condition, condition))

        if loop.flag is None:
            is_early = make.op("lt", done, make.op("floormod", passes, len(copy.ring)))
            refills = map(only_if, (negate(is_early), make.op("and", negate(is_early), ends)), copy.refills)
            return [*refills, only_if(is_early, copy)]
        # Only the device knows whether this pass is the last.
        is_last = make.op("or", make.op("not", Load(loop.flag, ())), ends)
        is_in_place = make.TRUE if copy.refills else simplify(make.op("eq", ring_phase(copy.ring, done, None), 0))
        return [*copy.refills[:1], only_if(is_in_place, replace(copy, body=guarded(is_last, copy.body)))]

    body: list[Work] = []
    for item in loop.body:
        body += when_needed(item) if isinstance(item, _RingCopy) and item in copies else [item]
    return replace(loop, body=body, rings=rings)
