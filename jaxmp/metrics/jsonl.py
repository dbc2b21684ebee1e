"""Reads and writes a run's `metrics.jsonl`, which has one JSON object per step."""

import io
import json
import math
import warnings
from pathlib import Path
from typing import Any

from jaxmp.utils import atomic_io

NAME = "metrics.jsonl"
CORPUS_LOSS = "val_loss/"
"""This and a corpus's name are the key of its validation loss, in a run that blends several."""

_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")

type Row = dict[str, Any]


def append(path: Path, row: Row) -> None:
    """Appends a row. JSON has no infinity or NaN, so those are written as null."""
    finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
    with atomic_io.writing(path), path.open("a") as file:
        file.write(json.dumps(finite) + "\n")


def read(path: Path) -> list[Row]:
    rows, bad_lines = scan(path)
    warn_of_bad_lines(path, bad_lines)
    return rows


def scan(path: Path) -> tuple[list[Row], list[int]]:
    """Returns the rows and the numbers of the unreadable lines. An unfinished line is ignored."""
    rows, bad_lines = [], []
    for number, line in enumerate(io.StringIO(_decode(path.read_bytes()), newline=None), 1):
        if (row := _parse(line := line.lstrip("\ufeff"))) is not None:
            rows.append(row)
        elif line.strip() and line.endswith("\n"):
            bad_lines.append(number)
    return rows, bad_lines


def warn_of_bad_lines(path: Path, bad_lines: list[int]) -> None:
    if bad_lines:
        message = f"{path}, line {bad_lines[0]} is not a step's metrics, and is left out."
        if len(bad_lines) > 1:
            message += f" It is the first of {len(bad_lines):,} such lines."
        warnings.warn(message, stacklevel=3)


def may_checkpoint(row: Row) -> bool:
    """Returns whether the step may be saved: it was not skipped, and any `val_loss` is finite."""
    validation = row.get("val_loss", 0)
    return not row.get("skipped") and validation is not None and math.isfinite(validation)


def keep_until(step: int, path: Path, target: Path) -> None:
    """Writes the rows of `path` to `target`, but not those after `step`, which will run again."""
    rows = [row for row in read(path) if row["step"] <= step] if path.exists() else []
    if len(rows) < step:
        warnings.warn(
            f"{path} lacks {step - len(rows)} of the first {step} steps. Training is not affected.",
            stacklevel=2,
        )
    atomic_io.replace(target, "".join(json.dumps(row) + "\n" for row in rows))


def _decode(raw: bytes) -> str:
    """Decodes any UTF that an editor may have saved. A corrupt byte spoils only its own line."""
    wide = (x for x in _WIDE_ENCODINGS if raw.startswith(("\ufeff".encode(x), '{"'.encode(x))))
    return raw.decode(next(wide, "utf-8"), "replace")


def _parse(line: str) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
