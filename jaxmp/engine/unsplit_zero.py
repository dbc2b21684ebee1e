"""ZeRO-3 for a model that runs as one segment, such as a Linen module or a loss function.

Such a model has no blocks to gather in turn, and gathering for its one segment would put all its
weights on every device. So the segment takes the shards, and `parallel/gather_on_use.py` gathers
each weight at the operation that uses it, and reduce-scatters its gradient there.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxmp.engine.segments import Segment, SegmentFunction
from jaxmp.optim.layout import LeafLayout
from jaxmp.parallel.gather_on_use import gather_on_use
from jaxmp.parallel.reducer import ReduceSpec
from jaxmp.parallel.sharded import Sharded
from jaxmp.parallel.weight import WithSink
from jaxmp.utils.trees import KeyPath, PyTree


def on_shards(
    segment: Segment, layouts: Mapping[KeyPath, LeafLayout], specs: Mapping[KeyPath, ReduceSpec]
) -> Segment:
    """Returns `segment` for weights sharded as in `layouts`, whose gradients then come reduced."""
    function, paths = segment.function, {n: path for n, path in segment.names if path in layouts}

    def as_sharded(name: KeyPath, x: Any) -> Any:
        layout = layouts[paths[name]]
        spec, padding = P(*[None] * layout.dim, layout.zero_axes), layout.padding
        if not isinstance(x, WithSink):
            return Sharded.of(x, spec, padding=padding)
        if name not in function.sink_dtypes:
            return Sharded.of(x.value, spec, padding=padding, sink=x.sink)
        # A Weight keeps its two leaves. Nothing reads the zeros, so they are never gathered.
        value: Any = Sharded.of(lax.stop_gradient(x.value), spec, padding=padding)
        zeros, dtype = jnp.zeros_like(x.value), function.sink_dtypes[name]
        sink: Any = Sharded.of(zeros, spec, padding=padding, sink=x.sink, dtype=dtype)
        return WithSink(value, sink)

    def run(values: dict[KeyPath, Any], *inputs: Any) -> PyTree:
        sharded = {name: as_sharded(name, values[name]) for name in paths}
        return gather_on_use(function.function)(values | sharded, *inputs)

    # A shard's sink has the dtype in which its gradient is sent.
    sent = {name: specs[path].dtype for name, path in paths.items() if path in specs}
    return dataclasses.replace(segment, function=SegmentFunction(run, function.sink_dtypes | sent))
