"""A pytest plugin for a real device, under pytest-xdist. It records outcomes as they come, and contains faults.

An illegal access ruins a process's context for good, so a worker that has met one ends, and xdist starts another.
"""

import faulthandler
import importlib
import json
import os
import sys

import pytest

import kernelgen as kg


def pytest_addoption(parser):
    parser.addoption("--outcomes", required=True, help="append a line of JSON for each outcome to this file")
    parser.addoption("--patience", type=float, default=60, help="end a worker whose test takes more seconds than this")
    parser.addoption("--operators-on", help="run all of tests/ops on this target, and of the rest only on_target")


def pytest_configure(config):
    if target := config.getoption("operators_on"):
        importlib.import_module("tests.ops.checking").DEFAULT_TARGET = target
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(Containment(config) if is_worker else Recorder(config.getoption("outcomes")))


def pytest_collection_modifyitems(config, items):
    if config.getoption("operators_on"):
        items[:] = [item for item in items if item.get_closest_marker("on_target") or item.path.parent.name == "ops"]


class Recorder:
    def __init__(self, path):
        self.path = path

    def write(self, **fields):
        with open(self.path, "a", encoding="utf-8") as file:
            print(json.dumps(fields), file=file)

    def pytest_xdist_node_collection_finished(self, ids):
        self.write(collected=len(ids))

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.write(test=report.nodeid, failure=report.longreprtext[-2000:])
        elif report.when == "call":
            self.write(test=report.nodeid, failure=None)


class Containment:
    def __init__(self, config):
        self.patience, self.has_failed = config.getoption("patience"), False
        self.stderr = os.dup(sys.__stderr__.fileno())

    def pytest_runtest_logreport(self, report):
        self.has_failed |= report.failed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        # Its thread needs no lock, so it also ends a wait for a kernel that never finishes.
        faulthandler.dump_traceback_later(self.patience, exit=True, file=self.stderr)
        self.has_failed = False
        result = yield
        # A capture that fails half way leaves PyTorch's allocator and streams in that state.
        if (self.has_failed and item.get_closest_marker("needs")) or not is_usable(item.config.getoption("target")):
            os._exit(1)
        faulthandler.cancel_dump_traceback_later()
        return result


def is_usable(targets):
    try:
        for target in targets:
            kg.device(target).sync()
    except kg.ArgumentError:  # an index out of range, which the test did not wait to hear of
        pass
    except kg.DeviceError as error:
        print(f"The device is no longer usable: {error}", file=sys.__stderr__, flush=True)
        return False
    return True
