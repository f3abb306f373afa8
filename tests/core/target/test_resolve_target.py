"""How a build's target and back end are chosen."""

from types import SimpleNamespace

import pyopencl as cl
import pytest

import kernelgen as kg
from kernelgen._core.target.target import capabilities_of
from kernelgen.backends import backend_for, resolve_target
from kernelgen.backends.opencl.info import describe, preference
from kernelgen.target import Target


def reported(kind=cl.device_type.CPU, platform="OpenCL 3.0 PoCL 3.1+debian", **changes):
    """A device as pyopencl would report it."""
    facts = {
        "name": "chip ",
        "version": "OpenCL 1.2 vendor",
        "extensions": "cl_khr_fp64",
        "max_compute_units": 2,
        "max_work_group_size": 512,
        "max_work_item_sizes": [512, 512, 64],
        "local_mem_size": 1000,
        "max_parameter_size": 1024,
        "native_vector_width_float": 16,
    }
    return SimpleNamespace(type=kind, platform=SimpleNamespace(version=platform), **facts | changes)


def test_the_given_target_wins_then_the_innermost_then_the_best_device():
    assert kg.device(resolve_target(None)) == kg.devices()[0]
    with Target("cuda -arch=sm_100"):
        assert resolve_target(None).arch == "sm_100"
        assert resolve_target("metal").kind.name == "metal"
        with kg.opencl():
            assert resolve_target(None) == Target.from_device(kg.opencl())


def test_a_plain_target_takes_its_devices_limits(target, device):
    resolved = resolve_target(target)
    assert resolved == resolve_target(device) == resolve_target(resolved) == Target.from_device(device.kind)
    assert capabilities_of(resolved).max_shared_bytes == device.max_shared_memory_per_block


def test_stated_options_win_over_the_devices():
    resolved = resolve_target("opencl -max_num_threads=7 -keys=mine", host="llvm")
    assert (resolved.max_num_threads, resolved.host) == (7, Target("llvm"))
    assert resolved.keys == ("mine", *Target.from_device("opencl").keys)
    assert resolved.attrs["device_name"] == kg.opencl().device_name


@pytest.mark.parametrize("other", ["opencl -device=mali", "cuda -arch=sm_100", "opencl -from_device=99"])
def test_a_target_for_other_hardware_is_left_alone(other):
    assert resolve_target(other) == Target(other)


def test_the_back_end_follows_the_keys():
    assert backend_for(kg.target.mali()).dialect == "opencl"
    assert backend_for(Target("cuda -keys=mine")).dialect == "cuda"
    assert [backend_for(Target(kind)).dialect for kind in ("rocm", "metal")] == ["hip", "metal"]


def test_an_opencl_processor_gets_its_own_key_and_vector_width():
    made = describe(reported()).target
    assert made.keys == ("opencl_cpu", "opencl", "gpu")
    assert (made.attrs["vector_bytes"], capabilities_of(made).is_gpu) == (64, False)
    assert capabilities_of(made).max_local_bytes_per_block <= 4 << 20


def test_the_pocl_that_crashes_on_16_lanes_gets_8():
    made = describe(reported(platform="OpenCL 3.0 PoCL 3.0-rc2  Linux")).target
    assert (made.attrs["vector_bytes"], capabilities_of(made).max_vector_lanes) == (32, 8)


def test_an_opencl_gpu_is_described_by_its_driver():
    info = describe(
        reported(cl.device_type.GPU, "OpenCL 3.0 CUDA", extensions="cl_nv_device_attribute_query", warp_size_nv=32)
    )
    found = capabilities_of(info.target)
    assert (info.name, info.compute_version, info.target.keys) == ("chip", "1.2", ("opencl", "gpu"))
    assert (found.is_gpu, found.has_float64, found.warp_size, found.max_block) == (True, False, 32, (512, 512, 64))


def test_gpus_come_first_and_the_old_pocl_last():
    old, new, gpu = reported(platform="OpenCL 3.0 PoCL 3.0"), reported(), reported(cl.device_type.GPU, "OpenCL 3.0")
    assert sorted([old, new, gpu], key=preference) == [gpu, new, old]


@pytest.mark.parametrize(
    ("name", "family", "threads"),
    [
        ("Mali-T860", "mali", 256),
        ("Mali-G76 r0p0", "bifrost", 384),
        ("QUALCOMM Adreno(TM) 650", "adreno", 512),
        ("Intel(R) UHD Graphics 630", "intel_graphics", 256),
        ("gfx1030", "opencl", 512),
    ],
)
def test_a_detected_gpu_has_its_familys_limits_and_its_own_features(name, family, threads):
    made = describe(reported(cl.device_type.GPU, "OpenCL 3.0", name=name)).target
    assert (made.keys[0], made.max_num_threads, capabilities_of(made).has_float64) == (family, threads, True)


@pytest.mark.parametrize(("extensions", "call"), [("", None), ("base", "atom_cmpxchg"), ("base extended", "atom_max")])
def test_wide_atomics_follow_the_extensions(extensions, call):
    listed = " ".join(f"cl_khr_int64_{name}_atomics" for name in extensions.split())
    made = describe(reported(cl.device_type.GPU, "OpenCL 3.0", extensions=listed)).target

    def largest(ins, outs):
        ib = kg.tir.ir_builder.create()
        ib.atomic_max(ib.buffer_ptr(outs[0]), 0, ib.buffer_ptr(ins[0])[0])
        return ib.get()

    A = kg.te.placeholder((1,), "int64")
    B = kg.te.extern((1,), [A], largest, dtype="int64")
    if call is None:
        with pytest.raises(kg.CompileError, match="atomic operations on int64"):
            kg.build(kg.te.create_schedule(B.op), [A, B], made)
    else:
        source = kg.build(kg.te.create_schedule(B.op), [A, B], made).get_source()
        assert call in source and ("extended" in source) == ("extended" in extensions)


def test_an_embedded_gpu_that_flushes_subnormals_converts_halves_by_their_bits():
    for config in (0, cl.device_fp_config.DENORM):
        made = describe(reported(cl.device_type.GPU, "", profile="EMBEDDED_PROFILE", single_fp_config=config)).target
        assert made.attrs["supports_subnormals"] == capabilities_of(made).has_half_conversions == bool(config)
        assert not capabilities_of(made).has_int64
