"""Lowers an update to the ways in which it may run. `storage.py` chooses among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelgen._compiler.lower import in_place
from kernelgen._compiler.lower.kernel import lower_kernel
from kernelgen._compiler.lower.placement import Site
from kernelgen._compiler.lower.plain_kernels import Box, PlainNest, plain_kernel, share_of
from kernelgen._compiler.lower.steps import Overwrite, Work, map_kernels
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.poly import Poly, is_invariant
from kernelgen._core.arith.scoped import Rule, ScopedRewriter, inner_facts, kernel_facts, with_scoped_bodies
from kernelgen._core.arith.simplify import Simplifier, guarded
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Address, Buffer, Expr, Fault, Load, Op, is_op
from kernelgen._core.ir.operations import LIBRARY_FUNCTIONS
from kernelgen._core.ir.printer import identifier
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import Body, If, Stmt, Store
from kernelgen._core.ir.walk import (
    expressions,
    loads,
    map_statements,
    postorder,
    relocate,
    substitute,
    variables,
    with_expressions,
)
from kernelgen._language.schedule.plan import Plan
from kernelgen._language.tensor.axis import data_axis, dimension_names
from kernelgen._language.tensor.region import UpdateRegion
from kernelgen._language.tensor.update import Update, combination

# A scatter computes values of up to so many operations itself. Others are worth a kernel that can use vectors.
_MOST_SCATTERED_OPERATIONS = 4


@dataclass(frozen=True, eq=False)
class Patching(Overwrite):
    """`body` stores the patch, and then copies it to its place. `direct` is one kernel that does both, if any can."""

    update: Update
    # With its reads checked, and a `where` that holds only in range.
    region: UpdateRegion
    direct: Kernel | None

    def in_base(self, kernel: Kernel, facts: Facts) -> Kernel | None:
        """One of the kernels that write the result, if it is right with the base and the result in one memory."""
        base, result, region, simplify = self.update.base, self.update.outputs[0], self.region, Simplifier()
        # The reads that no store can spoil are moved to another buffer, and the rest are left to the general proof.
        harmless = Buffer(base.name, base.dtype, base.shape)
        stores_once = region.is_one_to_one and not _reads(kernel.body, result)

        def sorted_reads(body: Body, known: Facts) -> Body:
            return tuple(with_scoped_bodies(sort(stmt, known), inner_facts(stmt, known), sorted_reads) for stmt in body)

        def sort(stmt: Stmt, known: Facts) -> Stmt:
            store = stmt.body[0] if isinstance(stmt, If) and len(stmt.body) == 1 and not stmt.otherwise else stmt
            own = store.indices if isinstance(store, Store) and store.buffer is result else None
            if own is not None and store is stmt:
                known = known.assume(region.locate(own)[1])

            def read(node: Expr, here: Facts) -> Expr:
                if not isinstance(node, Load) or node.buffer is not base:
                    return node
                is_own = own is not None and stores_once
                is_own = is_own and all(
                    simplify(make.op("sub", a, b), here) is make.ZERO for a, b in zip(node.args, own or (), strict=True)
                )
                return (
                    Load(harmless, node.args)
                    if is_own or simplify(self._may_write(node.args), here) is make.FALSE
                    else node
                )

            rewriter = ScopedRewriter(read)
            return with_expressions(stmt, lambda expr: expr if expr.is_pure else rewriter(expr, known))

        if not _reads(kernel.body, base):
            return kernel
        rest = replace(kernel, body=sorted_reads(kernel.body, kernel_facts(kernel, facts)))
        if not _reads(rest.body, base):
            return kernel
        is_safe = region.is_one_to_one and in_place.may_overwrite(rest, base, result, facts)
        return in_place.fenced(kernel, base, result) if is_safe else None

    def with_slabs_saved(self, kernel: Kernel, facts: Facts) -> list[Work] | None:
        """`in_base`, after a copy of the rows or elements that many points read, such as a pivot."""
        base, origin, simplify = self.update.base, self.update.origin, Simplifier()
        rank = sum(axis.extent is not make.ONE for axis in self.region.axes)
        slabs: dict[tuple[Expr | None, ...], Buffer] = {}

        def is_fixed(index: Expr) -> bool:
            is_scalar = all(not each.args and each.buffer.scope == "global" for each in loads(index))
            return is_scalar and all(var.is_from_host for var in variables(index))

        def read(node: Expr, known: Facts) -> Expr:
            if not isinstance(node, Load) or node.buffer is not base:
                return node
            place = tuple(index if is_fixed(index) else None for index in node.args)
            if place.count(None) >= rank or simplify(self._may_write(node.args), known) is make.FALSE:
                return node
            shape = tuple(size for size, index in zip(base.shape, place, strict=True) if index is None)
            slab = slabs.setdefault(place, Buffer(f"{base.name}.old", base.dtype, shape))
            return Load(slab, [own for own, index in zip(node.args, place, strict=True) if index is None])

        changed = replace(kernel, body=ScopedRewriter(read).body(kernel.body, kernel_facts(kernel, facts)))
        if not slabs or (direct := self.in_base(changed, facts)) is None:
            return None
        nests = []
        for place, slab in slabs.items():
            axes = list(map(data_axis, dimension_names(len(slab.shape)), slab.shape))
            own = (axis.var for axis in axes)
            at = [index or next(own) for index in place]
            store = Store(slab, tuple(axis.var for axis in axes), Load(base, at), origin)
            inside = make.all_of(make.in_range(i, size) for i, size in zip(place, base.shape, strict=True) if i)
            nests.append(PlainNest(axes, guarded(inside, (store,))))
        summary = f"{identifier(base.name)}_old keeps the elements that are read many times while they change"
        return [plain_kernel(nests, facts, origin, summary), direct]

    def _may_write(self, element: Sequence[Expr]) -> Expr:
        (point, inside), where = self.region.locate(element), self.region.where
        return (
            make.op("and", inside, substitute(where, point)) if where.is_pure and self.region.is_one_to_one else inside
        )

    @property
    def box(self) -> Box | None:
        """The region, if it is a box that is written whole."""
        region, box = self.region, []
        extents = {axis.var: axis.extent for axis in region.axes}
        for index in region.indices:
            moving, start = Poly.of(index).partition(lambda monomial: not all(map(is_invariant, monomial)))
            if moving.terms and moving.expr() not in extents:
                return None
            box.append((start.expr(), extents.pop(moving.expr()) if moving.terms else make.ONE))  # type: ignore[call-overload]
        return box if region.where is make.TRUE and all(n is make.ONE for n in extents.values()) else None

    @property
    def is_most_of_the_tensor(self) -> bool:
        """If so, copying the rest costs less than copying the region."""
        return (box := self.box) is not None and share_of([box], self.update.base) > 1 / 2

    def saved_for(self, readers: Sequence[Work], facts: Facts) -> tuple[Kernel, list[Work]] | None:
        """A kernel that keeps the region's old values, and readers of the base that read those and the result."""
        update, region, simplify = self.update, self.region, Simplifier()
        if not region.is_one_to_one or not (update.region.where is make.TRUE or all(i.is_pure for i in region.indices)):
            return None
        base, point = update.base, tuple(axis.var for axis in region.axes)
        saved = Buffer(f"{base.name}.old", base.dtype, update.patch.shape)

        def read(node: Expr, known: Facts) -> Expr:
            if not isinstance(node, Load) or node.buffer is not base:
                return node
            found, inside = region.locate(node.args)
            old = Load(saved, [found[var] for var in point])
            return simplify(make.select(inside, old, Load(update.outputs[0], node.args)), known)

        changed = [with_reads_changed(reader, read, facts) for reader in readers]
        in_range = make.all_of(map(make.in_range, region.indices, region.shape))
        store = guarded(in_range, (Store(saved, point, Load(base, region.indices), update.origin),))
        summary = f"{identifier(saved.name)} keeps the part of {identifier(base.name)} that is about to change"
        return plain_kernel([PlainNest(region.axes, store)], facts, update.origin, summary), changed


def with_reads_changed(reader: Work, read: Rule, facts: Facts) -> Work:
    def redirected(kernel: Kernel) -> Kernel:
        return replace(kernel, body=rewriter.body(kernel.body, kernel_facts(kernel, facts)))

    rewriter = ScopedRewriter(read)
    reader = map_kernels(reader, redirected)
    if not isinstance(reader, Patching):
        return reader
    own, known = reader.region, reader.region.facts(facts)
    direct = reader.direct and redirected(reader.direct)
    return replace(reader, region=own.map(lambda expr: rewriter(expr, known)), direct=direct)


def lower_update(plan: Plan, patch: Site, facts: Facts, is_patch_needed: bool = False) -> Overwrite:
    """`patch` is the root of the patch's kernel, which is lowered here."""
    update = plan.producer
    assert isinstance(update, Update) and plan.reads is not None
    result, origin = update.outputs[0], update.origin
    if make.ZERO in update.patch.shape:
        return Overwrite(update.overwrites, (), origin)
    region = _checked(update, plan.reads.definition.values[0])
    ordered = [axis for axis in region.axes if axis not in region.told_axes]
    summary = f"{identifier(result.name)} is {identifier(update.base.name)}, with {identifier(update.patch.name)} in it"

    def placing(value: Expr) -> Kernel:
        value = combination(update.combine, Load(result, region.indices), value) if update.combine else value
        store = guarded(region.where, (Store(result, region.indices, value, origin),))
        return plain_kernel([PlainNest(region.axes, store, ordered)], facts, origin, summary)

    kernel, own = lower_kernel(patch, facts), patch.definition
    staged = kernel, placing(Load(update.patch, [axis.var for axis in region.axes]))
    if is_patch_needed or patch.consumers or patch.plan.intrinsic:
        direct = None
    elif ordered or update.combine:
        is_alone = len(patch.members) == 1 and not own.reduction and _is_cheap(own.values[0])
        direct = placing(own.values[0]) if is_alone else None
    else:
        direct = _in_its_place(kernel, update, region, facts)
    return Patching(update.overwrites, staged, origin, update, region, direct)


def _checked(update: Update, read: Expr) -> UpdateRegion:
    """Takes apart the value of `Update.stores`, once its reads have been checked."""
    conditions = []
    while is_op(read, "select"):
        condition, read, otherwise = read.args
        if isinstance(otherwise, Fault):
            condition = make.select(condition, make.TRUE, Fault(otherwise.message, condition.dtype, otherwise.args))
        conditions.append(condition)
    if not isinstance(read, Load):
        return replace(update.region, where=make.FALSE)
    return replace(update.region, indices=read.args, where=make.all_of(conditions))


def _in_its_place(kernel: Kernel, update: Update, region: UpdateRegion, facts: Facts) -> Kernel:
    def at(expr: Expr, point: Sequence[Expr]) -> Expr:
        return substitute(expr, {axis.var: index for axis, index in zip(region.axes, point, strict=True)})

    def guard(stmt: Stmt) -> Body:
        is_own = isinstance(stmt, Store) and stmt.buffer is update.patch
        return guarded(at(region.where, stmt.indices), (stmt,)) if isinstance(stmt, Store) and is_own else (stmt,)

    body = map_statements(kernel.body, guard)
    body = relocate(body, {update.patch: update.outputs[0]}, lambda _, point: [at(i, point) for i in region.indices])
    return replace(kernel, body=Simplifier().body(body, kernel_facts(kernel, facts)))


def _is_cheap(value: Expr) -> bool:
    names = [node.name for node in postorder([value], lambda node: node.dtype.is_index) if isinstance(node, Op)]
    return len(names) - names.count("cast") <= _MOST_SCATTERED_OPERATIONS and set(LIBRARY_FUNCTIONS).isdisjoint(names)


def _reads(body: Body, buffer: Buffer) -> bool:
    return any(isinstance(node, Load | Address) and node.buffer is buffer for node in postorder(expressions(body)))
