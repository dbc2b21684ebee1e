"""Joins indexed datasets and tokenized text into one sequence of tokens, or one list of pairs."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from rich.console import Console

from jaxmp.data.indexed import IndexedDataset, open_datasets
from jaxmp.data.prepare import temporary_dataset
from jaxmp.data.records import Reading, RecordKind
from jaxmp.data.sources import Sources
from jaxmp.data.tokenizer import Tokenizer
from jaxmp.data.tokenizer.unusual_tokens import remarks_on

# Every process checks the ids at every start, which would take hours for terabytes.
_MOST_BYTES_CHECKED = 2**30


class Corpus:
    """Slices like an array of all its tokens. Reading an id >= `vocab_size` is an error."""

    def __init__(
        self, name: str, datasets: Sequence[IndexedDataset], vocab_size: int, remarks: Sequence[str]
    ) -> None:
        self.name, self.remarks = name, remarks
        self._datasets, self._vocab_size = datasets, vocab_size
        are_pairs = {dataset.notes.get("pairs", False) for dataset in datasets}
        if len(are_pairs) > 1:
            raise ValueError(
                f"{name} mixes plain text with inputs and outputs. Give one kind only."
            )
        self._token_starts = [0, *itertools.accumulate(map(len, datasets))]
        self._pair_starts = [0, *itertools.accumulate(x.sequences // 2 for x in datasets)]
        self.pairs = self._pair_starts[-1] if are_pairs == {True} else 0
        self.kind: RecordKind = "pairs" if self.pairs else "text"

    def __len__(self) -> int:
        return self._token_starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        chunks = []
        while start < stop:
            index = bisect.bisect(self._token_starts, start) - 1
            dataset, first = self._datasets[index], self._token_starts[index]
            chunks.append(self._read(dataset, start - first, stop - first))
            start += len(chunks[-1])
        return np.concatenate(chunks)

    def __str__(self) -> str:
        documents = sum(dataset.documents for dataset in self._datasets)
        noun, plural = "pair" if self.pairs else "document", "" if documents == 1 else "s"
        return f"{self.name} ({documents:,} {noun}{plural}, {len(self):,} tokens)"

    def pair(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens of an input and of its output."""
        index = bisect.bisect(self._pair_starts, number) - 1
        dataset, first = self._datasets[index], 2 * (number - self._pair_starts[index])
        inputs, outputs = dataset.span(first), dataset.span(first + 1)
        return self._read(dataset, *inputs), self._read(dataset, *outputs)

    def count_pairs(self, test: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> int:
        """Returns how many pairs pass `test(input_lengths, output_lengths)`."""
        return sum(int(test(x[::2], x[1::2]).sum()) for x in self._sequence_lengths())

    def fingerprint(self) -> str:
        """Returns a SHA-256 of the tokens, which for pairs also covers where each side ends."""
        digests = [dataset.fingerprint() for dataset in self._datasets]
        if len(digests) == 1 and not self.pairs:
            return digests[0]
        digest = hashlib.sha256("".join(digests).encode())
        if self.pairs:
            for lengths in self._sequence_lengths():
                digest.update(lengths.data)
        return digest.hexdigest()

    def _sequence_lengths(self) -> Iterator[np.ndarray]:
        return (lengths for dataset in self._datasets for lengths in dataset.lengths())

    def _read(self, dataset: IndexedDataset, start: int, stop: int) -> np.ndarray:
        tokens = dataset[start:stop]
        _check_ids(dataset, start, tokens, self._vocab_size)
        return tokens.astype(np.int32)


def open_corpus(
    sources: Sources,
    tokenizer: Tokenizer | None,
    *,
    vocab_size: int | None = None,
    reading: Reading = Reading(),
    console: Console | None = None,
) -> Corpus:
    """Opens and checks prepared datasets, and tokenizes any text into a temporary one.

    Without a tokenizer, ids are checked against `vocab_size`. `console` shows the progress.
    """
    datasets, remarks = open_datasets(sources.prefixes), sources.remarks()
    for dataset in datasets:
        if tokenizer and "tokenizer" in dataset.notes:
            remarks += _check_writer(dataset, tokenizer)
        dataset.check_index()
        dataset.check_tokens()
    vocab_size = tokenizer.size if tokenizer else vocab_size or 0
    for chunk in chunks_to_check(datasets, vocab_size):
        _check_ids(*chunk, vocab_size)
    if sources.texts or not datasets:
        if tokenizer is None:
            raise ValueError("Text needs a --tokenizer: the one that wrote the prepared data.")
        text, more = temporary_dataset(sources, tokenizer, reading, console or Console(quiet=True))
        remarks = list(dict.fromkeys(remarks + more))
        datasets.append(text)
    remarks += remarks_on([dataset.notes for dataset in datasets])
    remarks += tokenizer.remarks if tokenizer else []
    return Corpus(sources.name, datasets, vocab_size, remarks)


def chunks_to_check(
    datasets: Sequence[IndexedDataset], vocab_size: int
) -> Iterator[tuple[IndexedDataset, int, np.ndarray]]:
    """Yields (dataset, start, tokens) from the datasets whose dtype can hold an invalid id."""
    datasets = [x for x in datasets if x.dtype.kind == "i" or np.iinfo(x.dtype).max >= vocab_size]
    sampled = sum(len(x) * x.dtype.itemsize for x in datasets) > _MOST_BYTES_CHECKED
    return ((x, *chunk) for x in datasets for chunk in x.chunks(sampled=sampled))


def _check_ids(dataset: IndexedDataset, start: int, tokens: np.ndarray, vocab_size: int) -> None:
    if int(tokens.min(initial=0)) >= 0 and int(tokens.max(initial=0)) < vocab_size:
        return
    index = int(((tokens < 0) | (tokens >= vocab_size)).argmax())
    fix = "Give the --tokenizer that wrote it, or without one a larger --model.vocab-size."
    if tokens[index] < 0:
        fix = "The file is damaged, or its writer's dtype was too small. Prepare it again."
    raise ValueError(
        f"{dataset.files.tokens} holds the token id {tokens[index]}, but the vocabulary has "
        f"{vocab_size} ids. It is at position {start + index:,}. {fix}"
    )


def _check_writer(dataset: IndexedDataset, tokenizer: Tokenizer) -> list[str]:
    """Refuses a dataset that `tokenizer` would encode otherwise, or remarks that it cannot tell."""
    path, writer = dataset.files.tokens, dataset.notes["tokenizer"]
    prepared = f"{path} was prepared with the tokenizer {writer['name']}"
    if writer["identity"] != tokenizer.identity:
        raise ValueError(
            f"{prepared}, but this run has {tokenizer.name}. Prepare it again with that one."
        )
    stored = dataset.notes.get("tokenizer_encoding")
    current = tokenizer.encoding_digest(dataset.notes.get("tokenizer_size", 0))
    if stored and stored != current:
        raise ValueError(
            f"{prepared}, with other added tokens or settings than {tokenizer.name} has now. "
            "Prepare it again."
        )
    if current and not stored:
        return [
            f"{path} comes from a release that counted no unknown tokens, and ignored "
            "added_tokens.json and some settings. If the tokenizer uses those, prepare it again"
        ]
    return []
