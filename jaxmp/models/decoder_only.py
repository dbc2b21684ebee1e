"""A model's pass over its prompts, and over each further token, with key-value caches.

Making a decoder gives `first_logits` and `caches`, with room for `count` tokens. `advance` takes
the tokens chosen at `step`, changes the caches that it is given, and returns the next logits.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmp.models.gpt import GPT
from jaxmp.models.t5 import T5
from jaxmp.nn.cache import Cache


class GPTDecoder:
    def __init__(self, model: GPT, ids: jax.Array, mask: jax.Array, count: int) -> None:
        self._model, self._lengths = model, mask.sum(1, keepdims=True)
        self._mask = jnp.pad(mask, ((0, 0), (0, count)), constant_values=True)
        self.caches = [Cache(model.virtual_tokens + self._mask.shape[1]) for _ in model.blocks]
        self.first_logits = self._feed(ids, jnp.maximum(mask.cumsum(1) - 1, 0), self.caches)

    def advance(self, tokens: jax.Array, step: jax.Array, caches: list[Cache]) -> jax.Array:
        return self._feed(tokens[:, None], self._lengths + step, caches)

    def _feed(self, ids: jax.Array, positions: jax.Array, caches: list[Cache]) -> jax.Array:
        batch = {"ids": ids, "position_ids": positions, "attention_mask": self._mask}
        stream = self._model.begin(batch)
        if caches[0].own is not None:  # The virtual tokens are among them.
            stream = self._model.at_targets(stream)
        for block, cache in zip(self._model.blocks, caches, strict=True):
            stream = self._model.run_block(block, stream, batch, None, cache)
        return self._model.tokens.whole_logits(self._model.head(stream[:, -1]))


class T5Decoder:
    def __init__(self, model: T5, ids: jax.Array, mask: jax.Array, count: int) -> None:
        blocks = list(model.blocks)
        self._model, self._blocks = model, blocks[model.encoder_blocks :]
        self._batch = {"attention_mask": mask.sum(1)}
        self._stream = {"encoder": model.embed("encoder", ids)}
        for block in blocks[: model.encoder_blocks]:
            self._stream = model.run_block(block, self._stream, self._batch, None)
        self.caches = [Cache(count) for _ in self._blocks]
        self.first_logits = self.advance(
            jnp.full(len(ids), model.config.start_token), 0, self.caches
        )

    def advance(self, tokens: jax.Array, step: Any, caches: list[Cache]) -> jax.Array:
        stream = self._stream | {"decoder": self._model.embed("decoder", tokens[:, None])}
        for block, cache in zip(self._blocks, caches, strict=True):
            stream = self._model.run_block(block, stream, self._batch, None, cache)
        return self._model.logits(stream)[:, 0]
