"""Streams the objects of JSON Lines and of JSON arrays.

Both go through the standard decoder, so that a record reads the same in either. ijson would not:
it turns half of a surrogate pair into other text, hides a repeated key, and refuses pandas' NaN.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxmp.data import records
from jaxmp.data.records import Record
from jaxmp.data.text import numbered_lines
from jaxmp.utils import json_text

_BLANKS = re.compile(r"\s*")
_ARRAY_START = re.compile(r"\s*\[\s*(\{|$)")
_ONE_PER_LINE = "JSON Lines has one whole object on each line."
_ARRAY_OF_OBJECTS = "A JSON file must be an array of objects, or objects one after another."
_LONGEST_TOKEN = len(r"\ud83d\ude00")


def read_lines(path: Path, blocks: Iterator[str]) -> Iterator[Record]:
    """Yields the object on each line that is not blank."""
    for number, line in numbered_lines(path, blocks, _ONE_PER_LINE):
        if line and not line.isspace():
            where = f"{path}, line {number}"
            if _ARRAY_START.match(line):
                raise ValueError(f"{where} starts a JSON array. {_ONE_PER_LINE}")
            found = records.decode_json(line, where, _ONE_PER_LINE)
            if not isinstance(found, tuple):
                raise ValueError(f"{where} is not a JSON object. {_ONE_PER_LINE}")
            yield _record(found, where)


def read_values(path: Path, blocks: Iterator[str]) -> Iterator[Record]:
    """Yields the objects of an array, however it is indented.

    Several arrays may follow each other, as `cat` joins them, and so may bare objects, as `jq`
    prints them.
    """
    stream = _Stream(path, blocks)
    while stream.peek():
        if not stream.skip("["):
            yield stream.record()
            continue
        while not stream.skip("]"):
            yield stream.record()
            if not stream.skip(",") and stream.peek() != "]":
                raise stream.unexpected('a "," or a "]" after a record')


def _record(pairs: tuple[tuple[str, Any], ...], where: str) -> Record:
    keys, values = zip(*pairs, strict=True) if pairs else ((), ())
    return Record(keys, values, where)


class _Stream:
    """Holds the unread part of a file's latest blocks, and decodes one object at a time from it."""

    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self._path, self._blocks = path, blocks
        self._text, self._position = "", 0
        self._line, self._records = 1, 0

    def peek(self) -> str:
        """Passes over blanks, and returns the next character, or "" at the end of the file."""
        while True:
            blanks = _BLANKS.match(self._text, self._position)
            assert blanks is not None
            self._advance(blanks.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        """Passes over `character` if it comes next, and returns whether it did."""
        found = self.peek() == character
        self._position += found
        return found

    def record(self) -> Record:
        if self.peek() != "{":
            raise self.unexpected(f"an object for record {self._records + 1}")
        self._records += 1
        where = f"{self._path}, record {self._records} (line {self._line})"
        while True:
            try:
                pairs, end = json_text.parse_from(self._text, self._position, records.DECODER)
                break
            except json.JSONDecodeError as error:
                is_near_end = len(self._text) - error.pos <= _LONGEST_TOKEN
                may_go_on = is_near_end or error.msg.startswith("Unterminated string")
                if may_go_on and len(self._text) - self._position > records.MOST_CHARACTERS:
                    raise records.too_long(where, _ARRAY_OF_OBJECTS) from None
                line = self._line + self._text.count("\n", self._position, error.pos)
                if not (may_go_on and self._read_more()):
                    advice = "Fix that, or fetch the file again if it is cut short."
                    raise records.invalid_json(error, where, f"line {line}", advice) from None
        if end - self._position > records.MOST_CHARACTERS:
            raise records.too_long(where)
        self._advance(end)
        return _record(pairs, where)

    def unexpected(self, wanted: str) -> ValueError:
        found = self._text[self._position : self._position + 20]
        cause = f"has {found!r}. {_ARRAY_OF_OBJECTS}" if found else "ends. It may be cut short."
        return ValueError(f"{self._path}, line {self._line} needs {wanted}, but the file {cause}")

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a long record is decoded only a few times over."""
        parts = [self._text[self._position :]]
        length = len(parts[0])
        wanted = min(2 * length, records.MOST_CHARACTERS)
        while length <= wanted and (block := next(self._blocks, "")):
            parts.append(block)
            length += len(block)
        self._text, self._position = "".join(parts), 0
        return len(parts) > 1
