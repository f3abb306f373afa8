"""The examples, run as a user would run them. Each checks itself against NumPy."""

import re

import pytest

from tests.docs.pages import ROOT, run_python


@pytest.mark.parametrize(
    "name", ["vector_add", "row_sum", "gpu_matmul", "tensor_core_matmul", "cpu_matmul", "segmented_argsort"]
)
def test_an_example_matches_numpy(name):
    assert "matches NumPy" in run_python(ROOT / "examples" / f"{name}.py")


def test_the_demo_takes_the_c_compiler_where_opencl_has_no_driver(tmp_path, monkeypatch):
    (tmp_path / "pyopencl.py").write_text("raise ImportError('absent')")
    (tmp_path / "pycuda.py").write_text("raise ImportError('absent')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert re.search(r"on cpu .* matches NumPy", run_python(ROOT / "examples" / "demo.py", "40"))


@pytest.mark.needs("cuda")
def test_the_demo_takes_a_gpu():
    assert re.search(r"on cuda .* matches NumPy", run_python(ROOT / "examples" / "demo.py", "40"))


@pytest.mark.needs("manual")
def test_each_step_of_the_matmul_matches_numpy_at_a_size_that_no_tile_divides():
    assert "matches NumPy" in run_python(ROOT / "examples" / "matmul_steps.py", "101")


@pytest.mark.needs("torch")
def test_a_network_with_a_custom_layer_learns():
    assert "step 200" in run_python(ROOT / "examples" / "train_custom_layer.py")
