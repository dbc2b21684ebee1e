"""Finds the checkpoint that validated best: by accuracy if the task has one, and then by loss.

No file of its own records it. A run syncs `metrics.jsonl` before each save and cuts it back when it
resumes, so the best is always the best row whose checkpoint exists, even after a kill.
"""

import json
import warnings
from pathlib import Path

from jaxmp.checkpoint import run_record, step_folder
from jaxmp.metrics import jsonl
from jaxmp.parallel.multihost import first_report, is_primary

type _Score = tuple[float, float]


class BestStep:
    """Follows a run's best step. All processes make one together."""

    def __init__(self, folder: Path) -> None:
        found = None
        if is_primary():
            rows = best_row(folder), best_row(folder, earlier=True)
            found = json.dumps([row and [row["step"], *(_score(row) or ())] for row in rows])
        self._best, self._earlier = json.loads(first_report(found) or "")

    @property
    def steps(self) -> list[int]:
        """Returns the steps to keep: the best, and the best on any earlier validation data."""
        return [step for step, *_ in filter(None, (self._best, self._earlier))]

    def is_beaten_by(self, row: jsonl.Row) -> bool:
        """Returns whether the row's step is the best from now on. It must then be saved."""
        if (score := _score(row)) is None or (self._best and score <= tuple(self._best[1:])):
            return False
        self._best = row["step"], *score
        return True


def best_row(folder: Path, *, earlier: bool = False) -> jsonl.Row | None:
    """Returns the metrics of the run's best checkpoint, or None if none was validated.

    The candidates were validated on the run's present data, or with `earlier` on other data.
    """
    record, path = run_record.find(folder), folder / jsonl.NAME
    if record is None or not path.is_file():
        return None
    since = record.validation["since"] if record.validation else 0
    steps = step_folder.saved_steps(folder / run_record.CHECKPOINTS)
    saved = {step for step in steps if (step <= since) == earlier}
    rows = (row for row in jsonl.scan(path)[0] if row["step"] in saved and _score(row))
    return max(rows, key=lambda row: _score(row) or (), default=None)


def at_checkpoint(source: str, checkpoint: str) -> str:
    """Returns the source that stands for a run at its "newest" or "best" checkpoint, or a step."""
    if (choice := checkpoint.strip().lower()) == "newest":
        return source
    if choice != "best" and not choice.isdecimal():
        raise ValueError(f"--checkpoint must be newest, best or a step, not {checkpoint!r}.")
    if (record := run_record.find(source)) is None or record.step is not None:
        raise ValueError(f"{source} is not a run's folder. Check it, or leave --checkpoint out.")
    if choice == "best":
        if (row := best_row(record.folder)) is None:
            raise ValueError(
                f"No checkpoint of {source} is known as the best: it did not validate, or its "
                f"{jsonl.NAME} is gone. Give --checkpoint a step, or leave it out."
            )
        if not record.settings.get("keep_best"):
            warnings.warn(
                f"{source} was trained without --keep-best, so step {row['step']} is the best only "
                "of the checkpoints that are left.",
                stacklevel=2,
            )
        choice = str(row["step"])
    return str(record.folder / run_record.CHECKPOINTS / choice)


def _score(row: jsonl.Row) -> _Score | None:
    loss, accuracy = row.get("val_loss"), row.get("val_accuracy", 0)
    are_numbers = isinstance(loss, int | float) and isinstance(accuracy, int | float)
    return (accuracy, -row["val_loss"]) if are_numbers and jsonl.may_checkpoint(row) else None
