"""Draws KL against size. Arguments: the SVG, its title and the peer's types. The lines come as JSON."""

import json
import sys

from matplotlib import pyplot, rcParams
from texts import KINDS

path, title, *names = sys.argv[1:]
rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kl"})
lines = json.load(sys.stdin)
figure, charts = pyplot.subplots(1, len(KINDS), figsize=(11, 3.6), sharey=True, layout="constrained")
for chart, kind in zip(charts, KINDS, strict=True):
    for label, points in lines.items():
        chart.semilogy(
            [one["bytes"] / 1e6 for one in points], [one[kind] for one in points], "o-", label=label
        )
    for name, one in zip(names, next(iter(lines.values())), strict=True):
        chart.annotate(
            name, (one["bytes"] / 1e6, one[kind]), xytext=(4, 4), textcoords="offset points", size=7
        )
    chart.set(title=kind, xlabel="MB")
    chart.grid(alpha=0.3)
charts[0].set_ylabel("mean KL, nats")
charts[0].legend()
figure.suptitle(title)
figure.savefig(path, metadata={"Date": None, "Creator": None})
