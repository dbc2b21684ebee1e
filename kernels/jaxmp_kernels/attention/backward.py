"""Computes attention's backward pass on Hopper in one kernel, which recomputes the softmax.

With P the softmax of the scores S, and dO the output's gradient, the gradients are

    dV = P.T @ dO      dS = P * (dO @ V.T - delta)      dK = dS.T @ Q      dQ = dS @ K

where delta is each query's `sum(O * dO)`. A thread block holds 128 keys, and loops over the queries
that see them, of every head in the group. A producer warpgroup copies those into shared memory.
Each of two consumers sums dK and dV of 64 keys in registers, so its matrices have keys for rows.
dQ needs the dS of both, which they share through shared memory. It and the bias's gradient are
added to fp32 arrays in global memory. Those additions are atomic, so their order varies.

With heads of 64, a fourth warpgroup makes those additions, and the consumers never wait for each
other. With heads of 128 there are no registers left for one, and each consumer takes half.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmp_kernels import dropout, launch
from jaxmp_kernels.attention import schedule
from jaxmp_kernels.attention import warpgroups as wg
from jaxmp_kernels.attention.operands import Operands
from jaxmp_kernels.attention.ring import Ring
from jaxmp_kernels.attention.schedule import Grid, Tile
from jaxmp_kernels.attention.warpgroups import BLOCK, CONSUMERS, LOG2_E, ROWS, Problem

_QUERIES = 64  # One step takes this many.
_SQUARE = ROWS, _QUERIES


def run(
    problem: Problem, operands: Operands, output: jax.Array, logsumexp: jax.Array, grad: jax.Array
) -> Operands:
    """Returns the gradients of the query, the key, the value and the bias, which is transposed."""
    query, key, _, mask, bias, _ = operands
    (batch, keys, key_heads, size), dtype = key.shape, key.dtype
    splits = _splits(query.shape[2] // key_heads, tiles=batch * key_heads * keys // BLOCK)
    grid, kept = Grid(batch, key_heads * splits, keys // BLOCK), 1 - problem.dropout_rate
    # Without the barrier, XLA fuses this sum into the transpose, at a fifth of the speed.
    delta = lax.optimization_barrier((output.astype(jnp.float32) * grad).sum(-1))
    statistics = jnp.stack([logsumexp * LOG2_E, delta.swapaxes(1, 2) * kept], 2)
    plan = schedule.plan(mask, batch, _QUERIES, BLOCK, transpose=True)
    has_fourth = size == 64
    key_slots, slots = (2, 3) if has_fourth else (1, 2)
    # Without the barrier, XLA would make one array of zeros for all layers, and copy it for each.
    zero, _ = lax.optimization_barrier((jnp.float32(0), delta))

    def kernel(sums: Any, inputs: Any, *outputs: Any, **shared: Any) -> None:
        _ThreadBlock(problem, grid, has_fourth, *sums, *inputs, *outputs, **shared).run()

    *key_and_value_grads, (query_grad, bias_grad) = launch.launch(
        kernel,
        (operands._replace(mask=None), plan, grad, statistics),
        [jax.ShapeDtypeStruct((batch, keys, grid.heads, size), dtype)] * 2,
        name="attention_backward",
        own_barriers=True,
        overwritten=jax.tree.map(lambda x: jnp.broadcast_to(zero, x.shape), (query, bias)),
        grid=(grid.thread_blocks,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1 + has_fourth,
        thread_name="warpgroup",
        scratch_types={
            "keys": Ring.of(
                *[wg.swizzled((key_slots, BLOCK, size), dtype)] * 2, readers=CONSUMERS + has_fourth
            ),
            "queries": Ring.of(
                *[wg.swizzled((slots, _QUERIES, size), dtype)] * 2,
                plgpu.SMEM((slots, 2, _QUERIES), jnp.float32),
                plgpu.SMEM((slots, 2, _QUERIES), jnp.int32),
            ),
            "score_grads": Ring.of(
                wg.swizzled((slots, BLOCK, _QUERIES), dtype),
                writers=CONSUMERS,
                readers=1 if has_fourth else CONSUMERS,
            ),
            "staging": wg.swizzled((CONSUMERS, ROWS, size), dtype),
            "sum_staging": wg.swizzled((2, *_SQUARE), jnp.float32),
        },
    )
    key_grad, value_grad = (
        x.reshape(batch, keys, key_heads, splits, size).sum(3) for x in key_and_value_grads
    )
    query_grad = (query_grad * (problem.scale / kept)).astype(dtype)
    bias_grad = None if bias is None else bias_grad / kept
    return Operands(query_grad, key_grad, value_grad, bias=bias_grad)


def _splits(group: int, tiles: int) -> int:
    """Returns into how many tiles to split a group's heads, so that no multiprocessor is idle."""
    divisors = (n for n in range(1, group) if group % n == 0)
    return next((n for n in divisors if tiles * n >= launch.multiprocessors()), group)


def _not_hoisted(block: Any, item: jax.Array) -> Any:
    """Returns `block` at an offset of zero that the compiler takes to depend on `item`.

    It would otherwise keep every address within the block in a register, and spill others.
    """
    zero = (item.astype(jnp.uint32) >> 31).astype(jnp.int32)
    return block.at[pl.ds(zero * ROWS, block.shape[0])]


@dataclasses.dataclass
class _ThreadBlock:
    """Holds one thread block's program and buffers."""

    problem: Problem
    grid: Grid
    has_fourth: bool
    query_grad: Any
    bias_grad: Any
    operands: Operands
    plan: schedule.Plan
    grad: Any
    statistics: Any
    key_grad: Any
    value_grad: Any
    keys: Ring
    queries: Ring
    score_grads: Ring
    staging: Any
    sum_staging: Any

    def __post_init__(self) -> None:
        self.group = lax.axis_index("warpgroup")
        self.heads_per_tile, self.size = self.grad.shape[2] // self.grid.heads, self.grad.shape[3]

    def run(self) -> None:
        @pl.when(self.group == CONSUMERS)
        def producer() -> None:
            plgpu.set_max_registers(32 if self.has_fourth else 24, action="decrease")
            tiles, steps = self.grid.walk(self.plan.table, self._produce)
            self.keys.close(tiles)
            self.queries.close(steps)

        @pl.when(self.has_fourth and self.group > CONSUMERS)
        def fourth() -> None:
            plgpu.set_max_registers(64, action="decrease")
            self.grid.walk(self.plan.table, self._add_for_consumers)
            plgpu.wait_smem_to_gmem(0)

        @pl.when(self.group < CONSUMERS)
        def consumer() -> None:
            plgpu.set_max_registers(208 if self.has_fourth else 240, action="increase")
            _, steps = self.grid.walk(self.plan.table, self._consume)
            self.score_grads.close(steps)
            plgpu.wait_smem_to_gmem(0)

    def place(self, tile: Tile, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns a step's block of queries, and its query head."""
        step, heads = step.astype(jnp.uint32), jnp.uint32(self.heads_per_tile)
        block, head = (f(step, heads).astype(jnp.int32) for f in (lax.div, lax.rem))
        return tile.begin + block, tile.head * self.heads_per_tile + head

    def bias_window(self, tile: Tile, step: jax.Array, consumer: Any) -> tuple[Any, ...]:
        block, head = self.place(tile, step)
        row, column = self.problem.bias_origin(self.grid, tile, block * _QUERIES)
        return head, pl.ds(row + consumer * ROWS, ROWS), pl.ds(column, _QUERIES)

    def _produce(self, turn: jax.Array, tile: Tile, done: jax.Array) -> jax.Array:
        query, key, value, *_ = self.operands
        key_head = lax.div(tile.head, self.grid.heads // key.shape[2])
        window = tile.sample, pl.ds(tile.block * BLOCK, BLOCK), key_head
        self.keys.fill(turn, key.at[window], value.at[window])

        @pl.loop(0, steps := tile.count * self.heads_per_tile)
        def advance(step: jax.Array) -> None:
            block, head = self.place(tile, step)
            rows = pl.ds(block * _QUERIES, _QUERIES)
            self.queries.fill(
                done + step,
                query.at[tile.sample, rows, head],
                self.grad.at[tile.sample, rows, head],
                self.statistics.at[tile.sample, head, :, rows],
                self.plan.ranges.at[tile.sample, :, rows],
            )

        return steps

    def _consume(self, turn: jax.Array, tile: Tile, done: jax.Array) -> jax.Array:
        rows, own, dtype = _Rows(self, tile), pl.ds(self.group * ROWS, ROWS), self.grad.dtype
        keys, values = self.keys.read(turn)
        blocks = [keys.at[own], values.at[own]]
        if self.has_fourth:  # Narrow heads leave room in registers, which are faster to read.
            blocks = [plgpu.load(block, layout=wg.MATRIX) for block in blocks]

        def advance(step: jax.Array, grads: tuple[jax.Array, jax.Array]) -> Any:
            item, bias, seeds = done + step, rows.load_bias(step), rows.load_seeds(step)
            key, value = blocks if self.has_fourth else (_not_hoisted(x, item) for x in blocks)
            query, grad, statistics, ranges = self.queries.read(item)

            @wg.accumulating(_SQUARE, _SQUARE)
            def recomputed(scores: wg.Accumulator, weight_grad: wg.Accumulator) -> Any:
                scores.add_product(key, query, transpose="b")
                weight_grad.add_product(value, grad, transpose="b")
                exponents = rows.exponents(step, scores.value(pending=1), bias, ranges)
                # These two keep the compilers from waiting for the second matmul any earlier.
                weights = lax.optimization_barrier(jnp.exp2(exponents - _per_query(statistics, 0)))
                self.score_grads.reserve(item)
                return weights, weight_grad.value()

            (weights, weight_grad), delta = recomputed, _per_query(statistics, 1)
            if seeds is None:
                score_grad = weights * (weight_grad - delta)
            else:
                kept = jnp.where(rows.is_kept(step, *seeds), weights, 0)
                weights, score_grad = kept, kept * weight_grad - weights * delta
            weights, score_grad = weights.astype(dtype), score_grad.astype(dtype)

            @wg.accumulating(*grads)
            def new_grads(key_grad: wg.Accumulator, value_grad: wg.Accumulator) -> Any:
                value_grad.add_product(weights, grad)
                if self.has_fourth:
                    key_grad.add_product(score_grad, query)
                self.score_grads.at(item)[0][own] = score_grad
                self.score_grads.publish(item)
                if not self.has_fourth:  # The tensor cores work on dK while dQ is stored.
                    start = functools.partial(key_grad.add_product, score_grad, query)
                    self._add_sums(tile, step, item, keys, [self.group], then=start)
                return key_grad.value(), value_grad.value(pending=None)

            self.queries.free(item)
            return new_grads

        steps, zeros = tile.count * self.heads_per_tile, wg.full((ROWS, self.size), 0)
        key_grad, value_grad = lax.fori_loop(0, steps, advance, (zeros, zeros))
        self.keys.free(turn)
        window, staging = (tile.sample, rows.window, tile.head), self.staging.at[self.group]
        undrop = 1 / (1 - self.problem.dropout_rate)
        wg.write(self.key_grad.at[window], key_grad * (self.problem.scale * undrop), staging)
        wg.write(self.value_grad.at[window], value_grad * undrop, staging)
        return steps

    def _add_for_consumers(self, turn: jax.Array, tile: Tile, done: jax.Array) -> jax.Array:
        (keys, _), steps = self.keys.read(turn), tile.count * self.heads_per_tile
        pl.loop(0, steps)(lambda s: self._add_sums(tile, s, done + s, keys, range(CONSUMERS)))
        self.keys.free(turn)
        return steps

    def _add_sums(
        self,
        tile: Tile,
        step: jax.Array,
        item: jax.Array,
        keys: Any,
        consumers: Sequence[Any],
        then: Callable[[], None] | None = None,
    ) -> None:
        """Adds 64 columns of the step's dQ, and the bias's gradient for these consumers' keys.

        `then` may start one more matmul, for which this does not wait.
        """
        [score_grad], (block, head) = self.score_grads.read(item), self.place(tile, step)
        consumers = () if self.bias_grad is None else consumers

        def add(number: int, destination: Any, square: jax.Array) -> None:
            # The fourth warpgroup has both buffers, and uses them in turn.
            slot = (item * (len(consumers) + 1) + number) & 1 if self.has_fourth else self.group
            buffer = self.sum_staging.at[slot]
            wg.write(destination, square, buffer, add=True, buffers=1 + self.has_fourth)

        for number, consumer in enumerate(consumers):
            square = plgpu.load(score_grad.at[pl.ds(consumer * ROWS, ROWS)], layout=wg.MATRIX)
            add(number, self.bias_grad.at[self.bias_window(tile, step, consumer)], square)
        columns = pl.ds(0 if self.has_fourth else self.group * 64, 64)

        @wg.accumulating(_SQUARE)
        def query_grad(total: wg.Accumulator) -> jax.Array:
            total.add_product(score_grad, _not_hoisted(keys, item).at[:, columns], transpose="a")
            if then:
                then()
            return total.value(pending=1 if then else 0)

        self.score_grads.free(item)
        window = tile.sample, pl.ds(block * _QUERIES, _QUERIES), head, columns
        add(len(consumers), self.query_grad.at[window], query_grad)


def _per_query(ref: Any, row: int) -> jax.Array:
    return wg.by_column(wg.load(ref.at[row], wg.PER_COLUMN), _SQUARE)


class _Rows:
    """Recomputes the forward pass's weights, for one consumer's keys of a tile."""

    def __init__(self, owner: _ThreadBlock, tile: Tile) -> None:
        self.owner, self.problem, self.tile = owner, owner.problem, tile
        first_key = tile.block * BLOCK + owner.group * ROWS
        self.window, self.keys = pl.ds(first_key, ROWS), wg.row_numbers(first_key)
        last_query = owner.plan.last_query.at[tile.sample, self.window]
        self.last_query = wg.load(last_query, wg.PER_ROW)

    def load_bias(self, step: jax.Array) -> jax.Array | None:
        if (bias := self.owner.operands.bias) is None:
            return None
        window = self.owner.bias_window(self.tile, step, self.owner.group)
        return wg.load(bias.at[window], wg.MATRIX)

    def load_seeds(self, step: jax.Array) -> tuple[jax.Array, jax.Array] | None:
        if (seeds := self.owner.operands.seeds) is None:
            return None
        _, head = self.owner.place(self.tile, step)
        return seeds[self.tile.sample, head, 0], seeds[self.tile.sample, head, 1]

    def exponents(
        self, step: jax.Array, scores: jax.Array, bias: jax.Array | None, ranges: Any
    ) -> jax.Array:
        """Returns the masked and biased scores, scaled for base 2."""
        block, _ = self.owner.place(self.tile, step)

        def hide_keys(scores: jax.Array) -> jax.Array:
            beyond = wg.counting(block * _QUERIES - self.last_query, _QUERIES)
            return jnp.where(beyond <= 0, scores, -jnp.inf)

        def masked(scores: jax.Array) -> jax.Array:
            offsets = wg.by_row(self.keys, _SQUARE) - _per_query(ranges, 0)
            scores = wg.within_range(scores, offsets, _per_query(ranges, 1))
            return wg.only_if(self.tile.hides_keys != 0, hide_keys, scores)

        scores = wg.only_if(self.tile.needs_mask(block), masked, scores)
        scores *= self.problem.scale * LOG2_E
        return scores if bias is None else scores + bias.astype(jnp.float32) * LOG2_E

    def is_kept(self, step: jax.Array, first_seed: jax.Array, second_seed: jax.Array) -> jax.Array:
        (block, _), length = self.owner.place(self.tile, step), self.problem.keys
        starts = (block * _QUERIES * length + self.keys).astype(jnp.uint32)
        index = wg.counting(starts, _QUERIES, stride=length)
        return dropout.is_kept(self.problem.dropout_rate, first_seed, second_seed, index)
