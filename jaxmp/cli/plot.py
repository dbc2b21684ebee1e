"""Implements `jaxmp plot`."""

from pathlib import Path
from typing import Annotated

import tyro

from jaxmp.metrics import plot
from jaxmp.utils import atomic_io, extras
from jaxmp.utils.paths import local_path
from jaxmp.utils.ranges import Range
from jaxmp.utils.unprintable import printable


def command(
    runs: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="RUN [RUN ...]")],
    /,
    out: Path | None = None,
    smooth: int | None = None,
) -> None:
    """Plots the loss, gradient norm, loss scale and throughput of runs, finished or not.

    Args:
        runs: The runs' folders, or their metrics.jsonl files.
        out: A .png, .svg or .pdf file. By default plot.png, in the folder of a single run.
        smooth: Window of the moving average, in steps. By default 1% of the longest run.
    """
    if not runs:
        raise ValueError("There is nothing to draw. Give the folder of a run.")
    if smooth is not None:
        Range(at_least=1).check("--smooth", smooth)
    runs, out = tuple(map(local_path, runs)), out and local_path(out)
    out = out or (runs[0] if len(runs) == 1 and runs[0].is_dir() else Path()) / "plot.png"
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--out {out} has an unsupported format. End it in .png, .svg or .pdf.")
    extras.require("matplotlib", "plot")
    figure = plot.draw(plot.read_runs(runs), smooth)
    with atomic_io.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=120)
    print(printable(f"Wrote {out}"))
