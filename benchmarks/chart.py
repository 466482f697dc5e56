"""Draw the README's chart: python -m benchmarks.chart benchmark-results.json docs/speed.svg."""

import json
import pathlib
import sys

import matplotlib
from matplotlib.figure import Figure

from benchmarks.workloads import WORKLOADS

LABELS = {
    "tiny": "16,384 MDPs of 16 states",
    "small": "1,024 MDPs of 64 states",
    "lakes": "1,024 lakes of 8×8",
    "medium": "32 dense MDPs of 256 states",
    "big": "One dense MDP of 2,000 states",
    "garnet": "One sparse MDP of 100,000 states",
    "grid": "A grid of 200×200",
    "queue": "A queue of 10,000 states",
    "inventory": "An inventory of 14,641 states",
}

if __name__ == "__main__":
    results = json.loads(pathlib.Path(sys.argv[1]).read_text())["workloads"]
    rows = [results[name] for name in WORKLOADS]
    figure = Figure((8, 3.2), layout="constrained")
    ax = figure.subplots()
    bars = ax.barh(
        [LABELS[name] for name in WORKLOADS], [row["speedup"] - 1 for row in rows], left=1
    )
    notes = [
        f"{x['speedup']:.1f}× {x['peer']['name']} ({x['ours']['solve_ms']:.0f} ms)" for x in rows
    ]
    ax.bar_label(bars, notes, padding=3, fontsize=8)
    ax.set(xscale="log", xlim=(1, 2500), xlabel="Speed-up over the fastest peer (and our time)")
    ax.set_xticks([1, 3, 10, 30, 100, 300], ["1×", "3×", "10×", "30×", "100×", "300×"])
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxmdp"}):
        figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})
