"""`jaxmp plot`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import tyro

from jaxmp.metrics import plot
from jaxmp.utils import atomic_io, extras
from jaxmp.utils.paths import local_path
from jaxmp.utils.unprintable import printable

_SUFFIXES = (".png", ".svg", ".pdf")


def _plot(
    runs: Annotated[tuple[Path, ...], tyro.conf.arg(metavar="RUN [RUN ...]")],
    /,
    out: Path | None = None,
    smooth: int | None = None,
) -> None:
    """Draws the loss, gradient norm, loss scale and throughput of runs, finished or not.

    Args:
        runs: Their folders, or their metrics.jsonl files.
        out: A .png, .svg or .pdf file. By default plot.png: of one run, in its folder.
        smooth: The steps in the moving mean. By default a hundredth of the longest run.
    """
    if not runs:
        raise ValueError("There is nothing to draw. Give the folder of a run.")
    if smooth is not None and smooth < 1:
        raise ValueError(f"--smooth must be at least 1, not {smooth}.")
    runs, out = tuple(map(local_path, runs)), out and local_path(out)
    out = out or (runs[0] if len(runs) == 1 and runs[0].is_dir() else Path()) / "plot.png"
    if out.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--out {out} is no kind that is drawn. End it in .png, .svg or .pdf.")
    extras.require("matplotlib", "plot")
    figure = plot.draw(plot.read_runs(runs), smooth)
    with atomic_io.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=120)
    print(printable(f"Wrote {out}"))


def run(argv: Sequence[str]) -> None:
    tyro.cli(_plot, args=argv, prog="jaxmp plot")
