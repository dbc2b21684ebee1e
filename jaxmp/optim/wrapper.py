"""Master weights, ZeRO, clipping and loss scaling around any Optax optimizer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from jaxmp.optim import chains, clipping, shards, skipping
from jaxmp.optim.arguments import Inputs
from jaxmp.optim.base import MixedPrecisionOptimizer, Optimizer, Options, Outputs, state_tree
from jaxmp.optim.clipping import ClipResult, ClipSettings
from jaxmp.optim.elementwise import require_elementwise
from jaxmp.optim.layout import AxisNames, Layout
from jaxmp.optim.loss_scale import LossScaleOption, read_option
from jaxmp.optim.master import MasterMode, StoredMaster, add, read
from jaxmp.optim.state import MasterWeightsState, find_states
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.remainder import Gradient, widen


def with_master_weights(
    inner: optax.GradientTransformation,
    *,
    master: MasterMode = "auto",
    shard_axis: AxisNames = None,
    param_specs: PyTree = None,
    clip_norm: jax.typing.ArrayLike | None = None,
    skip_nonfinite: bool = False,
    loss_scale: LossScaleOption = None,
    check_params: bool = False,
) -> Optimizer:
    """Returns an optimizer that runs `inner` in fp32, whatever the parameters' dtype.

    With `w` the fp32 master weights and `g` the unscaled and clipped fp32 gradients, a step is

        updates, inner_state = inner.update(g, inner_state, w)
        w += updates

    and the new parameters are `w`, rounded to their dtypes.

    >>> from jaxmp import master_params
    >>> tx = with_master_weights(optax.sgd(1e-4))
    >>> params = jnp.ones(1, jnp.bfloat16)
    >>> params, state = tx.step(jnp.ones(1), tx.init(params), params)
    >>> print(params, master_params(params, state))
    [1] [0.9999]

    Args:
        inner: This is any Optax transformation or chain. A loss scale belongs on the wrapper, and
            not on a jaxmp optimizer within `inner`.
        shard_axis: The master weights are sharded over it (ZeRO-1), and so is each array of
            `inner`'s state that mirrors a parameter.
        master, param_specs, clip_norm, skip_nonfinite, loss_scale, check_params: These mean what
            they do in `jaxmp.adamw`.

    Returns:
        An Optax transformation with `init`, `update` and `step`, and a `MasterWeightsState`.
    """
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"with_master_weights needs an Optax transformation, such as optax.lion(1e-4), "
            f"not {inner!r}."
        )
    scale = read_option(loss_scale)
    return _MasterWeights(
        Options(master, shard_axis, param_specs, clip_norm, skip_nonfinite, scale, check_params),
        optax.with_extra_args_support(inner),
    ).as_optax()


@dataclasses.dataclass(eq=False)
class _MasterWeights(MixedPrecisionOptimizer[MasterWeightsState]):
    options: Options
    inner: optax.GradientTransformationExtraArgs
    state_type = MasterWeightsState

    def _init_fields(
        self, tree: PyTree, params: dict[KeyPath, jax.Array], layout: Layout
    ) -> dict[str, Any]:
        def fp32_shards(bucket: slice, params: list[jax.Array]) -> tuple[list[jax.Array]]:
            local = map(shards.take, params, layout.leaves[bucket])
            return ([shard.astype(jnp.float32) for shard in local],)

        to_weights = layout.per_bucket(fp32_shards, (layout.param_specs,), (layout.state_specs,))
        weights = state_tree(tree, list(params), *to_weights(list(params.values())))
        inner_state = self.inner.init(weights)
        if any(state.loss_scale for state in find_states(inner_state)):
            raise ValueError(
                "The optimizer inside with_master_weights has a loss_scale, but the wrapper has to "
                "unscale the gradients before it passes them on. Move it to the wrapper: "
                "with_master_weights(inner, loss_scale=...)."
            )
        return {"inner_state": _shard_like_weights(inner_state, weights, layout)}

    def _placeholder_fields(self, placeholder: PyTree) -> dict[str, Any]:
        return {"inner_state": self.inner.init(placeholder)}

    def _step(
        self, inputs: Inputs, state: MasterWeightsState, as_updates: bool, extra_args: Any
    ) -> Outputs:
        layout, may_skip = inputs.layout, self.options.may_skip
        weights, grads, clip = _read_shards(
            layout,
            may_skip,
            inputs.may_be_stale,
            inputs.params,
            inputs.masters,
            inputs.grads,
            inputs.clip_settings,
        )
        as_tree = functools.partial(state_tree, inputs.tree, inputs.paths)
        arrays = {k: v for k, v in extra_args.items() if not callable(v)}
        functions = tuple((k, v) for k, v in extra_args.items() if callable(v))
        changes, inner_state = self._update_inner(
            layout, functions, as_tree(grads), state.inner_state, as_tree(weights), arrays
        )
        old, skip = state.inner_state, clip.found_inf
        if find_states(old):  # If a jaxmp optimizer inside skips the step, so does the wrapper.
            options = chains.find_options(self.inner, as_tree(weights))
            if options.may_skip:
                undone, inner_state = skipping.undo_if_needed(
                    old, inner_state, clip.grad_norm, options
                )
                clip = clip._replace(found_inf=skip | undone)
        if may_skip:
            inner_state = clipping.unless_skipped(skip, old, inner_state)
        deltas = list(map(trees.by_path(changes).get, inputs.paths))
        params, masters = _write_shards(
            layout, as_updates, inputs.params, inputs.masters, weights, deltas, clip.found_inf
        )
        return Outputs(params, masters, clip, {"inner_state": inner_state}, other_inputs=deltas)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def _update_inner(
        self, layout: Layout, functions: tuple[tuple[str, Callable[..., Any]], ...], *args: Any
    ) -> tuple[PyTree, PyTree]:
        """Calls `inner.update`. The extra arguments that are `functions` must be static."""

        def update(grads: PyTree, state: PyTree, weights: PyTree, arrays: Any) -> Any:
            return self.inner.update(grads, state, weights, **arrays, **dict(functions))

        _, state, weights, _ = args
        mesh = layout.mesh
        shard_shapes = {
            weight.shape
            for weight, leaf in zip(jax.tree.leaves(weights), layout.leaves, strict=True)
            if set(leaf.state_axes) & set(mesh.manual_axes)
        }
        if shard_shapes:
            require_elementwise(jax.make_jaxpr(update)(*args).jaxpr, shard_shapes)
        if mesh.explicit_axes:
            # Optax's optimizers give their matmuls no output shardings, so XLA must choose.
            specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (weights, state))
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return jax.sharding.auto_axes(update, out_sharding=specs)(*args)
        changes, state = update(*args)
        return changes, _shard_like_weights(state, weights, layout)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _read_shards(
    layout: Layout,
    may_skip: bool,
    may_be_stale: bool,
    params: list[jax.Array],
    masters: list[StoredMaster],
    grads: list[Gradient],
    settings: ClipSettings,
) -> Any:
    """Returns the fp32 weights, the unscaled and clipped fp32 gradients, and the `ClipResult`."""

    def on_device(
        bucket: slice,
        params: list[jax.Array],
        masters: list[StoredMaster],
        grads: list[Gradient],
        settings: ClipSettings,
        clip: ClipResult | None,
    ) -> Any:
        layouts = layout.leaves[bucket]
        grads = list(map(shards.gradient_shard, grads, params, layouts))
        clip = clip or clipping.unscale_and_clip(grads, layouts, settings, may_skip)
        pairs = zip(map(shards.take, params, layouts), masters, strict=True)
        weights = [read((shard, *stored), may_be_stale) for shard, stored in pairs]
        return weights, [widen(grad) * clip.grad_scale for grad in grads], clip

    clip = clipping.across_buckets(layout, params, grads, settings, may_skip)
    specs = layout.state_specs
    in_specs = (layout.param_specs, specs, specs, P(), P())
    read_all = layout.per_bucket(on_device, in_specs, (specs, specs, P()))
    return read_all(params, masters, grads, settings, clip)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _write_shards(layout: Layout, as_updates: bool, *args: Any) -> Any:
    """Adds the deltas, and returns the `params` and `masters` of `Outputs`."""

    def on_device(
        bucket: slice,
        params: list[jax.Array],
        masters: list[StoredMaster],
        weights: list[jax.Array],
        deltas: list[jax.Array],
        skip: jax.Array,
    ) -> Any:
        new_params, new_masters = [], []
        for i, leaf in enumerate(layout.leaves[bucket]):
            old = (shards.take(params[i], leaf), *masters[i])
            delta = deltas[i].astype(jnp.float32)
            param, remainder, master = add(weights[i], delta, old, skip, as_updates)
            new_params.append(shards.gather(param, leaf))
            new_masters.append((remainder, master))
        return new_params, new_masters

    specs = layout.state_specs
    in_specs = (layout.param_specs, specs, specs, specs, P())
    return layout.per_bucket(on_device, in_specs, (layout.param_specs, specs))(*args)


def _shard_like_weights(state: PyTree, weights: PyTree, layout: Layout) -> PyTree:
    """Shards each array of `state` like the weight that has its shape and the end of its path."""
    if not layout.mapped_axes:
        return state
    shapes = {path: weight.shape for path, weight in trees.by_path(weights).items()}
    specs = dict(zip(shapes, layout.state_specs, strict=True))
    leaves = trees.by_path(state)
    for path, leaf in leaves.items():
        suffixes = (path[n:] for n in range(len(path) + 1))
        mirrored = [suffix for suffix in suffixes if shapes.get(suffix) == jnp.shape(leaf)]
        if mirrored or jnp.ndim(leaf) == 0:
            leaves[path] = layout.reshard(specs[mirrored[0]] if mirrored else P(), leaf)
    return trees.rebuild(state, leaves)
