"""Tells a whole checkpoint from a damaged one.

Orbax keeps no checksum of an array's bytes, so it can load a flipped bit as a weight.
"""

import functools
import json
import logging
import os
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jaxmp.checkpoint import orbax_layout
from jaxmp.checkpoint.orbax_layout import INDEX, Check
from jaxmp.utils import atomic_io, json_text

CHECKSUM_FORMAT = 1
NOTES = "_CHECKPOINT_METADATA"

_LISTS = "checksums.*.json"
_CHUNK = 2**22
_MARKERS = ("orbax.checkpoint", "commit_success.txt")
_DESCRIPTIONS = (NOTES, "state/_METADATA", "state/_sharding")

_log = logging.getLogger(__name__)


def find_omission(draft: Path, names: list[str], process: int, processes: int) -> str | None:
    """Opens this process's share of the arrays `names`, just written, and says what is missing."""
    shared = (*_MARKERS, *_DESCRIPTIONS, INDEX) if process == 0 else ()
    own = [f"state/array_metadatas/process_{process}"]
    # A process whose shards are all replicas of another's writes no database.
    if (draft / (database := f"state/ocdbt.process_{process}")).exists():
        own.append(f"{database}/manifest.ocdbt")
    for name in (*shared, *own):
        if not (draft / name).is_file():
            return f"{name} is missing"
        if name in (*_DESCRIPTIONS, own[0]) and (fault := _parse(draft, name)):
            return fault
    return orbax_layout.find_missing(draft, names[process::processes])


def repair(checkpoint: Path) -> None:
    """Writes the index of a checkpoint that was saved without one. All of its arrays are there.

    The first release saved such checkpoints below any folder with brackets in its name.
    """
    had_index = any(INDEX.encode() in x.read_bytes() for x in checkpoint.glob(_LISTS))
    if had_index or not orbax_layout.lacks_index(checkpoint):
        return
    try:
        orbax_layout.merge(checkpoint)
    except ValueError as error:
        if os.access(checkpoint / "state", os.W_OK):
            return  # One of its files is lost, which `find_damage` reports.
        raise ValueError(
            f"{checkpoint} lacks the index of its arrays, and is read-only. Make it writable, or "
            "copy the run, and it will be repaired."
        ) from error
    _log.warning("Repaired %s, which was saved without the index of its arrays.", checkpoint)


def write_checksums(checkpoint: Path, process: int) -> None:
    """Lists the size and CRC-32 of the files that `process` wrote, and syncs them to the disk."""
    own = [
        path
        for path in sorted(checkpoint.rglob("*"))
        if _writer(path.relative_to(checkpoint)) == process and not path.match(_LISTS + "*")
    ]
    for path in (*own, checkpoint.parent):
        atomic_io.sync(path)
    files = [path for path in own if path.is_file()]
    with ThreadPoolExecutor() as pool:
        sums = dict(zip(files, pool.map(_summary, files), strict=True))
    listed = {path.relative_to(checkpoint).as_posix(): x for path, x in sums.items()}
    text = json.dumps({"format_version": CHECKSUM_FORMAT, "files": listed}, indent=1)
    atomic_io.replace(checkpoint / _LISTS.replace("*", str(process)), text + "\n")


def find_damage(checkpoint: Path, process: int = 0, processes: int = 1) -> str | None:
    """What is wrong with this process's share of the files, if anything."""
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
    writers = {0} | {_writer(Path(path.name)) for path in checkpoint.glob("state/*")}
    if writers - {_writer(Path(name)) for name in listed} or INDEX not in listed:
        checks += _trial_reads(checkpoint)
    with ThreadPoolExecutor() as pool:
        return next(filter(None, pool.map(lambda check: check(), checks[process::processes])), None)


def _writer(name: Path) -> int:
    """Orbax puts a process's number in the names of its files. The first writes the rest."""
    number = re.search(r"process_(\d+)", str(name))
    return int(number[1]) if number else 0


def _summary(path: Path) -> dict[str, int]:
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return {"bytes": size, "crc32": crc}


def _compare(checkpoint: Path, name: str, expected: dict[str, int]) -> str | None:
    if not (checkpoint / name).is_file():
        return f"{name} is missing"
    found = _summary(checkpoint / name)
    if found["bytes"] != expected.get("bytes"):
        return f"{name} has {found['bytes']} bytes, and was saved with {expected.get('bytes')}"
    return None if found == expected else f"{name} does not match its checksum"


def _trial_reads(checkpoint: Path) -> list[Check]:
    """These stand in for the checksums that a checkpoint of an older release may lack."""
    optional = (*checkpoint.glob("state/_sharding"), *checkpoint.glob("state/array_metadatas/*"))
    names = (NOTES, "state/_METADATA", *sorted(str(x.relative_to(checkpoint)) for x in optional))
    parses = [functools.partial(_parse, checkpoint, name) for name in names]
    return [*parses, *orbax_layout.trial_reads(checkpoint)]


def _parse(checkpoint: Path, name: str) -> str | None:
    try:
        json.loads((checkpoint / name).read_bytes())
    except FileNotFoundError:
        return f"{name} is missing"
    except ValueError:
        return f"{name} is not valid JSON"
    return None
