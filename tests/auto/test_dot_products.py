"""Contractions of narrow types run on dot instructions, exactly, and as plain arithmetic where there are none."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import kernelgen as kg
from kernelgen import te
from kernelgen.errors import ScheduleError

RANDOM = np.random.default_rng(0)
BYTES = ("int8", "uint8")
# A stated instruction that this processor lacks runs as its template's plain C.
VNNI = "c -supports_avx512_vnni=1"
BF16 = "c -supports_avx512_bf16=1"
NO_VNNI = "c -supports_avx512_vnni=0 -supports_avx_vnni=0"


def extremes(shape, dtype):
    """Mostly the ends of the type's range, where a sum of two products would saturate."""
    info = np.iinfo(dtype)
    ends = RANDOM.choice([info.min, info.max], shape)
    return np.where(RANDOM.random(shape) < 0.7, ends, RANDOM.integers(info.min, info.max, shape)).astype(dtype)


def run(define, arrays, target, shapes=None, schedule=None):
    """Gives the result and the source."""
    shapes = shapes or [each.shape for each in arrays]
    inputs = [te.placeholder(shape, str(each.dtype)) for shape, each in zip(shapes, arrays, strict=True)]
    output = define(*inputs)
    module = kg.build(schedule(output) if schedule else kg.auto_schedule(output, target), [*inputs, output], target)

    def call(shape, *given):
        result = kg.nd.empty(shape, output.dtype, device := kg.device(target))
        module(*(kg.nd.array(each, device) for each in given or arrays), result)
        return result.numpy()

    return call, module.get_source()


def widened_product(a, b):
    return a.astype("int32") @ b.astype("int32")


@pytest.mark.parametrize(("left", "right"), list(itertools.product(BYTES, repeat=2)))
def test_every_mix_of_bytes_is_exact(left, right):
    a, b = extremes((9, 71), left), extremes((71, 19), right)
    call, source = run(widened_product, [a, b], VNNI)
    assert "vpdpbusd" in source
    np.testing.assert_array_equal(call((9, 19)), widened_product(a, b))


@pytest.mark.parametrize(
    ("options", "dtype", "instruction"),
    [
        (f"{NO_VNNI} -supports_avx2=1 -vector_bytes=32", "uint8", "vpmaddwd"),
        ("c -supports_avx512_vnni=0 -supports_avx_vnni=1 -vector_bytes=32", "int8", "vex%} vpdpbusd"),
        (VNNI, "int16", "vpdpwssd"),
    ],
)
def test_other_instructions_are_exact(options, dtype, instruction):
    a, b = extremes((9, 71), dtype), extremes((71, 19), dtype)
    call, source = run(widened_product, [a, b], options)
    assert instruction in source
    np.testing.assert_array_equal(call((9, 19)), widened_product(a, b))


def test_zero_points_become_offsets():
    def define(a, b):
        return (a.astype("int32") - 7) @ (b.astype("int32") + 100).T

    a, b = extremes((2, 9, 30), "uint8"), extremes((17, 30), "int8")
    call, source = run(define, [a, b], VNNI)
    assert "vpdpbusd" in source
    np.testing.assert_array_equal(call((2, 9, 17)), define(a, b))


def test_sizes_may_be_symbolic():
    m, n, k = te.var("m"), te.var("n"), te.var("k")
    call, source = run(widened_product, [extremes((1, 1), "int8")] * 2, VNNI, [(m, k), (k, n)])
    assert "vpdpbusd" in source
    for rows, columns, depth in ((1, 1, 1), (7, 70, 133), (13, 3, 64), (2, 2, 0)):
        a, b = extremes((rows, depth), "int8"), extremes((depth, columns), "int8")
        np.testing.assert_array_equal(call((rows, columns), a, b), widened_product(a, b))


@pytest.mark.parametrize(("layout", "channels", "groups"), [("NCHW", 3, 1), ("NHWC", 16, 1), ("NHWC", 14, 2)])
def test_convolutions_are_exact(layout, channels, groups):
    def define(x, w):
        return kg.ops.nn.conv2d(x, w, 2, 1, groups=groups, layout=layout, kernel_layout="OIHW", out_dtype="int32")

    x, w = extremes((1, channels, 9, 9), "int8"), extremes((16, channels // groups, 3, 3), "int8")
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))[0, :, ::2, ::2]
    grouped = windows.reshape(groups, -1, 5, 5, 3, 3), w.reshape(groups, 16 // groups, -1, 3, 3)
    expected = np.einsum("gcyxij,gocij->goyx", *grouped, dtype="int32").reshape(1, 16, 5, 5)
    order = ["NCHW".index(letter) for letter in layout]
    call, source = run(define, [x.transpose(order).copy(), w], VNNI)
    assert "vpdpbusd" in source
    np.testing.assert_array_equal(call(expected.transpose(order).shape), expected.transpose(order))


def test_transposed_convolutions_are_exact():
    def define(x, w):
        return kg.ops.nn.conv1d_transpose(x.astype("int32") + 3, w.astype("int32") - 5, 2)

    x, w = extremes((1, 7, 9), "int8"), extremes((7, 8, 3), "int8")
    expected = np.zeros((1, 8, 19), "int32")
    for tap in range(3):
        expected[0, :, tap : tap + 18 : 2] += (w[:, :, tap].T.astype("int32") - 5) @ (x[0].astype("int32") + 3)
    call, source = run(define, [x, w], VNNI)
    assert "vpdpbusd" in source
    np.testing.assert_array_equal(call(expected.shape), expected)


def test_narrow_sums_wrap():
    a, b = extremes((9, 21), "int8"), extremes((21, 16), "int8")
    call, source = run(lambda a, b: a @ b, [a, b], VNNI)
    assert "vpdpbusd" in source
    np.testing.assert_array_equal(call((9, 16)), a @ b)


def test_vector_types_are_left_alone():
    a, k = te.placeholder((16, 16), "int8x4"), te.reduce_axis((0, 16))
    c = te.compute((16, 16), lambda i, j: te.sum(a[i, k].astype("int32x4") * a[k, j].astype("int32x4"), axis=k))
    assert "tensorize" not in str(kg.auto_schedule(c, VNNI))


def test_words_lie_as_their_elements_do():
    a, b = te.placeholder((16, 64), "uint8"), te.placeholder((24, 64), "int8")
    assert kg.auto_schedule(widened_product(a, b.T), VNNI).find("matmul.right").shape == (24, 16)


def test_the_weights_of_attention_are_not_packed():
    """With a softmax, it would be streamed."""
    q = te.placeholder((te.var("n"), 64), "bfloat16")
    assert str(kg.auto_schedule(kg.ops.nn.sigmoid(q @ q.T) @ q, BF16)).count("tensorize") == 1


@pytest.mark.parametrize("options", [VNNI, f"{NO_VNNI} -supports_avx2=1", f"{NO_VNNI} -supports_avx2=0"])
def test_constant_weights_are_packed_once_and_stay_small(options, tmp_path):
    x, w = extremes((16, 1024), "int8"), extremes((256, 1024), "int8")
    given = kg.graph.var("x", shape=x.shape, dtype="int8")
    product = kg.graph.nn.dense(given, kg.graph.const(w), out_dtype="int32")
    library = kg.graph.build(kg.graph.Function([given], product), options)
    library.export_library(tmp_path / "model.so")
    assert (tmp_path / "model.so").stat().st_size < 1.5 * w.nbytes
    model = kg.graph.GraphModule(library["default"](kg.cpu()))
    model.run(x=x)
    np.testing.assert_array_equal(model.get_output(0).numpy(), widened_product(x, w.T))


def test_automatic_schedules_are_exact_on_every_target(target):
    a, b = extremes((9, 21), "uint8"), extremes((21, 16), "int8")
    np.testing.assert_array_equal(run(widened_product, [a, b], target)[0]((9, 16)), widened_product(a, b))


@pytest.mark.parametrize(
    ("target_text", "features"),
    [
        ("c -mtriple=x86_64 -mcpu=x86-64", ""),
        ("c -mtriple=x86_64 -mcpu=alderlake", "avx2 avx_vnni"),
        ("c -mtriple=x86_64 -mcpu=cooperlake -mattr=-avx512bf16", "avx2 avx512_vnni"),
        ("c -mtriple=aarch64 -mcpu=cortex-a53", ""),
        ("c -mtriple=aarch64 -mcpu=neoverse-v1", "dotprod bf16"),
        ("opencl -device_name=any", ""),
    ],
)
def test_features_follow_from_the_processor(target_text, features):
    known = ("avx2", "avx_vnni", "avx512_vnni", "avx512_bf16", "dotprod", "bf16")
    assert [name for name in known if kg.target.Target(target_text).attrs.get(f"supports_{name}")] == features.split()


def test_an_instruction_must_hold_each_element_once():
    word, repeating = kg.target.Fragment("int8", "k1 k2"), kg.target.Fragment("int8", "k1 k1")
    with pytest.raises(kg.ArgumentError, match="must hold each element once"):
        kg.target.MatrixInstruction("dot", "dot", word, repeating, kg.target.Fragment("int32"))


def test_a_padding_may_be_spelled_in_the_sum():
    def define(x, w):
        tap, c = te.reduce_axis((0, 3)), te.reduce_axis((0, 8))

        def element(i, o):
            value = te.if_then_else(te.all(i + tap >= 1, i + tap <= 20), x[i + tap - 1, c], te.const(9, "uint8"))
            return te.sum(value.astype("int32") * w[tap, c, o].astype("int32"), axis=[tap, c])

        return te.compute((20, 16), element)

    x, w = extremes((20, 8), "uint8"), extremes((3, 8, 16), "int8")
    call, source = run(define, [x, w], VNNI)
    assert "vpdpbusd" in source
    windows = sliding_window_view(np.pad(x, [(1, 1), (0, 0)], constant_values=9), 3, 0)
    np.testing.assert_array_equal(call((20, 16)), np.einsum("ict,tco->io", windows, w, dtype="int32"))


def test_bfloat16_keeps_subnormals():
    def define(a, b):
        return kg.ops.matmul(a, b, out_dtype="float32")

    a, b = (RANDOM.integers(-8, 8, shape).astype("float64") for shape in ((9, 33), (33, 20)))
    call, source = run(define, [a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16)], BF16)
    assert "vdpbf16ps" in source
    # Ordinary values, the least that the instruction gets, subnormal factors on each side, and subnormal sums.
    for scales in ((0, 0), (-56, -56), (-130, 100), (100, -130), (-70, -70)):
        x, y = a * 2.0 ** scales[0], b * 2.0 ** scales[1]
        np.testing.assert_array_equal(call((9, 20), x.astype(ml_dtypes.bfloat16), y.astype(ml_dtypes.bfloat16)), x @ y)


@pytest.mark.filterwarnings("ignore:(?s).*least is bound or parallel")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("vpdpbusd", "int8"), ("dot_int16_uint8", "int8"), ("bfdot", "bfloat16"), ("dot_float16_float16", "float16")],
)
def test_every_target_runs_dot_products(target, name, dtype):
    def schedule(output):
        s = te.create_schedule(output)
        s[output].tensorize(output.op.reduce_axis[0], name)
        for stage in s.stages:
            if stage.op.name == "astype":
                stage.compute_inline()
            elif stage.op.name.startswith(output.name) and stage.op.axis:
                stage.parallel(stage.op.axis[0])
        assert s.find("matmul.left").dtype == "uint32"
        return s

    sums = "float32" if "float" in dtype else "int32"
    a, b = (extremes(shape, "int8").astype(dtype) for shape in ((3, 7), (7, 5)))
    call, _ = run(lambda a, b: a.astype(sums) @ b.astype(sums), [a, b], target, schedule=schedule)
    np.testing.assert_array_equal(call((3, 5)), widened_product(a, b))


@pytest.mark.parametrize(
    ("term", "name", "reason"),
    [
        (lambda a, b: (a.astype("int32") * 2) * b.astype("int32"), "sdot", "int8 do not hold every value"),
        (lambda a, b: (a * b).astype("int32"), "sdot", "may wrap in int8"),
        (lambda a, b: a.astype("int32") + b.astype("int32"), "sdot", "not a plain product"),
        (lambda a, b: a.astype("int32") * b.astype("int32"), "dot", "or name an instruction"),
    ],
)
def test_what_is_no_dot_product_is_refused(term, name, reason):
    a, b, k = te.placeholder((16, 16), "int8"), te.placeholder((16, 16), "int8"), te.reduce_axis((0, 16))
    c = te.compute((16, 16), lambda i, j: te.sum(term(a[i, k], b[k, j]), axis=k))
    with pytest.raises(ScheduleError, match=reason):
        te.create_schedule(c)[c].tensorize(k, name)
