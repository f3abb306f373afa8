"""Builds the double of libcuda.so.1, and the host code that it runs in place of a cubin."""

import importlib.util
import re
import struct
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\((\d+)[^)]*\)\s+)?(\w+)\s*\(")
DYNAMIC_SHARED = re.compile(r"extern __shared__ (?:__align__\(\d+\) )?([\w ]+?) (\w+)\[\];")
INLINE_PTX = re.compile(r'asm volatile\(((?:\s*"[^"]*")+)([^;]*)\);')
PTX_OPERAND = re.compile(r'"([=+]?)[rfl]"\((.*?)\)(?=\s*(?:,\s*"|:|$))')
# Four bytes of padding in an ELF header, where the double looks for the offset of the host build.
HOST_BUILD_FIELD = slice(12, 16)

KERNEL_FLAGS = [
    *("-std=c++17", "-O0", "-w", "-pipe", "-shared", "-fPIC", "-nostdlib", "-nostdinc", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fsigned-char", "-ftrivial-auto-var-init=pattern"),
    *("-I", HERE / "device", "-include", "prelude.h"),
    # The sanitizers only add calls. driver/memory.cpp answers them.
    "-fsanitize=kernel-address,alignment,bounds,signed-integer-overflow,integer-divide-by-zero,shift-exponent",
    *("-fsanitize-sections=cuda_shared", "--param=asan-globals=1", "--param=asan-stack=0"),
    "--param=asan-instrumentation-with-call-threshold=0",
]


def run(*command, source=None):
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The CUDA double's {command[0]} failed:\n{done.stderr}")
    return done.stdout


def package_folder(name):
    return Path(importlib.util.find_spec(name).submodule_search_locations[0])


def build_driver(folder):
    """Writes libcuda.so.1 into the folder and gives its path."""
    include = package_folder("nvidia.cu13") / "include"
    errors = re.findall(r"^\s*(CUDA_(?:SUCCESS|ERROR_\w+))\s*=", (include / "cuda.h").read_text(), re.MULTILINE)
    (folder / "error_names.inc").write_text("".join(f'{{{name}, "{name}"}},\n' for name in errors))

    # pycuda does not import unless every function that it could call exists.
    [extension] = package_folder("pycuda").glob("_driver.*")
    functions = re.findall(r"\bcu[A-Z]\w+", run("nm", "--dynamic", "--undefined-only", extension))
    functions.append("cuGetExportTable")  # NVRTC calls it, unchecked, once any driver is loaded.
    unsupported = "".join(f'extern "C" [[gnu::weak]] int {name}() {{ return 801; }}\n' for name in functions)
    (folder / "unsupported.cpp").write_text("// 801 is CUDA_ERROR_NOT_SUPPORTED.\n" + unsupported)

    library = folder / "libcuda.so.1"
    run(
        *("g++", "-std=c++20", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-I", include, "-I", folder),
        # These two forbid a jump between stacks.
        *("-U_FORTIFY_SOURCE", "-fcf-protection=none"),
        *(*HERE.glob("driver/*.cpp"), folder / "unsupported.cpp", f"-Wl,-soname,{library.name}", "-o", library),
    )
    return library


def interpreted(statement):
    """Inline PTX, as a call that hands the driver its very text and operands. Lines keep their numbers."""
    operands = "".join(
        f"{{0, &({value})}}, " if is_output else f"{{(unsigned long long)({value})}}, "
        for is_output, value in PTX_OPERAND.findall(statement[2])
    )
    call = f"cuda_double::run_ptx({statement[1]}, operands, __LINE__);"
    return f"{{ cuda_double::Operand operands[] = {{{operands}{{}}}}; {call} }}" + "\n" * statement[2].count("\n")


def build_for_host(source):
    """Gives a shared library that holds the source's kernels, and a table of them."""
    source = DYNAMIC_SHARED.sub(r"auto \2 = static_cast<\1*>(cuda_double::dynamic_shared_memory());", source)
    source = INLINE_PTX.sub(interpreted, source)
    kernels = KERNEL.findall(source)
    entries = "".join(f'Entry<::{name}>::describe("{name}", {threads or 1024}),' for threads, name in kernels)
    table = f"""
        namespace cuda_double {{
        constexpr Kernel kernels[] = {{{entries}}};
        extern "C" [[gnu::visibility("default")]] const Contents cuda_double_module =
            {{kernels, {len(kernels)}, __start_cuda_shared, __stop_cuda_shared}};
        }}
    """
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernels.so")
        run("g++", *KERNEL_FLAGS, "-x", "c++", "-", "-lgcc", "-o", library, source=source + table)
        return library.read_bytes()


def with_host_build(cubin, source):
    """Gives the real cubin, followed by what the double runs."""
    host_build = build_for_host(source)
    image = bytearray(cubin)
    image[HOST_BUILD_FIELD] = struct.pack("=I", len(cubin))
    return bytes(image) + struct.pack("=I", len(host_build)) + host_build
