"""`stream` gives what the definition does, whatever the scores hold, and refuses a chain that it cannot rescale."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelgen as kg
from kernelgen import ops, te
from kernelgen._language.schedule.replay import replay, trace_to_json
from kernelgen.errors import ScheduleError
from kernelgen.ops import nn

ROWS, KEYS, FEATURES = 8, 11, 3
NAMES = {"q": (ROWS, FEATURES), "k": (KEYS, FEATURES), "v": (KEYS, FEATURES), "bias": (ROWS, KEYS)}

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*one thread of the GPU", "ignore::RuntimeWarning")


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def after(x, v):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers @ v / powers.sum(-1, keepdims=True)


def cooled(x, v):
    powers = np.exp2(x * 0.25 - x.max(-1, keepdims=True) * 0.25 + 1)
    return (powers * powers) @ v


def least(x, v):
    return np.exp(((-x).min(-1, keepdims=True) + x) / 2) @ v


def logsumexp(x, _):
    top = x.max(-1)
    shift = np.where(np.isinf(top), 0, top)
    return np.log(np.exp(x - shift[:, None]).sum(-1)) + shift


def without_nans(x, v):
    p = softmax(x)
    return np.where(np.isnan(p), 0, p) @ v


def entropy(x, _):
    return -(softmax(x) * (x - x.max(-1, keepdims=True))).sum(-1)


# What the chain is, and the same in NumPy if that differs.
CHAINS = {
    "before": (lambda x, v: softmax(x) @ v, None),
    "after": (after, None),
    "cooled": (cooled, None),
    "least": (least, None),
    "logsumexp": (lambda x, _: ops.logsumexp(x, -1), logsumexp),
    "without_nans": (without_nans, None),
    "entropy": (entropy, None),
    "picked": (lambda x, _: nn.log_softmax(x)[:, 2], lambda x, _: log_softmax(x)[:, 2]),
    "soft_labels": (lambda x, v: nn.log_softmax(x) @ ops.abs(v), lambda x, v: log_softmax(x) @ abs(v)),
    "maximum": (lambda x, _: x.max(-1), None),
    "with_argmax": (lambda x, v: after(x, v) + x.argmax(-1)[:, None].astype("float32"), None),
}


def inputs():
    arrays = {name: np.random.default_rng(1).normal(size=shape).astype(np.float32) for name, shape in NAMES.items()}
    bias = arrays["bias"]
    bias[1], bias[2, :9], bias[3, 9], bias[4, 5] = -np.inf, -np.inf, np.nan, np.inf
    bias[5], bias[6, :4], bias[6, 9] = bias[5] * 1e4, -3e38, 3e37
    return arrays


def streamed(out, *args, **options):
    s = te.create_schedule(out.op)
    ops_ = [stage.op for stage in s.stages if getattr(stage.op, "reduce_axis", None)]
    maximum = next(op for op in ops_ if repr(op.body[0]).startswith(("max", "min")))
    return s, s.stream(out, maximum.output(0), *args, **options)


def run(s, given, outs, arrays, target="sim"):
    device = kg.device(target)
    results = [kg.nd.empty([int(n) for n in out.shape], out.dtype, device) for out in outs]
    kg.build(s, [*given, *outs], target)(*(kg.nd.array(each, device) for each in arrays), *results)
    return [result.numpy() for result in results]


def placeholders():
    return [te.placeholder(shape, name=name) for name, shape in NAMES.items()]


@pytest.mark.parametrize(
    ("name", "pieces"), [*((name, 1) for name in CHAINS), ("before", 2), ("picked", 3), ("entropy", 2)]
)
def test_chains_give_what_numpy_does(name, pieces):
    (chain, in_numpy), arrays = CHAINS[name], inputs()
    q, k, v, bias = given = placeholders()
    out = chain(q @ k.T + bias, v)
    s, _ = streamed(out, 4, pieces)
    [result] = run(s, given, [out], arrays.values())
    expected = (in_numpy or chain)(arrays["q"] @ arrays["k"].T + arrays["bias"], arrays["v"])
    # The sums of row 6 are near overflow, which any change of their order may reach.
    rows = [row for row in range(ROWS) if row != 6 or name not in ("soft_labels", "entropy")]
    assert_allclose(result[rows], expected[rows], rtol=2e-5, atol=2e-6)
    assert "float32[8, 11]" not in str(kg.lower(s, [*given, out])).partition("\n")[2]


MASKS = {
    "causal": lambda x, i, j, _: np.where(j <= i, x, -np.inf),
    "window": lambda x, i, j, _: np.where(abs(i - j) < 2, x, -np.inf),
    "added": lambda x, i, j, _: x + np.where(j > i - 2, -np.inf, 0).astype("float32"),
    "low": lambda x, i, j, _: np.where(j < i, x, -1e9),
    "data": lambda x, i, j, bias: np.where((bias[:, :1] > 0) & (j < 3) | (j == i), x, -np.inf),
}


@pytest.mark.parametrize("name", MASKS)
def test_masked_tiles_are_skipped_unless_they_hold_a_nan(name):
    def attention(q, k, v, bias, arange):
        return softmax(MASKS[name](q @ k.T, arange(ROWS)[:, None], arange(KEYS), bias)) @ v

    given, arrays = placeholders(), inputs()
    out = attention(*given, ops.arange)
    s, _ = streamed(out, 2)
    text = str(kg.lower(s, [*given, out]))
    assert "is_needed" in text or "for tile in range(6)" not in text
    for poisoned in (None, "v", "k"):
        values = {each: array.copy() for each, array in arrays.items()}
        if poisoned:
            values[poisoned][-1, 0] = np.nan
        [result] = run(s, given, [out], values.values())
        assert_allclose(result, attention(*values.values(), np.arange), rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("pieces", [1, 2])
def test_kept_reductions_come_from_the_same_pass(pieces):
    q, k, v, _ = given = placeholders()
    x = q @ k.T
    top = x.max(-1, keepdims=True)
    total = np.exp(x - top).sum(-1, keepdims=True)
    outs = [np.exp(x - top) @ v / total, np.log(total) + top]
    s = te.create_schedule(outs)
    s.stream(outs[0], top, 4, pieces, keep=[top, total])
    text = str(kg.lower(s, [*given, *outs]))
    assert text.count("* k[") + text.count("* transpose[") == 1
    q, k, v, _ = arrays = list(inputs().values())
    results = run(s, given, outs, arrays)
    assert_allclose(results[0], after(q @ k.T, v), rtol=2e-5, atol=2e-6)
    assert_allclose(results[1][:, 0], logsumexp(q @ k.T, v), rtol=2e-5)


def test_it_is_printed_and_replayed():
    q, k, v, _ = given = placeholders()
    out = nn.attention(q, k, v, causal=True)
    s, stream = streamed(out, 4, last=out.op.axis[0])
    s[stream.elements[0]].unroll(stream.elements[0].op.axis[1])
    names = {"attention": out}
    exec(str(s), names)
    for again in (names["s"], replay(trace_to_json(s), out)):
        assert str(kg.lower(again, [*given, out])) == str(kg.lower(s, [*given, out]))


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        (lambda x, top: np.tanh(x - top).sum(-1), r"adds up `tanh\(score - max\)`, which cannot be rescaled"),
        (lambda x, top: np.exp(top - x).sum(-1), "cannot be rescaled"),
        (lambda x, top: np.exp(2 * x * x - top).sum(-1), "cannot be rescaled"),
        (lambda x, top: np.exp(x - top).prod(-1), "only a sum can be rescaled"),
        (lambda x, top: np.exp(x - top).sum(0), "does not reduce along all of the same axis"),
        (lambda x, top: np.exp(x - top - top[::-1]).sum(-1), "reads max in several places"),
    ],
)
def test_other_chains_are_refused(chain, message):
    x = te.placeholder((ROWS, KEYS), name="x")
    top = x.max(-1, keepdims=True)
    out = chain(x, top)
    with pytest.raises(ScheduleError, match=message):
        te.create_schedule(out.op).stream(out, top, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, made: s[made.carries[-1]].split(made.loop, factor=2), "must stay its first loop"),
        (lambda s, made: s[made.carries[0]].compute_root(), "must stay attached"),
        (lambda s, made: s[made.carries[-1]].compute_root(), "must be computed where"),
        (lambda s, made: s[made.elements[-1]].compute_root(), "would miss values|must be computed in the loop"),
    ],
)
def test_a_carry_cannot_be_taken_out_of_its_loop(change, message):
    q, k, v, _ = given = placeholders()
    out = nn.attention(q, k, v)
    s, made = streamed(out, 4)
    change(s, made)
    with pytest.raises(ScheduleError, match=message):
        kg.lower(s, [*given, out])
