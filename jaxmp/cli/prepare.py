"""Implements `jaxmp prepare`."""

from pathlib import Path

import tyro

from jaxmp.checkpoint.pretrained import load_tokenizer
from jaxmp.data.corpus import open_corpus
from jaxmp.data.prepare import prepare
from jaxmp.data.records import Reading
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
    text_field: str | None = None,
    input_field: str | None = None,
    output_field: str | None = None,
    chat_template: tyro.conf.DisallowNone[str | None] = None,
) -> None:
    """Tokenizes text once, into Megatron's OUT.bin and OUT.idx, for `jaxmp train --data OUT`.

    Args:
        paths: Files of text, records or tables, plain or compressed, and folders of them.
        out: The prefix of the files to write.
        data: More paths, as `jaxmp train` takes them.
        tokenizer: A hub name, a folder, a tokenizer.json, or bytes.
        text_field: The field or column of a record that holds its text or its messages.
        input_field: The field or column that holds a pair's input.
        output_field: The field or column that holds a pair's output.
        chat_template: A Jinja file, "chatml", "none", or a model with a template. By default
            the tokenizer's own. With a template, pairs are stored as conversations.
    """
    paths, out = tuple(map(local_path, paths + data)), local_path(out)
    if not paths:
        raise ValueError("There is nothing to prepare. Give text files or folders before --out.")
    if out.is_dir():
        raise ValueError(f"--out {out} is a folder. Give a prefix, such as {out / 'corpus'}.")
    prefix = out.with_suffix("") if out.suffix.lower() in (".bin", ".idx") else out
    loaded, console = load_tokenizer(local_path(tokenizer)), plain_console()
    if chat_template is not None:
        loaded = loaded.with_chat_template(local_path(chat_template))
    reading = Reading(
        text_field,
        input_field,
        output_field,
        pairs_as_conversations=loaded.chat_template is not None,
    )
    remarks = prepare(find_sources(paths), loaded, prefix, reading, console)
    written = open_corpus(Sources(f"{prefix}.bin and .idx", prefixes=[prefix]), loaded)
    for remark in (*remarks, *written.remarks):
        console.print(remark)
    console.print(f"Wrote {written}. Train on it with --data {prefix}.bin")
