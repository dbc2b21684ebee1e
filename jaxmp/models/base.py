"""Defines what the model families share: the token embedding, the LM head and its loss."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxmp import nn
from jaxmp.models.config import ModelConfig
from jaxmp.nn.cache import Cache
from jaxmp.nn.head import summed_loss
from jaxmp.nn.kernels import overrides
from jaxmp.nn.loss import Vocabulary
from jaxmp.nn.prompt import Prompt
from jaxmp.policy import Policy

type Batch = Mapping[str, jax.Array]
type Decode = Callable[[jax.Array, Any, list[Cache]], jax.Array]
"""`decode(tokens, step, caches)` appends (batch,) tokens to the caches, and returns next logits."""


class LanguageModel(nn.StagedModel):
    """Takes the cross entropy of `batch["targets"]` as its loss, under an optional "mask".

    A subclass defines `begin`, `run_block` and `features`, and `prefill` if it generates (see
    `generation.py`). `stream` is the hidden states. `keys` are dropout keys, one for each sample,
    or None for no dropout. An "attention_mask" hides padding, as in `jaxmp.nn.SelfAttention`.
    """

    INPUTS: ClassVar[tuple[str, ...]] = ("ids",)

    config: ModelConfig
    policy: Policy
    tokens: nn.Embedding
    output: nn.Embedding | None
    """This is the LM head, or None if that is tied to `tokens`."""
    methods: tuple[Any, ...] = ()
    """`jaxmp.peft.apply` records its methods here."""
    prompt: Prompt | None = None
    """P-tuning sets this. Its virtual tokens precede "ids" or "encoder_ids"."""

    @property
    def virtual_tokens(self) -> int:
        return 0 if self.prompt is None else self.prompt.table.shape[0]

    def at_targets(self, stream: Any) -> Any:
        """Returns the hidden states without those of the virtual tokens."""
        return stream[:, self.virtual_tokens :]

    def features(self, stream: Any, keys: jax.Array | None = None) -> jax.Array:
        """Returns the LM head's input, from the last block's hidden states."""
        raise NotImplementedError

    def head(self, stream: Any, keys: jax.Array | None = None) -> jax.Array:
        """Returns this tensor rank's shard of the logits, with the vocabulary's padding.

        If you override this, the loss holds all of your logits at once, instead of one chunk.
        """
        return self._lm_head.logits(self.features(stream, keys))

    def logits(self, stream: Any) -> jax.Array:
        """Returns logits of shape (batch, sequence, vocab_size), in the compute dtype."""
        return self.tokens.gather_logits(self.head(self.at_targets(stream)))

    def finish(self, stream: Any, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        return self._token_loss(self.at_targets(stream), batch, keys)

    def _token_loss(self, hidden: Any, batch: Batch, keys: jax.Array | None) -> jax.Array:
        targets, mask = batch["targets"], batch.get("mask")
        if not overrides(self, LanguageModel, "head"):
            return nn.head_loss(self._lm_head, self.features(hidden, keys), targets, mask)
        vocabulary = Vocabulary(self.config.vocab_size, split=True)
        return summed_loss(self.head(hidden, keys), targets, mask, vocabulary)

    def count(self, batch: Batch) -> jax.Array:
        if not {*self.INPUTS, "targets"} <= batch.keys():
            needed = ", ".join(f'"{name}"' for name in self.INPUTS)
            raise ValueError(f'A batch needs {needed} and "targets", but has {sorted(batch)}.')
        if "mask" in batch:
            return jnp.count_nonzero(batch["mask"])
        return jnp.int32(batch["targets"].size)

    @property
    def _lm_head(self) -> nn.Embedding:
        return self.tokens if self.output is None else self.output

    def _with_prompt(self, embeddings: jax.Array) -> jax.Array:
        return embeddings if self.prompt is None else _prepend(self.prompt(), embeddings)

    def _pad_for_prompt(self, ids: jax.Array, value: Any) -> jax.Array:
        """Prepends `value` to each row of `ids`, once for each virtual token."""
        if self.prompt is None:
            return ids
        return _prepend(jnp.broadcast_to(value, self.virtual_tokens), ids)

    def _attention_mask(self, batch: Batch) -> jax.Array | None:
        if (mask := batch.get("attention_mask")) is None or self.prompt is None:
            return mask
        return mask + self.virtual_tokens if mask.ndim == 1 else self._pad_for_prompt(mask, 1)

    def _position_ids(self, batch: Batch) -> jax.Array:
        ids, first = batch["ids"], self.virtual_tokens
        given = batch.get("position_ids", jnp.arange(ids.shape[1])[None])
        # Each sample gets its own row. A broadcast one makes XLA transpose the residual stream.
        positions = jnp.zeros_like(ids, jnp.int32) + given + first
        return self._pad_for_prompt(positions, jnp.arange(first))

    def _to_hidden_states(self, embeddings: jax.Array, keys: jax.Array | None) -> jax.Array:
        """Applies dropout to fp32 embeddings, and casts them to the residual stream's dtype."""
        x = nn.dropout(embeddings, self.config.dropout, keys)
        return x if self.config.fp32_residual else x.astype(self.policy.compute_dtype)

    def _check_ids(self, ids: jax.Array) -> None:
        longest = (self.config.positions or math.inf) - self.virtual_tokens
        if ids.ndim == 2 and 0 < ids.shape[1] <= longest:
            return
        length = "positions" if longest == math.inf else f"up to {longest} positions"
        message = f"{type(self).__name__} takes ids of shape (samples, {length}), not {ids.shape}."
        if self.config.positions and self.virtual_tokens:
            message += f" {self.virtual_tokens} virtual tokens take the other positions."
        raise ValueError(message)


def batch_of(**arrays: Any) -> Batch:
    """Returns a batch of the arguments that are not None."""
    return {name: jnp.asarray(x) for name, x in arrays.items() if x is not None}


def _prepend(prefix: jax.Array, x: jax.Array) -> jax.Array:
    # Adding the prefix to zeros gives it the batch's sharding.
    return jnp.concatenate([jnp.zeros_like(x[:, :1]) + prefix[None].astype(x.dtype), x], 1)
