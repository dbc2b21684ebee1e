"""Tokenizes text into an indexed dataset, in constant memory."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rich import progress as bars
from rich.console import Console

from jaxmp.data import indexed, indexed_files
from jaxmp.data.documents import Documents, Piece
from jaxmp.data.ending import Ending
from jaxmp.data.records import Reading
from jaxmp.data.sources import Sources
from jaxmp.data.tokenizer.base import BYTE_VOCABULARY, BYTES, Tokenizer
from jaxmp.data.tokenizer.unusual_tokens import UnusualTokens
from jaxmp.utils import atomic_io

_BATCH_CHARACTERS, _BATCH_PIECES = 2**19, 2**12

type _Writing = Callable[[], contextlib.AbstractContextManager[None]]
"""It encloses only writes, so that an unreadable source is not reported as a full disk."""


def prepare(
    sources: Sources, tokenizer: Tokenizer, prefix: Path, reading: Reading, console: Console
) -> list[str]:
    """Writes a dataset atomically, and overwrites nothing. Returns remarks for the user."""
    files = indexed_files.files_of(prefix)
    if sources.prefixes:
        raise ValueError(f"{sources.prefixes[0]} is prepared already. Give text or JSON Lines.")
    if taken := [file for file in files if file.exists()]:
        raise FileExistsError(f"{taken[0]} exists. Remove it, or use another --out.")
    writing = functools.partial(atomic_io.writing, files.tokens, "Fix that, or use another --out.")
    with writing():
        prefix.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f".{prefix.name}.", dir=prefix.parent)
    with scratch as folder:
        draft = Path(folder, "draft")
        remarks = _tokenize(sources, tokenizer, draft, reading, console, writing)
        # The notes are moved first: without them, a dataset of pairs would open as plain text.
        with writing():
            for old, new in zip(indexed_files.files_of(draft)[::-1], files[::-1], strict=True):
                os.replace(old, new)
    return remarks


def temporary_dataset(
    sources: Sources, tokenizer: Tokenizer, reading: Reading, console: Console
) -> tuple[indexed.IndexedDataset, list[str]]:
    """Returns `sources.texts` as a dataset, with remarks. Its files are deleted but stay open."""
    fix = "Set TMPDIR to a folder with room, or tokenize the text once with `jaxmp prepare`."
    with atomic_io.writing("a temporary folder", fix):
        scratch = tempfile.TemporaryDirectory()
    with scratch as folder:
        prefix, target = Path(folder, "text"), f"a temporary file in {Path(folder).parent}"
        writing = functools.partial(atomic_io.writing, target, fix)
        remarks = _tokenize(sources, tokenizer, prefix, reading, console, writing)
        return indexed.IndexedDataset(prefix), remarks


def _tokenize(
    sources: Sources,
    tokenizer: Tokenizer,
    prefix: Path,
    reading: Reading,
    console: Console,
    writing: _Writing,
) -> list[str]:
    """Writes `sources.texts`, with a progress bar. Returns remarks on what was left out."""
    columns = (bars.BarColumn(24), bars.DownloadColumn(), bars.TimeRemainingColumn())
    bar = bars.Progress("Tokenizing", *columns, bars.TransferSpeedColumn(), console=console)
    task = bar.add_task("", total=sum(f.stat().st_size for f in sources.texts if f.exists()))
    documents = Documents(sources, reading, lambda count: bar.advance(task, count))
    end, unusual = tokenizer.document_end, UnusualTokens(tokenizer)
    vocabulary = BYTE_VOCABULARY if tokenizer.identity == BYTES else tokenizer.size
    with bar, contextlib.ExitStack() as stack:
        with writing():
            writer = stack.enter_context(indexed.Writer(prefix, vocabulary))
        for batch in _batches(x for x in documents if isinstance(x, Piece)):
            is_text = documents.kind == "text"  # A pair gets its end token from the objective.
            texts = [_with_line_feed(x) if is_text and end is None else x.text for x in batch]
            encoded = tokenizer.encode_after([piece.before for piece in batch], texts)
            with writing():
                for piece, tokens in zip(batch, encoded, strict=True):
                    unusual.add(tokens)
                    if is_text and piece.ends_document and end is not None:
                        tokens = Ending(end, not tokenizer.legacy_encoding).append_to(tokens)
                    writer.add(tokens)
                    if piece.ends_sequence:
                        writer.end_sequence()
                    if piece.ends_document:
                        writer.end_document()
                        unusual.end_document()
        if not writer.tokens:
            causes = "".join(f" {remark}." for remark in documents.remarks())
            raise ValueError(
                f"There is no text in {sources.name}.{causes} Give files that hold some."
            )
        notes = {"tokenizer": tokenizer.described(), **unusual.counts}
        if encoding := tokenizer.encoding_digest(tokenizer.size):
            notes |= {"tokenizer_size": tokenizer.size, "tokenizer_encoding": encoding}
        with writing():
            writer.finish(pairs=documents.kind == "pairs", **notes)
    return documents.remarks()


def _with_line_feed(piece: Piece) -> str:
    return piece.text.removesuffix("\n") + "\n" if piece.ends_document else piece.text


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    yield batch
