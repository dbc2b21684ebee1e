"""Runs an elementwise rule over many arrays in place, as a Mosaic GPU kernel."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import ManualAxisType

from jaxmp_kernels import backend, tiles, tiling
from jaxmp_kernels.primitives import require_cuda, retype

type Rule = Callable[[Any, Any, Sequence[jax.Array], tiles.Tile], tuple[Any, Any]]
"""`rule(state, operand, scalars, tile) -> (new state, summand or None)`, hashable.

`state` and `operand` are pytrees of arrays of one shape. A `ScaledArray` in `state` must pass
`tiles.fits`.
"""


def map_in_place[T](
    rule: Rule,
    states: Sequence[T],
    operands: Sequence[Any],
    scalars: jax.Array,
    *,
    sums: bool = False,
    approximate: bool = False,
) -> tuple[list[T], list[jax.Array]]:
    """Returns every new state and, if `sums`, vectors that add up to the total of the summands.

    If `approximate`, roots may be a few units off in the last place.
    """
    results, partial_sums = list(states), []
    filled = [i for i, state in enumerate(states) if jax.tree.leaves(state)[0].size]
    kinds = [_kind((states[i], operands[i])) for i in filled]
    for launch in tiling.launches(kinds):
        members = [filled[i] for i in launch]
        arguments = [states[i] for i in members], [operands[i] for i in members], scalars
        new_states, partial_sum = _launch(rule, sums, approximate, *arguments)
        partial_sums += partial_sum
        for i, state in zip(members, new_states, strict=True):
            results[i] = state
    return results, partial_sums


def _kind(tree: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *map(jax.typeof, leaves)


# Under jit, launches with the same shapes are traced, lowered and compiled once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _launch(
    rule: Rule,
    sums: bool,
    approximate: bool,
    states: list[Any],
    operands: list[Any],
    scalars: jax.Array,
) -> tuple[list[Any], list[jax.Array]]:
    inputs = jax.tree.leaves((states, operands, scalars))
    varying = ManualAxisType(
        varying=frozenset().union(*(jax.typeof(x).mat.varying for x in inputs))
    )
    kinds = list(map(tiles.kind_for, states))
    flat_states, flat_operands = (
        [kind.flatten(tree) for kind, tree in zip(kinds, trees, strict=True)]
        for trees in (states, operands)
    )
    flat_states, flat_operands, scalars = jax.tree.map(
        lambda x: retype(x, ManualAxisType()), (flat_states, flat_operands, require_cuda(scalars))
    )
    # Or XLA may pass a slice as a pointer into its array, less aligned than Mosaic demands.
    flat_states, flat_operands = lax.optimization_barrier((flat_states, flat_operands))
    state_refs = jax.tree.map(jax.new_ref, flat_states)
    work = [
        (leaf, span)
        for leaf, state in enumerate(states)
        for span in kinds[leaf].spans(jax.tree.leaves(state)[0].size)
    ]
    *first_blocks, blocks = itertools.accumulate((span.tiles for _, span in work), initial=0)

    def kernel(operand_refs: list[Any], scalar_ref: Any, *sum_refs: Any) -> None:
        block = lax.axis_index("block")
        values = [scalar_ref[i] for i in range(scalars.size)]

        def run(low: int, high: int) -> None:
            """Finds this block's span in `work[low:high]` and runs its tile.

            By bisection: a chain of tests costs registers, and up to 8% of the speed.
            """
            if high - low > 1:
                middle = (low + high) // 2
                lower, upper = (functools.partial(run, *r) for r in ((low, middle), (middle, high)))
                return lax.cond(block < first_blocks[middle], lower, upper)
            leaf, span = work[low]
            tile = kinds[leaf](span, block - first_blocks[low])
            state, operand = jax.tree.map(tile.load, (state_refs[leaf], operand_refs[leaf]))
            state, summand = rule(state, operand, values, tile)
            jax.tree.map(tile.store, state_refs[leaf], state)
            for ref in sum_refs:
                ref[block] = tile.total(summand)

        run(0, len(work))

    partial_sums = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct((blocks,), jnp.float32)] if sums else [],
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=f"jaxmp_{getattr(rule, '__name__', type(rule).__name__)}",
        # Lane semantics lets one rule serve vectors and single elements.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=approximate
        ),
        interpret=plgpu.InterpretGPUParams() if backend.is_interpreting() else None,
    )(flat_operands, scalars)
    new_states = jax.tree.map(lambda ref, x: jax.freeze(ref).reshape(x.shape), state_refs, states)
    return jax.tree.map(lambda x: retype(x, varying), (new_states, list(partial_sums)))
