from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture(scope="session")
def pool():
    """Its worker process stays warm from one test to the next."""
    with ThreadPoolExecutor(1) as executor:
        yield executor


@pytest.fixture
def log(tmp_path):
    return tmp_path / "tuning.jsonl"
