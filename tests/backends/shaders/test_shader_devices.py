"""What Vulkan and OpenGL must both do, besides the suites that every target runs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import ops, te
from tests.conformance.harness import DTYPES, Built, assert_same, bind, build, check, like, sample, spread
from tests.conformance.test_imperative import alone, extern, launch
from tests.conformance.test_math import APPROXIMATE, APPROXIMATE_OF_TWO, ON_CPUS, assert_within, dense_sample
from tests.runtime.programs import add_and_reverse, check_add_and_reverse, run_python
from tests.runtime.test_strain import on_threads

pytestmark = pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=pytest.mark.needs(k)) for k in ("vulkan", "opengl")]
)


def check_copies(device, dtypes, sizes):
    random = np.random.default_rng(0)
    for dtype in dtypes:
        scalar, _, lanes = dtype.partition("x")
        for size in sizes:
            shape = (size, int(lanes)) if lanes else (size,)
            values = random.integers(0, 2 if scalar == "bool" else 120, shape).astype(scalar)
            first = kg.nd.empty((size,), dtype, device).copyfrom(values)
            second = first.copyto(device)
            first.copyfrom(np.zeros_like(values))
            assert_same(second.numpy(), values)
            assert not first.numpy().any()


def test_copies_of_every_dtype_and_size(kind):
    check_copies(kg.device(kind), [*DTYPES, "float32x2", "float16x4", "int8x3"], [0, 1, 3, 257, 70_001])
    check_copies(kg.device(kind), ["uint8"], [2**20, 2**20 + 1])


@pytest.mark.parametrize("count", [1, 16, 17, 300])
def test_queued_calls_each_keep_their_own_scalars(kind, count):
    """Sixteen fill the push constants that every device has. Three hundred fill a batch's uploads before its end."""
    scalars = [te.var(f"x{k}", ["int32", "int64"][k % 2]) for k in range(count)]
    B = te.compute((1,), lambda i: sum(x.astype("int64") * (k + 1) for k, x in enumerate(scalars)), name="B")
    module = build(spread(B, threads=1), [*scalars, B], kind)
    calls = np.random.default_rng(0).integers(-1000, 1000, (300, count))
    outputs = [kg.nd.empty((1,), "int64", kind) for _ in calls]
    for values, output in zip(calls.tolist(), outputs, strict=True):
        module(*values, output)
    assert [output.numpy()[0] for output in outputs] == list(calls @ np.arange(1, count + 1))


def test_threads_each_build_kernels_and_launch_them_back_to_back(kind):
    values = sample(1000)
    shared = kg.nd.array(values, kind)

    def work(number):
        A, modules = like(values), []
        for step in range([10, 1, 3, 5][number]):
            B = te.compute(values.shape, lambda i, step=step: A[999 - i] + step, name="B")
            modules.append(build(spread(B, threads=64), [A, B], kind))
        arrays, expected = [shared, *(kg.nd.empty(values.shape, device=kind) for _ in modules)], values
        for _ in range(20):
            for module, before, after in zip(modules, arrays, arrays[1:], strict=False):
                module(before, after)
        for step, array in enumerate(arrays[1:]):
            expected = expected[::-1] + step
            assert_same(array.numpy(), expected)

    on_threads(work)


def test_arrays_that_are_dropped_or_overwritten_do_not_harm_queued_work(kind):
    module, count = add_and_reverse(kind), 2**18 + 4
    module_input, results = kg.nd.empty((8,), device=kind), []
    for value in range(6):
        module(kg.nd.array(np.full(count - 8, value, "float32"), kind), kg.nd.empty((count - 8,), device=kind))
        results.append(kg.nd.empty((8,), device=kind))
        module(module_input.copyfrom(np.full(8, value)), results[-1])
    assert [result.numpy()[0] for result in results] == list(range(1, 7))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "bool"])
@pytest.mark.parametrize("lanes", [1, 2, 4])
def test_neighbouring_threads_write_the_parts_of_one_word(kind, dtype, lanes):
    a = (sample(96) > 0) if dtype == "bool" else sample(96, dtype)
    A = like(a)
    B = te.compute(a.shape, lambda i: A[(i + 12) % 96], name="B")
    s = te.create_schedule(B.op)
    cache = s.cache_read(A, "shared", [B])
    block, rest = s[B].split(B.op.axis[0], factor=96)
    s[cache].compute_at(s[B], block)
    bind(s[B], bx=block)
    for stage, axis in ((s[B], rest), (s[cache], cache.op.axis[0])):
        thread, lane = stage.split(axis, factor=lanes)
        bind(stage, tx=thread)
        stage.vectorize(lane)
    check(f"{kind} -supports_8bit_buffer=0", s, {A: a, B: np.roll(a, -12)})


def test_blocks_and_shared_arrays_are_sized_by_each_call(kind):
    n = te.var("n")
    A = te.placeholder((n,), "int8", name="A")

    def write(ib, source, out):
        _, i = launch(ib, 1, n)
        small, large = (ib.allocate(dtype, n, scope="shared.dyn") for dtype in ("int8", "float32"))
        small[i], large[i] = source[i], source[i].astype("float32") * 2
        ib.barrier()
        out[i] = small[n - 1 - i] + large[(i + 1) % n].astype("int8") + small[4]

    B = extern((n,), [A], write)
    built = Built(alone(B), [A, B], kind)
    for a in (sample(5, "int8"), sample(70, "int8"), sample(5, "int8", seed=1)):
        built.check(a, a[::-1] + 2 * np.roll(a, -1) + a[4])


@pytest.fixture
def serial_sum(kind):
    A = te.placeholder((te.var("n"),), "int32", name="A")
    k = te.reduce_axis((0, A.shape[0]), name="k")
    B = te.compute((1,), lambda i: te.sum(A[k], axis=k), name="total")
    module = build(spread(B, threads=1), [A, B], f"{kind} -device_name=another")

    def start(count):
        module(kg.nd.array(np.ones(count, "int32"), kind), result := kg.nd.empty((1,), "int32", kind))
        return result

    return start


def is_right_or_reported(result, count):
    try:
        return result.numpy()[0] == count
    except kg.DeviceError as error:
        return "cut this kernel's loops short" in str(error) and "test_shader_devices.py" in str(error)


def test_a_long_loop_is_right_or_reported(kind, serial_sum):
    for count in (65_533, 65_534, 65_535, 65_536, 65_537, 300_000):
        assert is_right_or_reported(serial_sum(count), count)
        assert serial_sum(60_000).numpy()[0] == 60_000


def test_a_thread_hears_of_its_own_cut_loop_after_another_has(kind, serial_sum):
    launched, found = threading.Event(), threading.Event()

    def work():
        result = serial_sum(100_000)
        launched.set()
        found.wait()
        return is_right_or_reported(result, 100_000)

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(work)
        launched.wait(60)
        is_right_or_reported(serial_sum(1), 1)
        found.set()
        assert outcome.result()


def test_a_module_for_a_larger_device_is_refused_by_name(kind):
    limits = kg.target.Target.from_device(kind).attrs
    blocks = limits["max_grid_size"][1] + 1
    B = te.compute((blocks,), lambda i: i, name="B")
    s = te.create_schedule(B.op)
    bind(s[B], by=B.op.axis[0])
    with pytest.raises(kg.DeviceError, match=f"needs {blocks:,} blocks along blockIdx.y"):
        build(s, [B], f"{kind} -max_grid_size=1,{blocks},1")(kg.nd.empty((blocks,), "int32", kind))
    count = limits["max_buffers"] + 1
    outputs = te.compute((1,), lambda i: [i + k for k in range(count)])
    with pytest.raises(kg.DeviceError, match=f"needs {count:,} arrays"):
        build(spread(outputs[0]), outputs, f"{kind} -max_buffers={count}")(
            *(kg.nd.empty((1,), "int32", kind) for _ in outputs)
        )
    with pytest.raises(kg.DeviceError, match="largest buffer"):
        kg.nd.empty((2**33,), "uint8", kind)


def test_imported_glsl_can_be_called_and_the_compilers_log_is_in_the_error(kind):
    a = sample(8)
    A = like(a)

    def calling(name):
        B = te.compute(a.shape, lambda i: kg.tir.call_pure_extern("float32", name, A[i]), name="B")
        s = spread(B)
        s[B].pragma(s[B].leaf_iter_vars[0], "import_c", "float clipped(float x) { return clamp(x, -2.0, 2.0); }")
        return s, {A: a, B: a.clip(-2, 2)}

    check(kind, *calling("clipped"))
    with pytest.raises(kg.CompileError, match="undeclared_name"):
        check(kind, *calling("undeclared_name"))


def test_an_exported_module_loads_in_another_process(kind, tmp_path):
    add_and_reverse(kind, 5).export_library(tmp_path / "f.so")
    script = """
        import sys, kernelgen as kg
        from tests.runtime.programs import check_add_and_reverse
        check_add_and_reverse(kg.runtime.load_module(sys.argv[1]), kg.device(sys.argv[2]), 5)
    """
    assert run_python(script, str(tmp_path / "f.so"), kind, KERNELGEN_GLSLANG="no-such-program") == ""


def test_a_library_of_the_first_format_still_loads(kind, pytestconfig):
    module = kg.runtime.load_module(pytestconfig.rootpath / f"tests/compiler/export/samples/version_1_{kind}.txt")
    check_add_and_reverse(module, kg.device(kind))


def test_a_jitted_function_of_more_arrays_than_one_kernel_can_have(kind):
    arrays = [sample((3, 50), seed=seed) for seed in range(40)]
    result = kg.jit(lambda *xs: ops.nn.softmax(sum(xs) / 16), target=kind)(*arrays)
    weights = np.exp(sum(arrays).astype("float64") / 16)
    np.testing.assert_allclose(result, weights / weights.sum(1, keepdims=True), rtol=1e-5)


def run_densely(kind, functions, *operands):
    inputs = list(map(like, operands))
    outputs = te.compute(inputs[0].shape, lambda i: [function(*(A[i] for A in inputs)) for function in functions])
    built = Built(spread(outputs[0], threads=64), [*inputs, *outputs], kind)
    return built.run(*operands, *(operands[0] for _ in outputs))


def wide_type(dtype):
    """And the ulps by which NumPy's answer may be out, where a long double is only a double."""
    return ("float64", 0) if dtype == "float32" else (np.longdouble, int(np.finfo(np.longdouble).bits == 64))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_functions_that_glsl_lacks_on_a_dense_sample(kind, dtype):
    names, x = [name for name in APPROXIMATE if name not in (*ON_CPUS, "sigmoid")], dense_sample(dtype)
    wide, slack = wide_type(dtype)
    for some in (names[:7], names[7:]):
        with np.errstate(all="ignore"):
            for name, actual in zip(some, run_densely(kind, [getattr(te, name) for name in some], x), strict=True):
                function, ulps = APPROXIMATE[name]
                assert_within(name, actual, function(x.astype(wide)), ulps + slack, x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_those_of_two_values_on_a_dense_sample(kind, dtype):
    x, random, (wide, slack) = dense_sample(dtype)[::5], np.random.default_rng(0), wide_type(dtype)
    functions = APPROXIMATE_OF_TWO | {"fmod": (np.fmod, 0)}
    with np.errstate(all="ignore"):
        x = x + 0  # a signalling NaN becomes a quiet one
        # Exponents that bring the power into range, values of a like size, and any at all.
        powers = random.uniform(-1.1, 1.1, x.shape) * np.finfo(dtype).maxexp / np.log2(abs(x))
        y = np.choose(random.integers(0, 3, x.shape), [powers, x * random.normal(size=x.shape), x[::-1]]).astype(dtype)
        results = run_densely(kind, [getattr(te, name) for name in functions], x, y)
        for (name, (function, ulps)), actual in zip(functions.items(), results, strict=True):
            assert_within(name, actual, function(x.astype(wide), y.astype(wide)), ulps + slack, x, y)
