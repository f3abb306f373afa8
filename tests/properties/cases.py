"""Makes one case, runs it, and judges the result."""

import traceback
import warnings
from typing import NamedTuple

import kernelgen as kg
from tests.properties.arbitrary import apply_primitives
from tests.properties.cost import count_steps
from tests.properties.definitions import Definition
from tests.properties.legal import LegalSchedule
from tests.properties.script import Script, listed

RIGHT, REFUSED, TOO_LONG = "right", "refused", "too long to run"
LACKING = "beyond the device"
WRONG, CRASHED, REFUSED_THOUGH_LEGAL = FAILURES = "wrong", "crashed", "refused though legal"

# What a device with shaders may lack, whatever the schedule.
_LACKS = ("which the target does not have", "but the target can pass only", "cut this kernel's loops short")
_MOST_STEPS, _MOST_SIMULATED_STEPS = 1_000_000, 15_000


class Result(NamedTuple):
    verdict: str
    symptom: str
    script: str

    def __str__(self):
        """A script that fails in the same way."""
        return "".join(f"# {line}\n" for line in f"{self.verdict}: {self.symptom}".splitlines()) + self.script


def run_case(choices, target, is_legal, before_running=lambda script: None):
    script = Script()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kg.errors.KernelgenWarning)
        try:
            definition = _write(script, choices, is_legal)
            lowering = f"args = {listed(definition.args)}\nlowered = kg.lower(s, args)"
            twins = ", ".join(f"{extern}: {twin}" for extern, twin in definition.twins.items())
            check = f'kg.testing.verify(lowered, args, "{target}", sizes={definition.sizes}, twins={{{twins}}})'
            before_running(f"{script}{lowering}\n{check}\n")
            script.run(lowering)
            most = _MOST_SIMULATED_STEPS if target == "sim" else _MOST_STEPS
            if count_steps(script["lowered"], definition.sizes) > most:
                return Result(TOO_LONG, "", str(script))
            script.run(check)
        except Exception as error:
            return Result(_verdict(error, is_legal), _symptom(error), str(script))
    return Result(RIGHT, "", str(script))


def _write(script, choices, is_legal):
    definition = Definition(script, choices)
    choices.about("kind")
    # Schedules that are nearly legal find the rules that are too lax.
    is_scheduled = is_legal or choices.one_in(2)
    if is_scheduled:
        LegalSchedule(definition)
    if not is_legal:
        apply_primitives(definition, most=4 if is_scheduled else 14)
    return definition


def _verdict(error, is_legal):
    if isinstance(error, kg.CompileError | kg.DeviceError) and any(words in str(error) for words in _LACKS):
        return LACKING
    # A limit on a symbolic extent can be checked only at the call.
    exceeds_limit = isinstance(error, kg.ArgumentError) and "the target's limit" in str(error)
    if exceeds_limit or isinstance(error, kg.ScheduleError):
        return REFUSED_THOUGH_LEGAL if is_legal else REFUSED
    is_mismatch = isinstance(error, AssertionError) and "its definition gives" in str(error)
    return WRONG if is_mismatch or isinstance(error, kg.SimulationError) else CRASHED


def _symptom(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}\n{str(error)[:1500]}"
