"""A GTX 1080, a V100 or a driver of CUDA 12 works with NVRTC 12, and without it is told what to run."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.needs("cuda", "cuda-double", "nvrtc")


def on(capability, driver, *arguments):
    settings = {"CUDA_DOUBLE_CAPABILITY": str(capability), "CUDA_DOUBLE_DRIVER": str(driver)}
    subprocess.run([sys.executable, *arguments], env=os.environ | settings, check=True)


@pytest.mark.parametrize(("capability", "driver"), [(61, 12040), (70, 13000), (80, 12000)])
def test_nvrtc_12_is_chosen_though_13_is_installed(capability, driver):
    script = """
import numpy as np
import kernelgen as kg
from kernelgen.backends.cuda import compiler

a = np.random.default_rng(0).random((64, 64)).astype("float16")
found = kg.jit(lambda a: kg.ops.nn.softmax(a @ a.T * 0.125, axis=-1), "cuda")(a)
scores = np.exp(a.astype("float64") @ a.T * 0.125)
np.testing.assert_allclose(found, scores / scores.sum(1, keepdims=True), rtol=1e-2)
assert compiler.find_compiler(kg.target.Target.from_device(kg.cuda()).arch).name.startswith("NVRTC 12.")
"""
    on(capability, driver, "-c", script)


@pytest.mark.parametrize(
    ("capability", "driver", "message"),
    [
        (70, 13000, "NVRTC 13.* does not compile for sm_70.*nvidia-cuda-nvrtc-cu12"),
        (61, 12040, "for sm_61 and a driver for CUDA 12.4.*nvidia-cuda-nvrtc-cu12"),
        (80, 12040, "needs a driver for CUDA 13.*nvidia-cuda-nvrtc-cu12"),
        (80, 11080, "Update NVIDIA's driver to one for CUDA 12"),
        (37, 12040, "sm_50 or later"),
    ],
)
def test_an_older_gpu_or_driver_is_told_what_to_run(capability, driver, message):
    script = f"""
import shutil, pytest
import kernelgen as kg
from kernelgen.backends.cuda import compiler
from tests.runtime.interop.programs import GRID, add

shutil.which = compiler._in_wheels = lambda *args, **options: None
assert not kg.runtime.enabled("cuda")
x = kg.nd.array(GRID, "cuda")
with pytest.raises(kg.CompileError, match={message!r}):
    add(x, x)
"""
    on(capability, driver, "-c", script)
