"""Puts the double under this process."""

import ctypes
import functools

from tests.cuda_double.build import with_host_build
from tests.fibers.attach import after_import, built, load_machine


def add_host_builds(compiler):
    """Wraps the step in which the back end compiles what it loads or exports."""
    compile_cubin = compiler.compile_cubin
    compiler.compile_cubin = lambda source, arch: with_host_build(compile_cubin(source, arch), source)


@functools.cache
def attach():
    """Gives the loaded library, which pycuda then finds under the real driver's name."""
    after_import("kernelgen.backends.cuda.compiler", add_host_builds)
    load_machine()
    driver = ctypes.CDLL(built("libcuda.so.1"), ctypes.RTLD_GLOBAL)
    driver.cuda_double_take_fault.restype = driver.cuda_double_take_history.restype = ctypes.c_char_p
    return driver
