"""Plots the metrics of runs with Matplotlib."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxmp.metrics import jsonl
from jaxmp.metrics.jsonl import Row
from jaxmp.utils.unprintable import escaped

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_LINEAR_RATIO = 100  # Losses that span more than this ratio get a log scale.
_TITLES = {
    "loss": "Loss (dots: validation)",
    "grad_norm": "Gradient norm",
    "loss_scale": "Loss scale (crosses: skipped steps)",
    "tokens_per_second": "Throughput, tokens per second",
}
_MOST_CORPORA_NAMED = 12
_CORPORA = {jsonl.CORPUS_LOSS: "Validation loss of each corpus"}
_OPTIONAL_TITLES = {  # Each gets a panel if a run has it.
    "learning_rate": "Learning rate",
    "global_batch": "Global batch",
    "val_accuracy": "Validation accuracy",
    "val_macro_f1": "Validation macro F1",
    "val_perplexity": "Validation perplexity",
    "val_bits_per_byte": "Validation bits a byte",
}


def read_runs(paths: Sequence[Path]) -> dict[str, list[Row]]:
    runs = {}
    for path in paths:
        file = path / jsonl.NAME if path.is_dir() else path
        if not file.is_file():
            raise FileNotFoundError(f"There is no {file}. Give the --out folder of a run.")
        rows, bad_lines = jsonl.scan(file)
        if not rows and (bad_lines or file.name != jsonl.NAME):
            raise ValueError(
                f'{file} is not the metrics of a run: no line is a JSON object with a "step". '
                f"Give the --out folder of a run, or the {jsonl.NAME} that it wrote."
            )
        if not rows:
            raise ValueError(f"{file} holds no step yet. Draw it once the run has begun.")
        jsonl.warn_of_bad_lines(file, bad_lines)
        runs[str(path)] = rows
    return runs


def draw(runs: Mapping[str, list[Row]], smooth: int | None = None) -> "Figure":
    """Returns a panel per metric, with a line per run that is averaged over `smooth` steps."""
    from matplotlib.figure import Figure  # Unlike pyplot, this needs no display.

    smooth = smooth or max(max(map(len, runs.values())) // 100, 1)
    names = {name for rows in runs.values() for row in rows for name in row}
    titles = _TITLES | {name: title for name, title in _OPTIONAL_TITLES.items() if name in names}
    corpora = sorted(name for name in names if name.startswith(jsonl.CORPUS_LOSS))
    titles |= _CORPORA if corpora else {}
    height = -(-len(titles) // 2)
    figure = Figure(figsize=(11, 3.5 * height), layout="constrained")
    grid = figure.subplots(height, 2, sharex=True).ravel()
    panels = dict(zip(titles, grid, strict=False))
    for unused in grid[len(titles) :]:
        unused.remove()
    for number, rows in enumerate(runs.values()):
        steps, color = _column(rows, "step"), f"C{number}"
        for name, panel in panels.items():
            values = _column(rows, name)
            if name in _CORPORA:
                _draw_corpora(panel, rows, corpora, color)
                continue
            if name in _OPTIONAL_TITLES:
                known, marker = np.isfinite(values), "o" if name.startswith("val_") else ""
                panel.plot(steps[known], values[known], color=color, marker=marker)
                continue
            if smooth > 1 and name != "loss_scale":
                panel.plot(steps, values, color=color, alpha=0.2, linewidth=0.6)
                values = _moving_mean(values, smooth)
            panel.plot(steps, values, color=color, marker="." if len(rows) == 1 else "")
        val_loss, skipped = _column(rows, "val_loss"), _column(rows, "skipped") > 0
        known = np.isfinite(val_loss)
        panels["loss"].scatter(steps[known], val_loss[known], 20, color, edgecolors="k", zorder=3)
        scales = _column(rows, "loss_scale")[skipped]
        panels["loss_scale"].scatter(steps[skipped], scales, 30, color, marker="x")
    for name, panel in panels.items():
        panel.set_title(titles[name], loc="left")
        panel.grid(alpha=0.3)
    for name, base in (("grad_norm", 10), ("loss_scale", 2)):
        if any((_column(rows, name) > 0).any() for rows in runs.values()):
            panels[name].set_yscale("log", base=base)
    losses = np.concatenate([_column(x, n) for x in runs.values() for n in ("loss", "val_loss")])
    losses = losses[np.isfinite(losses) & (losses > 0)]
    if losses.size and losses.max() > _MAX_LINEAR_RATIO * losses.min():
        panels["loss"].set_yscale("log")
    panels["tokens_per_second"].set_ylim(bottom=0)
    x_label = f"step (lines: means over {smooth} steps)" if smooth > 1 else "step"
    figure.supxlabel(x_label, fontsize=10)
    # The names are set afterwards, because older Matplotlibs drop one that starts with "_".
    lines, blanks = panels["loss_scale"].lines, ["run" for _ in runs]
    legend = figure.legend(lines, blanks, loc="outside upper left", ncols=3, frameon=False)
    for label, name in zip(legend.get_texts(), runs, strict=True):
        label.set(text=escaped(name), parse_math=False, usetex=False)
    return figure


def _draw_corpora(panel: "Axes", rows: list[Row], names: list[str], color: str) -> None:
    """Draws a run's line for each corpus, and writes the corpus's name at its end."""
    validated = [row for row in rows if "val_loss" in row]
    for name in names:
        steps, values = _column(validated, "step"), _column(validated, name)
        if (known := np.isfinite(values)).any():
            panel.plot(steps[known], values[known], color=color, marker=".")
        if known.any() and len(names) <= _MOST_CORPORA_NAMED:
            end, label = (steps[known][-1], values[known][-1]), name.removeprefix(jsonl.CORPUS_LOSS)
            panel.annotate(escaped(label), end, ha="right", va="bottom", parse_math=False)


def _column(rows: list[Row], name: str) -> np.ndarray:
    """Returns one metric, with NaN where it is null or absent, which leaves a gap in its line."""
    values = (row.get(name) for row in rows)
    return np.array([x if isinstance(x, int | float) else np.nan for x in values], float)


def _moving_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Returns the mean of the finite values among the last `window`, at each finite value."""
    known = np.isfinite(values)
    sums, counts = (_moving_sum(x, window) for x in (np.where(known, values, 0), known))
    return np.where(known, sums / np.maximum(counts, 1), np.nan)


def _moving_sum(values: np.ndarray, window: int) -> np.ndarray:
    """Returns the sums of the last `window` values, each as one block's tail plus the next's head.

    Differences of one running sum would be simpler, but one huge loss would swamp all later ones.
    """
    window = min(window, len(values))
    blocks = np.pad(values, (0, -len(values) % window)).reshape(-1, window)
    sums = blocks.cumsum(axis=1)
    sums[1:, :-1] += blocks[:-1, :0:-1].cumsum(axis=1)[:, ::-1]
    return sums.ravel()[: len(values)]
