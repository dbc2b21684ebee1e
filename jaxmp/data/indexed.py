"""Megatron's indexed dataset: tokens end to end in a .bin file, and their borders in an .idx."""

import hashlib
import json
import mmap
import shutil
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxmp import hub

NOTES_VERSION = 1

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LONGEST_SEQUENCE = 2**31 - 1
_CHUNK = 2**18
_SAMPLES, _SAMPLE_BYTES = 1024, 2**14
_LARGEST_FAULT = 2**21
"""How many bytes the system may map for one that is read."""


class Files(NamedTuple):
    tokens: Path
    index: Path  # type: ignore[assignment]
    notes: Path
    """Ours: what Megatron's files do not say. It may be absent."""


def files_of(prefix: Path) -> Files:
    return Files(*(Path(f"{prefix}{suffix}") for suffix in (".bin", ".idx", ".jaxmp.json")))


def is_index(path: Path) -> bool:
    if path.suffix != ".idx" or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def prefix_of(path: Path) -> Path | None:
    """If `path` is one of a dataset's files, or their prefix."""
    if not path.exists() and any(file.exists() for file in files_of(path)[:2]):
        return path
    if path.name.endswith(".jaxmp.json"):
        return path.with_suffix("").with_suffix("")
    return path.with_suffix("") if path.suffix in (".bin", ".idx") and path.exists() else None


def read_notes(prefix: Path) -> dict[str, Any]:
    if not (path := files_of(prefix).notes).exists():
        return {}
    try:
        notes = json.loads(path.read_bytes())
        version = notes["format_version"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is damaged. Prepare the data again.") from None
    if version != NOTES_VERSION:
        raise ValueError(
            f"{path} has data format {version}, but this jaxmp reads format {NOTES_VERSION}. "
            "Upgrade jaxmp."
        )
    return notes


class _Mapped:
    """A file through a memory map, which keeps none of its pages after a read."""

    def __init__(self, path: Path) -> None:
        self.size = path.stat().st_size
        if self.size:
            with path.open("rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._map.madvise(mmap.MADV_RANDOM)

    def read(self, dtype: Any, offset: int, count: int) -> np.ndarray:
        end = offset + count * np.dtype(dtype).itemsize
        if end == offset:
            return np.zeros(0, dtype)
        start = offset // mmap.PAGESIZE * mmap.PAGESIZE
        if end - start > mmap.PAGESIZE:  # Or each page would be a request of its own.
            self._map.madvise(mmap.MADV_WILLNEED, start, end - start)
        values = np.frombuffer(self._map[offset:end], dtype)
        start = max(start - _LARGEST_FAULT, 0)
        self._map.madvise(mmap.MADV_DONTNEED, start, end + _LARGEST_FAULT - start)
        return values


class IndexedDataset:
    """Its length and slices are those of its tokens."""

    def __init__(self, prefix: Path) -> None:
        self.files, self.notes = files_of(prefix), read_notes(prefix)
        for file, other in (self.files[:2], self.files[1::-1]):
            if not file.is_file():
                raise FileNotFoundError(f"{other} needs {file.name} beside it. Bring that too.")
        self._tokens, self._index = _Mapped(self.files.tokens), _Mapped(self.files.index)
        self.dtype, self.sequences, self.documents = self._read_header()
        expected = 0
        if self.sequences:
            last = self.sequences - 1
            expected = self._offset(last) + self._length(last) * self.dtype.itemsize
        if expected != self._tokens.size or self.notes.get("tokens", len(self)) != len(self):
            other = self.files.index if expected != self._tokens.size else self.files.notes
            raise ValueError(
                f"{self.files.tokens}, of {self._tokens.size:,} bytes, is not the file that "
                f"{other.name} describes. Copy the dataset's files again, or prepare it again."
            )

    def __len__(self) -> int:
        return self._tokens.size // self.dtype.itemsize

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        return self._tokens.read(self.dtype, start * self.dtype.itemsize, max(stop - start, 0))

    def sequence(self, number: int) -> np.ndarray:
        return self._tokens.read(self.dtype, self._offset(number), self._length(number))

    def lengths(self) -> Iterator[np.ndarray]:
        """Of all sequences, an even number at a time."""
        for first in range(0, self.sequences, _CHUNK):
            count = min(_CHUNK, self.sequences - first)
            yield self._index.read("<i4", _HEADER.size + 4 * first, count)

    def samples(self) -> Iterator[np.ndarray]:
        """All tokens up to 16 MiB of them, and of more, as many from evenly spaced places."""
        width = _SAMPLE_BYTES // self.dtype.itemsize
        starts: Any = range(0, len(self), width)
        if len(starts) > _SAMPLES:
            starts = (n * (len(self) - width) // (_SAMPLES - 1) for n in range(_SAMPLES))
        return (self[start : start + width] for start in starts)

    def fingerprint(self) -> str:
        """The SHA-256 of the tokens. Of a large file, the writer's or else that of `samples`."""
        if "sha256" in self.notes and self._tokens.size > _SAMPLES * _SAMPLE_BYTES:
            return self.notes["sha256"]
        digest = hashlib.sha256()
        for sample in self.samples():
            digest.update(sample.data)
        return digest.hexdigest()

    def _length(self, number: int) -> int:
        return int(self._index.read("<i4", _HEADER.size + 4 * number, 1)[0])

    def _offset(self, number: int) -> int:
        return int(self._index.read("<i8", _HEADER.size + 4 * self.sequences + 8 * number, 1)[0])

    def _read_header(self) -> tuple[np.dtype, int, int]:
        path, size = self.files.index, self._index.size
        start = self._index.read("u1", 0, min(size, _HEADER.size)).tobytes()
        if len(start) < _HEADER.size or not start.startswith(_MAGIC):
            raise ValueError(
                f"{path} is not a Megatron index: it does not start with a whole MMIDIDX header. "
                "Write one with `jaxmp prepare`."
            )
        _, version, code, sequences, borders = _HEADER.unpack(start)
        if version != 1 or code not in _DTYPES:
            raise ValueError(
                f"{path} has version {version} and dtype code {code}, but jaxmp reads version 1 "
                f"with integer tokens, codes {list(_DTYPES)}. Write it with `jaxmp prepare`."
            )
        if size != (expected := _HEADER.size + 12 * sequences + 8 * borders):
            raise ValueError(
                f"{path} has {size:,} bytes, but an index of {sequences:,} text sequences has "
                f"{expected:,}. Copy it again; multimodal data is not read."
            )
        return np.dtype(_DTYPES[code]), sequences, max(borders - 1, 0)


class Writer:
    """Writes a dataset in constant memory. A context manager; `finish` makes the files whole."""

    def __init__(self, prefix: Path, vocabulary: int) -> None:
        self._files = files_of(prefix)
        self._code = 1 if vocabulary <= 2**8 else 8 if vocabulary <= 2**16 else 4
        self._dtype = np.dtype(_DTYPES[self._code])
        self._digest = hashlib.sha256()
        self._begun = self._sequences = self.tokens = self.documents = 0

    def __enter__(self) -> "Writer":
        self._out = self._files.tokens.open("wb")
        folder = self._files.tokens.parent
        self._columns: list[BinaryIO] = [tempfile.TemporaryFile(dir=folder) for _ in range(3)]  # noqa: SIM115
        self._lengths, self._offsets, self._borders = self._columns
        self._borders.write(struct.pack("<q", 0))
        return self

    def __exit__(self, *_: object) -> None:
        for file in (self._out, *self._columns):
            file.close()

    def add(self, tokens: np.ndarray) -> None:
        """Lengthens the current sequence."""
        if self.tokens - self._begun + len(tokens) > _LONGEST_SEQUENCE:
            self.end_sequence()
        data = tokens.astype(self._dtype, copy=False).tobytes()
        self._out.write(data)
        self._digest.update(data)
        self.tokens += len(tokens)

    def end_sequence(self) -> None:
        self._lengths.write(struct.pack("<i", self.tokens - self._begun))
        self._offsets.write(struct.pack("<q", self._begun * self._dtype.itemsize))
        self._begun, self._sequences = self.tokens, self._sequences + 1

    def end_document(self) -> None:
        self._borders.write(struct.pack("<q", self._sequences))
        self.documents += 1

    def finish(self, **notes: Any) -> None:
        with self._files.index.open("wb") as index:
            index.write(_HEADER.pack(_MAGIC, 1, self._code, self._sequences, self.documents + 1))
            for column in self._columns:
                column.seek(0)
                shutil.copyfileobj(column, index)
        own = {"tokens": self.tokens, "sha256": self._digest.hexdigest()}
        hub.write_json(self._files.notes, {"format_version": NOTES_VERSION} | own | notes)
