"""An automatic schedule is an ordinary one, and users can bring their own rules."""

import pytest

import kernelgen as kg
from kernelgen.ops import nn
from kernelgen.testing import verify
from tests.auto.programs import PROGRAMS, define
from tests.conformance.harness import SPEED_ADVICE


@pytest.mark.filterwarnings(f"ignore:{SPEED_ADVICE}")
@pytest.mark.parametrize("rules", ["c", "cuda"])
@pytest.mark.parametrize("name", ["matmul-epilogue", "convolution", "layer-norm", "sum-all", "symbolic-softmax"])
def test_the_printed_calls_make_the_same_source(name, rules):
    outputs, args = define(*PROGRAMS[name])
    schedule = kg.auto_schedule(outputs, rules)
    names = {"outputs": outputs} | {tensor.name: tensor for tensor in outputs}
    exec(str(schedule), names)
    assert kg.build(names["s"], args, rules).get_source() == kg.build(schedule, args, rules).get_source()


def test_a_schedule_can_be_changed():
    (result,), args = define(lambda x, y: x + y, (20, 30), (30,))
    schedule = kg.auto_schedule(result, "c")
    before = kg.build(schedule, args, "c").get_source()
    schedule[result].parallel(schedule[result].leaf_iter_vars[0])
    assert kg.build(schedule, args, "c").get_source() != before
    verify(schedule, args, "c")


def test_the_target_in_force_is_the_default():
    (result,), _ = define(lambda x: x + 1, (5000,))
    with kg.target.Target("cuda"):
        assert "threadIdx.x" in str(kg.auto_schedule(result))
    assert "threadIdx.x" not in str(kg.auto_schedule(result, "c"))


def test_a_rule_for_a_key_comes_before_the_built_in_one():
    seen = []

    @kg.rules.contraction.register("by_rows")
    def by_rows(s, kernel):
        seen.append(kernel)
        rows, _ = s[kernel.output].split(kernel.output.op.axis[0], factor=kernel.choose("rows", 7, [7, 14]))
        s[kernel.reduction].compute_at(s[kernel.output], rows)

    target = "c -keys=by_rows,cpu"
    outputs, args = define(lambda x, y: (nn.relu(x @ y), x.T), (40, 30), (30, 50))
    schedule = kg.auto_schedule(outputs, target)
    (kernel,) = seen
    assert (kernel.output, kernel.producers) == (outputs[0], [kernel.reduction])
    assert "factor=7" in str(schedule) and "pack" not in str(schedule) and "vectorize" in str(schedule)
    verify(schedule, args, target)
    assert "pack" in str(kg.auto_schedule(outputs, "c"))
