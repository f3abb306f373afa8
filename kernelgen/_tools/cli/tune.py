"""`kernelgen tune`."""

from __future__ import annotations

import shlex
import sys
from argparse import Namespace
from typing import Any

from kernelgen._core.extras import need
from kernelgen._jit.function import Jitted
from kernelgen._tools.cli.files import output_path
from kernelgen._tools.cli.outcome import Report
from kernelgen._tools.cli.subjects import CommandLine, Invocation, Network
from kernelgen._tools.cli.targets import require_device
from kernelgen.errors import ArgumentError
from kernelgen.tune._tune import tune

_SETTINGS = ("seconds", "trials", "workers", "timeout", "search", "seed")


def execute(options: Namespace) -> Report:
    request = CommandLine.of(options, runs=True)
    log = output_path(options.log, inputs=request.files)
    plot = options.plot and output_path(options.plot, (".png", ".svg", ".pdf"), request.files)
    if plot:
        need("matplotlib", "tune", "A plot")
    subject = request.subject()
    require_device(request.target)
    settings: dict[str, Any] = {
        name: getattr(options, name) for name in _SETTINGS if getattr(options, name) is not None
    }
    if isinstance(subject, Network):
        args = [subject.mod]
        settings |= {"target": request.target, "params": subject.params, "sizes": request.typical}
    elif isinstance(subject, Invocation):
        args = [subject.function, *subject.args]
        settings["kwargs"] = subject.kwargs
        if not isinstance(subject.function, Jitted):
            settings["target"] = request.target
    else:
        raise ArgumentError(
            f"{request.name or request.path} has its schedule already. Tune a jitted function, a template or a model."
        )
    # The bar ends with the summary.
    has_bar = sys.stderr.isatty()
    result = tune(*args, log=log, progress=has_bar, **settings)
    if plot:
        result.plot(plot)
    kernels = [
        {"name": k.name, "count": k.count, "seconds": k.seconds, "speedup": k.speedup, "knobs": dict(k.knobs)}
        for k in result.kernels
    ]
    data = {"log": str(log), "device": result.device, "speedup": result.speedup, "kernels": kernels}
    data |= {"trials": len(result.trials), "failures": dict(result.failures), "untimed": result.untimed}
    advice = f"To use the results, give compile or run --log {shlex.quote(str(log))}"
    return Report(data, advice if has_bar else f"{result}\n{advice}")
