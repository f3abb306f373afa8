"""Puts the double under this process."""

import ctypes
import functools

from tests.backends.cuda_double.build import with_host_build
from tests.backends.fibers.attach import after_import, built, load_machine


def add_host_builds(compiler):
    """Wraps the step in which the back end compiles what it loads or exports."""
    compile_cubin = compiler.compile_cubin
    compiler.compile_cubin = lambda source, arch: with_host_build(compile_cubin(source, arch), source)


def report_reuse(memory):
    """Or the pool would hide an access just past an array, and leave the last call's answer in a new one."""
    allocate = memory.CudaPool.allocate

    def reported(pool, nbytes, stream):
        block = allocate(pool, nbytes, stream)
        attach().cuda_double_reuse(ctypes.c_uint64(block), ctypes.c_size_t(nbytes))
        return block

    memory.CudaPool.allocate = reported


@functools.cache
def attach():
    """Gives the loaded library, which pycuda then finds under the real driver's name."""
    after_import("kernelgen.backends.cuda.compiler", add_host_builds)
    after_import("kernelgen.backends.cuda.memory", report_reuse)
    load_machine()
    driver = ctypes.CDLL(built("libcuda.so.1"), ctypes.RTLD_GLOBAL)
    driver.cuda_double_take_fault.restype = driver.cuda_double_take_history.restype = ctypes.c_char_p
    return driver
