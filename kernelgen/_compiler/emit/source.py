"""Prints a finished program: its helpers, then its kernels."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from kernelgen._compiler.emit.alignment import Alignment
from kernelgen._compiler.emit.dialect import Dialect, load_dialect
from kernelgen._compiler.emit.expressions import ExpressionPrinter
from kernelgen._compiler.emit.heading import heading
from kernelgen._compiler.emit.layout import DEEPEST, INDENT, WIDTH, wrapped
from kernelgen._compiler.emit.names import Names
from kernelgen._compiler.emit.outlines import borrowed_arrays, free_in
from kernelgen._compiler.emit.parts import operands, parts_to_name
from kernelgen._core.ir import make
from kernelgen._core.ir.artifact import Variant
from kernelgen._core.ir.expr import (
    Address,
    Buffer,
    Expr,
    Extern,
    HelperCall,
    HelperFunction,
    Load,
    Op,
    Var,
    int_value,
    is_op,
)
from kernelgen._core.ir.instructions import Instruction
from kernelgen._core.ir.naming import index_names, name_for
from kernelgen._core.ir.program import BLOCK_TAGS, GRID_TAGS, Kernel, Program
from kernelgen._core.ir.signature import parameter_bytes, shader_bindings
from kernelgen._core.ir.stmt import (
    Allocate,
    Atomic,
    Barrier,
    Body,
    Evaluate,
    For,
    If,
    Let,
    Prefetch,
    Single,
    Stmt,
    Store,
    Team,
    While,
    is_parallel,
)
from kernelgen._core.ir.walk import (
    allocations,
    expressions,
    loads,
    mentions,
    postorder,
    statements,
    synchronizes,
    variables,
    written_buffers,
)
from kernelgen._core.target.capabilities import Capabilities

# A kernel with fewer vector accesses than this is compiled in no time.
_OUTLINED_ACCESSES = 6


def emit(program: Program, dialect: str, capabilities: Capabilities) -> Variant:
    used = [expr for kernel in program.kernels for expr in expressions(kernel.body)]
    # The names that users' own C may define or call are not ours to give.
    foreign = [node.name for node in postorder(used) if isinstance(node, Extern)]
    foreign += [word for text in program.imports for word in re.findall(r"(\w+)\s*\(", text)]
    printer = _Printer(load_dialect(dialect, capabilities), capabilities, program.imports, foreign)
    printer.helpers(used)
    kernels = tuple(map(printer.kernel, program.kernels))
    return Variant(replace(program, kernels=kernels), printer.source())


class _Printer:
    def __init__(
        self, dialect: Dialect, capabilities: Capabilities, imports: Sequence[str], foreign: list[str]
    ) -> None:
        self._dialect, self._capabilities = dialect, capabilities
        self._names = Names(dialect, foreign)
        # Without vector arithmetic every vector is aligned, and a processor does not mind.
        is_asked = capabilities.is_gpu and capabilities.has_vector_arithmetic
        self._proofs = Alignment(capabilities.vector_bytes) if is_asked else None
        self._expr = ExpressionPrinter(dialect, self._names, imports, self._proofs)
        self._imports = [dialect.imported(text) for text in imports]
        self._definitions: list[str] = []
        self._indent = INDENT
        # The widest vector, in bytes, through which each buffer of the current kernel is accessed.
        self._alignments: dict[Buffer, int] = {}
        self._streamed: set[Buffer] = set()
        self._is_in_team = False
        self._labels: Mapping[Expr, str] = {}
        # On a host: names for the current kernel's functions, and the arrays that are their parameters.
        self._function_names: Iterator[str] = iter(())
        self._borrowed: Collection[Buffer] = ()

    def source(self) -> str:
        """The user's own text is not ours to wrap."""
        ours = self._dialect.source(self._expr.uses, ["\0"] * bool(self._imports) + self._definitions)
        return wrapped(ours).replace("\0", "\n\n".join(self._imports))

    def helpers(self, callers: list[Expr]) -> None:
        """Defines the functions that the expressions call, each after those that it calls."""
        for node in postorder(callers):
            if isinstance(node, HelperCall) and node.function not in self._names:
                self.helpers([*expressions(node.function.body), node.function.result])
                self._helper(node.function)

    def _helper(self, function: HelperFunction) -> None:
        name = self._names.declare(function, function.name, is_ours=True)
        with self._names.scope():
            params = [self._scalar_parameter(param) for param in function.params]
            body = self._statements(function.body)
            self._expr.forget()
            *parts, _ = self._fitted(operands(function.result), lambda: f"return {self._expr(function.result)};")
            body, result = body + parts, self._expr(function.result)
        self._definitions.append(self._dialect.function(function.result.dtype, name, params, body, result))

    def kernel(self, kernel: Kernel) -> Kernel:
        """Defines the kernel, and gives it the name that it has in source."""
        dialect, name = self._dialect, self._names.declare(kernel, kernel.name)
        used, first = expressions(kernel.body), len(self._definitions)
        stores = [Load(stmt.buffer, stmt.indices) for stmt in statements(kernel.body) if isinstance(stmt, Store)]
        vectors = sorted((a for a in (*loads(*used), *stores) if a.dtype.lanes > 1), key=lambda a: a.dtype.itemsize)
        widest, self._labels = self._capabilities.vector_bytes, kernel.labels
        self._alignments = {access.buffer: min(access.dtype.itemsize, widest) for access in vectors}
        addresses = [arg for call in used if isinstance(call, Instruction) for arg in call.args]
        self._alignments |= {a.buffer: 16 for a in addresses if isinstance(a, Address) and a.buffer.scope == "shared"}
        stored = {store.buffer for store in stores if kernel.streams_stores and store.buffer.scope == "global"}
        self._streamed = stored - {load.buffer for load in loads(*used)}
        is_outlined = len(vectors) >= _OUTLINED_ACCESSES and self._is_one_task(kernel)
        task = self._names.declare((kernel, "task"), f"{name}_task") if is_outlined else None
        self._function_names = (f"{name}__part{number}" for number in itertools.count(1))
        with self._names.scope():
            params = self._parameters([binding.param for binding in kernel.bindings], kernel.body)
            # Some dialects declare shared memory only at the top of a kernel.
            shared = [a.buffer for a in allocations(kernel.body) if a.buffer.scope == "shared" and not a.offset]
            arrays = [self._array(buffer) for buffer in shared if not buffer.is_dynamic]
            resizable = [(b.dtype, self._names.declare(b, b.name)) for b in shared if b.is_dynamic]
            needed, positions = set(variables(*used)), {}
            for axis in kernel.axes:
                if axis.var in needed:
                    tags = GRID_TAGS if axis.tag in GRID_TAGS else BLOCK_TAGS
                    text = dialect.launch_index(tags is GRID_TAGS, tags.index(axis.tag))
                    positions[axis.var] = dialect.cast(axis.var.dtype, text) if dialect.casts_are_calls else text
            if task:
                body = self._outlined(task, kernel, params, positions)
            elif not self._capabilities.has_blocks and borrowed_arrays(kernel.body)[0]:
                function, given = self._host_function(kernel.body)
                body = [dialect.statement(dialect.call(function, [dialect.addresses(given)]))]
            else:
                body = [*(self._let(var, value) for var, value in positions.items()), *self._statements(kernel.body)]
        block = [int_value(extent) for extent in kernel.block]
        is_dynamic = kernel.dynamic_shared_bytes is not make.ZERO
        is_pipelined = any(allocation.buffer.stages > 1 for allocation in allocations(kernel.body))
        known = None if None in block else block
        if self._capabilities.has_pointers:
            self._definitions.append(dialect.kernel(name, params, known, is_dynamic, is_pipelined, arrays + body))
        else:
            buffers, scalars, _ = shader_bindings(kernel)
            declared = params[: len(buffers)], params[len(buffers) :][: len(scalars)], parameter_bytes(scalars)
            self._definitions.append(dialect.shader(name, *declared, known, arrays, resizable, body))
        self._definitions[first] = f"{heading(kernel, self._capabilities)}\n{self._definitions[first]}"
        return replace(kernel, name=name)

    def _is_one_task(self, kernel: Kernel) -> bool:
        """Whether a CPU's driver runs each block as a plain function."""
        is_alone = all(extent is make.ONE for extent in kernel.block) and not synchronizes(kernel.body)
        is_private = all(allocation.buffer.scope == "local" for allocation in allocations(kernel.body))
        return self._capabilities.has_blocks and not self._capabilities.is_gpu and is_alone and is_private

    def _outlined(self, name: str, kernel: Kernel, params: list[str], positions: dict[Var, str]) -> list[str]:
        """Defines the body as a function, and gives the call. PoCL compiles what is in a kernel itself three times."""
        params = [*params, *map(self._scalar_parameter, positions)]
        self._definitions.append(self._dialect.task(name, params, self._statements(kernel.body)))
        args = [*(self._names[binding.param] for binding in kernel.bindings), *positions.values()]
        return [f"{self._dialect.call(name, args)};"]

    def _host_function(self, body: Body, loop: For | None = None) -> tuple[str, list[str]]:
        """Defines a function for a kernel's body, or for a piece of a loop. Gives its name, and what to pass it."""
        name, names = next(self._function_names), self._names
        given = [item for item in free_in(body) if not (loop and item is loop.var)]
        offsets, nbytes = borrowed_arrays(body)
        self._expr.uses.has_borrowed_arrays |= bool(offsets)
        # A variable that is only read is passed by value, and one that is written by its address.
        cells = {item for item in given if isinstance(item, Buffer) and not item.shape}
        written = cells.intersection(written_buffers(body))
        types = [item.dtype if isinstance(item, Var) or item in cells - written else None for item in given]
        addresses = [f"&{names[item]}" if isinstance(item, Var) or item in cells else names[item] for item in given]
        outer, self._borrowed, self._indent = (self._borrowed, self._indent), offsets, INDENT
        with names.scope():
            params = self._parameters([*given, *offsets], body, by_value=cells - written)
            with names.respelled({cell: f"(*{names[cell]})" for cell in written}):
                if loop:
                    first, last = Var("first", loop.var.dtype), Var("last", loop.var.dtype)
                    params += map(self._scalar_parameter, (first, last))
                    body = (replace(loop, start=first, stop=last, kind="serial"),)
                lines = self._statements(body)
        self._borrowed, self._indent = outer
        self._definitions.append(
            self._dialect.outline(name, params, lines, types, list(offsets.values()), nbytes, loop is not None)
        )
        return name, addresses

    def _parameters(self, items: Sequence[Buffer | Var], body: Body, by_value: Collection[Buffer] = ()) -> list[str]:
        """What has a name already keeps it."""
        # An external function may take a pointer that is not const even to read through it.
        calls = [expr for expr in expressions(body) if not isinstance(expr, Instruction)]
        lent = [node.buffer for node in postorder(calls) if isinstance(node, Address)]
        written = {*written_buffers(body), *lent}
        # What other threads write before a barrier must not be promised to be this thread's alone.
        is_exchanged = any(
            isinstance(stmt, Atomic) or (isinstance(stmt, Barrier) and stmt.covers_global) for stmt in statements(body)
        )
        params = []
        for item in items:
            name = self._names[item] if item in self._names else self._names.declare(item, item.name)
            if isinstance(item, Var) or item in by_value:
                params.append(str(self._dialect.scalar_parameter(item.dtype, name)))
            else:
                self._expr.uses.types[item.dtype] = None
                is_exclusive = not (item in written and is_exchanged)
                params.append(self._dialect.buffer_parameter(item.dtype, name, item in written, is_exclusive))
        return params

    def _scalar_parameter(self, var: Var) -> str:
        return str(self._dialect.scalar_parameter(var.dtype, self._names.declare(var, var.name)))

    def _let(self, var: Var, value: str) -> str:
        return str(self._dialect.let(var.dtype, self._names.declare(var, var.name), value))

    def _array(self, buffer: Buffer) -> str:
        self._expr.uses.types[buffer.dtype] = None
        size, name = max(1, int_value(buffer.shape[0]) or 0), self._names.declare(buffer, buffer.name)
        return str(self._dialect.array(buffer.dtype, name, size, buffer.scope, self._alignments.get(buffer)))

    def _block(self, body: Body) -> list[str]:
        self._indent += INDENT
        with self._names.scope():
            lines = self._statements(body)
        self._indent -= INDENT
        self._expr.forget()
        return lines

    def _fitted(self, roots: Sequence[Expr], spell: Callable[[], str], *around: Expr) -> list[str]:
        """A statement, after variables for the operands that make it too wide. Those `around` them name indices."""
        line, room, lines = spell(), WIDTH - min(self._indent, DEEPEST), list[str]()
        if len(line) <= room:
            return [line]
        indices = index_names([*around, *postorder(roots)])
        for part in parts_to_name(line, room, roots, self._expr):
            # A shader's variables hold narrow values in another type than its arrays do.
            if self._capabilities.has_pointers or part.dtype.bits >= 32:
                variable = Var(self._labels.get(part) or indices.get(part) or name_for(part), part.dtype)
                lines += self._definition(variable, part, self._dialect.let)
                self._expr.rename(part, self._names[variable])
        return [*lines, spell() if lines else line]

    def _statements(self, body: Body) -> list[str]:
        lines, pending = list[str](), list(reversed(body))
        while pending:
            self._expr.forget()
            match stmt := pending.pop():
                case Allocate():
                    lines += self._declaration(stmt, pending)
                case Let():
                    if self._proofs:
                        self._proofs.define(stmt.var, stmt.value)
                    lines += self._definition(stmt.var, stmt.value, self._dialect.let)
                case Store():
                    lines += self._store(stmt)
                case Evaluate():
                    lines += self._fitted([stmt.expr], functools.partial(self._evaluation, stmt.expr))
                case If() if not stmt.condition.has_branch:
                    spell = functools.partial(self._test, stmt.condition)
                    lines += [*self._fitted(operands(stmt.condition), spell)[:-1], self._statement(stmt)]
                case _:
                    lines.append(self._statement(stmt))
        return lines

    def _test(self, condition: Expr) -> str:
        return f"if ({self._expr(condition)}) {{"

    def _evaluation(self, call: Expr) -> str:
        return str(self._dialect.statement(self._expr(call)))

    def _declaration(self, stmt: Allocate, pending: list[Stmt]) -> list[str]:
        """A variable takes its first value from the next statement, if that sets it."""
        dialect, buffer, first = self._dialect, stmt.buffer, pending[-1] if pending else None
        if stmt.offset:
            name = self._names.declare(buffer, buffer.name)
            return [dialect.dynamic_array(buffer.dtype, name, self._expr.bound(stmt.offset))]
        if buffer.shape:
            return [self._array(buffer)] if buffer.scope == "local" and buffer not in self._borrowed else []
        if isinstance(first, Store) and first.buffer is buffer and not mentions(first.value, {Load(buffer, ())}):
            pending.pop()
            return self._definition(buffer, first.value, dialect.variable)
        return [dialect.variable(buffer.dtype, self._names.declare(buffer, buffer.name), None)]

    def _definition(self, item: Var | Buffer, value: Expr, spell: Callable[..., str]) -> list[str]:
        *parts, _ = self._fitted(operands(value), lambda: spell(item.dtype, item.name, self._expr(value)), value)
        return [*parts, spell(item.dtype, self._names.declare(item, item.name), self._expr(value))]

    def _statement(self, stmt: Stmt) -> str:
        match stmt:
            case For() if is_parallel(stmt):
                self._expr.uses.parallel_loops[kind := (stmt.kind == "strided", self._is_in_team)] = None
                ends = self._expr.bound(stmt.start), self._expr.bound(stmt.stop)
                function = self._host_function(stmt.body, stmt)
                return str(self._dialect.parallel_loop(*function, *ends, *kind))
            case For():
                if self._proofs:
                    self._proofs.define(stmt.var, make.ONE)
                start, stop = self._expr.bound(stmt.start), self._expr.bound(stmt.stop)
                with self._names.scope():
                    name, body = self._names.declare(stmt.var, stmt.var.name), self._block(stmt.body)
                first, end = int_value(stmt.start), int_value(stmt.stop)
                iterations = None if first is None or end is None else max(end - first, 1)
                hint = self._dialect.loop_hint(stmt.kind, iterations, stop, self._is_in_team)
                return str(self._dialect.for_loop(stmt.var.dtype, name, start, stop, hint, body))
            case While():
                return str(self._dialect.while_loop(self._expr(stmt.condition), self._block(stmt.body)))
            case Team():
                self._is_in_team = True
                body, self._is_in_team = self._block(stmt.body), False
                return str(self._dialect.team(body))
            case Single():
                return str(self._dialect.single(self._block(stmt.body)))
            case Prefetch():
                return str(self._dialect.prefetch(self._expr(Address(stmt.buffer, stmt.indices, False))))
            case Atomic():
                return self._atomic(stmt)
            case If():
                cases, rest = [], list[Stmt]([stmt])
                while len(rest) == 1 and isinstance(case := rest[0], If):
                    cases.append((self._expr(case.condition), self._block(case.body)))
                    rest = list(case.otherwise)
                return str(self._dialect.branch(cases, self._block(tuple(rest))))
        assert isinstance(stmt, Barrier)
        return str(self._dialect.barrier(stmt.covers_global))

    def _atomic(self, stmt: Atomic) -> str:
        dialect, dtype = self._dialect, stmt.value.dtype
        address = self._expr(Address(stmt.buffer, stmt.indices, True))
        if dtype != stmt.buffer.dtype:
            address = dialect.pointer_cast(dtype, stmt.buffer.scope, address)
        self._expr.uses.atomics[dtype] = None
        values = [self._expr(value) for value in (stmt.expected, stmt.value) if value]
        call = dialect.atomic(stmt.operation, dtype, address, values)
        return self._let(stmt.result, call) if stmt.result else str(dialect.statement(call))

    def _store(self, store: Store) -> list[str]:
        target, value, operation = Load(store.buffer, store.indices), store.value, None
        if isinstance(value, Op) and is_op(value, "add", "sub", "mul") and value.args[0] is target:
            operation, value = value.name, value.args[1]
        spell = functools.partial(self._assignment, target, value, operation)
        return self._fitted([*store.indices, *operands(value)], spell, target, value)

    def _assignment(self, target: Load, value: Expr, operation: str | None) -> str:
        buffer = target.buffer
        if not target.args or target.dtype.lanes == 1:
            return str(self._dialect.assign(self._expr.target(target), self._expr(value), operation))
        write = self._dialect.aligned_store if self._expr.is_aligned(target) else self._dialect.vector_store
        if buffer in self._streamed and target.dtype.itemsize in (16, 32, 64):
            self._expr.uses.streamed[target.dtype] = None
            address = self._expr(Address(buffer, target.args, True))
            return str(self._dialect.streaming_store(target.dtype, address, self._expr(value)))
        place = self._names[buffer], self._expr(target.args[0]), buffer.scope
        return str(write(target.dtype, *place, self._expr(value), operation))
