"""The C statements that check one function's arguments and launch its kernels.

They do what `_runtime/arguments.py` and `_runtime/plan.py` do in Python, in the same order.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from kernelgen._compiler.export.contents import ExportedFunction
from kernelgen._compiler.export.text import literal
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.artifact import MAX_NARROW_INDEX
from kernelgen._core.ir.expr import Buffer, Const, Expr, Op, Var, is_op
from kernelgen._core.ir.operations import LIBRARY_FUNCTIONS
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.program import Kernel, Launch, Program, Repeat, ScalarPack, Step
from kernelgen._core.ir.walk import postorder, variables
from kernelgen.errors import CompileError
from kernelgen.templates.loader import macros


class Body:
    def __init__(self, function: ExportedFunction, number: int, scalars: Mapping[Var, str]) -> None:
        """`number` is the function's place in its library, and `scalars` are the names of its parameters."""
        self._function, self._number, self._scalars = function, number, scalars
        self._spell, self._spell_value = macros("launcher/steps"), macros("launcher/values")
        self._numbers = itertools.count()
        # The current block, and the names of the values that are in scope there.
        self.statements: list[str] = []
        self._names: dict[Expr, str] = {}
        self._slots: dict[object, int] = {}
        for param in function.program.params:
            if isinstance(param, Buffer):
                self._slot(param)

    @property
    def slot_count(self) -> int:
        return max(len(self._slots), 1)

    def write_refusal(self, message: str) -> None:
        self._refuse([message])

    def write_call(self) -> None:
        self._check_arguments(self._function.program)
        self._add(self._spell.begin())
        self._work()
        self._add(self._spell.succeed())

    def _work(self) -> None:
        self._in_each_variant(self._run)

    def _in_each_variant(self, run: Callable[[int], None]) -> None:
        if (largest_index := self._function.largest_index) is None:
            run(0)
        else:
            is_wide = self._value(make.op("gt", largest_index, MAX_NARROW_INDEX))
            self._add(self._spell.branch(is_wide, *(self._block(partial(run, variant)) for variant in (1, 0))))

    def _check_arguments(self, program: Program) -> None:
        for var, name in self._scalars.items():
            rounded = self._spell_value.rounded(var.dtype, name)
            self._names[var] = self._define(var, rounded) if var.dtype.is_small_float else name
        self._add(self._spell.check_arrays())
        for rule in program.sizes:
            size, offset, scale = self._fresh("size"), self._value(rule.offset), self._value(rule.scale)
            slot, name = self._slot(rule.buffer), literal(rule.var.name)
            self._add(self._spell.find_size(size, slot, rule.dimension, offset, scale, name))
            self._names[make.cast(rule.var, INDEX)] = size
        sources = {param: "as passed" for param in program.params if isinstance(param, Var)}
        sources |= {rule.var: f"from axis {rule.dimension} of {rule.buffer.name}" for rule in program.sizes}
        for buffer in program.params:
            if isinstance(buffer, Buffer) and buffer.shape:
                reasons: list[str | Expr] = []
                for var in variables(*buffer.shape):
                    value = var if var in self._scalars else make.cast(var, INDEX)
                    reasons += [f" {var.name} is ", value, f", {sources[var]}."]
                differs = self._spell.shape_differs(self._slot(buffer), list(map(self._value, buffer.shape)))
                self._add(self._spell.branch(differs, self._block(partial(self._refuse, reasons, continues=True))))
        for check in program.checks:
            self._when(make.op("not", check.condition), partial(self._refuse, check.message))

    def _refuse(self, message: Sequence[str | Expr], continues: bool = False) -> None:
        pieces = list(message)
        if not continues:
            opening = pieces.pop(0) if pieces and isinstance(pieces[0], str) else ""
            self._add(self._spell.say_text(literal(str(opening)), is_first=True))
        for piece in pieces:
            if isinstance(piece, str):
                self._add(self._spell.say_text(literal(piece)))
            else:
                self._add(self._spell.say_value(piece.dtype, self._value(piece)))
        self._add(self._spell.refuse())

    def _run(self, variant: int) -> None:
        self._reserve(self._function.variants[variant].variant.program.workspaces)
        self._run_steps(variant)

    def _reserve(self, workspaces: Iterable[Buffer]) -> None:
        for buffer in workspaces:
            extents = [make.index(buffer.dtype.itemsize), *(make.op("max", extent, 0) for extent in buffer.shape)]
            self._add(self._spell.reserve(self._slot(buffer), self._value(make.product(extents))))

    def _run_steps(self, variant: int) -> None:
        program = self._function.variants[variant].variant.program
        if faults := program.faults:
            self._add(self._spell.clear_faults(self._slot(faults), len(faults.messages)))
        self._steps(program.steps, program, variant)
        if faults:
            self._add(self._spell.check_faults(self._slot(faults), list(map(literal, faults.messages))))

    def _steps(self, steps: Iterable[Step], program: Program, variant: int) -> None:
        for step in steps:
            if isinstance(step, Launch):
                kernel = program.kernels[step.kernel]
                self._when(kernel.condition, partial(self._launch, kernel, variant, step.kernel))
            else:
                assert isinstance(step, Repeat)
                start, stop, counter = self._value(step.start), self._value(step.stop), self._fresh("step")
                body = self._block(partial(self._steps, step.steps, program, variant), {step.var: counter})
                self._add(self._spell.repeat(counter, start, stop, body))

    def _launch(self, kernel: Kernel, variant: int, position: int) -> None:
        arguments = []
        for binding in kernel.bindings:
            source, dtype = binding.source, binding.param.dtype
            if isinstance(source, Expr):
                arguments.append(self._spell.pass_scalar(dtype, self._value(source)))
                continue
            if isinstance(source, ScalarPack):
                self._add(self._spell.upload(self._slot(source), dtype, list(map(self._value, source.values))))
            arguments.append(self._memory(source))
        grid, block = (list(map(self._value, extents)) for extents in (kernel.grid, kernel.block))
        shared_bytes = self._value(kernel.dynamic_shared_bytes)
        self._add(self._spell.launch(self._number, variant, position, grid, block, shared_bytes, arguments))

    def _memory(self, owner: object) -> str:
        return str(self._spell.pass_memory(self._slot(owner)))

    def _when(self, condition: Expr, write: Callable[[], None]) -> None:
        if condition is make.TRUE:
            write()
        else:
            self._add(self._spell.branch(self._value(condition), self._block(write)))

    def _block(self, write: Callable[[], None], names: Mapping[Expr, str] | None = None) -> list[str]:
        outer = self.statements, self._names
        inner = self.statements = []
        self._names = {**self._names, **(names or {})}
        write()
        self.statements, self._names = outer
        return inner

    def _value(self, expr: Expr) -> str:
        """A name or a literal. Each operation gets a variable, so no expression is deep or repeated."""
        for node in postorder([expr], self._names.__contains__):
            if isinstance(node, Const):
                self._names[node] = self._spell_value.literal(node.value, node.dtype)
            elif isinstance(node, Var):  # a size, which is exact as an index and wraps as a value
                self._names[node] = self._define(node, self._names[make.cast(node, INDEX)])
            elif is_op(node, "cast") and node.dtype.is_index and node.args[0].dtype.kind == "int":
                self._names[node] = self._names[node.args[0]]
            else:
                self._names[node] = self._define(node, self._operation(node))
        return self._names[expr]

    def _operation(self, node: Expr) -> str:
        if isinstance(node, Op) and node.dtype.lanes == 1:
            args, is_in_library = [self._names[arg] for arg in node.args], node.name in LIBRARY_FUNCTIONS
            if spelled := self._spell_value.operation(node.name, node.dtype, node.args[0].dtype, args, is_in_library):
                return str(spelled)
        raise CompileError(
            f"{self._function.program.name} cannot be exported: a launch depends on {format_expr(node)}, "
            "which the C launcher cannot compute. Pass that value as an argument."
        )

    def _define(self, node: Expr, value: str) -> str:
        name = self._fresh("value")
        self._add(self._spell_value.define(node.dtype, name, value))
        return name

    def _fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def _slot(self, owner: object) -> int:
        return self._slots.setdefault(owner, len(self._slots))

    def _add(self, statement: str) -> None:
        self.statements.append(statement)
