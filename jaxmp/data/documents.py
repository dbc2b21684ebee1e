"""Cuts files of text and records into documents, and those into pieces that fit in memory."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxmp.data.conversation import Conversation, Message
from jaxmp.data.fields import FieldReader
from jaxmp.data.formats.detection import Opener, PlainText
from jaxmp.data.records import Reading, RecordKind
from jaxmp.data.remarks import BESIDE_RECORDS, EMPTY, OTHER_SPLIT, Remarks
from jaxmp.data.sources import Sources
from jaxmp.data.unpacking import Progress

_KINDS: dict[RecordKind, str] = {
    "conversations": "a conversation",
    "pairs": "an input with an output",
    "text": "plain text",
}
_PIECE_LENGTH, _CONTEXT_LENGTH = 2**15, 64
# A cut goes where a token starts anyway: before a lone space, or failing that before any blank.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))


class Piece(NamedTuple):
    """Holds a stretch of text. If it continues an earlier piece, `before` is the end of that."""

    text: str
    ends_sequence: bool
    ends_document: bool
    before: str = ""


class Documents:
    """Iterates over pieces of text, or over conversations. `kind` is known from the first on.

    A text file or a record is one document, and a pair is a document of two sequences.
    """

    def __init__(self, sources: Sources, reading: Reading, progress: Progress) -> None:
        self._sources, self._reading, self._remarks = sources, reading, Remarks()
        self._fields = FieldReader(reading, self._remarks)
        self._opener = Opener(sources, reading, self._fields, self._remarks, progress)
        self._first: str | None = None
        self.kind: RecordKind = "text"
        self._plain: list[Path] = []
        self._plain_json: list[Path] = []
        self._has_records = False

    def remarks(self) -> list[str]:
        """Returns sentences on what was left out, or may not be what the user meant."""
        remarks = self._sources.remarks() + self._remarks.sentences()
        # Plain text deserves a remark if it lies among records, or looks like JSON.
        if plain := (self._plain if self._has_records else self._plain_json):
            remarks.append(f"Read {len(plain):,} file(s) as plain text, such as {plain[0]}")
        return remarks

    def __iter__(self) -> Iterator[Piece | Conversation]:
        waiting: list[Path] = []  # A README keeps its place, once the kind says to read it.
        for path in self._sources.texts:
            if self._first is None and self._sources.is_accessory(path):
                waiting.append(path)
                continue
            for item in self._file(path):
                while waiting:
                    yield from self._file(waiting.pop(0))
                yield item
        for path in waiting:
            yield from self._file(path)

    def _file(self, path: Path) -> Iterator[Piece | Conversation]:
        found = self._opener.open(path)
        if isinstance(found, PlainText):
            if self.kind != "text" and self._sources.is_accessory(path):
                self._remarks.add(BESIDE_RECORDS, path)
            else:
                yield from self._plain_text(path, found)
            return
        if found and self._sources.is_other_split(path):
            self._remarks.add(OTHER_SPLIT, path)
        for record in found:
            content = self._fields.read(record)
            if isinstance(content, Conversation):
                yield from self._conversation(content)
            else:
                yield from self._texts(content, record.where)

    def _plain_text(self, path: Path, text: PlainText) -> Iterator[Piece]:
        if self._reading.names_a_pair:
            raise ValueError(
                f"--input-field and --output-field name the fields of records, but {path} is plain "
                "text, or a table without those columns. Leave it out, or leave out the flags."
            )
        self._check_kind(str(path), "text")
        self._plain.append(path)
        if text.looks_like_json:
            self._plain_json.append(path)
        return _pieces(text.blocks, ends_document=True)

    def _texts(self, texts: list[str], where: str) -> Iterator[Piece]:
        if texts:
            self._check_kind(where, "pairs" if len(texts) == 2 else "text")
        if not any(texts):
            self._remarks.add(EMPTY)
            return
        self._has_records = True
        if not all(texts):
            self._remarks.add("Kept {count} pair(s) with an empty input or output")
        for number, text in enumerate(texts, 1):
            yield from _pieces([text], ends_document=number == len(texts))

    def _conversation(self, conversation: Conversation) -> Iterator[Conversation]:
        messages, where, _ = conversation
        self._check_kind(where, "conversations")
        if not any(map(_says_something, messages)):
            self._remarks.add(EMPTY)
            return
        if not all(_says_something(x) for x in messages if x["role"] == "assistant"):
            self._remarks.add(
                "Kept {count} conversation(s) with an empty answer, such as {first}", where
            )
        yield conversation

    def _check_kind(self, where: str, kind: RecordKind) -> None:
        if self._first is None:
            self._first, self.kind = where, kind
        elif kind != self.kind:
            places = {kind: where, self.kind: self._first}
            one, other = (f"{places[x]} is {name}" for x, name in _KINDS.items() if x in places)
            raise ValueError(f"{one}, but {other}. Give one kind only.")


def _says_something(message: Message) -> bool:
    return bool(message["content"]) or "tool_calls" in message


def _pieces(blocks: Iterable[str], *, ends_document: bool) -> Iterator[Piece]:
    text = before = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > _PIECE_LENGTH:
            matches = (cut.match(text, start, start + _PIECE_LENGTH) for cut in _CUTS)
            end = next((match.end() for match in matches if match), start + _PIECE_LENGTH)
            yield Piece(text[start:end], False, False, before)
            start, before = end, text[max(start, end - _CONTEXT_LENGTH) : end]
        text = text[start:]
    yield Piece(text, True, ends_document, before)
