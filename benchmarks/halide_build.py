"""Schedules one row with one of Halide's autoschedulers, and links it as a shared library.

It is a program of its own, since an autoscheduler may abort, or search for hours.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import halide as hl

from benchmarks.halide_peer import ALIGNMENT, load_row
from benchmarks.rows import BY_NAME
from benchmarks.workload import Shape
from kernelgen.backends.cpu.compiler import find_compiler


def _fix_layout(buffer: Any, shape: Shape) -> None:
    """Halide gets what kernelgen has: constant sizes, and dense, aligned arrays."""
    stride = 1
    for axis, extent in enumerate(reversed(shape)):
        buffer.dim(axis).set_bounds(0, extent).set_stride(stride).set_estimate(0, extent)
        stride *= extent
    buffer.set_host_alignment(ALIGNMENT)


def build(name: str, autoscheduler: str, threads: str, library: str) -> None:
    workload = BY_NAME[name]
    element = {"float32": hl.Float(32), "uint8": hl.UInt(8)}[workload.dtype]
    inputs = [hl.ImageParam(element, len(shape), f"input{k}") for k, shape in enumerate(workload.inputs)]
    output = workload.spelled_for("Halide")[0](hl, *inputs)
    for buffer, shape in zip((*inputs, output.output_buffer()), (*workload.inputs, workload.output), strict=True):
        _fix_layout(buffer, shape)
    output.set_estimates([(0, extent) for extent in reversed(workload.output)])

    [plugin] = Path(hl.install_dir()).glob(f"lib*/libautoschedule_{autoscheduler.lower()}.*")
    hl.load_plugin(str(plugin))
    target = hl.get_host_target().with_feature(hl.TargetFeature.NoAsserts).with_feature(hl.TargetFeature.NoBoundsQuery)
    pipeline = hl.Pipeline(output)
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(autoscheduler, {"parallelism": threads}))
    with tempfile.TemporaryDirectory() as folder:
        pipeline.compile_to_object(f"{folder}/row.o", inputs, "row", target)
        find_compiler().run("-shared", f"{folder}/row.o", "-o", library, "-lpthread", "-ldl", "-lm")
    # If its code crashes, then better here.
    load_row(Path(library), workload.arrays()).call()


if __name__ == "__main__":
    build(*sys.argv[1:])
