"""Products with weights that are packed into bytes, by the operator and as a user would spell them."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen.ops import nn
from tests.ops.checking import Batch, assert_close, integers, like_numpy, normal


def unpacked(packed, scales, zeros, bits, group, inputs):
    """Bit by bit, in float64."""
    digits = np.unpackbits(packed.view(np.uint8), axis=1, bitorder="little").reshape(len(packed), -1, bits)
    values = 2.0 ** np.arange(bits)
    if packed.dtype == np.int8:
        values[-1] *= -1
    of_input = np.arange(inputs) // group
    middle = zeros[:, of_input] if zeros is not None else 0 if packed.dtype == np.int8 else 2 ** (bits - 1)
    return ((digits @ values)[:, :inputs] - middle) * scales[:, of_input]


def expect_dense(batch, rows, outputs, inputs, bits, group, kind="uint8", zeros=None, dtype="float32", shape=None):
    groups = -(-inputs // group)
    x, scales = normal(*rows, inputs, dtype=dtype), normal(outputs, groups, dtype=dtype)
    packed = integers(outputs, -(-groups * group * bits // 8), low=0, high=256, dtype=kind)
    zeros = zeros and integers(outputs, groups, low=0, high=2 ** (bits - 1), dtype=zeros)
    tensors = [batch.tensor(x, shape), *(a if a is None else batch.tensor(a) for a in (packed, scales, zeros))]
    expected = (x.astype("float64") @ unpacked(packed, scales, zeros, bits, group, inputs).T).astype(dtype)
    name = f"{rows} x {outputs} x {inputs}, {bits} bits in groups of {group}"
    batch.expect(name, nn.quantized_dense(*tensors, bits=bits, group_size=group), expected)


def test_any_width_group_and_number_of_rows(target):
    with Batch(target) as batch:
        expect_dense(batch, (), 9, 256, bits=4, group=32)
        expect_dense(batch, (3,), 5, 77, bits=4, group=32, zeros="uint8")
        expect_dense(batch, (2, 6), 18, 64, bits=4, group=16, kind="int8")
        expect_dense(batch, (1,), 5, 100, bits=8, group=7, kind="int8", zeros="float32")
        expect_dense(batch, (), 3, 128, bits=2, group=64, dtype="float16")


@pytest.mark.slow
def test_weights_that_are_streamed():
    """Large enough for rows from far apart, prefetches and a packed input; with and without tails."""
    with Batch("c") as batch:
        expect_dense(batch, (), 128, 8192, bits=4, group=32, zeros="uint8")
        expect_dense(batch, (5,), 131, 4131, bits=4, group=128, kind="int8")
        expect_dense(batch, (2,), 130, 2100, bits=8, group=2100, kind="int8")
        expect_dense(batch, (3,), 9, 200, bits=4, group=64, shape=(te.var("rows"), 200))
        expect_dense(batch, (), 9, 203, bits=4, group=64, shape=(te.var("inputs"),))
        w, x = normal(131, 2100, dtype="float16"), normal(2100, dtype="float16")
        batch.expect("float16", batch.tensor(w) @ batch.tensor(x), (w.astype("float64") @ x).astype("float16"))


SPELLINGS = {
    "stack": lambda p: np.stack([p & 15, p >> 4], -1).reshape(len(p), -1),
    "high first": lambda p: np.stack([p >> 4, p & 15], -1).reshape(len(p), -1),
    "halves": lambda p: np.concatenate([p & 15, p >> 4], 1),
    "halves of groups": lambda p: np.concatenate([(g := p.reshape(8, 8, 16)) & 15, g >> 4], 2).reshape(8, -1),
    "shifts": lambda p: ((p[:, :, None] >> np.uint8([0, 4])) & 15).reshape(len(p), -1),
    "repeat": lambda p: (np.repeat(p, 2, 1) >> (np.arange(256) % 2 * 4).astype("uint8")) & 15,
    "three bits": lambda p: np.stack([p & 7, p >> 5], -1).reshape(len(p), -1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_unpacking_that_is_spelled_out_stays_in_registers(name):
    def product(packed, scales, x):
        return ((SPELLINGS[name](packed).astype("float32") - 8) * np.repeat(scales, 32, 1)) @ x

    packed, scales = integers(8, 128, low=0, high=256, dtype="uint8"), normal(8, 8)
    for x in (normal(256), normal(256, 19)):
        assert_close(kg.jit(product, "c")(packed, scales, x), product(packed, scales, x), name, 1e-5)
        source = kg.jit(product, "c -mcpu=skylake-avx512").module(packed, scales, x).get_source()
        assert "lookup_float32x16(" in source and "(const uint8x16_unaligned *)&packed[" in source


def test_words_of_eight_weights_with_half_scales_read_the_vector_in_order():
    def product(x, words, scales):
        levels = (words[:, :, None] >> np.arange(0, 32, 4, dtype=np.uint32)) & 15
        weights = (levels.reshape(-1, 4, 128).astype(np.float32) - 8) * scales[:, :, None].astype(np.float32)
        return weights.reshape(-1, 512) @ x

    arrays = normal(512), normal(1024, 64).view(np.uint32), normal(1024, 4).astype(np.float16)
    jitted = kg.jit(product, "c")
    np.testing.assert_allclose(jitted(*arrays), product(*arrays), atol=2e-3)
    assert "x_packed" in jitted.source(*arrays)


def test_fields_of_bytes_keep_their_values_when_widened():
    like_numpy(
        """
        (p >> 4).astype("float32") / 3; ((p >> 2) & 15).astype("float32") * s; (p >> 9).astype("float32") + 1
        (p & 200).astype("int32"); ((p >> n) & 3).astype("float32"); (p.astype("int8") >> 4).astype("float32")
        """,
        "c",
        p=np.arange(256, dtype="uint8"),
        s=np.array(0.3, "float32"),
        n=np.array(40, "uint8"),
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_packing_loses_at_most_half_a_step(bits, symmetric):
    weight = normal(4, 37) * np.float32([[1], [0], [1e-20], [1e20]])
    weight[0, :8] = abs(weight[0, :8])
    packed, scales, zeros = nn.quantize_weights(weight, bits, 8, symmetric)
    kind = np.int8 if symmetric and bits == 8 else np.uint8
    assert (packed.dtype, packed.shape, scales.shape) == (kind, (4, -(-37 * bits // 8)), (4, 5))
    assert (zeros is None) == symmetric
    error = abs(unpacked(packed, scales, zeros, bits, 8, 37) - weight)
    assert (error <= 0.5001 * scales[:, np.arange(37) // 8]).all()
    assert (scales.max(1) <= abs(weight).max(1) / (2 ** (bits - 1) - 1) * 1.0001).all()


def test_packed_weights_serve_a_graph():
    weight, x, bias = normal(6, 64), normal(2, 64), normal(6)
    packed, scales, _ = kg.graph.nn.quantize_weights(weight, bits=4, group_size=32)
    constants = [kg.graph.const(array) for array in (packed, scales)]
    y = kg.graph.nn.quantized_dense(kg.graph.var("x", shape=x.shape), *constants, bias=kg.graph.const(bias), bits=4)
    module = kg.graph.GraphModule(kg.graph.build(kg.graph.IRModule.from_expr(y), "c")["default"](kg.cpu()))
    module.run(x=x)
    expected = x @ unpacked(packed, scales, None, 4, 32, 64).T + bias
    np.testing.assert_allclose(module.get_output(0).numpy(), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("weight", "scales", "options", "words"),
    [
        (((4, 8), "uint8"), (4, 2), {"bits": 3}, "bits must be 2, 4 or 8"),
        (((4, 8), "int32"), (4, 2), {"bits": 4}, "matrix of int8 or uint8"),
        (((4, 8), "uint8"), (4, 2), {}, "a row holds only 8 weights"),
        (((4, 16), "uint8"), (4, 3), {}, "do not make 3 equal groups"),
        (((4, 16), "uint8"), (4, 3), {"group_size": 8}, "are 3 and 2"),
        (((4, 16), "uint8"), (2, 4), {}, "numbers of outputs"),
        (((4, 16), "uint8"), (4,), {}, r"\(outputs, groups\)"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(weight, scales, options, words):
    with pytest.raises(kg.DefinitionError, match=words):
        nn.quantized_dense(te.placeholder((16,)), te.placeholder(*weight), te.placeholder(scales), **options)


def test_weights_that_are_not_finite_are_refused():
    with pytest.raises(kg.DefinitionError, match="finite"):
        nn.quantize_weights([[1.0, np.nan]])
