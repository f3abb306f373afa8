"""A printed schedule runs, and makes the same schedule."""

import warnings

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import te
from kernelgen._auto.logs.task import schedule_digest
from kernelgen._language.schedule.replay import replay, trace_to_json
from kernelgen._language.schedule.schedule import planning_of
from kernelgen._language.schedule.script import Script
from tests.language.schedule.random_schedules import loops, random_schedule


def rerun(schedule, **given):
    outputs = [op.output(0) for op in schedule.outputs]
    names = {tensor.name: tensor for tensor in outputs} | {"outputs": outputs} | given
    with warnings.catch_warnings(action="ignore"):
        exec(schedule.as_python(), names)
    assert names["s"] is not schedule
    return names["s"]


def source(schedule, args):
    return kg.build(schedule, args, "c").get_source()


def test_the_text_is_what_a_person_would_write(capsys):
    A = te.placeholder((32, 32), name="A")
    k = te.reduce_axis((0, 32), "k")
    C = te.compute((32, 32), lambda i, j: te.sum(A[i, k] * A[k, j], axis=k), name="C")
    s = te.create_schedule(C.op)
    local = s.cache_write(C, "local")
    with pytest.raises(kg.ScheduleError):
        s[local].parallel(k)
    _, outer, _, _ = s[C].tile(*C.op.axis, np.int64(4), y_factor=8)
    s[local].compute_at(s[C], outer)
    s[C].bind(outer, te.thread_axis("blockIdx.x"))
    s[local].unroll(k)
    readers = [local]
    s.cache_read(A, "local", readers)
    readers.clear()
    print(s, end="")
    assert capsys.readouterr().out.splitlines() == [
        "from kernelgen import te",
        "",
        "s = te.create_schedule(C.op)",
        'C_local = s.cache_write(C, "local")',
        "i, j = s[C].op.axis",
        "i_outer, j_outer, i_inner, j_inner = s[C].tile(i, j, 4, y_factor=8)",
        "s[C_local].compute_at(s[C], j_outer)",
        's[C].bind(j_outer, te.thread_axis("blockIdx.x"))',
        "(k,) = s[C_local].op.reduce_axis",
        "s[C_local].unroll(k)",
        'A = s.find("A")',
        'A_local = s.cache_read(A, "local", [C_local])',
    ]


def test_chosen_names_reach_the_text_and_the_source_and_survive_a_replay():
    A, k = te.placeholder((32, 64), name="A"), te.reduce_axis((0, 64), "k")
    B = te.compute((32,), lambda i: te.sum(A[i, k], axis=k), name="B")
    s = te.create_schedule(B.op)
    total = s.cache_write(B, "global", role="total")
    partial = s.rfactor(total, s[total].split(k, factor=8, names=("step", "slot"))[1], role="partial")
    s[B].unroll(s[B].split(B.op.axis[0], factor=4, names=("row_block", "row"))[1])
    s[partial].parallel(s[partial].fuse(*partial.op.axis, name="row"))
    assert partial.name == "B.partial"
    assert str(s).endswith('row = s[B_partial].fuse(slot, i, name="row")\ns[B_partial].parallel(row)\n')
    assert all(f" {name} = 0" in source(s, [A, B]) for name in ("step", "row_block", "row"))
    assert source(replay(trace_to_json(s), [B]), [A, B]) == source(rerun(s), [A, B]) == source(s, [A, B])
    unnamed = replay(trace_to_json(s, with_names=False), [B])
    assert "row" not in source(unnamed, [A, B]) and schedule_digest(unnamed, [A, B]) == schedule_digest(s, [A, B])
    for names, problem in (("ab", "takes 2 names"), (["a"], "takes 2 names"), (["a", 1], "is a string")):
        with pytest.raises(kg.ScheduleError, match=problem):
            s[B].split(s[B].leaf_iter_vars[0], factor=2, names=names)


@pytest.mark.parametrize("name", ["same", "s", "te", "for", "1", "", "é'\"\\\n); raise SystemExit #", "it's"])
def test_names_stay_text(name):
    n = te.var(name)
    A = te.placeholder((n + 1, 8), name=name)
    B = te.compute((n, 8), lambda s, te: A[s + 1, te] * 2, name=name)
    k = te.reduce_axis((0, 8), name)
    C = te.compute((n,), lambda i: te.sum(B[i, k], axis=k), name=name)
    D = te.compute((n,), lambda i: C[i] + 1, name=name)
    s = te.create_schedule([C.op, D.op])
    partial = s.rfactor(C, s[C].split(k, factor=4)[1])
    s[B].split(B.op.axis[0], factor=te.max(n // 4, 1) + A.shape[0])
    s[partial].compute_at(s[C], s[C].op.axis[0])
    s[s.cache_read(A, "local", B.op)].compute_inline()
    s[D].pragma(D.op.axis[0], "import_c", f"// {name!r}")
    assert source(rerun(s), [A, C, D]) == source(s, [A, C, D]) != source(te.create_schedule([C, D]), [A, C, D])


def test_random_schedules_are_made_again():
    lowered = 0
    for seed in range(30):
        s, args = random_schedule(seed)
        again = rerun(s, **Script(planning_of(s)).given)
        assert again.as_python() == s.as_python(), seed
        if seed % 3 == 0:  # lowering takes most of the time
            expected = loops(s, args)
            assert loops(again, args) == expected, seed
            lowered += expected != "refused"
    assert lowered > 5


def test_what_the_text_cannot_make_is_named():
    A, tile = te.placeholder((8,), name="A"), te.var("tile")
    B = te.compute((8,), lambda i: A[i], name="B")
    s = te.create_schedule(B.op)
    s[B].split(B.op.axis[0], factor=tile)
    assert "# Needs tile." in str(s)
    assert source(rerun(s, tile=tile), [A, B, tile]) == source(s, [A, B, tile])


def test_find():
    n = te.var("n")
    A = te.placeholder((n,), name="X")
    B = te.compute((n,), lambda i: A[i], name="X")
    s = te.create_schedule(B.op)
    assert s.find("X") is A and s.find("X", 1) is B and s.find("n") == n
    with pytest.raises(kg.ScheduleError, match=r"(?s)test_script\.py.*nothing of that name.*'n' and 'X'"):
        s.find("Y")
    with pytest.raises(kg.ScheduleError, match="has 2 of that name"):
        s.find("X", 2)
