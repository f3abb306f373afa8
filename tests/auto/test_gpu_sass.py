"""What NVIDIA's compilers make of automatic schedules, at the sizes that matter."""

import collections
import re
import shutil
import subprocess

import pytest

import kernelgen as kg
from kernelgen.backends.cuda import compiler
from kernelgen.ops import nn
from tests.auto.programs import blur, edges, repeated, scheduled
from tests.backends.cuda_double.build import package_folder

pytestmark = pytest.mark.needs("nvrtc")

SQUARE, HALVES, BFLOATS = (4096, 4096), (4096, 4096, "float16"), (4096, 4096, "bfloat16")
WIDE = r"LDG\S*\.128\S*", r"STG\S*\.128\S*"
# An access to global memory of fewer than 16 bytes.
NARROW_LOAD, NARROW_STORE = r"LDG(?!DEPBAR)(?!\S*\.128)\S*", r"STG(?!\S*\.128)\S*"
NARROW = NARROW_LOAD, NARROW_STORE
TENSOR_CORES = r"HMMA\.\d+\.F32\S*", r"LDSM\S*", WIDE[1]


def product(x, y):
    return x @ y


# The function, its arguments, the instructions that it must use, and those that it must not.
ROWS = {
    "chain": (lambda x, y: nn.relu(x * y + 1) - x, [SQUARE, SQUARE], WIDE, NARROW),
    "chain-halves": (lambda x, y: x * y + 1, [HALVES, HALVES], WIDE, NARROW),
    "transpose": (lambda x: x.T, [SQUARE], WIDE, NARROW),
    "sum-rows": (lambda x: x.sum(axis=1), [SQUARE], [WIDE[0], r"SHFL\S*"], [NARROW_LOAD]),
    "sum-columns": (lambda x: x.sum(axis=0), [SQUARE], WIDE, NARROW),
    "sum-all": (lambda x: x.sum(), [SQUARE], [WIDE[0], r"SHFL\S*"], [NARROW_LOAD]),
    "argmax": (lambda x: x.argmax(axis=1), [SQUARE], [WIDE[0], r"SHFL\S*"], [NARROW_LOAD]),
    "matrix-vector": (product, [SQUARE, (4096,)], [WIDE[0], r"SHFL\S*"], [NARROW_LOAD]),
    "softmax": (nn.softmax, [SQUARE], [*WIDE, r"SHFL\S*"], NARROW),
    "layer-norm": (nn.layer_norm, [SQUARE, (4096,), (4096,)], [*WIDE, r"SHFL\S*"], NARROW),
    "stencils": (repeated(blur, 3), [SQUARE], [r"LDS\S*"], []),
    "image": (edges, [(3000, 4000, 3, "uint8")], [], []),
    "matmul": (product, [SQUARE, SQUARE], [*WIDE, r"LDS\S*\.128"], [*NARROW, r"LDS(?!\S*\.128)\S*", r"HMMA\S*"]),
    "matmul-transposed": (lambda x, y: x @ y.T, [(1024, 1024), (1024, 1024)], WIDE, NARROW),
    "matmul-primes": (product, [(1009, 997), (997, 1013)], [r"LDS\S*\.128"], []),
    "matmul-batched": (product, [(64, 128, 128)] * 2, WIDE, NARROW),
    "matmul-skinny": (product, [(16, 4096), SQUARE], WIDE, []),
    "matmul-symbolic": (product, [("m", "k"), ("k", "n")], [WIDE[0]], []),
    "matmul-doubles": (product, [(2048, 2048, "float64")] * 2, [*WIDE, "DFMA"], []),
    "matmul-halves": (
        lambda x, y, z: nn.relu(x @ y + z),
        [HALVES, HALVES, (4096, "float16")],
        TENSOR_CORES,
        [*NARROW, "FFMA"],
    ),
    "matmul-halves-primes": (product, [(2003, 1999, "float16"), (1999, 2011, "float16")], TENSOR_CORES[:2], ["FFMA"]),
    "convolution": (lambda x, w: nn.conv2d(x, w, padding=1), [(32, 64, 56, 56), (64, 64, 3, 3)], WIDE, []),
    "convolution-1x1": (nn.conv2d, [(1, 64, 56, 56), (256, 64, 1, 1)], WIDE, []),
    "convolution-7x7": (lambda x, w: nn.conv2d(x, w, 2, 3), [(1, 3, 224, 224), (64, 3, 7, 7)], [WIDE[1]], []),
    "convolution-halves": (
        lambda x, w: nn.conv2d(x, w, padding=1, layout="NHWC"),
        [(32, 56, 56, 64, "float16"), (3, 3, 64, 64, "float16")],
        TENSOR_CORES,
        [*NARROW, "FFMA"],
    ),
    "convolution-halves-nchw": (
        lambda x, w: nn.conv2d(x, w, padding=1),
        [(32, 128, 28, 28, "float16"), (128, 128, 3, 3, "float16")],
        TENSOR_CORES,
        ["FFMA"],
    ),
    "depthwise": (lambda x, w: nn.conv2d(x, w, padding=1, groups=128), [(32, 128, 56, 56), (128, 1, 3, 3)], [], []),
    "attention": (nn.attention, [(12, 512, 64)] * 3, WIDE, []),
}


@pytest.fixture
def instructions(tmp_path):
    def disassemble(function, specs, arch, tool=None):
        target = f"cuda -arch={arch}"
        source = kg.build(*scheduled(target, function, *specs), target).get_source()
        cubin = tmp_path / "kernel.cubin"
        tool = tool or compiler._nvrtc(needs_12=False)
        cubin.write_bytes(tool.compile(source, [f"--gpu-architecture={arch}", "--std=c++17"]))
        in_the_wheel = package_folder("nvidia.cu13") / "bin" / "nvdisasm"
        text = subprocess.check_output([shutil.which("nvdisasm") or in_the_wheel, "-c", cubin], text=True)
        names = re.findall(r"\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]+)", text)
        return collections.Counter([*names, *(f"wait{n}" for n in re.findall(r"DEPBAR\.LE SB0, 0x(\w+)", text))])

    return disassemble


def check(found, wanted, unwanted):
    """A spill is an access to local memory."""
    assert not [pattern for pattern in wanted if not any(re.fullmatch(pattern, name) for name in found)], found
    # From one source, the assembler sometimes loads a lane of a shared vector again, and sometimes does not.
    reloads = sum(count for name, count in found.items() if re.fullmatch(r"LDS\S*\.128", name)) // 16
    found = found - collections.Counter({"LDS": reloads, "LDS.U": reloads})
    assert not [name for name in found if re.fullmatch("|".join([*unwanted, r"(STL|LDL)\S*"]), name)], found


@pytest.mark.parametrize("name", ROWS)
def test_a_row_has_its_instructions_and_no_spills(instructions, name):
    function, specs, wanted, unwanted = ROWS[name]
    check(instructions(function, specs, "sm_90"), wanted, unwanted)


@pytest.mark.parametrize("name", ["matmul", "matmul-halves", "softmax"])
def test_the_oldest_architecture_needs_no_asynchronous_copies(instructions, name):
    function, specs, wanted, unwanted = ROWS[name]
    check(instructions(function, specs, "sm_75"), wanted, [*unwanted, r"LDGSTS\S*"])


def test_bfloat16_takes_tensor_cores_only_where_they_have_it(instructions):
    check(instructions(product, [BFLOATS] * 2, "sm_80"), [r"HMMA\.16816\.F32\.BF16", r"LDGSTS\S*\.128"], NARROW)
    check(instructions(product, [BFLOATS] * 2, "sm_75"), ["FFMA"], [r"HMMA\S*"])


def widened(x, y):
    return x.astype("int32") @ y.astype("int32")


BYTES, PIXELS = (4096, 4096, "int8"), (32, 56, 56, 128, "uint8")
PIPELINED = {
    "halves": (product, [HALVES] * 2, r"HMMA\.16816\.F32"),
    "bfloats": (lambda x, y: x @ y.T, [BFLOATS] * 2, r"HMMA\.16816\.F32\.BF16"),
    "bytes": (widened, [BYTES] * 2, r"IMMA\.16832\.S8\.S8"),
    "bytes-convolution": (
        lambda x, w: nn.conv2d(x, w, padding=1, layout="NHWC", kernel_layout="OHWI", out_dtype="int32"),
        [PIXELS, (128, 3, 3, 128, "int8")],
        r"IMMA\.16832\.U8\.S8",
    ),
}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", PIPELINED)
def test_tensor_cores_never_wait_for_the_latest_copies(instructions, name, arch):
    """`wait1` leaves one group of copies in flight, which takes three stages. No operand passes through registers."""
    function, specs, multiply = PIPELINED[name]
    wanted = [multiply, r"LDSM\S*", r"LDGSTS\S*\.128", "LDGDEPBAR", "wait[12]"]
    check(instructions(function, specs, arch), wanted, ["wait0", r"LDG\.\S*", "FFMA"])


@pytest.mark.parametrize(("arch", "width", "causal"), [("sm_80", 64, True), ("sm_90", 128, False)])
def test_attention_keeps_its_scores_in_registers(instructions, arch, width, causal):
    found = instructions(lambda *x: nn.attention(*x, causal=causal), [(16, 4096, width, "float16")] * 3, arch)
    check(found, [r"HMMA\.16816\.F32", r"LDSM\.16\.MT88\.4", r"LDGSTS\S*\.128", r"F2FP\S*"], [r"STS\.U16"])


def test_bytes_take_dot_products_where_tensor_cores_do_not(instructions):
    check(instructions(widened, [BYTES] * 2, "sm_75"), [r"IDP\.4A\.S8\.S8", r"LDS\S*\.128"], [r"IMMA\S*"])


@pytest.mark.needs("nvcc")
def test_nvcc_compiles_the_same_instructions(instructions):
    found = instructions(product, [HALVES] * 2, "sm_90", compiler.Nvcc(shutil.which("nvcc")))
    check(found, [*TENSOR_CORES, r"LDGSTS\S*\.128"], NARROW)
