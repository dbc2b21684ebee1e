"""Joins indexed datasets and tokenized text into one stream of tokens, or one list of records."""

import bisect
import datetime
import functools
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
_PLURALS: dict[RecordKind, str] = {
    "text": "plain text",
    "pairs": "inputs and outputs",
    "conversations": "conversations",
}


class Corpus:
    """Slices like an array of all its tokens. Reading an id >= `vocab_size` is an error."""

    def __init__(
        self, name: str, datasets: Sequence[IndexedDataset], vocab_size: int, remarks: Sequence[str]
    ) -> None:
        self.name, self.remarks = name, remarks
        self._datasets, self._vocab_size = datasets, vocab_size
        kinds = [kind for kind in _PLURALS if any(x.kind == kind for x in datasets)]
        if len(kinds) > 1:
            mixed = " with ".join(_PLURALS[kind] for kind in kinds[:2])
            raise ValueError(f"{name} mixes {mixed}. Give one kind only.")
        self.kind: RecordKind = kinds[0]
        self._token_starts = [0, *itertools.accumulate(map(len, datasets))]
        self._documents_before = [0, *itertools.accumulate(x.documents for x in datasets)]
        self.records = self._documents_before[-1]
        self.pairs = self.records if self.kind == "pairs" else 0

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
        noun = "document" if self.kind == "text" else self.kind.removesuffix("s")
        plural = "" if self.records == 1 else "s"
        return f"{self.name} ({self.records:,} {noun}{plural}, {len(self):,} tokens)"

    def pair(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens of an input and of its output."""
        dataset, number = self._find_document(number)
        inputs, outputs = dataset.span(2 * number), dataset.span(2 * number + 1)
        return self._read(dataset, *inputs), self._read(dataset, *outputs)

    def pair_lengths(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the lengths of all inputs and of their outputs, in chunks."""
        return ((x[::2], x[1::2]) for x in self._sequence_lengths())

    def count_pairs(self, test: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> int:
        """Returns how many pairs pass `test(input_lengths, output_lengths)`."""
        return sum(int(test(*lengths).sum()) for lengths in self.pair_lengths())

    def conversation(self, number: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a conversation's first `limit` tokens, and whether each is trained."""
        dataset, number = self._find_document(number)
        start, lengths = dataset.document(number)
        stops = np.minimum(lengths.cumsum(), limit)
        is_trained = (np.arange(len(stops)) % 2 == 1).repeat(np.diff(stops, prepend=0))
        return self._read(dataset, start, start + len(is_trained)), is_trained

    def sequences_by_document(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields, for some documents at a time, their sequences' lengths and their boundaries."""
        return (chunk for dataset in self._datasets for chunk in dataset.sequences_by_document())

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """Returns the indices from `start` to before `stop` at which a document's tokens start."""
        found = []
        first = bisect.bisect(self._token_starts, start) - 1
        for index in range(first, bisect.bisect_left(self._token_starts, stop)):
            dataset, offset = self._datasets[index], self._token_starts[index]
            if offset >= start:  # This holds for a dataset whose index lists no documents too.
                found.append(np.array([offset]))
            found.append(offset + dataset.document_starts(start - offset, stop - offset))
        return np.concatenate(found)

    def fingerprint(self) -> str:
        """Returns a SHA-256 of the tokens, which also covers where a record's parts end."""
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        digests = [dataset.fingerprint() for dataset in self._datasets]
        if self.kind == "conversations":
            digests += [dataset.notes["index_sha256"] for dataset in self._datasets]
        if len(digests) == 1 and not self.pairs:
            return digests[0]
        digest = hashlib.sha256("".join(digests).encode())
        if self.pairs:
            for lengths in self._sequence_lengths():
                digest.update(lengths.data)
        return digest.hexdigest()

    def _find_document(self, number: int) -> tuple[IndexedDataset, int]:
        index = bisect.bisect(self._documents_before, number) - 1
        return self._datasets[index], number - self._documents_before[index]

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
    today: datetime.date | None = None,
    console: Console | None = None,
) -> Corpus:
    """Opens and checks prepared datasets, and tokenizes any text into a temporary one.

    Without a tokenizer, ids are checked against `vocab_size`. `today` is the date that a chat
    template sees, and `console` shows the progress.
    """
    datasets, remarks = open_datasets(sources.prefixes), sources.remarks()
    for dataset in datasets:
        if tokenizer and "tokenizer" in dataset.notes:
            remarks += _check_writer(dataset, tokenizer)
        dataset.check_index()
        dataset.check_tokens()
    remarks += _check_framing(datasets, tokenizer, reading) if tokenizer else []
    vocab_size = tokenizer.size if tokenizer else vocab_size or 0
    for chunk in chunks_to_check(datasets, vocab_size, sources.blended):
        _check_ids(*chunk, vocab_size)
    if sources.texts or not datasets:
        if tokenizer is None:
            raise ValueError("Text needs a --tokenizer: the one that wrote the prepared data.")
        today, console = today or datetime.date.today(), console or Console(quiet=True)
        text, more = temporary_dataset(sources, tokenizer, reading, today, console)
        remarks = list(dict.fromkeys(remarks + more))
        datasets.append(text)
    remarks += remarks_on([dataset.notes for dataset in datasets])
    remarks += tokenizer.remarks if tokenizer else []
    return Corpus(sources.name, datasets, vocab_size, remarks)


def chunks_to_check(
    datasets: Sequence[IndexedDataset], vocab_size: int, corpora: int = 1
) -> Iterator[tuple[IndexedDataset, int, np.ndarray]]:
    """Yields (dataset, start, tokens) from the datasets whose dtype can hold an invalid id."""
    datasets = [x for x in datasets if x.dtype.kind == "i" or np.iinfo(x.dtype).max >= vocab_size]
    sampled = sum(len(x) * x.dtype.itemsize for x in datasets) > _MOST_BYTES_CHECKED / corpora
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


def _check_framing(
    datasets: Sequence[IndexedDataset], tokenizer: Tokenizer, reading: Reading
) -> list[str]:
    """Refuses another chat template, and remarks on datasets that lack the template or the BOS."""
    plain_pairs, without_start = [], []
    for dataset in (x for x in datasets if "tokenizer" in x.notes):
        path, template = dataset.files.tokens, dataset.notes.get("chat_template")
        if template and template["template"] != tokenizer.settings.get("chat_template"):
            raise ValueError(
                f"{path} was prepared with the chat template of {template['name']}, and this run "
                "has another. Leave --chat-template out, or prepare all the data with the same one."
            )
        if dataset.kind == "pairs" and reading.pairs_as_conversations:
            plain_pairs.append(path)
        starts = None, dataset.notes.get("document_start")
        if dataset.kind == "text" and tokenizer.document_start not in starts:
            without_start.append(path)
    lacks = {
        "the chat template, so their pairs train as plain text and not as chats": plain_pairs,
        "the token that the tokenizer puts before a text": without_start,
    }
    return [
        f"{len(paths):,} dataset(s), such as {paths[0]}, were prepared without {what}. To add it, "
        "prepare them again"
        for what, paths in lacks.items()
        if paths
    ]
