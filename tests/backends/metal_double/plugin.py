"""The pytest plugin behind `--with metal-double`."""

import pytest

import kernelgen as kg
from tests.backends.fibers.build import build_machine, build_once
from tests.backends.metal_double import shaders
from tests.backends.metal_double.attach import attach


def pytest_configure(config):
    build_once(config, "metal_double", build_machine)
    attach()


@pytest.fixture(autouse=True)
def finish_metal_work():
    """Runs what a test left in the queue, so that a fault fails that test."""
    yield
    kg.metal()._driver().synchronize()


@pytest.fixture(autouse=True, scope="session")
def check_every_metal_kernel():
    """At the end, clang checks all that ran."""
    yield
    for batch in shaders.executed:
        shaders.check_with_clang(batch)
