"""Makes samples in which every token of every document is a target exactly once.

Training's windows skip the first token of each and the corpus's last few. To measure a model, each
document is scored on its own instead, as EleutherAI's lm-evaluation-harness does it. Its first
token follows the token that starts a text, or else the one that ends a text. A document that is
longer than the sequence goes on in the next, with only the previous token before it.
"""

import functools
from collections.abc import Iterator

import numpy as np

from jaxmp.data.corpus import Corpus
from jaxmp.data.supervised import Supervised
from jaxmp.data.tokenizer import Tokenizer


class WholeDocuments(Supervised):
    """Without a tokenizer nothing can precede a document, so its first token is no target."""

    def __init__(self, corpus: Corpus, length: int, tokenizer: Tokenizer | None) -> None:
        super().__init__(corpus, length)
        self._tokenizer = tokenizer
        starts = np.unique(corpus.document_starts(0, len(corpus)))
        stops = np.concatenate([starts[1:], [len(corpus)]])
        if tokenizer is None:
            self._context, starts = None, starts + 1
        else:
            start, end = tokenizer.document_start, tokenizer.document_end
            choices = start, end, tokenizer.end, *tokenizer.encode("\n")[-1:]
            self._context = next((token for token in choices if token is not None), 0)
            # The tokens that frame a document are none of its text.
            starts, stops = starts + self._holds(starts, start), stops - self._holds(stops - 1, end)
        self._starts, self._stops = starts, np.maximum(stops, starts)
        windows = -(-(self._stops - starts) // length)
        self._windows_before = np.concatenate([[0], windows.cumsum()])
        self.count = int(self._windows_before[-1])
        self.description = f"every token of each document, after up to {length} earlier ones"

    def tokens(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        document, start, stop = self._spans(np.array(number))
        if start > self._starts[document] or self._context is None:
            ids = self.corpus[int(start) - 1 : int(stop)]
        else:
            ids = np.concatenate([[self._context], self.corpus[int(start) : int(stop)]])
        return ids, np.arange(len(ids)) > 0

    def sizes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        _, starts, stops = self._spans(np.arange(self.count))
        yield stops - starts + 1, stops - starts

    def shortage(self, needed: int) -> str:
        return f"{self.corpus.name} has no token to predict. Give more text."

    @functools.cached_property
    def bytes(self) -> int | None:
        """Returns the size in UTF-8 of the text that the targets spell."""
        if (tokenizer := self._tokenizer) is None:
            return None
        spans = zip(self._starts.tolist(), self._stops.tolist(), strict=True)
        texts = (tokenizer.decode(self.corpus[a:b].tolist()) for a, b in spans if a < b)
        return sum(len(text.encode()) for text in texts)

    def _spans(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the samples' documents, and where their targets start and stop in the corpus."""
        documents = np.searchsorted(self._windows_before, numbers, "right") - 1
        starts = self._starts[documents] + (numbers - self._windows_before[documents]) * self.length
        return documents, starts, np.minimum(starts + self.length, self._stops[documents])

    def _holds(self, places: np.ndarray, token: int | None) -> np.ndarray:
        found = (token is not None and self.corpus[x : x + 1][0] == token for x in places.tolist())
        return np.fromiter(found, int, len(places))
