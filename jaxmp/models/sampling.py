"""Chooses the next token from logits: the likeliest, or a draw under top-k and top-p."""

import math
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Sampler(NamedTuple):
    choices: int
    temperature: float
    top_k: int | None
    top_p: float | None

    @classmethod
    def checked(
        cls, choices: int, temperature: float | None, top_k: int | None, top_p: float | None
    ) -> "Sampler":
        is_filtered = top_k is not None or top_p is not None
        if temperature is not None and not 0 <= temperature < math.inf:
            raise ValueError(f"The temperature must be 0 or above, not {temperature}.")
        if top_k is not None and top_k < 1:
            raise ValueError(f"top_k must be at least 1, not {top_k}. Leave it out for no limit.")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}.")
        if temperature == 0 and is_filtered:
            warnings.warn("At temperature 0, top_k and top_p change nothing.", stacklevel=3)
        return cls(
            choices, float(is_filtered) if temperature is None else temperature, top_k, top_p
        )

    def draw(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        logits = logits[:, : self.choices].astype(jnp.float32)
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.top_k is None and self.top_p in (None, 1):
            return jax.random.categorical(key, logits)
        best, ids = lax.top_k(logits, min(self.top_k or self.choices, self.choices))
        if self.top_p not in (None, 1):
            shares = jax.nn.softmax(best)
            best = jnp.where(shares.cumsum(-1) - shares < self.top_p, best, -jnp.inf)
        return jnp.take_along_axis(ids, jax.random.categorical(key, best)[:, None], 1)[:, 0]
