"""What the check lets through, on outputs that are too large to evaluate everywhere."""

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te, tir
from kernelgen._auto.logs.recipe import Unpacked, pack
from kernelgen.tune._oracle import Oracle, WrongError


def oracle_of(args, *examples):
    recipe = Unpacked(pack("f", te.create_schedule(args[-1].op), args, {}))
    return Oracle(recipe, [example.tobytes() for example in examples])


def outputs(oracle, values):
    return {oracle.outputs[0]: values.reshape(-1, 1)}


@pytest.fixture(scope="module")
def product():
    """With a witness, and the right result."""
    A, B = te.placeholder((256, 128), name="A"), te.placeholder((128, 256), name="B")
    oracle = oracle_of([A, B, kg.ops.matmul(A, B)])
    case = oracle.cases[0]
    right = np.matmul(*case.inputs.values())
    case.witness = outputs(oracle, right)
    return oracle, case, right


def test_another_order_of_summing_passes(product):
    oracle, case, right = product
    a, b = case.inputs.values()
    other = sum(a[:, [k]] * b[k] for k in reversed(range(128)))
    assert not np.array_equal(other, right)
    oracle.judge(case, outputs(oracle, other))


@pytest.mark.parametrize("fault", ["a little", "nan", "unwritten"])
def test_one_wrong_element_outside_the_sample_is_found(product, fault):
    oracle, case, right = product
    [buffer] = oracle.outputs
    position = np.setdiff1d(np.arange(30000, right.size), case.sample[buffer][0])[0]
    wrong = right.ravel().copy()
    faults = {"a little": wrong[position] + 0.01 * np.abs(right).mean(), "nan": np.nan}
    wrong[position] = faults.get(fault, oracle.poisoned(case, buffer).flat[position])
    with pytest.raises(WrongError, match=rf"\[{position // 256}, {position % 256}\] cannot be"):
        oracle.judge(case, outputs(oracle, wrong))


def test_examples_of_zeros_do_not_hide_a_fault():
    A = te.placeholder((8,), name="A")
    oracle = oracle_of([A, te.compute((8,), lambda i: 2 * A[i])], np.zeros(8, np.float32))
    with pytest.raises(WrongError):
        for case in oracle.cases:
            oracle.judge(case, outputs(oracle, 3 * next(iter(case.inputs.values()))))


def test_random_indices_are_in_range():
    table, ids = te.placeholder((10,), name="table"), te.placeholder((50,), "int32", name="ids")
    oracle = oracle_of([table, ids, te.compute((50,), lambda i: table[ids[i]])])
    for case in oracle.cases:
        values, indices = case.inputs.values()
        assert len(set(indices)) > 1
        oracle.judge(case, outputs(oracle, values[indices]))


def test_an_extern_is_held_to_its_witness():
    A = te.placeholder((8,), name="A")
    oracle = oracle_of([A, te.extern((8,), [A], lambda ins, outs: tir.call_packed("f", *ins, *outs))])
    case, right = oracle.cases[0], np.arange(8, dtype=np.float32)
    case.witness = outputs(oracle, right)
    assert not oracle.has_reference
    oracle.judge(case, outputs(oracle, right))
    with pytest.raises(WrongError):
        oracle.judge(case, outputs(oracle, right * np.float32(1.01)))
