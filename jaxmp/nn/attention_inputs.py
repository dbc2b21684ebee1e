"""Defines the one value that describes an attention call's mask and positions."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmp.nn.cache import Cache
from jaxmp_kernels.attention import Mask
from jaxmp_kernels.attention.operands import Bias, dense

SHARED_SEGMENT = np.int32(-(2**31))
"""This segment id marks a prefix, such as virtual tokens, that begins every packed sample."""


class AttentionInputs(NamedTuple):
    """Says which keys the queries may attend to, and where the queries are in the sequence.

    It is a pytree that a block passes on unread, so a new field reaches attention without a new
    argument on the layers in between. An attention that overrides `__call__` gets only that
    method's keywords, so it must override `call_with` instead to see a new field. At most one of
    `key_lengths` and `key_mask` is set.

    Attributes:
        key_lengths: (batch,) counts each sample's tokens, which padding follows.
        key_mask: (batch, keys) is true or 1 at tokens, and 0 at padding.
        position_bias: (local heads, queries, keys), or its `Diagonals`, is added to the scores.
        cache: holds earlier keys and values during generation. Attention updates it in place.
        positions: (batch or 1, queries) has the queries' rotary positions. By default they count
            from the start of the sequence, or of each segment.
        segment_ids: (batch, keys) packs several samples into a row. Each run of equal ids is a
            segment, whose tokens attend only to each other.
    """

    key_lengths: jax.Array | None = None
    key_mask: jax.Array | None = None
    position_bias: Bias | None = None
    cache: Cache | None = None
    positions: jax.Array | None = None
    segment_ids: jax.Array | None = None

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

    def as_keywords(self) -> dict[str, Any]:
        """Returns `SelfAttention`'s arguments, without unset ones that an override may not know."""
        newer = {"positions": self.positions, "segment_ids": self.segment_ids}
        bias = None if self.position_bias is None else dense(self.position_bias)
        always = {"mask": self.mask, "position_bias": bias, "cache": self.cache}
        return always | {name: x for name, x in newer.items() if x is not None}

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
        if self.segment_ids is not None and self.cache is not None:
            raise ValueError("A key-value cache holds one sample per row. Leave segment_ids out.")
        if self.segment_ids is not None and self.segment_ids.shape != (batch, keys):
            raise ValueError(
                f"segment_ids has the shape {self.segment_ids.shape}. Give {(batch, keys)}, with "
                "one number for each token."
            )

    def query_positions(self, queries: int) -> jax.Array:
        """Returns the positions, (batch or 1, queries). Call it before appending to the cache."""
        if self.positions is not None:
            return self.positions
        if self.segment_ids is not None:
            return segment_positions(self.segment_ids)
        return jnp.arange(queries)[None] + self.query_offset

    def visible_keys(
        self, batch: int, queries: int, keys: int, window: int | None, query_offset: jax.Array | int
    ) -> Mask | None:
        """Returns what padding, segments and a causal `window` let each query see.

        The result is None if they hide nothing.
        """
        if self.mask is None and self.segment_ids is None:
            if window is None:
                return None
            batch = 1
        first_key, last_key, last_query = Mask.hiding_nothing(batch, queries, keys)
        if self.key_lengths is not None:
            last_key = jnp.minimum(last_key, self.key_lengths[:, None].astype(jnp.int32) - 1)
        if self.key_mask is not None:
            last_query = jnp.where(self.key_mask.astype(bool), last_query, -1)
        if self.segment_ids is not None:
            segments = _segment_mask(self.segment_ids, window)
            first_key, last_key = segments.first_key, jnp.minimum(last_key, segments.last_key)
            last_query = jnp.minimum(last_query, segments.last_query)
        elif window is not None and self.key_mask is not None:
            places = self.key_mask.astype(bool).cumsum(1)  # Padding takes no room in a window.
            own = lax.dynamic_slice_in_dim(places, query_offset, queries, 1)
            first_key = jax.vmap(jnp.searchsorted)(places, own - window + 1)
        elif window is not None:
            first_key = jnp.maximum(
                first_key, jnp.arange(queries)[None] + query_offset - window + 1
            )
        return Mask(*(x.astype(jnp.int32) for x in (first_key, last_key, last_query)))


def _segment_mask(segment_ids: jax.Array, window: int | None) -> Mask:
    """Lets each token see its own segment and any shared prefix, as far as `window` reaches."""
    length, is_shared = segment_ids.shape[1], segment_ids == SHARED_SEGMENT
    starts, ends = _starts(segment_ids), length - 1 - _starts(segment_ids[:, ::-1])[:, ::-1]
    prefix, reach = is_shared.sum(1, keepdims=True), (window or length) - 1
    in_prefix = jnp.maximum(segment_positions(segment_ids) - reach, 0)
    in_segment = jnp.maximum(jnp.arange(length)[None] - reach, starts)
    # A range that begins in the prefix spans other segments, whose keys must then hide themselves.
    last_query = jnp.where(is_shared | (prefix == 0), length - 1, ends)
    return Mask(jnp.where(in_prefix < prefix, in_prefix, in_segment), ends, last_query)


def segment_positions(segment_ids: jax.Array) -> jax.Array:
    """Numbers each segment's tokens from 0, or from the end of the shared prefix.

    >>> segment_positions(jnp.array([[7, 7, 7, 2, 2, 7]])).tolist()
    [[0, 1, 2, 0, 1, 0]]
    """
    is_shared = segment_ids == SHARED_SEGMENT
    within = jnp.arange(segment_ids.shape[1])[None] - _starts(segment_ids)
    return within + jnp.where(is_shared, 0, is_shared.sum(1, keepdims=True))


def _starts(segment_ids: jax.Array) -> jax.Array:
    """Returns the index at which each token's segment starts."""
    previous = jnp.concatenate([segment_ids[:, :1], segment_ids[:, :-1]], 1)
    indices = jnp.arange(segment_ids.shape[1])[None]
    return lax.cummax(jnp.where(segment_ids != previous, indices, 0), axis=1)
