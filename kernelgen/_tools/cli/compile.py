"""`kernelgen compile`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from kernelgen._core.ir.expr import Buffer, Var, int_value
from kernelgen._core.ir.printer import format_expr
from kernelgen._core.ir.program import Program
from kernelgen._core.target.target import Target
from kernelgen._tools.cli import products
from kernelgen._tools.cli.files import output_path, suffix_of
from kernelgen._tools.cli.outcome import Report
from kernelgen._tools.cli.subjects import CommandLine


def execute(options: Namespace) -> Report:
    request = CommandLine.of(options, runs=False, log=options.log)
    output = None if options.output in (None, "-") else output_path(options.output, products.SUFFIXES, request.files)
    if output and (kind := products.KINDS.get(suffix_of(output))):
        request.default_target = Target(kind)
    subject = request.subject()
    if output:
        products.require_tools(output, request.target, options.cc)
    module = request.module(subject)
    programs = [module._model.interface] if module._model else [each.default.program for each in module._artifacts]
    functions = [{"name": program.name, "parameters": _parameters(program)} for program in programs]
    data = {"target": str(module._target), "functions": functions}
    if output is None:
        return Report(data | {"files": [], "source": module.get_source()}, module.get_source())
    files = products.write(module, output, options.cc)
    lines = [f"Wrote {' and '.join(files)}, for {module._target.kind}:"]
    lines += [f"  {each.name}({', '.join(map(_spelled, _parameters(each)))})" for each in programs]
    return Report(data | {"files": files}, "\n".join(lines))


def _parameters(program: Program) -> list[dict[str, Any]]:
    return [
        {"name": param.name, "dtype": str(param.dtype), "shape": _shape(param), "is_output": param in program.outputs}
        for param in program.params
    ]


def _shape(param: Buffer | Var) -> list[int | str] | None:
    if not isinstance(param, Buffer):
        return None
    return [format_expr(extent) if (fixed := int_value(extent)) is None else fixed for extent in param.shape]


def _spelled(param: dict[str, Any]) -> str:
    shape = "" if param["shape"] is None else f"[{', '.join(map(str, param['shape']))}]"
    return f"{'out ' if param['is_output'] else ''}{param['name']}: {param['dtype']}{shape}"
