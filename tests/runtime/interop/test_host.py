"""Arrays on the host: DLPack in both directions, and PyTorch's tensors."""

import ctypes
import gc
import types
import warnings
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelgen as kg
from kernelgen._runtime.interop import dlpack
from tests.runtime.interop.programs import GRID, OnlyDLPack, add, increment


@pytest.fixture
def torch():
    import torch

    return torch


def test_modules_use_dlpack_memory_and_write_back_to_any_layout():
    out = np.zeros_like(GRID)
    increment("c")(OnlyDLPack(GRID), OnlyDLPack(out))
    assert_array_equal(out, GRID + 1)
    increment("c")(OnlyDLPack(GRID[::-2, 3:9]), OnlyDLPack(out.T[:16, 1:13:2]))
    expected = GRID + 1
    expected.T[:16, 1:13:2] = GRID[::-2, 3:9] + 1
    assert_array_equal(out, expected)


def test_outputs_that_cannot_hold_a_result_are_refused():
    read_only = GRID.copy()
    read_only.flags.writeable = False
    repeated = np.lib.stride_tricks.as_strided(np.zeros(32, np.float32), (32, 32), (0, 4))
    for out, message in ((read_only, "read-only"), (repeated, "may share memory")):
        for call in (lambda out: increment("c")(GRID, out), lambda out: add(GRID, GRID, out=out)):
            with pytest.raises(kg.ArgumentError, match=message):
                call(OnlyDLPack(out))


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_capsule_is_used_once_and_its_owner_lives_exactly_as_long_as_the_view(version):
    values = GRID.copy()
    owner, capsule = weakref.ref(values), values.__dlpack__(max_version=version)
    source = types.SimpleNamespace(__dlpack__=lambda: capsule)
    shared = kg.nd.from_dlpack(source)
    del values
    assert_array_equal(shared.copyfrom(-GRID), owner())
    with pytest.raises(kg.ArgumentError, match="used already"):
        kg.nd.from_dlpack(source)
    del shared
    assert owner() is None


def test_an_offset_absent_strides_lanes_and_a_later_version_are_read_as_specified():
    def edited(change):
        capsule = GRID.__dlpack__(max_version=(1, 0))
        managed = dlpack._contents(capsule)
        change(managed, managed.tensor)
        return kg.nd.from_dlpack(types.SimpleNamespace(__dlpack__=lambda **_: capsule))

    def as_vectors(managed, tensor):
        tensor.byte_offset, tensor.lanes, tensor.strides = 128, 4, ctypes.POINTER(ctypes.c_int64)()
        tensor.shape[0], tensor.shape[1] = 31, 8

    assert_array_equal(edited(as_vectors), GRID[1:].reshape(31, 8, 4))
    with pytest.raises(kg.ArgumentError, match="version 2 of DLPack"):
        edited(lambda managed, _: setattr(managed, "major", 2))
    with pytest.raises(kg.ArgumentError, match="read-only"):
        edited(lambda managed, _: setattr(managed, "flags", 2)).copyfrom(GRID)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", ml_dtypes.bfloat16, "float64"])
def test_ours_go_out_and_come_back_as_the_same_memory(dtype):
    ours = kg.nd.array(np.zeros((2, 3), dtype))
    back, alive = kg.nd.from_dlpack(OnlyDLPack(ours)), weakref.ref(ours)
    back.copyfrom(np.ones((2, 3)))
    assert back.dtype == ours.dtype
    assert_array_equal(ours, np.ones((2, 3), dtype))
    del ours
    assert alive() is not None
    del back
    assert alive() is None


def test_the_options_of_dlpack():
    ours = kg.nd.array(GRID)
    assert not np.shares_memory(np.from_dlpack(ours, copy=True), np.from_dlpack(ours, copy=False))
    assert np.from_dlpack(kg.nd.empty((0, 3))).shape == (0, 3)
    assert np.from_dlpack(kg.nd.empty(5, "float32x2")).shape == (5, 2)
    assert_array_equal(np.from_dlpack(kg.nd.array(GRID, "sim"), device="cpu"), GRID)
    frozen = kg.nd.view(np.frombuffer(bytes(8), "float32"))
    assert not np.from_dlpack(frozen).flags.writeable
    for array, options in (
        (frozen, {}),
        (ours, {"stream": 1}),
        (ours, {"dl_device": (2, 0)}),
        (kg.nd.empty(1, device="sim"), {}),
    ):
        with pytest.raises(BufferError):
            array.__dlpack__(**options)
    assert not hasattr(ours, "__cuda_array_interface__")


@pytest.mark.needs("torch")
def test_tensors_share_memory_both_ways_and_outlive_their_owners(torch):
    out = torch.zeros(32, 32)
    increment("c")(torch.tensor(GRID).T, out)
    assert_array_equal(out, GRID.T + 1)
    for dtype in (torch.float32, torch.bfloat16):
        theirs = torch.zeros(4, dtype=dtype)
        ours = kg.nd.view(theirs).copyfrom([1, 2, 3, 4])
        assert theirs.tolist() == [1, 2, 3, 4]
        again = torch.from_dlpack(ours)
        again[0] = 9
        assert theirs[0] == 9
        del theirs, ours
        gc.collect()
        torch.ones(4, dtype=dtype)  # would take the same memory
        assert (again.dtype, again.tolist()) == (dtype, [9, 2, 3, 4])


@pytest.mark.needs("torch")
def test_autograd_is_not_deceived(torch):
    weight, x = torch.ones(32, 32, requires_grad=True), torch.ones(32, 32)
    with pytest.raises(kg.ArgumentError, match="requires a gradient"):
        increment("c")(weight, x)
    for overwrite in (lambda: increment("c")(GRID, x), lambda: add(GRID, GRID, out=x)):
        loss = (weight * x).sum()
        overwrite()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.needs("torch")
def test_tensors_and_their_dtypes_outside_a_call(torch):
    halves = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    assert kg.nd.array(halves).numpy().astype(np.float32).tolist() == [1.5, -2]
    assert kg.te.placeholder((2,), halves.dtype).dtype == "bfloat16"
    with pytest.raises(kg.ArgumentError, match="requires a gradient"):
        kg.nd.array(torch.ones(2, requires_grad=True))
    with pytest.raises(kg.DefinitionError, match=r"(?s)not torch\.Tensor.*pass an array as an argument"):
        halves * kg.te.placeholder((2,))
    assert torch.equal(kg.jit(lambda x: halves * x, "sim")(halves), halves * halves)


@pytest.mark.needs("torch")
def test_a_call_is_left_out_of_a_compiled_graph(torch):
    graphs, double = [], kg.jit(lambda x: x * 2, "sim")
    compiled = torch.compile(lambda x: double(x.sin()) + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    for x in torch.rand(2, 3):
        torch.testing.assert_close(compiled(x), x.sin() * 2 + 1)
    assert len(graphs) == 2
    module, out = increment("c"), torch.empty(GRID.shape)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo")
        torch.compile(lambda x: module(x * 2, out), backend="eager")(torch.tensor(GRID))
    assert_array_equal(out, GRID * 2 + 1)
