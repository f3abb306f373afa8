"""How a stage's loops derive from its definition's axes, through splits and fuses.

An axis's position counts from zero, whatever the start of its range.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Expr
from kernelgen._language.tensor.axis import Axis


@dataclass(frozen=True)
class Split:
    """One of `children`, the outer and the inner axis, has the extent `size`."""

    parents: tuple[Axis]
    children: tuple[Axis, Axis]
    size: Expr
    sizes_inner: bool


@dataclass(frozen=True)
class Fuse:
    """With no parents, the child is a loop of one iteration."""

    parents: tuple[Axis, ...]
    children: tuple[Axis]


Relation = Split | Fuse
ByAxis = dict[Axis, Expr]


def split_extents(extent: Expr, size: Expr, sizes_inner: bool) -> tuple[Expr, Expr]:
    other = make.ceildiv(extent, size)
    return (other, size) if sizes_inner else (size, other)


def all_extents(relations: Sequence[Relation], roots: Mapping[Axis, Expr], simplify: Callable[[Expr], Expr]) -> ByAxis:
    extents = dict(roots)
    for relation in relations:
        # The range of a reduction may be reversed, which means empty.
        given = [make.op("max", extents[axis], 0) if axis.is_reduction else extents[axis] for axis in relation.parents]
        if isinstance(relation, Split):
            derived: Sequence[Expr] = split_extents(given[0], relation.size, relation.sizes_inner)
        else:
            derived = [make.product(given)]
        extents.update(zip(relation.children, map(simplify, derived), strict=True))
    return extents


def positions_from_leaves(relations: Sequence[Relation], extents: ByAxis, known: Mapping[Axis, Expr]) -> ByAxis:
    """The position of every axis, given those of the leaves and, optionally, of axes above them."""
    positions = dict(known)
    for relation in reversed(relations):
        children = [positions[axis] for axis in relation.children]
        if isinstance(relation, Split):
            derived = [make.flatten(children, [extents[axis] for axis in relation.children])]
        else:
            derived = make.unflatten(children[0], [extents[axis] for axis in relation.parents])
        for axis, position in zip(relation.parents, derived, strict=True):
            positions.setdefault(axis, position)
    return positions


def positions_from_roots(relations: Sequence[Relation], extents: ByAxis, roots: Mapping[Axis, Expr]) -> ByAxis:
    """The inverse of `positions_from_leaves`."""
    positions = dict(roots)
    for relation in relations:
        parents = [positions[axis] for axis in relation.parents]
        if isinstance(relation, Split):
            derived = make.unflatten(parents[0], [extents[axis] for axis in relation.children])
        else:
            derived = [make.flatten(parents, [extents[axis] for axis in relation.parents])]
        positions.update(zip(relation.children, derived, strict=True))
    return positions


def tail_guards(relations: Sequence[Relation], extents: ByAxis, positions: ByAxis) -> ByAxis:
    """A guard for every axis that was split, nearest the leaves first.

    Intermediate axes need theirs too, or nested splits that do not divide visit a point twice.
    """
    split = [relation.parents[0] for relation in reversed(relations) if isinstance(relation, Split)]
    return {axis: make.op("lt", positions[axis], extents[axis]) for axis in split}


def is_reduction(relation: Relation) -> bool:
    return relation.children[0].is_reduction
