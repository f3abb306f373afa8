"""What the CPU rules make of a definition, read from the program without running it."""

import cProfile
import math
import pstats
import re

import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen.ops import nn
from tests.auto.programs import blur, define, edges, repeated, scheduled

AVX2, AVX512 = (f"c -mtriple=x86_64-linux-gnu -mcpu={name} -num-cores=4" for name in ("haswell", "skylake-avx512"))
NEON = "c -mtriple=aarch64-linux-gnu -mattr=+neon -num-cores=4"
# Another machine's stack may be small, and its tiles then live in workspaces.
HOST = "c -num-cores=4"
LARGE = (2048, 2048)


def built(target, function, *specs):
    return kg.build(*scheduled(target, function, *specs), target)


def program_of(module):
    return module._artifacts[0].default.program


def workspace_bytes(module):
    return sum(math.prod(n.value for n in each.shape) * each.dtype.itemsize for each in program_of(module).workspaces)


FUSED = {
    "chain": (lambda x, y: nn.sigmoid(x * y + 1) * x - y, LARGE, LARGE),
    "softmax": (nn.softmax, LARGE),
    "softmax-columns": (lambda x: nn.softmax(x, axis=0), LARGE),
    "layer-norm": (nn.layer_norm, LARGE, (2048,), (2048,)),
    "stencils": (repeated(blur, 4), LARGE),
    "image": (edges, (*LARGE, 3, "uint8")),
}


@pytest.mark.parametrize("name", FUSED)
def test_one_kernel_on_all_cores_and_no_workspace(name):
    module = built(HOST, *FUSED[name])
    assert len(program_of(module).kernels) == 1
    assert workspace_bytes(module) == 0
    assert "#pragma omp" in module.get_source()


@pytest.mark.parametrize(
    ("target", "dtype", "streams"), [(AVX512, "float32", True), (AVX512, "uint8", False), (AVX2, "float32", False)]
)
def test_a_transposition_bypasses_the_cache_only_with_whole_lines(target, dtype, streams):
    s, _ = scheduled(target, lambda a: a.T, (8192, 8192, dtype))
    assert ("streaming_stores" in str(s)) == streams


def test_a_chain_of_stencils_gets_narrow_tiles_that_grow_with_its_depth():
    def tile(depth):
        s, _ = scheduled(AVX512, repeated(blur, depth), LARGE)
        return [int(factor) for factor in re.findall(r"factor=(\d+)", str(s))[:2]]

    (few, narrow), (many, wide) = tile(3), tile(4)
    assert narrow == wide == 128
    assert 8 <= few < many


def test_an_epilogue_stores_no_product():
    module = built(HOST, lambda x, w, b: nn.relu(x @ w + b) * 2, (2048, 64), (64, 512), (512,))
    assert workspace_bytes(module) <= 4 * 64 * 576


def test_attention_stores_its_packed_operands_and_no_scores():
    shape = (4, 1024, 32)
    assert workspace_bytes(built(HOST, nn.attention, shape, shape, shape)) <= 2 * 4 * math.prod(shape)


def test_the_spelling_of_a_product_does_not_matter():
    def by_hand(x, y):
        r = te.reduce_axis((0, 300), "r")
        return te.compute((200, 100), lambda a, b: te.sum(y[r, b] * x[a, r], axis=r), name="softmax", tag="injective")

    def primitives(function):
        schedule, _ = scheduled(AVX2, function, (200, 300), (300, 100))
        return re.findall(r"\.(split|pack|parallel|vectorize|unroll)\((?:.*factor=(\d+))?", str(schedule))

    assert primitives(by_hand) == primitives(lambda x, y: x @ y)
    assert ("pack", "") in primitives(by_hand)


@pytest.mark.parametrize(("target", "lanes", "registers"), [(AVX2, 8, 16), (AVX512, 16, 32), (NEON, 4, 32)])
def test_a_register_tile_nearly_fills_the_vector_unit(target, lanes, registers):
    lowered = str(kg.lower(*scheduled(target, lambda x, y: x @ y, (960, 200), (200, 960))))
    shape = re.search(r"\.tile\S*: float32\[([\d, ]+)\]", lowered)[1]
    vectors = math.prod(map(int, shape.split(","))) / lanes
    assert registers * 0.7 <= vectors < registers


@pytest.mark.parametrize("target", [AVX512, "cuda -arch=sm_80"])
def test_the_rules_name_every_loop_and_stage_that_they_make(target):
    for function, *specs in (*FUSED.values(), (lambda x, y: x @ y, (96, 8192), (8192, 192)), (kg.ops.sum, LARGE)):
        s, _ = scheduled(target, function, *specs)
        names = [name for stage in s.stages for name in (stage.op.name, *map(str, stage.leaf_iter_vars))]
        assert not re.findall(r"\.(?:outer|inner|fused|rf|global|local|shared)\b", " ".join(names))


@pytest.mark.parametrize(("order", "marked"), [("kij", 3), ("ikj", 0), ("ijk", 0)])
def test_lowering_marks_the_register_tile_that_a_schedule_asks_for(order, marked):
    (C,), args = define(lambda x, y: x @ y, (4, 50), (50, 16))
    s, loops = te.create_schedule(C), dict(zip("ijk", (*C.op.axis, *C.op.reduce_axis), strict=True))
    s[C].reorder(*map(loops.get, order))
    s[C].unroll(loops["i"])
    s[C].vectorize(loops["j"])
    assert str(kg.lower(s, args)).count("in unrolled(4):  # register tile") == marked


def test_only_the_widest_tiles_prefetch_their_panels():
    sources = [built(target, lambda x, y: x @ y, (96, 200), (200, 192)).get_source() for target in (AVX2, AVX512)]
    assert ["prefetch" in source for source in sources] == [False, True]


def calls_to_build(step, depth):
    profile = cProfile.Profile()
    profile.runcall(lambda: built(AVX2, repeated(step, depth), (256, 256)))
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("step", [blur, lambda x: x * x + x.T, lambda x: x - x.mean(1, keepdims=True)])
def test_work_does_not_explode_with_the_depth_of_a_chain(step):
    assert calls_to_build(step, 10) < 5 * calls_to_build(step, 5)


def test_typical_sizes_steer_the_schedule():
    (product,), (x, _, _) = define(lambda x, y: x @ y, ("n", 256), (256, 256))
    few, many = (kg.auto_schedule(product, AVX2, sizes={x.shape[0]: n}) for n in (32, 100_000))
    assert str(few) != str(many)
    with pytest.raises(kg.ArgumentError, match=r"sizes= maps each te\.var to a whole number, not 'n'"):
        kg.auto_schedule(product, AVX2, sizes={"n": 3})


def test_the_edge_of_a_symbolic_size_is_not_unrolled_lane_by_lane():
    source = built(AVX512, lambda x, w: nn.conv2d(x, w), ("n", 3, "h", "w"), (4, 3, 3, 3)).get_source()
    assert set(re.findall(r"unroll (\d+)\s+for \(\w+ lane", source)) == {"1"}


@pytest.mark.parametrize("batch", [8, "n"])
def test_convolutions_do_not_fuse_image_by_image_if_that_would_idle_cores(batch):
    def network(x, w):
        return nn.conv2d(nn.relu(nn.conv2d(x, w, padding=1)), w, padding=1).mean(axis=(2, 3))

    (output,), (x, *_) = define(network, (batch, 8, 64, 64), (8, 8, 3, 3))
    schedule = kg.auto_schedule(output, AVX512, sizes={x.shape[0]: 1} if batch == "n" else None)
    assert str(schedule).count(".parallel(") >= 3


def test_a_costly_index_is_computed_once_and_not_in_each_check():
    def sampled(table, place):
        return kg.ops.take(table, kg.ops.round(kg.ops.exp(place) * 7).astype("int32"), axis=1)

    assert str(kg.lower(*scheduled(AVX2, sampled, (1, 50), (64,)))).count("exp(") == 1


def test_no_vector_crosses_the_padding_of_a_short_row():
    source = built(AVX512, lambda x: kg.ops.pad(x, [(0, 0), (1, 1)]), (8, 56)).get_source()
    assert "float32x16" in source and "lane" not in source
