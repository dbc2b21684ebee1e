"""Chooses the next token from logits: greedily, or by top-k and nucleus (top-p) sampling."""

import math
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.utils.ranges import NON_NEGATIVE, Range


class Sampler(NamedTuple):
    """Draws one of the first `choices` ids. It is hashable, so `jit` can take it as static."""

    choices: int
    temperature: float
    top_k: int | None
    top_p: float | None

    @classmethod
    def checked(
        cls, choices: int, temperature: float | None, top_k: int | None, top_p: float | None
    ) -> "Sampler":
        is_filtered = top_k is not None or top_p is not None
        if temperature is not None:
            NON_NEGATIVE.check("temperature", temperature)
        if top_k not in (None, math.inf):
            Range(at_least=1).check("top_k", top_k, "top_k, which you can leave out for no limit,")
        if top_p is not None:
            Range(above=0, at_most=1).check("top_p", top_p)
        if temperature == 0 and is_filtered:
            warnings.warn("At temperature 0, top_k and top_p change nothing.", stacklevel=3)
        if temperature is None:
            temperature = 1.0 if is_filtered else 0.0
        return cls(choices, temperature, top_k, top_p)

    def draw(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        logits = logits[:, : self.choices].astype(jnp.float32)
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.top_k is None and self.top_p in (None, 1):
            return jax.random.categorical(key, logits)
        best, ids = lax.top_k(logits, min(self.top_k or self.choices, self.choices))
        if self.top_p not in (None, 1):
            probs = jax.nn.softmax(best)
            best = jnp.where(probs.cumsum(-1) - probs < self.top_p, best, -jnp.inf)
        return jnp.take_along_axis(ids, jax.random.categorical(key, best)[:, None], 1)[:, 0]
