"""Defines what the attention kernels and their reference take."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Diagonals:
    """Holds a bias that depends only on the distance from query to key, in linear memory.

    `values` is (heads, queries + keys - 1), from the last query's bias for the first key to the
    first query's for the last key.

    >>> Diagonals(jnp.arange(4)[None], queries=2).dense().tolist()
    [[[1, 2, 3], [0, 1, 2]]]
    """

    values: jax.Array
    queries: int = dataclasses.field(metadata={"static": True})

    def dense(self) -> jax.Array:
        """Returns the bias as (heads, queries, keys)."""
        # Cutting the repeated values into rows that are one shorter shifts each row by one.
        # Looking up each element instead would make the gradient a scatter of millions of numbers.
        heads, width = self.values.shape
        repeated = jnp.pad(self.values, ((0, 0), (0, 1)))[:, None].repeat(self.queries, 1)
        rows = repeated.reshape(heads, -1)[:, : self.queries * width].reshape(heads, -1, width)
        return rows[..., self.queries - 1 :]


type Bias = jax.Array | Diagonals


def dense(bias: Bias) -> jax.Array:
    return bias.dense() if isinstance(bias, Diagonals) else bias


class Operands(NamedTuple):
    """Holds attention's arrays or, within a kernel, references to them.

    Attributes:
        query, key, value: are (batch, sequence, heads, head size). With grouped queries there are
            fewer key and value heads, and each serves adjacent query heads.
        mask: is a `Mask`, or None if only causality hides keys.
        bias: is (heads, queries, keys) or `Diagonals`, and is added to the scores.
        seeds: are (batch, heads, 2) uint32 for dropout, whose hash numbers a head's scores by rows.
    """

    query: Any
    key: Any
    value: Any
    mask: Any = None
    bias: Any = None
    seeds: Any = None

    def check(self) -> None:
        """Refuses shapes that do not fit the query's and key's. A kernel would read past them."""
        (batch, queries, heads, size), (_, keys, key_heads, _) = self.query.shape, self.key.shape
        is_diagonals = isinstance(self.bias, Diagonals)
        bias = self.bias.values if is_diagonals else self.bias
        for name, x, shape in (
            ("key", self.key, (batch, keys, key_heads, size)),
            ("value", self.value, self.key.shape),
            ("bias", bias, (heads, queries + keys - 1) if is_diagonals else (heads, queries, keys)),
            ("seeds", self.seeds, (batch, heads, 2)),
        ):
            if x is not None and x.shape != shape:
                raise ValueError(f"Attention needs a {name} of the shape {shape}, not {x.shape}.")


class Settings(NamedTuple):
    scale: float
    causal: bool = False
    dropout_rate: float = 0.0
