"""Runs each device's forward and backward passes, inside the step's fully manual `shard_map`."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.engine import residuals, unsplit_zero
from jaxmp.engine.data_shards import DataShards
from jaxmp.engine.overlap import BackwardPass, GradBuffers, ShardedBackwardPass
from jaxmp.engine.pipeline.runner import Pipeline
from jaxmp.engine.prefetch import LocalParams, Prefetcher
from jaxmp.engine.segments import Pullback, Segment, check_sinks_unread, trace_segments
from jaxmp.engine.split_model import Measure, SplitModel
from jaxmp.mesh import DATA, PIPELINE, TENSOR, manual_size
from jaxmp.nn import sample_keys
from jaxmp.parallel import accumulation
from jaxmp.parallel.accumulation import Accumulators, leading_size, select, split_batch
from jaxmp.parallel.reducer import ReduceSpec
from jaxmp.utils.trees import KeyPath, PyTree


@dataclasses.dataclass(frozen=True)
class ForwardBackward:
    """Runs one device's passes. `stored` is a pair of the trained and the frozen parameters."""

    model: SplitModel
    trained: DataShards
    frozen: DataShards
    stage_blocks: Sequence[range]
    reduce_specs: Mapping[KeyPath, ReduceSpec]
    shards_gradients: bool

    def gradients(
        self, microbatches: int, stored: PyTree, batch: PyTree, key: jax.Array, scale: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """Returns the global batch's mean loss, and this device's shard of its scaled gradient."""
        rows = leading_size(batch)
        keys = sample_keys(key, lax.axis_index(DATA) * rows + jnp.arange(rows))
        params, batches = self._local(stored), split_batch((batch, keys), microbatches)
        count = self._token_count(batches[0]).astype(jnp.float32)
        # Every tensor rank computes the same loss, and takes an equal share: see collectives.py.
        divisor = jnp.where(count == 0, 1, count) * manual_size(TENSOR)
        segments, outputs = self._trace(params, batches)
        check_sinks_unread(segments, params.for_tracing, outputs, select(batches, 0))
        backward = self._backward_pass(segments, params)
        segments, params = self._gathering_on_use(segments, params)
        if manual_size(PIPELINE) > 1:
            pipeline = Pipeline(segments, outputs, self.stage_blocks, params, batches)
            grads, loss = pipeline.differentiate(backward, scale / divisor)
        else:
            grads, loss = _differentiate_one_stage(
                segments, params, backward, batches, scale / divisor
            )
        loss = (lax.psum(loss, (PIPELINE, DATA, TENSOR)) / divisor).sum()
        return loss, self.trained.stacks.from_local(backward.finalize(grads))

    def evaluate(
        self, microbatches: int, measure: Measure | None, stored: PyTree, batch: PyTree
    ) -> tuple[Any, jax.Array]:
        params, batches = self._local(stored), split_batch((batch, None), microbatches)
        segments, outputs = self._trace(params, batches, measure)
        segments, params = self._gathering_on_use(segments, params)
        if manual_size(PIPELINE) > 1:
            total = Pipeline(segments, outputs, self.stage_blocks, params, batches).evaluate()
        else:
            total = _evaluate_one_stage(segments, params, batches)
        return lax.psum(total, (PIPELINE, DATA)), self._token_count(batches[0])

    def _trace(
        self, params: LocalParams, batches: PyTree, measure: Measure | None = None
    ) -> tuple[list[Segment], list[PyTree]]:
        trained, frozen = self.trained.stacks, self.frozen.stacks
        segments = self.model.segments(trained.stacked_paths | frozen.stacked_paths, measure)
        sharded = trained.tensor_sharded | frozen.tensor_sharded
        microbatch = select(batches, 0)
        return trace_segments(segments, params.for_tracing, self.reduce_specs, sharded, microbatch)

    def _backward_pass(self, segments: list[Segment], params: LocalParams) -> BackwardPass:
        if not self.shards_gradients or manual_size(DATA) == 1:
            return BackwardPass(params.for_tracing, self.reduce_specs)
        # An unsplit model reduce-scatters the gradients of the weights that it gathers itself.
        reduced = params.layouts if len(segments) == 1 else ()
        return ShardedBackwardPass(params.for_tracing, self.reduce_specs, reduced)

    def _gathering_on_use(
        self, segments: list[Segment], params: LocalParams
    ) -> tuple[list[Segment], LocalParams]:
        """Lets an unsplit model gather its own weights, which leaves nothing to prefetch."""
        if len(segments) > 1 or not params.layouts:
            return segments, params
        segment = unsplit_zero.on_shards(segments[0], params.layouts, self.reduce_specs)
        return [segment], LocalParams(params.stored, {})

    def _local(self, stored: PyTree) -> LocalParams:
        arrays = self.trained.stacks.to_local(stored[0]) | self.frozen.stacks.to_local(stored[1])
        return LocalParams(without_empty(arrays), self.trained.layouts | self.frozen.layouts)

    def _token_count(self, batches: PyTree) -> jax.Array:
        return lax.psum(jax.vmap(self.model.count)(batches).sum(0), DATA)


def without_empty[T](tree: T) -> T:
    """Makes each empty array anew, because XLA crashes on one that crosses a `shard_map`'s edge."""
    return jax.tree.map(lambda x: x if x.size else jnp.zeros_like(x), tree)


def _differentiate_one_stage(
    segments: Sequence[Segment],
    params: LocalParams,
    backward: BackwardPass,
    batches: PyTree,
    loss_grad: jax.Array,
) -> tuple[Accumulators, jax.Array]:
    """Returns the gradients of `loss_grad * loss`, and this device's summed `loss`.

    A single stage does without the pipeline's conditionals, which stall a GPU.
    """

    def add_microbatch(
        accumulators: Accumulators, microbatch: PyTree, final: Collection[KeyPath] = ()
    ) -> tuple[Accumulators, jax.Array]:
        buffers = backward.buffers(accumulators) if final else GradBuffers(accumulators, {})
        # The last segment's backward pass follows its forward pass, and uses the same weights.
        prefetcher = Prefetcher(params, [*segments, *segments[-2::-1]])
        microbatch = prefetcher.start(microbatch)
        x: PyTree = None
        inputs, pullbacks = [], []
        for index, segment in enumerate(segments):
            x, weights = prefetcher.next(x)
            inputs.append(x)
            x, pullback = segment.forward(weights, x, microbatch, index)
            pullbacks.append(pullback)

        def pullback_of(index: int, grad: PyTree) -> tuple[PyTree, Pullback]:
            if not params.layouts or index == len(segments) - 1:
                return grad, pullbacks[index]
            grad, weights = prefetcher.next(grad)
            arguments = segments[index], weights, inputs[index], microbatch
            return grad, residuals.with_weights(pullbacks[index], *arguments)

        _, buffers = backward.run(segments, pullback_of, loss_grad, buffers, final)
        return buffers.latest(), x

    final = backward.final_paths(segments)
    add_last = functools.partial(add_microbatch, final=final) if final else None
    return accumulation.accumulate(
        add_microbatch, backward.accumulator_shapes, backward.storage, batches, add_last
    )


def _evaluate_one_stage(
    segments: Sequence[Segment], params: LocalParams, batches: PyTree
) -> PyTree:
    def run(microbatch: PyTree) -> PyTree:
        x, prefetcher = None, Prefetcher(params, segments)
        microbatch = prefetcher.start(microbatch)
        for index, segment in enumerate(segments):
            x, weights = prefetcher.next(x)
            x = segment.apply(weights, x, microbatch, index)
        return x

    return jax.tree.map(lambda x: x.sum(0), lax.map(run, batches))
