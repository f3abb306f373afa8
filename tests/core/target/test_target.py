import asyncio
import copy
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import kernelgen as kg
from kernelgen._core.target.target import capabilities_of
from kernelgen.target import Target


def test_a_string_a_dict_and_json_mean_the_same():
    text = Target("llvm -mtriple=aarch64-linux-gnu --mattr=+v8.2a,+neon -num-cores=4")
    fields = Target({"kind": "llvm", "num-cores": 4, "mattr": ["+v8.2a", "+neon"], "mtriple": "aarch64-linux-gnu"})
    json = Target('{"kind": "llvm", "num-cores": 4, "mattr": "+v8.2a,+neon", "mtriple": "aarch64-linux-gnu"}')
    assert len({text, fields, json}) == 1
    assert (text.kind.name, text.mattr, text.attrs["num-cores"]) == ("llvm", ["+v8.2a", "+neon"], 4)
    assert text != Target("llvm")


def test_a_target_survives_printing_and_copying():
    original = Target("cuda -model='a b' -keys=x,y -supports_float64=0 -max_block_size=4,2,1", host="llvm -mcpu=znver3")
    assert Target(str(original)) == copy.deepcopy(original) == Target(original) == original
    assert original.host.mcpu == "znver3"


def test_a_target_cannot_be_changed():
    with pytest.raises(AttributeError):
        Target("cuda").host = None
    with pytest.raises(TypeError):
        Target("cuda").attrs["arch"] = "sm_90"


@pytest.mark.parametrize(
    ("made", "keys"),
    [
        (kg.target.cuda(), "cuda gpu"),
        (kg.target.rocm(), "rocm gpu"),
        (Target("metal"), "metal gpu"),
        (Target("opencl"), "opencl gpu"),
        (kg.target.arm_cpu("rk3399"), "arm_cpu cpu"),
        (kg.target.mali(), "mali opencl gpu"),
        (kg.target.bifrost(), "bifrost opencl gpu"),
        (kg.target.adreno(), "adreno opencl gpu"),
        (kg.target.intel_graphics(options="-keys=mine"), "mine intel_graphics opencl gpu"),
    ],
)
def test_keys(made, keys):
    assert made.keys == tuple(keys.split())


def test_defaults_and_presets():
    assert (Target("cuda").arch, Target("rocm").mcpu) == ("sm_75", "gfx900")
    assert (Target("cuda").max_num_threads, Target("cuda").thread_warp_size) == (1024, 32)
    assert kg.target.cuda(arch="sm_90", options=["-libs=cublas"]) == Target("cuda -arch=sm_90 -libs=cublas")
    assert kg.target.intel_graphics().thread_warp_size == 16
    assert Target("cuda -thread_warp_size=1").get_kind_attr("thread_warp_size") == 32
    assert Target("cuda").get_kind_attr("unheard_of") is None


def test_a_wavefront_has_the_lanes_of_its_architecture():
    targets = [Target(f"rocm -mcpu={name}") for name in ("gfx803", "gfx90a", "gfx942", "gfx1030", "gfx1201")]
    assert [target.thread_warp_size for target in targets] == [64, 64, 64, 32, 32]
    assert all(capabilities_of(target).has_warp_shuffle for target in targets)


def test_options_override_capabilities():
    usual = capabilities_of(Target("cuda"))
    assert (usual.has_warp_shuffle, usual.has_vector_arithmetic, usual.max_grid[1]) == (True, False, 65535)
    changed = capabilities_of(
        Target("cuda -max_threads_per_block=64 -max_shared_memory_per_block=0 -thread_warp_size=1")
    )
    assert (changed.max_threads_per_block, changed.max_shared_bytes, changed.warp_size) == (64, 0, 1)
    assert not changed.has_warp_shuffle
    assert capabilities_of(Target("opencl -max_num_threads=1024")).max_block == (1024, 1024, 1024)


def test_every_kind_agrees_with_its_device():
    assert set(Target.list_kinds()) == {"opencl", "cuda", "c", "llvm", "sim", "vulkan", "opengl", "rocm", "metal"}
    for kind in Target.list_kinds():
        assert Target(kind).get_target_device_type() == kg.device(kind).device_type
        assert capabilities_of(Target(kind)).is_gpu == (kind not in ("c", "llvm"))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("cudaa", "'cudaa' is not a kind of target"),
        ("", "'' is not a kind of target"),
        ({"arch": "sm_80"}, "None is not a kind of target"),
        (3, "A target is a string"),
        ("cuda sm_80", "'sm_80' is not an option"),
        ("cuda -arc=sm_80", "-arc is not a target option"),
        ("cuda -arch=80", "-arch needs an architecture such as sm_80, not '80'"),
        ("cuda -arch=sm_80 -arch=sm_90", "gives -arch twice"),
        ("cuda -max_num_threads=0", "needs a whole number of at least 1"),
        ("cuda -max_num_threads", "needs a whole number of at least 1"),
        ("cuda -max_block_size=1,2", "needs three numbers"),
        ("cuda -supports_float64=maybe", "needs 0 or 1"),
        ("cuda -model='x", "cannot be read"),
        ("{cuda", "cannot be read"),
    ],
)
def test_a_bad_target_is_explained(bad, message):
    with pytest.raises(kg.ArgumentError, match=re.escape(message)):
        Target(bad)


def test_targets_nest_and_are_left_on_an_error():
    with Target("cuda") as outer:
        with pytest.raises(ZeroDivisionError), Target("opencl") as inner:
            assert Target.current() is inner
            raise ZeroDivisionError
        assert Target.current() is outer
    assert Target.current() is None
    with pytest.raises(kg.ArgumentError, match="No target is in force"):
        Target.current(allow_none=False)


def test_threads_and_tasks_have_their_own_target():
    async def seen_inside(kind):
        with Target(kind):
            await asyncio.sleep(0)
            return Target.current().kind.name

    async def both():
        return await asyncio.gather(seen_inside("cuda"), seen_inside("metal"))

    assert asyncio.run(both()) == ["cuda", "metal"]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(Target("cuda").__enter__).result()
        assert Target.current() is None
