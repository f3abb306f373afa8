"""Draws the rows under the machine's roofline."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import numpy as np

from benchmarks.report import show_bytes
from benchmarks.results import OWN, Results, replacing
from benchmarks.workload import BenchmarkError

BLUE, ORANGE, GREY = "#1f6fb4", "#d9730d", "#555555"


def plot(results: Results, path: Path) -> None:
    """On the left, the classic plot. On the right, each row's share of the limit for data of its own size."""
    roofline = results.roofline
    if roofline is None:
        raise BenchmarkError("a plot needs the roofline. Measure it with `roofline --add`")
    shares = {name: share for name, row in results.workloads.items() if (share := roofline.share(row))}
    rows = [results.workloads[name] for name in shares if results.workloads[name].kind != "scheduled"]
    if not rows:
        raise BenchmarkError("a plot needs a row that was measured, and not scheduled by hand")
    if not importlib.util.find_spec("matplotlib"):
        raise BenchmarkError("a plot needs matplotlib, from the extra `plot`")
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, max(4.5, 1.2 + 0.17 * len(rows))), layout="constrained")
    figure.suptitle(f"kernelgen: {results.contestants[OWN]}")
    roof, bars = figure.subplots(1, 2, width_ratios=(2, 1))

    placed = [(number, row) for number, row in enumerate(rows, 1) if row.operations and row.dtype == "float32"]
    intensities = np.geomspace(0.1, 1000, 200)
    cached = max(roofline.bandwidths, key=lambda one: one.read)
    for level, style in ((roofline.bandwidths[-1], "-"), (cached, ":")):
        rate = max(level.read, level.copy)
        label = f"{rate / 1e9:.0f} GB/s over {show_bytes(level.footprint)}, up to {roofline.peak / 1e9:.0f} GFLOP/s"
        roof.loglog(intensities, np.minimum(intensities * rate, roofline.peak) / 1e9, style, color=GREY, label=label)
    for position, (number, row) in enumerate(placed):
        intensity, own = row.operations / row.bytes, row.operations / row.timings[OWN].median / 1e9
        roof.plot(intensity, own, "o", color=BLUE, markersize=5, label=None if position else OWN)
        roof.annotate(str(number), (intensity, own), xytext=(4, -3), textcoords="offset points", fontsize=7)
        if speedup := row.speedup():
            peer = None if position else "The faster of NumPy and PyTorch"
            roof.plot(intensity, own / speedup, "x", color=ORANGE, markersize=5, label=peer)
            roof.vlines(intensity, own, own / speedup, color=ORANGE, linewidth=0.5)
    roof.set(xlabel="Operations per byte of inputs and output", ylabel="GFLOP/s")
    roof.legend(loc="lower right", frameon=False)

    names = [f"{number}. {row.name}" for number, row in enumerate(rows, 1)]
    bars.bar_label(bars.barh(names, [100 * shares[row.name] for row in rows], color=BLUE), fmt=" %.0f", fontsize=8)
    bars.axvline(100, color=GREY, linewidth=1)
    bars.set(xlabel="Share of the roofline, %", ylim=(len(rows) - 0.4, -0.6))
    bars.tick_params(axis="y", labelsize=8)
    for axes in (roof, bars):
        axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same results give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OWN}), replacing(path) as unfinished:
        figure.savefig(unfinished, format="svg", metadata={"Date": None, "Creator": None})
