"""Lowers a scan to a loop on the host, around the kernels of one step.

The state, the init and the update all live in the scan's own output. Any other stage of the step
keeps only the rows that the step needs.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from kernelgen._compiler.lower.kernel import lower_kernel
from kernelgen._compiler.lower.placement import Site
from kernelgen._compiler.lower.steps import HostLoop, Work
from kernelgen._core.arith.facts import Facts
from kernelgen._core.arith.region import Window
from kernelgen._core.arith.simplify import guarded
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load, Var
from kernelgen._core.ir.program import Kernel
from kernelgen._core.ir.stmt import For, Store, is_parallel
from kernelgen._core.ir.walk import relocate, statements, substitute_in
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen.errors import DefinitionError, ScheduleError


class ScanLowering:
    """`roots` are the kernels that the scan lowers, because they are its init or run in each step."""

    def __init__(self, op: Recurrence, roots: Sequence[Site], arguments: Collection[Buffer]) -> None:
        self._op = op
        sites = sorted((site for root in roots for site in root.members), key=lambda site: site.position)
        try:
            timings = op.cell([site.definition for site in sites])
        except DefinitionError as error:  # the definition passed when the schedule was made
            raise ScheduleError(f"{error}\n  Call cache_write before the time axis is split or fused.") from None
        self._timings = {root: timings[root.definition] for root in roots if root.definition in timings}
        self._step = Var(op.time.name, INDEX, is_from_host=True)
        for site in sites:  # a region may overhang the rows of this step, which are all that exist
            if site.parent and (timing := timings.get(site.definition)):
                row = make.op(
                    "sub", site.definition.axes[timing.dimension].var, make.op("add", self._step, timing.first)
                )
                site.definition = site.definition.only_where(
                    make.in_range(row, make.index(timing.last - timing.first + 1))
                )
        self._results: dict[Buffer, Buffer] = {}
        for state, update, output in zip(op.states, op.updates, op.outputs, strict=True):
            self._results[state] = output
            self._results.setdefault(update, output)
        stepped = [output for root in self._timings for output in root.definition.outputs]
        if exposed := next((buffer for buffer in (*stepped, *self._results) if buffer in arguments), None):
            rule = f"{exposed.name} exists only inside the steps of {op.name}, so it cannot be an argument."
            raise DefinitionError(op.origin.explain(rule, f"Pass {op.name} itself."))
        # An init that nothing else reads is computed straight into the output.
        self._inits = [
            root
            for root in roots
            if not root.consumers
            and all(op.inits.count(b) == 1 and b not in arguments for b in root.definition.outputs)
            and root.opaque_readers == 1
        ]
        self.roots = [*self._inits, *self._timings]

    def lower(self, facts: Facts) -> list[Work]:
        op, time = self._op, self._op.time
        outputs = dict(zip(op.inits, op.outputs, strict=True))
        has_rows = make.op("le", time.start, time.stop)
        starts = [
            self._moved(lower_kernel(root, facts), {b: outputs[b] for b in root.definition.outputs}, {})
            for root in self._inits
        ]
        direct = {buffer for root in self._inits for buffer in root.definition.outputs}
        starts += [
            self._copy(init, output) for init, output in zip(op.inits, op.outputs, strict=True) if init not in direct
        ]
        starts = [replace(kernel, condition=make.op("and", has_rows, kernel.condition)) for kernel in starts]

        running = make.op("and", make.op("ge", self._step, time.start), make.op("lt", self._step, time.stop))
        moved, windows = dict(self._results), {}
        for root, timing in self._timings.items():
            rows, dimension = make.index(timing.last - timing.first + 1), timing.dimension
            root.rows = Window(range(dimension, dimension + 1), make.op("add", self._step, timing.first), 1, rows)
            for buffer in root.definition.outputs:
                if buffer not in moved:
                    shape = (*buffer.shape[:dimension], rows, *buffer.shape[dimension + 1 :])
                    moved[buffer], windows[buffer] = Buffer(buffer.name, buffer.dtype, shape), root.rows
        kernels = [self._moved(lower_kernel(root, facts.assume(running)), moved, windows) for root in self._timings]
        if any(kernel.axes or any(map(is_parallel, statements(kernel.body))) for kernel in kernels):
            each_step = [replace(kernel, condition=make.op("and", running, kernel.condition)) for kernel in kernels]
            return [*starts, HostLoop(self._step, time.start, time.stop, each_step)]
        # One thread runs every step anyway, so one launch will do.
        step = Var(time.name, INDEX)
        body = substitute_in(
            tuple(s for kernel in kernels for s in guarded(kernel.condition, kernel.body)), {self._step: step}
        )
        loop = For(step, time.start, time.stop, body, "serial", op.origin)
        formulas = tuple(formula for kernel in kernels for formula in kernel.summary)
        return [*starts, Kernel("", (), (), (loop,), op.origin, summary=formulas)]

    def _moved(self, kernel: Kernel, moved: dict[Buffer, Buffer], windows: dict[Buffer, Window]) -> Kernel:
        def address(buffer: Buffer, indices: Sequence[Expr]) -> list[Expr]:
            rows = windows.get(buffer)
            return [make.op("sub", i, rows.base) if rows and d in rows.dimensions else i for d, i in enumerate(indices)]

        return replace(kernel, body=relocate(kernel.body, moved, address))

    def _copy(self, init: Buffer, output: Buffer) -> Kernel:
        origin, element, size = self._op.origin, Var("element", INDEX), make.product(init.shape)
        indices = tuple(make.unflatten(element, init.shape))
        copy = For(element, make.ZERO, size, (Store(output, indices, Load(init, indices), origin),), "parallel", origin)
        return Kernel("", (), (), (copy,), origin)
