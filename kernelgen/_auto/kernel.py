"""What a rule is asked to schedule."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from kernelgen._auto.analysis.describe import Analysis
from kernelgen._auto.decisions import Decisions, Option
from kernelgen._auto.fusion.groups import Follower, Group
from kernelgen._core.ir.expr import Buffer
from kernelgen._core.target.target import Target
from kernelgen._language.tensor.tensor import Tensor


@dataclass(frozen=True)
class Context:
    """What all the kernels of one schedule share."""

    analysis: Analysis
    decisions: Decisions
    # The tensors whose values are the same in every call.
    constants: frozenset[Buffer]


class Assignment:
    """The record behind a `Kernel`, which the built-in rules read."""

    def __init__(self, group: Group, context: Context, name: str, is_helper: bool = False) -> None:
        self.group, self.context, self.name, self.is_helper = group, context, name, is_helper
        self.analysis = context.analysis

    @property
    def output(self) -> Tensor:
        return self.group.root.tensor

    @property
    def reduction(self) -> Tensor | None:
        return self.group.root.core

    def choose(self, name: str, default: Option, options: Iterable[Option]) -> Option:
        return self.context.decisions.choose(f"{self.name}.{name}", default, options)

    def is_constant(self, buffer: Buffer) -> bool:
        return buffer in self.context.constants

    def helper(self, tensor: Tensor, name: str) -> Assignment:
        """The kernel of a stage that a rule has added and leaves at the root."""
        return Assignment(Group.of(self.analysis.prepare(tensor)), self.context, f"{self.name}.{name}", is_helper=True)

    def again(self) -> Assignment:
        """This kernel, after a primitive has redefined its reduction."""
        group = Group.of(self.analysis.describe(self.output, self.reduction))
        return Assignment(group, self.context, f"{self.name}.last", is_helper=True)

    def with_copied_output(self) -> Assignment:
        """The same kernel with one more unit, since its output now only copies what it used to compute."""
        s, old = self.analysis.schedule, self.group
        cache = s.cache_write(self.output, "global", role="finished")
        unit = self.analysis.describe(cache, old.root.core)
        self.analysis.split_at_divisions(self.output, None)
        root = self.analysis.describe(self.output)
        axes = {axis: root.loops[old.root.loops.index(axis)] for axis in old.tile_axes}
        followers = {each: {axes[a]: old.followers[each][a] for a in axes} for each in old.members}
        followers[root] = {axis: Follower(axis) for axis in axes.values()}
        followers[unit] = {axes[axis]: Follower(unit.loops[old.root.loops.index(axis)]) for axis in axes}
        return Assignment(Group([root, unit, *old.members], list(axes.values()), followers), self.context, self.name)


class Kernel:
    """The stages that should run as one kernel. Those that are inlined into them are already marked."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment

    @property
    def target(self) -> Target:
        """The target that it is being scheduled for."""
        return Target.current(allow_none=False)

    @property
    def output(self) -> Tensor:
        """The stage that the kernel stores. It is never a reduction itself."""
        return self._assignment.output

    @property
    def reduction(self) -> Tensor | None:
        """The reduction that `output` copies or finishes. It has one dimension for each loop of `output`."""
        return self._assignment.reduction

    @property
    def producers(self) -> list[Tensor]:
        """The other stages, `reduction` included, readers first. Any that is not attached is a kernel of its own."""
        units = self._assignment.group.units
        return [tensor for unit in units for tensor in (unit.tensor, unit.core) if tensor is not None][1:]

    def choose(self, name: str, default: Option, options: Iterable[Option]) -> Option:
        """`default`, unless a tuner is trying one of the other options."""
        return self._assignment.choose(name, default, options)

    def __repr__(self) -> str:
        return f"Kernel({self.output.name!r}, producers={[tensor.name for tensor in self.producers]})"


def assignment_of(kernel: Kernel) -> Assignment:
    return kernel._assignment  # noqa: SLF001
