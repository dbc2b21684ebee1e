"""Draws docs/performance.png from the stored results of train_step.py.

python benchmarks/chart.py
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt

from workloads import JAXMP, ROWS, WORK, peer_of

HERE = Path(__file__).parent
BLUE, GREY = "#0072B2", "#555555"


def pairs(results):
    """Yields each work's label, with jaxmp's row and its peer's."""
    for work in sorted(WORK):
        ours, peer = results.get(name := f"{work}: {JAXMP}"), results.get(peer_of(name))
        if ours and peer:
            yield f"{work}  ({ROWS[peer_of(name)].side.split(',')[0]})", ours, peer


def draw(axes, title, labels, ratios, texts):
    bars = axes.barh(labels, ratios, height=0.72, color=BLUE)
    for bar, text in zip(bars, texts, strict=True):
        axes.text(0.02, bar.get_center()[1], text, color="white", va="center", fontsize=8)
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(bars, fmt="%.2f", padding=3, fontweight="bold", bbox=backing)
    axes.axvline(1, color=GREY, linewidth=1, zorder=0)
    axes.set_title(title, loc="left", fontsize=10)
    axes.set(xlim=(0, 1.16 * max(1, *ratios)), ymargin=0.01)
    axes.set_xticks([1], ["The peer"])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def main():
    results = json.loads((HERE / "results/train_step.json").read_text())
    labels, *sides = zip(*pairs(results), strict=True)
    ms, gib = ([[row[x] for row in side] for side in sides] for x in ("step_ms", "peak_gib"))
    plt.rcParams["font.size"] = 9
    size = 9, 0.9 + 0.27 * len(labels)
    figure, (left, right) = plt.subplots(1, 2, figsize=size, layout="constrained", sharey=True)
    speeds = [peer / ours for ours, peer in zip(*ms, strict=True)]
    texts = [f"{ours:.0f} ms against {peer:.0f}" for ours, peer in zip(*ms, strict=True)]
    draw(left, "Speed: longer is better", labels, speeds, texts)
    shares = [ours / peer for ours, peer in zip(*gib, strict=True)]
    texts = [f"{ours:.1f} GiB against {peer:.1f}" for ours, peer in zip(*gib, strict=True)]
    draw(right, "Peak memory: shorter is better", labels, shares, texts)
    left.invert_yaxis()
    title = f"jaxmp's training step over that of a compiled peer, on one {results['device']}"
    figure.suptitle(title, fontsize=11)
    figure.savefig(HERE.parent / "docs/performance.png", dpi=110)


if __name__ == "__main__":
    main()
