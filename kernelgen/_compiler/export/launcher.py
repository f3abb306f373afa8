"""The header of an exported library, and the C source of its host code."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelgen._compiler.export import text
from kernelgen._compiler.export.contents import Contents, ExportedFunction, ExportedVariant
from kernelgen._compiler.export.weights import ALIGNMENT, weight_spans
from kernelgen._compiler.host import LAUNCHERS, print_hosts
from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir.expr import Buffer, Expr
from kernelgen._core.ir.model import Model, Offloaded
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.program import Kernel, Program
from kernelgen._core.ir.walk import synchronizes
from kernelgen._runtime.calls import arguments
from kernelgen._runtime.calls.host_program import HostProgram, Message, as_model, lower_host
from kernelgen._runtime.calls.in_c import is_worth_compiling, symbol_of
from kernelgen._runtime.calls.in_python import PythonProgram
from kernelgen._runtime.devices.limits import static_bytes
from kernelgen.templates.loader import render

# C programs are compiled against this order, so it may only grow at its end.
_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128"
_OWN_FUNCTIONS = ("error", "open", "allocate", "free", "copy")


class Launcher(NamedTuple):
    header: str
    source: str


def symbol_prefix(path: Path) -> str:
    """`libnorm.so` and `norm.so` both give `norm`."""
    name = text.identifier(path.stem.removeprefix("lib"))
    # The launcher's own names start with "kg_".
    return name if name[:1].isalpha() and name.lower().partition("_")[0] != "kg" else f"lib{name}"


def make_launcher(contents: Contents, prefix: str, weights_file: Path) -> Launcher:
    assert contents.processor is not None
    kind, tables, weights = LAUNCHERS[contents.target.kind.device_kind], _Tables(), None
    if model := contents.model:
        # Its functions have no symbols, and only `run` launches their kernels.
        functions = [tables.entry(model, contents.functions, f"{prefix}_run")]
        # The assembler reads a literal that is inside one of C's.
        weights = {
            "file": text.literal(text.literal(bytes(weights_file))),
            "alignment": ALIGNMENT,
            "spans": weight_spans(model),
        }
    else:
        symbols = _symbols(prefix, [function.program.name for function in contents.functions])
        pairs = zip(contents.functions, symbols, strict=True)
        functions = [tables.entry(as_model(function.program), [function], symbol) for function, symbol in pairs]
    # `load_module` uses the machine code of a library for the processor, so it needs no compiler for the launches.
    compiled = [(n, host) for n, host in enumerate(tables.programs) if kind == "c" and is_worth_compiling(host)]
    values = {
        "prefix": prefix,
        "kind": kind,
        "arch": contents.target.arch,
        "dtypes": list(map(parse_dtype, _DTYPES.split())),
        "functions": functions,
        "hosts": tables.rows,
        "texts": dict(tables.texts.values()),
        "for_python": {symbol_of(PythonProgram(host, "cpu")): number for number, host in compiled},
        "weights": weights,
        **print_hosts(tables.programs, binds=True),
        **contents.processor._asdict(),
    }
    return Launcher(render("launcher/header", **values), render("launcher/main", **values))


def _symbols(prefix: str, names: list[str]) -> Iterator[str]:
    """A name that C can spell is kept. Any other gives way, by taking a number."""
    kept = {name for name in names if name and name == text.identifier(name)}.difference(_OWN_FUNCTIONS)
    taken = {*kept, *_OWN_FUNCTIONS}
    for name in names:
        stem = chosen = text.identifier(name) or "function"
        numbers = itertools.count(2)
        while name not in kept and chosen in taken:
            chosen = f"{stem}_{next(numbers)}"
        taken.add(chosen)
        yield f"{prefix}_{chosen}"


class _Tables:
    """The host's programs of one library, and what the launcher must know of each."""

    def __init__(self) -> None:
        self.programs: list[HostProgram] = []
        self.rows: list[dict[str, Any]] = []
        # The code that a driver loads: its name, and its literals.
        self.texts: dict[ExportedVariant, tuple[str, list[str]]] = {}

    def entry(self, model: Model, functions: Sequence[ExportedFunction], symbol: str) -> dict[str, Any]:
        program, largest = model.interface, [function.largest_index for function in functions]
        widths = [([function.variants[0] for function in functions], largest)]
        if any(largest):
            widths.append(([function.variants[-1] for function in functions], []))
        hosts = [lower_host(model, [each.variant.program for each in chosen], bounds) for chosen, bounds in widths]
        refusal = _why_not_from_c(program, hosts[0])
        return {
            "title": text.comment(program.name),
            "symbol": symbol,
            "parameters": [_parameter(program, position) for position in range(len(program.params))],
            "refusal": refusal and text.literal(refusal),
            "hosts": [self._add(host, chosen) for host, (chosen, _) in zip(hosts, widths, strict=True) if not refusal],
            "words": max(len(host.slots) + len(host.fixed) for host in hosts),
        }

    def _add(self, host: HostProgram, variants: Sequence[ExportedVariant]) -> int:
        row = {
            "kernels": [self._kernel(kernel, variants[function]) for function, kernel in host.kernels],
            "refusals": list(map(_refusal, host.refusals)),
            "faults": [list(map(text.literal, faults.messages)) for faults in host.faults],
        }
        self.programs.append(host)
        self.rows.append(row)
        return len(self.rows) - 1

    def _kernel(self, kernel: Kernel, exported: ExportedVariant) -> dict[str, Any]:
        if not exported.entry_prefix and exported not in self.texts:
            code = exported.binary or exported.variant.source.encode()
            self.texts[exported] = f"kg_code_{len(self.texts)}", text.literal_lines(code)
        return {
            "name": kernel.name,
            "entry": exported.entry_prefix and exported.entry_prefix + kernel.name,
            "code": exported.entry_prefix or self.texts[exported][0],
            "static_shared_bytes": static_bytes(kernel, "shared"),
            "local_bytes": static_bytes(kernel, "local"),
            "has_barriers": synchronizes(kernel.body),
        }


def _why_not_from_c(program: Program, host: HostProgram) -> str | None:
    for step, _ in host.python_steps:
        if isinstance(step, Offloaded):
            need = f"offloads to {step.library} through a plug-in"
        else:
            need = f"calls the Python function {step.name!r}"
        return (
            f"{program.name} {need}, so it cannot run from C. Load the library in Python, with kg.runtime.load_module."
        )
    return None


def _refusal(message: Message) -> str:
    """As `kg_refuse` reads it."""

    def spelled(piece: str | Expr) -> str:
        if isinstance(piece, str):
            return piece.replace("%", "%%")
        return "%f" if piece.dtype.is_float else {"bool": "%b", "uint": "%u"}.get(piece.dtype.kind, "%i")

    return text.literal("".join(map(spelled, message)))


def _parameter(program: Program, position: int) -> dict[str, Any]:
    param = program.params[position]
    is_array, is_written = isinstance(param, Buffer), param in program.outputs
    shape = list(map(format_expr, param.shape)) if isinstance(param, Buffer) else []
    description = f"{param.name}: {param.dtype}" + f"[{', '.join(shape)}]" * is_array + ", written" * is_written
    return {
        "position": position,
        "variable": f"argument{position + 1}",
        "description": text.comment(description),
        "label": text.literal(arguments.label(program, position)),
        "mention": text.literal(arguments.mention(program, position)),
        "dtype": param.dtype,
        "rank": len(shape),
        "is_array": is_array,
        "is_written": is_written,
    }
