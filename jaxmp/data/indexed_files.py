"""Finds the files of an indexed dataset, and reads the notes that jaxmp keeps beside them."""

from pathlib import Path
from typing import Any, NamedTuple

from jaxmp.data.records import RecordKind
from jaxmp.utils import json_text

NOTES_VERSION = 2
"""Only conversations have version 2, which an older release would take for text if it read it."""
MAGIC = b"MMIDIDX\0\0"

_SUFFIXES = (".bin", ".idx", ".jaxmp.json")
_NOTE_TYPES = {
    "tokenizer_size": int,
    "tokenizer_encoding": str,
    "tokens": int,
    "sha256": str,
    "sampled_sha256": str,
    "pairs": bool,
    "tokenizer": dict,
    "document_start": int,
    "chat_template": dict,
    "index_sha256": str,
}


class Files(NamedTuple):
    """Names a dataset's files. The notes are optional, and hold what Megatron's two do not."""

    tokens: Path
    index: Path  # type: ignore[assignment]
    notes: Path


def files_of(prefix: Path) -> Files:
    """Returns the paths for `prefix`, with lower-case suffixes unless files exist with others."""

    def find(suffix: str) -> Path:
        paths = [Path(f"{prefix}{x}") for x in (suffix, suffix.upper(), suffix.title())]
        return next(filter(Path.exists, paths), paths[0])

    return Files(*map(find, _SUFFIXES))


def prefix_of(path: Path) -> Path | None:
    """Returns the dataset's prefix if `path` is that or one of its files, or else None."""
    if path.exists():
        return _without_suffix(path)
    return path if any(file.exists() for file in files_of(path)) else None


def prefix_in_folder(path: Path) -> Path | None:
    """Works like `prefix_of`, but skips a folder's unrelated .bin and .idx files."""
    if (prefix := _without_suffix(path)) is None or not path.is_file():
        return None
    files = files_of(prefix)
    if files.notes.exists() or (files.tokens.exists() and files.index.exists()):
        return prefix
    with path.open("rb") as file:
        return prefix if file.read(len(MAGIC)) == MAGIC else None


def _without_suffix(path: Path) -> Path | None:
    ends = (len(x) for x in _SUFFIXES if path.name[1:].lower().endswith(x))
    return next((path.with_name(path.name[:-length]) for length in ends), None)


def read_notes(prefix: Path) -> dict[str, Any]:
    if not (path := files_of(prefix).notes).exists():
        return {}
    damaged = ValueError(f"{path} is damaged. Prepare the data again.")
    try:
        notes = json_text.read_object(path)
        version = notes["format_version"]
    except (ValueError, KeyError):
        raise damaged from None
    if version not in range(1, NOTES_VERSION + 1):
        raise json_text.newer_format(path, "data", version, NOTES_VERSION)
    if any(name in notes and type(notes[name]) is not x for name, x in _NOTE_TYPES.items()):
        raise damaged
    writer = notes.get("tokenizer")
    if writer and not all(isinstance(writer.get(name), str) for name in ("name", "identity")):
        raise damaged
    template = notes.get("chat_template", {})
    is_whole = "index_sha256" in notes and "name" in template and template.get("template")
    if (version > 1 or template) and not (is_whole and writer):
        raise damaged
    return notes


def kind_of(notes: dict[str, Any]) -> RecordKind:
    if "chat_template" in notes:
        return "conversations"
    return "pairs" if notes.get("pairs") else "text"
