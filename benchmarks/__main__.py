"""The command line."""

import argparse
import ctypes
import os
import platform
import sys
from pathlib import Path

# OpenBLAS; OpenMP and MKL, under PyTorch; PoCL up to version 3, and from version 4; Halide; Numba.
THREAD_COUNTS = (
    "OPENBLAS_NUM_THREADS",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "POCL_MAX_PTHREAD_COUNT",
    "POCL_CPU_MAX_CU_COUNT",
    "HL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
# These keep OpenBLAS from choosing its best kernels.
HANDICAPS = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
PEERS = ("numpy", "torch", "torch.compile", "numba", "onnxruntime", "openvino", "halide", "tinygrad")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def peer_names(text: str) -> list[str]:
    names = [name.strip().lower().replace("pytorch", "torch") for name in text.split(",") if name.strip()]
    if unknown := [name for name in names if name not in PEERS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(PEERS)}")
    return list(dict.fromkeys(names))


def parse_options() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time kernelgen beside its peers.")
    add = parser.add_argument
    add("words", nargs="*", help="run only the rows that have these names, or else whose names contain them")
    add("--target", default="opencl", help="default: %(default)s")
    add("--peers", type=peer_names, help=f"some of {','.join(PEERS)}; default: those installed")
    add("--threads", type=positive, default=cores, help="CPU threads for all; default: %(default)s")
    add("--rounds", type=positive, default=15, help="samples for each median; default: %(default)s")
    add("--tune", type=positive, metavar="SECONDS", help="add a column that is tuned for this long a row")
    add("--full", action="store_true", help="measure first calls and the roofline too, as a run of every row does")
    add("--json", type=Path, default=Path("build/benchmarks.json"), help="default: %(default)s")
    add("--add", action="store_true", help="keep the rows that the JSON file has from earlier runs")
    add("--redraw", action="store_true", help="measure nothing, and report what the JSON file has")
    add("--plot", type=Path, help="draw the roofline in this SVG file")
    return parser.parse_intermixed_args()


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, so a peer that allocates would pay for new pages in every call."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX, in malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)


def main() -> None:
    options = parse_options()
    os.environ.update(dict.fromkeys(THREAD_COUNTS, str(options.threads)))
    for name in HANDICAPS:
        os.environ.pop(name, None)
    keep_freed_memory()

    # Only now, because the libraries read the environment as they load.
    from benchmarks.run import run
    from benchmarks.workload import BenchmarkError
    from kernelgen import KernelgenError

    try:
        run(options)
    except (BenchmarkError, KernelgenError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
