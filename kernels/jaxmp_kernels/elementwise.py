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
    keep_first: bool = False,
) -> tuple[list[T], list[jax.Array]]:
    """Applies the hashable `rule(state, operand, scalars, tile) -> (new state, summand or None)`.

    Each state and its operand are pytrees of arrays of one shape, and must pass `tiles.fits`.
    It returns the new states and, if `sums`, vectors that add up to the total of the summands.

    If `approximate`, square roots may be a few units off in the last place. With `skip`, states are
    written only if `scalars[skip]` is zero.

    With `keep_first`, each state's first array is only read, and its new value goes to a new array,
    whatever `skip` says. XLA would otherwise copy an array that the caller still needs.
    """
    results, partial_sums = list(states), []
    nonempty = [i for i, state in enumerate(states) if jax.tree.leaves(state)[0].size]
    flattened = (jax.tree.flatten((states[i], operands[i])) for i in nonempty)
    signatures = [(structure, *map(jax.typeof, leaves)) for leaves, structure in flattened]
    for launch in tiling.launches(signatures):
        members = [nonempty[i] for i in launch]
        arguments = [states[i] for i in members], [operands[i] for i in members], scalars
        new_states, partial_sum = _launch(rule, sums, approximate, skip, keep_first, *arguments)
        partial_sums += partial_sum
        for i, state in zip(members, new_states, strict=True):
            results[i] = state
    return results, partial_sums


# Under jit, launches with the same shapes are traced, lowered and compiled once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _launch(
    rule: Rule,
    sums: bool,
    approximate: bool,
    skip: int | None,
    keep_first: bool,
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
    arrays, structures = zip(*map(jax.tree.flatten, flat_states), strict=True)
    first = int(keep_first)  # The arrays from this one on are overwritten.
    kept, overwritten = [x[:first] for x in arrays], [x[first:] for x in arrays]
    work = [
        (leaf, span)
        for leaf, state in enumerate(states)
        for span in tiling.spans(jax.tree.leaves(state)[0].size)
    ]
    *first_blocks, blocks = itertools.accumulate((span.tiles for _, span in work), initial=0)

    def kernel(
        state_refs: Any,
        kept_refs: Any,
        operand_refs: Any,
        scalar_ref: Any,
        fresh: Any,
        sum_refs: Any,
    ) -> None:
        block = lax.axis_index("block")
        values = [scalar_ref[i] for i in range(scalars.size)]

        def on_tile(block: jax.Array, action: Any, low: int = 0, high: int = len(work)) -> None:
            """Finds `block`'s span in `work[low:high]` and calls `action(tile, leaf)`.

            It bisects, because a chain of tests costs registers and up to 8% of the speed.
            """
            if high - low > 1:
                middle = (low + high) // 2
                halves = (low, middle), (middle, high)
                lower, upper = (functools.partial(on_tile, block, action, *r) for r in halves)
                return lax.cond(block < first_blocks[middle], lower, upper)
            leaf, span = work[low]
            tile = tile_types[leaf](span, block - first_blocks[low])
            action(tile, leaf)

        def inputs(leaf: int) -> tuple[Any, Any]:
            state = jax.tree.unflatten(structures[leaf], [*kept_refs[leaf], *state_refs[leaf]])
            return state, operand_refs[leaf]

        def run(tile: tiles.FlatTile, leaf: int) -> None:
            state, operand = tile.load(inputs(leaf))
            state, summand = rule(state, operand, values, tile)
            new = jax.tree.leaves(state)
            jax.tree.map(tile.store, fresh[leaf], new[:first])

            @pl.when(skip is None or values[skip] == 0)
            def _() -> None:
                jax.tree.map(tile.store, state_refs[leaf], new[first:])

            for ref in sum_refs:
                ref[block] = tile.total(summand)

        if tiles.ScaledTile in tile_types and not backend.mode().interpret:
            ahead = block + tiling.PREFETCH_AHEAD

            @pl.when(ahead < blocks)
            def _() -> None:
                on_tile(ahead, lambda tile, leaf: tile.prefetch(inputs(leaf)))

        on_tile(block, run)

    def run_in_place(refs: tuple[Any, Any]) -> None:
        state_refs, result_refs = refs
        results = as_kernel(
            functools.partial(kernel, state_refs),
            jax.tree.map(lambda ref: jax.ShapeDtypeStruct(ref.shape, ref.dtype), result_refs),
            name=getattr(rule, "__name__", type(rule).__name__),
            approximate=approximate,
            grid=(blocks,),
            grid_names=("block",),
        )(kept, flat_operands, scalars)
        jax.tree.map(lambda ref, x: ref.set(x), result_refs, list(results))

    # jax.new_ref would not do, because its effect cannot pass through custom_vmap. The blanks only
    # carry the results out, and are never computed.
    blanks = [jax.tree.map(jnp.zeros_like, kept), [jnp.zeros(blocks, jnp.float32)] if sums else []]
    overwritten, (fresh, partial_sums) = pl.run_state(run_in_place)((overwritten, blanks))
    flat_states = [
        jax.tree.unflatten(structure, [*new, *rest])
        for structure, new, rest in zip(structures, fresh, overwritten, strict=True)
    ]
    new_states = jax.tree.map(lambda flat, x: flat.reshape(x.shape), flat_states, states)
    return jax.tree.map(lambda x: retype(x, varying), (new_states, list(partial_sums)))
