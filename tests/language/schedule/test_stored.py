"""Definitions and traces as JSON, and fingerprints."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te, tir
from kernelgen._language.schedule.replay import replay, trace_to_json
from kernelgen._language.tensor.stored import definition_from_json, definition_to_json, fingerprint
from kernelgen._language.tensor.tensor import producer_of
from tests.language.schedule.random_schedules import loops, random_schedule

SAMPLE = Path(__file__).with_name("stored_format_1.json")


def as_text(stored):
    return json.loads(json.dumps(stored, allow_nan=False))


def outputs_of(schedule):
    return [op.output(0) for op in schedule.outputs]


def row_sums(names="nmABk", factor=2.0, dtype="float32", function=te.exp, reducer=te.sum):
    n, m = te.var(names[0]), te.var(names[1])
    A = te.placeholder((n, m), dtype, names[2])
    k = te.reduce_axis((0, m), names[4])
    B = te.compute(
        (n * m + n + m,), lambda i: reducer(function(A[i % n, k]) * factor, axis=k), name=names[3], tag=names
    )
    return A, B


def scheduled(B):
    s = te.create_schedule(B.op)
    partial = s.rfactor(B, s[B].split(B.op.reduce_axis[0], factor=4)[1])
    s[partial].compute_at(s[B], s[B].split(B.op.axis[0], nparts=B.op.input_tensors[0].shape[0])[1])
    return s


def test_random_definitions_and_schedules_come_back_the_same():
    kinds, prints = set(), set()
    for seed in range(100, 160):
        s, args = random_schedule(seed)
        stored = as_text(definition_to_json(outputs_of(s), args))
        trace = as_text(trace_to_json(s, args))
        outputs, new_args = definition_from_json(stored)
        assert definition_to_json(outputs, new_args) == stored, seed
        assert fingerprint(outputs, new_args) == fingerprint(outputs_of(s), args), seed
        with warnings.catch_warnings(action="ignore"):
            again = replay(trace, outputs, new_args, allow_code=True)
        assert trace_to_json(again, new_args) == trace, seed
        if seed % 5 == 0:  # lowering takes most of the time
            assert loops(again, new_args) == loops(s, args), seed
        kinds |= {row["@"] for row in stored["nodes"]} | {step[1] for step in trace["steps"]}
        prints.add(fingerprint(outputs))
    assert {"ScanOp", "ExternOp", "Combiner", "rfactor", "tensorize", "set_store_predicate"} <= kinds
    assert len(prints) > 55


def test_a_fingerprint_ignores_names_and_sees_everything_else():
    def of(**changes):
        return fingerprint([row_sums(**changes)[1]])

    assert of() == of(names="zyxwv") == of(names="aaaaa")
    changes = [{}, {"factor": 3.0}, {"factor": 0.0}, {"factor": -0.0}, {"dtype": "float64"}, {"function": te.log}]
    assert len({of(**change) for change in [*changes, {"reducer": te.max}]}) == 7
    A, B = te.placeholder((4,)), te.placeholder((4,))
    C, D = te.compute((4,), lambda i: A[i] - B[i]), te.compute((4,), lambda i: A[i] - A[i])
    assert len({fingerprint([C]), fingerprint([D]), fingerprint([C], [A, B]), fingerprint([C], [B, A])}) == 4


def test_imperative_code_keeps_the_fingerprint_that_old_logs_hold():
    def copy(inputs, outputs):
        ib = tir.ir_builder.create()
        a, b = ib.buffer_ptr(inputs[0]), ib.buffer_ptr(outputs[0])
        with ib.for_range(0, 8) as k:
            b[k] = a[k]
        return ib.get()

    assert fingerprint([te.extern((8,), [te.placeholder((8,))], copy)]).startswith("d41f98b663795ba5")


def test_a_trace_replays_on_an_equal_definition_in_another_process():
    A, B = row_sums()
    code = (
        "import json, sys; from tests.language.schedule.test_stored import *; row_sums(); A, B = row_sums('zyxwv');"
        "print(fingerprint([B]), json.dumps(trace_to_json(scheduled(B))))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=SAMPLE.parents[3], text=True)
    their_print, trace = printed.split(" ", 1)
    assert their_print == fingerprint([B])
    assert loops(replay(json.loads(trace), [B]), [A, B]) == loops(scheduled(B), [A, B])


def test_the_sample_of_format_1_still_runs():
    sample = json.loads(SAMPLE.read_text())
    outputs, args = definition_from_json(sample["definition"])
    module = kg.build(replay(sample["trace"], outputs), args, "c")
    a, b = np.random.default_rng(0).random((3, 7), np.float32), np.empty(31, np.float32)
    module(a, b)
    np.testing.assert_allclose(b, (np.exp(a) * 2).sum(1)[np.arange(31) % 3], rtol=1e-5)


def test_what_an_operator_requires_of_sizes_is_kept():
    A, B = te.placeholder((te.var("n"),), name="A"), te.placeholder((te.var("m"),), name="B")
    C = A + B
    outputs, args = definition_from_json(as_text(definition_to_json([C], [A, B, C])))
    a, b = np.ones(3, np.float32), np.ones(4, np.float32)
    with pytest.raises(kg.ArgumentError, match="test_stored"):
        kg.build(te.create_schedule(outputs), args, "c")(a, b, a.copy())
    producer_of(outputs[0]).requirements = ()
    assert fingerprint(outputs) != fingerprint([C])


def test_a_scalar_that_only_the_schedule_uses():
    A, tile = te.placeholder((8,), name="A"), te.var("tile")
    B = te.compute((8,), lambda i: A[i], name="B")
    s = te.create_schedule(B.op)
    s[B].split(B.op.axis[0], factor=tile)
    outputs, args = definition_from_json(as_text(definition_to_json([B], [A, tile, B])))
    assert loops(replay(as_text(trace_to_json(s, [A, tile, B])), outputs, args), args) == loops(s, [A, tile, B])


def test_a_trace_may_have_the_old_name_of_a_primitive():
    A, k = te.placeholder((4, 4), name="A"), te.reduce_axis((0, 4), "k")
    B = te.compute((4, 4), lambda i, j: te.sum(A[i, k] * A[k, j], axis=k), name="B")
    s = te.create_schedule(B.op)
    s.as_matmul(B, [B.op.axis[0]], [B.op.axis[1]])
    old = json.dumps(trace_to_json(s)).replace('"as_matmul"', '"_as_matmul"')
    assert "_as_matmul" in old and loops(replay(json.loads(old), [B]), [A, B]) == loops(s, [A, B])


def test_a_trace_holds_code_only_where_that_is_allowed():
    _, B = row_sums()
    imports, calls = te.create_schedule(B.op), te.create_schedule(B.op)
    imports[B].pragma(B.op.axis[0], pragma_type=" Import_C", pragma_value="int f(void);")
    calls[B].set_store_predicate(tir.call_extern("int32", "f") > 0)
    for s in (imports, calls):
        with pytest.raises(kg.FormatError, match="holds code"):
            replay(trace_to_json(s), [B])
        assert trace_to_json(replay(trace_to_json(s), [B], allow_code=True)) == trace_to_json(s)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ([], "has no format"),
        ({"format": 2}, "has the format 2"),
        ({"format": 1}, "damaged"),
        ({"format": 1, "steps": [[None, "__init__", [], {}]], "nodes": [{"@": "eval"}]}, "damaged"),
        ({"format": 1, "steps": [[{"stage": 99}, "compute_root", [], {}]], "nodes": [], "root": 3}, "damaged"),
    ],
)
def test_damaged_data_is_refused(stored, message):
    with pytest.raises(kg.FormatError, match=message):
        replay(stored, [row_sums()[1]])
    with pytest.raises(kg.FormatError, match=message):
        definition_from_json(stored)
