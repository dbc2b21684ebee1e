"""Opens the `shard_map`s for a `value_and_grad` that is called outside of any.

The loss runs with only the data axes manual, which leaves the model's own sharding to JAX. Arrays
that the data axes shard enter as shards. The reduction follows in a second `shard_map` with all
axes manual, where a ZeRO shard can be cut from a tensor shard. Between the two, the devices'
accumulators are stacked along a new first dimension.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmp.optim.layout import LARGE, Axes, Layout, as_axes, named_sharding, restrict
from jaxmp.parallel.accumulation import Arrays
from jaxmp.parallel.gather_on_use import GatheredWeightsWarning
from jaxmp.parallel.sharded import Sharded
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.remainder import Gradient

_CLOSURE_NOTE = (
    "One possible cause: if loss_fn closes over an array on the mesh, JAX cannot bring it into a "
    "shard_map. Pass it as a further argument: loss_fn(params, batch, rest), called as "
    "f(params, batch, rest)."
)
_CONSTRAINT_NOTE = (
    "loss_fn runs on one device's rows, so its sharding constraints cannot name the data axis. "
    "Take that axis out of them. Linen's partitioned parameters bring such constraints: pass "
    "flax.linen.unbox(params), with param_specs=flax.linen.get_partition_spec(params)."
)


def run_data_parallel(
    accumulate: Callable[..., tuple[Any, list[Gradient]]],
    reduce: Callable[[list[Gradient]], list[Gradient]],
    layout: Layout,
    axes: Axes,
    inputs: tuple[Arrays, PyTree, PyTree, jax.Array],
    given_specs: Mapping[KeyPath, Any],
) -> tuple[Any, list[Gradient]]:
    """Runs `accumulate(trained, batch, rest, scale)` on each device, and reduces its gradients.

    It gets the shards of `trained` as plain arrays, and those of `rest` as `Sharded`. `given_specs`
    has the specs that the caller gave for `rest`.
    """
    mesh, (trained, batch, rest, scale) = layout.mesh, inputs
    leaves, structure = jax.tree.flatten(rest)
    # Flags and other Python values stay as they are, as under jax.value_and_grad.
    arrays = {n: x for n, x in enumerate(leaves) if hasattr(x, "dtype")}
    splitting = tuple(axis for axis in axes if mesh.shape[axis] > 1)
    rest_specs = _find_specs(rest, given_specs, mesh, splitting)
    cuts = {n: restrict(rest_specs[n], splitting) for n in arrays}
    in_specs = (
        {
            path: restrict(spec, axes)
            for path, spec in zip(trained, layout.param_specs, strict=True)
        },
        jax.tree.map(lambda _: P(axes), batch),
        cuts,
        P(),
    )
    # An accumulator is a partial sum over those data axes that do not shard its parameter.
    stacked_specs = [
        P(tuple(axis for axis in axes if axis not in leaf.param_axes) or None, *leaf.param_spec)
        for leaf in layout.leaves
    ]

    def on_device(trained: Arrays, batch: PyTree, arrays: Any, scale: jax.Array) -> Any:
        arrays |= {n: Sharded.of(x, rest_specs[n]) for n, x in arrays.items() if any(cuts[n])}
        merged = jax.tree.unflatten(structure, [arrays.get(n, x) for n, x in enumerate(leaves)])
        outputs, accumulators = accumulate(trained, batch, merged, scale)
        return outputs, jax.tree.map(lambda x: x[None], accumulators)

    def reshard(manual: P, x: jax.Array) -> jax.Array:
        """Shards `x` over the data axes as `manual` says. They must come first in a dimension."""
        others = restrict(jax.typeof(x).sharding.spec, set(mesh.axis_names) - set(axes))
        first = [*manual, *[None] * (len(others) - len(manual))]
        spec = P(*(as_axes(a) + as_axes(b) for a, b in zip(first, others, strict=True)))
        return jax.reshard(x, NamedSharding(mesh, restrict(spec, mesh.explicit_axes)))

    @jax.jit
    def on_all_devices(*inputs: Any) -> Any:
        return jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=in_specs,
            out_specs=(P(), [restrict(spec, axes) for spec in stacked_specs]),
            axis_names=set(axes),
            check_vma=False,
        )(*(jax.tree.map(reshard, in_specs, inputs) if mesh.explicit_axes else inputs))

    def reduce_stacked(stacked: list[Gradient]) -> list[Gradient]:
        return reduce(jax.tree.map(lambda x: x[0], stacked))

    try:
        outputs, stacked = on_all_devices(trained, batch, arrays, scale)
    except (ValueError, NotImplementedError) as error:
        error.add_note(
            _CONSTRAINT_NOTE if "with_sharding_constraint" in str(error) else _CLOSURE_NOTE
        )
        raise
    return outputs, layout.per_device(reduce_stacked, (stacked_specs,), layout.state_specs)(stacked)


def _find_specs(
    tree: PyTree, given: Mapping[KeyPath, Any], mesh: Mesh | AbstractMesh, axes: Axes
) -> list[P]:
    """Returns the spec of each leaf of `tree`. Only arrays of numbers stay sharded."""
    specs, unknown = [], 0
    for path, x in trees.by_path(tree, lambda _: False).items():
        if not hasattr(x, "dtype") or not jnp.issubdtype(x.dtype, jnp.number) or not x.size:
            spec = P()
        elif path in given and not mesh.are_all_axes_explicit:
            spec = _checked_spec(given[path], x, mesh, path)
        else:
            spec = getattr(named_sharding(x), "spec", P())
            unknown += x.size if isinstance(x, jax.core.Tracer) else 0
        specs.append(spec)
    if unknown >= LARGE and set(axes) & set(mesh.auto_axes):
        warnings.warn(
            "On Auto axes jit hides how frozen weights and further arguments are sharded, so each "
            f"device gets all of their {unknown:,} elements. Pass arg_specs, a tuple with each "
            "argument's PartitionSpecs, or arg_specs=P() if they are replicated. Frozen weights "
            "among the parameters need entries in param_specs.",
            GatheredWeightsWarning,
            stacklevel=4,
        )
    return specs


def _checked_spec(given: Any, x: jax.Array, mesh: Mesh | AbstractMesh, path: KeyPath) -> P:
    spec = P() if given is None else getattr(given, "spec", given)
    try:
        NamedSharding(mesh, spec).check_compatible_aval(x.shape)
        NamedSharding(mesh, spec).shard_shape(x.shape)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The spec for {trees.name(path)} is {spec!r}, which cannot shard the shape {x.shape} "
            f"on the mesh {dict(mesh.shape)}. Give the PartitionSpec that the array has."
        ) from error
    return spec
