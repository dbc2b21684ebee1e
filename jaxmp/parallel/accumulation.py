"""Gradient accumulation on one device, for both `value_and_grad` and the training step.

A batch is split into microbatches, and one `lax.scan` adds each one's gradients to accumulators,
with no communication. `reducer.py` then sums the accumulators over the devices. An accumulator is
an array, or in the "remainder" format a bf16 + int16 pair, which adds up exactly as fp32 does and
whose upper half can be sent as bf16 without a cast.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxmp_kernels
from jaxmp.utils import nearest
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import Implementation, SplitArray, split
from jaxmp_kernels.remainder import Gradient, widen

type Arrays = dict[KeyPath, jax.Array]
type Accumulators = dict[KeyPath, Gradient]
type Storage = jnp.dtype | Literal["remainder"]
type AddMicrobatch = Callable[[Accumulators, PyTree], tuple[Accumulators, PyTree]]

_ELSEWHERE = "Repeat a number for each sample, and leave out what the loss does not read."


def check_batch(batch: PyTree, microbatches: int, devices: int, fix: str = _ELSEWHERE) -> None:
    """Raises unless `batch` divides among `devices`, and each shard into `microbatches`.

    `fix` says where to put a value that has no row for each sample.
    """
    for path, x in jax.tree.leaves_with_path(batch):
        if isinstance(x, str | bytes) or (isinstance(x, np.ndarray) and x.dtype.kind in "OSTU"):
            raise ValueError(
                f"batch{jax.tree_util.keystr(path)} holds strings or other objects, and JAX takes "
                "only numbers. Take it out of the batch."
            )
    shapes = [jnp.shape(x) for x in jax.tree.leaves(batch)]
    if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
        raise ValueError(
            f"The batch's arrays must share a leading dimension, but their shapes are {shapes}. "
            + fix
        )
    size, unit = shapes[0][0], microbatches * devices
    if size % unit or not size:
        raise ValueError(
            f"A batch of {size} does not divide into {microbatches} microbatches on each of "
            f"{devices} data-parallel devices. Use a multiple of {unit}, such as "
            f"{nearest.multiples(size, unit)}."
        )


def split_batch(batch: PyTree, microbatches: int) -> PyTree:
    """Reshapes each array from (batch, ...) to (microbatches, batch / microbatches, ...)."""
    return jax.tree.map(
        lambda x: x.reshape(microbatches, len(x) // microbatches, *x.shape[1:]), batch
    )


def leading_size(tree: PyTree) -> int:
    return len(jax.tree.leaves(tree)[0])


def select(batches: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda x: x[index], batches)


def accumulate(
    add_microbatch: AddMicrobatch,
    params: Arrays,
    storage: Mapping[KeyPath, Storage],
    batches: PyTree,
    add_last: AddMicrobatch | None = None,
) -> tuple[Accumulators, PyTree]:
    """Runs `add_microbatch` on each of `batches`. Returns the accumulators and the summed outputs.

    A single microbatch needs no loop, and starts from no accumulators instead of zeros. `add_last`
    runs the last microbatch after the loop, where it can overlap with reductions.
    """
    count, accumulators, looped = leading_size(batches), {}, None
    if count > 1:
        accumulators = zeros(params, storage)
        in_loop = batches if add_last is None else select(batches, slice(-1))
        accumulators, looped = lax.scan(add_microbatch, accumulators, in_loop)
        if add_last is None:
            return accumulators, jax.tree.map(lambda x: x.sum(0), looped)
        # XLA would run the last forward pass first, and hold its activations during the loop.
        accumulators, batches = lax.optimization_barrier((accumulators, batches))
    accumulators, outputs = (add_last or add_microbatch)(accumulators, select(batches, -1))
    if looped is not None:
        outputs = jax.tree.map(lambda earlier, last: earlier.sum(0) + last, looped, outputs)
    return accumulators, outputs


def zeros(params: Arrays, storage: Mapping[KeyPath, Storage]) -> Accumulators:
    return {path: _store(jnp.zeros_like(params[path]), storage[path]) for path in storage}


def add(
    accumulators: Accumulators,
    grads: Arrays,
    storage: Mapping[KeyPath, Storage],
    implementation: Implementation = None,
) -> Accumulators:
    """Adds `grads` in fp32, and returns their accumulators. One that is missing starts here."""
    started = {path: accumulators[path] for path in grads if path in accumulators}
    pairs = {path: x for path, x in started.items() if isinstance(x, SplitArray)}
    new_pairs = jaxmp_kernels.accumulate(
        list(pairs.values()), [grads[path] for path in pairs], implementation=implementation
    )
    sums: Accumulators = dict(zip(pairs, new_pairs, strict=True))
    for path, x in started.items():
        if not isinstance(x, SplitArray):
            sums[path] = _add_array(x, grads[path])
    new = {path: _store(x, storage[path]) for path, x in grads.items() if path not in started}
    return new | {path: sums[path] for path in started}


def _add_array(accumulator: jax.Array, gradient: jax.Array) -> jax.Array:
    # A 16-bit sum has the bits of the rounded fp32 sum. Written without casts, it becomes part of
    # the cuBLAS matmul that makes the gradient, which then never has a buffer of its own.
    if gradient.dtype == accumulator.dtype:
        return accumulator + gradient
    return (widen(accumulator) + widen(gradient)).astype(accumulator.dtype)


def _store(gradient: jax.Array, storage: Storage) -> Gradient:
    return split(widen(gradient)) if isinstance(storage, str) else gradient.astype(storage)
