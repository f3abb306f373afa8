"""The GLSL that is generated, and what a build refuses. None of this needs a driver or a compiler."""

import array
import re
from pathlib import Path

import pytest

import kernelgen as kg
from kernelgen import te, tir
from kernelgen.backends.glsl.shaders import shaders_in
from kernelgen.backends.vulkan import spirv
from tests.conformance.harness import build, spread
from tests.conformance.test_imperative import alone, extern, launch
from tests.conformance.test_source import doubling, row_sum_on
from tests.refusals import REFUSALS
from tests.runtime.programs import add_and_reverse, run_python

# With a name, a target is not completed from a device that happens to be present.
VULKAN, OPENGL = "vulkan -device_name=any", "opengl -device_name=any"
NARROW = " -supports_int8 -supports_int16 -supports_8bit_buffer -supports_16bit_buffer"
each_dialect = pytest.mark.parametrize("dialect", [VULKAN, OPENGL], ids=["vulkan", "opengl"])


def source(program, dialect):
    return build(*program, dialect, name="f").get_source("glsl")


def increment(dtype, lanes=1):
    A = te.placeholder((64,), dtype, name="A")
    B = te.compute((64,), lambda i: A[i] + 1, name="B")
    return spread(B, lanes=lanes), [A, B]


def sum_of_scalars(count):
    scalars = [te.var(f"x{k}") for k in range(count)]
    B = te.compute((1,), lambda i: sum(scalars), name="B")
    return spread(B), [*scalars, B]


@each_dialect
def test_arrays_keep_their_names_and_arithmetic_is_precise(dialect):
    text = source(doubling(1024), dialect)
    assert "restrict readonly buffer Array0 { float prices[]; };" in text
    assert "precise float prices_scaled = prices[item] * 2.0;\n    doubled[item] = prices_scaled;" in text


@each_dialect
def test_an_array_that_is_only_accessed_in_vectors_is_an_array_of_them(dialect):
    assert "{ vec4 prices[]; }" in source(doubling(1024, lanes=4), dialect)
    assert "{ float prices[]; }" in source(doubling(1001, lanes=4), dialect)


def test_bytes_share_words_unless_the_target_can_address_them():
    assert "{ uint8_t B[]; }" in source(increment("uint8"), VULKAN + NARROW)
    assert "atomicOr(B[" in source(increment("uint8"), OPENGL)
    assert "atomic" not in source(increment("uint8", lanes=4), OPENGL)


def test_scalars_are_push_constants_while_they_fit():
    assert "layout(push_constant)" in source(sum_of_scalars(32), VULKAN)
    assert "layout(std140, binding = 1) uniform" in source(sum_of_scalars(33), VULKAN)
    assert "layout(push_constant)" in source(sum_of_scalars(33), VULKAN + " -max_push_constants_size=256")
    assert "push_constant" not in source(sum_of_scalars(1), OPENGL)


def test_each_kernel_becomes_a_shader_and_only_one_with_a_loop_is_guarded():
    first, second = shaders_in(add_and_reverse(VULKAN).get_source(), guards_loops=True).values()
    assert [shader.text.count("void main()") for shader in (first, second)] == [1, 1]
    assert (" A[]" in first.text, " A[]" in second.text, first.is_guarded) == (True, False, False)
    [looping] = shaders_in(source(row_sum_on(32), VULKAN), guards_loops=True).values()
    assert looping.is_guarded
    assert "layout(std430, binding = 3) buffer LoopGuard_" in looping.text


def many_inputs():
    inputs = [te.placeholder((4,)) for _ in range(16)]
    B = te.compute((4,), lambda i: sum(A[i] for A in inputs))
    return spread(B), [*inputs, B]


def long_atomic():
    def write(ib, out):
        launch(ib, 1, 4)
        ib.atomic_add(out, 0, 1)

    B = extern((1,), [], write, dtype="int64")
    return alone(B), [B]


def passing_a_pointer():
    def code(ins, outs):
        return tir.call_extern("int32", "fill", outs[0].access_ptr("w"))

    B = te.extern((4,), [], code, name="B", dtype="float32")
    return alone(B), [B]


@pytest.mark.parametrize(
    ("program", "options", "words"),
    [
        (lambda: increment("float64"), "", "uses float64, which the target does not have"),
        (lambda: increment("uint64"), " -supports_int64=0", "uses uint64, which the target does not have"),
        (long_atomic, "", "uses atomic operations on int64"),
        (many_inputs, "", "uses 17 arrays, but the target can pass only 16"),
        (passing_a_pointer, "", "passes a pointer to B"),
    ],
)
def test_what_the_target_lacks_is_refused_by_name_at_the_users_line(program, options, words):
    with pytest.raises(kg.CompileError, match=f"(?s)test_.*{words}"):
        source(program(), VULKAN + options)


def test_the_docs_list_each_refusal_that_the_suites_accept():
    for test, kinds, words in REFUSALS:
        for kind in kinds:
            [page] = (Path(__file__).parents[3] / "docs").glob(f"*{kind}*.md")
            assert test in page.read_text()
            assert words in page.read_text()


def test_float_controls_go_where_spirv_wants_them():
    header, shader, int64 = [0x07230203, 0x10300, 0, 9, 0], [2 << 16 | 17, 1], [2 << 16 | 17, 11]
    model, entry, single = [3 << 16 | 14, 0, 1], [4 << 16 | 15, 5, 7, 0], [3 << 16 | 22, 8, 32]
    module = array.array("I", header + shader + int64 + model + entry + single).tobytes()
    extension = [7 << 16 | 10, *array.array("I", b"SPV_KHR_float_controls\0\0")]
    controlled = [*header, *shader, *int64, 2 << 16 | 17, 4466, *extension, *model, *entry, 4 << 16 | 16, 7, 4461, 32]
    assert spirv.features_of(module) == ["int64"]
    assert list(array.array("I", spirv.with_float_controls(module, [("SignedZeroInfNanPreserve", 32)]))) == [
        *controlled,
        *single,
    ]


def test_without_drivers_the_devices_are_absent_in_silence_and_the_error_says_what_to_install():
    script = """
        import sys, kernelgen as kg
        assert not {"vulkan", "moderngl"} & sys.modules.keys()
        for device in (kg.vulkan(), kg.opengl()):
            assert not device.exist and not kg.runtime.enabled(device.kind)
            try:
                kg.nd.empty((1,), device=device)
            except kg.DeviceError as error:
                print(error)
    """
    hidden = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_FILENAMES"), "/absent.json")
    lines = run_python(script, **hidden).splitlines()
    assert [bool(re.search("(pip|apt) install", line)) for line in lines] == [True, True]
