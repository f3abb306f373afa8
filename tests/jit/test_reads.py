"""A change to anything that a function reads is seen by the next call. The oracle is the function itself."""

import abc
import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import itertools
import logging
import os
import random as pythons_random
import subprocess
import sys
import threading
import tracemalloc
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernelgen as kg
from tests.jit.helpers import Counter, may_be_serial, random

pytestmark = may_be_serial

X = random(6)
NAMES = {each.__name__: each for each in (abc, collections, contextvars, dataclasses, enum, functools, itertools, os)}
NAMES |= {each.__name__: each for each in (logging, sys, threading, types)}


def program(source):
    """The globals of a module of the user's."""
    scope = NAMES | {"__name__": "program", "np": np, "kg": kg, "random": pythons_random}
    exec(compile(source, "program.py", "exec", dont_inherit=True), scope)
    return scope


def on_simulator(function, schedule=kg.te.create_schedule):
    """It needs no compiler."""
    return kg.jit(function, "sim", schedule=schedule)


# A program that defines f, and a change that is made between calls.
CHANGES = {
    "global": ("k = 2\nf = lambda x: x * k", "k += 1"),
    "float": ("k = 2.0\nf = lambda x: x * k", "k += 0.5"),
    "float that is tested": ("k = 2.0\nf = lambda x: x * k if k < 3 else x - k", "k += 0.5"),
    "sign of zero": ("k = 0.0\nf = lambda x: np.copysign(x, k)", "k = -k"),
    "builtin": ("f = lambda x: abs(x)", "abs = lambda x: -x"),
    "function": ("g = np.exp\nf = lambda x: g(x)", "g = np.sqrt if g is np.exp else np.exp"),
    "code": ("g = lambda x: x\nf = lambda x: g(x) + 1", "g.__code__ = (lambda x: -x).__code__"),
    "cell": (
        "def make(k):\n def bump():\n  nonlocal k; k += 1\n return (lambda x: x * k), bump\nf, bump = make(2)",
        "bump()",
    ),
    "helper's helper": ("k = 2\nh = lambda: k\ng = lambda x: x * h()\nf = lambda x: g(x)", "k += 1"),
    "comprehension": ("k = 2\nf = lambda x: sum([x * k for _ in range(2)])", "k += 1"),
    "default": ("f = lambda x, k=2.0: x * k", "f.__defaults__ = (f.__defaults__[0] + 1,)"),
    "keyword default": ("f = lambda x, *, k=2: x * k", "f.__kwdefaults__['k'] += 1"),
    "helper's default": ("g = lambda x, w=np.ones(6): x * w\nf = lambda x: g(x)", "g.__defaults__[0][1] += 1"),
    "function's attribute": ("f = lambda x: x * f.k\nf.k = 2", "f.k += 1"),
    "module": ("m = types.ModuleType('m'); m.k = 2.0\nf = lambda x: x * m.k", "m.k += 1"),
    "import": (
        "sys.modules['its_settings'] = m = types.ModuleType('its_settings'); m.k = 2\n"
        "def f(x):\n from its_settings import k\n return x * k",
        "m.k += 1",
    ),
    "class": ("class A: k = 2\nclass B(A): pass\nf = lambda x: x * B.k", "A.k += 1"),
    "shadowed class attribute": ("class A: k = 2\na = A()\nf = lambda x: x * a.k", "a.k += 1"),
    "new attribute": ("class A: pass\na = A()\nf = lambda x: x * getattr(a, 'k', 1)", "a.k = 3"),
    "computed name": ("a = types.SimpleNamespace(k1=2)\nf = lambda x: x * getattr(a, f'k{x.ndim}')", "a.k1 += 1"),
    "slots": ("class A: __slots__ = ('k',)\na = A(); a.k = 2.0\nf = lambda x: x * a.k", "a.k += 1"),
    "property": ("k = 2\nclass A:\n p = property(lambda self: k)\na = A()\nf = lambda x: x * a.p", "k += 1"),
    "cached property": (
        "class A:\n k = 2\n p = functools.cached_property(lambda self: self.k)\na = A()\nf = lambda x: x * a.p",
        "a.k += 1; del a.p",
    ),
    "static method": ("k = 2\nclass A:\n g = staticmethod(lambda: k)\nf = lambda x: x * A.g()", "k += 1"),
    "constructor": ("k = 2\nclass A:\n def __init__(self): self.v = k\nf = lambda x: x * A().v", "k += 1"),
    "callable object": (
        "class A(abc.ABC):\n def __call__(self, x): return x * self.k\n"
        "class B(A):\n def __call__(self, x): return super().__call__(x) + 1\nf = B(); f.k = 2.0",
        "f.k += 1",
    ),
    "__getattr__": (
        "class A(dict): __getattr__ = dict.__getitem__\na = A(k=2)\nf = lambda x: x * a.k",
        "a['k'] += 1",
    ),
    "partial": ("g = lambda x, k: x * k[0]\nk = [2]\nf = functools.partial(g, k=k)", "k[0] += 1"),
    "decorator": ("k = 2\ng = np.errstate(all='ignore')(lambda x: x * k)\nf = lambda x: g(x)", "k += 1"),
    "nested jit": ("k = 2.0\ng = kg.jit(lambda x: x * k, 'sim')\nf = lambda x: g(x) + 1", "k += 1"),
    "cached singleton": (
        "get = functools.cache(lambda: types.SimpleNamespace(k=2))\nf = lambda x: x * get().k",
        "get().k += 1",
    ),
    "list": ("ks = [1]\nf = lambda x: x * sum(ks)", "ks.append(2)"),
    "last item": ("ks = [1]\nf = lambda x: x * ks[-1]", "ks.append(ks[-1] + 1)"),
    "long list": ("ks = [1] * 99\nf = lambda x: x * sum(ks)", "ks[77] += 1"),
    "many rows": ("ks = [[k] for k in range(30_000)]\nf = lambda x: x * ks[x.size][0]", "ks[6][0] += 1"),
    "many objects": (
        "ks = [types.SimpleNamespace(k=1) for _ in range(21_000)]\nf = lambda x: x * ks[-x.size].k",
        "ks[-6].k += 1",
    ),
    "float as text": ("k, d = 1.0, {'1.0': 1, '3.0': 3}\nf = lambda x: x * d.get(f'{k}', 9)", "k += 1"),
    "dict": ("d = {'a': {'k': 2.0}, 'b': 1}\nf = lambda x: x * d['a']['k']", "d['a']['k'] += 1"),
    "new key": ("d = {}\nf = lambda x: x * d.get('k', 1)", "d['k'] = 3"),
    "bound get": ("d = {'k': 1}; get = d.get\nf = lambda x: x * get('k')", "d['k'] += 3"),
    "set": ("s = {1}\nf = lambda x: x * len(s)", "s.add(len(s) + 1)"),
    "deque": ("s = collections.deque([1], 2)\nf = lambda x: x * sum(s)", "s.append(sum(s))"),
    "chain map": ("d = {'k': 1}; c = collections.ChainMap({}, d)\nf = lambda x: x * c['k']", "d['k'] += 1"),
    "enum": ("E = enum.Enum('E', 'a b'); e = E.a\nf = lambda x: -x if e == E.a else +x", "e = E(3 - e.value)"),
    "identity": ("a, b = [], []\nf = lambda x: -x if a is b else +x", "b = [] if a is b else a"),
    "equality": (
        "D = dataclasses.make_dataclass('D', ['k']); a, b = D(1), D(1)\nf = lambda x: -x if a == b else +x",
        "b.k = -b.k",
    ),
    "context variable": ("v = contextvars.ContextVar('v', default=2)\nf = lambda x: x * v.get()", "v.set(v.get() + 1)"),
    "thread local": ("t = threading.local(); t.k = 2\nf = lambda x: x * t.k", "t.k += 1"),
    "bytes": ("b = bytearray(6)\nf = lambda x: x * np.frombuffer(b, np.uint8)", "b[1] += 1"),
}
for use in ["x @ W", "W.T[0, :6] * x", "x @ (W * 2)", "x * W[0, 1]", "x * float(W.sum())", "x @ W + W.tolist()[0][1]"]:
    CHANGES[f"{use}, in place"] = (f"W = np.ones((6, 6))\nf = lambda x: {use}", "W[0] += 1")
    CHANGES[f"{use}, rebound"] = (f"W = np.ones((6, 6))\nf = lambda x: {use}", "W = W + np.arange(1, 7)")
CHANGES |= {
    "another shape": ("W = np.ones((6, 6))\nf = lambda x: x @ W", "W = np.tile(W, 2)"),
    "another order": ("W = np.tri(6)\nf = lambda x: x @ W", "W = W.T"),
    "through a view": ("B = np.ones((12, 6)); W = B[::2]\nf = lambda x: x @ W", "B += 1"),
    "probed": ("W = np.tri(6)\nf = lambda x: x @ W * (1 + hasattr(W, 'flags'))", "W += 1"),
    "class taken": ("W = [np.tri(6)]\nf = lambda x: x @ W[0] * (1 + (type(W[0]) is np.ndarray))", "W[0] += 1"),
    "shape alone": ("W = np.ones(20)\nf = lambda x: x * len(W)", "W = np.tile(W, 2)"),
    "class's array": ("class A:\n W = np.tri(6)\n def g(self, x): return x @ self.W\nf = A().g", "A.W += 1"),
    "table": ("T = np.arange(9.0)\nf = lambda x: T[(x * 3).astype(np.int32)]", "T += 1"),
    "objects": ("o = np.array([[2], None], object)\nf = lambda x: x * o[0][0]", "o[0][0] += 1"),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_is_seen(case, monkeypatch):
    monkeypatch.setitem(sys.modules, "its_settings", None)
    source, change = CHANGES[case]
    scope = program(source)
    jitted, results = on_simulator(scope["f"]), set()
    for _ in range(4):
        for _ in range(2):
            assert_allclose(result := jitted(X), scope["f"](X), rtol=1e-6)
        results.add(result.tobytes())
        exec(change, scope)
    assert len(results) > 1


@dataclasses.dataclass
class Dense:
    w: np.ndarray
    rate: float = 0.5
    steps: int = 0

    def __call__(self, x):
        return np.maximum(x @ self.w.T, 0) * (1 - self.rate)


def test_weights_and_rates_change_without_a_trace_or_a_build(target, capsys):
    class Network:
        def __init__(self):
            self.layers, self.log = [Dense(random(6, 6)), Dense(random(4, 6))], {"gain": random(4, 9), "epoch": 0}

        def plain(self, x):
            print("traced")
            return functools.reduce(lambda x, layer: layer(x), self.layers, x) @ self.log["gain"]

        forward = kg.jit(plain, target, schedule=(builds := Counter()))

    network = Network()
    for step in range(6):
        result, traces = network.forward(X), capsys.readouterr().out
        assert_allclose(result, network.plain(X), rtol=1e-5)
        assert bool(traces) == (step < 2) and capsys.readouterr()
        network.layers[0].w *= 0.5
        network.layers[1].w = network.layers[1].w + 1
        network.layers[1].rate *= 0.9
        network.log = {"gain": network.log["gain"] * 2, "epoch": step}
    assert Network.builds.count == 2


def test_a_large_array_is_read_where_it_lies():
    weights, inverse = random(6, 50_000), random(6, 6) + np.eye(6)
    jitted = kg.jit(lambda x: (x @ np.linalg.inv(inverse).astype(np.float32) @ weights).sum())
    tracemalloc.start()
    try:
        jitted(X)
        gc.collect()
        weights += 1
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        result = jitted(X)
        assert tracemalloc.get_traced_memory()[1] - before < weights.nbytes / 2
        # Python's own tables may be larger, but not this close to its size.
        assert not any(0 <= trace.size - weights.nbytes < 1024 for trace in tracemalloc.take_snapshot().traces)
    finally:
        tracemalloc.stop()
    assert_allclose(result, (X @ np.linalg.inv(inverse) @ weights).sum(), rtol=1e-3)


def test_a_captured_array_may_live_on_the_device_and_be_the_output(target, device):
    total = kg.nd.array(random(6), device)
    add = kg.jit(lambda x: x + total, target)
    assert type(add(X)) is np.ndarray
    for _ in range(3):
        add(X, out=total)
    assert_allclose(total.numpy(), X * 4, rtol=1e-6)


def test_a_state_that_returns_is_not_traced_again(capsys):
    scope = program("on = True\ndef f(x):\n print('traced'); logging.getLogger().debug('x')\n return -x if on else +x")
    jitted = on_simulator(scope["f"])
    for scope["on"] in [True, False] * 3:
        assert_array_equal(jitted(X), -X if scope["on"] else X)
    assert capsys.readouterr().out.count("traced") == 2


@dataclasses.dataclass(frozen=True)
class Frozen:
    gain: object


@pytest.mark.parametrize("wrap", [Frozen, lambda k: Frozen((Frozen(k),)), lambda k: frozenset([k]), lambda k: {k: 0}])
def test_arguments_that_are_equal_but_differ(wrap):
    def inside(value):
        while not isinstance(value, int | float):
            value = value.gain if isinstance(value, Frozen) else next(iter(value))
        return value

    jitted = on_simulator(lambda x, config: (x + 1, repr(inside(config))))
    for gain in [1, 1.0, True, 0.0, -0.0, 0, 1]:
        assert jitted(X, wrap(gain))[1] == repr(gain)


def test_the_attributes_of_an_argument():
    jitted = on_simulator(lambda x, layer, then: then(layer(x)), builds := Counter())
    layers = [Dense(random(6, 6)), Dense(random(6, 6) * 2)]
    for layer in layers * 2:
        assert_allclose(jitted(X, layer, lambda y: -y), -layer(X), rtol=1e-5)
        layer.w[0] += 1
    assert builds.count == 1


EFFECTS = {
    "counter": "n = 0\ndef f(x):\n global n; n += 1\n return x * n",
    "list": "n = []\ndef f(x):\n n.append(1)\n return x * len(n)",
    "array": "n = np.zeros(20)\ndef f(x):\n n[:] += 1\n return x[:, None] * n",
    "iterator": "n = itertools.count()\nf = lambda x: x * next(n)",
    "first time": "n = {'new': 1}\ndef f(x):\n k, n['new'] = n['new'], 0\n return x * k",
    "cache": "n = {}\nf = lambda x: x * n.setdefault('k', np.arange(6))",
}


@pytest.mark.parametrize("case", EFFECTS)
def test_an_effect_happens_at_each_call(case):
    plain, scope = program(EFFECTS[case]), program(EFFECTS[case])
    jitted = on_simulator(scope["f"])
    for _ in range(3):
        assert_allclose(jitted(X), plain["f"](X))
        assert repr(scope["n"]) == repr(plain["n"])


@pytest.mark.parametrize("keep", ["n.append(x)", "n[0].v = x * 2", "n[1]['v'] = [x]", "global n; n = x", "n[0].w = s"])
def test_a_tensor_cannot_be_kept(keep):
    scope = program(f"n = [types.SimpleNamespace(v=1), {{}}]\ndef f(x, s):\n {keep}\n return x + 1")
    before = repr(scope["n"])
    with pytest.raises(kg.DefinitionError, match=r"(?s)program.py:3: .*store it after the call"):
        on_simulator(scope["f"])(X, 2.0)
    assert repr(scope["n"]) == before


DRAWS = ["rng.standard_normal(6)", "np.random.rand(6)", "random.random()", "old.choice(2)", "rng.spawn(1)[0].random()"]
DRAWS += ["np.random.default_rng().random(6)", "random.SystemRandom().random()", "(1 + (rng.random() < 2))"]


@pytest.mark.parametrize("draw", DRAWS)
def test_random_numbers_are_refused(draw):
    scope = program(f"rng, old = np.random.default_rng(0), np.random.RandomState(0)\nf = lambda x: x * {draw}")
    with pytest.raises(kg.DefinitionError, match=r"(?s)program.py:2: .*kg.ops.random"):
        on_simulator(scope["f"])(X)


def test_numbers_from_a_fixed_seed_are_constants():
    def function(x):
        return x * np.random.default_rng(3).random(6)

    assert_allclose(on_simulator(function)(X), function(X))


def test_debuggers_see_the_function_and_keep_their_hooks():
    scope, lines = program("W = np.ones(20)\ndef f(x):\n return x[:, None] * W"), set()

    def tracer(frame, event, argument):
        if frame.f_code.co_filename == "program.py":
            lines.add(frame.f_lineno)
            return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        on_simulator(scope["f"]).schedule(X)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert 3 in lines


def test_out_is_matched_by_key():
    Range = collections.namedtuple("Range", "hi lo")
    bounds = on_simulator(lambda x: ({"lo": x - 1, "name": "text", "hi": x + 1}, x * 2))
    for group in (dict, Range):
        hi, lo, double = (np.empty_like(X) for _ in range(3))
        bounds(X, out=(group(hi=hi, lo=lo), double))
        assert_array_equal([lo, hi, double], [X - 1, X + 1, X * 2])
    with pytest.raises(kg.ArgumentError, match=r"under \['lo', 'hi'\], but out= has the keys \['low', 'hi'\]"):
        bounds(X, out=({"low": lo, "hi": hi}, double))


@pytest.mark.needs("torch")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_operator_of_pytorch_sees_changes():
    import torch

    state = types.SimpleNamespace(w=random(6, 6), scale=2.0, power=2)
    operator = kg.torch.custom_op(kg.jit(lambda x: ((x @ state.w) * state.scale).sum() ** state.power))
    x, pending = torch.tensor(X, requires_grad=True), []
    for _ in range(3):
        pending.append((operator(x), ((x @ torch.tensor(state.w)) * state.scale).sum() ** 2))
        state.w += 1
        state.scale += 0.5
    for ours, theirs in pending[1:]:
        torch.testing.assert_close((ours, torch.autograd.grad(ours, x)), (theirs, torch.autograd.grad(theirs, x)))
    state.power = 3
    torch.testing.assert_close(result := operator(x), ((x @ torch.tensor(state.w)) * state.scale).sum() ** 3)
    compiled = torch.compile(lambda x: operator(x) + 0, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), result)
    state.power = 4
    with pytest.raises(kg.ArgumentError, match="changed since the forward pass"):
        result.backward()
    with pytest.raises(kg.ArgumentError, match=r"since torch\.compile"):
        compiled(x)


FORK = """
import os, sys, threading
import numpy as np
import kernelgen as kg
from kernelgen._compiler import cached_build

parent, inside, forked, lower = os.getpid(), threading.Event(), threading.Event(), cached_build._lower

def wait():
    if os.getpid() == parent:
        inside.set()
        forked.wait()

def function(x):
    import slow_to_import
    return x + 1

sys.wait = wait if sys.argv[1] == "import" else lambda: None
cached_build._lower = lambda *args: wait() or lower(*args)
jitted = kg.jit(function, "sim")
(thread := threading.Thread(target=jitted, args=[np.ones(3)])).start()
inside.wait()
if (child := os.fork()) == 0:
    __import__("signal").alarm(60)
    os._exit(int(jitted(np.ones(3)).sum()))
forked.set()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize("moment", ["import", "lowering"])
def test_a_fork_during_another_threads_first_call(moment, tmp_path):
    (tmp_path / "slow_to_import.py").write_text("import sys; sys.wait()")
    (tmp_path / "fork.py").write_text(FORK)
    environment = os.environ | {"KERNELGEN_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, tmp_path / "fork.py", moment]
    assert subprocess.run(command, env=environment, capture_output=True, timeout=120).stdout.split() == [b"6"]


class WithUnits(np.ndarray):
    def __array_ufunc__(self, *args, **options):
        return NotImplemented


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("size", [2, 6])
@pytest.mark.parametrize("cls", [np.ma.MaskedArray, np.matrix, WithUnits])
def test_arrays_that_mean_more_than_their_values_are_refused(cls, size):
    plain, name = random(size, size), kg.graph.var("x", shape=(size, size))
    odd, copy = plain.view(cls), kg.jit(lambda x: x + 1)
    model = kg.graph.GraphModule(
        kg.graph.build(kg.graph.Function([name], name + name), "sim")["default"](kg.device("sim"))
    )
    attempts = [copy, kg.nd.array, kg.nd.array(plain).copyfrom, kg.graph.const, functools.partial(model.set_input, "x")]
    attempts += [
        lambda a: copy(plain, out=a),
        lambda a: copy.module(plain)(a, plain.copy()),
        lambda a: kg.nd.array([a]),
    ]
    attempts += [lambda a: on_simulator(lambda x: x * a)(plain), lambda a: on_simulator(lambda x: (+x, a))(plain)]
    for attempt in attempts:
        with pytest.raises(kg.KernelgenError, match="kernel would ignore"):
            attempt(odd)


@pytest.mark.needs("torch")
def test_methods_that_pytorch_reads_differently_are_refused():
    import torch

    x = torch.tensor(random(3, 3))
    for method in ["transpose(0, 1)", "transpose(-2, -1)", "std()", "var(axis=0)", "max(1)[0]", "repeat(2, 1)"]:
        function = program(f"f = lambda x: (x + 1).{method}")["f"]
        assert_allclose(on_simulator(function)(x.numpy()), function(x.numpy()), rtol=1e-5)
        for callee in (on_simulator(function), kg.torch.custom_op(on_simulator(function))):
            with pytest.raises(kg.DefinitionError, match=r"(?s)program.py:1: .*PyTorch and NumPy disagree"):
                callee(x)
    ours = on_simulator(lambda x: (x.transpose(1, 0), x.std(ddof=1), x.max(), np.var(x), kg.ops.nn.softmax(x)))(x)
    torch.testing.assert_close(ours, (x.T, x.std(), x.max(), x.var(correction=0), x.softmax(-1)))
