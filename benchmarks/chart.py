"""Draw the figures of `benchmarks.steps`. Usage: python -m benchmarks.chart FIGURES.json CHART.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(figures, chart):
    results = [
        result for result in json.loads(Path(figures).read_text()) if result["peer"].startswith("geoopt")
    ]
    labels = [result["work"] + result["peer"].removeprefix("geoopt") for result in results]
    ratios = [result["theirs"] / result["ours"] for result in results]
    figure, axes = plt.subplots(figsize=(9, 0.8 + 0.27 * len(results)), layout="constrained")
    axes.bar_label(
        axes.barh(labels, ratios, color="#2b6cb0"), [f"{ratio:.1f}×" for ratio in ratios], padding=3
    )
    axes.set(xscale="log", xlim=(1, 1.5 * max(ratios)), ylim=(len(ratios) - 0.4, -0.6))
    axes.set_xlabel("geoopt's time for a step, over riemopt's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(chart, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
