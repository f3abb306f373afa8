"""The header of an exported library, and the C source of its host code."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelgen._compiler.export import text
from kernelgen._compiler.export.contents import Contents, ExportedFunction, ExportedVariant
from kernelgen._compiler.export.launcher_body import Body
from kernelgen._compiler.export.model_body import ModelBody, entry_of
from kernelgen._compiler.export.weights import ALIGNMENT, weight_spans
from kernelgen._core.dtype import parse_dtype
from kernelgen._core.ir.expr import Buffer, Var
from kernelgen._core.ir.make import ZERO
from kernelgen._core.ir.model import Model, Offloaded
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.program import HostCall, Program, nested_steps
from kernelgen._core.ir.walk import synchronizes
from kernelgen._runtime.calls import arguments
from kernelgen._runtime.devices.limits import static_bytes
from kernelgen.templates.loader import render

# The launcher's template for each kind of device that has one.
LAUNCHERS = {"cpu": "c", "opencl": "opencl", "cuda": "cuda"}
# C programs are compiled against this order, so it may only grow at its end.
_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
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
    symbols = _symbols(prefix, [function.program.name for function in contents.functions])
    weights = None
    if model := contents.model:
        functions = _model_functions(model, contents.functions, prefix)
        # The assembler reads a literal that is inside one of C's.
        weights = {
            "file": text.literal(text.literal(bytes(weights_file))),
            "alignment": ALIGNMENT,
            "spans": weight_spans(model),
        }
    else:
        functions = list(map(_function, contents.functions, itertools.count(), symbols))
    values = {
        "prefix": prefix,
        "kind": LAUNCHERS[contents.target.kind.device_kind],
        "arch": contents.target.arch,
        "dtypes": list(map(parse_dtype, _DTYPES.split())),
        "functions": functions,
        "weights": weights,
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


def _function(function: ExportedFunction, number: int, symbol: str) -> dict[str, Any]:
    program = function.program
    parameters = [_parameter(program, position) for position in range(len(program.params))]
    scalars = {
        var: each["variable"] for var, each in zip(program.params, parameters, strict=True) if isinstance(var, Var)
    }
    return _entry(function, symbol, Body(function, number, scalars), _python_calls(program))


def _model_functions(model: Model, functions: Sequence[ExportedFunction], prefix: str) -> list[dict[str, Any]]:
    """Its kernels have no symbols, and only `run` launches them."""
    needs = [f"offloads to {call.library} through a plug-in" for call in model.calls if isinstance(call, Offloaded)]
    needs += [need for function in functions for need in _python_calls(function.program)]
    inner = [
        {"title": text.comment(f.program.name), "symbol": None, "variants": [] if needs else map(_variant, f.variants)}
        for f in functions
    ]
    return [*inner, _entry(entry_of(model), f"{prefix}_run", ModelBody(model, functions), needs) | {"variants": []}]


def _python_calls(program: Program) -> list[str]:
    steps = nested_steps(program.steps)
    return [f"calls the Python function {step.name!r}" for step in steps if isinstance(step, HostCall)]


def _entry(function: ExportedFunction, symbol: str, body: Body, needs: Sequence[str]) -> dict[str, Any]:
    """`needs` are the things that it does through Python."""
    program = function.program
    if needs:
        body.write_refusal(
            f"{program.name} {needs[0]}, so it cannot run from C. "
            "Load the library in Python, with kg.runtime.load_module."
        )
    else:
        body.write_call()
    return {
        "title": text.comment(program.name),
        "symbol": symbol,
        "parameters": [_parameter(program, position) for position in range(len(program.params))],
        "variants": [] if needs else list(map(_variant, function.variants)),
        "calls_python": bool(needs),
        "body": body.statements,
        "slots": body.slot_count,
    }


def _parameter(program: Program, position: int) -> dict[str, Any]:
    param = program.params[position]
    is_array, is_written = isinstance(param, Buffer), param in program.outputs
    shape = list(map(format_expr, param.shape)) if isinstance(param, Buffer) else []
    description = f"{param.name}: {param.dtype}" + f"[{', '.join(shape)}]" * is_array + ", written" * is_written
    return {
        "variable": f"argument{position + 1}",
        "description": text.comment(description),
        "label": text.literal(arguments.label(program, position)),
        "mention": text.literal(arguments.mention(program, position)),
        "dtype": param.dtype,
        "rank": len(shape),
        "is_array": is_array,
        "is_written": is_written,
    }


def _variant(exported: ExportedVariant) -> dict[str, Any]:
    kernels = [
        {
            "name": kernel.name,
            "entry": exported.entry_prefix + kernel.name,
            "static_shared_bytes": static_bytes(kernel, "shared"),
            "local_bytes": static_bytes(kernel, "local"),
            "has_barriers": synchronizes(kernel.body),
            "has_dynamic_shared": kernel.dynamic_shared_bytes is not ZERO,
        }
        for kernel in exported.variant.program.kernels
    ]
    code = exported.binary or exported.variant.source.encode()
    return {"kernels": kernels, "text": None if exported.entry_prefix else text.literal_lines(code)}
