"""The programs of the manual's pages. docs/contributing.md describes how a page marks them.

`python -m tests.docs.pages PAGE...` rewrites the output that those pages show.
"""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_SNIPPET = re.compile(
    r"(?:^<!-- needs: (?P<needs>[^>]*) -->\n)?"
    r"^(?:```python|<!-- setup)\n(?P<code>.*?)^(?:```|-->)\n"
    r'(?:\n```\w+ title="Output"\n(?P<output>.*?)^```\n)?',
    re.DOTALL | re.MULTILINE,
)
# Runs each snippet under its page's name and line, so that a traceback points there, and ends its output with a NUL.
_RUNNER = """
import linecache
page, source = {"__name__": "__main__"}, []
for line, code in %r:
    source += ["\\n"] * (line - len(source)) + code.splitlines(True)
    linecache.cache[file] = (0, None, source, file := %r)  # kg.jit reads a function's source
    exec(compile("\\n" * line + code, file, "exec"), page)
    print(end="\\0", flush=True)
"""


@dataclass(frozen=True)
class Snippet:
    code: str
    lines_before: int
    needs: frozenset
    # What the page says that it prints, and where in the page's text that stands.
    output: str | None
    output_span: tuple


def snippets_in(text):
    return [
        Snippet(
            match["code"],
            text.count("\n", 0, match.start("code")),
            frozenset((match["needs"] or "").replace(",", " ").split()),
            match["output"],
            match.span("output"),
        )
        for match in _SNIPPET.finditer(text)
    ]


def run_python(*arguments, folder=None):
    """What a new Python prints, with this checkout on its path."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    return subprocess.check_output([sys.executable, *arguments], cwd=folder, env=environment, text=True)


def outputs_of(page, snippets):
    """Runs some snippets as one program, in an empty folder, and gives what each printed."""
    program = _RUNNER % ([(snippet.lines_before, snippet.code) for snippet in snippets], str(page))
    with tempfile.TemporaryDirectory() as folder:
        return run_python("-c", program, folder=folder).split("\0")[:-1]


def stale_outputs(page, snippets):
    """Each snippet whose output on the page is not what it prints, with what it prints."""
    printed = zip(snippets, outputs_of(page, snippets), strict=True)
    return [(snippet, text) for snippet, text in printed if snippet.output not in (None, text)]


def rewrite_outputs(page):
    text = page.read_text("utf-8")
    for snippet, printed in reversed(stale_outputs(page, snippets_in(text))):
        start, end = snippet.output_span
        text = text[:start] + printed + text[end:]
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        rewrite_outputs(Path(name).resolve())
