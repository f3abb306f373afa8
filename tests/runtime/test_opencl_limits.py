"""A kernel's own limits and the pool of memory, on a driver that is made to report small limits and to run out."""

import weakref

import numpy as np
import pyopencl as cl
import pytest

import kernelgen as kg
from kernelgen import graph, te
from kernelgen.backends.opencl import device as opencl
from tests.conformance.harness import Built, like, sample, spread
from tests.runtime.programs import add_and_reverse

GPU = "opencl -device=mali"
X, W = sample((40, 64)), sample((64, 48), seed=1)


@pytest.fixture
def driver(monkeypatch):
    """Its kernels allow `threads`, and those that have shared memory get only `shared` bytes. It checks launches."""

    class Kernel(cl.Kernel):
        threads, shared, launched = 16, None, []

        def get_work_group_info(self, query, device):
            found = super().get_work_group_info(query, device)
            if query == cl.kernel_work_group_info.WORK_GROUP_SIZE:
                return self.threads
            return found + device.local_mem_size - self.shared if found and self.shared else found

    def launch(self, grid, block, args, real=opencl.OpenCLKernel.launch):
        used = cl.Kernel.__base__.get_work_group_info(self.handle, cl.kernel_work_group_info.LOCAL_MEM_SIZE, handle)
        assert np.prod(block) <= Kernel.threads and used <= (Kernel.shared or used)
        Kernel.launched.append(block)
        real(self, grid, block, args)

    handle = kg.opencl()._driver().handle
    monkeypatch.setattr(cl, "Kernel", Kernel)
    monkeypatch.setattr(opencl.OpenCLKernel, "launch", launch)
    return Kernel


def built(x, w):
    A, B = like(x), like(w, "B")
    C = A @ B
    return Built(kg.auto_schedule(C, GPU), [A, B, C], GPU).run(x, w, x @ w)[0]


def jitted(x, w):
    return kg.jit(lambda x, w: x @ w, GPU)(x, w)


def as_model(x, w):
    data = graph.var("x", shape=x.shape)
    model = graph.GraphModule(graph.build(graph.matmul(data, graph.const(w)), GPU)["default"](kg.opencl()))
    model.run(x=x)
    return model.get_output(0).numpy()


@pytest.mark.parametrize("multiply", [built, jitted, as_model])
def test_an_automatic_schedule_is_made_again_for_fewer_threads(driver, multiply):
    assert (multiply(X, W) == X @ W).all()
    assert driver.launched


@pytest.mark.slow
def test_it_is_made_again_for_less_shared_memory(driver):
    driver.threads, driver.shared = 256, 700
    assert (built(X, W) == X @ W).all()


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 24])
def test_operators_own_kernels_and_reductions_shrink_too(driver, threads):
    driver.threads = threads
    function = lambda x: np.sort(x - x.max(1, keepdims=True), 1).cumsum(0)  # noqa: E731
    assert (kg.jit(function, GPU)(X) == function(X)).all()


@pytest.mark.parametrize("is_automatic_at_first", [False, True])
def test_a_schedule_by_hand_is_refused_before_any_launch(driver, is_automatic_at_first):
    A = te.placeholder((4096,), name="A")
    B = te.compute(A.shape, lambda i: A[i] + 1, name="B")
    s = kg.auto_schedule(B, GPU) if is_automatic_at_first else spread(B, threads=64)
    s[B].pragma(s[B].leaf_iter_vars[0], "auto_unroll_max_step", 2)
    with pytest.raises(kg.DeviceError, match=r"threads per block, and opencl\(0\) allows this kernel 16"):
        Built(s, [A, B], GPU).run(*np.ones((2, 4096), "float32"))
    assert not driver.launched


@pytest.fixture
def made(monkeypatch):
    """The buffers that are alive, of those that the driver has made. It has room for 1 MB of them."""
    alive = weakref.WeakKeyDictionary()

    class Buffer(cl.Buffer):
        def __init__(self, context, flags, nbytes):
            super().__init__(context, flags, nbytes if sum(alive.values()) + nbytes <= 10**6 else 0)
            alive[self] = nbytes

    kg.opencl()._driver()._pool._trim(0)
    monkeypatch.setattr(cl, "Buffer", Buffer)
    return alive


def test_results_and_workspaces_come_from_the_pool(made):
    seen = set()
    for count in range(1000, 1010):
        a, b = kg.nd.array(np.arange(count, dtype="float32"), "opencl"), kg.nd.empty((count,), device="opencl")
        add_and_reverse("opencl")(a, b)
        assert (b.numpy() == np.arange(count, 0, -1)).all()
        seen.update(made)
    assert len(seen) <= 6


def test_the_pool_gives_way_when_memory_is_short(made):
    kg.nd.empty((150_000,), device="opencl")
    assert len(made) == 1
    kept = kg.nd.empty((200_000,), device="opencl")
    assert list(made.values()) == [kept._memory.size]
    with pytest.raises(kg.DeviceError, match="cannot allocate 800,000 bytes"):
        kg.nd.empty((200_000,), device="opencl")


@pytest.mark.parametrize("export", [kg.nd.NDArray.to_pyopencl, kg.nd.NDArray.__dlpack__])
def test_memory_that_another_library_may_still_use_is_not_given_out_again(made, export):
    export(kg.nd.empty((1000,), device="opencl"))
    assert not made
