import copy
import gc

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelgen as kg
from kernelgen import te

GRID = np.arange(24, dtype="float32").reshape(4, 6)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.fixture(params=["host", "device"])
def place(request, target):
    return kg.cpu() if request.param == "host" else kg.device(target)


def test_every_dtype_makes_the_round_trip(place):
    for dtype in ["bool", *INTEGERS, "float16", ml_dtypes.bfloat16, "float32", "float64"]:
        values = GRID.astype(dtype)
        array = kg.nd.array(values, place)
        assert (array.shape, array.dtype, array.device) == ((4, 6), values.dtype.name, place)
        assert array.numpy().dtype == values.dtype
        assert array.numpy().tobytes() == values.tobytes()


def test_any_layout_of_host_memory_is_read_by_value(place):
    unaligned = np.frombuffer(b"\0" + GRID.tobytes(), "float32", offset=1)
    repeated = np.broadcast_to(GRID[0], (3, 6))
    for values in (GRID.T, GRID[::-1, ::2], GRID.astype(">f4"), unaligned, repeated, GRID[1, 1], GRID[:0]):
        assert_array_equal(kg.nd.array(values, place).numpy(), np.asarray(values, "float32"), strict=True)


def test_true_is_always_one(place):
    odd = np.array([0, 2, 255], "uint8").view(bool)
    assert kg.nd.array(odd, place).numpy().tobytes() == b"\0\1\1"


def test_an_array_shares_nothing_with_its_source_or_its_result(place):
    values = GRID.copy()
    array = kg.nd.array(values, place)
    values[:] = array.numpy()[:] = np.asarray(array)[:] = -1
    assert_array_equal(array, GRID)


def test_a_vector_dtype_is_one_more_axis(place):
    array = kg.nd.empty((4,), "float32x6", place).copyfrom(GRID)
    moved = copy.deepcopy(array.copyto(kg.cpu()))
    assert (moved.shape, moved.dtype) == ((4,), "float32x6")
    assert_array_equal(moved.numpy(), GRID, strict=True)


def test_copyfrom_casts_and_copyto_moves(place):
    array = kg.nd.empty((2,), "int8", place)
    assert array.copyfrom([1.9, -2.9]) is array
    same, wider = kg.nd.empty((2,), "int8", place), kg.nd.empty((2,), "float64")
    assert array.copyto(same) is same
    assert same.copyto(same).copyto(wider).numpy().tolist() == [1, -2]
    assert array.copyto(place).device == place


def test_defaults_and_spellings_of_shapes():
    array = kg.nd.empty([1024 / 32, np.int8(2), te.placeholder((3,)).shape[0]])
    assert (array.shape, array.dtype, array.device) == ((32, 2, 3), "float32", kg.cpu())
    assert (kg.nd.empty(5).shape, kg.nd.empty(()).shape) == ((5,), ())


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: kg.nd.empty((-1,)), "whole numbers from 0"),
        (lambda: kg.nd.empty((1.5,)), "whole numbers from 0"),
        (lambda: kg.nd.empty((te.var("n"),)), "known whole numbers"),
        (lambda: kg.nd.empty((1,), "float7"), "'float7' is not a dtype"),
        (lambda: kg.nd.array(["a"]), "not <U1"),
        (lambda: kg.nd.array([[1], [1, 2]]), "not an array of numbers"),
        (lambda: kg.nd.empty((6, 4)).copyfrom(GRID), r"shape \(4, 6\) cannot fill"),
        (lambda: kg.nd.empty((4, 6)).copyto(GRID), "takes an NDArray or a Device"),
        (lambda: kg.nd.from_dlpack(GRID.T), "row-major"),
        (lambda: kg.nd.from_dlpack(GRID.astype(">f4")), "cannot be shared"),
        (lambda: kg.nd.from_dlpack([1]), "__dlpack__"),
    ],
)
def test_bad_input_is_explained(attempt, message):
    with pytest.raises(kg.ArgumentError, match=message):
        attempt()


def test_an_impossible_allocation_leaves_the_device_usable(place):
    for shape in [(2**48,), (2**40, 2**40)]:
        with pytest.raises(kg.DeviceError, match="cannot allocate"):
            kg.nd.empty(shape, device=place)
    assert_array_equal(kg.nd.array(GRID, place), GRID)


def test_dlpack_shares_host_memory_both_ways_and_keeps_it_alive():
    values = np.zeros((4, 6), "float32")
    array = kg.nd.from_dlpack(values).copyfrom(GRID)
    assert_array_equal(values, GRID)
    view = np.from_dlpack(array)
    assert np.shares_memory(view, values)
    assert np.shares_memory(np.asarray(array, copy=False), values)
    del values, array
    gc.collect()
    assert_array_equal(view, GRID)


def test_a_read_only_array_stays_so():
    array = kg.nd.from_dlpack(np.frombuffer(bytes(8), "float32"))
    with pytest.raises(kg.ArgumentError, match="read-only"):
        array.copyfrom([1, 2])


def test_device_memory_is_not_offered_as_host_memory():
    array = kg.nd.array(GRID, kg.opencl())
    with pytest.raises(BufferError, match=r"opencl\(0\)"):
        array.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(array, copy=False)
