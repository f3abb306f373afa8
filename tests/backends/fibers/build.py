"""Builds the machine, the doubles that link to it, and the host code that it runs in place of a GPU's."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# Where the libraries of this run are, and the doubles that a new process attaches.
FOLDER_VARIABLE, DOUBLES_VARIABLE = "KERNELGEN_TEST_DOUBLES_FOLDER", "KERNELGEN_TEST_DOUBLES"

KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\((\d+)[^)]*\)\s+)?(\w+)\s*\(")
DYNAMIC_SHARED = re.compile(r"extern __shared__ (?:__align__\(\d+\) )?([\w ]+?) (\w+)\[\];")
KERNEL_FLAGS = [
    *("-std=c++17", "-O0", "-w", "-pipe", "-shared", "-fPIC", "-nostdlib", "-nostdinc", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fsigned-char", "-ftrivial-auto-var-init=pattern", "-I", HERE, "-include", "entry.h"),
    # The sanitizers only add calls. memory.cpp answers them.
    "-fsanitize=kernel-address,alignment,bounds,signed-integer-overflow,integer-divide-by-zero,shift-exponent",
    *("-fsanitize-sections=fibers_shared", "--param=asan-globals=1", "--param=asan-stack=0"),
    "--param=asan-instrumentation-with-call-threshold=0",
]


def run(*command, source=None):
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def _build_library(path, *inputs):
    run(
        *("g++", "-std=c++20", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-I", HERE, *inputs),
        # These two forbid a jump between stacks.
        *("-U_FORTIFY_SOURCE", "-fcf-protection=none", f"-Wl,-soname,{path.name}", "-o", path),
    )
    return path


def build_machine(folder):
    path = folder / "libfibers.so"
    return path if path.exists() else _build_library(path, "-fno-semantic-interposition", *HERE.glob("*.cpp"))


def build_double(path, *inputs):
    """A driver's library, with the machine beside it."""
    return _build_library(path, *inputs, build_machine(path.parent), "-Wl,-rpath,$ORIGIN")


def environment(folder, double):
    """The variables with which a new process has a double too, such as "cuda_double", once it is built in a folder."""
    paths = [str(HERE / "site"), str(HERE.parents[2]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return {
        FOLDER_VARIABLE: str(folder),
        DOUBLES_VARIABLE: f"{os.environ.get(DOUBLES_VARIABLE, '')} {double}",
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
    }


def build_once(config, double, build):
    """For a pytest plugin. The workers of pytest-xdist inherit their controller's build."""
    if double not in os.environ.get(DOUBLES_VARIABLE, "").split():
        if not (folder := os.environ.get(FOLDER_VARIABLE)):
            temporary = tempfile.TemporaryDirectory(prefix="kernelgen-doubles-")
            config.add_cleanup(temporary.cleanup)
            folder = temporary.name
        build(Path(folder))
        os.environ.update(environment(folder, double))


def build_for_host(source, kernels, *flags):
    """Gives a shared library that holds some source, and a table of its kernels: their names and most threads."""
    entries = "".join(f'Entry<::{name}>::describe("{name}", {threads}),' for name, threads in kernels)
    table = f"""
        namespace fibers {{
        constexpr Kernel kernels[] = {{{entries}}};
        extern "C" [[gnu::visibility("default")]] const Contents fibers_module =
            {{kernels, {len(kernels)}, __start_fibers_shared, __stop_fibers_shared}};
        }}
    """
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        run("g++", *KERNEL_FLAGS, *flags, "-x", "c++", "-", "-lgcc", "-o", library, source=source + table)
        return library.read_bytes()


def build_cuda_c(source, *flags):
    """For CUDA C or HIP."""
    source = DYNAMIC_SHARED.sub(r"auto \2 = static_cast<\1*>(fibers::dynamic_shared_memory());", source)
    return build_for_host(source, [(name, threads or 1024) for threads, name in KERNEL.findall(source)], *flags)
