"""Runs the segments on a single stage, without the pipeline's conditionals, which stall a GPU."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.engine.overlap import BackwardPass, GradBuffers, final_paths
from jaxmp.engine.segments import Segment
from jaxmp.parallel.accumulation import Accumulators, Arrays, accumulate
from jaxmp.utils.trees import KeyPath, PyTree


def differentiate(
    segments: Sequence[Segment], backward: BackwardPass, batches: PyTree, loss_grad: jax.Array
) -> tuple[Accumulators, jax.Array]:
    """Returns the gradients of `loss_grad * loss`, and this device's summed `loss`."""

    def add_microbatch(
        accumulators: Accumulators, microbatch: PyTree, final: Collection[KeyPath] = ()
    ) -> tuple[Accumulators, jax.Array]:
        buffers = backward.buffers(accumulators) if final else GradBuffers(accumulators, {})
        x: PyTree = None
        pullbacks = []
        for index, segment in enumerate(segments):
            x, pullback = segment.forward(backward.params, x, microbatch, index)
            pullbacks.append(pullback)
        _, buffers = backward.run(segments, pullbacks, loss_grad, buffers, final)
        return buffers.latest(), x

    final = final_paths(segments)
    add_last = functools.partial(add_microbatch, final=final) if final else None
    no_losses = jnp.zeros((0, *loss_grad.shape))
    return accumulate(
        add_microbatch, backward.params, backward.storage, batches, add_last, no_losses
    )


def evaluate(segments: Sequence[Segment], params: Arrays, batches: PyTree) -> PyTree:
    """Returns the last segment's outputs, summed over this device's microbatches."""

    def run(microbatch: PyTree) -> PyTree:
        x = None
        for index, segment in enumerate(segments):
            x = segment.apply(params, x, microbatch, index)
        return x

    return jax.tree.map(lambda x: x.sum(0), lax.map(run, batches))
