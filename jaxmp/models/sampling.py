"""Draws a short sample from a GPT, with a whole forward pass for each token."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp.models.gpt import GPT


def sample(
    model: GPT, prompt: Sequence[int], length: int, *, choices: int, temperature: float, seed: int
) -> list[int]:
    """Returns `length` tokens after `prompt`, each below `choices`."""
    tokens, generator = list(prompt), np.random.default_rng(seed)
    width = model.config.sequence_length
    for _ in range(length):
        context = tokens[-width:]
        ids = np.array([context + [0] * (width - len(context))], np.int32)
        logits = np.asarray(_logits_at(model, ids, len(context) - 1, choices))
        tokens.append(int(np.argmax(logits / temperature + generator.gumbel(size=choices))))
    return tokens[len(prompt) :]


@functools.partial(jax.jit, static_argnums=3)
def _logits_at(model: GPT, ids: jax.Array, position: int, choices: int) -> jax.Array:
    return model(ids)[0, position, :choices].astype(jnp.float32)
