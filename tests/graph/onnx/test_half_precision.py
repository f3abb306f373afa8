"""Every operator that takes float16, on inputs whose intermediates overflow, with its sizes bound and open."""

import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import kernelgen as kg
from kernelgen import graph
from kernelgen.graph import from_onnx
from kernelgen.graph._ir.lowering import new_outputs, to_tensors
from kernelgen.graph._ir.walk import operands_first
from kernelgen.graph._onnx.definitions import NEWEST_OPSET, has_converter
from tests.graph.onnx.making import model
from tests.ops.checking import Batch, assert_close, each, normal, schedule_of


def half(values):
    return np.asarray(values, "float16")


BIG = half([[60000, 50000, -60000, -49984], [300, 300, -0.5, 400], [1e-4, 2, 11.5, -12]])
# Each input's shape, in which a letter is a size that may be left open, and its values.
INPUTS = {
    "x": ("n, m", BIG),
    "y": ("n, m", BIG[:, [1, 0, 3, 2]]),
    "z": ("n, m", -BIG),
    "p": ("n, m", abs(BIG)),
    "u": ("n, m", half(np.tanh(normal(3, 4)))),
    "a": ("n, m", half([[300, 300, 1e-3, 0.5], [300, -300, 250, 10], [1, 2, 3, 4]])),
    "long": ("l", half(np.zeros(70000))),
    "v": ("4", half([-60000, -50000, 300, 0.25])),
    "small": ("4", half([1e-3, 2e-3, 0.5, 1])),
    "image": ("b, 4, h, w", half(np.clip(normal(2, 4, 4, 6) * 20000 + 30000, -6e4, 6e4))),
    "even": ("b, 4, h, w", half(np.full((2, 4, 4, 6), 300) + normal(2, 4, 4, 6))),
    "filters": ("4, 4, 1, 1", half(np.full((4, 4, 1, 1), 60))),
    "bias": ("4", half(np.full(4, -60000))),
    "grid": ("b, 3, 3, 2", half(np.tanh(normal(2, 3, 3, 2)))),
    "theta": ("b, 2, 3", half([[[60000, 60000, -60000]] * 2] * 2) * half([1, 0.5, 0.45])),
    "columns": ("b, 2, 2", half([[[60000, 60000], [-60000, 1]]] * 2)),
    "q": ("b, 2, t, 4", half(400 * np.sign(normal(2, 2, 3, 4)))),
    "turns": ("b, t, 2", half(np.full((2, 3, 2), 0.7))),
    "series": ("2, b, 4", half(np.full((2, 2, 4), 300))),
    "gates": ("1, 4, 4", half(np.tile([100, 100, 100, -50], (1, 4, 1)))),
    "back": ("1, 4, 1", half(np.full((1, 4, 1), -60000))),
    "biases": ("1, 8", half(np.full((1, 8), -37504))),
    "tokens": ("b, 3, 4", half(np.full((2, 3, 4), 300))),
    "stack": ("2, 4, 4", half(np.full((2, 4, 4), 60))),
    "offsets": ("2, 4", half(np.full((2, 4), -60000))),
    "taps": ("3, 1, 2", half(np.full((3, 1, 2), 150))),
    "shift": ("3", half(np.full(3, -60000))),
}
CONSTANTS = {
    **{"zero": 0, "one": 1, "first": [0], "second": [1], "two": [2], "flat": [-1], "twice": [2, 1], "halves": [2, 2]},
    **{"picks": [2, 0, 1], "places": np.zeros((3, 4), "int64"), "rows": [[0], [0], [0]], "pads": [0, 1, 1, 2]},
    **{"groups": [[0], [1], [0]], "lengths": [3, 1, 2, 3], "area": [2, 1, 2, 2], "line": [1, 3], "block": [1, 2]},
    **{
        "doubled": [1.0, 1, 2, 2],
        "longer": [1.0, 1, 1.3, 2.1],
        "yes": True,
        "corners": np.arange(192).reshape(2, 4, 4, 6),
    },
    **{"low": half(-60000), "high": half(60000), "step": half(30000), "tiny": half(1e-3), "unit": half(300)},
    **{"ends": half([0, 60000]), "center": np.int8(0), "wide": np.int16(-30000)},
    "turned": np.int64([[2] * 4, [0] * 4, [1] * 4]),
    **{"bytes": np.int8([[100, 100], [-3, 5]]), "ints": np.int32([100000, -70000]), "corner": [8]},
}
UNARY = """Abs Asinh Atan Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Mish
    Neg Reciprocal Relu Round Selu Shape Shrink Sigmoid Sign Sin Size Softplus Softsign Swish Tanh ThresholdedRelu
    Dropout ArgMax ArgMin EyeLike Flatten Transpose Trilu Hardmax Softmax LogSoftmax LpNormalization"""
BINARY = "Add Sub Mul Div Equal Greater GreaterOrEqual Less LessOrEqual Min Max PRelu"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
BODY = "g (int64 i, bool go, float16[] s) => (bool on, float16[] t) { on = Identity(go) t = Mean(s, y) }"
# By the opset. Bars join the nodes of one case, of which the last gives the result.
CASES = {
    (24, "elements"): f"""
        {";".join(f"{name}(x)" for name in UNARY.split())}; {";".join(f"{name}(x, y)" for name in BINARY.split())}
        Acos(u); Asin(u); Atanh(u); Tan(u); Acosh(p); Cosh(x); Sinh(x); Log(p); Sqrt(p); Pow(p, u); Mod<fmod = 1>(x, a)
        Gelu<approximate = "tanh">(x); HardSigmoid<alpha = 2.0>(x); Sum(x, y, z); Mean(x, y, p); Clip(x, tiny, unit)
        Cast<to = 1>(x); CastLike(picks, x); Where(yes, x, y); Range(low, high, step); OneHot(picks, two, ends)
    """,
    (24, "sums"): f"""
        {";".join(f"Reduce{name}({'a' if name == 'Prod' else 'x'}, second)" for name in REDUCTIONS.split())}
        ReduceLogSum(p, second); CumSum(x, one); TopK(x, two)
        Gemm<alpha = 0.001, transB = 1>(a, a); Gemm<transA = 1, beta = 2.0>(a, a, v); w = Transpose(a) | MatMul(a, w)
        Einsum<equation = "ij,ij,j->i">(a, a, small); LayerNormalization(x, v, small); RMSNormalization(x, small)
        QuantizeLinear(x, unit, center); QuantizeLinear(a, tiny, wide); DequantizeLinear(ints, tiny)
        QLinearMatMul(bytes, unit, center, bytes, unit, center, high, center)
        NegativeLogLikelihoodLoss(p, picks, small); SoftmaxCrossEntropyLoss(x, picks)
    """,
    (24, "images"): """
        Conv(even, filters, bias); ConvTranspose(even, filters, bias); AveragePool<kernel_shape = [2, 2]>(image)
        MaxPool<kernel_shape = [2, 2]>(image); LpPool<kernel_shape = [2, 2]>(even); GlobalAveragePool(image)
        GlobalMaxPool(image); LRN<size = 3>(image); InstanceNormalization(image, small, small)
        BatchNormalization(image, small, small, bias, small); GroupNormalization<num_groups = 2>(image, small, small)
        MeanVarianceNormalization(image); Resize<mode = "cubic">(image, "", longer); GridSample(image, grid)
        AffineGrid(theta, area); Col2Im(columns, line, block); MaxUnpool<kernel_shape = [2, 2]>(image, corners)
    """,
    (24, "moves"): f"""
        Concat<axis = 0>(x, y); DepthToSpace<blocksize = 2>(image); SpaceToDepth<blocksize = 2>(image); Expand(v, twice)
        Gather(x, picks); GatherElements(x, places); GatherND(x, rows); Pad(x, pads, high); Reshape(x, flat)
        Slice(x, second, flat); Split<num_outputs = 1>(x); w = Unsqueeze(x, first) | Squeeze(w, first); Tile(x, twice)
        ReverseSequence(x, lengths); CenterCropPad(x, halves); w = Expand(unit, two) | NonZero(w); TensorScatter(q, q)
        ScatterElements<axis = 1, reduction = "add">(y, places, z); ScatterND<reduction = "max">(x, rows, y)
        s = SequenceConstruct(x, y) | t = SequenceInsert(s, z) | r = SequenceErase(t, zero) | SequenceAt(r, one)
        s = SplitToSequence(v) | ConcatFromSequence<axis = 0>(s); s = SequenceConstruct(x) | SequenceLength(s)
        o = Optional(x) | OptionalGetElement(o); OptionalHasElement(x); Loop(one, yes, x) <body = {BODY}>
        Scan(low, v) <num_scan_inputs = 1, body = g (float16 s, float16 e) => (float16 t) {{ t = Mean(s, e) }}>
        s = SequenceConstruct(x) | t = SequenceMap(s) <body = g (float16[] e) => (float16[] f) {{ f = Neg(e) }}>
            | SequenceAt(t, zero)
    """,
    (24, "sequences"): """
        Attention(q, q, q); RotaryEmbedding(q, turns, turns); LSTM<hidden_size = 1>(series, gates, back, biases)
        w = Slice(gates, first, second, second) | r = Slice(back, first, second, second)
            | c = Slice(biases, first, two, second) | RNN<hidden_size = 1>(series, w, r, c)
        w = Slice(gates, first, flat, second) | r = Slice(back, first, flat, second)
            | c = Slice(biases, two, corner, second) | GRU<hidden_size = 1>(series, w, r, c)
    """,
    (24, "long"): "Softmax(long); LogSoftmax(long)",
    (9, "old"): 'Upsample<mode = "linear">(image, doubled); Scatter(x, turned, y); GlobalLpPool(even)',
    (NEWEST_OPSET, "new"): """
        Expm1(x); Log1p(p); BitCast<to = 5>(x); CumProd(a, one); LogCumSumExp<axis = 1>(x); GeGLU(x, u); SwiGLU(x, u)
        GroupedMatMul(a, stack, groups, offsets); CausalConvWithState(tokens, taps, shift)
        LinearAttention<q_num_heads = 1, kv_num_heads = 1, update_rule = "linear", scale = 1e-4>(tokens, tokens, tokens)
        ai.onnx.preview.FlexAttention(q, q, q)
    """,
}


def cases_of(text):
    return each(re.sub(r"\s+\|", " |", text))


def made(cases, opset, dtype="float16"):
    """A model with an output for each case, and the arrays for its inputs."""
    nodes = []
    for k, case in enumerate(cases):
        *steps, last = case.split(" | ")
        text = " ".join([*steps, f"out{k}{', places' + str(k) if 'TopK' in last else ''} = {last}"])
        for own in re.findall(r"\b([a-z]) = [A-Z]", " ".join(step.partition("<body")[0] for step in steps)):
            text = re.sub(rf"\b{own}\b", f"{own}{k}", text)
        nodes.append(text)
    text = "\n".join(nodes).replace("float16", "float16" if dtype == "float16" else "float")
    words = set(re.findall(r"\w+", text))
    feeds = {name: values.astype(dtype) for name, (_, values) in INPUTS.items() if name in words}
    inputs = ", ".join(f"{dtype.removesuffix('32')}[{INPUTS[name][0]}] {name}" for name in feeds)
    constants = {name: x for name, x in CONSTANTS.items() if name in words}
    constants |= {name: x.astype(dtype) for name, x in constants.items() if getattr(x, "dtype", None) == "float16"}
    proto = model(f"({inputs}) => ({', '.join(f'out{k}' for k in range(len(cases)))}) {{ {text} }}", opset, **constants)
    proto.opset_import[1].domain = "ai.onnx.preview"
    return proto, feeds


def expected_of(case, opset):
    """ONNX Runtime's result in float32, rounded. ONNX's evaluator stands in for what is too new for that."""
    import onnxruntime

    proto, feeds = made([case], opset, "float16" if "Cast" in case else "float32")
    with np.errstate(all="ignore"):
        oracle = (
            ReferenceEvaluator(proto)
            if opset == NEWEST_OPSET
            else onnxruntime.InferenceSession(proto.SerializeToString())
        )
        [result] = oracle.run(None, feeds)
        return half(result) if result.dtype == "float32" and "Cast" not in case else result


def results_of(proto, feeds, shape, expected, target):
    """From one build with the plainest schedule, which takes a fraction of a model's time."""
    function, batch = from_onnx(proto, shape, freeze_params=True)[0]["main"], Batch()
    given = {x: batch.tensor(feeds[x.name_hint], x.shape) for x in function.params}
    given |= {x: batch.tensor(x._values) for x in operands_first(function.body) if isinstance(x, graph.Constant)}
    with kg.target.Target(target):
        tensors = new_outputs(to_tensors(function.body, given)[function.body])
    results = [kg.nd.empty(x.shape, y.dtype, kg.device(target)) for x, y in zip(expected, tensors, strict=True)]
    inputs = [kg.nd.array(array, kg.device(target)) for array in batch.inputs.values()]
    kg.build(schedule_of(tensors, None), [*batch.inputs, *tensors], target)(*inputs, *results)
    return [result.numpy() for result in results]


@pytest.mark.needs("models")
@pytest.mark.filterwarnings("ignore:(?s).*No loop of")
@pytest.mark.parametrize(("opset", "group"), CASES)
def test_an_operator_rounds_only_its_result(opset, group):
    cases = cases_of(CASES[opset, group])
    proto, feeds = made(cases, opset)
    expected = [expected_of(case, opset) for case in cases]
    target = "c" if group == "long" else "sim"
    bound = results_of(proto, feeds, {name: x.shape for name, x in feeds.items()}, expected, target)
    left_open = results_of(proto, feeds, None, expected, target)
    for case, wanted, first, second in zip(cases, expected, bound, left_open, strict=True):
        assert_close(first, wanted, case, 2e-3)
        assert_close(second, first, f"{case}, with open sizes")


def test_no_operator_is_left_out():
    wanted = {
        schema.name
        for schema in onnx.defs.get_all_schemas()
        if any("tensor(float16)" in kind for formal in schema.inputs for kind in formal.types)
        and (has_converter(schema) or schema.has_function or schema.has_context_dependent_function)
        and schema.since_version <= NEWEST_OPSET
    }
    # Its body needs random numbers.
    assert wanted - set(re.findall(r"\w+", " ".join(CASES.values()))) <= {"Bernoulli"}
