"""Generates tokens in one compiled loop over key-value caches.

A model takes part through `prefill(ids, mask, count)`. That runs the padded prompts once, and
returns the first logits, caches with room for `count` tokens, and a `Decode` function. A
`lax.while_loop` then samples a token and decodes it, until every row has ended.
"""

import functools
import os
from collections.abc import Sequence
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

DEFAULT_TOKENS = 50
_WIDTH_STEP = 16
"""Prompts are padded to a multiple of this, so that similar lengths share a compilation."""


class TextCodec(Protocol):
    """Describes what `generate` needs of a tokenizer."""

    size: int

    @property
    def end(self) -> int | None: ...
    def encode(self, text: str) -> list[int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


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
            same form. Returned ids include the end token, if there was one. An encoder-decoder's
            prompt gets an end token appended if it is a string.
        tokenizer: the result of `jaxmp.load_tokenizer`. No id beyond its size is chosen.
        max_tokens: the most new tokens. The default is 50, or as many as the model has room for.
        temperature: 0 takes the likeliest token. The default is 0, or 1 with `top_k` or `top_p`.
        top_k: samples from this many of the likeliest tokens.
        top_p: samples from the fewest likeliest tokens whose probabilities reach this sum.
        seed: seeds the sampling.
        end_tokens: a row stops at these ids. The default is the config's, or else the tokenizer's.
    """
    if not hasattr(model, "prefill"):
        raise ValueError(
            f"A {type(model).__name__} does not generate. Use a decoder or an encoder-decoder of "
            "jaxmp.models."
        )
    if tokenizer is not None and not hasattr(tokenizer, "end"):
        raise not_a_tokenizer(tokenizer)
    if len(prompts) == 0 and not isinstance(prompts, str):
        raise ValueError("There is no prompt. Give at least one, with at least one token.")
    is_single = isinstance(prompts, str) or isinstance(prompts[0], int | np.integer)
    is_single = is_single or getattr(prompts, "ndim", None) == 1
    given = [prompts] if is_single else list(prompts)
    rows = [_as_ids(model, prompt, tokenizer) for prompt in given]
    ends = _default_end_tokens(model, tokenizer)
    if end_tokens is not None:
        ends = tuple(np.ravel(end_tokens).tolist())
    Range(at_least=0, at_most=INT32_MAX).check("seed", seed)
    choices = min(model.config.vocab_size, tokenizer.size if tokenizer else model.config.vocab_size)
    sampler = Sampler.checked(choices, temperature, top_k, top_p)
    count = _token_count(model, max(map(len, rows)), max_tokens)

    refresh_tables(model)
    with reading_derived():
        found = _run(model, *_padded(model, rows), jax.random.key(seed), count, sampler, ends)
    tokens, lengths, is_finite = jax.device_get(found)
    if not is_finite:
        raise ValueError(
            "The model's logits are not finite. Its weights have diverged, or its activations "
            "overflow fp16: then use bf16 or fp32."
        )
    results: list[Any] = [row[:n].tolist() for row, n in zip(tokens, lengths, strict=True)]
    for number, prompt in enumerate(given):
        if isinstance(prompt, str) and tokenizer:
            before = tokenizer.encode(prompt) if _continues(model) else []
            new = [x for x in results[number] if x not in ends]
            results[number] = _text_after(tokenizer, before, new)
    return results[0] if is_single else results


def generate_whole_text(
    model: LanguageModel, prompt: str, tokenizer: TextCodec, **options: Any
) -> str:
    """Returns the prompt and its continuation decoded together, or an encoder-decoder's answer."""
    if not _continues(model):
        return generate(model, prompt, tokenizer=tokenizer, **options)
    new = generate(model, _as_ids(model, prompt, tokenizer), tokenizer=tokenizer, **options)
    ends = _default_end_tokens(model, tokenizer)
    return tokenizer.decode([*tokenizer.encode(prompt), *(x for x in new if x not in ends)])


def not_a_tokenizer(given: Any) -> TypeError:
    return TypeError(
        f"tokenizer must come from jaxmp.load_tokenizer, but is a {type(given).__name__}. Give "
        "that function its name or folder."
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


def _as_ids(model: LanguageModel, prompt: Any, tokenizer: TextCodec | None) -> np.ndarray:
    if isinstance(prompt, str):
        if tokenizer is None:
            raise ValueError("A text prompt needs tokenizer=jaxmp.load_tokenizer(...).")
        prompt = tokenizer.encode(prompt)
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


def _token_count(model: LanguageModel, longest: int, asked: int | None) -> int:
    if asked is not None:
        Range(at_least=1).check("max_tokens", asked)
    if model.config.positions is None:
        return asked or DEFAULT_TOKENS
    positions = model.config.positions - model.virtual_tokens
    room = positions - longest + 1  # The last token is never fed back.
    if room < (asked or 1):
        fix = f"Ask for at most {room}, or shorten it" if room > 0 else "Shorten it"
        beside = " beside its virtual tokens" if model.virtual_tokens else ""
        raise ValueError(
            f"The model has {positions} positions{beside}, too few for a prompt of {longest} "
            f"tokens and {asked or 1} more. {fix}."
        )
    return asked or min(DEFAULT_TOKENS, room)


def _padded(model: LanguageModel, rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns ids and their mask. Left padding lets all rows continue at the same cache index."""
    width = -(-max(map(len, rows)) // _WIDTH_STEP) * _WIDTH_STEP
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


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _run(
    model: Any,
    ids: jax.Array,
    mask: jax.Array,
    key: jax.Array,
    count: int,
    sampler: Sampler,
    end_tokens: tuple[int, ...],
) -> tuple[jax.Array, jax.Array, jax.Array]:
    first_logits, caches, decode = model.prefill(ids, mask, count)

    def choose(so_far: _Progress, step: Any, logits: jax.Array) -> _Progress:
        chosen = sampler.draw(jax.random.fold_in(key, step), logits)
        return _Progress(
            so_far.tokens.at[:, step].set(chosen),
            jnp.where(so_far.has_ended, so_far.lengths, step + 1),
            so_far.has_ended | jnp.isin(chosen, jnp.array(end_tokens, jnp.int32)),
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
