"""The tests that need more than some devices have. There, and only there, a refusal that names the lack is a pass."""

import pytest

import kernelgen as kg

SHADERS = ("vulkan", "opengl")
# Part of the test's name, the kinds that may refuse it, and words of the refusal, which the docs must list.
REFUSALS = [
    ("beyond_32_bit_offsets", SHADERS, "The largest buffer that its shaders can use"),
    ("test_atomics_lose_no_update", ("opengl", "metal"), "uses atomic operations on"),
    ("float64", ("metal",), "uses float64"),
]


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    try:
        return (yield)
    except (kg.CompileError, kg.DeviceError, kg.ScheduleError, kg.ArgumentError) as error:
        kind = str(pyfuncitem.funcargs.get("target")).split()[0]
        for test, kinds, words in REFUSALS:
            if test in pyfuncitem.name and kind in kinds and words in str(error):
                pyfuncitem.user_properties.append(("refused", words))
                return True
        raise


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        if words := dict(report.user_properties).get("refused"):
            terminalreporter.write_line(f"refused, as documented: {report.nodeid}: {words}")
