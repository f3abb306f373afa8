"""Prints what is computed, a stage at a time, in the notation of the loop nests."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from kernelgen._core.ir import make
from kernelgen._core.ir.expr import Buffer, Expr, Load
from kernelgen._core.ir.printer import ProgramPrinter
from kernelgen._language.tensor.axis import Axis
from kernelgen._language.tensor.control import Carried, Loop, Path, find_paths
from kernelgen._language.tensor.definition import Definition
from kernelgen._language.tensor.producers import Computed, Imperative, Producer
from kernelgen._language.tensor.recurrence import Recurrence
from kernelgen._language.tensor.tensor import Operation, producer_of, producers_behind
from kernelgen._language.tensor.update import Update


def format_definition(outputs: Sequence[Operation]) -> str:
    printer, stages = _DefinitionPrinter(), producers_behind(outputs)
    paths = find_paths(stages, [buffer for op in outputs for buffer in producer_of(op).outputs])
    first = [op for op in stages if not op.inputs and not paths[op] and not isinstance(op, Loop)]
    blocks = [[line for op in first for line in printer.stage(op)], *printer.blocks(paths, (), first)]
    return "\n\n".join(filter(None, map("\n".join, blocks)))


class _DefinitionPrinter(ProgramPrinter):
    def blocks(self, paths: Mapping[Producer, Path], path: Path, done: Collection[Producer] = ()) -> list[list[str]]:
        """The lines of each stage in one body."""
        own = [op for op in paths if paths[op] == path and op not in done and not isinstance(op, Carried)]
        self._names.update({var: self._name(var.source) for op in own for var in op.varyings if var.source})
        return [list(self._passes(op, paths) if isinstance(op, Loop) else self.stage(op)) for op in own]

    def _passes(self, loop: Loop, paths: Mapping[Producer, Path]) -> Iterator[str]:
        def assigned(left: Sequence[Buffer], right: Sequence[Buffer]) -> str:
            return " = ".join(", ".join(map(self._name, side)) for side in (left, right))

        self._start_statement()
        yield assigned(loop.states, loop.inits)
        passes = f"range({self._list([loop.start, loop.stop])})" if loop.stop else f"count({self._expr(loop.start)})"
        yield f"if {self._expr(loop.stop)}:" if loop.arm and loop.stop else f"for {self._name(loop.index)} in {passes}:"
        if loop.flag is not None:
            yield f"    if not {self._name(loop.states[loop.flag])}: break"
        yield from (f"    {line}" for block in self.blocks(paths, (*paths[loop], loop)) for line in block)
        yield from (f"    {assigned(loop.states, loop.nexts)}", assigned(loop.outputs, loop.states))

    def stage(self, op: Producer) -> Iterator[str]:
        place = str(op.origin)
        yield f"{', '.join(map(self._typed, op.outputs))}  # {place if place.isprintable() else repr(place)}"
        if isinstance(op, Computed):
            yield from self._compute(op.definition)
        elif isinstance(op, Recurrence):
            for output, *parts in zip(op.outputs, op.inits, op.updates, op.states, strict=True):
                init, update, state = map(self._name, parts)
                yield f"{self._name(output)} = scan(init={init}, update={update}, state={state})"
        elif isinstance(op, Update):
            yield from self._update(op)
        elif isinstance(op, Imperative):
            self._names.update({view: self._name(buffer) for view, buffer in op.views.items()})
            yield from self.body(op.code.body, 0)

    def _update(self, op: Update) -> Iterator[str]:
        self._start_statement()
        region, result = op.region, op.outputs[0]
        place, value = (
            self._expr(Load(result, region.indices)),
            self._expr(Load(op.patch, [a.var for a in region.axes])),
        )
        line = f"{place} = {op.combine}({place}, {value})" if op.combine else f"{place} = {value}"
        line += "" if region.where is make.TRUE else f" if {self._expr(region.where)}"
        yield from [*self._preamble, f"{self._name(result)} = {self._name(op.base)}, except that {line}"]
        self._preamble.clear()
        for axis in region.axes:
            self._forget(axis.var)

    def _compute(self, definition: Definition) -> Iterator[str]:
        self._start_statement()
        new = [axis.var for axis in definition.ranges if axis.var not in self._names]
        left = self._list(Load(output, [axis.var for axis in definition.axes]) for output in definition.outputs)
        right = self._list(definition.values)
        if reduction := definition.reduction:
            right = f"({right})" if len(definition.values) > 1 else right
            right += "".join(map(self._loop, reduction.axes, reduction.starts, reduction.extents))
            right += "" if reduction.where is make.TRUE else f" if {self._expr(reduction.where)}"
            right += f", init={self._list(reduction.init)}" if reduction.init else ""
            right = f"{reduction.combiner.name}({right})"
        yield from [*self._preamble, f"{left} = {right}"]
        self._preamble.clear()
        for var in new:
            self._forget(var)

    def _loop(self, axis: Axis, start: Expr, extent: Expr) -> str:
        bounds = [extent] if start is make.ZERO else [start, make.op("add", start, extent)]
        return f" for {self._name(axis.var)} in range({self._list(bounds)})"
