"""Defines the key-value cache that a block keeps while a model generates."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

type KeysAndValues = tuple[jax.Array, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Cache:
    """Holds one block's keys and values for up to `capacity` tokens. Attention changes it in place.

    `self_attention` has self-attention's, of which the first `length` are filled. `source` has
    cross-attention's, which are computed once.
    """

    capacity: int = dataclasses.field(metadata={"static": True})
    length: jax.Array | int = 0
    self_attention: KeysAndValues | None = None
    source: KeysAndValues | None = None

    def append(self, key: jax.Array, value: jax.Array) -> KeysAndValues:
        """Adds new tokens, and returns all `capacity` keys and values, with zeros after them."""
        if self.self_attention is None:
            padding = ((0, 0), (0, self.capacity - key.shape[1]), (0, 0), (0, 0))
            self.self_attention = jnp.pad(key, padding), jnp.pad(value, padding)
        else:
            self.self_attention = jax.tree.map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, new, self.length, 1),
                self.self_attention,
                (key, value),
            )
        self.length += key.shape[1]
        return self.self_attention
