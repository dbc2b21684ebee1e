"""Cuts text and JSON Lines files into documents, and those into pieces that fit in memory."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxmp.data.conversation import Conversation
from jaxmp.data.records import Reading, RecordKind, RecordReader
from jaxmp.data.sources import Sources
from jaxmp.data.text import NotTextError, Progress, text_blocks, without_line_marks

_RECORD_SUFFIXES = (".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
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
    """Iterates over pieces. A text file or a record is one document; a pair has two sequences."""

    def __init__(self, sources: Sources, reading: Reading, progress: Progress) -> None:
        self._sources, self._progress = sources, progress
        self._reading, self._reader = reading, RecordReader(reading.field_sets())
        self._first: str | None = None
        self.kind: RecordKind = "text"
        self._binary: list[Path] = []
        self._empty_files: list[Path] = []
        self._plain: list[Path] = []
        self._plain_json: list[Path] = []
        self._records_seen = self._empty = self._half_empty = 0

    def remarks(self) -> list[str]:
        """Returns sentences on what was left out, or may not be what the user meant."""
        remarks = self._sources.remarks()
        if self._empty:
            remarks.append(f"Left out {self._empty:,} empty record(s)")
        if self._half_empty:
            remarks.append(f"Kept {self._half_empty:,} pair(s) with an empty input or output")
        if self._reader.misspelling:
            remarks.append(self._reader.misspelling)
        for kind, files in (("binary", self._binary), ("empty", self._empty_files)):
            if files:
                remarks.append(f"Left out {len(files):,} {kind} file(s), such as {files[0]}")
        # Plain text deserves a remark if it lies among records, or looks like JSON.
        if plain := (self._plain if self._records_seen else self._plain_json):
            remarks.append(f"Read {len(plain):,} file(s) as plain text, such as {plain[0]}")
        return remarks

    def __iter__(self) -> Iterator[Piece | Conversation]:
        for path in self._sources.texts:
            blocks = without_line_marks(text_blocks(path, self._progress))
            is_explicit = path in self._sources.named or _suffix(path) in _RECORD_SUFFIXES
            try:
                start = next(blocks, "")
            except NotTextError:
                if is_explicit:
                    raise
                self._binary.append(path)
                continue
            blocks = itertools.chain([start], blocks)
            if not start:
                if is_explicit:  # Others get no remark: source folders hold many empty files.
                    self._empty_files.append(path)
            elif self._holds_records(path, start):
                yield from self._records(path, blocks)
            else:
                self._check_kind(str(path), is_pair=False)
                self._plain.append(path)
                if _JSON_START.match(start):
                    self._plain_json.append(path)
                yield from _pieces(blocks, ends_document=True)

    def _holds_records(self, path: Path, start: str) -> bool:
        is_json = _suffix(path) == ".json"
        if _suffix(path) in _RECORD_SUFFIXES or (is_json and path in self._sources.named):
            return True
        # A shard may have any name, and a folder's .json may be some program's settings.
        first, _, rest = start.lstrip().partition("\n")
        return self._reader.recognizes(first) or (is_json and first[:1] == rest.lstrip()[:1] == "{")

    def _records(self, path: Path, blocks: Iterator[str]) -> Iterator[Piece | Conversation]:
        for where, texts in self._reader.read(path, blocks):
            self._check_kind(where, is_pair=len(texts) == 2)
            if not any(texts):
                self._empty += 1
                continue
            self._records_seen += 1
            self._half_empty += not all(texts)
            if self.kind == "conversations":
                turns = zip(("user", "assistant"), texts, strict=True)
                yield Conversation([{"role": x, "content": text} for x, text in turns], where)
                continue
            for number, text in enumerate(texts, 1):
                yield from _pieces([text], ends_document=number == len(texts))

    def _check_kind(self, where: str, *, is_pair: bool) -> None:
        if self._first is None:
            self._first = where
            if is_pair:
                self.kind = "conversations" if self._reading.pairs_as_conversations else "pairs"
        elif is_pair != (self.kind != "text"):
            pair, text = (where, self._first) if is_pair else (self._first, where)
            raise ValueError(
                f"{pair} is an input with an output, but {text} is plain text. Give one kind only."
            )


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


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
