"""Finds the checkpoint that validated best: by accuracy if the task has one, and then by loss.

No file of its own records it. A run syncs `metrics.jsonl` before each save and cuts it back when it
resumes, so the best is always the best row whose checkpoint exists, even after a kill.
"""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

from jaxmp.checkpoint import run_record, step_folder
from jaxmp.metrics import jsonl
from jaxmp.parallel.multihost import first_report, is_primary

type _Score = tuple[float, float]


class BestStep:
    """Follows a run's best step, which is `step`. All processes make one together."""

    def __init__(self, folder: Path) -> None:
        row = best_row(folder) if is_primary() else None
        shared = first_report(json.dumps([row["step"], _score(row)]) if row else None)
        self.step: int | None
        self._score: Sequence[float]
        self.step, self._score = json.loads(shared) if shared else (None, [])

    def is_beaten_by(self, row: jsonl.Row) -> bool:
        """Returns whether the row's step is the best from now on. It must then be saved."""
        if (score := _score(row)) is None or score <= tuple(self._score):
            return False
        self.step, self._score = row["step"], score
        return True


def best_row(folder: Path) -> jsonl.Row | None:
    """Returns the metrics of the run's best checkpoint, or None if none was validated."""
    record, path = run_record.find(folder), folder / jsonl.NAME
    if record is None or not path.is_file():
        return None
    since = record.validation["since"] if record.validation else 0
    saved = {x for x in step_folder.saved_steps(folder / run_record.CHECKPOINTS) if x > since}
    rows = (row for row in jsonl.scan(path)[0] if row["step"] in saved and _score(row))
    return max(rows, key=lambda row: _score(row) or (), default=None)


def at_checkpoint(source: str, checkpoint: str) -> str:
    """Returns the source that stands for a run at its "newest" or "best" checkpoint, or a step."""
    if (choice := checkpoint.strip().lower()) == "newest":
        return source
    if choice != "best" and not choice.isdecimal():
        raise ValueError(f"--checkpoint must be newest, best or a step, not {checkpoint!r}.")
    if (record := run_record.find(source)) is None or record.step is not None:
        raise ValueError(f"{source} is not a run's folder, so leave --checkpoint out.")
    if choice == "best":
        if (row := best_row(record.folder)) is None:
            raise ValueError(
                f"No checkpoint of {source} has validation metrics in {jsonl.NAME}, so none is the "
                "best. Leave --checkpoint out, or train with --val-data."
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
