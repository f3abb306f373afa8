"""What only Vulkan has: kinds of memory, optional features, a compiler of its own, and validation."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen._runtime.devices import drivers
from kernelgen.backends import resolve_target
from kernelgen.backends.vulkan import compiler, shaderc
from tests.backends.shaders.test_shader_devices import check_copies
from tests.conformance.harness import DTYPES, build, check, like, sample, spread
from tests.runtime.programs import add_and_reverse, check_add_and_reverse

pytestmark = pytest.mark.needs("vulkan")


@pytest.fixture
def another_device(monkeypatch):
    """Opens the same hardware once more, under the next id, after `change` has been applied to what is known of it."""
    from kernelgen.backends.vulkan.device import VulkanDevice
    from kernelgen.backends.vulkan.hardware import Hardware

    def open_changed(change):
        first = kg.vulkan()._driver().hardware
        change(hardware := Hardware(first.handle, first.family))
        # It stays listed, since caches remember a device by its id.
        drivers._listed["vulkan"] = [*drivers._listed["vulkan"], VulkanDevice(hardware)]
        return kg.vulkan(len(drivers._listed["vulkan"]) - 1)

    return open_changed


def test_memory_that_the_host_cannot_see_is_reached_through_a_staging_buffer(another_device, monkeypatch):
    from kernelgen.backends.vulkan import device as driver
    from kernelgen.backends.vulkan.api import vk

    def uncached(hardware):
        hardware.memory_types = [flags & ~vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT for flags in hardware.memory_types]

    monkeypatch.setattr(driver, "STAGING_BYTES", 100_000)
    device = another_device(uncached)
    assert kg.nd.empty((1,), device=device)._memory.buffer.bytes is None
    check_copies(device, [*DTYPES, "float16x4"], [0, 1, 3, 70_001, 200_000])
    check_add_and_reverse(add_and_reverse("vulkan"), device, count=50_000)


def test_a_feature_that_the_device_lacks_is_refused_by_name(another_device):
    device = another_device(lambda hardware: hardware.features.update(dict.fromkeys(hardware.features, False)))

    def run(dtype, target):
        a = sample(10, dtype)
        A = like(a)
        B = te.compute(a.shape, lambda i: A[i] * 2)
        build(spread(B), [A, B], target)(kg.nd.array(a, device), b := kg.nd.empty(a.shape, dtype, device))
        np.testing.assert_array_equal(b.numpy(), a * 2)

    for dtype, feature in [("float64", "float64"), ("int64", "int64"), ("int8", "int8|8bit_buffer")]:
        with pytest.raises(kg.DeviceError, match=f"needs the feature ({feature})"):
            run(dtype, "vulkan")
    for dtype in ("int8", "float16"):
        run(dtype, "vulkan -device_name=plain")


def test_more_push_constants_than_the_device_has_are_refused():
    count = resolve_target("vulkan").attrs["max_push_constants_size"] // 4 + 1
    scalars = [te.var(f"x{k}") for k in range(count)]
    B = te.compute((1,), lambda i: sum(scalars))
    with pytest.raises(kg.DeviceError, match=f"needs {4 * count:,} bytes of push constants"):
        check("vulkan -max_push_constants_size=8192", spread(B), dict.fromkeys(scalars, 1) | {B: np.int32([count])})


@pytest.fixture
def without_shaderc(monkeypatch):
    monkeypatch.setattr(shaderc, "load", lambda: None)


def test_the_program_glslang_stands_in_for_the_library(without_shaderc):
    check_add_and_reverse(add_and_reverse("vulkan", 4321), kg.vulkan(), 4321)
    with pytest.raises(kg.CompileError, match="undeclared_name"):
        compiler.find_compiler().compile("#version 450\nvoid main() { undeclared_name(); }")


def test_without_a_compiler_arrays_work_and_a_call_says_what_to_install(without_shaderc, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for name in ("KERNELGEN_GLSLANG", "VULKAN_SDK"):
        monkeypatch.delenv(name, raising=False)
    assert not kg.runtime.enabled("vulkan")
    with pytest.raises(kg.CompileError, match="apt install glslang-tools"):
        check_add_and_reverse(add_and_reverse("vulkan", 1234), kg.vulkan(), 1234)


@pytest.mark.needs("vulkan-layers")
def test_the_layers_notice_a_missing_barrier(take_validation_reports):
    a, b = (kg.nd.empty((4,), device=kg.vulkan())._memory for _ in range(2))

    def there_and_back(batch):
        batch.copy(b, a, 16)
        batch.copy(a, b, 16)

    kg.vulkan()._driver().opened().queue.add(there_and_back)
    assert "SYNC-HAZARD" in "".join(take_validation_reports())
