"""Runs a per-device gradient function over the data axes, from outside any `shard_map`."""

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

_CLOSURE_ERRORS = ("should match the aval mesh", "context mesh", "closing over inputs")


def over_devices(
    local: Callable[..., Any],
    reduce: Callable[[list[Gradient]], list[Gradient]],
    layout: Layout,
    axes: Axes,
    params: PyTree,
    batch: PyTree,
    args: Any,
    scale: jax.Array,
) -> tuple[Any, list[Gradient]]:
    """Runs `local` with only `axes` manual, which leaves the model's own sharding to JAX.

    The reduction follows with all axes manual, where a shard can be cut from a shard.
    """
    mesh = layout.mesh
    model_axes = set(mesh.axis_names) - set(axes)
    arrays = jax.tree.map(lambda x: x if hasattr(x, "dtype") else None, args)

    def stacked(params: PyTree, batch: PyTree, arrays: Any, scale: jax.Array) -> Any:
        # Flags and other Python values stay as they are, as under jax.value_and_grad.
        merged = jax.tree.map(lambda old, new: old if new is None else new, args, arrays)
        outputs, totals = local(params, batch, merged, scale)
        return outputs, jax.tree.map(lambda x: x[None], totals)

    def with_leading(x: jax.Array, leading: Axes | None) -> jax.Array:
        """`x` with `axes` on its first dimension, or on none."""
        spec = restrict(jax.typeof(x).sharding.spec, model_axes)
        if leading:
            spec = P(leading + as_axes(spec[0] if spec else None), *tuple(spec)[1:])
        return jax.reshard(x, NamedSharding(mesh, restrict(spec, mesh.explicit_axes)))

    @jax.jit
    def differentiate(*inputs: Any) -> Any:
        if mesh.explicit_axes:
            inputs = tuple(
                jax.tree.map(functools.partial(with_leading, leading=leading), tree)
                for tree, leading in zip(inputs, (None, axes, None, None), strict=True)
            )
        return jax.shard_map(
            stacked,
            mesh=mesh,
            in_specs=(P(), P(axes), P(), P()),
            out_specs=(P(), P(axes)),
            axis_names=set(axes),
            check_vma=False,
        )(*inputs)

    def reduce_stacked(totals: list[Gradient]) -> list[Gradient]:
        return reduce(jax.tree.map(lambda x: x[0], totals))

    try:
        outputs, totals = differentiate(params, batch, arrays, scale)
    except (ValueError, NotImplementedError) as error:
        if any(text in str(error).lower() for text in _CLOSURE_ERRORS):
            raise ValueError(
                "loss_fn closes over an array on the mesh, which JAX cannot bring into a "
                "shard_map. Pass it as a further argument: loss_fn(params, batch, rest), called "
                "as f(params, batch, rest)."
            ) from error
        raise
    # Within a dimension, only the axes before the first data axis can stay in place.
    total_specs = [
        P(axes, *(tuple(itertools.takewhile(model_axes.__contains__, as_axes(e))) for e in spec))
        for spec in layout.param_specs
    ]
    return outputs, layout.per_device(reduce_stacked, (total_specs,), layout.state_specs)(totals)
