"""Generated source fits 120 columns whatever the program, and says what it computes."""

import functools
import re

import numpy as np
import pytest

import kernelgen as kg
from benchmarks.rows import WORKLOADS
from benchmarks.rows.models import Model
from benchmarks.rows.scheduled import ByHand
from kernelgen import te, tir
from kernelgen._compiler.emit.layout import wrapped
from kernelgen.backends import resolve_target
from tests.conformance.harness import build, spread

CUDA = "cuda -arch=sm_80"
DIALECTS = ["c", "opencl -device=intel_graphics", CUDA, "rocm", "metal", "vulkan", "opengl"]
LONG = "a_name_that_goes_on_" * 8


def too_wide(source):
    return [line for line in source.splitlines() if len(line) > 120]


def sources_of(row, target):
    if isinstance(row, Model):
        mod, params = row.imported()
        return [kg.graph.build(mod, target, params=params).get_source()]
    inputs = row.arguments() if row.kind == "program" else [np.empty(*typed) for typed in row.typed[:-1]]
    return [
        kg.build(*spelling(target), target).get_source()
        if isinstance(spelling, ByHand)
        else kg.jit(spelling, target).source(*inputs)
        for spelling in row.spelled_for("kernelgen")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("dialect", ["c", "opencl", CUDA], ids=["c", "opencl", "cuda"])
@pytest.mark.parametrize(
    "row",
    [
        pytest.param(row, id=row.name, marks=[pytest.mark.needs("models")] * isinstance(row, Model))
        for row in WORKLOADS
        if row.kind != "program" or row.name in ("program-lu", "program-mandelbrot")
    ],
)
def test_no_line_of_a_harness_row_is_too_wide(row, dialect, monkeypatch):
    monkeypatch.setattr(kg.target.Target, "from_device", resolve_target)  # the schedules by hand would ask a device
    source = "\n".join(sources_of(row, dialect))
    assert "// Computes " in source
    assert not too_wide(source)


def long_names(count=6):
    n = te.var(f"n_{LONG}")
    arrays = [te.placeholder((n,), name=f"{LONG}{k}") for k in range(count)]
    scales = [te.var(f"scale_{LONG}", "float32") for _ in arrays]

    def element(i):
        terms = [te.exp(array[i] * scale) * array[n - 1 - i] for array, scale in zip(arrays, scales, strict=True)]
        return te.if_then_else(arrays[0][i] > 0, sum(terms), te.max(terms[0], terms[1]))

    B = te.compute((n,), element, name=f"result_{LONG}")
    return spread(B, lanes=4), [*arrays, *scales, B]


def deep_nest(depth=40):
    A = te.placeholder((2,), name=LONG)

    def count(ins, outs):
        ib = tir.ir_builder.create()
        a, out = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])

        def nest(level):
            out[0] = out[0] * 0.5 + a[level % 2] * a[1 - level % 2] if level else a[0]
            if level < depth:
                with ib.if_scope(a[0] * a[1] + level < out[0] + 1000):
                    nest(level + 1)

        nest(0)
        return ib.get()

    B = te.extern((1,), [A], count, name=f"result_{LONG}")
    return te.create_schedule(B.op), [A, B]


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.split()[0])
@pytest.mark.parametrize("program", [long_names, deep_nest])
def test_no_line_of_an_awkward_program_is_too_wide(program, dialect):
    assert not too_wide(build(*program(), dialect, name=LONG).get_source())


def test_statements_that_are_cut_and_wrapped_compute_the_same(target):
    random = np.random.default_rng(0)
    arrays, scales = random.standard_normal((3, 37), np.float32), random.random(3, np.float32)
    terms = [np.exp(array * scale) * array[::-1] for array, scale in zip(arrays, scales, strict=True)]
    out = kg.nd.empty((37,), "float32", device := kg.device(target))
    build(*long_names(3), target, name=LONG)(*(kg.nd.array(array, device) for array in arrays), *scales, out)
    expected = np.where(arrays[0] > 0, sum(terms), np.maximum(terms[0], terms[1]))
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-5, atol=1e-5)


def test_a_long_guarded_read_stays_behind_its_guard():
    A = te.placeholder((64,), name=LONG)
    B = te.compute((64,), lambda i: te.if_then_else(i > 2, A[i - 1] * A[i - 2] / A[i - 3], 0.0), name="B")
    code = build(spread(B), [A, B], CUDA).get_source().partition("__global__")[2]
    assert not re.search(r"a_name\w+\[", re.split(r"\?|\bif\b", code)[0])


@pytest.mark.parametrize(
    "line",
    [
        "    x = " + functools.reduce(lambda inner, k: f"function_{k}(a[{k}] + b, {inner})", range(100), "y") + ";",
        "    x = " + " : ".join(f"i == {k} ? table[{k}]" for k in range(2000)) + " : 0;",
        '    asm volatile("add %0, (%1; // , ?" : "=r"(' + LONG[:48] + ') : "r"(' + LONG[:48] + "));",
        " " * 200 + f"(void)&{LONG[:48]}[{LONG[:48]} - -1]; // no prefetch",
        "#if " + " && ".join(["defined(__SOME_FEATURE__)"] * 9),
    ],
    ids=["nested", "chain", "string", "comment", "directive"],
)
def test_wrapping_changes_only_white_space(line):
    tokens = re.compile(r'"[^"]*"|//.*|\w+|[-+&|<>=!]+|\S').findall
    assert tokens(wrapped(line).replace("\\\n", "")) == tokens(line)
    assert not too_wide(wrapped(line))
    assert not line.startswith("#") or wrapped(line).count("\n") == wrapped(line).count("\\\n")


def test_the_users_own_source_is_not_wrapped():
    own = f"static float twice(float x) {{ return x + x; /* {LONG} */ }}"
    A = te.placeholder((8,), name="A")
    B = te.compute((8,), lambda i: tir.call_extern("float32", "twice", A[i]), name="B")
    s = te.create_schedule(B.op)
    s[B].pragma(B.op.axis[0], "import_c", own)
    assert too_wide(kg.build(s, [A, B], "c").get_source()) == [own]


@pytest.mark.parametrize(
    ("dialect", "launch"),
    [(CUDA, "Launched as 4 blocks of 8 threads."), ("c", "Called as a function. The cores share the loop over bx.")],
)
def test_a_kernel_opens_with_what_it_computes_and_how_it_is_launched(dialect, launch):
    A, k = te.placeholder((32, 5), name="prices\\\n*/"), te.reduce_axis((0, 5), name="day")
    B = te.compute((32,), lambda item: te.sum(A[item, k], axis=k), name="total")
    heading = f"// Computes total:\n//   total[item] = sum(prices[item, day] for day in range(5))\n// {launch}\n"
    assert heading in build(spread(B), [A, B], dialect).get_source()


def test_masks_are_hexadecimal_and_temporaries_say_what_they_hold():
    source = kg.jit(lambda x, y: (((x - y) * (x - y)) & 0xFF00).sum(1), CUDA).source(*np.zeros((2, 64, 4096), "uint32"))
    assert "& 0xff00u" in source and "__shfl_down_sync(0xffffffffu," in source
    assert "x_difference * x_difference" in source


def test_loops_that_nobody_has_named_are_named_for_their_role():
    x = np.ones((6, 8, 40, 50), "float32")
    for function in (kg.ops.nn.softmax, lambda x: x.transpose(3, 0, 1, 2).sum(0), lambda x: x.sum((0, 2))):
        for jitted in (kg.jit(function, "c"), kg.jit(function, CUDA)):
            assert not re.search(r"\b(i|k|ax)\d\b|_[cv]\b", f"{jitted.schedule(x)}{jitted.source(x)}")


def test_a_comment_tells_two_axes_of_one_name_apart():
    A, k = te.placeholder((4, 5), name="A"), te.reduce_axis((0, 5), name="i")
    B = te.compute((4,), lambda i: te.sum(A[i, k], axis=k), name="B")
    assert "B[i] = sum(A[i, i_1] for i_1 in range(5))" in build(spread(B), [A, B], "c").get_source()


def test_a_gathers_comment_leaves_out_its_flags():
    source = kg.jit(lambda x, ids: x[ids], "c").source(np.ones((5, 4)), np.arange(3))
    assert "faults" in source and "// Computes slice:" in source


def test_the_last_piece_of_a_dynamic_row_stops_at_its_end():
    double = kg.jit(lambda x: x * 2, "c", dynamic={"x": [0]})
    for size in (0, 3, 16, 37, 16384, 16384 + 35):
        memory, x = np.zeros(size + 64, "float32"), np.arange(size, dtype="float32")
        double(x, out=memory[:size])
        assert (memory[:size] == x * 2).all() and not memory[size:].any()
    # The only test is whether a piece is whole.
    assert double.source(x).partition("// Computes")[2].count("if (") == 1
