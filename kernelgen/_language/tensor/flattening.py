"""Rewrites the body of a loop so that each stage names the elements that it touches, and small branches are masks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelgen._core.arith.ranges import condition_of, within_ranges
from kernelgen._core.arith.scoped import call_facts
from kernelgen._core.arith.simplify import simplify
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, int_value
from kernelgen._core.ir.varying import varyings
from kernelgen._core.ir.walk import sources_first, substitute, variables
from kernelgen._core.origin import Origin
from kernelgen._language.tensor.axis import data_axis, dimension_names
from kernelgen._language.tensor.control import Loop
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.independence import versions
from kernelgen._language.tensor.producers import Computed, Producer, definitions_of, made_by, new_buffer
from kernelgen._language.tensor.remaking import Remaker
from kernelgen._language.tensor.update import Update, updated

# A mask makes every pass pay for the branch, so one with a larger stage stays a branch.
_MAX_MASKED_ELEMENTS = 16


def contents(loop: Loop) -> list[Producer]:
    """The states and the body of a loop, and those of the loops inside it, producers first."""
    inside, pending = set[Producer](), [loop]
    while pending:
        each = pending.pop()
        pending += [inner for inner in each.body if isinstance(inner, Loop) and inner not in inside]
        inside.update(each.body, map(made_by, each.states))
    roots: list[Producer] = [loop]
    return sources_first(roots, lambda each: [p for p in map(made_by, each.sources) if p in inside])[:-1]


def stage_of(name: str, shape: Sequence[Expr], element: Callable[[list[Expr]], Expr], origin: Origin) -> Buffer:
    axes = tuple(map(data_axis, dimension_names(len(shape)), shape))
    value = element([axis.var for axis in axes])
    return Computed(name, Definition((new_buffer(name, value.dtype, shape),), axes, (value,), None, origin)).outputs[0]


def read_through(load: Load, stage: Computed) -> Expr:
    """The expression of an element-wise stage, at the element that is loaded."""
    point = {axis.var: index for axis, index in zip(stage.definition.axes, load.args, strict=True)}
    return substitute(stage.definition.values[stage.outputs.index(load.buffer)], point)


def flattened(loop: Loop) -> Loop | None:
    """The same loop. None if a branch is too large."""
    inside = contents(loop)
    branches = {each: _only_in(each, [*inside, loop]) for each in inside if isinstance(each, Loop) and each.arm}
    flattener = _Flattener(inside)
    if not all(flattener.take(each, [one for one in branches if each in branches[one]]) for each in inside):
        return None
    return Loop(loop.index, loop.inits, loop.states, list(map(flattener.buffer, loop.nexts)), None, loop.origin)


def _only_in(branch: Loop, producers: Sequence[Producer]) -> set[Producer]:
    """What was defined in a branch, less what is needed outside it too."""
    own = set(contents(branch))
    for each in reversed(producers):
        if each not in own:
            own.difference_update(map(made_by, branch.inits if each is branch else each.sources))
    return own


def _is_view(stage: Computed) -> bool:
    definition = stage.definition
    return isinstance(definition.values[0], Load) and not (definition.reduction or definition.values[1:])


class _Flattener(Remaker):
    def __init__(self, inside: Sequence[Producer]) -> None:
        super().__init__({}, {})
        branches = [each for each in inside if isinstance(each, Loop) and each.arm]
        self._inits = {state: init for each in branches for state, init in zip(each.states, each.inits, strict=True)}
        self._views: dict[Buffer, Computed] = {}
        self._bounds = {var: ends for each in definitions_of(inside) for var, ends in each.bounds.items()}

    def buffer(self, buffer: Buffer) -> Buffer:
        while buffer in self._inits:
            buffer = self._inits[buffer]
        return super().buffer(buffer)

    def _node(self, node: Expr, args: list[Expr]) -> Expr:
        moved = super()._node(node, args)
        if isinstance(moved, Load) and (view := self._views.get(moved.buffer)) and self._is_inside(moved, view):
            return read_through(Load(view.outputs[0], moved.args), view)
        return moved

    def _is_inside(self, load: Load, view: Computed) -> bool:
        """Whether the index is in range, or is tested as well by what the view reads."""
        source = view.definition.values[0]
        assert isinstance(source, Load)
        whole = set(zip(source.args, source.buffer.shape, strict=True))
        sides = zip(view.definition.axes, load.args, strict=True)
        inside = make.all_of(make.in_range(i, axis.extent) for axis, i in sides if (axis.var, axis.extent) not in whole)
        facts = within_ranges(call_facts([load.buffer, source.buffer]), varyings(inside))
        for var in variables(inside):
            facts = facts.within(var, *self._bounds[var]) if var in self._bounds else facts
        return simplify(inside, facts) is make.TRUE

    def take(self, old: Producer, branches: Sequence[Loop]) -> bool:
        if old.outputs[0] in self._inits:
            return True
        if isinstance(old, Loop) and old.arm:
            self._join(old, make.all_of(map(self._condition, [*branches, old])))
            return not old.requirements
        self.visit(old)
        new = made_by(self.buffer(old.outputs[0]))
        if branches and not self._mask(old, new, make.all_of(map(self._condition, branches))):
            return False
        if isinstance(new, Computed) and _is_view(new) and not new.requirements:
            self._views[self.buffer(old.outputs[0])] = new
        return True

    def _condition(self, branch: Loop) -> Expr:
        assert branch.stop is not None
        from_data = {var.index: make.cast(Load(var.source, ()), INDEX) for var in varyings(branch.stop) if var.source}
        return self.expr(condition_of(branch.stop) or make.op("gt", substitute(branch.stop, from_data), 0))

    def _mask(self, old: Producer, new: Producer, mask: Expr) -> bool:
        if new.requirements:
            return False
        if isinstance(new, Update) and isinstance(patch := made_by(new.patch), Computed) and _is_small(patch):
            where = make.op("and", mask, new.region.where)
            masked = [updated(new.base, patch.definition, new.region.indices, where, new.combine, new.name)]
        elif isinstance(new, Computed) and (_is_small(new) or _is_view(new)):
            masked = [new_buffer(each.name, each.dtype, each.shape) for each in new.outputs]
            Computed(new.name, replace(new.definition.only_where(mask), outputs=tuple(masked)))
        else:
            return False
        self._buffers.update(zip(old.outputs, masked, strict=True))
        return True

    def _join(self, branch: Loop, mask: Expr) -> None:
        for position, output in enumerate(branch.outputs):
            then, otherwise = self.buffer(branch.nexts[position]), self.buffer(branch.inits[position])
            if versions(branch, position) is None:  # else its updates are masked themselves
                then = self._chosen(mask, then, otherwise, branch.origin)
            self._buffers[output] = then

    def _chosen(self, mask: Expr, then: Buffer, otherwise: Buffer, origin: Origin) -> Buffer:
        def element(point: list[Expr]) -> Expr:
            return make.select(mask, *(self._node(Load(side, point), point) for side in (then, otherwise)))

        return stage_of(then.name, then.shape, element, origin)


def _is_small(stage: Computed) -> bool:
    sizes = [int_value(extent) for _, extent in stage.definition.ranges.values()]
    return None not in sizes and math.prod(filter(None, sizes)) <= _MAX_MASKED_ELEMENTS
