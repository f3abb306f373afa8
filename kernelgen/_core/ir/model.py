"""A whole model: a list of calls of a module's functions, on memory that is planned ahead."""

from __future__ import annotations

from dataclasses import dataclass

from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.program import Program


@dataclass(frozen=True, eq=False)
class Invoke:
    """Runs the function at this position of the module, which takes each of its sizes as a scalar."""

    function: int
    # Memory of at least the size of each parameter, or a size. None for a parameter that no kernel uses.
    args: tuple[Buffer | Var | None, ...]
    # Memory for each of the function's workspaces.
    workspaces: tuple[Buffer, ...]
    # The operators that it computes.
    label: str


@dataclass(frozen=True, eq=False)
class Offloaded:
    """Has a vendor's library compute a region of the graph."""

    library: str
    # The oldest version of the library's interface that can.
    version: int
    # The region, as JSON.
    region: str
    # The types of its inputs and then of its output, and the memory of each.
    tensors: tuple[Buffer, ...]
    args: tuple[Buffer, ...]
    label: str


@dataclass(frozen=True, eq=False)
class Model:
    # Has no kernels. Its parameters are the inputs and then the outputs, and its workspaces are bytes.
    interface: Program
    weights: tuple[Buffer, ...]
    calls: tuple[Invoke | Offloaded, ...]
    # The name, dtype and CRC-32 of each parameter that the build turned into weights.
    bound: tuple[tuple[str, str, int], ...] = ()

    @property
    def inputs(self) -> list[Buffer]:
        params = self.interface.params[: len(self.interface.params) - len(self.interface.outputs)]
        return [param for param in params if isinstance(param, Buffer)]
