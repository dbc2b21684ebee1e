"""Cuts text and JSON Lines files into documents, and those into pieces that fit in memory."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxmp.data.sources import Sources
from jaxmp.data.text import NotTextError, Progress, lines_of, text_blocks

DEFAULT_FIELD = "text"

_PAIR_FIELDS = (  # The last is the output. The others are joined, with an empty line between.
    ("instruction", "input", "output"),
    ("instruction", "output"),
    ("input", "output"),
    ("prompt", "completion"),
)
_PIECE = 2**15
# A tokenizer starts a token anyway before a lone space, and nearly always before any other blank.
_CUTS = (re.compile(r".*\S(?= \S)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))


class Piece(NamedTuple):
    text: str
    ends_sequence: bool
    ends_document: bool


class Documents:
    """A text file is one document, and so is a record. A pair is a document of two sequences."""

    def __init__(self, sources: Sources, field: str, progress: Progress) -> None:
        self._sources, self._field, self._progress = sources, field, progress
        self._first: str | None = None
        self.are_pairs = False
        self._binary: list[Path] = []
        self._plain: list[Path] = []
        self._records_seen = self._empty = self._half_empty = 0

    def remarks(self) -> list[str]:
        """On what was left out, or may not be what the user meant."""
        remarks = []
        if self._empty:
            remarks.append(f"Left out {self._empty:,} empty record(s)")
        if self._half_empty:
            remarks.append(f"Kept {self._half_empty:,} pair(s) with an empty input or output")
        if binary := self._binary:
            remarks.append(f"Left out {len(binary):,} binary file(s), such as {binary[0]}")
        if self._records_seen and (plain := self._plain):
            remarks.append(f"Read {len(plain):,} file(s) as plain text, such as {plain[0]}")
        return remarks

    def __iter__(self) -> Iterator[Piece]:
        for path in self._sources.texts:
            blocks = text_blocks(path, self._progress)
            try:
                start = next(blocks, "")
            except NotTextError:
                if path in self._sources.named:
                    raise
                self._binary.append(path)
                continue
            blocks = itertools.chain([start], blocks)
            if self._holds_records(path, start):
                yield from self._records(path, blocks)
            elif start:
                self._expect(False, str(path))
                self._plain.append(path)
                yield from _pieces(blocks, ends_document=True)

    def _holds_records(self, path: Path, start: str) -> bool:
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix in (".jsonl", ".ndjson") or (suffix == ".json" and path in self._sources.named):
            return True
        # A shard may have any name, and a folder's .json may be some program's settings.
        first, second, *_ = [*start.lstrip().split("\n", 2), ""]
        names = "|".join(map(re.escape, {self._field, *(pair[0] for pair in _PAIR_FIELDS)}))
        has_field = re.search(rf'"({names})"\s*:\s*"', first) is not None
        return first.startswith("{") and (has_field or (suffix == ".json" and second[:1] == "{"))

    def _records(self, path: Path, blocks: Iterator[str]) -> Iterator[Piece]:
        for number, line in enumerate(lines_of(blocks), 1):
            if not line.strip():
                continue
            where = f"{path}, line {number}"
            texts = self._texts(_parse(line, where), where)
            self._expect(len(texts) == 2, where)
            if not any(texts):
                self._empty += 1
                continue
            self._records_seen += 1
            self._half_empty += not all(texts)
            for place, text in enumerate(texts, 1):
                yield from _pieces([text], ends_document=place == len(texts))

    def _texts(self, record: dict[str, Any], where: str) -> list[str]:
        options = [(self._field,), *_PAIR_FIELDS * (self._field == DEFAULT_FIELD)]
        names = next((names for names in options if all(n in record for n in names)), None)
        if names is None:
            raise ValueError(
                f'{where} has the fields {list(record)}. A record needs "{self._field}", or '
                '"input" and "output", or "prompt" and "completion". --text-field names another.'
            )
        for name in names:
            if not isinstance(record[name], str):
                found = json.dumps(record[name])[:40]
                raise ValueError(f'{where}: "{name}" is {found}. Make it a string, in quotes.')
            try:
                record[name].encode()
            except UnicodeEncodeError:
                raise ValueError(
                    f'{where}: "{name}" holds half of a surrogate pair. Remove that escape.'
                ) from None
        *given, last = (record[name] for name in names)
        return ["\n\n".join(filter(None, given)), last] if given else [last]

    def _expect(self, is_pair: bool, where: str) -> None:
        if self._first is None:
            self._first, self.are_pairs = where, is_pair
        elif is_pair != self.are_pairs:
            pair, text = (where, self._first) if is_pair else (self._first, where)
            raise ValueError(
                f"{pair} is an input with an output, but {text} is plain text. Give one kind only."
            )


def _parse(line: str, where: str) -> dict[str, Any]:
    fix = "JSON Lines has one whole object on each line."
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{where} is not valid JSON: {error.msg}, column {error.colno}. {fix}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} cannot be read: {error}. Mend or remove it.") from None
    if not isinstance(record, dict):
        raise ValueError(f"{where} is not a JSON object. {fix}")
    return record


def _pieces(blocks: Iterable[str], *, ends_document: bool) -> Iterator[Piece]:
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > _PIECE:
            matches = (cut.match(text, start, start + _PIECE) for cut in _CUTS)
            end = next((match.end() for match in matches if match), start + _PIECE)
            yield Piece(text[start:end], False, False)
            start = end
        text = text[start:]
    yield Piece(text, True, ends_document)
