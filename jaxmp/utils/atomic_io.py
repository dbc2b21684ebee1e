"""Writes files so that they survive a kill or a power cut, and names the file in any error."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

DRAFT = ".draft"


def replace(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically: a crash leaves either the old file or the new one."""
    draft = path.with_name(path.name + DRAFT)
    with writing(path):
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
        sync(path.parent)


def sync(path: Path) -> None:
    """Returns once a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def writing(target: Path | str, fix: str = "Fix that, and repeat the command.") -> Iterator[None]:
    """Adds `target` and `fix` to any OSError that is raised inside."""
    try:
        yield
    except OSError as error:
        hint = " (see `ulimit -f`)" if error.errno == errno.EFBIG else ""
        raise OSError(
            f"Could not write {target}: {error.strerror or error}{hint}. {fix}"
        ) from error
