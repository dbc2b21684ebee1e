"""`jaxmp generate`."""

from collections.abc import Sequence
from typing import Annotated

import tyro

from jaxmp.checkpoint.pretrained import load_pretrained, load_tokenizer
from jaxmp.models.generation import generate_whole_text
from jaxmp.utils.paths import local_path
from jaxmp.utils.unprintable import printable


def _generate(
    source: Annotated[str, tyro.conf.arg(metavar="SOURCE")],
    /,
    prompt: str,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    precision: str = "fp32",
    tokenizer: str | None = None,
    base: str | None = None,
) -> None:
    """Prints a prompt with a GPT's continuation, or a T5's answer to it.

    Args:
        source: A run, a folder of Hugging Face weights, or a hub name.
        prompt: The text to start from.
        max_tokens: At most this many new tokens. By default 50.
        temperature: 0 takes the likeliest token. By default 0, or 1 with --top-k or --top-p.
        top_k: Draw among this many of the likeliest tokens.
        top_p: Draw among the fewest tokens whose probabilities reach this sum.
        seed: For the draws.
        precision: fp32, bf16-O2 or another recipe.
        tokenizer: A hub name, a folder, or bytes. By default that of the source.
        base: Where the base of a --peft run is now, if it has moved.
    """
    source = local_path(source)
    tokenizer, base = tokenizer and local_path(tokenizer), base and local_path(base)
    model = load_pretrained(source, precision, base=base)
    codec = load_tokenizer(source if tokenizer is None else tokenizer).fit(
        model.config.architecture
    )
    text = generate_whole_text(
        model,
        prompt,
        codec,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
    )
    print(printable(text))


def run(argv: Sequence[str]) -> None:
    tyro.cli(_generate, args=argv, prog="jaxmp generate")
