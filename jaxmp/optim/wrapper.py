"""Master weights and sharded state for any Optax optimizer."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from jaxmp.optim import chains, clipping, shards, skipping, updates
from jaxmp.optim.arguments import Inputs
from jaxmp.optim.base import Optimizer, Options, Outputs, Stepper, state_tree
from jaxmp.optim.elementwise import require_elementwise
from jaxmp.optim.layout import AxisNames, Layout
from jaxmp.optim.loss_scale import LossScaleOption, read_option
from jaxmp.optim.master import MasterMode, Stored
from jaxmp.optim.state import MasterWeightsState, find_states
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.adam import read_master, write_master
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
    """Runs `inner` on fp32 master weights and fp32 gradients, whatever the parameters' dtype.

    `inner` is any Optax transformation, in any order. The options are those of `jaxmp.adamw`.
    A loss scale belongs here, and not on a jaxmp optimizer within `inner`.
    With `shard_axis`, the masters are sharded, and so is each array of `inner`'s state that
    mirrors a parameter. The result has `init`, `update` and `step`, as that of `jaxmp.adamw`
    has, and its state is a `MasterWeightsState`.

    >>> from jaxmp import master_params
    >>> tx = with_master_weights(optax.sgd(1e-4))
    >>> params = jnp.ones(1, jnp.bfloat16)
    >>> params, state = tx.step(jnp.ones(1), tx.init(params), params)
    >>> print(params, master_params(params, state))
    [1] [0.9999]
    """
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(
            f"with_master_weights needs an Optax transformation, such as optax.lion(1e-4), "
            f"not {inner!r}."
        )
    scale = read_option(loss_scale)
    stepper = _MasterWeights(
        Options(master, shard_axis, param_specs, clip_norm, skip_nonfinite, scale, check_params),
        optax.with_extra_args_support(inner),
    )
    return Optimizer(stepper.init, stepper.update)


@dataclasses.dataclass(eq=False)
class _MasterWeights(Stepper[MasterWeightsState]):
    options: Options
    inner: optax.GradientTransformationExtraArgs
    state_type = MasterWeightsState

    def _init_fields(
        self, tree: PyTree, params: dict[KeyPath, jax.Array], layout: Layout
    ) -> dict[str, Any]:
        def widen_shards(group: slice, params: list[jax.Array]) -> tuple[list[jax.Array]]:
            parts = map(shards.take, params, layout.leaves[group])
            return ([part.astype(jnp.float32) for part in parts],)

        to_weights = layout.per_group(widen_shards, (layout.param_specs,), (layout.state_specs,))
        weights = state_tree(tree, list(params), *to_weights(list(params.values())))
        inner_state = self.inner.init(weights)
        if any(state.loss_scale for state in find_states(inner_state)):
            raise ValueError(
                "The optimizer inside with_master_weights has a loss_scale, but the wrapper has to "
                "unscale the gradients before it passes them on. Move it to the wrapper: "
                "with_master_weights(inner, loss_scale=...)."
            )
        return {"inner_state": _place_mirrors(inner_state, weights, layout)}

    def _step(
        self,
        inputs: Inputs,
        state: MasterWeightsState,
        as_updates: bool,
        extra_args: dict[str, Any],
    ) -> Outputs:
        layout, may_skip = inputs.layout, self.options.may_skip
        weights, grads, verdict = _read_shards(
            layout, may_skip, inputs.params, inputs.stored, inputs.grads, inputs.limits
        )
        as_tree = functools.partial(state_tree, inputs.tree, inputs.paths)
        arrays = {k: v for k, v in extra_args.items() if not callable(v)}
        functions = tuple((k, v) for k, v in extra_args.items() if callable(v))
        changes, inner_state = self._update_inner(
            layout, functions, as_tree(grads), state.inner_state, as_tree(weights), arrays
        )
        old, skip = state.inner_state, verdict.skip
        if find_states(old):
            members = chains.find_members(self.inner, as_tree(weights))
            if members.may_skip:
                inner_skip = skipping.must_skip(old, inner_state, verdict.grad_norm)
                inner_state = skipping.undo_if(
                    inner_skip, old, inner_state, verdict.grad_norm, members
                )
                verdict = verdict._replace(skip=skip | inner_skip)
        if may_skip:
            inner_state = clipping.unless_skipped(skip, old, inner_state)
        deltas = list(map(trees.by_path(changes).get, inputs.paths))
        params, stored = _write_shards(
            layout, as_updates, inputs.params, inputs.stored, weights, deltas, verdict.skip
        )
        return Outputs(params, stored, verdict, {"inner_state": inner_state}, sources=deltas)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def _update_inner(
        self, layout: Layout, functions: tuple[tuple[str, Callable[..., Any]], ...], *args: Any
    ) -> tuple[PyTree, PyTree]:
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
            # Optax's optimizers give their products no output shardings, so XLA must choose.
            specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (weights, state))
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return jax.sharding.auto_axes(update, out_sharding=specs)(*args)
        changes, state = update(*args)
        return changes, _place_mirrors(state, weights, layout)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _read_shards(
    layout: Layout,
    may_skip: bool,
    params: list[jax.Array],
    stored: list[Stored],
    grads: list[Gradient],
    limits: clipping.Limits,
) -> Any:
    """The fp32 weights, the unscaled and clipped fp32 gradients, and the verdict."""

    def on_device(
        group: slice,
        params: list[jax.Array],
        stored: list[Stored],
        grads: list[Gradient],
        limits: clipping.Limits,
        verdict: clipping.Verdict | None,
    ) -> Any:
        places = layout.leaves[group]
        grads = list(map(shards.gradient_shard, grads, params, places))
        verdict = verdict or clipping.judge(grads, places, limits, may_skip)
        parts = map(shards.take, params, places)
        weights = [read_master(part, *pair) for part, pair in zip(parts, stored, strict=True)]
        return weights, [widen(grad) * verdict.grad_scale for grad in grads], verdict

    specs, verdict = (
        layout.state_specs,
        clipping.judge_ahead(layout, params, grads, limits, may_skip),
    )
    in_specs = (layout.param_specs, specs, specs, P(), P())
    read = layout.per_group(on_device, in_specs, (specs, specs, P()))
    return read(params, stored, grads, limits, verdict)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _write_shards(layout: Layout, as_updates: bool, *args: Any) -> Any:
    """The new parameters, as `Outputs` holds them, and their remainders and masters."""

    def on_device(
        group: slice,
        params: list[jax.Array],
        stored: list[Stored],
        weights: list[jax.Array],
        deltas: list[jax.Array],
        skip: jax.Array,
    ) -> Any:
        new_params, new_stored = [], []
        for i, place in enumerate(layout.leaves[group]):
            old = (shards.take(params[i], place), *stored[i])
            delta = jnp.where(skip, jnp.float32(-0.0), deltas[i].astype(jnp.float32))
            new = write_master(weights[i] + delta, *old)
            param, remainder, master = clipping.unless_skipped(skip, old, new)
            if as_updates and param.dtype == jnp.float32:
                param = delta
            if as_updates and remainder is not None:
                remainder = updates.reachable_remainder(old[0], param, remainder)
            new_params.append(shards.gather(param, place))
            new_stored.append((remainder, master))
        return new_params, new_stored

    specs = layout.state_specs
    in_specs = (layout.param_specs, specs, specs, specs, P())
    return layout.per_group(on_device, in_specs, (layout.param_specs, specs))(*args)


def _place_mirrors(state: PyTree, weights: PyTree, layout: Layout) -> PyTree:
    """Shards each array of `state` that has a weight's shape, and whose path ends as that one's."""
    if not layout.open_axes:
        return state
    shapes = {path: weight.shape for path, weight in trees.by_path(weights).items()}
    homes = dict(zip(shapes, layout.state_specs, strict=True))
    leaves = trees.by_path(state)
    for path, leaf in leaves.items():
        endings = [
            path[n:] for n in range(len(path) + 1) if shapes.get(path[n:]) == jnp.shape(leaf)
        ]
        if endings or jnp.ndim(leaf) == 0:
            leaves[path] = layout.place(homes[endings[0]] if endings else P(), leaf)
    return trees.rebuild(state, leaves)
