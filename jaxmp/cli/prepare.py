"""Implements `jaxmp prepare`."""

from pathlib import Path

from jaxmp.checkpoint.pretrained import load_tokenizer
from jaxmp.data.corpus import open_corpus
from jaxmp.data.prepare import prepare
from jaxmp.data.records import DEFAULT_FIELD, Reading
from jaxmp.data.sources import Sources, find_sources
from jaxmp.data.tokenizer import BYTES
from jaxmp.metrics.console import plain_console
from jaxmp.utils.paths import local_path


def command(
    paths: tuple[Path, ...] = (),
    /,
    *,
    out: Path,
    data: tuple[Path, ...] = (),
    tokenizer: str = BYTES,
    text_field: str = DEFAULT_FIELD,
) -> None:
    """Tokenizes text once, into Megatron's OUT.bin and OUT.idx, for `jaxmp train --data OUT`.

    Args:
        paths: Text and JSON Lines files, plain or gzipped, and folders of them.
        out: The prefix of the files to write.
        data: More paths, as `jaxmp train` takes them.
        tokenizer: A hub name, a folder, a tokenizer.json, or bytes.
        text_field: The field of a JSON Lines record that holds its text.
    """
    paths, out = tuple(map(local_path, paths + data)), local_path(out)
    if not paths:
        raise ValueError("There is nothing to prepare. Give text files or folders before --out.")
    if out.is_dir():
        raise ValueError(f"--out {out} is a folder. Give a prefix, such as {out / 'corpus'}.")
    prefix = out.with_suffix("") if out.suffix.lower() in (".bin", ".idx") else out
    loaded, console = load_tokenizer(local_path(tokenizer)), plain_console()
    remarks = prepare(find_sources(paths), loaded, prefix, Reading(text_field), console)
    written = open_corpus(Sources(f"{prefix}.bin and .idx", prefixes=[prefix]), loaded)
    for remark in (*remarks, *written.remarks):
        console.print(remark)
    console.print(f"Wrote {written}. Train on it with --data {prefix}.bin")
