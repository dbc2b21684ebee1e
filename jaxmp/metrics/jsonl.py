"""A run's `metrics.jsonl`: one line for each step."""

import io
import json
import math
import warnings
from pathlib import Path
from typing import Any

from jaxmp.utils import atomic_io

NAME = "metrics.jsonl"

_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")

type Row = dict[str, Any]


def append(path: Path, row: Row) -> None:
    """JSON has no infinity or NaN, so those become null."""
    finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
    with atomic_io.writing(path), path.open("a") as file:
        file.write(json.dumps(finite) + "\n")


def read(path: Path) -> list[Row]:
    rows, others = scan(path)
    warn_of(path, others)
    return rows


def scan(path: Path) -> tuple[list[Row], list[int]]:
    """The rows, and the numbers of the other lines, but for a last one that is not finished."""
    rows, others = [], []
    for number, line in enumerate(io.StringIO(_decode(path.read_bytes()), newline=None), 1):
        if (row := _parse(line := line.lstrip("\ufeff"))) is not None:
            rows.append(row)
        elif line.strip() and line.endswith("\n"):
            others.append(number)
    return rows, others


def warn_of(path: Path, others: list[int]) -> None:
    if others:
        count = f" It is the first of {len(others):,} such lines." * (len(others) > 1)
        message = f"{path}, line {others[0]} is no step's metrics, and is left out.{count}"
        warnings.warn(message, stacklevel=3)


def is_sound(row: Row) -> bool:
    """Whether the step was applied and left a finite validation loss, so that it may be saved."""
    validation = row.get("val_loss", 0)
    return not row.get("skipped") and validation is not None and math.isfinite(validation)


def cut_after(path: Path, step: int) -> None:
    rows = [row for row in read(path) if row["step"] <= step] if path.exists() else []
    if len(rows) < step:
        warnings.warn(
            f"{path} lacks {step - len(rows)} of the first {step} steps. Training is not affected.",
            stacklevel=2,
        )
    atomic_io.replace(path, "".join(json.dumps(row) + "\n" for row in rows))


def _decode(raw: bytes) -> str:
    """An editor may have saved it. A bad byte, as after a power cut, must cost only its line."""
    wide = (x for x in _WIDE_ENCODINGS if raw.startswith(("\ufeff".encode(x), '{"'.encode(x))))
    return raw.decode(next(wide, "utf-8"), "replace")


def _parse(line: str) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None
