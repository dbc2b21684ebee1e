"""Reads and writes Megatron's indexed dataset, a .bin file with its .idx.

The .bin holds all token ids end to end. They form sequences, and consecutive sequences form
documents. The .idx is little-endian: a header (magic, version 1, dtype code, number of sequences,
number of document boundaries), each sequence's length in tokens as int32, each sequence's offset
in bytes as int64, and the boundaries as int64 sequence numbers, from 0 to the end.

A pair is a document of two sequences. A conversation is a document whose sequences are untrained
and trained in turn, so the index itself says which tokens have a loss.
"""

import bisect
import contextlib
import functools
import hashlib
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxmp.data.indexed_files import MAGIC, NOTES_VERSION, files_of, kind_of, read_notes
from jaxmp.data.mapped_file import MappedFile, make_room_for
from jaxmp.utils import json_text

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LONGEST_SEQUENCE = 2**31 - 1
_CHUNK, _DOCUMENT_CHUNK, _SEARCH_BLOCK = 2**18, 2**16, 2**10
_SAMPLES, _SAMPLE_BYTES = 1024, 2**14
_COPY_AGAIN = "Copy the dataset's files again, or prepare it again."


class IndexedDataset:
    """Slices like an array of its tokens. Opening it checks only the header and the file sizes."""

    def __init__(self, prefix: Path) -> None:
        self.files, self.notes = files_of(prefix), read_notes(prefix)
        self.kind = kind_of(self.notes)
        for file in self.files[:2]:
            if not file.is_file():
                other = next(filter(Path.is_file, self.files), prefix)
                raise FileNotFoundError(f"{other} needs {file.name} beside it. Bring that too.")
        self._tokens, self._index = MappedFile(self.files.tokens), MappedFile(self.files.index)
        self._is_large = self._tokens.size > _SAMPLES * _SAMPLE_BYTES
        self.dtype, self.sequences, self.documents = self._read_header()
        self._offsets_start = _HEADER.size + 4 * self.sequences
        self._boundaries_start = self._offsets_start + 8 * self.sequences
        self._block_starts: dict[int, int] = {}
        expected = self.span(self.sequences - 1)[1] * self.dtype.itemsize if self.sequences else 0
        noted = self.notes.get("tokens", len(self)) * self.dtype.itemsize
        for size, other in ((expected, self.files.index), (noted, self.files.notes)):
            if size != self._tokens.size:
                cut = ", so it may be truncated" if self._tokens.size < size else ""
                raise ValueError(
                    f"{self.files.tokens}, of {self._tokens.size:,} bytes, is not the file that "
                    f"{other.name} describes. That has {size:,}{cut}. {_COPY_AGAIN}"
                )

    def __len__(self) -> int:
        return self._tokens.size // self.dtype.itemsize

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        return self._tokens.read(self.dtype, start * self.dtype.itemsize, max(stop - start, 0))

    def span(self, sequence: int) -> tuple[int, int]:
        """Returns the indices at which a sequence's tokens start and stop."""
        [length] = self._index.read("<i4", _HEADER.size + 4 * sequence, 1).tolist()
        [offset] = self._index.read("<i8", self._offsets_start + 8 * sequence, 1).tolist()
        start = offset // self.dtype.itemsize
        return start, start + length

    def lengths(self) -> Iterator[np.ndarray]:
        """Yields the lengths of all sequences, in chunks of an even size that split no pair."""
        return self._column("<i4", _HEADER.size, self.sequences)

    def document(self, number: int) -> tuple[int, np.ndarray]:
        """Returns the index of a document's first token, and the lengths of its sequences."""
        first, stop = self._boundaries(number, number + 2).tolist()
        return self.span(first)[0], self._lengths(first, stop)

    def sequences_by_document(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields, for some documents at a time, their sequences' lengths and their boundaries."""
        for start in range(0, self.documents, _DOCUMENT_CHUNK):
            boundaries = self._boundaries(start, min(start + _DOCUMENT_CHUNK, self.documents) + 1)
            yield self._lengths(boundaries[0], boundaries[-1]), boundaries - boundaries[0]

    def document_starts(self, start: int, stop: int) -> np.ndarray:
        """Returns the indices from `start` to before `stop` at which a document's tokens start."""
        # A binary search finds the blocks of documents that may hold them, which are read whole.
        blocks = range(0, self.documents, _SEARCH_BLOCK)
        first = max(bisect.bisect_left(blocks, start, key=self._block_start) - 1, 0)
        last = bisect.bisect_left(blocks, stop, first, key=self._block_start)
        starts = self._starts(first * _SEARCH_BLOCK, min(last * _SEARCH_BLOCK, self.documents))
        return starts[(start <= starts) & (starts < min(stop, len(self)))]

    def chunks(self, *, sampled: bool) -> Iterator[tuple[int, np.ndarray]]:
        """Yields (start, tokens) for the entire file, or for 1024 spaced chunks if `sampled`."""
        # Notes and runs store a digest of the samples, so where they lie must never change.
        width = _SAMPLE_BYTES // self.dtype.itemsize if sampled else _CHUNK
        starts: Sequence[int] = range(0, len(self), width)
        if sampled and len(starts) > _SAMPLES:
            starts = [n * (len(self) - width) // (_SAMPLES - 1) for n in range(_SAMPLES)]
        return ((start, self[start : start + width]) for start in starts)

    def check_tokens(self) -> None:
        """Compares the tokens with the notes' SHA-256. A large file is only sampled."""
        noted = self.notes.get("sampled_sha256" if self._is_large else "sha256")
        if noted is not None and noted != self._sampled_digest:
            raise ValueError(
                f"{self.files.tokens} has changed since it was prepared: its tokens lack the "
                f"SHA-256 that {self.files.notes.name} gives. {_COPY_AGAIN}"
            )

    def check_index(self) -> None:
        """Checks that all sequences lie end to end, and that the documents are in order."""
        start, end = self._offsets_start, 0
        columns = zip(self.lengths(), self._column("<i8", start, self.sequences), strict=True)
        for number, (lengths, offsets) in enumerate(columns):
            sizes = lengths.astype(np.int64) * self.dtype.itemsize
            ends = end + sizes.cumsum()
            if (is_wrong := (sizes < 0) | (offsets != ends - sizes)).any():
                wrong = number * _CHUNK + is_wrong.argmax()
                raise self._damaged(f"the lengths and offsets disagree at sequence {wrong:,}")
            end = int(ends[-1])
        start, last = self._boundaries_start, 0
        for boundaries in self._column("<i8", start, (self._index.size - start) // 8):
            is_unordered = (boundaries < np.append(last, boundaries[:-1])).any()
            if is_unordered or boundaries[-1] > self.sequences:
                raise self._damaged("its documents are not in the order of its sequences")
            last = boundaries[-1]
        if self.notes.get("pairs") and self.sequences != 2 * self.documents:
            raise self._damaged(f"it does not hold the pairs that {self.files.notes.name} names")
        if self.kind == "conversations" and self.notes["index_sha256"] != _sha256(self.files.index):
            raise self._damaged(f"it lacks the SHA-256 that {self.files.notes.name} gives")

    def fingerprint(self) -> str:
        """Returns the tokens' SHA-256. A large file takes it from its notes, or is sampled."""
        if "sha256" in self.notes and self._is_large:
            return self.notes["sha256"]
        return self._sampled_digest

    @functools.cached_property
    def _sampled_digest(self) -> str:
        digest = hashlib.sha256()
        for _, tokens in self.chunks(sampled=True):
            digest.update(tokens.data)
        return digest.hexdigest()

    def _block_start(self, document: int) -> int:
        if document not in self._block_starts:
            self._block_starts[document] = int(self._starts(document, document + 1)[0])
        return self._block_starts[document]

    def _starts(self, first: int, stop: int) -> np.ndarray:
        """Returns the index of the first token of each document from `first` to before `stop`."""
        if not len(sequences := self._boundaries(first, stop)):
            return sequences
        low, high = int(sequences[0]), min(int(sequences[-1]) + 1, self.sequences)
        offsets = self._index.read("<i8", self._offsets_start + 8 * low, high - low)
        # A document with no sequence may come last, and starts where the file ends.
        return np.append(offsets // self.dtype.itemsize, len(self))[sequences - low]

    def _boundaries(self, start: int, stop: int) -> np.ndarray:
        return self._index.read("<i8", self._boundaries_start + 8 * start, stop - start)

    def _lengths(self, start: int, stop: int) -> np.ndarray:
        return self._index.read("<i4", _HEADER.size + 4 * int(start), int(stop - start))

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self.files.index} is damaged: {cause}. {_COPY_AGAIN}")

    def _column(self, dtype: str, offset: int, count: int) -> Iterator[np.ndarray]:
        for first in range(0, count, _CHUNK):
            start = offset + first * np.dtype(dtype).itemsize
            yield self._index.read(dtype, start, min(_CHUNK, count - first))

    def _read_header(self) -> tuple[np.dtype, int, int]:
        path, size = self.files.index, self._index.size
        start = self._index.read("u1", 0, min(size, _HEADER.size)).tobytes()
        if len(start) < _HEADER.size or not start.startswith(MAGIC):
            raise ValueError(
                f"{path} is not a Megatron index: it does not start with a whole MMIDIDX header. "
                "If it is truncated, copy it again; `jaxmp prepare` writes one."
            )
        _, version, code, sequences, boundaries = _HEADER.unpack(start)
        if version != 1 or code not in _DTYPES:
            raise ValueError(
                f"{path} has version {version} and dtype code {code}, but jaxmp reads version 1 "
                f"with integer tokens, codes {list(_DTYPES)}. Write it with `jaxmp prepare`."
            )
        if size != (expected := _HEADER.size + 12 * sequences + 8 * boundaries):
            cause = "It is truncated: copy it again."
            if size > expected:
                cause = "Copy it again; multimodal data is not read."
            raise ValueError(
                f"{path} has {size:,} bytes, but an index of {sequences:,} text sequences has "
                f"{expected:,}. {cause}"
            )
        return np.dtype(_DTYPES[code]), sequences, max(boundaries - 1, 0)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def open_datasets(prefixes: Sequence[Path]) -> list[IndexedDataset]:
    make_room_for(2 * len(prefixes))
    return [IndexedDataset(prefix) for prefix in prefixes]


class Writer:
    """Writes a dataset in constant memory. Use it in a `with` block, and call `finish` last."""

    def __init__(self, prefix: Path, vocabulary: int) -> None:
        self._prefix, self._files = prefix, files_of(prefix)
        self._code = 1 if vocabulary <= 2**8 else 8 if vocabulary <= 2**16 else 4  # See _DTYPES.
        self._dtype = np.dtype(_DTYPES[self._code])
        self._digest = hashlib.sha256()
        self._sequence_start = self._sequences = self.tokens = self.documents = 0

    def __enter__(self) -> "Writer":
        self._out = self._files.tokens.open("wb")
        folder = self._files.tokens.parent
        self._columns: list[BinaryIO] = [tempfile.TemporaryFile(dir=folder) for _ in range(3)]  # noqa: SIM115
        self._lengths, self._offsets, self._boundaries = self._columns
        self._boundaries.write(struct.pack("<q", 0))
        return self

    def __exit__(self, *_: object) -> None:
        for file in (self._out, *self._columns):
            with contextlib.suppress(OSError):  # Only an abandoned dataset has data left to flush.
                file.close()

    def add(self, tokens: np.ndarray) -> None:
        """Appends to the current sequence, or starts another if its length would exceed int32."""
        if self.tokens - self._sequence_start + len(tokens) > _LONGEST_SEQUENCE:
            self.end_sequence()
        data = tokens.astype(self._dtype, copy=False).tobytes()
        self._out.write(data)
        self._digest.update(data)
        self.tokens += len(tokens)

    def end_sequence(self) -> None:
        self._lengths.write(struct.pack("<i", self.tokens - self._sequence_start))
        self._offsets.write(struct.pack("<q", self._sequence_start * self._dtype.itemsize))
        self._sequence_start, self._sequences = self.tokens, self._sequences + 1

    def end_document(self) -> None:
        self._boundaries.write(struct.pack("<q", self._sequences))
        self.documents += 1

    def finish(self, **notes: Any) -> None:
        self._out.close()
        with self._files.index.open("wb") as index:
            index.write(_HEADER.pack(MAGIC, 1, self._code, self._sequences, self.documents + 1))
            for column in self._columns:
                column.seek(0)
                shutil.copyfileobj(column, index)
        self._files.notes.unlink(missing_ok=True)  # Those of an earlier dataset would not fit.
        sampled = IndexedDataset(self._prefix).fingerprint()
        about: dict[str, Any] = {"format_version": 1, "tokens": self.tokens}
        if kind_of(notes) == "conversations":
            about |= {"format_version": NOTES_VERSION, "index_sha256": _sha256(self._files.index)}
        digests = {"sha256": self._digest.hexdigest(), "sampled_sha256": sampled}
        json_text.write_object(self._files.notes, about | digests | notes)
