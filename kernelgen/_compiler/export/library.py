"""Compiles a module's kernels and its launcher, and writes the library, an object or the source."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from kernelgen._compiler.export.container import is_sealed
from kernelgen._compiler.export.contents import Contents, ExportedVariant, contents_of, seal, unseal
from kernelgen._compiler.export.launcher import make_launcher, symbol_prefix
from kernelgen._compiler.host import LAUNCHERS
from kernelgen._core.files import PathLike, path_of, read_file, write_file
from kernelgen._core.target import processors
from kernelgen._core.target.target import Target
from kernelgen._runtime.calls.module import Module
from kernelgen.backends import backend_for
from kernelgen.backends._tools import work_folder
from kernelgen.backends.cpu.compiler import COMMON_FLAGS, CCompiler, find_compiler
from kernelgen.backends.cpu.device import with_entry_points
from kernelgen.backends.cpu.features import Processor
from kernelgen.backends.cpu.flags import convention_flags
from kernelgen.errors import ArgumentError, CompileError
from kernelgen.templates.loader import macros, render

Options = str | Sequence[PathLike] | None

_LAUNCHER_FLAGS = (*COMMON_FLAGS, "-O1", "-ffp-contract=off")
_SYSTEM_LIBRARIES = ("-lm", "-ldl", "-pthread")


def export_library(module: Module, given: PathLike, cc: PathLike | None, options: Options) -> None:
    _export(module, path_of(given), cc, _words(options), is_linked=True)


def save(module: Module, given: PathLike, fmt: str, cc: PathLike | None) -> None:
    path = path_of(given)
    if (fmt or path.suffix.lstrip(".")) in ("o", "obj"):
        _export(module, path, cc, [], is_linked=False)
    else:
        _write_source(module, path, *contents_of(module))


def create_shared(
    output: PathLike, objects: PathLike | Sequence[PathLike], options: Options, cc: PathLike | None
) -> None:
    paths = list(map(path_of, [objects] if isinstance(objects, str | os.PathLike) else objects))
    stored = {path: read_file(path) for path in paths}
    saved = {path: unseal(data, path)[1] for path, data in stored.items() if is_sealed(data)}
    contents = _joined(saved) if saved else None
    compiler = _compiler_for(contents.target if contents else Target("c"), cc)
    with work_folder() as folder:
        inputs = [os.path.abspath(path) for path in paths]
        library = _link(compiler, folder, ["-fPIC", *inputs, *_words(options)], is_linked=True)
    write_file(path_of(output), seal(library, contents) if contents else library, is_executable=True)


def _write_source(module: Module, path: Path, contents: Contents, weights: bytes) -> None:
    write_file(path, seal(module.get_source().encode(errors="backslashreplace") + weights, contents))


def _export(module: Module, path: Path, cc: PathLike | None, options: list[str], is_linked: bool) -> None:
    target = module._target
    if target.kind.device_kind not in LAUNCHERS:
        contents, weights = contents_of(module)
        _write_source(module, path, _with_device_code(contents, ""), weights)
        return
    header, prefix, (contents, weights) = _header_path(path), symbol_prefix(path), contents_of(module)
    compiler = _compiler_for(target, cc)
    conventions = convention_flags(target)
    if target.kind.device_kind == "cpu":
        flags = compiler.kernel_flags(target)
        contents = replace(contents, processor=_needs(compiler, target, [*flags, *options]))
        # gcc can keep all but the entry points private, so that two variants may import the same function.
        flags += [*compiler.openmp_flags] + ["-fwhole-program"] * (not compiler.is_clang)
    else:
        contents, flags = replace(contents, processor=Processor(compiler.machine, ())), []
    contents = replace(_with_device_code(contents, prefix), is_linked=is_linked)
    variants = [each for function in contents.functions for each in function.variants if each.entry_prefix]
    with work_folder() as folder:
        (folder / "weights").write_bytes(weights)
        launcher = make_launcher(contents, prefix, folder / "weights")
        units = [(launcher.source, [*_LAUNCHER_FLAGS, *conventions])]
        lender = f"kg__{prefix}_lent"
        units += [(with_entry_points(each.variant, each.entry_prefix, lender), flags) for each in variants]
        if any(lender in source for source, _ in units):
            units.append((render("support/c_threads", name=lender, is_public=False), [*_LAUNCHER_FLAGS, *conventions]))

        def compile_unit(number: int) -> str:
            (source, unit_flags), file = units[number], folder / f"unit{number}.c"
            file.write_text(source, encoding="utf-8")
            compiler.run(*unit_flags, *options, "-c", str(file), "-o", f"{file}.o")
            return f"{file}.o"

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_unit, range(len(units))))
        body = _link(compiler, folder, [*conventions, *objects, *options], is_linked)
    write_file(path, seal(body, contents), is_executable=is_linked)
    write_file(header, launcher.header.encode())


def _with_device_code(contents: Contents, prefix: str) -> Contents:
    target = contents.target

    def complete(exported: ExportedVariant, entry_prefix: str) -> ExportedVariant:
        if target.kind.device_kind == "cpu":
            return replace(exported, entry_prefix=entry_prefix)
        if backend_for(target).compiles_ahead:
            return replace(exported, binary=backend_for(target).compile(exported.variant.source, target))
        return exported

    functions = [
        replace(f, variants=tuple(complete(v, f"kg__{prefix}_{i}_{j}_") for j, v in enumerate(f.variants)))
        for i, f in enumerate(contents.functions)
    ]
    return replace(contents, functions=tuple(functions))


def _link(compiler: CCompiler, folder: Path, words: Sequence[str], is_linked: bool) -> bytes:
    # A library that has no parallel loop then does not need OpenMP's runtime.
    trim = ["-Wl,--as-needed"] * ("linux" in compiler.triple)
    before = ["-shared", *trim] if is_linked else ["-r", "-nostdlib"]
    after = [*compiler.openmp_flags, *_SYSTEM_LIBRARIES] if is_linked else []
    compiler.run(*before, *words, *after, "-o", str(folder / "linked"))
    return (folder / "linked").read_bytes()


def _compiler_for(target: Target, cc: PathLike | None) -> CCompiler:
    """A device's launcher is for the processor that `-mtriple` or the host target names, else the compiler's."""
    triple = target.attrs.get("mtriple") or (target.host and target.host.attrs.get("mtriple"))
    machine = processors.machine_of({"mtriple": triple})
    if cc is None and machine != processors.host_machine():
        cc = next(filter(shutil.which, (f"{triple}-gcc", f"{machine}-linux-gnu-gcc")), None)
    compiler = find_compiler(None if cc is None else str(path_of(cc)))
    if compiler.machine == machine or (not triple and target.kind.device_kind != "cpu"):
        return compiler
    if triple and compiler.is_clang:
        return find_compiler(f"{compiler.name} {shlex.quote(f'--target={triple}')}")
    raise CompileError(
        f"The module is for {machine}, but {compiler.name} compiles for {compiler.machine}. "
        f'Pass a compiler such as cc="{machine}-linux-gnu-gcc", or build with -mtriple={compiler.triple}.'
    )


def _needs(compiler: CCompiler, target: Target, flags: Sequence[str]) -> Processor:
    needs = compiler.processor(flags)
    if target.mattr or not processors.is_native(target.attrs):
        return needs
    # The compiler may know extensions of this processor that the system is too old to list.
    unlisted = set(filter(processors.can_detect, needs.features)) - processors.host_features()
    return needs._replace(features=tuple(name for name in needs.features if name not in unlisted))


def _joined(saved: dict[Path, Contents]) -> Contents:
    first, *_ = parts = list(saved.values())
    features: dict[str, None] = {}
    for path, part in saved.items():
        if part.processor is None or part.is_linked:
            raise ArgumentError(f'{path} is not an object. Make one with module.save("name.o").')
        if part.model and len(parts) > 1:
            raise ArgumentError(f"{path} holds a model, which needs a library of its own.")
        if part.target != first.target:
            raise ArgumentError(f"{path} was built for {part.target}, but an earlier object for {first.target}.")
        features |= dict.fromkeys(part.processor.features)
    functions = tuple(function for part in parts for function in part.functions)
    names = [function.program.name for function in functions]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ArgumentError(f"Two of the objects have a function named {repeated[0]!r}. Build them with name=.")
    assert first.processor is not None
    return replace(
        first, functions=functions, processor=first.processor._replace(features=tuple(features)), is_linked=True
    )


def _header_path(path: Path) -> Path:
    if not path.name or path.suffix == ".h":
        raise ArgumentError(f'{path} cannot be a library\'s path. Use one such as "kernels.so".')
    header = path.with_suffix(".h")
    if header.exists() and not read_file(header).startswith(macros("launcher/prototypes").banner.encode()):
        raise ArgumentError(f"The library's header would replace {header}, which kernelgen did not write.")
    return header


def _words(options: Options) -> list[str]:
    try:
        return shlex.split(options) if isinstance(options, str) else [os.fspath(word) for word in options or ()]
    except (TypeError, ValueError):
        raise ArgumentError(f"The compiler's options are a list of strings, not {options!r}.") from None
