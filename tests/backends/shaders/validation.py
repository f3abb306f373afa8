"""The pytest plugin behind `--with vulkan-layers`. The validation layers only print; this makes the test fail."""

import os
import re
from pathlib import Path

import pytest

import kernelgen as kg

# The loader and the layers read these, in the processes that a test starts too.
VARIABLES = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_SETTINGS_PATH": str(Path(__file__).with_name("vk_layer_settings.txt")),
}


def pytest_configure():
    os.environ.update(VARIABLES)


@pytest.fixture(autouse=True)
def take_validation_reports(capfd):
    device = kg.device("vulkan")
    assert device.exist
    assert "VkLayer_khronos_validation" in Path("/proc/self/maps").read_text(), "Install vulkan-validationlayers."

    def take_reports():
        device._driver()._finish()
        return re.findall(r"^.*Validation (?:Error|Warning).*$", capfd.readouterr().out, re.MULTILINE)

    yield take_reports
    if reports := take_reports():
        pytest.fail("The validation layers reported:\n" + "\n".join(reports)[:4000], pytrace=False)
