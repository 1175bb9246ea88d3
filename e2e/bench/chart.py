"""Draws the curves of recovery.py, which come as JSON. Usage: chart.py FILE"""

import json
import sys

from matplotlib import pyplot

data = json.load(sys.stdin)
pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shoal"})
figure, axes = pyplot.subplots(figsize=(8, 3.6), layout="constrained")
for kill in data["kills"]:
    axes.axvline(kill, color="0.6", linestyle=":", linewidth=1)
    axes.text(
        kill,
        1.01,
        "one killed",
        color="0.4",
        ha="center",
        transform=axes.get_xaxis_transform(),
    )
for name, curve in data["curves"].items():
    seconds = [tick / 10 for tick in range(len(curve))]
    [line] = axes.plot(seconds, curve, linewidth=2)
    label = f" {name.replace('Trainer', 'Shoal Trainer')}: {curve[-1]:,}"
    axes.text(seconds[-1], curve[-1], label, color=line.get_color(), va="center")
axes.set(xlabel="Seconds", ylabel="Steps done")
axes.margins(0)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[1], metadata={"Date": None})
