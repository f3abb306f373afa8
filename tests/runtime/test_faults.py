"""An index that is out of range is raised to the thread that made the call, and to whoever reads what it spoilt."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from tests.runtime.programs import add_and_reverse, build

VALUES, GOOD, BAD = np.arange(8, dtype="float32"), np.int32([1, 7]), np.int32([1, 8])


@functools.cache
def gather(target):
    A, rows = te.placeholder((8,), name="A"), te.placeholder((2,), "int32", name="rows")
    B = te.compute((2,), lambda i: A[rows[i]], name="B")
    return build([B], [A, rows, B], target)


def queued(target, rows):
    device = kg.device(target)
    result = kg.nd.empty((2,), device=device)
    gather(target)(kg.nd.array(VALUES, device), kg.nd.array(rows, device), result)
    return result


@pytest.fixture
def other():
    """Runs a function on a second thread, which stays alive."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def test_of_two_threads_only_the_one_with_a_bad_index_raises(target):
    take, start = kg.jit(lambda x, rows: x[rows], target), threading.Barrier(2)

    def raised(rows):
        count = 0
        for _ in range(50):
            start.wait()
            try:
                assert take(VALUES, rows).tolist() == [1, 7]
            except kg.ArgumentError:
                count += 1
        return count

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(raised, [GOOD, BAD])) == [0, 50]


def test_a_queued_fault_waits_for_its_own_thread(target, device, other):
    other(queued, target, BAD)
    assert queued(target, GOOD).numpy().tolist() == [1, 7]
    device.sync()
    with pytest.raises(kg.ArgumentError, match="out of range"):
        other(device.sync)
    assert other(lambda: queued(target, GOOD).numpy()).tolist() == [1, 7]


@pytest.mark.parametrize("step", ["none", "copy", "call"])
def test_a_thread_that_is_handed_a_spoilt_array_is_told_too(target, device, other, step):
    result = other(queued, target, BAD)
    if step == "copy":
        result = kg.nd.array(result, device)
    elif step == "call":
        add_and_reverse(target)(result, result := kg.nd.empty((2,), device=device))
    with pytest.raises(kg.ArgumentError, match="out of range"):
        result.numpy()
    device.sync()
    with pytest.raises(kg.ArgumentError, match="out of range"):
        other(device.sync)


def test_the_fault_of_a_thread_that_has_ended_is_raised_by_the_next_sync(target, device):
    thread = threading.Thread(target=queued, args=(target, BAD))
    thread.start()
    thread.join()
    with pytest.raises(kg.ArgumentError, match="out of range"):
        device.sync()
    device.sync()


@pytest.mark.parametrize("share", [np.from_dlpack, functools.partial(np.asarray, copy=False)])
def test_a_spoilt_array_does_not_reach_another_library(share):
    with pytest.raises(kg.ArgumentError, match="out of range"):
        share(queued("c", BAD))


def test_two_modules_of_one_model_have_their_own_faults(other):
    x, rows = kg.graph.var("x", shape=(8,)), kg.graph.var("rows", shape=(2,), dtype="int32")
    library = kg.graph.build(kg.graph.Function([x, rows], kg.graph.take(x, rows, 0)), "c")
    good, bad = (kg.graph.GraphModule(library["default"](kg.cpu())) for _ in range(2))
    other(lambda: bad.run(x=VALUES, rows=BAD))
    good.run(x=VALUES, rows=GOOD)
    assert good.get_output(0).numpy().tolist() == [1, 7]
    for read in (lambda: bad.get_output(0).numpy(), lambda: other(kg.cpu().sync)):
        with pytest.raises(kg.ArgumentError, match="out of range"):
            read()


def test_the_error_shows_the_read_as_it_was_written_and_the_bad_index(target):
    pick = kg.jit(lambda x, rows, columns: x[rows, columns], target)
    table, good = np.ones((3, 4), np.float32), np.int32([0, -1])
    read = r"test_faults.py:\d+: slice read x\[rows\[element\], columns\[element\]\] out of range, in dimension "
    for rows, columns, rest in [
        (np.int32([0, 3]), good, r"0 of x, which has 3 elements\. The index was 3\.$"),
        (good, np.int32([-9, 0]), r"1 of x, which has 4 elements\. The index was -9\.$"),
        (good, np.int32([0, 2**31 - 1]), r"1 of x, which has 4 elements\.$"),
    ]:
        with pytest.raises(kg.ArgumentError, match=read + rest):
            pick(table, rows, columns)


@pytest.mark.parametrize(
    ("dtype", "index", "ending"),
    [("uint8", 200, " The index was 200."), ("int64", -5, " The index was -5."), ("int64", 2**32, "")],
)
def test_an_index_of_any_type_is_shown_if_a_flag_can_hold_it(target, dtype, index, ending):
    with pytest.raises(kg.ArgumentError) as caught:
        kg.jit(lambda x, rows: x[rows], target)(np.ones(3, np.float32), np.array([1, index], dtype))
    assert str(caught.value).endswith(f"which has 3 elements.{ending}")


def test_a_scatter_shows_its_bad_index(target):
    put = kg.jit(lambda x, rows: kg.ops.scatter(x, rows, x[:2]), target)
    with pytest.raises(kg.ArgumentError, match=r"axis of 3 elements\. The index was -7\.$"):
        put(np.ones(3, np.float32), np.int32([1, -7]))
