"""The simulated device. It has no queue: a launch has run, or has raised, when it returns."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kernelgen._core.ir.expr import Buffer, Expr, Var
from kernelgen._core.ir.meanings import Value
from kernelgen._core.ir.program import FaultFlags, Kernel
from kernelgen._core.target.target import Target
from kernelgen._runtime.devices.backend import BackendDevice, BackendKernel, Code, DeviceInfo, Extents, HostBytes
from kernelgen.backends.sim.launch import SimulatedLaunch
from kernelgen.backends.sim.machine import Interpreter, OutOfTimeError
from kernelgen.backends.sim.memory import UNDEFINED_BYTE, SimMemory
from kernelgen.backends.sim.races import Dependence
from kernelgen.backends.sim.script import KernelScript
from kernelgen.backends.sim.traffic import Traffic, recorded


class SimKernel(BackendKernel):
    def __init__(self, kernel: Kernel) -> None:
        self._script = KernelScript(kernel)

    def launch(self, grid: Extents, block: Extents, args: Sequence[SimMemory | np.generic]) -> None:
        kernel = self._script.kernel
        memories: dict[Buffer, SimMemory] = {}
        scalars: dict[Expr, Value] = {}
        flags: dict[str, Value] = {}
        for binding, arg in zip(kernel.bindings, args, strict=True):
            param, source = binding.param, binding.source
            if isinstance(arg, np.generic):
                assert isinstance(source, Expr)
                for node in (source, *source.args):
                    scalars[node] = arg.astype(node.dtype.numpy())
            elif isinstance(source, FaultFlags):
                flags = dict(zip(source.messages, arg.data.view(np.int32).reshape(-1, 1), strict=False))
            elif not isinstance(param, Var):
                memories[param] = arg
        with np.errstate(all="ignore"):
            machine = self._run(SimulatedLaunch(kernel, grid, block), memories, scalars)
        for message, flag in machine.faults.items():
            flags[message][0] = flag

    def _run(
        self, launch: SimulatedLaunch, memories: dict[Buffer, SimMemory], scalars: dict[Expr, Value]
    ) -> Interpreter:
        """Starts again each time that a loop which ran all at once turns out to need its order."""
        script, launches = self._script, recorded.get()
        saved = {memories[buffer]: memories[buffer].copy() for buffer in script.at_stake if buffer in memories}
        while True:
            traffic = None if launches is None else Traffic(script)
            machine = Interpreter(script, launch, memories, scalars, traffic)
            try:
                machine.run()
                break
            except OutOfTimeError:
                if traffic and launches is not None:
                    launches.append(traffic)
                raise
            except Dependence as dependence:
                script.keep_order(dependence.loop)
                for memory, before in saved.items():
                    memory.fill_from(before, before.data.size)
        if traffic and launches is not None:
            launches.append(traffic)
        return machine


class SimDevice(BackendDevice):
    def __init__(self) -> None:
        self.info = DeviceInfo("simulator", "", 1, Target({"kind": "sim", "device_name": "simulator"}))

    def allocate(self, nbytes: int) -> SimMemory:
        return SimMemory(nbytes)

    def discard(self, memory: SimMemory) -> None:
        memory.written[:] = False

    def write(self, memory: SimMemory, source: HostBytes) -> None:
        memory.data[: source.size] = source
        memory.written[: source.size] = True

    def read(self, memory: SimMemory, destination: HostBytes) -> None:
        destination[:] = UNDEFINED_BYTE
        np.copyto(destination, memory.data[: destination.size], where=memory.written[: destination.size])

    def copy(self, destination: SimMemory, source: SimMemory, nbytes: int) -> None:
        destination.fill_from(source, nbytes)

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    def load(self, source: str, target: Target) -> Code:
        """The source is only for people to read."""

    def kernel(self, code: Code, kernel: Kernel) -> BackendKernel:
        return SimKernel(kernel)
