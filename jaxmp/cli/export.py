"""Implements `jaxmp export`."""

from pathlib import Path
from typing import Annotated, Literal

import tyro

from jaxmp.checkpoint import peft_folder, run_record, task_file
from jaxmp.checkpoint.pretrained import (
    load_pretrained,
    load_tokenizer,
    open_pretrained,
    save_adapter,
    save_pretrained,
)
from jaxmp.data.tokenizer import NoTokenizerError, Tokenizer
from jaxmp.models.families import FAMILIES
from jaxmp.peft import PTuning
from jaxmp.trainer.best_step import at_checkpoint
from jaxmp.utils import hub
from jaxmp.utils.paths import local_path
from jaxmp.utils.unprintable import printable


def command(
    run: Annotated[str, tyro.conf.arg(metavar="RUN")],
    folder: Annotated[Path, tyro.conf.arg(metavar="DIR")],
    /,
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32",
    tokenizer: str | None = None,
    adapter: bool = False,
    base: str | None = None,
    checkpoint: str = "newest",
) -> None:
    """Writes a run's weights and its tokenizer as a folder that transformers loads.

    LoRA and IA3 are merged into their base. P-tuning is written as an adapter.

    Args:
        run: A run's folder. A Hugging Face model or adapter, by folder or name, is converted.
        folder: The folder to write, which must be new or empty.
        dtype: The dtype of the written weights. fp32 keeps every bit of the master weights.
        tokenizer: A hub name, a folder, or bytes. The default is the run's tokenizer.
        adapter: Write only the adapter of a --peft run, for Hugging Face's peft.
        base: Where the base of a --peft run or an adapter is now, if it has moved.
        checkpoint: Which of a run's checkpoints to take: newest, best, or a step.
    """
    run, folder = at_checkpoint(local_path(run), checkpoint), local_path(folder)
    tokenizer, base = tokenizer and local_path(tokenizer), base and local_path(base)
    record = run_record.find(run)
    kind = record.settings.get("peft") if record else None
    if adapter and not kind:
        raise ValueError(f"{run} is not a --peft run, so it has no adapter. Leave --adapter out.")
    if record and (adapter or kind == PTuning.kind):
        model, codec = load_pretrained(run, base=base), _tokenizer(run, tokenizer, base)
        base = base or record.settings["init_from"]
        save_adapter(model, folder, base=base, tokenizer=codec, dtype=dtype)
        task_file.write(folder, task_file.settings_of(run))
        wrote = f"Wrote the {kind} adapter of {run} to {folder} in {dtype}. Its base is {base}."
        print(printable(wrote))
        if run_record.find(base) or peft_folder.find_settings(hub.Repository(base)):
            print("That base is a run or an adapter. Export it, and load this onto the result.")
        return
    pretrained, task = open_pretrained(run, base=base), task_file.settings_of(run)
    save_pretrained(pretrained, folder, tokenizer=_tokenizer(run, tokenizer, base), dtype=dtype)
    task_file.write(folder, task)
    print(printable(f"Wrote {pretrained.name} to {folder} in {dtype}."))


def _tokenizer(run: str, named: str | None, base: str | None) -> Tokenizer | None:
    try:
        found = load_tokenizer(run, base=base) if named is None else load_tokenizer(named)
    except NoTokenizerError as error:
        if named is not None:
            raise
        print(printable(f"No tokenizer is written. {error}"))
        return None
    if (record := run_record.find(run)) and not FAMILIES[record.family].chats:
        found.chats = found.chats or None  # Its export need not state its family's default.
    return found
