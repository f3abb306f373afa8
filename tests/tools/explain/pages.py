"""Programs to explain, and a reader of pages that shares nothing with their template."""

from html.parser import HTMLParser

import kernelgen as kg
from kernelgen import te

HOSTILE = "</pre><script>document.title='ran'</script><img src=x>&amp;$a$"


class Page(HTMLParser):
    """`parts` has the text under each summary, and `tags` every tag with its attributes."""

    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.parts, self._open, self._inside = "", [], {}, [], None
        self.feed(html)
        assert not self._open

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "details":
            self._open.append(["", ""])
        self._inside = tag if tag in ("summary", "style") else self._inside

    def handle_endtag(self, tag):
        if tag == "details":
            heading, text = self._open.pop()
            self.parts.setdefault(heading.split("\n")[0], text)
        self._inside = None if tag == self._inside else self._inside

    def handle_data(self, data):
        if self._inside != "style":
            self.text += data
            for depth, part in enumerate(self._open, 1):
                part[not (self._inside == "summary" and depth == len(self._open))] += data


def explained(*args, **options):
    return Page(kg.explain(*args, **options).html)


def transpose(n=64, name="A"):
    """Its reads are 8x uncoalesced."""
    A = te.placeholder((n, 64), name=name)
    B = te.compute((64, n), lambda i, j: A[j, i], name="B")
    s = te.create_schedule(B.op)
    outer, inner = s[B].split(B.op.axis[1], factor=32)
    s[B].bind(B.op.axis[0], te.thread_axis("blockIdx.y"))
    s[B].bind(outer, te.thread_axis("blockIdx.x"))
    s[B].bind(inner, te.thread_axis("threadIdx.x"))
    return s, [A, B]
