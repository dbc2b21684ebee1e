"""Lists, chooses, commits and deletes the checkpoints in a folder, each named by its step."""

import itertools
import os
import shutil
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from jaxmp.checkpoint import integrity, orbax_layout
from jaxmp.utils import atomic_io, json_text

FULL_FORMAT, ADAPTER_FORMAT, SCALED_FORMAT, PADDED_FORMAT = 1, 2, 3, 4
"""Format 1 holds the full state. Format 2 leaves out the frozen base, and notes its fingerprint and
the adapters' settings. Format 3 is either of them with fp16 or int8 moments, each stored as
`NAME.values` and `NAME.scales`. Format 4 is any of these in which some arrays end in rows of zeros,
and notes their real `shapes`: see spread.py."""

_DISCARDED = f"{orbax_layout.TEMPORARY}-old"
_UNFINISHED = (f"[0-9]*{atomic_io.DRAFT}", f"[0-9]*{orbax_layout.TEMPORARY}*")


def array_name(path: Sequence[str]) -> str:
    return ".".join(path)


def saved_steps(folder: Path) -> list[int]:
    """Returns the steps, newest first. A dangling link counts, so that it gets reported."""
    names = (path.name for path in folder.glob("*") if path.is_dir() or path.is_symlink())
    return sorted((int(x) for x in names if x.isdecimal() and x == str(int(x))), reverse=True)


def newest_step(folder: Path) -> int | None:
    return max(saved_steps(folder), default=None)


def read_notes(checkpoint: Path) -> dict[str, Any]:
    """Returns the JSON that jaxmp stored beside the arrays, such as the format version."""
    notes = _notes(checkpoint)
    if "format_version" not in notes:
        raise ValueError(f"{checkpoint} is not a checkpoint of jaxmp. Move it out of that folder.")
    return notes


def wrong_base_error(where: Path, given: str, fix: str) -> ValueError:
    return ValueError(f"The adapter in {where} was trained on another base than {given}. {fix}")


def newest_intact(
    folder: Path,
    steps: list[int],
    find_damage: Callable[[Path], str | None] = integrity.find_damage,
) -> tuple[Path, dict[Path, str]]:
    """Returns the first intact checkpoint among `steps`, and a report on each one skipped."""
    damaged: dict[Path, str] = {}
    for checkpoint in (folder / str(step) for step in steps):
        # A newer format or a misread path must be refused as such, and not reported as damage.
        _notes(checkpoint)
        orbax_layout.check_path(checkpoint)
        integrity.repair(checkpoint)
        if (damage := find_damage(checkpoint)) is None:
            return checkpoint, damaged
        damaged[checkpoint] = f"The checkpoint {checkpoint} is damaged: {damage}."
    fix = "Put back a copy, or start anew in another folder."
    if saved_steps(folder)[-1] < steps[-1]:
        fix = "Restore an earlier step."
    raise ValueError(f"{' '.join(damaged.values())} {fix}")


def set_aside(checkpoint: Path) -> Path:
    """Renames a damaged checkpoint, so that it is neither loaded nor deleted."""
    endings = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
    names = (checkpoint.with_name(f"damaged-{checkpoint.name}{ending}") for ending in endings)
    return checkpoint.rename(next(name for name in names if not os.path.lexists(name)))


def commit(draft: Path, checkpoint: Path, keep: int | None, spared: Collection[int] = ()) -> None:
    """Renames the draft, and deletes all checkpoints but the newest `keep` and those `spared`."""
    draft.rename(checkpoint)
    atomic_io.sync(folder := checkpoint.parent)
    for step in saved_steps(folder)[keep:] if keep else ():
        if step not in spared:
            discard(folder / str(step))


def clear_unfinished(folder: Path) -> None:
    """Deletes what interrupted saves and deletions have left."""
    for path in {x for pattern in _UNFINISHED for x in folder.glob(pattern)}:
        discard(path)


def discard(path: Path) -> None:
    """Deletes `path`, or only the link if it is one. A failure, which NFS may cause, only warns."""
    try:
        target = path
        if path.name.isdecimal():  # A kill must not leave half a checkpoint under a step's name.
            target = path.rename(path.with_name(path.name + _DISCARDED))
        if target.is_symlink() or target.is_file():
            target.unlink()
        else:
            shutil.rmtree(target)
    except OSError as error:
        warnings.warn(
            f"Could not delete {path}: {error.strerror}. The run goes on; delete it yourself to "
            "free its space.",
            stacklevel=2,
        )


def _notes(checkpoint: Path) -> dict[str, Any]:
    """Returns the notes, or {} if they cannot be read. Raises if their format is too new."""
    try:
        notes = orbax_layout.custom_metadata(checkpoint)
        version = notes["format_version"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}
    if version not in range(1, PADDED_FORMAT + 1):
        raise json_text.newer_format(checkpoint, "checkpoint", version, PADDED_FORMAT)
    return notes
