"""Every Python snippet of the README and the manual runs, and prints what its page shows."""

import re
import subprocess

import pytest

from kernelgen._language.schedule.trace import PRIMITIVES
from tests.docs.pages import PAGES, ROOT, rewrite_outputs, snippets_in, stale_outputs


def programs():
    """One for each page and each set of tools that a snippet of it needs, with all that those tools allow."""
    for page in PAGES:
        snippets = snippets_in(page.read_text("utf-8"))
        for needs in dict.fromkeys(snippet.needs for snippet in snippets):
            last = max(position for position, snippet in enumerate(snippets) if snippet.needs == needs)
            allowed = [snippet for snippet in snippets[: last + 1] if snippet.needs <= needs]
            marks = [pytest.mark.needs(*needs)] if needs else []
            yield pytest.param(page, allowed, marks=marks, id="-".join([page.stem, *sorted(needs)]))


@pytest.mark.parametrize(("page", "snippets"), list(programs()))
def test_a_page_runs_and_prints_what_it_shows(page, snippets):
    for snippet, printed in stale_outputs(page, snippets):
        assert snippet.output == printed, f"line {snippet.lines_before}; run python -m tests.docs.pages {page}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_snippet_or_output_is_marked_so_that_it_escapes(page):
    text = page.read_text("utf-8")
    snippets = snippets_in(text)
    assert len(re.findall(r"^\s*(?:(?:```|~~~) *py|<!-- *setup)", text, re.MULTILINE | re.IGNORECASE)) == len(snippets)
    assert len(re.findall(r'^```.*title="Output"', text, re.MULTILINE)) == sum(s.output is not None for s in snippets)


def test_stale_output_and_a_broken_snippet_are_noticed(tmp_path, capfd):
    page = tmp_path / "page.md"
    page.write_text('<!-- setup\nx = 2\n-->\n\n```python\nprint(x)\n```\n\n```text title="Output"\n3\n```\n')
    assert [printed for _, printed in stale_outputs(page, snippets_in(page.read_text()))] == ["2\n"]
    rewrite_outputs(page)
    assert page.read_text().endswith('"Output"\n2\n```\n')
    with pytest.raises(subprocess.CalledProcessError):
        stale_outputs(page, snippets_in("Text\n\n```python\nmissing\n```\n"))
    assert 'page.md", line 4' in capfd.readouterr().err


def test_every_primitive_is_shown_with_its_effect():
    shown = [s for s in snippets_in((ROOT / "docs/primitives.md").read_text("utf-8")) if s.output]
    assert all(re.search(r"^\+", snippet.output, re.MULTILINE) for snippet in shown)
    changes = "".join(snippet.code.partition("with showing")[2] for snippet in shown)
    not_shown = {name for name in PRIMITIVES if f".{name}(" not in changes}
    assert not_shown == {"set_store_predicate"}, "only that one changes no loop"


def test_the_matmul_page_quotes_its_program():
    program = (ROOT / "examples/matmul_steps.py").read_text("utf-8")
    quoted = [snippet.code for snippet in snippets_in((ROOT / "docs/matmul.md").read_text("utf-8"))]
    assert quoted
    assert [code for code in quoted if code not in program] == []
