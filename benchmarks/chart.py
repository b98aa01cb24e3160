"""The chart of benchmarks/sft.py's main table."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

_COLOURS = {"TRL, 2 processes": "#9aa6b8", "tokenizers 1.0": "#4a7fd6", "arrowfeed": "#1f9d68", "floor": "#e08a2e"}


def draw(rows: dict[str, dict[str, Any]], file: str) -> None:
    figure = Figure(figsize=(8, 0.8 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    for position, (contestant, colour) in enumerate(_COLOURS.items()):
        seconds = [row.get(contestant) or np.nan for row in rows.values()]
        bars = axes.barh(np.arange(len(rows)) + 0.21 * position, seconds, 0.19, color=colour, label=contestant)
        axes.bar_label(bars, fmt="%.3g s", padding=3, fontsize=8)
    axes.set_yticks(np.arange(len(rows)) + 0.3, list(rows))
    axes.set(xscale="log", xlabel="seconds from an empty cache (log scale)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
