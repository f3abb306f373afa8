import pytest

import kernelgen as kg
from kernelgen.target import Target, generic_func


@pytest.fixture
def describe():
    @generic_func
    def describe(x):
        """Says who answered."""
        return f"default {x}"

    describe.register(["gpu", "arm_cpu"], lambda x: f"either {x}")

    @describe.register("cuda")
    def on_cuda(x):
        return f"cuda {x}"

    assert on_cuda(0) == "cuda 0"
    return describe


@pytest.mark.parametrize(
    ("made", "answer"),
    [("cuda", "cuda 1"), ("rocm", "either 1"), ("llvm -device=arm_cpu", "either 1"), ("llvm", "default 1")],
)
def test_keys_are_tried_in_order(describe, made, answer):
    with Target(made):
        assert describe(x=1) == answer
        chosen = describe.get_packed_func()
    assert chosen(1) == answer


def test_without_a_target_it_is_the_function_it_wraps(describe):
    assert (describe(1), describe.__name__, describe.__doc__) == ("default 1", "describe", "Says who answered.")


def test_replacing_needs_override_and_a_refusal_changes_nothing(describe):
    with pytest.raises(kg.ArgumentError, match="describe already has an implementation for 'cuda'"):
        describe.register(["metal", "cuda"], str)
    with Target("metal"):
        assert describe(1) == "either 1"
    describe.register("cuda", str, override=True)
    with Target("cuda"):
        assert describe(1) == "1"


def test_register_without_a_key_is_refused(describe):
    with pytest.raises(kg.ArgumentError, match="register takes a key"):
        describe.register(lambda x: x)


def test_a_device_in_force_dispatches_on_its_target(describe):
    with kg.cuda():
        assert describe(1) == "cuda 1"
    assert describe(1) == "default 1"
