"""The pytest plugin behind `--with rocm-double`."""

import importlib

import pytest

from tests.backends.fibers.build import build_once
from tests.backends.rocm_double.attach import attach, build_runtime, executed


def pytest_configure(config):
    build_once(config, "rocm_double", build_runtime)
    attach()


@pytest.fixture(autouse=True)
def take_rocm_fault():
    """Fails a test that leaves a fault behind, and keeps the fault from the tests after it."""
    take_fault = attach().rocm_double_take_fault
    yield take_fault
    if fault := take_fault():
        pytest.fail(f"A HIP kernel faulted. {fault.decode()}", pytrace=False)


@pytest.fixture(autouse=True, scope="session")
def compile_every_hip_kernel():
    """At the end, hiprtc compiles all that ran. What was for wavefronts of 64 lanes is valid source for 32 too."""
    yield
    compile_code_object = importlib.import_module("kernelgen.backends.rocm.compiler").compile_code_object.real
    for own, batches in executed.items():
        for batch in batches:
            for processor in {own, "gfx1030"}:
                # Higher levels accept the same source, and spend minutes on the loops that they unroll.
                assert processor.encode() in compile_code_object(batch, processor, level=1)
