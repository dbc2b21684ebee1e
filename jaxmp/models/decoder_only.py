"""Defines the forward pass and the cached decoding that decoder-only families share."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmp.models.base import Batch, Decode, LanguageModel, batch_of
from jaxmp.nn.attention_inputs import SHARED_SEGMENT, segment_positions
from jaxmp.nn.cache import Cache


class DecoderOnly(LanguageModel):
    """Predicts each next token. A subclass makes `tokens`, `blocks`, `final_norm` and `output`."""

    final_norm: Any

    def __call__(
        self,
        ids: jax.Array,
        attention_mask: jax.Array | None = None,
        *,
        keys: jax.Array | None = None,
        position_ids: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """Returns logits of shape (batch, sequence, vocab_size), in the compute dtype.

        With `segment_ids`, attention and positions restart wherever the id changes along a row.
        """
        batch = batch_of(
            ids=ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            segment_ids=segment_ids,
        )
        return self.logits(self.stream(batch, keys))

    def begin(self, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        self._check_ids(ids := batch["ids"])
        if (shape := batch.get("segment_ids", ids).shape) != ids.shape:
            raise ValueError(f"segment_ids must have the ids' shape, {ids.shape}, not {shape}.")
        return self._to_hidden_states(self._embeddings(batch), keys)

    def _embeddings(self, batch: Batch) -> jax.Array:
        return self._with_prompt(self.tokens(batch["ids"]))

    def _position_ids(self, batch: Batch) -> jax.Array:
        if "segment_ids" in batch and "position_ids" not in batch:
            batch = {**batch, "position_ids": segment_positions(batch["segment_ids"])}
        return super()._position_ids(batch)

    def run_block(
        self,
        block: Any,
        stream: jax.Array,
        batch: Batch,
        keys: jax.Array | None,
        cache: Cache | None = None,
    ) -> jax.Array:
        return block(stream, keys, cache=cache, **self._attention_keywords(batch, cache))

    def _attention_keywords(self, batch: Batch, cache: Cache | None) -> dict[str, Any]:
        """Returns what the blocks' attention must know of the batch."""
        keywords = {"mask": self._attention_mask(batch)}
        if "segment_ids" in batch:
            segment_ids = batch["segment_ids"].astype(jnp.int32)
            keywords["segment_ids"] = self._pad_for_prompt(segment_ids, SHARED_SEGMENT)
        return keywords

    def features(self, stream: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        return self.final_norm(stream)

    def prefill(
        self, ids: jax.Array, mask: jax.Array, count: int
    ) -> tuple[jax.Array, list[Cache], Decode]:
        """Runs prompts that are padded on the left, into caches with room for `count` tokens."""
        lengths = mask.sum(1, keepdims=True)
        key_mask = jnp.pad(mask, ((0, 0), (0, count)), constant_values=True)

        def run(ids: jax.Array, positions: jax.Array, caches: list[Cache], skip: int) -> jax.Array:
            batch = {"ids": ids, "position_ids": positions, "attention_mask": key_mask}
            hidden = self.begin(batch)[:, skip:]
            for block, cache in zip(self.blocks, caches, strict=True):
                hidden = self.run_block(block, hidden, batch, None, cache)
            return self.tokens.gather_logits(self.head(hidden[:, -1]))

        def decode(tokens: jax.Array, step: Any, caches: list[Cache]) -> jax.Array:
            # `begin` prepends the virtual tokens again, but the caches already hold them.
            return run(tokens[:, None], lengths + step, caches, skip=self.virtual_tokens)

        caches = [Cache(self.virtual_tokens + key_mask.shape[1]) for _ in self.blocks]
        return run(ids, jnp.maximum(mask.cumsum(1) - 1, 0), caches, skip=0), caches, decode
