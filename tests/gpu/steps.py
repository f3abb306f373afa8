"""The steps of `make gpu-check`, in order of worth. On the double, each is cut down to a few small cases."""

import importlib.util
import os
import re
import shutil
import sys
from importlib import metadata

from tests.gpu.kernels import KERNELS, PLANTED
from tests.gpu.step import FAILED, SKIPPED, WORKERS, last_words, read_lines, status_of, worst

ROWS = ["matmul-4096", "matmul-float16", "conv-batch", "softmax", "sum-all", "chain", "attention-batch"]
ROWS += ["attention-float16", "attention-float16-causal", "attention-decoding"]
SMALL_ROWS = [f"small-{row}" for row in ("matmul", "matmul-float16", "conv-batch", "softmax", "sum-all", "chain")]
OTHER_SUITES = ("auto", "runtime", "jit", "graph", "compiler", "properties")
SANITIZER_FOUND_ERRORS = 86


def lack_of(module):
    """Why a library cannot be used on the GPU, or nothing."""
    if not importlib.util.find_spec(module):
        return f"{module} is not installed"
    return "this build of torch has no CUDA" if module == "torch" and "+cpu" in metadata.version(module) else ""


def speed(step):
    step.pytest("The README's example", "cuda", "tests/gpu/test_readme.py", workers=1, share=0.2)
    if lack := lack_of("torch"):
        step.record("PyTorch, cuBLAS and torch.compile", SKIPPED, lack)
    peers = ["numpy"] if lack else ["torch", "torch.compile"]
    rows = [*SMALL_ROWS, "small-attention"] if step.options.double else [*ROWS, "roofline"]
    overheads = ["overhead-launch", *([] if lack else ["overhead-foreign"])]
    results = step.harness("The harness", "cuda", [*rows, *overheads], peers)
    if not lack and "cuBLAS" not in (description := results.get("contestants", {}).get("PyTorch", "cuBLAS")):
        step.record("PyTorch, cuBLAS and torch.compile", FAILED, f"PyTorch did not find the GPU: {description}")


def conformance(step):
    suites = ["tests/conformance", "tests/ops", "--operators-on=cuda"]
    others = [*(f"tests/{suite}" for suite in OTHER_SUITES), "-m", "on_target"]
    # The whole of both is collected all the same, which shows that nothing that they import is missing.
    few = ["-k", "test_thread_reductions or test_known_answers or test_ndarray"] if step.options.double else []
    step.pytest("The conformance suite and the operators", "cuda", *suites, *few, share=0.7)
    step.pytest("Automatic schedules, the runtime and models", "cuda", *others, *few)


def libraries(step):
    tools = []
    for module, tool in (("torch", "cuda-torch"), ("cupy", "cupy")):
        if lack := "the double cannot run it, so a stand-in does" if step.options.double else lack_of(module):
            step.record(module, SKIPPED, lack)
        else:
            tools.append(f"--with={tool}")
    if tools or step.options.double:
        files = "tests/gpu/test_streams.py", "tests/gpu/test_training.py"
        step.pytest("Side streams, backward passes and graphs", "cuda", *files, *tools, workers=min(WORKERS, 6))


def sanitizer(step):
    # The tool would not see an access that strayed within a block of the pool.
    step.environment = step.environment | {"KERNELGEN_MEMORY_POOL": "0"}
    kernels = [sys.executable, "-m", "tests.gpu.kernels"]
    folders = [step.environment["PATH"], os.path.join(step.environment.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    if not (program := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))):
        step.record("compute-sanitizer", SKIPPED, "it is not installed")
        names = [name for name in KERNELS if not (step.options.double and name.endswith("large"))]
        step.record_job("The same kernels, unwatched", *step.run_all([[*kernels, *names]]))
        return

    def watched(tool, name):
        # A call of the driver may fail on purpose, as when it is asked whose a pointer is.
        options = "--report-api-errors=no", f"--error-exitcode={SANITIZER_FOUND_ERRORS}", "--print-limit=10"
        return [program, f"--tool={tool}", *options, f"--max-connections={4 * WORKERS}", *kernels, name]

    tools = []
    for tool, job in zip(PLANTED, step.run_all([watched(tool, tool) for tool in PLANTED], share=0.4), strict=True):
        # It names the kernel of each fault. A machine that refuses the tool gets errors that name none.
        if re.search(r"^=====.*\bplanted\b", job.output, re.MULTILINE):
            tools.append(tool)
        elif job.code is None:
            step.record_job(tool, job)
        else:
            step.record(tool, SKIPPED, f"It does not work here: it missed a planted fault.\n{last_words(job)}")
    pairs = [(tool, name) for name in KERNELS for tool in tools]
    jobs = dict(zip(pairs, step.run_all([watched(*pair) for pair in pairs]), strict=True))
    for tool in tools:
        own = {name: jobs[tool, name] for name in KERNELS}
        statuses = {name: status_of(job) for name, job in own.items()}
        reasons = [f"{name}: {last_words(job)}" for name, job in own.items() if job.code != 0]
        step.record(tool, worst(statuses.values()), "\n".join(reasons), kernels=statuses)


def driver_settings(step):
    """A container is given NVIDIA's libraries, but often not the files by which the loaders find them."""
    given, kit, vendors = step.environment, step.options.kit, step.new_file().parent
    (vendors / "nvidia.icd").write_text("libnvidia-opencl.so.1\n")

    def extended(name, usual, *more):
        return {name: os.pathsep.join(filter(None, [given.get(name, usual), *map(str, more)]))}

    return {
        **({} if step.options.double else {"OCL_ICD_VENDORS": given.get("OCL_ICD_VENDORS", f"{vendors}/")}),
        **extended("XDG_DATA_DIRS", "/usr/local/share:/usr/share", "/usr/local/nvidia/share"),
        **extended(
            "__EGL_VENDOR_LIBRARY_DIRS",
            "/etc/glvnd/egl_vendor.d:/usr/share/glvnd/egl_vendor.d",
            "/usr/local/nvidia/share/glvnd/egl_vendor.d",
        ),
        **extended("LD_LIBRARY_PATH", "", kit / "lib"),
        "PATH": os.pathsep.join([str(kit / "bin"), given["PATH"]]),
    }


def drivers(step):
    settings, present, is_small = driver_settings(step), [], step.options.double
    for target in ("opencl", "vulkan"):
        found = step.probe(target, share=0.2, environment=settings)
        if "broken" in found:
            step.record(f"{target}: a first kernel", FAILED, found["broken"])
        elif "absent" in found or not (found["is_gpu"] or is_small):
            step.record(target, SKIPPED, found.get("absent") or f"its only device is {found['name']}, which is no GPU")
        else:
            present.append(target)
    rows = ["small-softmax"] if is_small else ["matmul-2048", "softmax", "sum-all", "chain"]
    for done, target in enumerate(present):
        left, few = len(present) - done, ["-k", "tail_guard"] if is_small else []
        step.harness(f"{target}: the harness", target, rows, [], rounds=3, share=0.3 / left, environment=settings)
        tests = "tests/conformance", "-m", "on_target", *few
        step.pytest(f"{target}: the conformance suite", target, *tests, share=1 / left, environment=settings)


def sweep(step):
    file = step.options.report / "tiles.jsonl"
    few = ["small-matmul-float16", "small-conv-batch", "small-chain", "--most=3"] if step.options.double else []
    # The rest is for candidates that have started by then.
    seconds = max(step.seconds_left - 10, step.seconds_left / 2)
    job = step.python("benchmarks.sweep", *few, f"--seconds={seconds:.0f}", f"--output={file}")
    timed = sum("seconds" in line for line in read_lines(file))
    step.record_job(f"{timed} candidates, in {file.name}", job, candidates=timed, tables=job.output)


# Each one's share of the time. What it leaves over goes to those after it.
STEPS = {speed: 40, conformance: 22, libraries: 11, sanitizer: 8, drivers: 12, sweep: 7}
