"""The fuzzer's schedules, for tests of their traces."""

import random
import warnings

import kernelgen as kg
from tests.properties.arbitrary import apply_primitives
from tests.properties.choices import Choices
from tests.properties.definitions import Definition
from tests.properties.legal import LegalSchedule
from tests.properties.script import Script, listed


def random_schedule(seed):
    """A schedule and its arguments. Those of odd seeds have had arbitrary primitives too, many of them refused."""
    script = Script()
    definition = Definition(script, Choices(random.Random(seed)))
    with warnings.catch_warnings(action="ignore"):
        LegalSchedule(definition)
        if seed % 2:
            apply_primitives(definition, most=10)
    return script["s"], script[listed(definition.args)]


def loops(schedule, args):
    """The lowered program, or the fact that there is none."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return str(kg.lower(schedule, args))
        except kg.ScheduleError:
            return "refused"
