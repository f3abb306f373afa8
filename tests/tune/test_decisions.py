"""The decisions that no default takes."""

import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen._auto.decisions import Decisions
from kernelgen._auto.driver import schedule_automatically


@pytest.mark.parametrize(
    ("function", "decision", "value", "on"),
    [
        (kg.ops.nn.softmax, "kernel0.fused", 0, "c"),
        (kg.ops.nn.softmax, "kernel0.fused", 0, "sim"),
        (lambda x: x[1:, 1:] + x[:-1, :-1], "kernel0.rows", 4, "c"),
        (lambda x: x @ x.T, "kernel0.width", 1, "c"),
    ],
)
def test_a_decision_changes_the_schedule_and_not_the_result(function, decision, value, on):
    x = te.placeholder((32, 131), name="x")
    y = function(x)
    s = schedule_automatically(y, on, decisions=Decisions({decision: value}))
    assert s.as_python() != kg.auto_schedule(y, on).as_python()
    kg.testing.verify(s, [x, y], on)
