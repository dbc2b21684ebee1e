"""Computes attention's forward pass on Hopper, by FlashAttention-3's method (Shah et al., 2024).

A producer warpgroup copies blocks of keys and values into shared memory. Each of two consumers
holds 64 queries, with their running maximum, sum of exponentials and output in registers. While a
consumer computes one block's softmax, the tensor cores multiply the block before it by its values.

With narrow heads the softmax takes longer than the matmuls, and two consumers leave the tensor
cores idle. Where two query heads share their keys, a tile then has both, and four consumers.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels import launch
from jaxmp_kernels.attention import schedule
from jaxmp_kernels.attention import warpgroups as wg
from jaxmp_kernels.attention.operands import Operands
from jaxmp_kernels.attention.ring import Ring
from jaxmp_kernels.attention.schedule import Grid, Tile
from jaxmp_kernels.attention.warpgroups import BLOCK, CONSUMERS, LOG2_E, ROWS, Problem
from jaxmp_kernels.dropout import is_kept

# The maximum starts finite and the sum ends positive, so that a query without keys gives no NaN.
_LOWEST, _TINY = -1e30, 1e-30


def run(problem: Problem, operands: Operands) -> list[jax.Array]:
    """Returns the output, and the scores' log-sum-exp as (batch, heads, queries)."""
    (batch, queries, heads, size), dtype = operands.query.shape, operands.query.dtype
    # Four consumers have few registers: too few for 128 keys at a time, a bias or dropout.
    is_plain = operands.bias is None and operands.seeds is None
    pairs_heads = size == 64 and heads // operands.key.shape[2] % 2 == 0 and is_plain
    tile_heads, step_keys = (2, BLOCK // 2) if pairs_heads else (1, BLOCK)
    grid, consumers = Grid(batch, heads // tile_heads, queries // BLOCK), CONSUMERS * tile_heads

    def kernel(inputs: Any, *outputs: Any, **shared: Any) -> None:
        _ThreadBlock(problem, grid, *inputs, *outputs, **shared).run()

    def ring(rows: int, kib: int, copies: int = 1) -> Ring:
        slots = kib * 1024 // (rows * size * dtype.itemsize)
        return Ring.of(wg.swizzled((slots, rows, size), dtype), writers=copies, readers=consumers)

    return launch.launch(
        kernel,
        (operands._replace(mask=None), schedule.plan(operands.mask, batch, BLOCK, step_keys)),
        [
            jax.ShapeDtypeStruct(operands.query.shape, dtype),
            jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32),
        ],
        name="attention",
        own_barriers=True,
        grid=(grid.thread_blocks,),
        grid_names=("block",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        scratch_types={
            "queries": ring(BLOCK * tile_heads, kib=32 * tile_heads, copies=tile_heads),
            "keys": ring(step_keys, kib=48 if pairs_heads else 64),
            "values": ring(step_keys, kib=48 if pairs_heads else 64),
            "staging": wg.swizzled((consumers, ROWS, size), dtype),
        },
    )


class _Softmax(NamedTuple):
    """Holds the online softmax of the blocks so far, with scores scaled for base 2."""

    weights: jax.Array  # These are the newest block's exponentials, after dropout.
    maximum: jax.Array
    total: jax.Array


@dataclasses.dataclass
class _ThreadBlock:
    """Holds one thread block's program and buffers."""

    problem: Problem
    grid: Grid
    operands: Operands
    plan: schedule.Plan
    output: Any
    logsumexp: Any
    queries: Ring
    keys: Ring
    values: Ring
    staging: Any

    def __post_init__(self) -> None:
        self.group, self.consumers = lax.axis_index("warpgroup"), self.staging.shape[0]
        self.tile_heads, self.step_keys = self.consumers // CONSUMERS, self.keys.buffers[0].shape[1]

    def run(self) -> None:
        @pl.when(self.group == self.consumers)
        def producer() -> None:
            plgpu.set_max_registers(32, action="decrease")
            tiles, steps = self.grid.walk(self.plan.table, self._produce)
            for ring, items in (self.queries, tiles), (self.keys, steps), (self.values, steps):
                ring.close(items)

        @pl.when(self.group < self.consumers)
        def consumer() -> None:
            plgpu.set_max_registers(232 if self.tile_heads == 1 else 112, action="increase")
            self.grid.walk(self.plan.table, self._consume)
            plgpu.wait_smem_to_gmem(0)

    def _produce(self, turn: jax.Array, tile: Tile, done: jax.Array) -> jax.Array:
        query, key, value, *_ = self.operands
        key_head = lax.div(tile.head, self.grid.heads // key.shape[2])
        [stacked], rows = self.queries.reserve(turn), pl.ds(tile.block * BLOCK, BLOCK)
        for i in range(self.tile_heads):
            source = query.at[tile.sample, rows, tile.head * self.tile_heads + i]
            self.queries.copy(turn, source, stacked.at[pl.ds(i * BLOCK, BLOCK)])

        @pl.loop(0, tile.count)
        def advance(step: jax.Array) -> None:
            first_key = (tile.begin + step) * self.step_keys
            window = tile.sample, pl.ds(first_key, self.step_keys), key_head
            self.keys.fill(done + step, key.at[window])
            self.values.fill(done + step, value.at[window])

        return tile.count

    def _consume(self, turn: jax.Array, tile: Tile, done: jax.Array) -> jax.Array:
        rows = _Rows(self, tile)
        query = self.queries.read(turn)[0].at[pl.ds(self.group * ROWS, ROWS)]
        bias = rows.load_bias(tile.begin)

        @wg.accumulating(rows.shape)
        def first_scores(scores: wg.Accumulator) -> jax.Array:
            scores.add_product(query, *self.keys.read(done), transpose="b")
            return scores.value()

        def advance(step: jax.Array, carry: tuple[jax.Array, _Softmax]) -> Any:
            (output, old), item, bias = carry, done + step, rows.load_bias(tile.begin + step)

            @wg.accumulating(rows.shape, output)
            def results(scores: wg.Accumulator, output: wg.Accumulator) -> Any:
                scores.add_product(query, *self.keys.read(item), transpose="b")
                output.add_product(old.weights, *self.values.at(item - 1))
                ready = scores.value(pending=1)
                self.keys.free(item)
                new = rows.softmax(tile.begin + step, ready, bias, old.maximum)
                # These two keep the compilers from waiting for the output before the softmax.
                new = lax.optimization_barrier(new)
                self.values.read(item)
                return output.value(), new

            self.values.free(item - 1)
            output, (weights, maximum, total) = results
            decay = jnp.exp2(old.maximum - maximum)
            new = _Softmax(weights.astype(query.dtype), maximum, old.total * decay + total)
            return output * wg.by_row(decay, output.shape), new

        self.keys.free(done)
        first = rows.softmax(tile.begin, first_scores, bias, wg.full((ROWS,), _LOWEST))
        start = wg.full(query.shape, 0), first._replace(weights=first.weights.astype(query.dtype))
        self.values.read(done)
        output, softmax = lax.fori_loop(1, tile.count, advance, start)
        self.queries.free(turn)

        @wg.accumulating(output)
        def summed(output: wg.Accumulator) -> jax.Array:
            output.add_product(softmax.weights, *self.values.at(done + tile.count - 1))
            return output.value()

        self.values.free(done + tile.count - 1)
        total = jnp.maximum(softmax.total, _TINY)
        factor = wg.by_row(1 / (total * (1 - self.problem.dropout_rate)), query.shape)
        destination = self.output.at[tile.sample, rows.window, rows.head]
        wg.write(destination, summed * factor, self.staging.at[self.group])
        logsumexp = (softmax.maximum + jnp.log2(total)) * (1 / LOG2_E)
        launch.store(self.logsumexp.at[tile.sample, rows.head, rows.window], logsumexp)
        return tile.count


class _Rows:
    """Turns blocks of scores into weights, for one consumer's queries of a tile."""

    def __init__(self, owner: _ThreadBlock, tile: Tile) -> None:
        self.owner, self.problem, self.tile = owner, owner.problem, tile
        self.width, self.shape = owner.step_keys, (ROWS, owner.step_keys)
        self.head = tile.head * owner.tile_heads + (owner.group >> 1)
        first_query = tile.block * BLOCK + (owner.group & 1) * ROWS
        self.window, self.queries = pl.ds(first_query, ROWS), wg.row_numbers(first_query)
        self.first_key, self.key_count = (
            wg.load(owner.plan.ranges.at[tile.sample, i, self.window], wg.PER_ROW) for i in range(2)
        )
        if self.problem.dropout_rate:
            seeds = owner.operands.seeds.at[tile.sample, self.head]
            self.seeds = seeds[0], seeds[1]

    def load_bias(self, block: jax.Array) -> jax.Array | None:
        if (bias := self.owner.operands.bias) is None:
            return None
        row, column = self.problem.bias_origin(self.owner.grid, self.tile, block * self.width)
        window = pl.ds(row + self.owner.group * ROWS, ROWS), pl.ds(column, self.width)
        return wg.load(bias.at[self.head, *window], wg.MATRIX)

    def softmax(
        self, block: jax.Array, scores: jax.Array, bias: jax.Array | None, maximum: jax.Array
    ) -> _Softmax:
        """Returns the softmax of one block of keys, relative to the new running maximum."""
        problem, scale = self.problem, self.problem.scale * LOG2_E
        if bias is not None:
            scores, scale = scores * scale + bias.astype(jnp.float32) * LOG2_E, 1.0
        scores = wg.only_if(self.tile.needs_mask(block), lambda x: self._masked(block, x), scores)
        maximum = jnp.maximum(maximum, scores.max(1) * scale)
        weights = jnp.exp2(scores * scale - wg.by_row(maximum, self.shape))
        total = weights.sum(1)
        if problem.dropout_rate:
            starts = (self.queries * problem.keys + block * self.width).astype(jnp.uint32)
            kept = is_kept(problem.dropout_rate, *self.seeds, wg.counting(starts, self.width))
            weights = jnp.where(kept, weights, 0)
        return _Softmax(weights, maximum, total)

    def _masked(self, block: jax.Array, scores: jax.Array) -> jax.Array:
        def hide_keys(scores: jax.Array) -> jax.Array:
            window = self.tile.sample, pl.ds(block * self.width, self.width)
            last_query = wg.load(self.owner.plan.last_query.at[window], wg.PER_COLUMN)
            sees = wg.by_row(self.queries, self.shape) <= wg.by_column(last_query, self.shape)
            return jnp.where(sees, scores, -jnp.inf)

        offsets = wg.counting(block * self.width - self.first_key, self.width)
        scores = wg.within_range(scores, offsets, wg.by_row(self.key_count, self.shape))
        return wg.only_if(self.tile.hides_keys != 0, hide_keys, scores)
