import copy

import pytest

import kernelgen as kg
from kernelgen.target import Target
from tests.runtime.programs import run_python


def test_devices_are_equal_by_kind_and_id():
    spellings = ["opencl:1", kg.opencl(1), Target("opencl -from_device=1"), "opencl -from_device=1"]
    assert {*map(kg.device, spellings), kg.device(4, 1), copy.deepcopy(kg.opencl(1))} == {kg.device("opencl", 1)}
    assert len({kg.opencl(), kg.opencl(1), kg.cuda()}) == 3
    assert kg.device("llvm -mcpu=znver3") == kg.device("c") == kg.device("cpu") == kg.cpu()
    assert repr(kg.cuda(2)) == "cuda(2)"


@pytest.mark.parametrize("bad", [("tpu",), ("cuda:x",), ("cuda", -1), ("cuda", 0.5), (None,), (99,)])
def test_a_bad_name_is_refused(bad):
    with pytest.raises(kg.ArgumentError, match="device"):
        kg.device(*bad)


def test_a_present_device_describes_itself(device):
    assert device.exist
    assert device in kg.devices()
    assert kg.runtime.enabled(device.kind)
    assert isinstance(device.device_name, str)
    assert isinstance(device.compute_version, str)
    assert min(device.max_threads_per_block, device.max_shared_memory_per_block) >= 64
    assert min(device.warp_size, device.multi_processor_count) >= 1


def test_an_id_past_the_last_names_the_devices_that_are_present():
    assert not kg.opencl(99).exist
    with pytest.raises(kg.DeviceError, match=r"There is no opencl\(99\). On this machine opencl\(0\) is "):
        kg.nd.empty((1,), device=kg.opencl(99))


def test_a_kind_without_its_driver_is_absent():
    assert not kg.metal().exist
    assert not kg.runtime.enabled("metal")
    assert not kg.runtime.enabled("no such thing")
    with pytest.raises(kg.DeviceError, match="Metal needs macOS"):
        kg.metal().sync()


def test_importing_loads_no_driver():
    script = (
        "import sys, kernelgen; kernelgen.target.cuda(), kernelgen.opencl(), kernelgen.testing; print(*sys.modules)"
    )
    assert not {"pyopencl", "pycuda", "cuda", "hip", "Metal", "jinja2", "pytest"} & set(run_python(script).split())


def test_without_drivers_building_works_and_allocating_says_what_to_install():
    script = """
        import sys
        sys.modules["pyopencl"] = sys.modules["pycuda"] = sys.modules["hip"] = sys.modules["Metal"] = None
        import kernelgen as kg
        from tests.runtime.programs import add_and_reverse
        assert repr(add_and_reverse(None)) == "<Module f for c>"
        assert "__kernel" in add_and_reverse("opencl").get_source()
        assert "__global__" in add_and_reverse("cuda").get_source()
        assert "hip_runtime.h" in add_and_reverse("rocm").get_source()
        assert "metal_stdlib" in add_and_reverse("metal").get_source()
        for device in (kg.opencl(), kg.cuda(), kg.rocm(), kg.metal()):
            assert not device.exist
            try:
                kg.nd.empty((1,), device=device)
            except kg.DeviceError as error:
                print(error)
    """
    opencl, cuda, rocm, metal = run_python(script).splitlines()
    assert "pip install pyopencl" in opencl
    assert 'pip install "pycuda>=' in cuda
    assert 'pip install "hip-python<11,>=' in rocm
    assert "On a Mac, pip install" in metal


def test_without_an_opencl_platform_the_error_recommends_pocl():
    script = """
        import kernelgen as kg, pyopencl
        pyopencl.get_platforms = list
        try:
            kg.opencl().sync()
        except kg.DeviceError as error:
            print(error)
    """
    assert 'pip install "pyopencl[pocl]"' in run_python(script)


def test_a_pocl_that_does_not_know_the_processor_is_passed_over():
    script = """
        import kernelgen as kg, pyopencl
        pyopencl.Device.version = "OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-generic"
        try:
            kg.opencl().sync()
        except kg.DeviceError as error:
            print(error, kg.opencl().exist)
    """
    printed = run_python(script)
    assert "older than the processor" in printed and printed.split()[-1] == "False"
