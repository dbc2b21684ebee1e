"""Generates tokens with a GPT or a T5, in one compiled loop over a key-value cache."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmp.models.decoder_only import GPTDecoder, T5Decoder
from jaxmp.models.gpt import GPT
from jaxmp.models.t5 import T5
from jaxmp.models.sampling import Sampler
from jaxmp.nn.prompt import reading_tables, refresh_tables

DEFAULT_TOKENS = 50
_WIDTH_STEP = 16
"""Prompts are padded to a multiple of this, so that those of like lengths share a program."""


class TextCodec(Protocol):
    """What `generate` needs of `jaxmp.load_tokenizer`'s result."""

    size: int

    @property
    def end(self) -> int | None: ...
    def encode(self, text: str) -> list[int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


def generate(
    model: GPT | T5,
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
    """Continues each prompt with a GPT, or answers it with a T5. Returns only what is new.

    Args:
        prompts: a text or a list of ids, or a list of several of any lengths. The result has the
            same form. Ids include the end token, if one came. T5 gets one after a text.
        tokenizer: from `jaxmp.load_tokenizer`, for texts. No id beyond it is chosen.
        max_tokens: by default 50, or as many as a GPT has positions left.
        temperature: 0 takes the likeliest token. By default 0, or 1 with `top_k` or `top_p`.
        top_k: draws among this many of the likeliest tokens.
        top_p: draws among the fewest of those whose probabilities reach this sum.
        seed: for the draws.
        end_tokens: a row stops at these. By default the model config's, or else the tokenizer's.
    """
    if not isinstance(model, GPT | T5):
        raise ValueError(f"A {type(model).__name__} does not generate. Use a GPT or a T5.")
    if tokenizer is not None and not hasattr(tokenizer, "end"):
        raise TypeError(
            f"tokenizer must come from jaxmp.load_tokenizer, but is a {type(tokenizer).__name__}. "
            "Give that function its name or folder."
        )
    if len(prompts) == 0 and not isinstance(prompts, str):
        raise ValueError("There is no prompt. Give at least one, with at least one token.")
    is_single = isinstance(prompts, str) or isinstance(prompts[0], int | np.integer)
    is_single = is_single or getattr(prompts, "ndim", None) == 1
    given = [prompts] if is_single else list(prompts)
    rows = [_as_ids(model, prompt, tokenizer) for prompt in given]
    ends = (
        _own_ends(model, tokenizer) if end_tokens is None else tuple(np.ravel(end_tokens).tolist())
    )
    if not 0 <= seed < 2**31:
        raise ValueError(f"The seed must be from 0 to {2**31 - 1}, not {seed}.")
    choices = min(model.config.vocab_size, tokenizer.size if tokenizer else model.config.vocab_size)
    sampler = Sampler.checked(choices, temperature, top_k, top_p)
    count = _token_count(model, max(map(len, rows)), max_tokens)

    refresh_tables(model)
    with reading_tables():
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
            before = tokenizer.encode(prompt) if isinstance(model, GPT) else []
            new = [x for x in results[number] if x not in ends]
            results[number] = _text_after(tokenizer, before, new)
    return results[0] if is_single else results


def generate_whole_text(model: GPT | T5, prompt: str, tokenizer: TextCodec, **options: Any) -> str:
    """Returns what a GPT's prompt and output decode to together, or a T5's answer."""
    if not isinstance(model, GPT):
        return generate(model, prompt, tokenizer=tokenizer, **options)
    new = generate(model, _as_ids(model, prompt, tokenizer), tokenizer=tokenizer, **options)
    ends = _own_ends(model, tokenizer)
    return tokenizer.decode([*tokenizer.encode(prompt), *(x for x in new if x not in ends)])


def _own_ends(model: GPT | T5, tokenizer: TextCodec | None) -> tuple[int, ...]:
    of_tokenizer = () if tokenizer is None or tokenizer.end is None else (tokenizer.end,)
    return tuple(model.config.end_tokens) or of_tokenizer


def _text_after(tokenizer: TextCodec, before: list[int], new: list[int]) -> str:
    """Decodes `new` in its place: on its own it would lose the space that starts its first word."""
    whole = tokenizer.decode([*before, *new])
    pairs = zip(tokenizer.decode(before), whole, strict=False)
    return whole[len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))) :]


def _as_ids(model: GPT | T5, prompt: Any, tokenizer: TextCodec | None) -> np.ndarray:
    if isinstance(prompt, str):
        if tokenizer is None:
            raise ValueError("A text prompt needs tokenizer=jaxmp.load_tokenizer(...).")
        prompt = tokenizer.encode(prompt)
        if tokenizer.end is not None and (isinstance(model, T5) or not prompt):
            prompt.append(tokenizer.end)
    ids, size = np.asarray(prompt), model.config.vocab_size
    if ids.size == 0:
        raise ValueError("A prompt is empty. Give it at least one token.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(f"A prompt is a text or a list of ids, not {ids.dtype}{list(ids.shape)}.")
    if (unknown := ids[(ids < 0) | (ids >= size)]).size:
        raise ValueError(
            f"A prompt has the id {unknown[0]}, but the model knows only {size} tokens. Use the "
            "tokenizer that it was trained with."
        )
    return ids


def _token_count(model: GPT | T5, longest: int, asked: int | None) -> int:
    if asked is not None and asked < 1:
        raise ValueError(f"max_tokens must be at least 1, not {asked}.")
    if isinstance(model, T5):
        return asked or DEFAULT_TOKENS
    positions = _free_positions(model)
    room = positions - longest + 1  # The last token is never fed back.
    if room < (asked or 1):
        fix = f"Ask for at most {room}, or shorten it" if room > 0 else "Shorten it"
        beside = " beside its virtual tokens" * bool(model.virtual_tokens)
        raise ValueError(
            f"The model has {positions} positions{beside}, too few for a prompt of {longest} "
            f"tokens and {asked or 1} more. {fix}."
        )
    return asked or min(DEFAULT_TOKENS, room)


def _free_positions(model: GPT) -> int:
    return model.config.positions - model.virtual_tokens


def _padded(model: GPT | T5, rows: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The ids and their mask. A GPT's padding goes first, so that all rows go on at one place."""
    width = -(-max(map(len, rows)) // _WIDTH_STEP) * _WIDTH_STEP
    if isinstance(model, GPT):
        width = min(width, _free_positions(model))
    ids, mask = np.zeros((len(rows), width), np.int32), np.zeros((len(rows), width), bool)
    for number, row in enumerate(rows):
        place = slice(-len(row), None) if isinstance(model, GPT) else slice(len(row))
        ids[number, place], mask[number, place] = row, True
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
    decoder: Any = (T5Decoder if isinstance(model, T5) else GPTDecoder)(model, ids, mask, count)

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
        logits = decoder.advance(so_far.tokens[:, step], step, caches)
        return step + 1, choose(so_far, step + 1, logits), caches

    zeros = jnp.zeros((len(ids), count), jnp.int32)
    nothing = _Progress(zeros, zeros[:, 0], zeros[:, 0] != 0, jnp.bool(True))
    _, done, _ = lax.while_loop(
        lambda carry: (carry[0] + 1 < count) & ~carry[1].has_ended.all(),
        advance,
        (0, choose(nothing, 0, decoder.first_logits), decoder.caches),
    )
    return done.tokens, done.lengths, done.is_finite
