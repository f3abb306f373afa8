"""Decides where each stored stage is computed and who sees its storage, and refuses bad places."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from kernelgen._compiler.lower.fusable import marked_definitions, unmarked
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.region import Window
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Scope
from kernelgen._core.origin import Origin
from kernelgen._language.schedule.inline import Inliner
from kernelgen._language.schedule.plan import Attachment, Mark, Plan, refuse
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.wording import listing


@dataclass(eq=False)
class Site:
    """A stored stage in its place. A site with no parent is the root of a kernel."""

    plan: Plan
    definition: Definition
    marks: dict[Axis, Mark]
    consumers: list[Site]
    parent: Site | None = None
    # How many of the parent's leaves are around this site.
    depth: int = 0
    scope: Scope = "global"
    may_spill: bool = False
    # The scope of a stage that is given none: local under a thread axis, else shared under a block axis.
    natural_scope: Scope = "global"
    # The stage was attached or inlined, but must be written whole; or it is inside such a stage.
    is_hoisted: bool = False
    # For a root: the sites of its kernel, consumers first.
    members: list[Site] = field(default_factory=list)
    # For a root in a scan: the rows that one step computes.
    rows: Window | None = None
    # Its place in the schedule, and how many externs and scans read it.
    position: int = 0
    opaque_readers: int = 0
    # For a carry or a leader: the condition without which an element does not need a tile.
    needed: Expr = make.TRUE
    # For a stage that is stored whole: how many leaves it shares, and the root of the kernel if that is another stage.
    shared_depth: int = 0
    leader: Site | None = None

    def __post_init__(self) -> None:
        self.root: Site = self.parent.root if self.parent else self.leader or self
        self.root.members.append(self)

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def follows(self) -> bool:
        """Whether it is a carry that steps in another's loop, and whose storage lasts as long as that one's."""
        return self.plan.carry is not None and self.plan.carry.owner is not self.plan

    @property
    def declared_scope(self) -> str | None:
        return self.plan.scope[0] if self.plan.scope else None

    @property
    def placed_by(self) -> Origin:
        return self.plan.attachment.origin if self.plan.attachment else self.definition.origin

    def enclosures(self) -> Iterator[tuple[Site, int]]:
        """This site and those around it, inside out, each with how many of its leaves enclose this one's body."""
        site, depth = self, len(self.plan.leaves)
        while True:
            yield site, depth
            if site.leader:
                yield site.leader, min(depth, site.shared_depth)
            if site.parent is None:
                return
            site, depth = site.parent, site.depth

    def is_inside(self, other: Site, depth: int) -> bool:
        return next((reached >= depth for site, reached in self.enclosures() if site is other), False)


def place(
    plans: Sequence[Plan], arguments: Collection[Buffer], broadcast: Collection[Buffer], facts: Facts
) -> list[Site]:
    """The root of each kernel, in the order that they run."""
    computed = [plan for plan in plans if plan.definition]
    opaque = collections.Counter(
        buffer for plan in plans if not plan.definition for buffer in dict.fromkeys(plan.inputs)
    )
    whole = {plan for plan in computed if plan.is_output or any(b in arguments or b in opaque for b in plan.outputs)}
    definitions = marked_definitions(computed, whole)
    inlined = [
        replace(plan, definition=own) for plan, own in definitions.items() if plan.inlined_by and plan not in whole
    ]
    inline = Inliner(inlined, broadcast, facts)
    sites: dict[Plan, Site] = {}
    readers: dict[Buffer, list[Site]] = {}
    for position, plan in reversed(list(enumerate(computed))):
        consumers = list(dict.fromkeys(site for output in plan.outputs for site in readers.get(output, ())))
        if plan in whole or (consumers and not plan.inlined_by):
            definition = inline(definitions[plan])
            definition = definition.map(unmarked) if plan.intrinsic else definition
            site = sites[plan] = _site(plan, definition, consumers, sites, plan in whole)
            site.position, site.opaque_readers = position, max(opaque[output] for output in plan.outputs)
            for buffer in site.definition.inputs:
                readers.setdefault(buffer, []).append(site)
            if (plan.carry or plan.sharing) and (reduction := definition.reduction):
                site.needed = reduction.where
                site.definition = replace(definition, reduction=replace(reduction, where=make.TRUE))
    roots = [site for site in reversed(sites.values()) if site.root is site]
    for root in roots:
        if root.plan not in whole and not root.is_hoisted:
            _check_root_scope(root)
    return roots


def _site(plan: Plan, definition: Definition, consumers: list[Site], sites: dict[Plan, Site], is_whole: bool) -> Site:
    if plan.sharing:
        return _sharing_site(plan, definition, consumers, sites)
    if plan.carry:
        _check_carry(plan, consumers, sites)
        if (owner := sites.get(plan.carry.owner)) is not None:
            marks = _unbound(plan.marks) if owner.is_hoisted else plan.marks
            _choose_scope(site := Site(plan, definition, marks, consumers, owner, 1, is_hoisted=owner.is_hoisted))
            return site
    # What a scan's steps need is computed in each step anyway, and the rest before the first.
    attachment = (
        None if plan.attachment and isinstance(plan.attachment.parent.producer, Recurrence) else plan.attachment
    )
    if attachment is None and not plan.inlined_by:
        return Site(plan, definition, plan.marks, consumers)
    if attachment is not None and not is_whole:
        parent = sites.get(attachment.parent)
        depth = _depth(attachment)
        outside = [site for site in consumers if parent is None or not site.is_inside(parent, depth)]
        if parent is not None and not outside:
            marks = _unbound(plan.marks) if parent.is_hoisted else plan.marks
            site = Site(plan, definition, marks, consumers, parent, depth, is_hoisted=parent.is_hoisted)
            _choose_scope(site)
            return site
        if not any(site.is_hoisted for site in outside):
            raise _misplaced(plan, attachment, consumers, outside[0])
    # Its bindings were chosen for a tile, so the whole stage is spread over the device afresh.
    marks = _unbound(plan.marks)
    first = plan.leaves[0] if plan.leaves else None
    if first is not None and not first.is_reduction:
        marks.setdefault(first, Mark("parallel", definition.origin))
    return Site(plan, definition, marks, consumers, is_hoisted=True)


def _sharing_site(plan: Plan, definition: Definition, consumers: list[Site], sites: dict[Plan, Site]) -> Site:
    assert plan.sharing is not None
    last, origin = plan.sharing.parent, plan.sharing.origin
    depth, leader = plan.leaves.index(plan.leaf(plan.sharing.axis.public, origin)) + 1, sites.get(last)
    is_early = leader and any(consumer.root.position < leader.position for consumer in consumers)
    if plan.attachment or plan.inlined_by or is_early or (leader is None and plan is not last):
        rule = f"{plan.name} shares loops with {last.name}, so both must be stored whole before anything reads them."
        raise refuse(origin, rule)
    if leader and depth != leader.shared_depth:
        rule = f"{plan.name} has {depth} shared loops, and {last.name} has {leader.shared_depth}."
        raise refuse(origin, rule, "Split, fuse and reorder them alike in every stage.")
    marks = {axis: mark for axis, mark in plan.marks.items() if axis not in plan.leaves[:depth]}
    for own, theirs in zip(plan.leaves[:depth], last.leaves, strict=False):
        if mark := last.marks.get(theirs):
            if mark.kind != "unrolled" and (own.is_reduction or not (mark.is_block or mark.kind == "parallel")):
                rule = f"{plan.name} shares {theirs.name}, which can be parallel or a block's if no stage sums over it."
                raise refuse(mark.origin, rule, "It can be nothing else.")
            marks[own] = mark
    return Site(plan, definition, marks, consumers, shared_depth=depth, leader=leader)


def _check_carry(plan: Plan, consumers: list[Site], sites: dict[Plan, Site]) -> None:
    assert plan.carry is not None
    tile, owner, origin = plan.carry.tile, sites.get(plan.carry.owner), plan.carry.origin
    if plan.leaves[:1] != [tile] or (tile in plan.marks and plan.marks[tile].kind != "unrolled"):
        rule = f"{plan.name} is carried from tile to tile, so {tile.name} must stay its first loop, and run in order."
        raise refuse(origin, rule, "Schedule its other loops, or the reduction over one tile.")
    if plan is plan.carry.owner:
        return
    if owner is None or plan.attachment is None or plan.attachment.axis is not owner.plan.leaves[0]:
        rule = f"{plan.name} must stay attached at the first loop of {plan.carry.owner.name}."
        raise refuse(origin, rule, f"Attach {plan.carry.owner.name}, and the whole stream moves with it.")
    for consumer in consumers:
        is_early = consumer.position <= owner.position
        around, depth = (owner, 1) if is_early else (owner.parent, owner.depth)
        if around is None or not consumer.is_inside(around, depth):
            place = f"in the loop {tile.name} of {owner.name}" if is_early else f"where {owner.name} is attached"
            raise refuse(origin, f"{consumer.name} reads the carry {plan.name}, so it must be computed {place}.")


def _unbound(marks: dict[Axis, Mark]) -> dict[Axis, Mark]:
    return {axis: mark for axis, mark in marks.items() if not mark.tag}


def _depth(attachment: Attachment) -> int:
    parent = attachment.parent
    if parent.inlined_by and not parent.is_output:
        raise refuse(
            attachment.origin,
            f"{parent.name} has no loops, because it is inlined by {parent.inlined_by}.",
            f"Attach to a stage that reads {parent.name}.",
        )
    return parent.leaves.index(parent.leaf(attachment.axis.public, attachment.origin)) + 1


def _misplaced(plan: Plan, attachment: Attachment, consumers: list[Site], outside: Site) -> Exception:
    legal = [
        f"(s[{site.name}], {axis.name})"
        for site, depth in itertools.islice(consumers[0].enclosures(), 4)
        for reached, axis in reversed(list(enumerate(site.plan.leaves[:depth], 1)))
        if all(consumer.is_inside(site, reached) for consumer in consumers)
    ]
    places = f"Attach {plan.name} at {listing(legal[:8])}" if legal else "No loop is around all of its readers"
    return refuse(
        attachment.origin,
        f"{outside.name} reads {plan.name} outside the loop {attachment.axis.name} of {attachment.parent.name}, "
        "so it would miss values.",
        f"{places}, or use s[{plan.name}].compute_root()."
        if legal
        else f"{places}: use s[{plan.name}].compute_root().",
    )


def _choose_scope(site: Site) -> None:
    parent = site.parent
    assert parent is not None
    around = [mark for axis in parent.plan.leaves[: site.depth] if (mark := parent.marks.get(axis)) and mark.tag]
    if any(not mark.is_block for mark in around) or parent.natural_scope == "local":
        site.natural_scope = "local"
    else:
        site.natural_scope = "shared" if around else parent.natural_scope
    declared = site.declared_scope or site.natural_scope
    site.may_spill = declared == "global"
    is_cooperative = any(mark.is_thread for mark in site.marks.values())
    site.scope = "local" if declared == "local" or (declared == "global" and not is_cooperative) else "shared"


def _check_root_scope(site: Site) -> None:
    """At the root, a stage reaches its readers through device memory, whatever its scope says."""
    scope, origin = site.plan.scope or ("global", site.definition.origin)
    kernels = [site, *(consumer.root for consumer in site.consumers)]
    if scope != "global" and any(mark.is_block or mark.is_thread for root in kernels for mark in root.marks.values()):
        reader, owner = site.consumers[0].name, "thread" if scope == "local" else "block"
        raise refuse(
            origin,
            f"{site.name} is in {scope} memory, which belongs to one {owner}, but it is computed at the root: "
            f"the {owner}s of {reader} run in another kernel and could not read it.",
            f'Use s[{site.name}].compute_at(s[{reader}], axis), or the scope "global".',
        )
