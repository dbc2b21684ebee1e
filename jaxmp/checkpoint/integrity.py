"""Detects a damaged checkpoint by the checksums of its files.

Orbax keeps no checksum of an array's bytes, so it would load a flipped bit as a weight. After a
save, each process therefore lists the size and CRC-32 of the files that it wrote, in
`checksums.N.json`. Before a restore, the processes divide the listed files among themselves and
compare them. A checkpoint of an older release may lack the lists, and gets a trial read instead.
"""

import functools
import json
import logging
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxmp.checkpoint import orbax_layout
from jaxmp.checkpoint.orbax_layout import INDEX, STATE, Check, writer_of
from jaxmp.utils import atomic_io, json_text

CHECKSUM_FORMAT = 1
_LISTS = "checksums.*.json"
_READ_BYTES = 2**22

_log = logging.getLogger(__name__)


def write_checksums(checkpoint: Path, process: int) -> None:
    """Syncs the files that `process` wrote to the disk, and lists their sizes and CRC-32s."""
    written = [
        path
        for path in sorted(checkpoint.rglob("*"))
        if writer_of(path.relative_to(checkpoint)) == process and not path.match(_LISTS + "*")
    ]
    for path in (*written, checkpoint.parent):
        atomic_io.sync(path)
    files = {path.relative_to(checkpoint).as_posix(): path for path in written if path.is_file()}
    with ThreadPoolExecutor() as pool:
        listed = dict(zip(files, pool.map(_checksum, files.values()), strict=True))
    text = json.dumps({"format_version": CHECKSUM_FORMAT, "files": listed}, indent=1)
    atomic_io.replace(checkpoint / _LISTS.replace("*", str(process)), text + "\n")


def find_damage(checkpoint: Path, process: int = 0, processes: int = 1) -> str | None:
    """Returns what is wrong with this process's share of the files, or None."""
    if not checkpoint.exists():
        return f"it is a link to {checkpoint.readlink()}, which is not there"
    listed: dict[str, Any] = {}
    for path in sorted(checkpoint.glob(_LISTS)):
        try:
            stored = json.loads(path.read_bytes())
            version = stored["format_version"]
            if version == CHECKSUM_FORMAT:
                listed |= {name: dict(x) for name, x in stored["files"].items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            return f"{path.name} is not a list of checksums"
        if version != CHECKSUM_FORMAT:
            raise json_text.newer_format(path, "checksum", version, CHECKSUM_FORMAT)
    checks: list[Check] = [functools.partial(_compare, checkpoint, *x) for x in listed.items()]
    writers = {writer_of(path.name) for path in (checkpoint / STATE).glob("*")}
    if writers - set(map(writer_of, listed)) or INDEX not in listed:  # The lists are incomplete.
        checks += orbax_layout.trial_reads(checkpoint)
    with ThreadPoolExecutor() as pool:
        return next(filter(None, pool.map(lambda check: check(), checks[process::processes])), None)


def repair(checkpoint: Path) -> None:
    """Writes the index of a checkpoint that has all of its arrays, but was saved without one.

    The first release saved such checkpoints below any folder with brackets in its name.
    """
    had_index = any(INDEX.encode() in x.read_bytes() for x in checkpoint.glob(_LISTS))
    if had_index or not orbax_layout.lacks_index(checkpoint):
        return
    try:
        orbax_layout.write_index(checkpoint)
    except ValueError as error:
        if os.access(checkpoint / STATE, os.W_OK):
            return  # One of its files is lost, which `find_damage` reports.
        raise ValueError(
            f"{checkpoint} lacks the index of its arrays, and is read-only. Make it writable, or "
            "copy the run, and it will be repaired."
        ) from error
    _log.warning("Repaired %s, which was saved without the index of its arrays.", checkpoint)


def _checksum(path: Path) -> dict[str, int]:
    size = crc = 0
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            size, crc = size + len(data), zlib.crc32(data, crc)
    return {"bytes": size, "crc32": crc}


def _compare(checkpoint: Path, name: str, expected: dict[str, int]) -> str | None:
    if not (checkpoint / name).is_file():
        return f"{name} is missing"
    found = _checksum(checkpoint / name)
    if found["bytes"] != expected.get("bytes"):
        return f"{name} has {found['bytes']} bytes, and was saved with {expected.get('bytes')}"
    return None if found == expected else f"{name} does not match its checksum"
