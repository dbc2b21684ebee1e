"""Runs an elementwise rule over many arrays in place, as a Mosaic GPU kernel.

This is the counterpart of Apex's `multi_tensor_apply`. One launch serves several arrays, and each
thread block finds from its index which tile of which array is its own. `tiling` plans the launches
and tiles, and `tiles` loads and stores them.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import ManualAxisType

from jaxmp_kernels import backend, tiles, tiling
from jaxmp_kernels.launch import as_kernel
from jaxmp_kernels.primitives import require_cuda, retype, varying_type

type Rule = Callable[[Any, Any, Sequence[jax.Array], tiles.Tile], tuple[Any, Any]]


def map_in_place[T](
    rule: Rule,
    states: Sequence[T],
    operands: Sequence[Any],
    scalars: jax.Array,
    *,
    sums: bool = False,
    approximate: bool = False,
    skip: int | None = None,
) -> tuple[list[T], list[jax.Array]]:
    """Applies the hashable `rule(state, operand, scalars, tile) -> (new state, summand or None)`.

    Each state and its operand are pytrees of arrays of one shape, and must pass `tiles.fits`.
    It returns the new states and, if `sums`, vectors that add up to the total of the summands.

    If `approximate`, square roots may be a few units off in the last place. With `skip`, states are
    written only if `scalars[skip]` is zero.
    """
    results, partial_sums = list(states), []
    nonempty = [i for i, state in enumerate(states) if jax.tree.leaves(state)[0].size]
    flattened = (jax.tree.flatten((states[i], operands[i])) for i in nonempty)
    signatures = [(structure, *map(jax.typeof, leaves)) for leaves, structure in flattened]
    for launch in tiling.launches(signatures):
        members = [nonempty[i] for i in launch]
        arguments = [states[i] for i in members], [operands[i] for i in members], scalars
        new_states, partial_sum = _launch(rule, sums, approximate, skip, *arguments)
        partial_sums += partial_sum
        for i, state in zip(members, new_states, strict=True):
            results[i] = state
    return results, partial_sums


# Under jit, launches with the same shapes are traced, lowered and compiled once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _launch(
    rule: Rule,
    sums: bool,
    approximate: bool,
    skip: int | None,
    states: list[Any],
    operands: list[Any],
    scalars: jax.Array,
) -> tuple[list[Any], list[jax.Array]]:
    varying = varying_type(jax.tree.leaves((states, operands, scalars)))
    tile_types = list(map(tiles.tile_type, states))
    flat_states, flat_operands = (
        [tile_type.flatten(tree) for tile_type, tree in zip(tile_types, trees, strict=True)]
        for trees in (states, operands)
    )
    flat_states, flat_operands, scalars = jax.tree.map(
        lambda x: retype(x, ManualAxisType()), (flat_states, flat_operands, require_cuda(scalars))
    )
    # Without the barrier, XLA may pass a slice as a pointer that lacks Mosaic's alignment.
    flat_states, flat_operands = lax.optimization_barrier((flat_states, flat_operands))
    state_refs = jax.tree.map(jax.new_ref, flat_states)
    work = [
        (leaf, span)
        for leaf, state in enumerate(states)
        for span in tiling.spans(jax.tree.leaves(state)[0].size)
    ]
    *first_blocks, blocks = itertools.accumulate((span.tiles for _, span in work), initial=0)

    def kernel(operand_refs: list[Any], scalar_ref: Any, *sum_refs: Any) -> None:
        block = lax.axis_index("block")
        values = [scalar_ref[i] for i in range(scalars.size)]

        def on_tile(block: jax.Array, action: Any, low: int = 0, high: int = len(work)) -> None:
            """Finds `block`'s span in `work[low:high]` and calls `action(tile, refs)`.

            It bisects, because a chain of tests costs registers and up to 8% of the speed.
            """
            if high - low > 1:
                middle = (low + high) // 2
                halves = (low, middle), (middle, high)
                lower, upper = (functools.partial(on_tile, block, action, *r) for r in halves)
                return lax.cond(block < first_blocks[middle], lower, upper)
            leaf, span = work[low]
            tile = tile_types[leaf](span, block - first_blocks[low])
            action(tile, (state_refs[leaf], operand_refs[leaf]))

        def run(tile: tiles.FlatTile, refs: tuple[Any, Any]) -> None:
            state, operand = tile.load(refs)
            state, summand = rule(state, operand, values, tile)

            @pl.when(skip is None or values[skip] == 0)
            def _() -> None:
                jax.tree.map(tile.store, refs[0], state)

            for ref in sum_refs:
                ref[block] = tile.total(summand)

        if tiles.ScaledTile in tile_types and not backend.mode().interpret:
            ahead = block + tiling.PREFETCH_AHEAD

            @pl.when(ahead < blocks)
            def _() -> None:
                on_tile(ahead, lambda tile, refs: tile.prefetch(refs))

        on_tile(block, run)

    partial_sums = as_kernel(
        kernel,
        [jax.ShapeDtypeStruct((blocks,), jnp.float32)] if sums else [],
        name=getattr(rule, "__name__", type(rule).__name__),
        approximate=approximate,
        grid=(blocks,),
        grid_names=("block",),
    )(flat_operands, scalars)
    new_states = jax.tree.map(lambda ref, x: jax.freeze(ref).reshape(x.shape), state_refs, states)
    return jax.tree.map(lambda x: retype(x, varying), (new_states, list(partial_sums)))
