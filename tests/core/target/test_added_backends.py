"""A back end from another package: `examples/added_backend`, installed by pip into a folder of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    work = tmp_path_factory.mktemp("added")
    shutil.copytree(ROOT / "examples" / "added_backend", work / "source")
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "-t", work / "site", work / "source"], check=True)
    return work / "site"


def run(script, *sites):
    paths = os.pathsep.join(map(str, [*sites, ROOT]))
    command = [sys.executable, "-c", f"import sys, numpy as np, kernelgen as kg\n{script}"]
    return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}, text=True)


SOFTMAX = """
x = np.random.default_rng(0).standard_normal((5, 37)).astype("float32")
softmax = kg.jit(lambda x: kg.ops.nn.softmax(x @ x.T), "serial")
powers = np.exp((x @ x.T) - (x @ x.T).max(1, keepdims=True))
np.testing.assert_allclose(softmax(x), powers / powers.sum(1, keepdims=True), atol=1e-5)
print(softmax.source(x))
"""


def test_an_added_kind_is_listed_and_runs_kernels(site, tmp_path):
    script = f"""
assert "serial" in kg.target.Target.list_kinds() and "serial_backend" not in sys.modules
target, device = kg.target.Target("serial"), kg.device("serial:0")
assert (target.keys, target.max_num_threads, device.device_name) == (("serial", "gpu"), 1, "One thread")
assert kg.device(target.get_target_device_type()) is device is kg.device(target)
assert kg.runtime.enabled("serial") and device in kg.devices()

A = kg.te.placeholder((kg.te.var("n"),), "float16")
B = A * 2
kg.build(kg.auto_schedule(B, target), [A, B], target).export_library(r"{tmp_path / "double.so"}")
b = kg.nd.empty((3,), "float16", device)
kg.runtime.load_module(r"{tmp_path / "double.so"}")(kg.nd.array(np.float16([1, 2, 3]), device), b)
assert b.numpy().tolist() == [2, 4, 6]
"""
    assert "block_index[0]" in run(script + SOFTMAX, site)
    newer = shutil.copytree(site, tmp_path / "newer")
    template = newer / "serial_backend" / "serial.j2"
    template.write_text(template.read_text().replace("block_index", "block_number"))
    assert "block_number[0]" in run(SOFTMAX, newer), "the cache must notice that the template has changed"


def test_an_added_instruction_is_chosen(site):
    script = """
a = np.random.default_rng(0).integers(0, 256, (9, 21)).astype("uint8")
gram = kg.jit(lambda a: a.astype("int32") @ a.T.astype("int32"), "serial")
assert (gram(a) == a.astype("int32") @ a.T).all()
print(gram.source(a))
"""
    assert run(script, site).count("dot_bytes(") > 1


def test_a_broken_entry_point_is_named_and_harms_nothing_else(site, tmp_path):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    points = ["absent = no_such_module:BACKEND", "plain = os:sep", "serial = os:name", "sim = no_such_module:BACKEND"]
    (info / "entry_points.txt").write_text("\n".join(["[kernelgen.backends]", *points]))
    script = """
assert kg.device("sim") in kg.devices() and kg.target.Target.list_kinds().count("sim") == 1
for kind in ("absent", "plain", "serial"):
    assert not kg.device(kind).exist and not kg.runtime.enabled(kind)
    try:
        kg.device(kind).sync()
    except kg.DeviceError as error:
        print(error)
"""
    absent, plain, serial = run(script, site, tmp_path).splitlines()
    assert "did not load from no_such_module:BACKEND" in absent
    assert "must name a kernelgen.backends.Backend" in plain
    assert "Both serial_backend:BACKEND and os:name" in serial
