"""Multiplies 16-bit matrices on Hopper, and runs an epilogue on each tile before storing it.

A product here is a sum of terms `a @ b`, which share one accumulator. So LoRA's low-rank term only
lengthens the loop along K. `matmul_block.py` has the program that a thread block runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmp_kernels import hardware, launch
from jaxmp_kernels.matmul_block import (
    BUFFER_BYTES,
    CLUSTER,
    CONSUMERS,
    COOPERATIVE,
    PING_PONG,
    SUBTILE,
    TILE,
    Block,
    Plan,
)

_FITS_IN_L2 = 16 * 2**20
_SHARED_MEMORY = BUFFER_BYTES + hardware.RESERVED_SHARED_MEMORY

# Only Hopper has the wgmma instruction.
KERNEL = hardware.Kernel("the MLP", (9, 0), (9, 0), _SHARED_MEMORY, in_layer=True)

# A term is (a, b), or (a, b, c) for two products, `a @ b` and `a @ c`, side by side.
type Term = tuple[jax.Array, ...]
# It maps a subtile of each fp32 product, and that of each extra, to those of the results.
type Epilogue = Callable[[list[jax.Array], Any], Sequence[jax.Array]]


def unsupported(rows: int, weight_shape: tuple[int, ...], dtype: Any) -> str | None:
    if jnp.dtype(dtype).itemsize != 2:
        return f"needs a 16-bit dtype, not {jnp.dtype(dtype)}"
    is_empty = 0 in (rows, *weight_shape)
    if is_empty or rows % (CLUSTER * TILE) or any(n % TILE for n in weight_shape):
        return (
            f"needs a multiple of {CLUSTER * TILE} rows and of {TILE} features, not {rows} rows "
            f"and a weight of shape {weight_shape}"
        )
    return None


def reference(
    terms: Sequence[Term],
    epilogue: Epilogue,
    extras: Any = (),
    *,
    transpose: bool = False,
    column_sums: bool = False,
) -> list[jax.Array]:
    """Computes what `with_epilogue` does, in XLA."""

    def product(i: int) -> jax.Array:
        pairs = ((term[0], term[i].T if transpose else term[i]) for term in terms)
        parts = (jnp.dot(a, b, preferred_element_type=jnp.float32) for a, b in pairs)
        return functools.reduce(jnp.add, parts)

    values = epilogue([product(i) for i in range(1, len(terms[0]))], extras)
    results = [value.astype(terms[0][0].dtype) for value in values]
    return [*results, values[0].sum(0)] if column_sums else results


def with_epilogue(
    terms: Sequence[Term],
    epilogue: Epilogue,
    extras: Any = (),
    *,
    name: str,
    transpose: bool = False,
    column_sums: bool = False,
    in_place: int = 0,
) -> list[jax.Array]:
    """Returns the arrays `epilogue(products, extras)`, in the dtype of the operands.

    A product is the sum of `a @ b`, or of `a @ b.T`, over the `terms`. `extras` is a pytree of rows
    (1, n) and columns (m, 1). Two products take the cooperative schedule, and one the ping-pong.

    With one product, two extras may also be matrices (m, n) of the operands' dtype. The
    first `in_place` results overwrite as many of those. With `column_sums`, the first result's
    column sums follow the results, in fp32.
    """
    terms = [(_padded(a, 1), *(_padded(b, int(transpose)) for b in bs)) for a, *bs in terms]
    a, *bs = terms[0]
    shape = len(a), bs[0].shape[0 if transpose else 1]
    leaves, structure = jax.tree.flatten(extras)
    matrices = [x for x in leaves if x.shape == shape]
    products = [jax.ShapeDtypeStruct(shape, jnp.float32)] * len(bs)
    count = len(jax.eval_shape(epilogue, products, jax.tree.map(_type_of, extras)))
    grid = shape[0] // (TILE * CLUSTER), shape[1] // TILE
    plan = Plan(
        COOPERATIVE if len(bs) == 2 else PING_PONG,
        grid,
        clusters=min(grid[0] * grid[1], launch.multiprocessors() // CLUSTER),
        k_steps=sum(term[0].shape[1] for term in terms) // SUBTILE,
        band=1 if sum(2 * b.size for term in terms for b in term[1:]) <= _FITS_IN_L2 else 8,
        transpose=transpose,
        epilogue=lambda products, leaves: epilogue(products, jax.tree.unflatten(structure, leaves)),
        vector_axes=[None if x.shape == shape else int(len(x) == 1) for x in leaves],
        results=count,
    )
    out_types = [jax.ShapeDtypeStruct(shape, a.dtype)] * (count - in_place)
    if column_sums:
        out_types.append(jax.ShapeDtypeStruct((shape[0] // TILE, shape[1]), jnp.float32))

    def kernel(*refs: Any, **shared: Any) -> None:
        overwritten, (terms, vectors, matrices), *outputs = refs if in_place else ([], *refs)
        outputs = [*overwritten, *outputs]
        matrices = [*overwritten, *matrices]
        Block(plan, terms, vectors, matrices, outputs[:count], outputs[count:], **shared).run()

    outputs = launch.launch(
        kernel,
        (terms, [x.ravel() for x in leaves if x.shape != shape], matrices[in_place:]),
        out_types,
        name=name,
        overwritten=matrices[:in_place] or None,
        grid=(plan.clusters,),
        grid_names=("cluster",),
        cluster=(CLUSTER,),
        cluster_names=("partner",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        scratch_types=plan.scratch_types(a.dtype),
    )
    if in_place:
        outputs = [*outputs[-1], *outputs[:-1]]
    return [*outputs[:count], *(sums.sum(0) for sums in outputs[count:])]


def _padded(x: jax.Array, axis: int) -> jax.Array:
    """Pads the contracted `axis` with zeros to whole steps along K."""
    missing = -x.shape[axis] % SUBTILE
    return jnp.pad(x, [(0, missing * (dim == axis)) for dim in range(2)]) if missing else x


def _type_of(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
