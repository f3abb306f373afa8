"""`kernelgen run`."""

from __future__ import annotations

import functools
import math
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kernelgen import nd
from kernelgen._core.printable import table
from kernelgen._jit.function import Jitted
from kernelgen._runtime.calls.module import Module
from kernelgen._runtime.devices.device import device
from kernelgen._runtime.devices.ndarray import HostArray, NDArray
from kernelgen._runtime.devices.timing import evaluator
from kernelgen._tools.cli.files import output_path, suffix_of, write_arrays
from kernelgen._tools.cli.outcome import Report
from kernelgen._tools.cli.subjects import CommandLine, Invocation, Network
from kernelgen._tools.cli.targets import require_device
from kernelgen._tools.cli.values import Shape, assign
from kernelgen.errors import ArgumentError

_FIRST_VALUES = 5
_REPEATS, _LEAST_MILLISECONDS = 5, 50

# The outputs by name, and what runs it once more.
Ran = tuple[dict[str, NDArray], Callable[[], Any]]


def execute(options: Namespace) -> Report:
    request = CommandLine.of(options, runs=True, log=options.log)
    output = options.output and output_path(options.output, (".npy", ".npz"), request.files)
    subject = request.subject()
    require_device(request.target)
    if isinstance(subject, Invocation) and isinstance(subject.function, Jitted):
        results, again = _call(subject, request)
    elif isinstance(subject, Network) or (isinstance(subject, Module) and subject._model):
        names = subject.output_names if isinstance(subject, Network) else ()
        _check_room(output, names)
        results, again = _run_model(subject, request, names)
    else:
        raise ArgumentError(
            f"{request.name or request.path} is not a model or a jitted function, so its outputs are not known. "
            "Call it from Python."
        )
    _check_room(output, list(results))
    arrays = {name: array.numpy() for name, array in results.items()}
    if output:
        write_arrays(output, arrays)
    outputs = [_summary(name, array) for name, array in arrays.items()]
    rows = [("OUTPUT", "TYPE", "MIN", "MEAN", "MAX", "FIRST"), *map(_row, outputs)]
    files = [str(output)] if output else []
    lines, seconds = [table(rows), *(f"Wrote {file}." for file in files)], None
    if options.time:
        seconds = evaluator(again, device(request.target), 1, _REPEATS, _LEAST_MILLISECONDS)().median
        lines.append(
            f"A run takes {seconds * 1e3:.4g} ms on {request.target.kind}, as the median of {_REPEATS} timings."
        )
    data = {"target": request.target.kind.name, "outputs": outputs, "files": files}
    return Report(data | {"seconds": seconds}, "\n".join(lines))


def _check_room(output: Path | None, names: Sequence[str]) -> None:
    if output and suffix_of(output) == ".npy" and len(names) > 1:
        raise ArgumentError(f"A .npy file holds one array, and the outputs are {', '.join(names)}. Write a .npz file.")


def _call(call: Invocation, request: CommandLine) -> Ran:
    def placed(value: Any) -> Any:
        return nd.array(value, device(request.target)) if isinstance(value, np.ndarray) else value

    kwargs = {name: placed(value) for name, value in call.kwargs.items()}
    again = functools.partial(call.function, *map(placed, call.args), **kwargs)
    # A function that returns no array is run for what it does to its arguments.
    given = dict(zip(call.function._memory.parameters.signature.parameters, again.args, strict=False)) | kwargs
    found = list(_flattened(again(), "")) or list(_flattened(given, ""))
    return {name or f"output{k}": nd.array(array) for k, (name, array) in enumerate(found)}, again


def _flattened(result: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(result, NDArray | np.ndarray):
        yield name, result
    elif isinstance(result, Mapping):
        for key, item in result.items():
            yield from _flattened(item, f"{name}.{key}" if name else str(key))
    elif isinstance(result, tuple | list):
        for position, item in enumerate(result):
            yield from _flattened(item, f"{name}.{position}" if name else "")


def _run_model(subject: Network | Module, request: CommandLine, names: Sequence[str]) -> Ran:
    from kernelgen import graph
    from kernelgen.graph._ir.function import as_function

    if isinstance(subject, Network):
        params = as_function(subject.mod).params
        inputs = [param.name_hint for param in params if param.name_hint not in subject.params]
    else:
        assert subject._model is not None
        inputs = [buffer.name for buffer in subject._model.inputs]
    given = assign(request.values, inputs) if request.assigned is None else request.assigned
    if missing := [name for name in inputs if name not in given]:
        raise ArgumentError(
            f"No value is given for {', '.join(map(repr, missing))}. Give one as in {missing[0]}=x.npy."
        )
    library: Any = request.module(subject)
    module = graph.GraphModule(library["default"](device(request.target)))
    _, dtypes = module.get_input_info()
    for name, value in given.items():
        if isinstance(value, str) or value is None:
            raise ArgumentError(f"The input {name!r} takes a .npy file, a shape or a number, not {value!r}.")
        module.set_input(
            name, value.example(request.typical, True, dtypes[name]) if isinstance(value, Shape) else value
        )
    module.run()
    names = names or [f"output{k}" for k in range(module.get_num_outputs())]
    return {name: module.get_output(k) for k, name in enumerate(names)}, module.run


def _summary(name: str, array: HostArray) -> dict[str, Any]:
    """JSON has no NaN or infinity, so those are text."""

    def plain(value: Any) -> Any:
        number = value.item()
        return number if math.isfinite(number) else str(number)

    # Complex numbers are summed up by their magnitudes.
    values = array if array.dtype.kind in "biuf" else abs(array) if array.dtype.kind == "c" else array.astype("float32")
    with np.errstate(all="ignore"):
        spread = [values.min(), values.mean(dtype=np.float64), values.max()] if values.size else []
    return {
        "name": name,
        "dtype": str(array.dtype),
        "shape": list(array.shape),
        **dict(zip(("min", "mean", "max"), list(map(plain, spread)) or [None] * 3, strict=True)),
        "first": list(map(plain, values.flat[:_FIRST_VALUES])),
    }


def _row(output: Mapping[str, Any]) -> tuple[str, ...]:
    def shown(value: object) -> str:
        return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)

    first = " ".join(map(shown, output["first"]))
    if math.prod(output["shape"]) > _FIRST_VALUES:
        first += " ..."
    spread = (shown(output[key]) for key in ("min", "mean", "max"))
    return output["name"], f"{output['dtype']}{output['shape']}", *spread, first
