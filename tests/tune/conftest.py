from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture(scope="session")
def pool():
    """Its worker process stays warm from one test to the next."""
    with ThreadPoolExecutor(1) as executor:
        yield executor


@pytest.fixture(autouse=True)
def one_environment(monkeypatch):
    """A worker is replaced when the environment changes, as this variable does for every test."""
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    yield
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "tuning.jsonl"
