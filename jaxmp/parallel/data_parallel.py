"""Opens the `shard_map`s for a `value_and_grad` that is called outside of any.

The loss runs with only the data axes manual, which leaves the model's own sharding to JAX. The
reduction follows in a second `shard_map` with all axes manual, where a ZeRO shard can be cut from a
tensor shard. Between the two, the devices' accumulators are stacked along a new first dimension.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.optim.layout import Axes, Layout, as_axes, restrict
from jaxmp.utils.trees import PyTree
from jaxmp_kernels.remainder import Gradient


def run_data_parallel(
    accumulate: Callable[..., tuple[Any, list[Gradient]]],
    reduce: Callable[[list[Gradient]], list[Gradient]],
    layout: Layout,
    axes: Axes,
    inputs: tuple[PyTree, PyTree, Any, jax.Array],
) -> tuple[Any, list[Gradient]]:
    """Runs `accumulate(params, batch, args, scale)` on each device, and reduces its gradients."""
    mesh, (params, batch, args, scale) = layout.mesh, inputs
    model_axes = set(mesh.axis_names) - set(axes)

    def on_device(params: PyTree, batch: PyTree, arrays: Any, scale: jax.Array) -> Any:
        # Flags and other Python values stay as they are, as under jax.value_and_grad.
        merged = jax.tree.map(lambda old, new: old if new is None else new, args, arrays)
        outputs, accumulators = accumulate(params, batch, merged, scale)
        return outputs, jax.tree.map(lambda x: x[None], accumulators)

    def reshard(leading: Axes, x: jax.Array) -> jax.Array:
        """Replicates `x` over the data axes, except for `leading` on its first dimension."""
        spec = restrict(jax.typeof(x).sharding.spec, model_axes)
        if leading:
            spec = P(leading + as_axes(spec[0] if spec else None), *tuple(spec)[1:])
        return jax.reshard(x, NamedSharding(mesh, restrict(spec, mesh.explicit_axes)))

    @jax.jit
    def on_all_devices(params: PyTree, batch: PyTree, *rest: Any) -> Any:
        if mesh.explicit_axes:
            params, rest = jax.tree.map(functools.partial(reshard, ()), (params, rest))
            batch = jax.tree.map(functools.partial(reshard, axes), batch)
        return jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=(P(), P(axes), P(), P()),
            out_specs=(P(), P(axes)),
            axis_names=set(axes),
            check_vma=False,
        )(params, batch, *rest)

    def reduce_stacked(stacked: list[Gradient]) -> list[Gradient]:
        return reduce(jax.tree.map(lambda x: x[0], stacked))

    arrays = jax.tree.map(lambda x: x if hasattr(x, "dtype") else None, args)
    try:
        outputs, stacked = on_all_devices(params, batch, arrays, scale)
    except (ValueError, NotImplementedError) as error:
        error.add_note(
            "One possible cause: if loss_fn closes over an array on the mesh, JAX cannot bring it "
            "into a shard_map. Pass it as a further argument: loss_fn(params, batch, rest), called "
            "as f(params, batch, rest)."
        )
        raise
    # Within a dimension, only the axes before the first data axis still shard an accumulator.
    specs = [
        P(axes, *(tuple(itertools.takewhile(model_axes.__contains__, as_axes(e))) for e in spec))
        for spec in layout.param_specs
    ]
    return outputs, layout.per_device(reduce_stacked, (specs,), layout.state_specs)(stacked)
