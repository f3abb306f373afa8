"""The processes that the tuner, a model's build and the doctor share."""

import contextlib
import os
import time

import pytest

from kernelgen._core.workers import Failure, Pool, Service


class Sample(Service):
    causes = {"absent": (KeyError,)}  # noqa: RUF012

    def echo(self, *blobs, text):
        print("noise", flush=True)
        return [os.getpid(), text, *(blob.hex() for blob in blobs)]

    def look_up(self):
        return {}["key"]

    def divide(self):
        return 1 / 0

    def hang(self):
        time.sleep(600)

    def crash(self):
        os.write(2, b"last words")
        os._exit(3)


@pytest.fixture
def pool(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('a banner', end='', flush=True)")
    with contextlib.closing(Pool(Sample, {"PYTHONPATH": str(tmp_path)})) as made:
        yield made


def test_a_worker_stays_warm_whatever_it_prints_and_outlives_its_own_causes(pool):
    blobs = b"", b"\n\0\r\n", bytes(range(256)) * 1000
    with pool.worker() as worker:
        pid, *echoed = worker.ask(60, "echo", *blobs, text="two\nlines \ud800")
        assert echoed == ["two\nlines \ud800", *(blob.hex() for blob in blobs)]
        with pytest.raises(Failure, match="absent"):
            worker.ask(60, "look_up")
    with pool.worker() as worker:
        assert worker.ask(60, "echo", text="") == [pid, ""]


@pytest.mark.parametrize(
    ("request_name", "seconds", "outcome", "detail"),
    [
        ("divide", 60, "error", "ZeroDivisionError: division by zero"),
        ("hang", 0.2, "timeout", "It took more than 0.2 s."),
        ("crash", 60, "crash", "Exit status 3. last words"),
    ],
)
def test_a_worker_that_fails_is_ended_and_says_why(pool, request_name, seconds, outcome, detail):
    with pool.worker() as worker, pytest.raises(Failure) as caught:
        worker.ask(seconds, request_name)
    assert (caught.value.outcome, caught.value.detail, worker.is_alive) == (outcome, detail, False)
