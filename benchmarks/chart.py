"""Draws docs/performance.png from the stored results of train_step.py.

python benchmarks/chart.py
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
SIDES = {"jaxmp": "#0072B2", "torch.compile": "#D55E00", "plain JAX + Optax": "#888888"}
MEASURES = {"step_ms": "ms a step", "peak_gib": "peak GiB"}
PRESETS = {"gpt2-124m": "32 x 1024", "gpt-1.3b": "8 x 1024"}


def main():
    results = json.loads((HERE / "results/train_step.json").read_text())
    figure, grid = plt.subplots(2, 2, figsize=(8, 3.4), layout="constrained", sharey=True)
    for row, (preset, batch) in zip(grid, PRESETS.items(), strict=True):
        for axes, (measure, unit) in zip(row, MEASURES.items(), strict=True):
            values = [results[f"{preset}: {side}"][measure] for side in SIDES]
            bars = axes.barh(list(SIDES), values, color=list(SIDES.values()))
            axes.bar_label(bars, fmt="%.1f", padding=3)
            axes.set_title(f"{preset}, {batch}: {unit}", loc="left", fontsize=10)
            axes.set(xticks=[], xlim=(0, 1.15 * max(values)))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    grid[0, 0].invert_yaxis()
    figure.suptitle(f"A training step on one {results['device']}. Shorter is better.", fontsize=11)
    figure.savefig(HERE.parent / "docs/performance.png", dpi=110)


if __name__ == "__main__":
    main()
