"""Counts the documents whose text gave unknown or special tokens."""

import collections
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
    """Counts such documents for a dataset's notes. Give it each document without its end token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._kinds = dict.fromkeys(tokenizer.special_ids, _SPECIAL)
        if tokenizer.unknown is not None:
            self._kinds[tokenizer.unknown] = _UNKNOWN
        self._is_unusual = np.zeros(tokenizer.size, bool)
        self._is_unusual[list(self._kinds)] = True
        self._in_document: set[str] = set()
        self.counts = collections.Counter[str]()

    def add(self, tokens: np.ndarray) -> None:
        if self._kinds:
            found = tokens[self._is_unusual[tokens]].tolist()
            self._in_document.update(self._kinds[token] for token in found)

    def end_document(self) -> None:
        self.counts.update(self._in_document)
        self._in_document.clear()


def remarks_on(notes: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns a sentence for each kind of unusual token that the notes of some datasets count."""
    totals = {name: sum(counts.get(name, 0) for counts in notes) for name in _REMARKS}
    return [f"{total:,} record(s) {_REMARKS[name]}" for name, total in totals.items() if total]
