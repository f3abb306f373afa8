"""The public names are the ones that were chosen, and each is documented."""

import inspect
import re

import pytest

from tests.docs import api
from tests.docs.pages import ROOT

each_module = pytest.mark.parametrize("module", list(api.public_modules()), ids=lambda module: module.__name__)


def test_the_public_names_are_the_pinned_ones():
    remedy = "Make a new name private, or pin it with `python -m tests.docs.api`. A pinned name must keep working."
    assert api.listing().splitlines() == api.PINNED.read_text("utf-8").splitlines(), remedy


@each_module
def test_a_module_shows_nothing_but_its_public_names(module):
    shown = {name for name in dir(module) if not name.startswith("_")}
    modules = {each.__name__ for each in api.public_modules()}
    assert {name for name in shown - set(module.__all__) if f"{module.__name__}.{name}" not in modules} == set()


def has_docstring(value):
    """A class needs one of its own, and not the signature that a dataclass or a named tuple is given."""
    if inspect.isclass(value):
        return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")
    return bool(inspect.getdoc(value))


@each_module
def test_every_public_name_has_a_docstring(module):
    assert module.__doc__
    assert [name for name, value in api.public_objects(module) if not has_docstring(value)] == []


@pytest.mark.needs("manual")
@each_module
def test_every_public_name_is_in_the_built_reference(module):
    page = (ROOT / "build" / "manual" / "api" / f"{module.__name__}.html").read_text("utf-8")
    headings = set(re.findall(rf'<h\d id="{module.__name__}\.([\w.]+)"', page))
    assert {name for name, value in api.public_objects(module) if not inspect.ismodule(value)} - headings == set()
