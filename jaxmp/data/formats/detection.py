"""Tells a file's format by its name and its start, and opens it with that format's reader."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxmp.data.fields import FieldReader
from jaxmp.data.formats import json_records, parquet, table
from jaxmp.data.records import Reading, Record
from jaxmp.data.remarks import Remarks
from jaxmp.data.text import NotTextError, text_blocks, without_line_marks
from jaxmp.data.unpacking import Progress

_JSON_LINES = (".jsonl", ".ndjson")
_TABLES = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_PACKED = re.compile(r"\.(gz|gzip|zst|zstd|xz|bz2)$")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_SEVERAL_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")  # An array, or an indented object.
_OBJECT_START = re.compile(r"\s*\[?\s*\{")
_TABLE_AS_RELEASED = "Read {count} table(s) as plain text, as the run began, such as {first}"
_TABLE_AS_TEXT = (
    "Read {count} file(s) as plain text that look like tables, such as {first}. For rows, name the "
    "columns with --text-field, or with --input-field and --output-field"
)


class PlainText(NamedTuple):
    """Holds the text of a file that has no records."""

    blocks: Iterator[str]
    looks_like_json: bool


class Opener:
    """Opens files, and remarks on those that it leaves out or may have mistaken."""

    def __init__(
        self, reading: Reading, fields: FieldReader, remarks: Remarks, progress: Progress
    ) -> None:
        self._as_released, self._fields = reading.as_released, fields
        self._remarks, self._progress = remarks, progress

    def open(self, path: Path, *, is_named: bool) -> Iterable[Record] | PlainText:
        """Returns a file's records or its text. `is_named` is false for a folder's file."""
        name = path.name.lower()
        unpacked = name.removesuffix(".gz") if self._as_released else _PACKED.sub("", name)
        suffix = Path(unpacked).suffix
        if not self._as_released and (suffix == ".parquet" or parquet.has_signature(path)):
            return parquet.read_rows(path, self._fields, self._progress)
        is_table = suffix in _TABLES and not self._as_released
        is_meant = is_named or is_table or suffix in _JSON_LINES
        blocks = without_line_marks(text_blocks(path, self._progress, only_gzip=self._as_released))
        try:
            start = next(blocks, "")
        except NotTextError:
            if is_meant and suffix in _WORKBOOKS:
                raise ValueError(f"{path} is a workbook. Save its sheet as CSV UTF-8.") from None
            if is_meant:
                raise
            self._remarks.add("Left out {count} binary file(s), such as {first}", path)
            return ()
        if not start:
            if is_meant:  # Others get no remark: source folders hold many empty files.
                self._remarks.add("Left out {count} empty file(s), such as {first}", path)
            return ()
        blocks = itertools.chain([start], blocks)
        is_json = suffix in _JSON_LINES or (suffix == ".json" and is_named)
        if not self._as_released and self._holds_json_values(path, start, is_json=is_json):
            return json_records.read_values(path, blocks)
        if is_json or self._holds_json_lines(start, suffix):
            return json_records.read_lines(path, blocks)
        if not self._as_released:
            layout = table.find_header(start, self._fields)
            if layout and (is_table or layout.is_regular):
                return table.read_rows(path, blocks, layout, self._fields, self._remarks)
            if is_table:
                raise table.unknown_columns(path, start, self._fields)
        if suffix in _TABLES or table.looks_like_a_table(start):
            self._remarks.add(_TABLE_AS_RELEASED if self._as_released else _TABLE_AS_TEXT, path)
        return PlainText(blocks, looks_like_json=bool(_JSON_START.match(start)))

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
        first, _, rest = start.lstrip().partition("\n")
        has_two_objects = first[:1] == rest.lstrip()[:1] == "{"
        return self._fields.recognizes(first) or (suffix == ".json" and has_two_objects)
