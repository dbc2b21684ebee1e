"""Generates tokens in one compiled loop over key-value caches.

A model takes part through `prefill(ids, mask, count)`. That runs the padded prompts once, and
returns the first logits, caches with room for `count` tokens, and a `Decode` function. A
`lax.while_loop` then samples a token and decodes it, until every row has ended.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmp.models.base import LanguageModel
from jaxmp.models.sampling import Sampler
from jaxmp.nn.derived import reading_derived
from jaxmp.nn.prompt import refresh_tables
from jaxmp.utils.ranges import INT32_MAX, Range

DEFAULT_TOKENS, _ANSWER_TOKENS = 50, 512
_WIDTH_STEP = 16
"""Prompts are padded to a multiple of this, so that similar lengths share a compilation."""
_CHAT_WIDTH_STEP = 256
"""A conversation grows with each turn, and is not to be compiled for each."""


class TextCodec(Protocol):
    """Describes what `generate` needs of a tokenizer."""

    size: int

    @property
    def end(self) -> int | None: ...
    def encode(self, text: str) -> list[int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class Options(NamedTuple):
    """Holds the arguments of `generate` that say how many tokens to draw, and how."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int


class Answer(NamedTuple):
    """Holds an assistant's text. Unless it `has_ended`, the limit on tokens cut it short."""

    text: str
    has_ended: bool


class _Stop(NamedTuple):
    """A row ends at any one of `tokens`, or once it has written all of `sequence`."""

    tokens: tuple[int, ...]
    sequence: tuple[int, ...] = ()


def generate(
    model: LanguageModel,
    prompts: Any,
    *,
    tokenizer: TextCodec | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    end_tokens: Sequence[int] | int | None = None,
) -> Any:
    """Returns the continuation of each prompt, or an encoder-decoder's answer to it.

    Args:
        prompts: a string or a list of ids, or a list of several of any lengths. The result has the
            same form. Returned ids include the end token, if there was one. A string gets the
            tokenizer's BOS, if it adds one, or for an encoder-decoder its end token. A prompt may
            also be a list of messages, each a dict with a "role" and a "content". It goes through
            the tokenizer's chat template, and its result is the text of the assistant's answer.
        tokenizer: the result of `jaxmp.load_tokenizer`. No id beyond its size is chosen.
        max_tokens: the most new tokens. The default is 50, or 512 for an answer to messages, or
            as many as the model has room for.
        temperature: 0 takes the likeliest token. The default is 0, or 1 with `top_k` or `top_p`.
        top_k: samples from this many of the likeliest tokens.
        top_p: samples from the fewest likeliest tokens whose probabilities reach this sum.
        seed: seeds the sampling.
        end_tokens: a row stops at these ids. The default is the config's, or else the tokenizer's.
            An answer to messages by default also stops where the chat template ends a turn.
    """
    if tokenizer is not None and not hasattr(tokenizer, "end"):
        raise not_a_tokenizer(tokenizer)
    check_generates(model)
    if isinstance(prompts, Mapping):
        raise ValueError("A conversation is a list of messages. Put the message in a list.")
    if len(prompts) == 0 and not isinstance(prompts, str):
        raise ValueError("There is no prompt. Give at least one, with at least one token.")
    is_single = isinstance(prompts, str) or isinstance(prompts[0], int | np.integer | Mapping)
    is_single = is_single or getattr(prompts, "ndim", None) == 1
    given = [prompts] if is_single else list(prompts)
    options = Options(max_tokens, temperature, top_k, top_p, seed)
    ends = None if end_tokens is None else tuple(np.ravel(end_tokens).tolist())
    if any(isinstance(x, list | tuple) and x and isinstance(x[0], Mapping) for x in given):
        answers = [found.text for found in answer(model, given, tokenizer, options, ends)]
        return answers[0] if is_single else answers

    rows = [prompt_ids(model, prompt, tokenizer) for prompt in given]
    ends = _default_end_tokens(model, tokenizer) if ends is None else ends
    results: list[Any] = _new_ids(model, rows, tokenizer, options, _Stop(ends), _WIDTH_STEP)
    for number, prompt in enumerate(given):
        if isinstance(prompt, str) and tokenizer:
            before = tokenizer.encode(prompt) if _continues(model) else []
            new = [x for x in results[number] if x not in ends]
            results[number] = _text_after(tokenizer, before, new)
    return results[0] if is_single else results


def answer(
    model: LanguageModel,
    conversations: Sequence[Any],
    tokenizer: Any,
    options: Options,
    end_tokens: tuple[int, ...] | None = None,
) -> list[Answer]:
    """Returns the assistant's next turn in each conversation, by the tokenizer's chat template."""
    check_generates(model)
    if not _continues(model):
        raise ValueError(f"Only a decoder can chat. Give a {type(model).__name__} a plain prompt.")
    if not hasattr(tokenizer, "chat_template"):
        raise ValueError("A conversation needs tokenizer=jaxmp.load_tokenizer(...).")
    if (template := tokenizer.chat_template) is None:
        raise tokenizer.no_chat_template()
    rows = [prompt_ids(model, template.prompt(messages), None) for messages in conversations]
    return answer_ids(model, rows, tokenizer, options, end_tokens)


def answer_ids(
    model: LanguageModel,
    rows: Sequence[np.ndarray],
    tokenizer: Any,
    options: Options,
    end_tokens: tuple[int, ...] | None = None,
) -> list[Answer]:
    """Returns the answers to conversations that the tokenizer's chat template has encoded."""
    template = tokenizer.chat_template
    stop, end_text = _Stop(end_tokens or ()), template.end_text
    if end_tokens is None:
        ends = tuple(dict.fromkeys((*template.end_tokens, *_default_end_tokens(model, tokenizer))))
        stop = _Stop(ends, tuple(tokenizer.encode(end_text or "")))
    answers = []
    for ids in _new_ids(model, rows, tokenizer, options, stop, _CHAT_WIDTH_STEP, _ANSWER_TOKENS):
        text = tokenizer.decode([x for x in ids if x not in stop.tokens])
        # The end text has other ids where it merges with the answer's last token, so we cut here.
        has_ended = ids[-1] in stop.tokens or bool(end_text and end_text in text)
        answers.append(Answer(template.answer(text) if end_tokens is None else text, has_ended))
    return answers


def continue_ids(
    model: LanguageModel, rows: Sequence[np.ndarray], tokenizer: TextCodec, options: Options
) -> list[Answer]:
    """Returns the text after each row. Rows are padded to a power of two, to compile seldom."""
    ends, answers = _default_end_tokens(model, tokenizer), []
    width = max(2 ** (max(map(len, rows)) - 1).bit_length(), _WIDTH_STEP)
    found = _new_ids(model, rows, tokenizer, options, _Stop(ends), width)
    for row, ids in zip(rows, found, strict=True):
        before = row.tolist() if _continues(model) else []
        text = _text_after(tokenizer, before, [x for x in ids if x not in ends])
        answers.append(Answer(text, ids[-1] in ends))
    return answers


def _new_ids(
    model: LanguageModel,
    rows: Sequence[np.ndarray],
    tokenizer: TextCodec | None,
    options: Options,
    stop: _Stop,
    width_step: int,
    default_tokens: int = DEFAULT_TOKENS,
) -> list[list[int]]:
    Range(at_least=0, at_most=INT32_MAX).check("seed", options.seed)
    choices = min(model.config.vocab_size, tokenizer.size if tokenizer else model.config.vocab_size)
    sampler = Sampler.checked(choices, options.temperature, options.top_k, options.top_p)
    count = token_count(model, max(map(len, rows)), options.max_tokens, default_tokens)

    refresh_tables(model)
    with reading_derived():
        key = jax.random.key(options.seed)
        found = _run(model, *_padded(model, rows, width_step), key, count, sampler, *stop)
    tokens, lengths, is_finite = jax.device_get(found)
    if not is_finite:
        raise ValueError(
            "The model's logits are not finite. Its weights have diverged, or its activations "
            "overflow fp16: then use bf16 or fp32."
        )
    return [row[:n].tolist() for row, n in zip(tokens, lengths, strict=True)]


def generate_whole_text(
    model: LanguageModel, prompt: str, tokenizer: TextCodec, **options: Any
) -> str:
    """Returns the prompt and its continuation decoded together, or an encoder-decoder's answer."""
    if not _continues(model):
        return generate(model, prompt, tokenizer=tokenizer, **options)
    new = generate(model, prompt_ids(model, prompt, tokenizer), tokenizer=tokenizer, **options)
    ends = _default_end_tokens(model, tokenizer)
    return tokenizer.decode([*tokenizer.encode(prompt), *(x for x in new if x not in ends)])


def not_a_tokenizer(given: Any) -> TypeError:
    return TypeError(
        f"tokenizer must come from jaxmp.load_tokenizer, but is a {type(given).__name__}. Give "
        "that function its name or folder."
    )


def check_generates(model: LanguageModel) -> None:
    if not hasattr(model, "prefill"):
        raise ValueError(
            f"A {type(model).__name__} does not generate. Use a decoder or an encoder-decoder of "
            "jaxmp.models."
        )


def _continues(model: LanguageModel) -> bool:
    """Returns whether the output continues the prompt, instead of being a sequence of its own."""
    return model.config.architecture == "decoder"


def _default_end_tokens(model: LanguageModel, tokenizer: TextCodec | None) -> tuple[int, ...]:
    of_tokenizer = () if tokenizer is None or tokenizer.end is None else (tokenizer.end,)
    return tuple(model.config.end_tokens) or of_tokenizer


def _text_after(tokenizer: TextCodec, before: list[int], new: list[int]) -> str:
    """Decodes `new` in context, because alone it would lose the space before its first word."""
    whole = tokenizer.decode([*before, *new])
    common = os.path.commonprefix([tokenizer.decode(before), whole])  # noqa: RUF071
    return whole.removeprefix(common)


def prompt_ids(model: LanguageModel, prompt: Any, tokenizer: TextCodec | None) -> np.ndarray:
    if isinstance(prompt, str):
        if tokenizer is None:
            raise ValueError("A text prompt needs tokenizer=jaxmp.load_tokenizer(...).")
        prompt = tokenizer.encode(prompt)
        start = getattr(tokenizer, "document_start", None)
        if _continues(model) and start is not None and prompt[:1] != [start]:
            prompt.insert(0, start)
        if tokenizer.end is not None and (not _continues(model) or not prompt):
            prompt.append(tokenizer.end)
    ids, size = np.asarray(prompt), model.config.vocab_size
    if ids.size == 0:
        raise ValueError("A prompt is empty. Give it at least one token.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(
            f"A prompt is a string or a list of ids, not {ids.dtype}{list(ids.shape)}."
        )
    if (unknown := ids[(ids < 0) | (ids >= size)]).size:
        raise ValueError(
            f"A prompt has the id {unknown[0]}, but the model knows only {size} tokens. Use the "
            "tokenizer that it was trained with."
        )
    return ids


def token_count(model: LanguageModel, longest: int, asked: int | None, default: int) -> int:
    """Returns `asked`, or else as many of `default` tokens as fit after a prompt of `longest`."""
    if asked is not None:
        Range(at_least=1).check("max_tokens", asked)
    if model.config.positions is None:
        return asked or default
    positions = model.config.positions - model.virtual_tokens
    room = positions - longest + 1  # The last token is never fed back.
    if room < (asked or 1):
        fix = f"Ask for at most {room}, or shorten it" if room > 0 else "Shorten it"
        beside = " beside its virtual tokens" if model.virtual_tokens else ""
        raise ValueError(
            f"The model has {positions} positions{beside}, too few for a prompt of {longest} "
            f"tokens and {asked or 1} more. {fix}."
        )
    return asked or min(default, room)


def _padded(
    model: LanguageModel, rows: Sequence[np.ndarray], step: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns ids and their mask. Left padding lets all rows continue at the same cache index."""
    width = -(-max(map(len, rows)) // step) * step
    if model.config.positions is not None:
        width = min(width, model.config.positions - model.virtual_tokens)
    ids, mask = np.zeros((len(rows), width), np.int32), np.zeros((len(rows), width), bool)
    for number, row in enumerate(rows):
        columns = slice(-len(row), None) if _continues(model) else slice(len(row))
        ids[number, columns], mask[number, columns] = row, True
    return ids, mask


class _Progress(NamedTuple):
    tokens: jax.Array
    lengths: jax.Array
    has_ended: jax.Array
    is_finite: jax.Array


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def _run(
    model: Any,
    ids: jax.Array,
    mask: jax.Array,
    key: jax.Array,
    count: int,
    sampler: Sampler,
    end_tokens: tuple[int, ...],
    end_sequence: tuple[int, ...] = (),
) -> tuple[jax.Array, jax.Array, jax.Array]:
    first_logits, caches, decode = model.prefill(ids, mask, count)

    def choose(so_far: _Progress, step: Any, logits: jax.Array) -> _Progress:
        chosen = sampler.draw(jax.random.fold_in(key, step), logits)
        tokens = so_far.tokens.at[:, step].set(chosen)
        ends = jnp.isin(chosen, jnp.array(end_tokens, jnp.int32))
        if length := len(end_sequence):
            padded = jnp.pad(tokens, ((0, 0), (length - 1, 0)), constant_values=-1)
            latest = lax.dynamic_slice_in_dim(padded, step, length, axis=1)
            ends |= (latest == jnp.array(end_sequence, jnp.int32)).all(1)
        return _Progress(
            tokens,
            jnp.where(so_far.has_ended, so_far.lengths, step + 1),
            so_far.has_ended | ends,
            so_far.is_finite & (so_far.has_ended | jnp.isfinite(logits).all(1)).all(),
        )

    def advance(carry: Any) -> Any:
        step, so_far, caches = carry
        logits = decode(so_far.tokens[:, step], step, caches)
        return step + 1, choose(so_far, step + 1, logits), caches

    zeros = jnp.zeros((len(ids), count), jnp.int32)
    start = _Progress(zeros, zeros[:, 0], zeros[:, 0] != 0, jnp.bool(True))
    _, done, _ = lax.while_loop(
        lambda carry: (carry[0] + 1 < count) & ~carry[1].has_ended.all(),
        advance,
        (0, choose(start, 0, first_logits), caches),
    )
    return done.tokens, done.lengths, done.is_finite
