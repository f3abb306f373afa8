"""Gives each tensor its memory.

Up to here each tensor is written once, and has memory of its own. An update would rather have that of its base, and so
would a loop. Here it gets it, if the old values are not needed afterwards, or can be kept for less than a whole copy.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence

from kernelgen._compiler.lower.fills import without_lost_fills
from kernelgen._compiler.lower.finals import brought_home
from kernelgen._compiler.lower.plain_kernels import Box, copy_kernel, element_copies
from kernelgen._compiler.lower.steps import Overwrite, Work, relocated, uses_of
from kernelgen._compiler.lower.updates import Patching, with_reads_changed
from kernelgen._core.arith.facts import Facts
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.varying import is_varying
from kernelgen._core.ir.walk import postorder
from kernelgen._core.origin import Origin


def assign_storage(
    work: Sequence[Work],
    facts: Facts,
    finals: Mapping[Buffer, Buffer],
    origin: Origin,
    twins: Mapping[Buffer, Buffer] | None = None,
) -> list[Work]:
    """Work with no `Overwrite` left in it, after which each memory among `finals` holds the tensor given for it.

    No other buffer from outside is written. `twins` are inputs that lie in the memory of another input.
    """
    twins = twins or {}
    if not twins and all(a is b for a, b in finals.items()) and not any(isinstance(item, Overwrite) for item in work):
        return list(work)
    kept = {*finals.values(), *twins, *twins.values()}
    storage = _StorageAssignment(work, facts, finals, kept)
    lost = {home: box for home in finals if home not in kept and (box := storage.never_read_in(home)) is not None}
    storage.run()
    memory = {**storage.memory, **twins}
    placed = [relocated(item, memory) for item in storage.done]
    ends = {home: memory.get(tensor, tensor) for home, tensor in finals.items()}
    return brought_home(placed, ends, storage.made, lost, facts, origin)


class _StorageAssignment:
    def __init__(self, work: Sequence[Work], facts: Facts, homes: Collection[Buffer], kept: Collection[Buffer]) -> None:
        self._facts, self._kept = facts, kept
        self._pending = dict(enumerate(work))
        self._uses = {position: uses_of(item) for position, item in self._pending.items()}
        self.made = {buffer for uses in self._uses.values() for buffer in uses.written}
        self._writable = {*self.made, *homes}
        # The positions of the pending work that uses each buffer.
        self._users = collections.defaultdict[Buffer, set[int]](set)
        for position, uses in self._uses.items():
            for buffer in uses.all:
                self._users[buffer].add(position)
        self._pending.update(without_lost_fills(work, self._users, kept, facts))
        self.done: list[Work] = []
        # For each tensor that has taken another's memory, the first that was in it.
        self.memory: dict[Buffer, Buffer] = {}

    def never_read_in(self, tensor: Buffer) -> Box | None:
        """Most of a tensor, if the work has no use for its values there, in any pass of a loop."""
        users = [self._pending[position] for position in self._users[tensor]]
        if not users:
            return [(make.ZERO, extent) for extent in tensor.shape]
        if len(users) > 1 or not isinstance(item := users[0], Patching) or not item.is_most_of_the_tensor:
            return None
        is_read = any(tensor in uses_of(inner).all for inner in item.body)
        return None if is_read or is_varying(*(end for ends in item.box or () for end in ends)) else item.box

    def run(self) -> None:
        """In the given order, except that work which would overwrite a tensor lets its other readers go first."""
        while self._pending:
            ready = (position for position in self._pending if self._is_ready(position))
            position = next(filter(self._disturbs_nobody, ready), next(iter(self._pending)))
            if isinstance(item := self._pending[position], Overwrite):
                for base in filter(self._may_overwrite, item.bases.values()):
                    self._save_elements(base, position)
            item = self._pending.pop(position)
            for buffer in self._uses[position].all:
                self._users[buffer].remove(position)
            if isinstance(item, Patching):
                self._patch(item)
            elif isinstance(item, Overwrite):
                self._overwrite(item)
            else:
                self.done.append(item)

    def _is_ready(self, position: int) -> bool:
        uses = self._uses[position]
        return not any(
            other < position and (buffer in uses.written or buffer in self._uses[other].written)
            for buffer in uses.all
            for other in self._users[buffer]
        )

    def _disturbs_nobody(self, position: int) -> bool:
        item = self._pending[position]
        bases = item.bases.values() if isinstance(item, Overwrite) else ()
        return all(self._users[base] == {position} for base in filter(self._may_overwrite, bases))

    def _may_overwrite(self, base: Buffer) -> bool:
        return base in self._writable and base not in self._kept

    def _share(self, result: Buffer, base: Buffer) -> None:
        self.memory[result] = self.memory.get(base, base)

    def _save_elements(self, base: Buffer, position: int) -> None:
        """Copies single elements, if no more of a tensor is needed by the work that comes after it changes."""
        users = {
            p: self._pending[p]
            for p in self._users[base]
            if p != position or not isinstance(self._pending[p], Patching)
        }
        later = {buffer for each in self._pending for buffer in self._uses[each].written}
        saved: dict[Expr, Buffer] = {}

        def is_known_now(part: Expr) -> bool:
            if isinstance(part, Var):
                return part.is_from_host and not part.dtype.is_index and getattr(part, "source", None) not in later
            return not isinstance(part, Load) or (part.buffer.scope == "global" and part.buffer not in later)

        def read(node: Expr, _: Facts) -> Expr:
            if isinstance(node, Load) and node.buffer is base and all(map(is_known_now, postorder(node.args))):
                return Load(saved.setdefault(node, Buffer(f"{base.name}.old", base.dtype, ())), ())
            return node

        changed = {p: with_reads_changed(item, read, self._facts) for p, item in users.items()} if base.shape else {}
        is_needed = any(
            base in uses_of(each).all
            for p, item in changed.items()
            for each in (item.body if p == position and isinstance(item, Overwrite) else [item])
        )
        if saved and not is_needed:
            origin = self._pending[position].origin  # type: ignore[union-attr]
            self.done.append(element_copies(saved, self._facts, origin))
            self.made.update(saved.values())
            self._replace(changed)

    def _replace(self, changed: Mapping[int, Work]) -> None:
        for position, item in changed.items():
            for buffer in self._uses[position].all:
                self._users[buffer].remove(position)
            self._pending[position], self._uses[position] = item, uses_of(item)
            for buffer in self._uses[position].all:
                self._users[buffer].add(position)

    def _overwrite(self, item: Overwrite) -> None:
        taken, shared = {buffer for inner in item.body for buffer in uses_of(inner).all}, []
        for result, base in item.bases.items():
            if self._may_overwrite(base) and not self._users[base] and base not in taken:
                taken.add(base)
                shared.append((result, base))
            else:
                self.done.append(copy_kernel(result, base, self._facts, item.origin))
        for result, base in shared:
            self._share(result, base)
        self.done += item.body

    def _patch(self, item: Patching) -> None:
        [(result, base)] = item.bases.items()
        work = self._in_place(item) if self._may_overwrite(base) else None
        if work is not None and self._users[base]:
            saving = None if item.is_most_of_the_tensor else self._save(item)
            work = None if saving is None else [*saving, *work]
        if work is None:
            work = [
                copy_kernel(result, base, self._facts, item.origin, item.box),
                *([item.direct] if item.direct else item.body),
            ]
        else:
            self._share(result, base)
        self.done += work

    def _in_place(self, item: Patching) -> list[Work] | None:
        if item.direct and (direct := item.in_base(item.direct, self._facts)):
            return [direct]
        if item.direct and (with_slabs := item.with_slabs_saved(item.direct, self._facts)):
            return with_slabs
        if item.direct and item.is_most_of_the_tensor:
            return None
        computing, placing = item.body
        assert isinstance(placing, Kernel)
        return [computing, placed] if (placed := item.in_base(placing, self._facts)) else None

    def _save(self, item: Patching) -> list[Work] | None:
        """Lets the base's later readers do without it. Gives the work that they need for that."""
        base, positions = item.update.base, sorted(self._users[item.update.base])
        saving, readers = item.saved_for([self._pending[p] for p in positions], self._facts) or (None, [])
        uses = list(map(uses_of, readers))
        if saving is None or any(base in each.all for each in uses):
            return None
        self._replace(dict(zip(positions, readers, strict=True)))
        return [saving] if any(self._users[buffer] for buffer in uses_of(saving).written) else []
