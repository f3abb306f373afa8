"""`verify` accepts right builds of every kind of definition, and catches wrong ones."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te, tir
from kernelgen.testing import _verify, verify

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*auto_schedule:kernelgen.errors.KernelgenWarning")


def check(args, target, **options):
    outputs = [arg.op for arg in args if isinstance(arg, te.Tensor) and not isinstance(arg.op, te.PlaceholderOp)]
    verify(te.create_schedule(outputs), args, target, **options)


@pytest.fixture
def check_impostor(monkeypatch, target):
    """Verifies one definition against the build of another."""

    def run(args, impostor_args, **options):
        module = kg.build(te.create_schedule(impostor_args[-1].op), impostor_args, target)
        monkeypatch.setattr(_verify, "build", lambda *_: module)
        check(args, target, **options)

    return run


def elementwise(function, dtype="float32", shape=(37,)):
    A, B = te.placeholder(shape, dtype, "A"), te.placeholder(shape, dtype, "B")
    return [A, B, te.compute(shape, lambda *i: function(A[i], B[i], *i), name="C")]


def dot(length, dtype="float32", skipped=-1):
    A, B, k = te.placeholder((length,), dtype, "A"), te.placeholder((length,), dtype, "B"), te.reduce_axis((0, length))
    return [A, B, te.compute((), lambda: te.sum(A[k] * B[k], axis=k, where=k != skipped), name="C")]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "float32x4"])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, i: a * b - b * a,
        lambda a, b, i: (a + b * 1000) - b * 1000,
        lambda a, b, i: te.log(a) / te.tan(b * 50) + te.sin(te.exp(a * 4)),
        lambda a, b, i: te.if_then_else(te.sqrt(a * a) < te.abs(a), a, b) + te.floor(a / b * b) + (a / 3) % b,
    ],
)
def test_rounding_gives_no_false_alarm(target, dtype, function):
    check(elementwise(function, dtype), target)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint64", "int16x2"])
def test_integers(target, dtype):
    check(elementwise(lambda a, b, i: (a * b + a) // b ^ (a >> 1), dtype), target)


def test_lanes(target):
    A = te.placeholder((16,), name="A")
    B = te.compute((4,), lambda i: A[tir.Ramp(i * 4, 1, 4)] + tir.Ramp(i, 2, 4), name="B")
    check([A, B, te.compute((4,), lambda i: te.reinterpret("uint16x8", B[i]), name="C")], target)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "int32"])
def test_reduction_with_where_and_init(target, dtype):
    n = te.var("n")
    A, k = te.placeholder((5, n), dtype, "A"), te.reduce_axis((1, n), "k")
    B = te.compute((5,), lambda i: te.sum(A[i, k], axis=k, where=k % 3 != i, init=i.astype(dtype)), name="B")
    check([A, B], target)


def test_reordered_tuple_reducers(target):
    argmax = te.comm_reducer(
        lambda x, y: (te.if_then_else(x[1] >= y[1], x[0], y[0]), te.max(x[1], y[1])), lambda *_: (-1, -np.inf)
    )
    product_and_sum = te.comm_reducer(lambda x, y: (x[0] * y[0], x[1] + y[1]), lambda *_: (1, 0))
    A, k = te.placeholder((3, 50), name="A"), te.reduce_axis((0, 50), "k")
    best = te.compute((3,), lambda i: argmax((k, A[i, k]), axis=k), name="best")
    both = te.compute((3,), lambda i: product_and_sum((A[i, k], A[i, k] / 3), axis=k), name="both")
    s = te.create_schedule([best[0].op, both[0].op])
    for tensor in (best[0], both[0]):
        s.rfactor(tensor, s[tensor].split(k, factor=7)[1])
    verify(s, [A, *best, *both], target)


@pytest.mark.parametrize("shift", [0, 3, -1])
def test_indices_are_in_range(target, shift):
    table, ids = te.placeholder((11, 3), name="table"), te.placeholder((40,), "int64", "ids")
    rows = te.compute((40,), lambda i: ids[i] + shift, name="rows")
    check([table, ids, te.compute((40, 3), lambda i, j: table[rows[i], j], name="out")], target)


def test_range_from_data(target):
    starts, values = te.placeholder((8,), "int32", "starts"), te.placeholder((te.var("count"),), name="values")

    def segment(i):
        k = te.reduce_axis((starts[i], starts[i + 1]), "k")
        return te.sum(values[k], axis=k)

    check([starts, values, te.compute((7,), segment, name="sums")], target)


def running_sum(dtype, decay):
    steps = te.var("steps")
    X, state = te.placeholder((steps, 3), dtype, "X"), te.placeholder((steps, 3), dtype, "state")
    previous = te.compute((steps, 3), lambda t, i: state[t - 1, 2 - i] * decay, name="previous")
    update = te.compute((steps, 3), lambda t, i: previous[t, i] + X[t, i], name="update")
    return [X, te.scan(te.compute((1, 3), lambda t, i: X[0, i]), update, state, name="sums")]


@pytest.mark.parametrize(("dtype", "decay"), [("int32", 3), ("float32", 0.9)])
def test_scan(target, check_impostor, dtype, decay):
    check(running_sum(dtype, decay), target)
    with pytest.raises(AssertionError, match=r"sums\[1, \d\] is "):
        check_impostor(running_sum(dtype, decay), running_sum(dtype, 1))


def test_an_extern_is_checked_against_its_twin(target):
    A = te.placeholder((1,), "int32", "A")
    E = te.extern((1,), [A], lambda ins, outs: outs[0].vstore([0], ins[0].vload([0]) + 1), name="E")
    B = te.compute((1,), lambda i: E[i] * 3, name="B")
    check([A, B], target, twins={E: te.compute((1,), lambda i: A[i] + 1)})
    with pytest.raises(AssertionError, match=r"B\[0\] is "):
        check([A, B], target, twins={E: te.compute((1,), lambda i: A[i] + 2)})
    for twins in ({}, {E: te.compute((2,), lambda i: A[0])}):
        with pytest.raises(kg.DefinitionError, match=r"no reference for E\. Pass twins="):
            check([A, B], target, twins=twins)
    with pytest.raises(kg.DefinitionError, match="B depends on E"):
        check([A, B], target, twins={E: B})


def test_sizes_and_scalars_that_the_definition_constrains(target):
    n, m, offset, scale = te.var("n"), te.var("m"), te.var("offset"), te.var("scale", "float32")
    A, B = te.placeholder((n,), name="A"), te.placeholder((m,), name="B")
    C = te.compute(((n + 3) // 4, 4), lambda i, j: A[i * 4 + j] * scale + B[i + offset], name="C")
    check([A, B, C, offset, scale], target)


def test_deep_expression_and_long_chain(target):
    A = tensor = te.placeholder((2,), "int32", "A")
    for _ in range(1100):
        tensor = te.compute((2,), lambda i, previous=tensor: previous[i] + i)
    s = te.create_schedule(tensor.op)
    te.schedule.AutoInlineInjective(s)
    verify(s, [A, tensor], target)
    check([A, te.compute((2,), lambda i: sum(A[i] ^ k for k in range(1100)))], target)


def test_failure_names_the_element_and_both_values(check_impostor):
    right = elementwise(lambda a, b, i, j: a + b, "int64", (3, 4))
    wrong = elementwise(lambda a, b, i, j: a + b + te.all(i == 2, j == 1), "int64", (3, 4))
    with pytest.raises(AssertionError, match=rf"C\[2, 1\] is {2**60 + 2}, but its definition gives {2**60 + 1}\."):
        check_impostor(right, wrong, inputs={"A": np.full((3, 4), 2**60), right[1]: np.ones((3, 4))})


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(17, "float16"), (20, "bfloat16"), (5000, "float32"), pytest.param(10**6, "float32", marks=pytest.mark.large)],
)
def test_one_dropped_term_is_caught(target, check_impostor, length, dtype):
    check(dot(length, dtype), target)
    with pytest.raises(AssertionError, match="C is "):
        check_impostor(dot(length, dtype), dot(length, dtype, skipped=length // 2))


def test_lost_precision_is_caught(check_impostor):
    narrow = elementwise(lambda a, b, i: te.exp(a.astype("float32")).astype("float64"), "float64")
    with pytest.raises(AssertionError, match="given rounding"):
        check_impostor(elementwise(lambda a, b, i: te.exp(a), "float64"), narrow)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_and_infinities_are_compared(target, check_impostor, special):
    right, inputs = elementwise(lambda a, b, i: a * b), {"A": np.full(37, special)}
    check(right, target, inputs=inputs)
    with pytest.raises(AssertionError, match=r"gives -?(nan|inf)"):
        check_impostor(right, elementwise(lambda a, b, i: te.if_then_else(te.isfinite(a), a * b, 1e38)), inputs=inputs)


@pytest.mark.parametrize(("dtype", "value"), [("float32", np.nan), ("float32", 0), ("bool", 1), ("int8", 0x7B)])
def test_output_that_is_not_written_is_caught(monkeypatch, target, dtype, value):
    monkeypatch.setattr(_verify, "build", lambda *_: lambda *args: None)
    with pytest.raises(AssertionError, match=r"C\[0\] is "):
        check(elementwise(lambda a, b, i: te.const(value, dtype)), target)


@pytest.mark.parametrize("size", [1, 0])
def test_awkward_sizes_are_tried(check_impostor, size):
    def count(error):
        n = te.var("n")
        return [te.placeholder((n,)), te.compute((), lambda: te.if_then_else(n.equal(size), error, 0), name="C")]

    with pytest.raises(AssertionError, match=f"n = {size}"):
        check_impostor(count(0), count(1))
    check_impostor(count(0), count(1), sizes={"n": 5})


@pytest.mark.large
@pytest.mark.parametrize("fault", [lambda i, j: te.all(i == 1499, j == 0), lambda i, j: te.all(j == 1999, i % 2 == 1)])
def test_sample_includes_the_edges(target, check_impostor, fault):
    right = elementwise(lambda a, b, i, j: (a + 1) * (b + 2) + (a + 3) * (b + 4), "int8", (1500, 2000))
    wrong = elementwise(lambda a, b, i, j: (a + 1) * (b + 2) + (a + 3) * (b + 4) + fault(i, j), "int8", (1500, 2000))
    check(right, target)
    with pytest.raises(AssertionError, match=r"of the \d{4} values"):
        check_impostor(right, wrong)


def test_only_what_is_read_is_evaluated(target):
    A = te.placeholder((4,), name="A")
    huge = te.compute((2**20, 2**20), lambda i, j: A[(i + j) % 4] + j, name="huge")
    B = te.compute((9,), lambda i: huge[i * 1000, i * 77] - huge[i, i], name="B")
    s = te.create_schedule(B.op)
    s[huge].compute_inline()
    verify(s, [A, B], target)


def test_unsuitable_inputs_are_reported(target):
    table, ids = te.placeholder((4,), name="table"), te.placeholder((2,), "int32", "ids")
    args = [table, ids, te.compute((2,), lambda i: table[ids[i]])]
    with pytest.raises(kg.DefinitionError, match=r"table\[.*ids.* is out of range"):
        check(args, target, inputs={ids: [1, 4]})
    with pytest.raises(kg.DefinitionError, match=r"ids has the shape \(2,\), but its input has \(3,\)"):
        check(args, target, inputs={ids: [1, 1, 1]})
    with pytest.raises(kg.DefinitionError, match="exactly one of these: table, ids"):
        check(args, target, inputs={"idx": [1, 1]})


def test_check_that_says_nothing_warns(target):
    with pytest.warns(kg.errors.KernelgenWarning, match="could bound no output"):
        check(elementwise(lambda a, b, i: 1 / (te.exp(a) - te.exp(a))), target)


def test_it_runs_on_the_device_that_the_target_names():
    A = te.placeholder((4,), name="A")
    B = te.compute((4,), lambda i: A[i] + 1, name="B")
    with pytest.raises(kg.DeviceError, match=r"There is no sim\(1\)"):
        kg.testing.verify(te.create_schedule(B.op), [A, B], "sim -from_device=1")
