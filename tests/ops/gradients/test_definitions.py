"""Gradients of definitions that users write, against differences of NumPy's values."""

import itertools
import math

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import ops, te, tir
from kernelgen._core.dtype import INDEX
from kernelgen._core.ir import make
from kernelgen._core.ir.evaluate import evaluate
from kernelgen._core.ir.expr import Var
from kernelgen._language.tensor.tensor import operation_of, producer_of, producers_behind
from kernelgen.ops._gradient.equations import solve
from tests.ops.checking import Batch, normal
from tests.ops.gradients.oracles import Gradients


def real(*shape, seed=0):
    return normal(*shape, dtype="float64", seed=seed)


def reduced(shape, ranges, term, reducer=te.sum, **options):
    """`ranges` takes the output's indices, and `term` and `where` those and then the axes."""

    def element(*i):
        axes = [te.reduce_axis(each) for each in ranges(*i)]
        given = {name: option(*i, *axes) if name == "where" else option(*i) for name, option in options.items()}
        return reducer(term(*i, *axes), axis=axes, **given)

    return te.compute(shape, element)


def test_indices_that_are_solved_for():
    x, w = real(23), real(3)
    maps = [
        lambda i, k: 3 * i + 2 * k,
        lambda i, k: 22 - 2 * i - k,
        lambda i, k: (5 * i + k) % 7 + (5 * i + k) // 7,
        lambda i, k: i // 2 * 4 + k,
        lambda i, k: i * k,
    ]
    with Gradients() as batch:
        for number, at in enumerate(maps):
            batch.agree(
                f"map {number}",
                lambda x, w, at=at: reduced([6], lambda i: [(0, 3)], lambda i, k: x[at(i, k)] * w[k]),
                lambda x, w, at=at: x[at(*np.ogrid[:6, :3])] @ w,
                x,
                w,
            )


def test_solutions_are_exactly_the_points_that_read_an_element():
    random = np.random.default_rng(0)
    solved = 0
    for _ in range(60):
        box = {Var(name, INDEX): make.index(int(random.integers(1, 5))) for name in "abc"}

        def index(box=box):
            total = make.index(int(random.integers(-3, 4)))
            for var in box:
                total = make.op("add", total, make.op("mul", var, int(random.choice([0, 0, 1, 1, -1, 2, 3, -4, 6]))))
            return make.op(random.choice(["add", "add", "floordiv", "floormod"]), total, int(random.integers(2, 5)))

        indices = [index() for _ in range(random.integers(1, 3))]
        targets = {Var("t", INDEX): make.index(5) for _ in indices}
        if (solution := solve(box, indices, targets)) is None:
            continue
        solved += 1

        def points(box):
            ranges = (range(evaluate(extent, {})) for extent in box.values())
            return [dict(zip(box, values, strict=True)) for values in itertools.product(*ranges)]

        reads = [(*(evaluate(each, point) for each in indices), *point.values()) for point in points(box)]
        found = [
            tuple(evaluate(solution.values.get(var, var), point) for var in (*targets, *box))
            for point in points(targets | solution.free)
            if all(evaluate(test, point) for test in solution.conditions)
        ]
        limits = [evaluate(extent, {}) for extent in (targets | box).values()]
        inside = [
            sorted(p for p in each if all(0 <= v < n for v, n in zip(p, limits, strict=True)))
            for each in (reads, found)
        ]
        assert inside[0] == inside[1]
    assert solved > 45


def test_reducers_ranges_and_conditions():
    x, v = real(4, 5), real(4)
    starts, columns = np.int32([0, 2, 2, 5]), np.int32([3, 0, 1, 3, 2])
    smooth = te.comm_reducer(lambda a, b: te.log(te.exp(a) + te.exp(b)), lambda t: te.const(-math.inf, t))
    pair = te.comm_reducer(lambda a, b: (a[0] + b[0], te.min(a[1], b[1])), lambda s, t: (0, te.max_value(t)))

    choose = te.if_then_else

    def rows(i):
        return [(0, 5)]

    with Gradients() as batch:
        ptr, col = batch.tensor(starts), batch.tensor(columns)
        cases = {
            "init and where": (
                lambda x, v: reduced([4], rows, x, te.max, init=v, where=lambda i, k: k != i),
                lambda x, v: np.maximum(np.where(np.eye(4, 5), -np.inf, x).max(1), v),
            ),
            "triangle": (
                lambda x, v: reduced([4], lambda i: [(i, 4)], lambda i, k: x[i, k] * v[k]),
                lambda x, v: np.triu(x[:, :4]) @ v,
            ),
            "sparse rows": (
                lambda x, v: reduced([3], lambda i: [(ptr[i], ptr[i + 1])], lambda i, k: x[0, k] * v[col[k]]),
                lambda x, v: np.array([x[0, a:b] @ v[columns[a:b]] for a, b in itertools.pairwise(starts)]),
            ),
            "any reducer": (
                lambda x, v: reduced([4], rows, lambda i, k: x[i, k] * v[i], smooth),
                lambda x, v: np.log(np.exp(x * v[:, None]).sum(1)),
            ),
            "tuple": (
                lambda x, v: ops.multiply(*reduced([4], rows, lambda i, k: (x[i, k], x[i, k] * v[i]), pair)),
                lambda x, v: x.sum(1) * (x * v[:, None]).min(1),
            ),
            "guarded, and not linear": (
                lambda x, v: reduced([4], rows, lambda i, k: v[i * i] * x[i, k], where=lambda i, k: i < 2),
                lambda x, v: np.r_[v[:2] * x[:2].sum(1), 0, 0],
            ),
            "the side that is not taken": (
                lambda x, v: te.compute(6, lambda i: choose(te.all(i < 4, v[i] > 0), te.sqrt(v[i]), x[0, i % 5])),
                lambda x, v: np.where(np.r_[v, 0, 0] > 0, np.sqrt(abs(np.r_[v, 0, 0])), x[0, np.arange(6) % 5]),
            ),
        }
        for name, (ours, oracle) in cases.items():
            batch.agree(name, ours, oracle, x, v)


def recurrence(x, w):
    """Two steps of memory, through a matmul."""
    state = te.placeholder(x.shape, x.dtype)
    first = te.compute((2, 3), lambda t, i: x[t, i] * 2)
    mixed = reduced(x.shape, lambda t, i: [(0, 3)], lambda t, i, k: state[t - 1, k] * w[k, i])
    return te.scan(first, te.compute(x.shape, lambda t, i: te.tanh(mixed[t, i] + x[t, i]) * state[t - 2, i]), state)


def recurrence_in_numpy(x, w):
    rows = list(x[:2] * 2)
    for step in x[2:]:
        rows.append(np.tanh(rows[-1] @ w + step) * rows[-2])
    return np.array(rows)


@pytest.mark.parametrize("target", ["c", "sim"])
def test_scans_scatters_and_symbolic_sizes_are_scheduled_automatically(target):
    x, w, picks = real(6, 3), real(3, 3), np.int32([4, 0, 4, -1])
    with Gradients(target, x=x, w=w, picks=picks) as batch:
        batch.tensor(x, (te.var("n"), 3))
        batch.agree("scan", recurrence, recurrence_in_numpy, x, w)
        batch.all_agree("x[picks] @ w; xp.cumsum(x, 0)[::2]")


def test_heads_with_more_axes_give_jacobians_and_gradients_have_gradients():
    x, w, picks = real(4, 3), real(3, 3), np.int32([2, 2, 0])

    def jacobian(function, x):
        steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-6
        columns = np.stack([(function(x + step) - function(x - step)) / 2e-6 for step in steps], -1)
        return columns.reshape(*columns.shape[:-1], *x.shape)

    def energy(xp, x, picks):
        return xp.sum(xp.sin(xp.cumsum(x[picks], 1)))

    with Batch() as batch:
        X, W = batch.tensor(x), batch.tensor(w)
        batch.expect(
            "scan", te.gradient(recurrence(X, W), W)[0], jacobian(lambda w: recurrence_in_numpy(x, w), w), 1e-6
        )
        [slope] = te.gradient(energy(ops, X, batch.tensor(picks)), X)

        def exact_slope(x):
            found = np.zeros_like(x)
            np.add.at(found, picks, np.cos(x[picks].cumsum(1))[:, ::-1].cumsum(1)[:, ::-1])
            return found

        batch.expect("slope", slope, jacobian(lambda x: energy(np, x, picks), x), 1e-6)
        batch.expect("hessian", te.gradient(slope, X)[0], jacobian(exact_slope, x), 1e-6)


def second_derivative(output, x):
    return te.gradient(te.gradient(output, x)[0], x)[0]


def test_scans_and_products_have_exact_derivatives_of_higher_orders(target):
    x, zeros = real(3), np.zeros(3)
    with Batch(target) as batch:
        X, Z, state = batch.tensor(x), batch.tensor(zeros), te.placeholder((4,), "float64")
        first = te.compute((1,), lambda t: te.const(1, "float64"))
        product = te.scan(first, te.compute((4,), lambda t: state[t - 1] * X[t - 1]), state)[3:].sum()
        batch.expect("scan", second_derivative(product, X), [[0, x[2], x[1]], [x[2], 0, x[0]], [x[1], x[0], 0]])
        hessian = second_derivative(ops.prod(Z), Z)
        batch.expect("product", te.gradient(hessian[0, 1:2].sum(), Z)[0], [0.0, 0, 1])


def test_a_scan_follows_the_rules_of_the_stages_in_its_cell():
    def last(change, x):
        state = te.placeholder((3, 2), "float64")
        moved = change(te.compute((3, 2), lambda t, i: state[t - 1, i]))
        first, update = te.compute((1, 2), lambda t, i: x[i]), te.compute((3, 2), lambda t, i: moved[t, i] * 3 + x[i])
        return te.scan(first, update, state)[2].sum()

    with Batch() as batch:
        X = batch.tensor(np.float64([0, 2]))
        batch.expect("stopped", te.gradient(last(te.stop_gradient, X), X)[0], [1.0, 1])
        batch.expect("relu", te.gradient(last(ops.nn.relu, X), X)[0], [1.0, 13])
    with pytest.raises(kg.DefinitionError, match="stated gradient, which cannot be followed in a scan"):
        te.gradient(last(lambda y: te.custom_gradient(y, [y], lambda head: [-head]), X), X)


def test_inputs_may_be_stages_unused_or_repeated_and_outputs_several():
    x, head = real(3), real(3, seed=1)
    with Batch() as batch:
        X, H, unused = batch.tensor(x), batch.tensor(head), batch.tensor(real(2))
        middle = X * 3
        found = te.gradient([middle * X, middle], [X, middle, unused, X], [H, H])
        batch.expect("", found, [head * (6 * x + 3), head * (x + 1), np.zeros(2), head * (6 * x + 3)])
        assert len({H, *found, *te.gradient(X, X, H)}) == 6


def doubled(x):
    def code(ins, outs):
        ib = tir.ir_builder.create()
        with ib.for_range(0, 3) as i:
            ib.buffer_ptr(outs[0])[i] = ib.buffer_ptr(ins[0])[i] * 2
        return ib.get()

    return te.extern(x.shape, [x], code, name="doubled")


def test_a_gradient_can_be_stated_or_stopped():
    x = real(3)
    with Batch() as batch:
        X = batch.tensor(x)
        stated = te.custom_gradient(doubled(X), X, lambda head: head * 2)
        batch.expect("stated", te.gradient((stated * X).sum(), X), [4 * x])
        batch.expect("stopped", te.gradient((te.stop_gradient(doubled(X)) * X).sum(), X), [2 * x])


def work(tensors):
    stages = [op for op in map(operation_of, producers_behind(tensors)) if isinstance(op, te.ComputeOp)]
    return {op: math.prod(int(axis.dom.extent) for axis in (*op.axis, *op.reduce_axis)) for op in stages}


@pytest.mark.parametrize(
    ("window", "strides", "dilation", "groups"),
    [(3, 1, 1, 1), (7, 2, 1, 1), (3, 3, 2, 1), (3, 1, 4, 4), (1, 2, 1, 1), (4, 4, 1, 2), (3, 2, 1, 64)],
)
def test_a_convolutions_gradients_take_about_its_own_work(window, strides, dilation, groups):
    x, w = te.placeholder((2, 64, 100, 100)), te.placeholder((64, 64 // groups, window, window))
    y = ops.nn.conv2d(x, w, strides, window // 2, dilation, groups)
    for gradient in te.gradient(y, [x, w], te.placeholder(y.shape)):
        stages = work([gradient])
        largest = max(stages, key=stages.get)
        assert stages[largest] <= (2 if groups == 64 else 1.2) * work([y])[y.op]
        assert groups == 64 or (
            "if" not in str(largest.body) and producer_of(largest).definition.reduction.where is make.TRUE
        )


def test_the_gradient_of_weights_over_large_images_is_summed_in_blocks():
    x, head = normal(2, 3, 181, 160), normal(2, 32, 180, 160)

    @kg.jit
    def backward(x, head):
        w = te.placeholder((32, 3, 2, 1))
        return te.gradient(ops.nn.conv2d(x, w), w, head)[0]

    expected = np.stack([np.tensordot(head, x[:, :, r : r + 180], [(0, 2, 3)] * 2) for r in range(2)], -1)
    np.testing.assert_allclose(backward(x, head)[..., 0], expected, atol=5e-3)


def test_nothing_loops_over_a_jacobian():
    x, picks = te.placeholder((300, 400)), te.placeholder((500,), "int32")
    outputs = [x[picks], x.reshape(480, 250), ops.roll(x, 7), ops.sort(x), ops.pad(x, 3, "reflect"), ops.cumprod(x, 1)]
    outputs += [ops.diagonal(x), ops.broadcast_to(x[:1, 5:9], (9000, 4)), ops.nn.adaptive_avg_pool2d(x[None, None], 7)]
    for y in outputs:
        assert max(work(te.gradient(y, x, te.placeholder(y.shape))).values()) <= 200_000


def test_long_chains_of_branches_take_no_exponential_time():
    def chain(x, choose):
        for _ in range(24):
            x = choose(x > 0, x * 1.01, x * 0.99)
        return x

    with Gradients() as batch:
        batch.agree(
            "", lambda x: te.compute(3, lambda i: chain(x[i], te.if_then_else)), lambda x: chain(x, np.where), real(3)
        )


def test_sizes_and_indices_are_checked_without_the_forward_pass():
    @kg.jit(dynamic={"a": [0], "b": [0], "picks": [0]})
    def backward(a, b, picks):
        return te.gradient((a + b)[picks].sum(), a)[0]

    np.testing.assert_array_equal(backward(real(3), real(3), np.int32([2, 2, 0])), [1, 0, 2])
    with pytest.raises(kg.ArgumentError, match="must be equal, but are 3 and 4"):
        backward(real(3), real(4), np.int32([0]))
    with pytest.raises(kg.ArgumentError, match="out of range"):
        backward(real(3), real(3), np.int32([3]))


X, N = te.placeholder((3,), name="X"), te.placeholder((3,), "int32", name="N")
MISUSES = {
    "(?s)doubled is imperative code.*te.custom_gradient": lambda: te.gradient(doubled(X), X),
    "derivative of cbrtf": lambda: te.gradient(
        te.compute(3, lambda i: tir.call_pure_extern("float32", "cbrtf", X[i])), X
    ),
    "The input N is int32": lambda: te.gradient(X * N, N),
    "The output N is int32": lambda: te.gradient(N, X),
    "An input must be a tensor": lambda: te.gradient(X, te.var("s", "float32")),
    "The head has a size of 4 where X has 3": lambda: te.gradient(X, X, te.placeholder((4,))),
    r"The head has the shape \(\)": lambda: te.gradient(X, X, 1.0),
    "2 outputs and 1 heads": lambda: te.gradient([X, X], X, [X]),
    "2 gradients for 1 input": lambda: te.gradient(te.custom_gradient(X, X, lambda g: (g, g)), X),
    "What backward gives has a size of 2": lambda: te.gradient(te.custom_gradient(X, X, lambda g: g[1:]), X, X),
    "a function of its gradient": lambda: te.custom_gradient(X, X, X.shape),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_names_its_cause(message):
    with pytest.raises(kg.DefinitionError, match=message):
        MISUSES[message]()
