"""The page, as a real browser builds and lays it out."""

import json
import os
import subprocess
from urllib.parse import unquote

import pytest

import kernelgen as kg
from tests.tools.explain.pages import HOSTILE, transpose

# A notebook, as far as it matters: a page that allows scripts, and has an output put into it.
NOTEBOOK = """<!DOCTYPE html><meta charset="utf-8"><title>notebook</title><pre id="own">own</pre>
<div id="cell">%s</div><iframe id="saved" src="page.html" width="400"></iframe>
<script>
onload = () => {
  const seen = (page, root) => {
    const style = selector => page.defaultView.getComputedStyle(root.querySelector(selector));
    const pass = root.querySelector(".kg-pass"), height = pass.offsetHeight;
    pass.querySelector("summary").click();
    return {
      title: page.title, heading: root.querySelector("h2").textContent,
      source: root.querySelector(".kg-source").textContent,
      foreign: root.querySelectorAll("script, img").length,
      isColoured: style(".kg-source .kg-keyword").color != style(".kg-source").color,
      opens: pass.offsetHeight > height,
      overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    };
  };
  const found = {inline: seen(document, cell), saved: seen(saved.contentDocument, saved.contentDocument.body)};
  found.ownBackground = getComputedStyle(own).backgroundColor;
  document.body.textContent = "FOUND" + encodeURIComponent(JSON.stringify(found)) + "FOUND";
};
</script>"""
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@pytest.mark.needs("chromium")
def test_the_page_in_chromium_saved_and_inline(tmp_path):
    module = kg.build(*transpose(name=HOSTILE), "cuda", name=HOSTILE)
    page = kg.explain(module)
    page.save(tmp_path / "page.html")
    (notebook := tmp_path / "notebook.html").write_text(NOTEBOOK % page._repr_html_(), "utf-8")
    options = ["--headless", "--no-first-run", "--allow-file-access-from-files", *(f"--disable-{x}" for x in QUIET)]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    options += ["--no-sandbox"] * (os.geteuid() == 0)
    done = subprocess.run(["chromium", *options, "--dump-dom", notebook.as_uri()], capture_output=True, text=True)
    assert "<body>FOUND" in done.stdout, done.stderr
    found = json.loads(unquote(done.stdout.split("FOUND")[1]))
    expected = {"heading": HOSTILE, "source": module.get_source().rstrip("\n"), "foreign": 0}
    expected |= {"isColoured": True, "opens": True, "overflows": False}
    assert found["inline"] == expected | {"title": "notebook"}
    assert found["saved"] == expected | {"title": f"{HOSTILE} - kernelgen"}
    assert found["ownBackground"] == "rgba(0, 0, 0, 0)"
