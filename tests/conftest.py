"""Chooses which tests run, and on which targets. docs/testing.md describes the options and markers."""

import os
import tempfile

import pytest

import kernelgen as kg

# What a test may ask for with `needs`. "cuda", "opengl" and "vulkan" mean a driver, and come with `--target`.
TOOLS = (
    "aarch64",
    "chromium",
    "clblast",
    "cuda",
    "cuda-double",
    "cuda-torch",
    "cupy",
    "dask",
    "long-models",
    "long-tuning",
    "manual",
    "metal-double",
    "models",
    "nvcc",
    "nvrtc",
    "oclgrind",
    "opengl",
    "peers",
    "rocm-double",
    "torch",
    "vulkan",
    "vulkan-layers",
)
# The tools that stand in for a device: the kind that each one runs, and the plugin that sets it up.
STAND_INS = {
    "cuda-double": ("cuda", "tests.backends.cuda_double.plugin"),
    "metal-double": ("metal", "tests.backends.metal_double.plugin"),
    "oclgrind": ("opencl", "tests.oclgrind"),
    "rocm-double": ("rocm", "tests.backends.rocm_double.plugin"),
}


def pytest_addoption(parser):
    parser.addoption("--target", action="append", default=[], help="run on this target (repeatable)")
    parser.addoption(
        "--with", action="append", default=[], choices=TOOLS, dest="tools", help="this tool is present (repeatable)"
    )


def chosen_targets(config):
    return config.getoption("target") or ["opencl", "c", "sim"]


def kind_of(target):
    return target.split()[0]


def present_tools(config):
    return {*config.getoption("tools"), *map(kind_of, chosen_targets(config))}


def pytest_configure(config):
    # Set before collection, since a test module may build as it is imported.
    cache = tempfile.TemporaryDirectory(prefix="kernelgen-test-cache-")
    config.add_cleanup(cache.cleanup)
    os.environ["KERNELGEN_CACHE_DIR"] = cache.name
    # Tests run side by side, and a thread that spins would take the core of the one that it waits for.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    for tool in present_tools(config) & STAND_INS.keys():
        config.pluginmanager.import_plugin(STAND_INS[tool][1])
    if "vulkan-layers" in present_tools(config):
        config.pluginmanager.import_plugin("tests.backends.shaders.validation")
    config.pluginmanager.import_plugin("tests.refusals")


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames and not parametrizes_target(metafunc.definition):
        targets = [pytest.param(name, marks=pytest.mark.on_target) for name in chosen_targets(metafunc.config)]
        metafunc.parametrize("target", targets, indirect=True)


def parametrizes_target(test):
    """Whether the test lists its own targets, as one that only reads source may."""
    for mark in test.iter_markers("parametrize"):
        names = mark.args[0]
        if "target" in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


def pytest_itemcollected(item):
    """PoCL compiles several times as slowly as gcc, and these suites run on `c` or `sim` too."""
    is_opencl = item.get_closest_marker("on_target") and kind_of(item.callspec.params["target"]) == "opencl"
    is_large_suite = item.path.parent.name in ("auto", "conformance", "properties", "testing")
    if is_opencl and is_large_suite and item.path.name != "test_known_faults.py":
        item.add_marker("slow")


def pytest_collection_modifyitems(config, items):
    tools = present_tools(config)
    simulated = {"sim"} | {STAND_INS[tool][0] for tool in tools & STAND_INS.keys()}

    def can_run(item):
        needs = {tool for mark in item.iter_markers("needs") for tool in mark.args}
        if unknown := needs.difference(TOOLS):
            raise pytest.UsageError(f"{item.nodeid} needs {sorted(unknown)}, but the tools are {TOOLS}")
        if item.get_closest_marker("on_target"):
            kind = kind_of(item.callspec.params["target"])
        else:
            kind = "cuda" if "cuda" in needs else "opencl"
        return needs <= tools and not (item.get_closest_marker("large") and kind in simulated)

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)


def refuse_skip(report, node):
    if report.skipped and not node.get_closest_marker("needs_hardware"):
        report.outcome = "failed"
        report.longrepr = f"A test may not be skipped; select it with `needs` instead.\n{report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return refuse_skip((yield), item)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return refuse_skip((yield), collector)


@pytest.fixture
def target(request):
    """Each target that was chosen with --target, as a string."""
    return request.param


@pytest.fixture
def device(target):
    return kg.device(target)
