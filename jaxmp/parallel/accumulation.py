"""Adds up gradients over microbatches on one device, then over devices."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxmp.optim import shards
from jaxmp.optim.layout import Axes, LeafLayout, as_axes
from jaxmp.policy import float_dtype
from jaxmp.utils import nearest, trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import Implementation, SplitArray, accumulate, split
from jaxmp_kernels.remainder import Gradient, widen

type Storage = jnp.dtype | Literal["remainder"]


def read_dtypes(
    params: PyTree, paths: list[KeyPath], accumulate_dtype: Any, reduce_dtype: Any
) -> tuple[list[Storage], list[jnp.dtype | None]]:
    """How each of `paths` is added up, and the dtype in which it is sent, if one is given."""
    variables = trees.variables_by_path(params)
    storage: list[Storage] = []
    for path, kind in trees.per_leaf(accumulate_dtype, params, paths, "accumulate_dtype").items():
        if kind is None:
            kind = getattr(variables.get(path), "grad_dtype", jnp.float32)
        is_pair = isinstance(kind, str) and kind == "remainder"
        storage.append("remainder" if is_pair else float_dtype(kind, "accumulate_dtype"))
    sent = trees.per_leaf(reduce_dtype, params, paths, "reduce_dtype").values()
    return storage, [None if kind is None else float_dtype(kind, "reduce_dtype") for kind in sent]


def check_microbatches(microbatches: object) -> None:
    if not isinstance(microbatches, int) or microbatches < 1:
        raise ValueError(f"microbatches must be a whole number from 1, not {microbatches!r}.")


def split_batch(batch: PyTree, microbatches: int) -> PyTree:
    """Gives every array a leading microbatch dimension."""
    return jax.tree.map(
        lambda x: x.reshape(microbatches, len(x) // microbatches, *x.shape[1:]), batch
    )


def check_batch(batch: PyTree, microbatches: int, devices: int) -> None:
    """Checks that `batch` divides among `devices`, and each share into `microbatches`."""
    sizes = {jnp.shape(x)[:1] for x in jax.tree.leaves(batch)}
    if len(sizes) != 1 or () in sizes:
        shapes = [jnp.shape(x) for x in jax.tree.leaves(batch)]
        raise ValueError(
            f"The batch's arrays must share a leading dimension, but their shapes are {shapes}. "
            "Pass anything else as a further argument."
        )
    [(size,)] = sizes
    unit = microbatches * devices
    if size % unit or not size:
        raise ValueError(
            f"A batch of {size} does not divide into {microbatches} microbatches on each of "
            f"{devices} data-parallel devices. Use a multiple of {unit}, such as "
            f"{nearest.multiples(size, unit)}."
        )


def check_unsharded(batch: PyTree) -> None:
    for x in jax.tree.leaves(batch):
        if axis := jax.typeof(x).sharding.spec[0]:
            raise ValueError(
                f"The batch is sharded over {axis!r}, so each device must cut its own "
                f"microbatches. Pass data_axis={axis!r}."
            )


def sum_microbatches(
    differentiate: Callable[[PyTree], tuple[PyTree, list[jax.Array]]],
    batches: PyTree,
    likes: Sequence[jax.Array],
    storage: Sequence[Storage],
    implementation: Implementation,
) -> tuple[PyTree, list[Gradient]]:
    """Returns the microbatches' outputs, stacked, and the sum of their gradients.

    `likes` have the gradients' shapes and shardings.
    """
    if len(jax.tree.leaves(batches)[0]) == 1:
        outputs, grads = differentiate(jax.tree.map(lambda x: x[0], batches))
        return jax.tree.map(lambda x: x[None], outputs), list(map(store, grads, storage))

    def step(totals: list[Gradient], batch: PyTree) -> tuple[list[Gradient], PyTree]:
        outputs, grads = differentiate(batch)
        return add(totals, grads, implementation), outputs

    zeros = [store(jnp.zeros_like(like), kind) for like, kind in zip(likes, storage, strict=True)]
    totals, outputs = lax.scan(step, zeros, batches)
    return outputs, totals


def add(
    totals: Sequence[Any], grads: Sequence[jax.Array], implementation: Implementation
) -> list[Gradient]:
    """Adds in fp32, and keeps each total's form."""
    paired = [i for i, total in enumerate(totals) if isinstance(total, SplitArray)]
    pairs = accumulate(
        [totals[i] for i in paired], [grads[i] for i in paired], implementation=implementation
    )
    new = dict(zip(paired, pairs, strict=True))
    return [
        new[i] if i in new else (widen(total) + widen(grad)).astype(total.dtype)
        for i, (total, grad) in enumerate(zip(totals, grads, strict=True))
    ]


def store(gradient: jax.Array, kind: Storage) -> Gradient:
    return split(widen(gradient)) if isinstance(kind, str) else gradient.astype(kind)


def as_array(total: Gradient, dtype: jnp.dtype | None) -> jax.Array:
    """`total` in `dtype`, or in its own. A pair's upper half is its bf16 value already."""
    if isinstance(total, SplitArray):
        total = total.high if dtype is not None and dtype == jnp.bfloat16 else widen(total)
    return total if dtype is None else total.astype(dtype)


def reduce_gradient(
    total: Gradient, dtype: jnp.dtype | None, axes: Axes, leaf: LeafLayout, factor: float
) -> Gradient:
    """Sums `total` over `axes` in `dtype`, multiplies by `factor`, and keeps this device's shard.

    With no `dtype`, the total keeps its own; a pair becomes fp32 only if it has to be sent.
    """
    if isinstance(total, SplitArray) and dtype is None and not axes:
        return total if factor == 1 else split(widen(total) * factor)
    total = as_array(total, dtype)
    for dim, entry in enumerate(leaf.param_spec):
        # A parameter that was gathered over a data axis sends its gradient back the same way.
        for axis in itertools.dropwhile(lambda axis: axis not in axes, as_axes(entry)):
            cut = LeafLayout(P(), P(), (), (axis,), dim, lax.axis_size(axis))
            total = shards.reduce_scatter(total, (axis,) if axis in axes else (), cut)
    rest = tuple(axis for axis in axes if axis not in leaf.param_axes)
    total = shards.reduce_scatter(total, rest, leaf)
    return total if factor == 1 else (widen(total) * factor).astype(total.dtype)
