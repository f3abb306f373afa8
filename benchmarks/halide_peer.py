"""Halide as a peer on the CPU. Each row is built with each autoscheduler, and the libraries are kept between runs."""

from __future__ import annotations

import ctypes
import hashlib
import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from ctypes import c_int32, c_uint8, c_uint16, c_uint64, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.contestants import Prepared
from benchmarks.first_call import ROOT
from benchmarks.machine import processor
from benchmarks.results import replacing
from benchmarks.rows import in_halide
from benchmarks.schedules import is_cpu
from benchmarks.workload import Array, BenchmarkError, Workload

# The fourth that ships, Anderson2021, schedules only for GPUs.
AUTOSCHEDULERS = ("Adams2019", "Mullapudi2016", "Li2018")
BUILD_SECONDS = 180
ALIGNMENT = 64
CACHE = ROOT / "build" / "halide"


class _Buffer(ctypes.Structure):
    """`halide_buffer_t`. A dimension is four int32: its least index, its extent, its stride, and flags."""

    _fields_ = (
        *(("device", c_uint64), ("device_interface", c_void_p), ("host", c_void_p), ("flags", c_uint64)),
        *(("type_code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("dimensions", c_int32), ("dim", ctypes.POINTER(c_int32)), ("padding", c_void_p)),
    )


def _aligned_copy(array: Array) -> Array:
    room = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy = room[-room.ctypes.data % ALIGNMENT :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _buffer(array: Array) -> _Buffer:
    axes = [(0, extent, stride // array.itemsize, 0) for extent, stride in zip(array.shape, array.strides, strict=True)]
    dimensions = (c_int32 * (4 * array.ndim))(*(number for axis in reversed(axes) for number in axis))
    code = "iuf".index(array.dtype.kind)
    buffer = _Buffer(0, None, array.ctypes.data, 0, code, 8 * array.itemsize, 1, array.ndim, dimensions, None)
    buffer.owner = array
    return buffer


def load_row(library: Path, arrays: Sequence[Array]) -> Prepared:
    function, copies = ctypes.CDLL(str(library)).row, list(map(_aligned_copy, arrays))
    buffers = [ctypes.pointer(_buffer(copy)) for copy in copies]
    return Prepared(lambda: function(*buffers), lambda: None, copies[-1].view)


class Halide:
    """`rows/in_halide.py` says what a spelling is."""

    name = "Halide"

    def __init__(self, target: str) -> None:
        if not is_cpu(target):
            raise BenchmarkError("Halide is compared only on a CPU")
        self.threads = os.environ.get("HL_NUM_THREADS", str(os.cpu_count()))
        self.description = f"{importlib.metadata.version('halide')} on {self.threads} CPU threads"

    def prepare(self, workload: Workload, arrays: Sequence[Array]) -> Iterator[Prepared]:
        for autoscheduler in AUTOSCHEDULERS if workload.spelled_for(self.name) else ():
            library = CACHE / f"{workload.name}-{autoscheduler}-{self._key(workload)}.so"
            failure = library.with_suffix(".failed")
            if not (library.exists() or failure.exists()):
                self._build(workload, autoscheduler, library, failure)
            if library.exists():
                yield replace(load_row(library, arrays), note=autoscheduler)
            else:
                print(f"{autoscheduler} cannot build {workload.name}: see {failure}", file=sys.stderr)

    def _key(self, workload: Workload) -> str:
        sources = [Path(in_halide.__file__).read_text(), Path(__file__).with_name("halide_build.py").read_text()]
        facts = (self.description, processor(), workload.inputs, workload.output, sources)
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]

    def _build(self, workload: Workload, autoscheduler: str, library: Path, failure: Path) -> None:
        try:
            with replacing(library) as unfinished:
                arguments = ["benchmarks.halide_build", workload.name, autoscheduler, self.threads, str(unfinished)]
                command = [sys.executable, "-m", *arguments]
                subprocess.run(command, cwd=ROOT, capture_output=True, check=True, timeout=BUILD_SECONDS)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            with replacing(failure) as unfinished:
                unfinished.write_bytes(f"{error}\n".encode() + (error.stderr or b""))
