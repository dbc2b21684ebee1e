"""Implements `jaxmp generate`."""

import sys
from collections.abc import Iterable, Iterator
from typing import Annotated

import tyro

from jaxmp.checkpoint.pretrained import load_pretrained
from jaxmp.data.tokenizer import Tokenizer, named_templates
from jaxmp.models.base import LanguageModel
from jaxmp.models.generation import Options, answer, generate_whole_text
from jaxmp.tasks.tokenizer_choice import chats_by_default, tokenizer_of
from jaxmp.trainer.best_step import at_checkpoint
from jaxmp.utils.paths import local_path
from jaxmp.utils.unprintable import printable


def command(
    source: Annotated[str, tyro.conf.arg(metavar="SOURCE")],
    /,
    prompt: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    precision: str = "fp32",
    tokenizer: str | None = None,
    base: str | None = None,
    chat: tyro.conf.DisallowNone[bool | None] = None,
    system: str | None = None,
    chat_template: tyro.conf.DisallowNone[str | None] = None,
    checkpoint: str = "newest",
) -> None:
    """Prints a prompt with its continuation, or a chat model's or an encoder-decoder's answer.

    Args:
        source: A run, a folder of Hugging Face weights, or a hub name.
        prompt: The text to start from. Without it, a chat model answers each line of stdin.
        max_tokens: The most new tokens to generate. The default is 50, or 512 in a chat.
        temperature: 0 takes the likeliest token. The default is 0, or 1 with --top-k or --top-p.
        top_k: Sample from this many of the likeliest tokens.
        top_p: Sample from the fewest likeliest tokens whose probabilities reach this sum.
        seed: The seed for sampling.
        precision: The precision recipe, such as fp32 or bf16-O2.
        tokenizer: A hub name, a folder, or bytes. The default is the source's tokenizer.
        base: Where the base of a --peft run is now, if it has moved.
        chat: Answer as the assistant, through the chat template. This is the default for a run
            on conversations, and for a Llama, Mistral or Qwen that comes with a template.
        system: The system message of a chat.
        chat_template: A .jinja file, a model or a run that has a template, chatml, or none.
        checkpoint: Which of a run's checkpoints to take: newest, best, or a step.
    """
    is_named = chat_template is not None and chat_template.lower() != named_templates.NONE
    has_chat_flags = system is not None or is_named
    if chat is False and has_chat_flags:
        raise ValueError("--system and --chat-template are for a chat. Leave out --no-chat.")
    source = at_checkpoint(local_path(source), checkpoint)
    tokenizer, base = tokenizer and local_path(tokenizer), base and local_path(base)
    model = load_pretrained(source, precision, base=base)
    codec = tokenizer_of(source, tokenizer, base).fit(model.config.architecture)
    if chat_template is not None:
        codec = codec.with_chat_template(chat_template)
    options = Options(max_tokens, temperature, top_k, top_p, seed)
    if chat is None:
        chat = has_chat_flags or chats_by_default(model.config, codec)
    if chat:
        if codec.chat_template is None:
            raise codec.no_chat_template()
        _converse(model, codec, _lines() if prompt is None else [prompt], system, options)
    elif prompt is None:
        raise ValueError("Give the text to start from with --prompt, or converse with --chat.")
    else:
        print(printable(generate_whole_text(model, prompt, codec, **options._asdict())))


def _converse(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Iterable[str],
    system: str | None,
    options: Options,
) -> None:
    """Prints the answer to each prompt, which the model reads after all earlier turns."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    for turn, prompt in enumerate(prompts):
        messages.append({"role": "user", "content": prompt})
        (found,) = answer(model, [messages], tokenizer, options._replace(seed=options.seed ^ turn))
        print(printable(found.text), flush=True)
        if not found.has_ended:
            note = "jaxmp: the answer was cut short, by --max-tokens or by the model's positions."
            print(note, file=sys.stderr, flush=True)
        messages.append({"role": "assistant", "content": found.text})


def _lines() -> Iterator[str]:
    """Yields the lines of standard input that are not blank, and prompts for them at a terminal."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        print("Type a message on each line. Ctrl-D ends the conversation.", file=sys.stderr)
    while True:
        if is_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")
