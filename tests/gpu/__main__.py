"""The command line of `make gpu-check`. It installs nothing, and only its children touch the device."""

import argparse
import json
import os
import platform
import shutil
import signal
import sys
import tempfile
import time
import traceback
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from benchmarks.results import replacing
from tests.gpu.jobs import ROOT
from tests.gpu.step import FAILED, OUT_OF_TIME, SKIPPED, Step, worst
from tests.gpu.steps import STEPS

FORMAT = 1
BY_NAME = {function.__name__: function for function in STEPS}
PACKAGES = ("numpy", "pycuda", "pyopencl", "vulkan", "cuda-bindings", "nvidia-cuda-nvrtc", "torch", "triton", "cupy")


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.gpu", description="Check and time kernelgen on an NVIDIA GPU.")
    add = parser.add_argument
    add("steps", nargs="*", help=f"some of {', '.join(BY_NAME)}; default: all")
    add("--kit", type=Path, default=ROOT / "build/gpu-kit", help="what make gpu-kit made; default: build/gpu-kit")
    add("--report", type=Path, default=ROOT / "build/gpu-check", help="a folder; default: build/gpu-check")
    add("--seconds", type=float, default=450, help="for the chosen steps together; default: %(default)s")
    add("--double", action="store_true", help="rehearse with small cases, on the driver's double")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.steps if name not in BY_NAME]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(BY_NAME)}")
    if not 0 < options.seconds < float("inf"):
        parser.error("--seconds must be a number above 0")
    options.kit, options.report = options.kit.resolve(), options.report.resolve()
    return options


def open_kit(kit):
    """Gives its description. Without a kit, the machine's own pycuda is used."""
    if not (kit / "kit.json").exists():
        print(f"There is no kit in {kit}, so this uses only what is installed. make gpu-kit makes one.")
        return None
    made_for = json.loads((kit / "kit.json").read_text())
    here = {"python": "{}.{}".format(*sys.version_info), "processor": platform.machine()}
    if not here.items() <= made_for.items():
        sys.exit(
            f"error: the kit is for Python {made_for['python']} on {made_for['processor']}, and this is Python "
            f"{here['python']} on {here['processor']}. Run make gpu-check with another PYTHON, or make gpu-kit with "
            "another KIT_PYTHON."
        )
    sys.path.insert(0, str(kit / "site"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(kit / "site"), os.environ.get("PYTHONPATH")]))
    return made_for


def environment_in(work, is_double):
    settings = {"TMPDIR": str(work), "KERNELGEN_CACHE_DIR": str(work / "cache"), "PYTHONUNBUFFERED": "1"}
    settings["PYTHONDONTWRITEBYTECODE"] = ""
    if is_double:
        from tests.backends.cuda_double.build import build_driver
        from tests.backends.fibers.build import environment

        build_driver(work)
        settings |= environment(work, "cuda_double")
    return os.environ | settings


def describe_machine(step):
    installed = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions()}
    machine = {"system": platform.platform(), "python": platform.python_version(), "cores": os.cpu_count()}
    machine["packages"] = {name: installed[name] for name in sorted(installed) if name.startswith(PACKAGES)}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
        machine["nvidia_smi"] = step.run_all([query], share=0.3)[0].output.strip()
    return machine | {"device": step.probe("cuda")}


def earlier_steps(path, report):
    """Steps that were run alone add up to one report, if they ran on the same machine."""
    try:
        earlier = json.loads(path.read_bytes())
        return dict(earlier["steps"]) if all(earlier[key] == report[key] for key in report) else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def run_step(name, options, environment, seconds):
    print(f"\n{name}, with up to {seconds:.0f} s", flush=True)
    entry = {"date": datetime.now(UTC).isoformat(timespec="seconds"), "limit": round(seconds), "log": f"{name}.log"}
    start, step = time.monotonic(), Step(options, environment, options.report / entry["log"], seconds)
    try:
        BY_NAME[name](step)
    except Exception:  # the steps after it must still run
        step.record("The step itself", FAILED, traceback.format_exc())
    status = worst(part["status"] for part in step.parts)
    return {"status": status, "seconds": round(time.monotonic() - start, 1), **entry, "parts": step.parts}


def check(options, work):
    path = options.report / "report.json"
    report = {"format": FORMAT, "is_double": options.double, "kit": open_kit(options.kit)}
    environment, end = environment_in(work, options.double), time.monotonic() + options.seconds
    report["machine"] = describe_machine(Step(options, environment, work / "machine.log", options.seconds / 4))
    chosen = [name for name in BY_NAME if name in options.steps or not options.steps]
    steps = report["steps"] = earlier_steps(path, report) | {name: {"status": "not run"} for name in chosen}

    def save():
        with replacing(path) as unfinished:
            unfinished.write_text(json.dumps(report, indent=1) + "\n")

    save()
    if "name" not in (device := report["machine"]["device"]):
        sys.exit(f"error: no kernel runs on CUDA, so no step can. {device.get('absent') or device['broken']}")
    print(f"{device['name']}, through {'the double' if options.double else 'its driver'}")
    for position, name in enumerate(chosen):
        shares = [STEPS[BY_NAME[each]] for each in chosen[position:]]
        steps[name] = run_step(name, options, environment, max(end - time.monotonic(), 0) * shares[0] / sum(shares))
        save()

    print()
    for name in chosen:
        step = steps[name]
        skipped = ", ".join(part["name"] for part in step["parts"] if part["status"] == SKIPPED)
        print(f"{name:12} {step['status']:12} {step['seconds']:4.0f} s", skipped and f" Skipped: {skipped}")
    print(f"The report is {path}.")
    return any(steps[name]["status"] in (FAILED, OUT_OF_TIME) for name in chosen)


def main():
    options = parse_options()
    # So that the commands of the step in hand are ended too.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as work:
        sys.exit(int(check(options, Path(work))))


if __name__ == "__main__":
    main()
