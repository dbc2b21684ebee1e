"""What the model families share: a token table, an output head and its loss."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxmp import nn
from jaxmp.models.config import ModelConfig
from jaxmp.policy import Policy

type Batch = Mapping[str, jax.Array]


class LanguageModel(nn.StagedModel):
    """Its loss is that of `batch["targets"]`, where `batch["mask"]` is true if there is one.

    Methods that take `keys`, one for each sample, apply dropout unless they are None. An
    "attention_mask" hides padding, in either form that `jaxmp.nn.SelfAttention` takes.
    """

    INPUTS: ClassVar[tuple[str, ...]] = ("ids",)

    config: ModelConfig
    policy: Policy
    tokens: nn.Embedding
    output: nn.Embedding | None

    def head(self, stream: Any, keys: jax.Array | None = None) -> jax.Array:
        """This tensor rank's logits, padding included."""
        raise NotImplementedError

    def logits(self, stream: Any) -> jax.Array:
        """(samples, positions, vocab_size), in the compute dtype."""
        return self.tokens.whole_logits(self.head(stream))

    def finish(self, stream: Any, batch: Batch, keys: jax.Array | None = None) -> jax.Array:
        logits = self.head(stream, keys)
        losses = nn.cross_entropy(logits, batch["targets"], self.config.vocab_size, split=True)
        return (jnp.where(batch["mask"], losses, 0) if "mask" in batch else losses).sum()

    def count(self, batch: Batch) -> jax.Array:
        if not {*self.INPUTS, "targets"} <= batch.keys():
            needed = ", ".join(f'"{name}"' for name in self.INPUTS)
            raise ValueError(f'A batch needs {needed} and "targets", but has {sorted(batch)}.')
        if "mask" in batch:
            return jnp.count_nonzero(batch["mask"])
        return jnp.int32(batch["targets"].size)

    def _project(self, x: jax.Array) -> jax.Array:
        return (self.tokens if self.output is None else self.output).logits(x)

    def _as_stream(self, x: jax.Array, keys: jax.Array | None) -> jax.Array:
        """From fp32 embeddings."""
        x = nn.dropout(x, self.config.dropout, keys)
        return x if self.config.fp32_residual else x.astype(self.policy.compute_dtype)

    def _check_ids(self, ids: jax.Array, longest: int | None = None) -> None:
        if ids.ndim != 2 or not 0 < ids.shape[1] <= (longest or ids.shape[1]):
            raise ValueError(
                f"{type(self).__name__} takes ids of shape (samples, "
                f"{f'up to {longest} ' if longest else ''}positions), not {ids.shape}."
            )


def batch_of(**arrays: Any) -> Batch:
    """Those that are given."""
    return {name: jnp.asarray(x) for name, x in arrays.items() if x is not None}


def position_ids(batch: Batch) -> jax.Array:
    # For every sample: a broadcast row of the table makes XLA transpose the whole residual stream.
    ids = batch["ids"]
    return jnp.zeros_like(ids, jnp.int32) + batch.get(
        "position_ids", jnp.arange(ids.shape[1])[None]
    )
