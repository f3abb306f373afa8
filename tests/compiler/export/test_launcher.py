"""The generated C launcher does what the Python runtime does."""

import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te, tir
from kernelgen._runtime.calls import host_program
from tests.compiler.export.c_caller import Array, Library, Refused, describe
from tests.runtime.programs import add_and_reverse, build

pytestmark = pytest.mark.parametrize("kind", ["c", "opencl", pytest.param("cuda", marks=pytest.mark.needs("cuda"))])


@pytest.fixture
def export(kind, tmp_path, request):
    if kind == "opencl":
        request.getfixturevalue("opencl_loader")
    return lambda module, name="t": Library(module, tmp_path, name)


def floats(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype="float32").reshape(shape)


def refusals(module, library, kind, *args):
    """What Python says of a call, and what C says."""
    arrays = {id(arg): kg.nd.array(arg, kg.device(kind)) for arg in args if isinstance(arg, np.ndarray)}
    with pytest.raises(kg.ArgumentError) as in_python:
        module(*(arrays.get(id(arg), arg) for arg in args))
        kg.device(kind).sync()
    with pytest.raises(Refused) as in_c:
        library("f", *args)
    assert in_c.value.status == 1
    return str(in_python.value), str(in_c.value)


@pytest.mark.parametrize("narrow_limit", [2**31 - 1, 0])
def test_sizes_and_workspaces_with_either_index(kind, export, monkeypatch, narrow_limit):
    monkeypatch.setattr(host_program, "MAX_NARROW_INDEX", narrow_limit)
    library = export(add_and_reverse(kind))

    def check(count):
        result = np.empty(count, "float32")
        library("f", floats(count), result)
        np.testing.assert_array_equal(result, floats(count)[::-1] + 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, [0, 1, 7, 130] * 10))


def test_bad_arguments_get_pythons_messages(kind, export):
    n, k = te.var("n"), te.var("k")
    A = te.placeholder((n + 2, 3), name='A"%s%n\\*/??/\né')
    V = te.placeholder((n,), "float32x2", name="V")
    B = te.compute((n + 2, 3), lambda i, j: A[i, j] + A[k, j], name="B")
    module = build([B], [A, V, k, B], kind)
    library, a, v, b, zero = export(module), floats(4, 3), floats(2, 2), floats(4, 3), np.int32(0)
    library("f", a, v, np.int32(1), b)
    np.testing.assert_array_equal(b, a + a[1])
    calls = [
        (a.astype("int32"), v, zero, b),
        (floats(12), v, zero, b),
        (floats(), v, zero, b),
        (floats(4, 2), v, zero, b),
        (a, v, zero, floats(5, 3)),
        (a, floats(2, 4), zero, b),
        (a, floats(2, 2, 2), zero, b),
        (a, v, np.int32(4), b),
        (a, v, np.int32(-1), b),
        (a, v, zero, a),
    ]
    for call in calls:
        in_python, in_c = refusals(module, library, kind, *call)
        assert in_c == in_python


def test_a_negative_size_gets_pythons_message(kind, export):
    n = te.var("n")
    A = te.placeholder((2 * n + 2,), name="A")
    B = te.compute((1,), lambda i: A[0], name="B")
    module = build([B], [A, B], kind)
    in_python, in_c = refusals(module, export(module), kind, floats(1), floats(1))
    assert in_c == in_python
    assert "would make the size n negative" in in_c


def test_an_array_that_is_described_wrongly_is_refused(kind, export):
    library, values, result = export(add_and_reverse(kind)), floats(4), floats(4)

    def spoilt(extent=4, **fields):
        array = describe(values)
        array.shape[0] = extent
        for name, value in fields.items():
            setattr(array, name, value)
        return array

    arrays = {
        "is NULL": None,
        "has no dtype": Array(),
        "has no data": spoilt(data=None),
        "has no shape": spoilt(shape=None),
        "has a negative extent": spoilt(-1),
        "is too large": spoilt(2**62),
        "overlaps": result[:4],
    }
    for message, array in arrays.items():
        with pytest.raises(Refused, match=message):
            library("f", array, result)
    with pytest.raises(Refused, match=r"There is no|already uses"):
        library("open", 99)


def test_arrays_may_stay_on_the_device(kind, export):
    library, values, result = export(add_and_reverse(kind)), floats(9), np.zeros(9, "float32")
    library("open", 0)
    first, second = describe(values), describe(values)
    for array in (first, second):
        library("allocate", array)
    library("copy", first, values)
    library("f", first, second)
    library("copy", first, second)
    library("f", first, second)
    library("copy", result, second)
    np.testing.assert_array_equal(result, values + 2)
    with pytest.raises(Refused, match="overlaps"):
        library("f", first, first)
    with pytest.raises(Refused, match="differ in dtype or shape"):
        library("copy", first, floats(8))
    with pytest.raises(Refused, match="not from t_allocate"):
        library("free", values)
    for array in (first, second):
        library("free", array)
        assert array.data is None


def test_an_index_out_of_range_fails_its_call_alone(kind, export):
    A, where = te.placeholder((4,), name="A"), te.placeholder((2,), "int32", name="where")
    B = te.compute((2,), lambda i: A[where[i]], name="B")
    module = build([B], [A, where, B], kind)
    library, result = export(module), floats(2)
    in_python, in_c = refusals(module, library, kind, floats(4), np.int32([0, 4]), result)
    assert in_c == in_python
    library("f", floats(4), np.int32([3, 2]), result)
    assert result.tolist() == [3, 2]


@pytest.mark.parametrize("parameter_bytes", [1024, 64])
def test_scalars_of_every_size_arrive_directly_or_packed(kind, export, parameter_bytes):
    dtypes = ["int8", "float64", "uint16", "float16", "int64", "bfloat16", *["int8", "float64", "float32"] * 2]
    scalars = [te.var(f"x{position}", dtype) for position, dtype in enumerate(dtypes)]
    B = te.compute((1,), lambda i: sum(x.astype("float64") for x in scalars), name="B")
    target = f"{kind} -max_parameter_bytes={parameter_bytes}"
    library, result = export(build([B], [*scalars, B], target)), np.empty(1)
    values = [-3, 0.25, 60000, 2049, 2**40, 257, *[1, 2, 3] * 2]
    passed = ["float32" if dtype.endswith("float16") else dtype for dtype in dtypes]
    library("f", *(np.dtype(dtype).type(value) for dtype, value in zip(passed, values, strict=True)), result)
    assert result[0] == -3 + 0.25 + 60000 + 2048 + 2**40 + 256 + 12


def test_a_scan_loops_on_the_host(kind, export):
    m, n = te.var("m"), te.var("n")
    X, state = te.placeholder((m, n), name="X"), te.placeholder((m, n), name="state")
    first = te.compute((1, n), lambda _, i: X[0, i], name="first")
    update = te.compute((m, n), lambda t, i: state[t - 1, i] + X[t, i], name="update")
    total = te.scan(first, update, state, inputs=[X])
    s = te.create_schedule(total.op)
    for stage in (first, update):
        s[stage].bind(stage.op.axis[1], te.thread_axis("blockIdx.x"))
    library, result = export(kg.build(s, [X, total], kind, name="f")), floats(1100, 3)
    library("f", floats(1100, 3), result)
    np.testing.assert_array_equal(result, floats(1100, 3).cumsum(0))


def test_the_host_reads_back_conditions_and_sizes(kind, export):
    n = te.var("n")

    def halve(x):
        size = te.size_from(x[1].astype("int32"), n)
        return te.update(x, (size,), lambda i: x[i] / 2)

    x = te.placeholder((n,), name="x")
    small = te.while_loop(lambda x: x[0] > 1, x, halve)
    library = export(kg.build(kg.auto_schedule(small, kind), [x, small], kind, name="f"))
    library("f", np.float32([8, 16, 3, 40, 5]), result := np.zeros(5, np.float32))
    np.testing.assert_array_equal(result, [1, 2, 0.375, 5, 1.25])


def test_dynamic_shared_memory_has_the_calls_size(kind, export):
    def reverse(inputs, outputs):
        ib = tir.ir_builder.create()
        ib.scope_attr(te.thread_axis("threadIdx.x"), "thread_extent", 1)
        a, b = ib.buffer_ptr(inputs[0]), ib.buffer_ptr(outputs[0])
        held = ib.allocate("float32", (n,), scope="shared.dyn")
        with ib.for_range(0, n) as i:
            held[i] = a[i]
        with ib.for_range(0, n) as i:
            b[i] = held[n - 1 - i]
        return ib.get()

    n = te.var("n")
    A = te.placeholder((n,), name="A")
    B = te.extern((n,), [A], reverse, name="B")
    library = export(kg.build(te.create_schedule(B.op), [A, B], kind, name="f"))
    for count in (0, 5, 15000):
        result = floats(count)
        library("f", floats(count), result)
        np.testing.assert_array_equal(result, floats(count)[::-1])


def test_a_python_function_is_refused_by_name_and_still_runs_in_python(kind, export):
    kg.register_func("export.copy", lambda a, b: a.copyto(b), override=True)
    A = te.placeholder((3,), name="A")
    B = te.extern((3,), [A], lambda inputs, outputs: tir.call_packed("export.copy", inputs[0], outputs[0]), name="B")
    library = export(kg.build(te.create_schedule(B.op), [A, B], kind, name="f"))
    with pytest.raises(Refused, match=r"f calls the Python function 'export\.copy'"):
        library("f", floats(3), floats(3))
    result = kg.nd.empty((3,), device=kg.device(kind))
    kg.runtime.load_module(library.path)(kg.nd.array(floats(3), result.device), result)
    assert result.numpy().tolist() == [0, 1, 2]


def test_any_names_give_distinct_functions_and_a_clean_header(kind, export, tmp_path):
    symbols = {"a.b": "a_b_2", "a_b": "a_b", "free": "free_2", "": "function", '*/ #error "\\\n??/': "error_2"}
    functions = []
    for name, value in zip(symbols, itertools.count(1)):
        B = te.compute((1,), lambda i, value=value: te.const(value, "float32"), name=name)
        s = te.create_schedule(B.op)
        s[B].bind(B.op.axis[0], te.thread_axis("blockIdx.x"))
        functions.append(kg.lower(s, [B], name=name))
    library, result = export(kg.build(functions, target=kind)), floats(1)
    for symbol, value in zip(symbols.values(), itertools.count(1)):
        library(symbol, result)
        assert result[0] == value
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only"]
    subprocess.run(["cc", *strict, tmp_path / "libt.h"], check=True)


def test_imported_source_may_be_in_both_variants(kind, export):
    qualifier = "__device__ " if kind == "cuda" else ""
    A = te.placeholder((te.var("n"),), name="A")
    B = te.compute(A.shape, lambda i: tir.call_extern("float32", "twice", A[i]), name="B")
    s = te.create_schedule(B.op)
    s[B].bind(B.op.axis[0], te.thread_axis("blockIdx.x"))
    s[B].pragma(B.op.axis[0], "import_c", f"{qualifier}float twice(float x) {{ return 2 * x; }}")
    library, result = export(kg.build(s, [A, B], kind, name="f")), floats(3)
    library("f", floats(3), result)
    assert result.tolist() == [0, 2, 4]
