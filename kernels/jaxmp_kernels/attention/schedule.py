"""Divides attention's blocks among the multiprocessors, and leaves out those that the mask hides.

A *tile* is one head's block of queries in the forward pass, or of keys in the backward pass. Its
thread block loops over a range of blocks of the other kind, so tiles differ in length. The grid is
persistent, and balanced in advance: each head's tiles are sorted by length, and a thread block
takes the longest together with the shortest. Neighboring thread blocks work on the same head, whose
operands they then find in the L2 cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmp_kernels import launch
from jaxmp_kernels.attention.mask import Mask


class Tile(NamedTuple):
    """Loops over `count` blocks from `begin`, and masks those outside `clear_begin:clear_end`."""

    sample: jax.Array
    head: jax.Array
    block: jax.Array
    begin: jax.Array
    count: jax.Array  # type: ignore[assignment]
    clear_begin: jax.Array
    clear_end: jax.Array
    hides_keys: jax.Array  # It is 0 if the mask's ranges of keys say everything.

    def needs_mask(self, other_block: jax.Array) -> jax.Array:
        return (other_block < self.clear_begin) | (other_block >= self.clear_end)


class Plan(NamedTuple):
    """Holds what a kernel reads of a mask, with a row for each sample."""

    table: Any
    ranges: Any
    last_query: Any


def plan(mask: Mask, batch: int, queries: int, keys: int, *, transpose: bool = False) -> Plan:
    arrays = table(mask, queries, keys, transpose=transpose), mask.ranges(), mask.last_query
    return Plan(*(jnp.broadcast_to(x, (batch, *x.shape[1:])) for x in arrays))


def table(mask: Mask, queries: int, keys: int, *, transpose: bool = False) -> jax.Array:
    """Returns (batch, tiles, fields) with `Tile`'s fields from `block` on, in the order of work.

    A block has `queries` x `keys` scores. With `transpose`, the tiles are blocks of keys.
    """

    def span(flags: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns where the true flags begin and end. Without any, that is the first block."""
        blocks = jnp.arange(flags.shape[2])[None, None]
        end = jnp.where(flags, blocks + 1, 1).max(2)
        return jnp.where(flags, blocks, end[..., None] - 1).min(2), end

    some, every = (x.swapaxes(1, 2) if transpose else x for x in mask.blocks(queries, keys))
    (begin, end), (clear_begin, clear_end) = span(some), span(every)
    clear_end = jnp.where(every.sum(2) < clear_end - clear_begin, 0, clear_end)
    ranks = np.arange(begin.shape[1])
    fields = ranks[None], begin, end - begin, clear_begin, clear_end, mask.hides_keys()[:, None]
    rows = jnp.stack([jnp.broadcast_to(x, begin.shape).astype(jnp.int32) for x in fields], -1)
    from_both_ends = np.where(ranks % 2, len(ranks) - 1 - ranks // 2, ranks // 2)
    order = jnp.argsort(begin - end, 1)[:, from_both_ends]
    return jnp.take_along_axis(rows, order[..., None], 1)


class Grid(NamedTuple):
    """Counts the tiles along each of their three axes."""

    batch: int
    heads: int
    blocks: int

    @property
    def tiles(self) -> int:
        return self.batch * self.heads * self.blocks

    @property
    def together(self) -> int:
        """Returns how many consecutive tiles a thread block takes."""
        return 2 if self.tiles > launch.multiprocessors() else 1

    @property
    def thread_blocks(self) -> int:
        return min(-(-self.tiles // self.together), launch.multiprocessors())

    def walk(self, table: Any, body: Callable[[jax.Array, Tile, jax.Array], jax.Array]) -> Any:
        """Calls `body(tiles done, tile, steps done)` on each of this thread block's tiles.

        `body` returns the tile's number of steps, and this method the two final counts.
        """
        first, run = lax.axis_index("block") * self.together, self.together

        def number(turn: jax.Array) -> jax.Array:
            return first + lax.div(turn, run) * (run * self.thread_blocks) + lax.rem(turn, run)

        def load(turn: jax.Array) -> Tile:
            n = jnp.minimum(number(turn), self.tiles - 1)
            row, rank = lax.div(n, self.blocks), lax.rem(n, self.blocks)
            sample, head = lax.div(row, self.heads), lax.rem(row, self.heads)
            return Tile(sample, head, *(table[sample, rank, i] for i in range(table.shape[2])))

        def advance(carry: Any) -> Any:
            turn, steps, tile = carry
            upcoming = load(turn + 1)  # Its latency is hidden behind this tile's work.
            return turn + 1, steps + body(turn, tile, steps), upcoming

        zero = jnp.int32(0)
        start = zero, zero, load(zero)
        return lax.while_loop(lambda carry: number(carry[0]) < self.tiles, advance, start)[:2]
