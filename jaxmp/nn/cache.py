"""The keys and values that a block keeps while a model generates."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

type KeysAndValues = tuple[jax.Array, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Cache:
    """Room for `capacity` positions. The block's layers change it in place."""

    capacity: int = dataclasses.field(metadata={"static": True})
    length: jax.Array | int = 0
    own: KeysAndValues | None = None
    source: KeysAndValues | None = None
    """Cross-attention's, which are computed once."""

    def append(self, key: jax.Array, value: jax.Array) -> KeysAndValues:
        """All keys and values, with zeros where there are none yet."""
        if self.own is None:
            room = ((0, 0), (0, self.capacity - key.shape[1]), (0, 0), (0, 0))
            self.own = jnp.pad(key, room), jnp.pad(value, room)
        else:
            self.own = jax.tree.map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, new, self.length, 1),
                self.own,
                (key, value),
            )
        self.length += key.shape[1]
        return self.own
