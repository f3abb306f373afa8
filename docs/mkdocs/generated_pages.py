"""MkDocs hooks for the pages that have no file in docs/: the README, the examples and the API reference."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted(path for path in (ROOT / "examples").iterdir() if path.suffix in (".py", ".c"))
PUBLIC_NAMES = (ROOT / "tests" / "docs" / "public_names.txt").read_text("utf-8").splitlines()
MODULES = [line.removesuffix(":") for line in PUBLIC_NAMES if line.startswith("kernelgen")]

# The theme leaves room for 80 columns of code, and ours has up to 120.
STYLE = ".md-grid { max-width: 76rem }\n.md-typeset pre > code { white-space: pre-wrap }\n"


def on_config(config):
    config.nav[-1:-1] = [
        {"API reference": [{module: f"api/{module}.md"} for module in MODULES]},
        {"Examples": [{path.name: f"examples/{path.name}.md"} for path in EXAMPLES]},
    ]
    config.nav[-1]["Internals"].append({"Licence": "LICENSE.md"})


def on_files(files, config):
    pages = {
        "index.md": (ROOT / "README.md").read_text("utf-8").replace("](docs/", "]("),
        "manual.css": STYLE,
        "LICENSE.md": _listing("Licence", ROOT / "LICENSE"),
        **{f"examples/{path.name}.md": _listing(path.name, path) for path in EXAMPLES},
        **{f"api/{module}.md": f"::: {module}\n" for module in MODULES},
    }
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))


def on_page_markdown(markdown, **_):
    """A link to a file outside docs/, which works in the repository, leads to that file's page."""
    return re.sub(r"\]\((?:\.\./)?(examples/[\w.]+|LICENSE)\)", r"](\1.md)", markdown)


def _listing(title, path):
    return f"# {title}\n\n````{path.suffix[1:] or 'text'}\n{path.read_text('utf-8')}````\n"
