import sys

import numpy as np
import pytest

import kernelgen as kg
from kernelgen import graph, te, tir
from kernelgen._compiler import cached_build
from kernelgen._tools.explain import colours
from tests.tools.explain.pages import HOSTILE, Page, explained, transpose


def imperative(write, n=32):
    """`write(ib, a, b, thread)` is the kernel."""

    def code(ins, outs):
        ib, thread = tir.ir_builder.create(), te.thread_axis("threadIdx.x")
        ib.scope_attr(thread, "thread_extent", n)
        write(ib, ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0]), thread.var)
        return ib.get()

    A = te.placeholder((n,), "int32", name="A")
    B = te.extern((n,), [A], code, name="B", dtype="int32")
    return kg.build(te.create_schedule(B.op), [A, B], "cuda")


def test_a_page_has_every_part():
    s, args = transpose()
    module = kg.build(s, args, "cuda", name="flip")
    parts = explained(module).parts
    assert "A: float32[64, 64]  # pages.py:" in parts["Definition"] and "B[i, j] = A[j, i]" in parts["Definition"]
    assert parts["Schedule"].strip() == s.as_python().strip()
    assert parts["Loop nest"].strip() == str(kg.lower(s, args, name="flip")).strip()
    assert "if threadIdx.x < 32" in parts["make loops"] and "threadIdx.x*64" in parts["flatten"] + parts["simplify"]
    assert parts["Source"].strip() == module.get_source().strip()
    assert "Grid2 \xd7 64 \xd7 1Block32 \xd7 1 \xd7 1" in parts["Launches and memory"]
    assert "16,384" in parts["Launches and memory"]
    # Each of 128 warps reads 32 sectors, where 4 would do.
    assert "8x uncoalesced" in parts["Simulator"] and f"{128 * 28:,} excess sectors" in parts["Simulator"]
    assert "the whole call" in parts["Simulator"]


@pytest.mark.parametrize("kind", kg.target.Target.list_kinds())
def test_every_kind_of_target_is_shown_and_highlighted(kind):
    A = te.placeholder((8, 32), name="A")
    k = te.reduce_axis((0, 32), "k")
    B = te.compute((8,), lambda i: te.sum(A[i, k] * 2, axis=k, where=k > 1), name="B")
    module = kg.build(kg.auto_schedule(B, kind), [A, B], kind)
    page = kg.explain(module)
    parts = Page(page.html).parts
    assert "B[i] = sum(A[i, k] * 2.0 for k in range(32) if " in parts["Definition"]
    assert parts["Source"].strip() == module.get_source().strip()
    assert 'class="kg-keyword"' in page.html.partition('class="kg-source"')[2].partition("</pre>")[0]
    assert "No race" in parts["Simulator"]
    assert "other source" not in page.html


def test_shared_memory_and_the_pass_that_places_barriers():
    s, (A, B) = transpose()
    s[s.cache_read(A, "shared", [B])].compute_at(s[B], s[B].leaf_iter_vars[1])
    html = kg.explain(kg.build(s, [A, B], "opencl -device=mali"), seconds=0).html
    parts = Page(html).parts
    assert "128 bytes (A.shared: float32[32" in parts["Launches and memory"]
    assert "barrier()" not in parts["make loops"] and "barrier()" in parts["place barriers"]
    assert "<ins>barrier()</ins>" in html
    assert "seconds=0" in parts["Simulator"]


def test_the_schedule_is_the_one_that_was_built():
    s, (A, B) = transpose()
    before, lowered = s.as_python(), kg.lower(s, iter([A, B]))
    s.cache_read(A, "local", [B])
    page = explained(kg.build(lowered, target="cuda", name="late"), seconds=0)
    assert page.parts["Schedule"].strip() == before.strip()
    assert "A.local" not in page.text


def test_a_jitted_function_from_the_warm_cache(monkeypatch):
    def scaled(x, alpha):
        return x * alpha + np.arange(4, dtype=np.float32)

    x = np.ones((3, 4), np.float32)
    cold, warm = kg.jit(scaled, "cuda"), kg.jit(scaled, "cuda")
    with pytest.raises(kg.ArgumentError, match="has not been called"):
        kg.explain(warm)
    for function in (cold, warm):
        source = function.source(x, 2.0)
        monkeypatch.setattr(cached_build, "_generate", None)
    page = explained(warm)
    assert page.parts["Source"].strip() == source.strip() and "other source" not in page.text
    assert page.text == explained(cold).text
    assert "made up" in page.parts["Simulator"]
    assert "alpha = 3.0. The inputs were yours" in " ".join(explained(warm, x, kwargs={"alpha": 3.0}).text.split())


def test_symbolic_sizes_come_from_arguments_or_sizes():
    module = kg.build(*transpose(te.var("n")), "cuda")
    assert "= 2) \xd7 64 \xd7 1" in explained(module, seconds=0).text
    assert "= 4) \xd7 64 \xd7 1" in explained(module, sizes={"n": 100}, seconds=0).text
    a, b = np.ones((7, 64), np.float32), np.zeros((64, 7), np.float32)
    assert "the whole call, with n = 7" in explained(module, a, b).parts["Simulator"]
    assert not b.any()
    for args, options, words in [
        ((), {"sizes": {"m": 1}}, "the sizes and scalars are: n"),
        ((), {"sizes": {"n": -1}}, "negative"),
        ((a,), {}, "takes 2 arguments"),
        ((a, a), {}, "must have shape"),
        ((a, "b"), {}, "must be a float32 array"),
        ((), {"seconds": -1}, "seconds="),
    ]:
        with pytest.raises(kg.ArgumentError, match=words):
            kg.explain(module, *args, **options)
    with pytest.raises(kg.ArgumentError, match="not a Schedule"):
        kg.explain(transpose()[0])


def test_the_simulator_reports_a_race_that_depends_on_the_inputs():
    def scatter(ib, a, b, thread):
        b[a[thread]] = thread

    module, distinct = imperative(scatter), np.arange(32, dtype=np.int32)
    assert "Data race" in explained(module, distinct // 2, distinct).parts["Simulator"]
    assert "No race" in explained(module, distinct, distinct).parts["Simulator"]


def test_an_index_out_of_range_is_reported_and_not_left_behind():
    take = kg.jit(lambda x, i: x[i], "cuda")
    assert "out of range" in explained(take, np.ones(4, np.float32), np.int32([9])).parts["Simulator"]
    kg.device("sim").sync()


def test_the_simulator_is_kept_within_its_time():
    large = explained(kg.build(*transpose(2**13), "cuda"), seconds=0.3).parts["Simulator"]
    assert "first two blocks" in large and "8x uncoalesced" in large and f"{4 * 28} excess" in large
    assert "did not run" in explained(kg.build(*transpose(2**23), "cuda")).parts["Simulator"]

    def forever(ib, a, b, thread):
        with ib.while_loop(a[thread] == 0):
            b[thread] += 1

    assert "until its time was up" in explained(imperative(forever), seconds=0.05).parts["Simulator"]


def test_python_functions_are_not_called():
    A = te.placeholder((4,), name="A")
    B = te.extern((4,), [A], lambda ins, outs: tir.call_packed("launch_rockets", ins[0], outs[0]), name="B")
    page = explained(kg.build(te.create_schedule(B.op), [A, B], "c"))
    assert "would have to call the Python function launch_rockets" in page.parts["Simulator"]


def test_a_scan_is_defined_and_simulated():
    X, state = te.placeholder((5, 4), name="X"), te.placeholder((5, 4), name="state")
    init = te.compute((1, 4), lambda _, i: X[0, i], name="first")
    update = te.compute((5, 4), lambda t, i: state[t - 1, i] + X[t, i], name="next")
    total = te.scan(init, update, state, name="total")
    parts = explained(kg.build(te.create_schedule(total.op), [X, total], "c")).parts
    assert "total = scan(init=first, update=next, state=state)" in parts["Definition"]
    assert "No race" in parts["Simulator"]


def test_a_model_and_what_its_library_cannot_show(tmp_path):
    x = graph.var("x", shape=("batch", 4))
    net = graph.nn.softmax(graph.nn.dense(x, graph.const(np.ones((3, 4), np.float32))))
    library = graph.build(net, "sim")
    page = explained(library, sizes={"batch": 5})
    assert "float32[batch, 4]" in page.parts["Model"] and "= 80" in page.parts["Model"]
    assert "dense" in page.parts["Calls"] and "softmax" in page.parts["Calls"]
    assert "sum(" in page.parts["Definition"] and "No race" in page.parts["Simulator"]
    library.export_library(tmp_path / "net.so")
    loaded = explained(kg.runtime.load_module(tmp_path / "net.so"), sizes={"batch": 5})
    for part in ("Model", "Calls", "Source", "Launches and memory"):
        assert loaded.parts[part] == page.parts[part]
    assert "loaded from a library" in loaded.text
    assert not loaded.parts.keys() & {"Definition", "Schedule", "Simulator"}


@pytest.mark.parametrize("name", [HOSTILE, "a\0\x1b\u202e\ud800\nb"], ids=["markup", "unseen"])
def test_names_stay_text_and_the_page_needs_nothing_else(name, tmp_path):
    plain = kg.explain(kg.build(*transpose(), "cuda"))
    page = kg.explain(kg.build(*transpose(name=name), "cuda", name=name))
    assert page.save(tmp_path / "page.html").read_text("utf-8") == page.html
    for html, like in ((page.html, plain.html), (page._repr_html_(), plain._repr_html_())):
        read = Page(html)
        assert {tag for tag, _ in read.tags} == {tag for tag, _ in Page(like).tags}
        assert not any(tag == "script" or {"src", "href"} & attributes.keys() for tag, attributes in read.tags)
        assert "url(" not in html and not set(html) & set("\0\x1b\u202e")
    assert name != HOSTILE or all(name in read.parts[part] for part in ("Definition", "Simulator", "Loop nest"))
    assert "<html" not in page._repr_html_()
    with pytest.raises(kg.ArgumentError, match="cannot be written"):
        page.save(tmp_path / "absent" / "page.html")


def test_without_pygments_the_page_is_plain_and_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygments.lexers", None)
    monkeypatch.setattr(colours, "_lexer", colours._lexer.__wrapped__)
    module = kg.build(*transpose(name=HOSTILE), "cuda")
    page = explained(module, seconds=0)
    assert 'pip install "pygments' in page.text and page.parts["Source"].strip() == module.get_source().strip()
    assert not {"span", "script"} & {tag for tag, _ in page.tags}
