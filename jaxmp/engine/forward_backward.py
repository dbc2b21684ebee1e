"""What each device runs in a step or an evaluation, within one fully manual `shard_map`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmp.engine import no_pipeline
from jaxmp.engine.overlap import Reducer, ReduceSpec
from jaxmp.engine.pipeline.runner import Pipeline
from jaxmp.engine.pipeline.stacks import Stacks
from jaxmp.engine.segments import Arrays, Call, trace_chain
from jaxmp.engine.split_model import Chain, Measure
from jaxmp.mesh import DATA, PIPELINE, TENSOR, manual_size
from jaxmp.nn import sample_keys
from jaxmp.parallel.accumulation import split_batch
from jaxmp.utils.trees import KeyPath, PyTree

type Stored = tuple[PyTree, PyTree]
"""The parameters that train, and the frozen ones."""


@dataclasses.dataclass(frozen=True)
class Passes:
    chain: Chain
    stacks: Stacks
    frozen: Stacks
    layers: Sequence[range]
    """Of each stage."""
    reduce_specs: Mapping[KeyPath, ReduceSpec]

    def gradients(
        self, microbatches: int, stored: Stored, batch: PyTree, key: jax.Array, scale: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        """The mean loss over the global batch, and this device's part of its scaled gradient."""
        rows = len(jax.tree.leaves(batch)[0])
        keys = sample_keys(key, lax.axis_index(DATA) * rows + jnp.arange(rows))
        params, batches = self._local(stored), split_batch((batch, keys), microbatches)
        count = self._count(batches[0]).astype(jnp.float32)
        # Each tensor rank computes the whole loss, so each takes a share of it.
        divisor = jnp.where(count == 0, 1, count) * manual_size(TENSOR)
        calls, outputs = self._trace(params, batches)
        reducer = Reducer(params, self.reduce_specs)
        if manual_size(PIPELINE) > 1:
            pipeline = Pipeline(calls, outputs, self.layers, params, batches)
            loss, totals = pipeline.differentiate(reducer, scale / divisor)
        else:
            loss, totals = no_pipeline.differentiate(calls, reducer, batches, scale / divisor)
        loss = (lax.psum(loss, (PIPELINE, DATA, TENSOR)) / divisor).sum()
        return loss, self.stacks.from_local(reducer.results(totals))

    def evaluate(
        self, microbatches: int, measure: Measure | None, stored: Stored, batch: PyTree
    ) -> tuple[Any, jax.Array]:
        params, batches = self._local(stored), split_batch((batch, None), microbatches)
        calls, outputs = self._trace(params, batches, measure)
        if manual_size(PIPELINE) > 1:
            total = Pipeline(calls, outputs, self.layers, params, batches).evaluate()
        else:
            total = no_pipeline.evaluate(calls, params, batches)
        return lax.psum(total, (PIPELINE, DATA)), self._count(batches[0])

    def _trace(
        self, params: Arrays, batches: PyTree, measure: Measure | None = None
    ) -> tuple[list[Call], list[PyTree]]:
        split = self.stacks.split_by_tensor_rank | self.frozen.split_by_tensor_rank
        calls = self.chain.calls(self.stacks.homes | self.frozen.homes, measure)
        return trace_chain(calls, params, self.reduce_specs, split, batches)

    def _local(self, stored: Stored) -> Arrays:
        return self.stacks.local(stored[0]) | self.frozen.local(stored[1])

    def _count(self, batches: PyTree) -> jax.Array:
        return lax.psum(jax.vmap(self.chain.count)(batches).sum(0), DATA)
