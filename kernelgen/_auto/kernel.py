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


class Kernel:
    """The stages that should run as one kernel. Those that are inlined into them are already marked."""

    def __init__(self, group: Group, context: Context, name: str, is_helper: bool = False) -> None:
        self._group, self._context, self._name, self._is_helper = group, context, name, is_helper
        self._analysis = context.analysis

    @property
    def target(self) -> Target:
        """The target that it is being scheduled for."""
        return Target.current(allow_none=False)

    @property
    def output(self) -> Tensor:
        """The stage that the kernel stores. It is never a reduction itself."""
        return self._group.root.tensor

    @property
    def reduction(self) -> Tensor | None:
        """The reduction that `output` copies or finishes. It has one dimension for each loop of `output`."""
        return self._group.root.core

    @property
    def producers(self) -> list[Tensor]:
        """The other stages, `reduction` included, readers first. Any that is not attached is a kernel of its own."""
        tensors = [tensor for unit in self._group.units for tensor in (unit.tensor, unit.core) if tensor is not None]
        return tensors[1:]

    def choose(self, name: str, default: Option, options: Iterable[Option]) -> Option:
        """`default`, unless a tuner is trying one of the other options."""
        return self._context.decisions.choose(f"{self._name}.{name}", default, options)

    def _is_constant(self, buffer: Buffer) -> bool:
        return buffer in self._context.constants

    def _helper(self, tensor: Tensor, name: str) -> Kernel:
        """The kernel of a stage that a rule has added and leaves at the root."""
        return Kernel(Group.of(self._analysis.prepare(tensor)), self._context, f"{self._name}.{name}", is_helper=True)

    def _again(self) -> Kernel:
        """This kernel, after a primitive has redefined its reduction."""
        group = Group.of(self._analysis.describe(self.output, self.reduction))
        return Kernel(group, self._context, f"{self._name}.last", is_helper=True)

    def _with_copied_output(self) -> Kernel:
        """The same kernel with one more unit, since its output now only copies what it used to compute."""
        s, old = self._analysis.schedule, self._group
        cache = s.cache_write(self.output, "global", role="finished")
        unit = self._analysis.describe(cache, old.root.core)
        self._analysis.split_at_divisions(self.output, None)
        root = self._analysis.describe(self.output)
        axes = {axis: root.loops[old.root.loops.index(axis)] for axis in old.tile_axes}
        followers = {each: {axes[a]: old.followers[each][a] for a in axes} for each in old.members}
        followers[root] = {axis: Follower(axis) for axis in axes.values()}
        followers[unit] = {axes[axis]: Follower(unit.loops[old.root.loops.index(axis)]) for axis in axes}
        return Kernel(Group([root, unit, *old.members], list(axes.values()), followers), self._context, self._name)

    def __repr__(self) -> str:
        return f"Kernel({self.output.name!r}, producers={[tensor.name for tensor in self.producers]})"
