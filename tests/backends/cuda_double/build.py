"""Builds the double of libcuda.so.1, and the host code that it runs in place of a cubin."""

import importlib.util
import re
import struct
from pathlib import Path

from tests.backends.fibers.build import build_cuda_c, build_double, run

HERE = Path(__file__).parent
INLINE_PTX = re.compile(r'asm(?: volatile)?\(((?:\s*"[^"]*")+)([^;]*)\);')
PTX_OPERAND = re.compile(r'"([=+]?)[rfl]"\((.*?)\)(?=\s*(?:,\s*"|:|$))')
# Four bytes of padding in an ELF header, where the double looks for the offset of the host build.
HOST_BUILD_FIELD = slice(12, 16)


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

    sources = *HERE.glob("driver/*.cpp"), folder / "unsupported.cpp"
    return build_double(folder / "libcuda.so.1", "-I", include, "-I", folder, *sources)


def interpreted(statement):
    """Inline PTX, as a call that hands the driver its very text and operands. Lines keep their numbers."""
    operands = "".join(
        f"{{0, &({value})}}, " if is_output else f"{{(unsigned long long)({value})}}, "
        for is_output, value in PTX_OPERAND.findall(statement[2])
    )
    call = f"fibers::run_ptx({statement[1]}, operands, __LINE__);"
    return f"{{ fibers::Operand operands[] = {{{operands}{{}}}}; {call} }}" + "\n" * statement[2].count("\n")


def with_host_build(cubin, source):
    """Gives the real cubin, followed by what the double runs."""
    host_build = build_cuda_c(INLINE_PTX.sub(interpreted, source), "-I", HERE / "device", "-include", "prelude.h")
    image = bytearray(cubin)
    image[HOST_BUILD_FIELD] = struct.pack("=I", len(cubin))
    return bytes(image) + struct.pack("=I", len(host_build)) + host_build
