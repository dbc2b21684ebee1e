"""Tokenizes documents into a dataset's writer, a batch at a time."""

import contextlib
import datetime
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from jaxmp.data.conversation import Conversation
from jaxmp.data.documents import Documents, Piece
from jaxmp.data.ending import Ending
from jaxmp.data.indexed import Writer
from jaxmp.data.remarks import Remarks
from jaxmp.data.tokenizer.base import Tokenizer
from jaxmp.data.tokenizer.unusual_tokens import UnusualTokens

_BATCH_CHARACTERS, _BATCH_PIECES = 2**19, 2**12
_UNANSWERED = (
    "Left out {count} conversation(s) with no assistant's turn to train on, such as {first}"
)

type Writing = Callable[[], contextlib.AbstractContextManager[None]]
"""It encloses only writes, so that an unreadable source is not reported as a full disk."""


class NeedsTemplateError(ValueError):
    """The records are conversations, and the tokenizer has no chat template."""


class Tokenizing:
    """Writes text, pairs or conversations. `today` is the date that a chat template sees."""

    def __init__(
        self, tokenizer: Tokenizer, writer: Writer, writing: Writing, today: datetime.date
    ) -> None:
        self._tokenizer, self._writer, self._writing = tokenizer, writer, writing
        self._today, self._unusual = today, UnusualTokens(tokenizer)
        self._starts_document = True
        self._remarks = Remarks()

    def write(self, documents: Documents) -> dict[str, Any]:
        """Returns the notes that say what was written, and how."""
        for batch in _batches(documents):
            if documents.kind == "conversations":
                self._write_conversations(batch)
            else:
                self._write_pieces(batch, is_text=documents.kind == "text")
        tokenizer = self._tokenizer
        notes: dict[str, Any] = {"pairs": documents.kind == "pairs"}
        notes["tokenizer"] = tokenizer.described()
        if encoding := tokenizer.encoding_digest(tokenizer.size):
            notes |= {"tokenizer_size": tokenizer.size, "tokenizer_encoding": encoding}
        if documents.kind == "text" and tokenizer.document_start is not None:
            notes["document_start"] = tokenizer.document_start
        if documents.kind == "conversations" and (template := tokenizer.chat_template):
            setting = tokenizer.settings["chat_template"]
            notes["chat_template"] = {"name": template.name, "template": setting}
        return notes | self._unusual.counts

    def remarks(self) -> list[str]:
        return self._remarks.sentences()

    def _write_pieces(self, batch: list[Piece], *, is_text: bool) -> None:
        """Frames each document of text. A pair gets its first and last token from the objective."""
        tokenizer, writer = self._tokenizer, self._writer
        start, end = tokenizer.document_start, tokenizer.document_end
        texts = [_with_line_feed(x) if is_text and end is None else x.text for x in batch]
        encoded = tokenizer.encode_after([piece.before for piece in batch], texts)
        with self._writing():
            for piece, tokens in zip(batch, encoded, strict=True):
                self._unusual.add(tokens)
                if is_text and piece.ends_document and end is not None:
                    tokens = Ending(end, not tokenizer.legacy_encoding).append_to(tokens)
                if is_text and self._starts_document and start not in (None, *tokens[:1]):
                    writer.add(np.array([start]))
                writer.add(tokens)
                if piece.ends_sequence:
                    writer.end_sequence()
                if piece.ends_document:
                    writer.end_document()
                    self._unusual.end_document()
                self._starts_document = piece.ends_document

    def _write_conversations(self, batch: list[Conversation]) -> None:
        """Writes each as a document whose sequences are untrained and trained in turn."""
        if (template := self._tokenizer.chat_template) is None:
            raise NeedsTemplateError(self._tokenizer.no_chat_template())
        encoded = template.encode(batch, self._today, self._remarks)
        added = self._tokenizer.added_tokens
        spelled_out = re.compile("|".join(map(re.escape, added)) or "(?!)")
        unknown = self._tokenizer.unknown
        with self._writing():
            for conversation, (ids, is_trained) in zip(batch, encoded, strict=True):
                if not is_trained[1:].any():
                    self._remarks.add(_UNANSWERED, conversation.where)
                    continue
                # The template's own special tokens are no surprise, so only the messages count.
                found = [added[x] for x in spelled_out.findall(_contents(conversation))]
                self._unusual.add(np.array(found, int))
                if unknown is not None:
                    self._unusual.add(ids[ids == unknown])
                self._unusual.end_document()
                changes = np.flatnonzero(is_trained != np.append(False, is_trained[:-1]))
                for start, stop in itertools.pairwise([0, *changes.tolist(), len(ids)]):
                    self._writer.add(ids[start:stop])
                    self._writer.end_sequence()
                self._writer.end_document()


def _contents(conversation: Conversation) -> str:
    return "\n".join(str(value) for message in conversation.messages for value in message.values())


def _with_line_feed(piece: Piece) -> str:
    return piece.text.removesuffix("\n") + "\n" if piece.ends_document else piece.text


def _batches(items: Iterable[Piece | Conversation]) -> Iterator[list[Any]]:
    batch: list[Piece | Conversation] = []
    characters = 0
    for item in items:
        batch.append(item)
        characters += len(item.text if isinstance(item, Piece) else _contents(item))
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    yield batch
