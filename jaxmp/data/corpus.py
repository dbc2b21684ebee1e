"""Indexed datasets and tokenized text as one run of tokens, or one list of pairs."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from rich.console import Console

from jaxmp.data.documents import DEFAULT_FIELD
from jaxmp.data.indexed import IndexedDataset, open_datasets
from jaxmp.data.prepare import temporary_dataset
from jaxmp.data.sources import Sources
from jaxmp.data.tokenizer import Tokenizer
from jaxmp.data.tokenizer.unusual_tokens import remarks_on

_CHECKED_WHOLE = 2**30
"""Bytes. Each process reads them at each start, which for terabytes would take hours."""


class Corpus:
    """Its length and slices are those of its tokens. It refuses ids from `vocab_size` on."""

    def __init__(
        self, name: str, parts: Sequence[IndexedDataset], vocab_size: int, remarks: Sequence[str]
    ) -> None:
        self.name, self._parts, self._vocab_size = name, parts, vocab_size
        self.remarks = remarks
        kinds = {part.notes.get("pairs", False) for part in parts}
        if len(kinds) > 1:
            raise ValueError(
                f"{name} mixes plain text with inputs and outputs. Give one kind only."
            )
        self._token_starts = [0, *itertools.accumulate(map(len, parts))]
        self._pair_starts = [0, *itertools.accumulate(part.sequences // 2 for part in parts)]
        self.pairs = self._pair_starts[-1] if kinds == {True} else 0
        """How many inputs with an output it holds."""

    def __len__(self) -> int:
        return self._token_starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        pieces = []
        while start < stop:
            number = bisect.bisect(self._token_starts, start) - 1
            part, first = self._parts[number], self._token_starts[number]
            pieces.append(self._read(part, start - first, stop - first))
            start += len(pieces[-1])
        return np.concatenate(pieces)

    def __str__(self) -> str:
        documents = sum(part.documents for part in self._parts)
        kind = "pair" if self.pairs else "document"
        return f"{self.name} ({documents:,} {kind}{'s' * (documents != 1)}, {len(self):,} tokens)"

    def pair(self, number: int) -> list[np.ndarray]:
        place = bisect.bisect(self._pair_starts, number) - 1
        part, first = self._parts[place], 2 * (number - self._pair_starts[place])
        return [self._read(part, *part.span(first + half)) for half in range(2)]

    def count_pairs(self, test: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> int:
        """How many pass `test(lengths of inputs, lengths of outputs)`."""
        chunks = (lengths for part in self._parts for lengths in part.lengths())
        return sum(int(test(x[::2], x[1::2]).sum()) for x in chunks)

    def fingerprint(self) -> str:
        prints = [part.fingerprint() for part in self._parts]
        if len(prints) == 1 and not self.pairs:
            return prints[0]
        digest = hashlib.sha256("".join(prints).encode())
        for part in self._parts if self.pairs else ():
            for lengths in part.lengths():
                digest.update(lengths.data)
        return digest.hexdigest()

    def _read(self, part: IndexedDataset, start: int, stop: int) -> np.ndarray:
        tokens = part[start:stop]
        _check_ids(part, start, tokens, self._vocab_size)
        return tokens.astype(np.int32)


def _check_ids(part: IndexedDataset, start: int, tokens: np.ndarray, vocab_size: int) -> None:
    if int(tokens.min(initial=0)) >= 0 and int(tokens.max(initial=0)) < vocab_size:
        return
    place = int(((tokens < 0) | (tokens >= vocab_size)).argmax())
    fix = "Give the --tokenizer that wrote it, or without one a larger --model.vocab-size."
    if tokens[place] < 0:
        fix = "The file is damaged, or its writer's dtype was too small. Prepare it again."
    raise ValueError(
        f"{part.files.tokens} holds the token id {tokens[place]}, but the vocabulary has "
        f"{vocab_size} ids. It is at position {start + place:,}. {fix}"
    )


def _check_writer(part: IndexedDataset, tokenizer: Tokenizer) -> list[str]:
    """Refuses a dataset that `tokenizer` would encode otherwise. Returns what stays in doubt."""
    writer, encoding = part.notes["tokenizer"], part.notes.get("tokenizer_encoding")
    prepared = f"{part.files.tokens} was prepared with the tokenizer {writer['name']}"
    if writer["identity"] != tokenizer.identity:
        raise ValueError(
            f"{prepared}, but this run has {tokenizer.name}. Prepare it again with that one."
        )
    own = tokenizer.encoding(part.notes.get("tokenizer_size", 0))
    if encoding and encoding != own:
        raise ValueError(
            f"{prepared}, with other added tokens or settings than {tokenizer.name} has now. "
            "Prepare it again."
        )
    if own and not encoding:
        return [
            f"{part.files.tokens} comes from a release that counted no unknown tokens, and ignored "
            "added_tokens.json and some settings. If the tokenizer has such, prepare it again"
        ]
    return []


def doubtful_pieces(
    parts: Sequence[IndexedDataset], vocab_size: int
) -> Iterator[tuple[IndexedDataset, int, np.ndarray]]:
    """The tokens to look at before a run, each with its dataset and its place there."""
    parts = [x for x in parts if x.dtype.kind == "i" or np.iinfo(x.dtype).max >= vocab_size]
    whole = sum(len(part) * part.dtype.itemsize for part in parts) <= _CHECKED_WHOLE
    return ((part, *piece) for part in parts for piece in part.pieces(whole=whole))


def open_corpus(
    sources: Sources,
    tokenizer: Tokenizer | None,
    *,
    vocab_size: int | None = None,
    field: str = DEFAULT_FIELD,
    console: Console | None = None,
) -> Corpus:
    """Text is tokenized into a temporary file, which lasts as long as the corpus.

    `vocab_size` is for datasets whose tokenizer is unknown.
    """
    parts, remarks = open_datasets(sources.prefixes), sources.remarks()
    for part in parts:
        if tokenizer and "tokenizer" in part.notes:
            remarks += _check_writer(part, tokenizer)
        part.check_index()
        part.check_tokens()
    vocab_size = tokenizer.size if tokenizer else vocab_size or 0
    for piece in doubtful_pieces(parts, vocab_size):
        _check_ids(*piece, vocab_size)
    if sources.texts or not parts:
        if tokenizer is None:
            raise ValueError("Text needs a --tokenizer: the one that wrote the prepared data.")
        text, more = temporary_dataset(sources, tokenizer, field, console or Console(quiet=True))
        remarks = list(dict.fromkeys(remarks + more))
        parts.append(text)
    remarks += remarks_on([part.notes for part in parts])
    remarks += tokenizer.remarks if tokenizer else []
    return Corpus(sources.name, parts, vocab_size, remarks)
