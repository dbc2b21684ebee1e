"""Implements `jaxmp generate`."""

from typing import Annotated

import tyro

from jaxmp.checkpoint.pretrained import load_pretrained, load_tokenizer
from jaxmp.models.generation import generate_whole_text
from jaxmp.utils.paths import local_path
from jaxmp.utils.unprintable import printable


def command(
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
    """Prints a prompt with its continuation, or an encoder-decoder's answer to it.

    Args:
        source: A run, a folder of Hugging Face weights, or a hub name.
        prompt: The text to start from.
        max_tokens: The most new tokens to generate. The default is 50.
        temperature: 0 takes the likeliest token. The default is 0, or 1 with --top-k or --top-p.
        top_k: Sample from this many of the likeliest tokens.
        top_p: Sample from the fewest likeliest tokens whose probabilities reach this sum.
        seed: The seed for sampling.
        precision: The precision recipe, such as fp32 or bf16-O2.
        tokenizer: A hub name, a folder, or bytes. The default is the source's tokenizer.
        base: Where the base of a --peft run is now, if it has moved.
    """
    source = local_path(source)
    tokenizer, base = tokenizer and local_path(tokenizer), base and local_path(base)
    model = load_pretrained(source, precision, base=base)
    codec = load_tokenizer(source if tokenizer is None else tokenizer)
    text = generate_whole_text(
        model,
        prompt,
        codec.fit(model.config.architecture),
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
    )
    print(printable(text))
