"""The pytest plugin behind `--with cuda-double`."""

import pytest

from tests.backends.cuda_double.attach import attach
from tests.backends.cuda_double.build import build_driver
from tests.backends.fibers.build import build_once


def pytest_configure(config):
    build_once(config, "cuda_double", build_driver)
    attach()


@pytest.fixture(autouse=True)
def take_cuda_fault():
    """Fails a test that leaves a fault behind, and keeps the fault from the tests after it."""
    take_fault = attach().cuda_double_take_fault
    yield take_fault
    if fault := take_fault():
        pytest.fail(f"A CUDA kernel faulted. {fault.decode()}", pytrace=False)
