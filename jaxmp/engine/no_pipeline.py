"""Runs a chain of parts with no pipeline, and so with no conditional, which would stall a GPU."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.engine.overlap import Reducer, Totals, finished_by
from jaxmp.engine.segments import Arrays, Call
from jaxmp.utils.trees import KeyPath, PyTree


def differentiate(
    calls: Sequence[Call], reducer: Reducer, batches: PyTree, loss_grad: jax.Array
) -> tuple[jax.Array, Totals]:
    """This device's summed loss, and the gradients of `loss_grad` times it."""

    def add(
        totals: Totals, microbatch: PyTree, finished: frozenset[KeyPath] = frozenset()
    ) -> tuple[Totals, jax.Array]:
        stream: PyTree = None
        pullbacks = []
        for number, call in enumerate(calls):
            stream, pullback = call.forward(reducer.params, stream, microbatch, number)
            pullbacks.append(pullback)
        _, totals = reducer.backward(calls, pullbacks, loss_grad, totals, finished)
        return totals, stream

    count, finished = len(jax.tree.leaves(batches)[0]), finished_by(calls)
    if count > 1 and not finished:
        totals, losses = lax.scan(add, reducer.zeros(), batches)
        return losses.sum(0), totals
    # The last microbatch stands outside the loop, where reductions can run beside it.
    totals, losses = Totals({}, {}), jnp.zeros((0, *loss_grad.shape))
    if count > 1:
        totals, losses = lax.scan(add, reducer.zeros(), jax.tree.map(lambda x: x[:-1], batches))
        # XLA would run the last forward pass first, and hold its activations during the loop.
        totals, batches = lax.optimization_barrier((totals, batches))
        totals = reducer.with_room_to_reduce(totals)
    totals, loss = add(totals, jax.tree.map(lambda x: x[-1], batches), finished)
    return losses.sum(0) + loss, totals


def evaluate(calls: Sequence[Call], params: Arrays, batches: PyTree) -> PyTree:
    """The sum of the last part's results on this device."""

    def run(microbatch: PyTree) -> PyTree:
        stream = None
        for number, call in enumerate(calls):
            stream = call.apply(params, stream, microbatch, number)
        return stream

    return jax.tree.map(lambda x: x.sum(0), lax.map(run, batches))
