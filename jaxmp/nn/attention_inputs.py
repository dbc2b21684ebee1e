"""Defines the one value that describes an attention call's mask and positions."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxmp.nn.cache import Cache


class AttentionInputs(NamedTuple):
    """Says which keys the queries may attend to, and where the queries are in the sequence.

    It is a pytree that a block passes on unread, so a new field reaches attention without a new
    argument on the layers in between. An attention that overrides `__call__` gets only that
    method's keywords, so it must override `call_with` instead to see a new field. At most one of
    `key_lengths` and `key_mask` is set.

    Attributes:
        key_lengths: (batch,) counts each sample's tokens. cuDNN skips the padding after them.
        key_mask: (batch, keys) is true or 1 at tokens, and 0 at padding.
        position_bias: (local heads, queries, keys) is added to the scores.
        cache: holds earlier keys and values during generation. Attention updates it in place.
    """

    key_lengths: jax.Array | None = None
    key_mask: jax.Array | None = None
    position_bias: jax.Array | None = None
    cache: Cache | None = None

    @classmethod
    def of(cls, mask: jax.Array | None, **fields: Any) -> Self:
        """Converts the layers' keyword arguments, whose `mask` holds lengths if it has one axis."""
        if getattr(mask, "ndim", None) == 1:
            return cls(key_lengths=mask, **fields)
        return cls(key_mask=mask, **fields)

    @property
    def mask(self) -> jax.Array | None:
        """Returns the padding as the layers' keyword argument `mask` takes it."""
        return self.key_mask if self.key_lengths is None else self.key_lengths

    @property
    def query_offset(self) -> jax.Array | int:
        """Returns the first query's position. Read it before appending to the cache."""
        return 0 if self.cache is None else self.cache.length

    def check(self, batch: int, keys: int) -> None:
        if self.key_lengths is not None and self.key_mask is not None:
            raise ValueError("Attention takes key_lengths or key_mask, not both. Give one of them.")
        expected = (batch, keys) if self.key_lengths is None else (batch,)
        if self.mask is not None and self.mask.shape != expected:
            raise ValueError(
                f"The attention mask has the shape {self.mask.shape}. Give {(batch, keys)}, with 1 "
                f"at tokens and 0 at padding, or {(batch,)}, with each row's number of tokens."
            )

    def visible_keys(self, keys: int) -> jax.Array | None:
        """Returns (batch, keys) booleans that are false at padding, or None without padding."""
        if self.key_lengths is not None:
            return jnp.arange(keys)[None] < self.key_lengths[:, None]
        return None if self.key_mask is None else self.key_mask.astype(bool)
