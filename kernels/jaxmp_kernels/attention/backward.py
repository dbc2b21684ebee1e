"""Computes attention's backward pass on Hopper in one kernel, which recomputes the softmax.

With P the softmax of the scores S, and dO the output's gradient, the gradients are

    dV = P.T @ dO      dS = P * (dO @ V.T - delta)      dK = dS.T @ Q      dQ = dS @ K

where delta is each query's `sum(O * dO)`. A thread block holds 128 keys, and loops over the queries
that see them, of every head in the group. A producer warpgroup copies those into shared memory.
Each of two consumers sums dK and dV of 64 keys in registers, so its matrices have keys for rows.
It passes dS to a fourth warpgroup, which adds dQ and the bias's gradient to fp32 arrays in global
memory. Those additions are atomic, and their order varies from run to run.
"""

import dataclasses
from typing import Any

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
    table = schedule.table(mask, _QUERIES, BLOCK, transpose=True)
    tune = dict(problem.tune)
    key_slots, slots, ds_slots = tune.get("slots", (2, 3, 3) if size == 64 else (1, 2, 2))

    def kernel(sums: Any, inputs: Any, *outputs: Any, **shared: Any) -> None:
        _ThreadBlock(problem, grid, *sums, *inputs, *outputs, **shared).run()

    *key_and_value_grads, (query_grad, bias_grad) = launch.launch(
        kernel,
        (operands, table, mask.ranges(), grad, statistics),
        [jax.ShapeDtypeStruct((batch, keys, grid.heads, size), dtype)] * 2,
        name="attention_backward",
        own_barriers=True,
        overwritten=jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), (query, bias)),
        grid=(grid.thread_blocks,),
        grid_names=("block",),
        num_threads=CONSUMERS + 2,
        thread_name="warpgroup",
        scratch_types={
            "keys": Ring.of(
                *[wg.swizzled((key_slots, BLOCK, size), dtype)] * 2, readers=CONSUMERS + 1
            ),
            "queries": Ring.of(
                *[wg.swizzled((slots, _QUERIES, size), dtype)] * 2,
                plgpu.SMEM((slots, 2, _QUERIES), jnp.float32),
                plgpu.SMEM((slots, 2, _QUERIES), jnp.int32),
            ),
            "score_grads": Ring.of(
                wg.swizzled((ds_slots, BLOCK, _QUERIES), dtype), writers=CONSUMERS, readers=1
            ),
            "staging": None if tune.get("direct") else wg.swizzled((CONSUMERS, ROWS, size), dtype),
            "sum_staging": wg.swizzled((tune.get("qst", 2), *_SQUARE), jnp.float32),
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
    query_grad: Any
    bias_grad: Any
    operands: Operands
    table: Any
    ranges: Any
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
        self.tune = dict(self.problem.tune)

    def run(self) -> None:
        @pl.when(self.group == CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(32, action="decrease")
            tiles, steps = self.grid.walk(self.table, self._produce)
            self.keys.close(tiles)
            self.queries.close(steps)

        @pl.when(self.group == CONSUMERS + 1)
        def _() -> None:
            plgpu.set_max_registers(64, action="decrease")
            self.grid.walk(self.table, self._add_query_grads)
            plgpu.wait_smem_to_gmem(0)

        @pl.when(self.group < CONSUMERS)
        def _() -> None:
            plgpu.set_max_registers(208, action="increase")
            self.score_grads.close(self.grid.walk(self.table, self._consume)[1])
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
                self.ranges.at[tile.sample, :, rows],
            )

        return steps

    def _consume(self, turn: jax.Array, tile: Tile, done: jax.Array) -> jax.Array:
        rows, own = _Rows(self, tile), pl.ds(self.group * ROWS, ROWS)
        blocks = [block.at[own] for block in self.keys.read(turn)]
        dtype, has_room = self.grad.dtype, self.size == 64
        if has_room:  # Shared memory is the bottleneck, and registers spare it these reads.
            blocks = [plgpu.load(block, layout=wg.MATRIX) for block in blocks]
        early = self.tune.get("early", has_room)

        def advance(step: jax.Array, grads: tuple[jax.Array, jax.Array]) -> Any:
            item, inputs = done + step, rows.load_inputs(step)
            key, value = blocks if has_room else (_not_hoisted(x, item) for x in blocks)
            query, grad, statistics, ranges = self.queries.read(item)

            @wg.accumulating(*[_SQUARE] * (1 + early))
            def first(scores: wg.Accumulator, *weight_grad: wg.Accumulator) -> Any:
                scores.add_product(key, query, transpose="b")
                for x in weight_grad:
                    x.add_product(value, grad, transpose="b")
                weights = rows.softmax(
                    step, scores.value(len(weight_grad)), inputs, statistics, ranges
                )
                weights = lax.optimization_barrier(weights if has_room else weights.astype(dtype))
                self.score_grads.reserve(item)
                return weights, [x.value() for x in weight_grad]

            weights, ready = first
            kept = rows.drop(step, weights, inputs)

            @wg.accumulating(*grads, *[_SQUARE] * (1 - early))
            def new_grads(key_grad: wg.Accumulator, value_grad: wg.Accumulator, *late: Any) -> Any:
                for x in late:
                    x.add_product(value, grad, transpose="b")
                value_grad.add_product(kept.astype(dtype), grad)
                weight_grad, delta = (
                    late[0].value(1) if late else ready[0],
                    _per_query(statistics, 1),
                )
                if kept is weights:
                    score_grad = (weights * (weight_grad - delta)).astype(dtype)
                else:
                    score_grad = (kept * weight_grad - weights * delta).astype(dtype)
                key_grad.add_product(score_grad, query)
                self.score_grads.at(item)[0][own] = score_grad
                self.score_grads.publish(item)
                return key_grad.value(), value_grad.value(pending=None)

            self.queries.free(item)
            return new_grads

        steps, zeros = tile.count * self.heads_per_tile, wg.full((ROWS, self.size), 0)
        key_grad, value_grad = lax.fori_loop(0, steps, advance, (zeros, zeros))
        self.keys.free(turn)
        window, kept = (tile.sample, rows.window, tile.head), 1 - self.problem.dropout_rate
        key_grad, value_grad = key_grad * (self.problem.scale / kept), value_grad * (1 / kept)
        for ref, total in (self.key_grad, key_grad), (self.value_grad, value_grad):
            if self.staging is None:
                launch.store(ref.at[window], total.astype(dtype))
                continue
            wg.write(ref.at[window], total, self.staging.at[self.group])
        return steps

    def _add_query_grads(self, turn: jax.Array, tile: Tile, done: jax.Array) -> jax.Array:
        keys, _ = self.keys.read(turn)
        columns = [pl.ds(start, _QUERIES) for start in range(0, self.size, _QUERIES)]
        bias_parts = range(0 if self.bias_grad is None else CONSUMERS)
        writes, buffers = len(columns) + len(bias_parts), self.sum_staging.shape[0]

        @pl.loop(0, steps := tile.count * self.heads_per_tile)
        def advance(step: jax.Array) -> None:
            item, (block, head) = done + step, self.place(tile, step)
            [score_grad], key = self.score_grads.read(item), _not_hoisted(keys, item)

            def add(number: int, destination: Any, square: jax.Array) -> None:
                if number == writes - 1:
                    self.score_grads.free(item)
                buffer = self.sum_staging.at[(item * writes + number) & (buffers - 1)]
                wg.write(destination, square, buffer, add=True, buffers=buffers)

            for part in bias_parts:
                square = plgpu.load(score_grad.at[pl.ds(part * ROWS, ROWS)], layout=wg.MATRIX)
                add(part, self.bias_grad.at[self.bias_window(tile, step, part)], square)
            for number, window in enumerate(columns, len(bias_parts)):
                destination = self.query_grad.at[
                    tile.sample, pl.ds(block * _QUERIES, _QUERIES), head, window
                ]
                add(number, destination, wg.product(score_grad, key.at[:, window], transpose="a"))

        self.keys.free(turn)
        return steps


def _per_query(ref: Any, row: int) -> jax.Array:
    return wg.by_column(wg.load(ref.at[row], wg.PER_COLUMN), _SQUARE)


class _Rows:
    """Recomputes the forward pass's weights, for one consumer's keys of a tile."""

    def __init__(self, owner: _ThreadBlock, tile: Tile) -> None:
        self.owner, self.problem, self.tile = owner, owner.problem, tile
        first_key = tile.block * BLOCK + owner.group * ROWS
        self.window, self.keys = pl.ds(first_key, ROWS), wg.row_numbers(first_key)
        last_query = owner.operands.mask.last_query.at[tile.sample, self.window]
        self.last_query = wg.load(last_query, wg.PER_ROW)

    def load_inputs(self, step: jax.Array) -> Operands:
        """Starts to load the step's bias and dropout seeds."""
        owner, (*_, bias, seeds) = self.owner, self.owner.operands
        if bias is not None:
            bias = wg.load(bias.at[owner.bias_window(self.tile, step, owner.group)], wg.MATRIX)
        if seeds is not None:
            seeds = [seeds[self.tile.sample, owner.place(self.tile, step)[1], i] for i in range(2)]
        return Operands(None, None, None, bias=bias, seeds=seeds)

    def softmax(
        self, step: jax.Array, scores: jax.Array, inputs: Operands, statistics: Any, ranges: Any
    ) -> jax.Array:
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
        if inputs.bias is not None:
            scores += inputs.bias.astype(jnp.float32) * LOG2_E
        return jnp.exp2(scores - _per_query(statistics, 0))

    def drop(self, step: jax.Array, weights: jax.Array, inputs: Operands) -> jax.Array:
        if inputs.seeds is None:
            return weights
        (block, _), length = self.owner.place(self.tile, step), self.problem.keys
        starts = (block * _QUERIES * length + self.keys).astype(jnp.uint32)
        index = wg.counting(starts, _QUERIES, stride=length)
        first, second = inputs.seeds
        return jnp.where(is_kept(self.problem.dropout_rate, first, second, index), weights, 0)
