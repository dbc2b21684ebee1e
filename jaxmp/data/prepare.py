"""Tokenizes text into an indexed dataset, in constant memory."""

import contextlib
import datetime
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rich import progress as bars
from rich.console import Console

from jaxmp.data import indexed, indexed_files
from jaxmp.data.documents import Documents
from jaxmp.data.records import Reading
from jaxmp.data.remarks import as_causes
from jaxmp.data.sources import Sources
from jaxmp.data.tokenizer.base import BYTE_VOCABULARY, BYTES, Tokenizer
from jaxmp.data.tokenizing import Tokenizing, Writing
from jaxmp.data.unpacking import Progress
from jaxmp.utils import atomic_io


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
        remarks = _tokenize(
            sources, tokenizer, draft, reading, datetime.date.today(), console, writing
        )
        # The notes are moved first: without them, a dataset of pairs would open as plain text.
        with writing():
            for old, new in zip(indexed_files.files_of(draft)[::-1], files[::-1], strict=True):
                os.replace(old, new)
    return remarks


def temporary_dataset(
    sources: Sources, tokenizer: Tokenizer, reading: Reading, today: datetime.date, console: Console
) -> tuple[indexed.IndexedDataset, list[str]]:
    """Returns `sources.texts` as a dataset, with remarks. Its files are deleted but stay open."""
    fix = "Set TMPDIR to a folder with room, or tokenize the text once with `jaxmp prepare`."
    with atomic_io.writing("a temporary folder", fix):
        scratch = tempfile.TemporaryDirectory()
    with scratch as folder:
        prefix, target = Path(folder, "text"), f"a temporary file in {Path(folder).parent}"
        writing = functools.partial(atomic_io.writing, target, fix)
        remarks = _tokenize(sources, tokenizer, prefix, reading, today, console, writing)
        return indexed.IndexedDataset(prefix), remarks


@contextlib.contextmanager
def progress_bar(sources: Sources, console: Console) -> Iterator[Progress]:
    """Shows how many bytes of `sources.texts` have been tokenized."""
    columns = (bars.BarColumn(24), bars.DownloadColumn(), bars.TimeRemainingColumn())
    with bars.Progress("Tokenizing", *columns, bars.TransferSpeedColumn(), console=console) as bar:
        task = bar.add_task("", total=sum(f.stat().st_size for f in sources.texts if f.exists()))
        yield functools.partial(bar.advance, task)


def _tokenize(
    sources: Sources,
    tokenizer: Tokenizer,
    prefix: Path,
    reading: Reading,
    today: datetime.date,
    console: Console,
    writing: Writing,
) -> list[str]:
    """Writes `sources.texts`, with a progress bar. Returns remarks on what was left out."""
    vocabulary = BYTE_VOCABULARY if tokenizer.identity == BYTES else tokenizer.size
    with progress_bar(sources, console) as progress, contextlib.ExitStack() as stack:
        documents = Documents(sources, reading, progress)
        with writing():
            writer = stack.enter_context(indexed.Writer(prefix, vocabulary))
        tokenizing = Tokenizing(tokenizer, writer, writing, today)
        notes = tokenizing.write(documents)
        remarks = documents.remarks() + tokenizing.remarks()
        if not writer.tokens:
            causes = as_causes(remarks)
            lacking = "no text" if documents.kind != "conversations" else "no answer to train on"
            raise ValueError(
                f"There is {lacking} in {sources.name}.{causes} Give files that hold some."
            )
        with writing():
            writer.finish(**notes)
    return remarks
