"""Builds the double, and puts it under this process. The binding and the compiler stay AMD's own."""

import collections
import ctypes
import ctypes.util
import functools
import os
import struct
from pathlib import Path

from tests.backends.fibers.attach import after_import, built, load_machine
from tests.backends.fibers.batches import Batches
from tests.backends.fibers.build import build_cuda_c, build_double, run

HERE = Path(__file__).parent
# What has run on the host, by the architecture that it was for.
executed = collections.defaultdict(Batches)


def build_runtime(folder):
    """Lays the folder out as an installation of ROCm. Debian's release has hiprtc inside the real runtime."""
    build_double(folder / "libamdhip64.so", HERE / "runtime.cpp")
    name = ctypes.util.find_library("hiprtc") or ctypes.util.find_library("amdhip64")
    assert name, "The double of ROCm needs AMD's compiler: apt install hipcc"
    (folder / "libhiprtc.so").symlink_to(run("g++", f"-print-file-name={name}").strip())
    (folder / "lib").symlink_to(".")


def use_host_builds(compiler):
    """The real compiler takes a third of a second to start, so it is given the sources later, in batches."""

    def compile_for_host(source, processor):
        library = build_cuda_c(source, "-I", HERE / "device")
        executed[processor].add(source)
        return struct.pack("=16sQ", processor.encode(), len(library)) + library

    compile_for_host.real = compiler.compile_code_object
    compiler.compile_code_object = compile_for_host


@functools.cache
def attach():
    after_import("kernelgen.backends.rocm.compiler", use_host_builds)
    load_machine()
    os.environ["ROCM_PATH"] = str(built(""))
    runtime = ctypes.CDLL(built("libamdhip64.so"))
    runtime.rocm_double_take_fault.restype = ctypes.c_char_p
    runtime.rocm_double_allocated_bytes.restype = ctypes.c_size_t
    return runtime
