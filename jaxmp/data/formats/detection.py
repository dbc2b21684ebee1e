"""Tells a file's format by its name, its start and its folder, and opens it with that reader."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from jaxmp.data.field_lookup import Fields
from jaxmp.data.formats import json_records, parquet, table
from jaxmp.data.records import DEFAULT_FIELD, Reading, Record
from jaxmp.data.remarks import Remarks
from jaxmp.data.sources import Sources
from jaxmp.data.text import NotTextError, text_blocks, without_line_marks
from jaxmp.data.unpacking import Progress
from jaxmp.utils.extras import MissingExtraError

type _Contents = Literal["prose", "JSON Lines"] | None
"""This is what a folder holds beside tables and a dataset's notes. Source code counts as prose."""

_JSON_LINES = (".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_UNREAD_FORMATS = {
    **dict.fromkeys(
        (".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "a workbook. Save its sheet as CSV UTF-8"
    ),
    **dict.fromkeys((".arrow", ".feather"), "in Arrow's format. Save it with `to_parquet`"),
}
_PACKED = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$")
_NEWER_PACKINGS = (".zst", ".zstd", ".xz", ".bz2")
_LFS_POINTER = re.compile(r"version \S+git-lfs\S+\noid sha256:")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
# jaxmp 0.1.0 took a file that starts like this for JSON Lines, wherever it lay.
_USUAL_RECORD = re.compile(r'\{.*"(text|instruction|input|prompt)"\s*:\s*"', re.IGNORECASE)
_SEVERAL_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")  # An array, or an indented object.
_OBJECT_START = re.compile(r"\s*\[?\s*\{")
_TABLE_AS_RELEASED = "Read {count} table(s) as plain text, as the run began, such as {first}"
_TABLE_AS_TEXT = (
    "Read {count} file(s) as plain text that look like tables, such as {first}. For rows, name the "
    "columns with --text-field, or with --input-field and --output-field"
)
_RECORDS_AS_TEXT = (
    "Read {count} file(s) of records as plain text, like the rest of their folder, such as "
    "{first}. For its records, give such a file by name"
)


class PlainText(NamedTuple):
    """Holds the text of a file that has no records."""

    blocks: Iterator[str]
    looks_like_json: bool


class Opener:
    """Opens files, and remarks on those that it leaves out or may have mistaken.

    Folders of prose or source code hold all sorts of tables and JSON, which must not stop a run.
    So a file that was only found in a folder is judged by what else is there.
    """

    def __init__(
        self,
        sources: Sources,
        reading: Reading,
        fields: Fields,
        remarks: Remarks,
        progress: Progress,
    ) -> None:
        self._sources, self._reading, self._fields = sources, reading, fields
        self._remarks, self._progress = remarks, progress
        self._contents = functools.cache(self._find_contents)

    def open(self, path: Path) -> Iterable[Record] | PlainText:
        """Returns a file's records or its text."""
        if self._reading.as_released:
            return self._open(path, Path(path.name.lower().removesuffix(".gz")).suffix)
        is_parquet = _suffix(path) == ".parquet" or parquet.has_signature(path)
        is_newly_packed = path.suffix.lower() in _NEWER_PACKINGS and not is_parquet
        try:
            if is_parquet:
                rows = parquet.read_rows(path, self._fields, self._progress)
                return self._checked_rows(path, rows)
            found = self._open(path, _suffix(path))
        except (ValueError, MissingExtraError) as error:
            # jaxmp 0.1.0 left these out as binary files, and its commands must go on working.
            if not ((is_parquet or is_newly_packed) and self._beside(path)):
                raise
            cause = str(error).removesuffix(".")
            self._remarks.add("Left out {count} file(s) that cannot be read. {first}", cause)
            return ()
        if found and is_newly_packed and self._beside(path):
            self._remarks.add("Unpacked {count} file(s) among the others, such as {first}", path)
        return found

    def _checked_rows(self, path: Path, rows: Iterator[Record]) -> Iterable[Record]:
        """Returns Parquet's rows, unless they are no documents and only happen to lie in prose."""
        first = list(itertools.islice(rows, 1))
        is_text = not first or self._fields.set_among(first[0].keys) == (DEFAULT_FIELD,)
        if is_text or not self._is_among_prose(path):
            return itertools.chain(first, rows)
        self._remarks.add("Left out {count} Parquet file(s) among prose, such as {first}", path)
        return ()

    def _open(self, path: Path, suffix: str) -> Iterable[Record] | PlainText:
        as_released, is_named = self._reading.as_released, path not in self._sources.folders
        is_table = suffix in _TABLES and not as_released

        def is_meant() -> bool:
            is_data = is_table or (suffix == ".arrow" and not as_released)
            return is_named or suffix in _JSON_LINES or (is_data and not self._beside(path))

        blocks = without_line_marks(text_blocks(path, self._progress, only_gzip=as_released))
        try:
            start = next(blocks, "")
        except NotTextError:
            if is_meant() and suffix in _UNREAD_FORMATS:
                raise ValueError(f"{path} is {_UNREAD_FORMATS[suffix]}.") from None
            if is_meant():
                raise
            self._remarks.add("Left out {count} binary file(s), such as {first}", path)
            return ()
        if not start:
            if is_meant():  # Others get no remark: source folders hold many empty files.
                self._remarks.add("Left out {count} empty file(s), such as {first}", path)
            return ()
        if _LFS_POINTER.match(start) and not as_released:
            if is_meant() or (suffix == ".json" and not self._beside(path)):
                raise ValueError(f"{path} is only a Git LFS pointer. Fetch it with `git lfs pull`.")
            self._remarks.add("Left out {count} Git LFS pointer(s), such as {first}", path)
            return ()
        blocks = itertools.chain([start], blocks)
        is_json = suffix in _JSON_LINES or (suffix == ".json" and is_named)
        if as_released:
            if is_json or self._holds_json_lines(start, suffix):
                return json_records.read_lines(path, blocks)
        elif records := self._records(path, suffix, start, blocks, is_json=is_json):
            is_lines = _holds_two_objects(start, suffix) or _USUAL_RECORD.match(start.lstrip())
            if is_json or is_lines or not self._is_among_prose(path):
                return records
            self._remarks.add(_RECORDS_AS_TEXT, path)
            return PlainText(blocks, looks_like_json=False)
        if is_table and is_meant() and not self._sources.has_longer_notes(path):
            raise table.unknown_columns(path, start, self._fields)
        if suffix in _TABLES or table.looks_like_a_table(start):
            self._remarks.add(_TABLE_AS_RELEASED if as_released else _TABLE_AS_TEXT, path)
        return PlainText(blocks, looks_like_json=bool(_JSON_START.match(start)))

    def _records(
        self, path: Path, suffix: str, start: str, blocks: Iterator[str], *, is_json: bool
    ) -> Iterator[Record] | None:
        """Returns a reader that has not yet touched `blocks`, or None if there are no records."""
        if self._holds_json_values(path, start, is_json=is_json):
            return json_records.read_values(path, blocks)
        if is_json or self._holds_json_lines(start, suffix):
            return json_records.read_lines(path, blocks)
        layout = table.find_header(start, self._fields)
        if layout and (suffix in _TABLES or layout.is_regular):
            return table.read_rows(path, blocks, layout, self._fields, self._remarks)
        return None

    def _is_among_prose(self, path: Path) -> bool:
        """Returns whether the user is after a folder's prose, and not the records in it."""
        if self._reading.text_field or self._reading.names_a_pair:
            return False
        is_dataset = self._sources.folders.get(path) in self._sources.datasets
        return not is_dataset and self._beside(path) == "prose"

    def _beside(self, path: Path) -> _Contents:
        folder = self._sources.folders.get(path)
        return None if folder is None else self._contents(folder)

    def _find_contents(self, folder: Path) -> _Contents:
        found: _Contents = None
        for path, root in self._sources.folders.items():
            suffix = _suffix(path)
            is_known = suffix in (*_TABLES, ".parquet") or self._sources.is_note(path)
            if root != folder or is_known or not path.is_file():
                continue
            start = ""
            with contextlib.suppress(ValueError, OSError):  # The file's own turn reports these.
                start = next(text_blocks(path, only_gzip=True), "")
            if not start or _LFS_POINTER.match(start):
                continue
            if suffix in _JSON_LINES or self._holds_json_lines(start, suffix):
                found = "JSON Lines"
            elif suffix != ".json" and not self._records(
                path, suffix, start, iter(()), is_json=False
            ):
                return "prose"
        return found

    def _holds_json_values(self, path: Path, start: str, *, is_json: bool) -> bool:
        """Returns whether the file is an array of records, or has records of several lines."""
        if not _SEVERAL_LINES.match(start):
            return False
        if is_json or not _OBJECT_START.match(start):
            return is_json
        # A folder's JSON may be some program's settings, so the first object decides.
        try:
            first = next(json_records.read_values(path, iter([start])))
        except ValueError:  # It is faulty, or longer than the start.
            return start.lstrip()[0] == "[" and self._fields.recognizes(start[start.index("{") :])
        return bool(self._fields.set_among(first.keys))

    def _holds_json_lines(self, start: str, suffix: str) -> bool:
        # A shard may have any name, and a folder's .json may be some program's settings.
        first = start.lstrip().partition("\n")[0]
        return self._fields.recognizes(first) or _holds_two_objects(start, suffix)


def _holds_two_objects(start: str, suffix: str) -> bool:
    first, _, rest = start.lstrip().partition("\n")
    return suffix == ".json" and first[:1] == rest.lstrip()[:1] == "{"


def _suffix(path: Path) -> str:
    return Path(_PACKED.sub("", path.name.lower())).suffix
