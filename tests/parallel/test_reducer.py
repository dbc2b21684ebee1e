import math

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from helpers import assert_same_bits, bf16, equations, f32, mesh_of, put
from jaxmp.optim import layout as layouts
from jaxmp.parallel import reducer

# Four ranks divide the first dimension of a and b, the second of c, and none of d and e.
SHAPES = {("a",): (8, 3), ("b",): (4,), ("c",): (3, 8), ("d",): (3,), ("e",): ()}


@pytest.mark.parametrize(
    ("zero", "bf16_paths", "bucket_bytes", "unbucketed_bytes", "expected"),
    [
        (False, "", math.inf, math.inf, (1, 0)),
        (True, "", math.inf, math.inf, (1, 1)),
        (True, "ad", math.inf, math.inf, (2, 2)),
        (True, "", 100, math.inf, (1, 2)),
        (True, "", math.inf, 96, (1, 3)),
    ],
)
def test_buckets_give_numpys_sums_in_few_collectives(
    zero, bf16_paths, bucket_bytes, unbucketed_bytes, expected, monkeypatch
):
    monkeypatch.setattr(reducer, "_UNBUCKETED_BYTES", unbucketed_bytes)
    mesh, generator = mesh_of(data=4), np.random.default_rng(0)
    partial = {p: generator.integers(0, 9, (4, *x)).astype("f4") for p, x in SHAPES.items()}
    params = put({path: x[0] for path, x in partial.items()}, mesh, P())
    layout = layouts.plan(params, "data" if zero else None, None)
    specs = {
        path: reducer.ReduceSpec(np.dtype(f32), np.dtype(bf16 if path[0] in bf16_paths else f32), x)
        for path, x in zip(params, layout.leaves, strict=True)
    }

    @jax.jit
    @jax.shard_map(mesh=mesh, out_specs=dict(zip(params, layout.state_specs, strict=True)))
    def reduce(grads):
        return reducer.reduce({p: x[0] for p, x in grads.items()}, specs, ("data",), bucket_bytes)

    grads = put(partial, mesh, P("data"))
    sums = {path: x.sum(0).astype(specs[path].dtype) for path, x in partial.items()}
    assert_same_bits(reduce(grads), sums)
    names = [e.primitive.name for e in equations(reduce.trace(grads).jaxpr.jaxpr)]
    assert (sum(x.startswith("psum") for x in names), names.count("reduce_scatter")) == expected
