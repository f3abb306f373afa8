"""The examples of export, run as their comments say."""

import os
import subprocess
import sys

import numpy as np

import kernelgen as kg
from examples import batch_norm
from tests.runtime.programs import ROOT

EXPECTED = {
    "tensorflow": lambda x, mean, variance, gamma, beta, epsilon: (
        gamma * (x - mean) / (variance + epsilon) ** 0.5 + beta
    ),
    "caffe": lambda x, mean, variance, epsilon: (x - mean) / (variance + epsilon) ** 0.5,
    "scale": lambda x, scale, bias: x * scale + bias,
    "bias_add": np.add,
}


def test_every_form_of_batch_norm_is_in_one_library(target, device, tmp_path):
    batch_norm.build(target, [3]).export_library(tmp_path / "norm.so")
    library, rng = kg.runtime.load_module(tmp_path / "norm.so"), np.random.default_rng(0)
    for form, (names, takes_epsilon, _) in batch_norm.FORMS.items():
        for axis, (shape, epsilon) in enumerate([((5, 1, 30), 0.5), ((2, 7, 3), 1e-5), ((4, 3, 9), 0.0)]):
            x = rng.standard_normal(shape, np.float32)
            per_channel, scalars = 1 + rng.random((len(names), shape[axis]), np.float32), [epsilon] * takes_epsilon
            arrays = [kg.nd.array(values, device) for values in (x, *per_channel)]
            y = kg.nd.empty(shape, device=device)
            library[f"{form}_3d_axis{axis}"](*arrays, *scalars, y)
            expected = EXPECTED[form](np.moveaxis(x, axis, -1), *per_channel, *scalars)
            np.testing.assert_allclose(np.moveaxis(y.numpy(), axis, -1), expected, atol=1e-5)


def test_a_c_program_calls_a_c_library_and_an_opencl_library(tmp_path, opencl_loader):
    def run(*command, **environment):
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | environment, text=True)

    for kind in ("c", "opencl"):
        arguments = [kind, f"libnorm_{kind}.so", "--ranks", "1", "2"]
        assert "matches NumPy" in run(sys.executable, ROOT / "examples/batch_norm.py", *arguments, PYTHONPATH=str(ROOT))
    libraries = ["-I.", "-L.", "-lnorm_c", "-lnorm_opencl", "-Wl,-rpath,$ORIGIN"]
    run("cc", "-Wall", "-Wextra", "-Werror", ROOT / "examples/call_library.c", *libraries, "-o", "call_library")
    assert run("./call_library", LD_LIBRARY_PATH=str(opencl_loader)).splitlines() == [
        "c: -1.00 -1.00 -1.00 1.00 1.00 1.00",
        "opencl: 2.00 5.00 10.00 4.00 7.00 12.00",
        "bias_add_2d_axis0: argument 2 (bias) must have shape (2,), but has (3,). n0 is 2, from axis 0 of x.",
    ]
