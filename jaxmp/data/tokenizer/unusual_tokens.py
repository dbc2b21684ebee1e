"""Counts the documents whose text gave unknown or special tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxmp.data.tokenizer.base import Tokenizer

_UNKNOWN, _SPECIAL = "with_unknown_tokens", "with_special_tokens"
_REMARKS = {
    _UNKNOWN: "hold unknown tokens: the tokenizer lacks some of their characters, so the model "
    "can neither read nor write those",
    _SPECIAL: "spell out special tokens, which the model takes as those tokens and not as text",
}


class UnusualTokens:
    """It takes the tokens of each document's text, before the end token is added."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._notes = dict.fromkeys(tokenizer.special_ids, _SPECIAL)
        if tokenizer.unknown is not None:
            self._notes[tokenizer.unknown] = _UNKNOWN
        self._is_unusual = np.zeros(tokenizer.size, bool)
        self._is_unusual[list(self._notes)] = True
        self._in_document: set[str] = set()
        self.counts: dict[str, int] = {}
        """The numbers of documents, as a prepared dataset's notes hold them."""

    def add(self, tokens: np.ndarray) -> None:
        if self._notes:
            found = tokens[self._is_unusual[tokens]].tolist()
            self._in_document.update(self._notes[token] for token in found)

    def end_document(self) -> None:
        for note in self._in_document:
            self.counts[note] = self.counts.get(note, 0) + 1
        self._in_document.clear()


def remarks_on(notes: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns a sentence for each kind of unusual token that the notes of some datasets count."""
    totals = {name: sum(own.get(name, 0) for own in notes) for name in _REMARKS}
    return [f"{total:,} record(s) {_REMARKS[name]}" for name, total in totals.items() if total]
