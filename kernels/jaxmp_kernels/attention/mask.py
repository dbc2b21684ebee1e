"""Describes which keys a query sees, in memory that is linear in the sequence."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp


class Mask(NamedTuple):
    """Lets query q see key k if `first_key[q] <= k <= last_key[q]` and `q <= last_query[k]`.

    The range of keys expresses causality, padding on the right, windows and packed documents.
    `last_query` is for keys inside that range: -1 hides one, and a document's end hides it from
    later documents whose ranges reach back to a shared prefix. Each array is (batch, length) int32.
    A mask that all samples share has a batch of 1, since XLA is slow to fold large constants.
    """

    first_key: jax.Array
    last_key: jax.Array
    last_query: jax.Array

    @classmethod
    def hiding_nothing(cls, batch: int, queries: int, keys: int) -> Self:
        fields = (queries, 0), (queries, keys - 1), (keys, queries - 1)
        return cls(*(jnp.full((batch, length), value, jnp.int32) for length, value in fields))

    def dense(self) -> jax.Array:
        """Returns (batch, queries, keys), which is true where the query sees the key."""
        query, key = _indices(self.first_key)[..., None], _indices(self.last_query)[:, None]
        in_range = (key >= self.first_key[..., None]) & (key <= self.last_key[..., None])
        return in_range & (query <= self.last_query[:, None])

    def causal(self) -> Self:
        return self._replace(last_key=jnp.minimum(self.last_key, _indices(self.last_key)))

    def padded(self, queries: int, keys: int) -> Self:
        """Returns a longer mask, whose new queries see nothing and whose new keys are hidden."""

        def pad(x: jax.Array, length: int, value: int) -> jax.Array:
            return jnp.pad(x, ((0, 0), (0, length - x.shape[1])), constant_values=value)

        return type(self)(*map(pad, self, (queries, queries, keys), (keys, -1, -1)))

    def ranges(self) -> jax.Array:
        """Returns (batch, 2, queries), with each query's first key and its number of keys."""
        return jnp.stack([self.first_key, jnp.maximum(self.last_key - self.first_key + 1, 0)], 1)

    def hides_keys(self) -> jax.Array:
        """Says for each sample whether `last_query` may hide anything that the ranges show."""
        has_keys = self.first_key <= self.last_key
        last_query = jnp.where(has_keys, _indices(has_keys), -1).max(1, keepdims=True)
        is_in_a_range = _indices(self.last_query) <= self.last_key.max(1, keepdims=True)
        return ((self.last_query < last_query) & is_in_a_range).any(1)

    def blocks(self, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
        """Says in which blocks of `queries` x `keys` some score may be visible, and every one is.

        Both results are (batch, blocks of queries, blocks of keys).
        """
        batch = len(self.first_key)
        first, last = (x.reshape(batch, -1, 1, queries) for x in (self.first_key, self.last_key))
        last_query = self.last_query.reshape(batch, 1, -1, keys)
        query = jnp.arange(first.shape[1])[None, :, None] * queries
        key = jnp.arange(last_query.shape[2])[None, None] * keys
        some = (key + keys > first.min(-1)) & (key <= last.max(-1)) & (query <= last_query.max(-1))
        every = (key >= first.max(-1)) & (key + keys - 1 <= last.min(-1))
        return some, every & (query + queries - 1 <= last_query.min(-1))


def _indices(x: jax.Array) -> jax.Array:
    return jnp.arange(x.shape[1], dtype=jnp.int32)[None]
