"""What an exported file says of its functions, and the module that is made from it."""

from __future__ import annotations

import base64
import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from kernelgen._compiler.export import container
from kernelgen._compiler.export.weights import find_weights, store_weights
from kernelgen._core import hooks
from kernelgen._core.files import PathLike, path_of, read_file
from kernelgen._core.ir.artifact import Artifact, Variant
from kernelgen._core.ir.expr import Expr
from kernelgen._core.ir.model import Model
from kernelgen._core.ir.program import Program
from kernelgen._core.ir.serialize import MALFORMED, from_json, to_json
from kernelgen._core.target.target import Target
from kernelgen._runtime.calls.executor import Precompiled
from kernelgen._runtime.calls.module import Module
from kernelgen._runtime.devices.backend import BackendDevice, Code
from kernelgen._runtime.devices.limits import outline
from kernelgen.backends import backend_for
from kernelgen.backends.cpu.device import HostCode
from kernelgen.backends.cpu.features import Processor
from kernelgen.backends.cpu.library import SharedLibrary
from kernelgen.errors import ArgumentError, CompileError, FormatError


@dataclass(frozen=True)
class ExportedVariant:
    variant: Variant
    # For C kernels, what their entry points have in front of their names. For a GPU, what `Backend.compile` gave.
    entry_prefix: str = ""
    binary: bytes = b""


@dataclass(frozen=True)
class ExportedFunction:
    # The default variant, and then the one with 64-bit indices if a call may need it.
    variants: tuple[ExportedVariant, ...]
    largest_index: Expr | None

    @property
    def program(self) -> Program:
        return self.variants[0].variant.program


@dataclass(frozen=True)
class Contents:
    target: Target
    functions: tuple[ExportedFunction, ...]
    # What the file's machine code needs; None if it has none.
    processor: Processor | None = None
    # Whether that code is a shared library, and not an object.
    is_linked: bool = False
    # For a model: its calls of the functions, its name, and the mark in front of its weights in the file's body.
    model: Model | None = None
    model_name: str = ""
    weights_mark: str = ""


def contents_of(module: Module) -> tuple[Contents, bytes]:
    """With the bytes of a model's weights, which the body must hold."""

    def function(artifact: Artifact) -> ExportedFunction:
        variants = [artifact.default] if artifact.largest_index is None else [artifact.default, artifact.make_wide()]
        return ExportedFunction(tuple(map(ExportedVariant, variants)), artifact.largest_index)

    contents = Contents(module._target, tuple(map(function, module._artifacts)))
    if module._model is None:
        return contents, b""
    mark, weights = store_weights(module._weights)
    return replace(contents, model=module._model, model_name=module.entry_name, weights_mark=mark), weights


def storable(program: Program, target: Target) -> Program:
    """As much of a program as the runtime needs beside its source."""
    runs_the_ir = backend_for(target).dialect is None
    return program if runs_the_ir else replace(program, kernels=tuple(map(outline, program.kernels)), imports=())


def seal(body: bytes, contents: Contents) -> bytes:
    def row(function: ExportedFunction) -> dict[str, Any]:
        variants = [
            {"source": v.variant.source, "entry_prefix": v.entry_prefix, "binary": base64.b64encode(v.binary).decode()}
            for v in function.variants
        ]
        programs = [storable(v.variant.program, contents.target) for v in function.variants]
        return {"variants": variants, "ir": to_json((function.largest_index, *programs))}

    manifest = {
        "target": target_fields(contents.target),
        "processor": contents.processor and contents.processor._asdict(),
        "is_linked": contents.is_linked,
        "functions": list(map(row, contents.functions)),
    }
    if contents.model:
        manifest["model"] = {
            "name": contents.model_name,
            "mark": contents.weights_mark,
            "ir": to_json((contents.model,)),
        }
    return container.seal(body, manifest)


def unseal(stored: bytes, path: Path) -> tuple[memoryview, Contents]:
    def function(row: Mapping[str, Any]) -> ExportedFunction:
        largest_index, *programs = from_json(row["ir"])
        variants = tuple(
            ExportedVariant(Variant(program, each["source"]), each["entry_prefix"], base64.b64decode(each["binary"]))
            for program, each in zip(programs, row["variants"], strict=True)
        )
        return ExportedFunction(variants, largest_index)

    body, manifest = container.unseal(stored, path)
    try:
        needs = manifest["processor"]
        processor = needs and Processor(needs["machine"], tuple(needs["features"]))
        functions = tuple(map(function, manifest["functions"]))
        contents = Contents(Target(manifest["target"]), functions, processor, manifest["is_linked"])
        if row := manifest.get("model"):
            [model] = from_json(row["ir"])
            contents = replace(contents, model=model, model_name=row["name"], weights_mark=row["mark"])
        return body, contents
    except (ArgumentError, *MALFORMED) as error:
        raise FormatError(f"{path} holds something that this kernelgen does not know: {error!r}") from None


def load(given: PathLike) -> Module:
    path = path_of(given)
    # The file is read once, so the code that runs is the code that was checked, whatever happens to the path.
    stored = read_file(path)
    body, contents = unseal(stored, path)
    if contents.processor and (reason := contents.processor.why_not_here()):
        raise FormatError(f"{path} {reason}. Build it again for this processor.")
    variants = [each for function in contents.functions for each in function.variants]
    library = None
    if contents.is_linked and any(each.entry_prefix for each in variants):
        try:
            library = SharedLibrary(body)
        except CompileError as error:
            raise FormatError(f"{path} does not load on this system. {error}") from None

    def code(exported: ExportedVariant, driver: BackendDevice) -> Code | None:
        if library:
            return HostCode(library, exported.entry_prefix)
        return driver.load_binary(exported.binary, contents.target) if exported.binary else None

    def artifact(function: ExportedFunction) -> Artifact:
        return Artifact(function.variants[0].variant, function.largest_index, lambda: function.variants[-1].variant)

    precompiled: dict[Variant, Precompiled] = {each.variant: functools.partial(code, each) for each in variants}
    artifacts = list(map(artifact, contents.functions))
    if (model := contents.model) is None:
        return Module(artifacts, contents.target, precompiled)
    try:
        weights = find_weights(stored, contents.weights_mark, model)
    except ValueError:
        raise FormatError(f"{path} does not hold the model's weights. Export it again.") from None
    make = hooks.models().Library
    return cast(Module, make(artifacts, contents.target, model, weights, precompiled, contents.model_name))


def target_fields(target: Target) -> dict[str, Any]:
    return {name: target_fields(v) if isinstance(v, Target) else v for name, v in target._fields().items()}
