"""What a jitted function takes and gives back."""

import collections
import dataclasses
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelgen as kg
from kernelgen import te
from tests.jit.helpers import Counter, mapped, may_be_serial, numpy_softmax, random

pytestmark = may_be_serial

Pair = collections.namedtuple("Pair", "first second")


@kg.jit
def add(x, y):
    """Adds."""
    return mapped(lambda a, b: a + b, x, y)


def test_it_runs_where_its_arguments_live_and_returns_their_kind(target, device):
    x, y = random(5, 3), random(5, 3) * 3
    result = add(kg.nd.array(x, device), kg.nd.array(y, device))
    assert result.device is device
    assert_array_equal(result.numpy(), x + y)
    mixed = add(x, kg.nd.array(y, device))
    assert mixed.device is device
    assert_array_equal(mixed.numpy(), x + y)

    placed = kg.jit(add, target)
    result = placed(x, y)
    assert type(result) is np.ndarray and result.ctypes.data % 64 == 0
    assert_array_equal(result, x + y)
    result = placed(kg.nd.array(x), kg.nd.array(y))
    assert result.device is kg.cpu()
    assert_array_equal(result.numpy(), x + y)
    for out in (np.empty_like(x), np.empty((3, 5), ">f4").T, kg.nd.empty((5, 3)), kg.nd.empty((5, 3), device=device)):
        assert placed(x, y, out=out) is out
        assert_array_equal(np.asarray(out), x + y)


def test_any_memory_layout_is_read_rightly(target):
    placed, x = kg.jit(add, target), random(4, 6)
    frozen, unaligned = x.copy(), np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    frozen.flags.writeable, unaligned[:] = False, x
    views = [frozen, unaligned, x.astype(">f4"), x[::-1], random(4, 12)[:, ::2], np.broadcast_to(x[0], x.shape)]
    for view in [*views, random(6, 4).T, random(6, 4).astype(">f4").T, x.view(np.recarray)]:
        assert_array_equal(placed(view, x), view + x)
    cube = random(2, 3, 4).transpose(1, 2, 0)
    assert_array_equal(placed(cube, cube.copy()), cube * 2)
    assert placed(x[:0], x[:0]).shape == (0, 6)


def test_a_call_is_checked_whatever_calls_came_before(target):
    x, scale = random(4, 4), kg.jit(lambda x, s: x * s, target, schedule=Counter())
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    unaligned[:] = x
    inputs = [x, unaligned, x.astype(">f4"), np.repeat(x, 2, 1)[:, ::2], np.asfortranarray(x), kg.nd.array(x)]
    for given in inputs * 2:
        assert_array_equal(scale(given, 2.0), 2 * x)
        for out in (np.zeros_like(x), np.zeros((4, 8), x.dtype)[:, ::2], kg.nd.array(x)):
            assert scale(given, 3.0, out=out) is out
            assert_array_equal(out, 3 * x)
    for rows in (slice(4, 8), slice(0, 4), slice(1, 5)):  # apart, the same, and then in part
        both = np.tile(x, (2, 1))
        assert_array_equal(scale(both[:4], 2.0, out=both[rows]), 2 * x)
    for out, message in ((np.broadcast_to(x, x.shape), "read-only"), (np.zeros((4, 4)), "must be float32")):
        with pytest.raises(kg.ArgumentError, match=message):
            scale(x, 2.0, out=out)


def test_the_host_copies_nothing():
    seen = []
    kg.register_func(
        "test_jit.addresses", lambda *arrays: seen.extend(np.from_dlpack(a).ctypes.data for a in arrays), override=True
    )

    @kg.jit
    def peek(x):
        return te.extern(x.shape, [x], lambda ins, outs: kg.tir.call_packed("test_jit.addresses", ins[0], outs[0]))

    x, out = random(8), random(8)
    results = [peek(x), peek(x, out=out)]
    assert seen == [array.ctypes.data for result in results for array in (x, result)]


def test_one_build_serves_every_spelling_of_a_signature():
    @kg.jit(schedule=(builds := Counter()))
    def shift(x, by=1, *, mode="up", scale=2.0):
        return mapped(lambda a: (a + by if mode == "up" else a - by) * scale, x)

    x = random(4)
    for result in (shift(x), shift(x, 1), shift(by=1, x=x), shift(x, scale=2.0, mode="up"), shift(kg.nd.array(x))):
        assert_array_equal(np.asarray(result), (x + 1) * 2)
    assert_array_equal(shift(x, scale=0.5), (x + 1) * 0.5)
    assert builds.count == 1
    assert_array_equal(shift(x, 2), (x + 2) * 2)
    assert_array_equal(shift(x, mode="down"), (x - 1) * 2)
    assert_array_equal(shift(x, True), (x + 1) * 2)
    assert_array_equal(shift(x, np.int32(3)), (x + 3) * 2)
    assert builds.count == 5


def test_groups_go_in_and_come_out(target):
    @dataclasses.dataclass(frozen=True)
    class Options:
        bias: int

    @kg.jit(target=target)
    def many(pair, *rest, options, **named):
        k = te.reduce_axis((0, 3))
        y = mapped(
            lambda a, b, c: a + b * named["more"]["scale"] + c + options.bias,
            pair.first,
            rest[0][1],
            named["more"]["c"],
        )
        total = te.compute((), lambda: te.sum(y[k], axis=k))
        return y, {"again": y, "input": pair.second}, [Pair(total, None), "text", y[1] * 2]

    a, b, c, unused = random(3), random(3) * 2, random(3) * 3, random(7, 2)
    y, named, [(total, nothing), text, element] = result = many(
        Pair(a, b), [unused, b], options=Options(5), more={"c": c, "scale": 0.5}
    )
    assert_allclose(y, a + b * 0.5 + c + 5, rtol=1e-6)
    assert_array_equal(named["again"], y)
    assert_array_equal(named["input"], b)
    assert not np.shares_memory(named["again"], y) and not np.shares_memory(named["input"], b)
    assert (total.shape, nothing, text, element, type(result[2][0])) == ((), None, "text", y[1] * 2, Pair)
    assert_allclose(total, y.sum(), rtol=1e-6)


def test_out_may_give_some_of_several_outputs(target):
    both = kg.jit(lambda x: te.compute(x.shape, lambda i: (x[i] + 1, (x[i] * 4).astype("int8"))), target)
    x, first, second = random(6), np.empty(6, np.float32), np.empty(6, np.int8)
    results = [both(x, out=(first, second)), both(x, out=[None, second.copy()])]
    assert results[0][0] is first and results[0][1] is second
    for result in results:
        assert_array_equal(result[0], x + 1)
        assert_array_equal(result[1], (x * 4).astype(np.int8))


def test_a_function_without_arrays_runs_where_its_output_is(device):
    count = kg.jit(lambda n: te.compute((n,), lambda i: i))
    assert_array_equal(count(4), np.arange(4))
    out = kg.nd.empty(4, "int32", device)
    assert_array_equal(count(4, out=out).numpy(), np.arange(4))
    assert [call._device for call in count._memory.calls.values()] == [kg.cpu(), device]


@pytest.mark.parametrize("size", [5, 50])
def test_a_captured_array_is_read_at_each_call(target, size):
    weights, x = random(size), random(size) * 3
    weighted = kg.jit(lambda x: (weights * x, add(x, weights), weights), target)
    for _ in range(3):
        for result, expected in zip(weighted(x), [weights * x, weights + x, weights], strict=True):
            assert_array_equal(result, expected)
            assert not np.shares_memory(result, weights)
        weights += 1


def test_operators_on_whole_tensors():
    w = random(4, 3)

    @kg.jit(dynamic={"q": [0]}, schedule=te.create_schedule)
    def weights(q, k, scale):
        scores = kg.ops.nn.softmax(q @ k.T * scale**-0.5, axis=-1)
        return scores, scale * q[0], q[0, -1], q @ (w * scale), kg.ops.where(q > scale, q, scale), k == k.T.T

    q, k = random(5, 4), random(6, 4)
    expected = numpy_softmax(q @ k.T * 1.5**-0.5), 1.5 * q[0], q[0, -1], q @ (w * 1.5), np.maximum(q, 1.5), k == k
    for result, wanted in zip(weights(q, k, 1.5), expected, strict=True):
        assert_allclose(result, wanted, rtol=1e-5, strict=True)


def test_methods_are_traced_for_each_object_and_do_not_keep_it():
    @dataclasses.dataclass
    class Layer:
        bias: int

        @kg.jit(dynamic={"x": 0}, schedule=(builds := Counter()))
        def forward(self, x):
            return mapped(lambda a: a + self.bias, x)

    one, two = Layer(1), Layer(2)
    for x in (random(3), random(4)):
        assert_array_equal(one.forward(x), x + 1)
        assert_array_equal(two.forward(x=x), x + 2)
    assert "forward" in one.forward.source(x)
    assert Layer.builds.count == 2
    gone = weakref.ref(one)
    del one
    gc.collect()
    assert gone() is None and len(Layer.forward._of_objects) == 1


def test_symbolic_axes_need_one_build(target):
    @kg.jit(target=target, dynamic={"x": {0: "n"}, "y": {-1: "n"}, "z": [0]}, schedule=(builds := Counter()))
    def outer(x, y, z):
        return te.compute((x.shape[0], z.shape[0] - 1), lambda i, j: x[i] * y[1, i] + z[j + 1])

    for n, m in [(3, 3), (1, 9), (17, 2), (0, 1)]:
        x, y, z = random(n), random(2, n), random(m)
        assert_allclose(outer(x, y, z), (x * y[1])[:, None] + z[1:], rtol=1e-6)
    assert builds.count == 1
    with pytest.raises(kg.ArgumentError, match="n is 3 in axis 0 of x, but 4 in axis -1 of y"):
        outer(random(3), random(2, 4), random(3))
    with pytest.raises(kg.ArgumentError, match=r"would have the shape \(3, -1\)"):
        outer(random(3), random(2, 3), random(0))


def test_a_small_first_call_does_not_make_a_serial_schedule():
    anything = kg.jit(add, "c -num-cores=4", dynamic={"x": {0: "n"}, "y": {0: "n"}})
    assert ".parallel(" in str(anything.schedule(random(2), random(2)))


def test_many_threads_make_one_build(target, capsys):
    start = threading.Barrier(6)

    @kg.jit(target=target)
    def double(x):
        print(kg.target.Target.current().kind.name)
        return add(x, x)

    def call(seed):
        start.wait()
        return double(random(9) + seed)

    with ThreadPoolExecutor(6) as pool:
        for seed, result in enumerate(pool.map(call, range(6))):
            assert_array_equal(result, (random(9) + seed) * 2)
    assert capsys.readouterr().out.split() == [target.split()[0]] and kg.target.Target.current() is None
    assert len(double.module(random(9))["double"]._executors) == 1


def test_an_index_out_of_range_raises(target):
    take = kg.jit(lambda x, at: te.compute(at.shape, lambda i: x[at[i]]), target)
    assert_array_equal(take(random(4), np.array([3, 0])), random(4)[[3, 0]])
    for out in (None, np.empty(2, np.float32)):
        with pytest.raises(kg.ArgumentError, match="range"):
            take(random(4), np.array([4, 0]), out=out)


def test_it_shows_its_work_and_looks_like_its_function():
    x = random(64)
    assert (add.__name__, add.__doc__, str(inspect.signature(add))) == ("add", "Adds.", "(x, y)")
    assert pickle.loads(pickle.dumps(add)) is add
    assert "__global__" in kg.jit(add, "cuda").source(x, x)
    assert add.source(x, y=x) == add.module(x, x).get_source()
    add.module(x, x)(x, x, out := np.empty_like(x))
    assert_array_equal(out, x * 2)

    text = str(schedule := add.schedule(x, x))
    schedule.cache_read(schedule.find("x"), "local", schedule.outputs)
    assert str(add.schedule(x, x)) == text

    def pasted(outputs):
        exec(text, names := {"mapped": outputs[0], "outputs": outputs})
        return names["s"]

    assert kg.jit(add, schedule=pasted).source(x, x) == add.source(x, x)


@pytest.mark.needs("torch")
def test_pytorch_tensors_share_their_memory():
    import torch

    for dtype in (torch.float32, torch.bfloat16):
        x = torch.arange(6, dtype=dtype).reshape(2, 3)
        assert torch.equal(add(x, x), x * 2)
    x = torch.rand(3, 3)
    expected = x + x.T
    assert add(x, x.T, out=x) is x and torch.equal(x, expected)
    assert torch.equal(kg.jit(add, "opencl")(x, x.numpy()), x * 2)
    with pytest.raises(kg.ArgumentError, match="requires a gradient"):
        add(x, torch.nn.Parameter(x))
    with torch.no_grad():
        assert torch.equal(add(x, torch.nn.Parameter(x)), x * 2)


def test_anything_with_dlpack_is_an_array():
    class Foreign:
        def __init__(self, array):
            self.__dlpack_device__, self._array = array.__dlpack_device__, array

        def __dlpack__(self, **options):
            return self._array.__dlpack__(**options)

    assert_array_equal(add(Foreign(random(64)), random(64)), random(64) * 2)


X = random(64)
READ_ONLY = np.broadcast_to(X, (64,))
MISUSES = {
    "missing a required argument: 'y'": lambda: add(X),
    "unexpected keyword argument 'z'": lambda: add(X, X, z=1),
    "cannot take a set, which is not hashable": lambda: add(X, {1}),
    "y has the dtype object": lambda: add(X, X.astype(object)),
    "mask of a masked array": lambda: add(X, np.ma.array(X)),
    r"out must be float32 of shape \(64,\), but is float64": lambda: add(X, X, out=np.empty(64)),
    r"but is float32 of shape \(3,\)": lambda: add(X, X, out=kg.nd.empty(3)),
    "out is read-only": lambda: add(X, X, out=READ_ONLY),
    "has 1 outputs, but out= gives 2": lambda: add(X, X, out=(X, X)),
    "out= takes arrays": lambda: add(X, X, out=3),
    "takes no out=": lambda: add(te.placeholder((3,)), te.placeholder((3,)), out=X),
    "and not tensors": lambda: add.source(te.placeholder((3,)), X),
    r"x is on sim\(0\), but y is on opencl\(0\)": lambda: add(kg.nd.array(X, "sim"), kg.nd.array(X, "opencl")),
    r"runs on cpu\(0\), but y is on sim\(0\)": lambda: kg.jit(add, "c")(X, kg.nd.array(X, "sim")),
    "takes a function, not 'opencl'": lambda: kg.jit("opencl"),
    "'w', which is not a parameter": lambda: kg.jit(add, dynamic={"w": [0]}),
    "maps parameters to axes": lambda: kg.jit(add, dynamic={"x": "n"}),
    "names axis 1 of x": lambda: kg.jit(add, dynamic={"x": [1]})(X, X),
    "returns no tensor": lambda: kg.jit(lambda x: None)(X),
    "returns a map": lambda: kg.jit(lambda x: map(abs, [x]))(X),
    "placeholder W is not an argument": lambda: kg.jit(lambda x: add(x, te.placeholder((64,), name="W")))(X),
    "variable v is not an argument": lambda: kg.jit(lambda x: mapped(lambda a: a + te.var("v"), x))(X),
    "Make it a tensor first": lambda: kg.jit(
        lambda x: te.compute(x.shape, lambda i: x[i] * np.random.default_rng(0).random(64)[i])
    )(X),
    "must return a schedule": lambda: kg.jit(add, schedule=lambda outputs: None)(X, X),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_names_its_cause(message):
    with pytest.raises(kg.KernelgenError, match=message):
        MISUSES[message]()
