"""pyopencl's arrays, on a context and queues that are the user's."""

import gc
import weakref

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
import pytest
from numpy.testing import assert_array_equal

import kernelgen as kg
from tests.runtime.interop.programs import GRID, OnlyDLPack, add, increment, pick


@pytest.fixture(scope="module")
def context():
    return cl.Context([kg.opencl()._driver().handle])


@pytest.fixture
def queue(context):
    return cl.CommandQueue(context)


def blank(queue, **options):
    return cla.to_device(queue, np.zeros_like(GRID), **options)


def test_memory_is_shared_with_offsets_pools_and_svm(context, queue, monkeypatch):
    monkeypatch.setattr("kernelgen._runtime.interop.borrowing.dense_copy", None)
    pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))
    for allocator in (None, pool, pyopencl.tools.SVMAllocator(context, queue=queue)):
        x, out = cla.to_device(queue, GRID, allocator), blank(queue, allocator=allocator)
        increment("opencl")(x[16:], out[8:24])
        assert_array_equal(out.get(), np.r_[GRID[:8] * 0, GRID[16:] + 1, GRID[:8] * 0])
        total = add(x, x)
        assert (type(total), total.queue, total.allocator) == (cla.Array, queue, allocator)
        assert_array_equal(total.get(), 2 * GRID)
        with pytest.raises(kg.ArgumentError, match="overlaps"):
            increment("opencl")(x[:16], x[8:24])


def test_other_layouts_are_copied_and_written_back(queue):
    x, out, expected = cla.to_device(queue, GRID), blank(queue), np.zeros_like(GRID)
    increment("opencl")(x[::-4, 1:4], out[2:10, 5:11:2])
    expected[2:10, 5:11:2] = GRID[::-4, 1:4] + 1
    add(x[:2, :3], GRID[:2, :3], out=out[20:22, 1:4])
    expected[20:22, 1:4] = GRID[:2, :3] * 2
    assert_array_equal(out.get(), expected)
    assert_array_equal(kg.nd.array(x[1:, ::3]), GRID[1:, ::3])
    repeated = cla.Array(queue, (32, 32), np.float32, data=out.base_data, strides=(0, 4))
    with pytest.raises(kg.ArgumentError, match="may share memory"):
        increment("opencl")(x, repeated)
    with pytest.raises(kg.ArgumentError, match="which copies"):
        kg.nd.view(x.T)


def test_a_jitted_function_reads_transposes_where_they_lie_and_may_overwrite_its_inputs(queue, monkeypatch):
    monkeypatch.setattr("kernelgen._runtime.interop.borrowing.dense_copy", None)
    x, expected = cla.to_device(queue, GRID), GRID + GRID.T
    assert add(x, x.T, out=x) is x
    add(x[:16], x[:16], out=x[8:24])
    expected[8:24] = expected[:16] * 2
    assert_array_equal(x.get(), expected)
    assert add(x[:0], x[:0]).shape == (0, 32)


@pytest.mark.parametrize("held", ["the queue", "another array's queue", "an event", "a queue out of order"])
def test_a_call_waits_for_earlier_work_and_the_host_does_not(context, held):
    properties = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE * ("out of order" in held)
    queue, other = cl.CommandQueue(context, properties=properties), cl.CommandQueue(context)
    x, out = blank(queue), blank(other if "another" in held else queue)
    increment("opencl")(x, out)
    out.finish()
    gate = cl.UserEvent(context)
    writer = other if held == "an event" else queue
    written = cl.enqueue_copy(writer, x.data, GRID, wait_for=[gate], is_blocking=False)
    try:
        x.events += [written] * (held == "an event")
        increment("opencl")(x, out)
        assert out.events[-1].command_execution_status != cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    result = np.empty_like(GRID)
    cl.enqueue_copy(out.queue, result, out.data)
    assert_array_equal(result, GRID + 1)


def test_calls_on_two_queues_share_no_workspace_and_do_not_wait_for_each_other(context, queue):
    other, gate = cl.CommandQueue(context), cl.UserEvent(context)
    slow, quick = ((cla.to_device(each, GRID * k), blank(each)) for k, each in enumerate((queue, other), 1))
    cl.enqueue_barrier(queue, wait_for=[gate])
    try:
        increment("opencl")(*slow)
        increment("opencl")(*quick)
        assert_array_equal(quick[1].get(), 2 * GRID + 1)
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert_array_equal(slow[1].get(), GRID + 1)
    [executor] = (
        each
        for (device, _), each in increment("opencl")["default_function"]._executors.items()
        if device is kg.nd.view(slow[0]).device
    )
    assert executor._idle_on(queue)[0].memory[0] is not executor._idle_on(other)[0].memory[0]


def test_a_view_sees_its_librarys_later_writes_and_its_library_sees_the_views(context, queue):
    x, out = blank(queue), blank(queue)
    ours = kg.nd.view(x), kg.nd.view(out)
    increment("opencl")(*ours)
    ours[0].device.sync()
    gate, result = cl.UserEvent(context), np.empty_like(GRID)
    written = cl.enqueue_copy(queue, x.data, GRID, wait_for=[gate], is_blocking=False)
    try:
        increment("opencl")(*ours)
        read = cl.enqueue_copy(queue, result, out.data, is_blocking=False)
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    cl.wait_for_events([written, read])
    assert_array_equal(result, GRID + 1)


def test_a_view_keeps_pooled_memory_from_the_pool(queue):
    pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))
    theirs = cla.to_device(queue, GRID, pool)
    ours = kg.nd.view(theirs).copyfrom(-GRID)
    assert_array_equal(theirs.get(), -GRID)
    del theirs
    gc.collect()
    blank(queue, allocator=pool)
    assert_array_equal(ours, -GRID)
    del ours
    assert pool.active_blocks == 0


def test_ours_become_pyopencl_arrays_and_pass_through_dlpack():
    ours = kg.nd.array(GRID, "opencl")
    theirs, lent = ours.to_pyopencl(), kg.nd.from_dlpack(OnlyDLPack(ours))
    theirs.set(-GRID)
    assert_array_equal(ours, -GRID)
    assert lent.device is ours.device
    assert type(add(ours, theirs)) is kg.nd.NDArray
    with pytest.raises(kg.ArgumentError, match="overlaps"):
        increment("opencl")(ours, theirs)
    alive = weakref.ref(ours)
    del ours
    increment("opencl")(kg.nd.array(GRID, "opencl"), OnlyDLPack(lent))
    del lent
    gc.collect()
    assert alive() is None
    assert_array_equal(theirs.get(), GRID + 1)


def test_misuse_names_its_cause(context, queue):
    x = cla.to_device(queue, GRID)
    frozen = cla.Array(queue, GRID.shape, np.float32, data=cl.Buffer(context, cl.mem_flags.READ_ONLY, GRID.nbytes))
    attempts = {
        "context of another library": lambda: increment("opencl")(x, kg.nd.array(GRID, "opencl")),
        "y is on opencl": lambda: add(x, kg.nd.array(GRID, "opencl")),
        "read-only": lambda: increment("opencl")(x, frozen),
        "the module runs on cpu": lambda: increment("c")(x, x),
        "dtype >f4": lambda: add(x, cla.to_device(queue, GRID.astype(">f4"))),
        "out of range": lambda: pick(x, np.int32([1, 32])),
        "only arrays on opencl": lambda: kg.nd.array(GRID).to_pyopencl(),
    }
    for message, attempt in attempts.items():
        with pytest.raises(kg.ArgumentError, match=message):
            attempt()


def test_explain_takes_them_as_examples(queue):
    grid = cla.to_device(queue, GRID)
    for page in (kg.explain(add, grid.T, grid), kg.explain(increment("opencl"), grid, blank(queue))):
        assert "The inputs were yours" in page.html
