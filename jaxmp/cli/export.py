"""`jaxmp export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import tyro

from jaxmp.data.tokenizer import NoTokenizerError
from jaxmp.training.loading import load_tokenizer, open_pretrained, save_pretrained


def _export(
    run: Annotated[str, tyro.conf.arg(metavar="RUN")],
    folder: Annotated[Path, tyro.conf.arg(metavar="DIR")],
    /,
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32",
    tokenizer: str | None = None,
) -> None:
    """Writes a run's newest weights and its tokenizer as a folder that transformers loads.

    Args:
        run: A run's folder. A Hugging Face folder or a hub name is converted.
        folder: A new or empty one.
        dtype: With fp32 the master weights, low bits included.
        tokenizer: A hub name, a folder, or bytes. By default that of the run.
    """
    pretrained = open_pretrained(run)
    try:
        codec = load_tokenizer(run if tokenizer is None else tokenizer)
    except NoTokenizerError as error:
        if tokenizer is not None:
            raise
        codec = None
        print(f"No tokenizer is written. {error}")
    save_pretrained(pretrained, folder, tokenizer=codec, dtype=dtype)
    print(f"Wrote {pretrained.name} to {folder} in {dtype}.")


def run(argv: Sequence[str]) -> None:
    tyro.cli(_export, args=argv, prog="jaxmp export")
