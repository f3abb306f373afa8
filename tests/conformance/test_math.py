"""Every math function, in every float type, within the error that OpenCL allows."""

import math
import platform
import re

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen._core.target.target import capabilities_of
from kernelgen.backends.cpu.compiler import find_compiler
from tests.conformance.elementwise import Case, check_elementwise, edge_values, every_form, every_pair
from tests.conformance.harness import FLOATS, SMALL_FLOATS, Built, like, spread

# NumPy's function, and the ulps allowed.
APPROXIMATE = {
    "sqrt": (np.sqrt, 3),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
    "exp": (np.exp, 3),
    "exp2": (np.exp2, 3),
    "exp10": (lambda x: 10**x, 3),
    "log": (np.log, 3),
    "log2": (np.log2, 3),
    "log10": (np.log10, 3),
    "log1p": (np.log1p, 2),
    "erf": (np.vectorize(math.erf), 16),
    "sin": (np.sin, 4),
    "cos": (np.cos, 4),
    "tan": (np.tan, 5),
    "asin": (np.arcsin, 4),
    "acos": (np.arccos, 4),
    "atan": (np.arctan, 5),
    "sinh": (np.sinh, 4),
    "cosh": (np.cosh, 4),
    "tanh": (np.tanh, 5),
    "asinh": (np.arcsinh, 4),
    "acosh": (np.arccosh, 4),
    "atanh": (np.arctanh, 5),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 6),
}
APPROXIMATE_OF_TWO = {"power": (np.power, 16), "atan2": (np.arctan2, 6), "hypot": (np.hypot, 4)}
EXACT = {name: getattr(np, name) for name in ("abs", "floor", "ceil", "trunc", "isnan", "isinf", "isfinite")}
EXACT |= {"round": np.rint, "nearbyint": np.rint}
EXACT_OF_TWO = {name: getattr(np, name) for name in ("fmod", "copysign", "nextafter")}


def in_double(function):
    return lambda *operands: function(*(x.astype("float64") for x in operands)).astype(operands[0].dtype)


def cases(dtype, approximate, exact):
    return {name: Case(getattr(te, name), function) for name, function in exact.items()} | {
        name: Case(getattr(te, name), in_double(function), 1 if dtype in SMALL_FLOATS else ulps)
        for name, (function, ulps) in approximate.items()
    }


@every_form
@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_one_value(target, dtype, form):
    ordinary = np.random.default_rng(0).normal(0, [[0.01], [0.5], [5]], (3, 12)).ravel().astype(dtype)
    check_elementwise(target, form, cases(dtype, APPROXIMATE, EXACT), np.concatenate([edge_values(dtype), ordinary]))


@every_form
@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_two_values(target, dtype, form):
    x, y = every_pair(edge_values(dtype), edge_values(dtype))
    exponents = np.resize(np.int32([0, 1, -1, 7, -20, 140, -140, 2**31 - 1, -(2**31)]), x.shape)
    functions = {
        name: case._replace(ours=lambda x, y, _, c=case: c.ours(x, y), numpy=lambda x, y, _, c=case: c.numpy(x, y))
        for name, case in cases(dtype, APPROXIMATE_OF_TWO, EXACT_OF_TWO).items()
    }
    # Between two zeros, NumPy's float16 takes the first, and its other types the second.
    functions["nextafter"] = functions["nextafter"]._replace(signed_zeros=dtype != "float16")
    ldexp = Case(lambda x, _, e: te.ldexp(x, e), lambda x, _, e: np.ldexp(x.astype("float64"), e).astype(dtype))
    check_elementwise(target, form, functions | {"ldexp": ldexp}, x, y, exponents)


@every_form
def test_functions_of_integers(target, form):
    functions = {
        "sqrt": Case(te.sqrt, lambda x: np.sqrt(x.astype("float32")), ulps=3),
        "floor": Case(te.floor, np.copy),
        "round": Case(te.round, np.copy),
        "isnan": Case(te.isnan, np.isnan),
        "isfinite": Case(te.isfinite, np.isfinite),
        "ldexp": Case(lambda x: te.ldexp(1.5, x), lambda x: np.ldexp(np.float32(1.5), x.clip(-999, 999))),
    }
    check_elementwise(target, form, functions, edge_values("int64"))


# The functions that kernelgen itself defines for CPUs, and the ulps that they keep to.
ON_CPUS = {"exp": 1.5, "exp2": 1.5, "log": 1.5, "log2": 2, "log1p": 2, "tanh": 3, "erf": 2, "rsqrt": 1.5}
ON_CPUS_IN_FLOAT32 = {"sin": 2.5, "cos": 2.5}
SAMPLES = 2**18


def dense_sample(dtype):
    """Evenly spaced bit patterns, ordinary values, and every neighbour of the places where something changes."""
    info, bits = np.finfo(dtype), f"uint{np.finfo(dtype).bits}"
    patterns = np.arange(SAMPLES, dtype=bits) * (np.iinfo(bits).max // SAMPLES | 1)
    ends = np.array([info.smallest_subnormal, info.tiny, info.max], "float64")
    logarithms = [*np.log(ends), *np.log2(ends), np.log(ends[0]) - np.log(2), np.log2(ends[0]) - 1]
    places = np.array([0, *ends, *logarithms, 0.5**0.5, 2**0.5, 1, 4, 6, 20, 12000, np.inf], dtype)
    neighbours = abs(places).view(bits)[:, None] + np.arange(-256, 256).astype(bits)
    ordinary = np.random.default_rng(0).uniform(0, [[1], [8], [110], [1100]], (4, SAMPLES // 16))
    quadrants = np.arange(2**13) * np.pi / 2
    positive = np.concatenate([neighbours.view(dtype).ravel(), ordinary.ravel().astype(dtype), quadrants.astype(dtype)])
    return np.concatenate([patterns.view(dtype), positive, -positive])


def as_scalars_and_vectors(target, functions, *operands):
    inputs = list(map(like, operands))
    results = []
    for lanes in (1, 16):
        outputs = te.compute(inputs[0].shape, lambda i: [function(*(A[i] for A in inputs)) for function in functions])
        outputs = outputs if len(functions) > 1 else [outputs]
        built = Built(spread(outputs[0], threads=64, lanes=lanes), [*inputs, *outputs], target)
        results.append(built.run(*operands, *(operands[0] for _ in outputs)))
    return zip(*results, strict=True)


def assert_within(name, actual, true, ulps, *operands):
    """`true` has more bits than `actual`. Infinities, NaN and the sign of a zero must be exact."""
    rounded = true.astype(actual.dtype)
    step = np.spacing(np.minimum(abs(rounded), np.finfo(actual.dtype).max / 1.5))
    is_close = (abs(actual - true) / step <= ulps) & np.isfinite(rounded) & (true != 0)
    is_right = (is_close | (actual == rounded)) & (np.signbit(actual) == np.signbit(true))
    wrong = np.flatnonzero(~(is_right | (np.isnan(actual) & np.isnan(true))))
    assert not wrong.size, [(name, [x[k] for x in operands], actual[k], true[k]) for k in wrong[:3]]


def check_densely(target, dtype):
    is_gpu = capabilities_of(kg.target.Target.from_device(target)).is_gpu
    limits, x = ON_CPUS | (ON_CPUS_IN_FLOAT32 if dtype == "float32" else {}), dense_sample(dtype)
    results = as_scalars_and_vectors(target, [getattr(te, name) for name in limits], x)
    # Python's erf, and a long double that is only a double, may be an ulp out themselves.
    wide, slack = ("float64", 0) if dtype == "float32" else (np.longdouble, 1)
    with np.errstate(all="ignore"):
        for name, (scalars, vectors) in zip(limits, results, strict=True):
            function, allowed = APPROXIMATE[name]
            true = function(x.astype("float64" if name == "erf" else wide)).astype(wide)
            assert_within(name, vectors, true, (allowed if is_gpu else limits[name]) + slack, x)
            assert is_gpu or np.array_equal(scalars, vectors, equal_nan=True), name


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_dense_sample_of_bit_patterns(target, dtype):
    check_densely(target, dtype)


def test_a_dense_sample_on_the_oldest_processor():
    """An x86 one cannot fuse a multiply and an add."""
    check_densely("c -mcpu=x86-64" if platform.machine() == "x86_64" else "c -mcpu=generic", "float32")


@pytest.mark.large
def test_powers_over_the_whole_range(target):
    x, random = dense_sample("float32"), np.random.default_rng(0)
    with np.errstate(all="ignore"):
        y = (random.uniform(-155, 135, x.shape) / np.log2(abs(x))).astype("float32")
        y = np.where(random.random(x.shape) < 0.5, np.rint(y), y)
        small = every_pair(np.arange(-16, 16, dtype="float32"), np.arange(7, dtype="float32"))
        x, y = (np.concatenate(parts) for parts in zip(small, (x + 0, y), strict=True))
        true = x.astype("float64") ** y
        [(scalars, vectors)] = as_scalars_and_vectors(target, [te.power], x, y)
        is_gpu = capabilities_of(kg.target.Target.from_device(target)).is_gpu
        # Under one ulp, whole powers of whole numbers are exact.
        assert_within("power", vectors, true, 16 if is_gpu else 0.51, x, y)
    assert is_gpu or np.array_equal(scalars, vectors, equal_nan=True)


def test_vectors_stay_vectors_in_the_assembly(tmp_path):
    """For AVX2 and AVX-512, on a machine whose compiler knows them; elsewhere, only that nothing is called."""
    X, Y, U = te.placeholder((16,)), te.placeholder((16,)), te.placeholder((16,), "uint8")
    names = [*ON_CPUS, "sigmoid", "sqrt", "abs", "floor", "ceil", "trunc", "round"]

    def everything(i):
        x, y, byte = X[i], Y[i], U[i]
        narrowed = [x.astype(dtype) for dtype in ("float16", "bfloat16", "uint8", "int16")]
        widened = [byte.astype(dtype) for dtype in ("uint16", "int32", "float32")] + [narrowed[0] * 3]
        others = [te.max(x, y), te.min(x, 6), te.copysign(x, y), x < y, kg.tir.Select(byte > 3, x, y)]
        return [*(getattr(te, name)(x) for name in names), *narrowed, *widened, *others]

    outputs, compiler = te.compute((16,), everything), find_compiler()
    for name in ["c -mcpu=haswell", "c -mcpu=skylake-avx512"] if compiler.machine == "x86_64" else ["c"]:
        s = te.create_schedule(outputs[0].op)
        s[outputs[0]].vectorize(outputs[0].op.axis[0])
        (tmp_path / "kernel.c").write_text(kg.build(s, [X, Y, U, *outputs], name).get_source())
        compiler.run(*compiler.kernel_flags(kg.target.Target(name)), "-c", "-save-temps", "kernel.c", folder=tmp_path)
        instructions = set(re.findall(r"^\t([a-z]\w*)", (tmp_path / "kernel.s").read_text(), re.MULTILINE))
        one_lane = r"call.?|bl|vp(extr|insr).|movzb.|v(?!mov|broadcast).*ss[lq]?"
        assert len(instructions) > 20
        assert not [instruction for instruction in instructions if re.fullmatch(one_lane, instruction)]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_narrow_integers_fill_a_vector_register(target, dtype):
    x, y = every_pair(edge_values(dtype), edge_values(dtype))
    X, Y = like(x), like(y)
    Z = te.compute(
        x.shape, lambda i: te.max(X[i] * 3, Y[i]) + (te.abs(X[i]) >> 2) // Y[i] + Y[i].astype("uint8").astype(dtype)
    )
    built = Built(spread(Z, threads=1, lanes=32), [X, Y, Z], target)
    with np.errstate(all="ignore"):
        built.check(x, y, np.maximum(x * 3, y) + (abs(x) >> 2) // y + y.astype("uint8").astype(dtype))
    capabilities = capabilities_of(kg.target.Target.from_device(target))
    if not capabilities.is_gpu:
        lanes = min(2 * capabilities.max_vector_lanes, 16 if capabilities.has_blocks else 32)
        assert f"{lanes}_unaligned" in built.module.get_source()
