"""All of jaxmp's optimizers share this step, like Megatron's `MixedPrecisionOptimizer`.

A step checks its arguments and plans their ZeRO layout (`arguments`, `layout`). A subclass then
unscales and clips the gradients (`clipping`) and updates each device's shard of the fp32 master
weights (`master`). Last, this file advances the counters and the loss scale, and returns either the
new parameters, for `tx.step`, or their changes, for Optax's `tx.update` (`updates`).
"""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from jaxmp.mesh import tracks_variance
from jaxmp.optim import arguments, chains, loss_scale, master, provenance, shards, updates
from jaxmp.optim.arguments import Inputs
from jaxmp.optim.clipping import ClipResult, ClipSettings
from jaxmp.optim.conditional_wrappers import check_branches
from jaxmp.optim.derivatives import forbid_differentiation
from jaxmp.optim.hyperparams import check_number
from jaxmp.optim.layout import AxisNames, Layout, as_axes, plan
from jaxmp.optim.state import AdamState, MasterWeightsState
from jaxmp.optim.tree_map_params import prepare_if_placeholder
from jaxmp.utils import trees
from jaxmp.utils.ranges import POSITIVE
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels.updates import applied, as_update


class Optimizer(optax.GradientTransformationExtraArgs):
    """This Optax transformation has a fused `step`, besides `init` and `update`."""

    def step(
        self, grads: PyTree, state: Any, params: PyTree, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        """Returns the new parameters and state: `update` and `optax.apply_updates` in one pass.

        It works in place under a `jax.jit` that donates `state` and `params`.
        """
        return unwrap(self).take_step(grads, state, params, extra_args, as_updates=False)


@dataclasses.dataclass(frozen=True)
class _Update:
    """Serves as an `Optimizer`'s `update` function, and holds the implementation for `step`.

    Optax unpacks and rebuilds a transformation as a pair, so there can be no third field.
    """

    implementation: "MixedPrecisionOptimizer[Any]"
    __name__ = "update"

    def __call__(
        self, grads: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        results = self.implementation.take_step(grads, state, params, extra_args, as_updates=True)
        if not chains.caller.value.is_train_step:  # That caller adapts the gradients itself.
            check_branches()
        return results


def unwrap(tx: Optimizer) -> "MixedPrecisionOptimizer[Any]":
    if not isinstance(tx.update, _Update):
        raise TypeError(
            "This optimizer's update function was replaced, and step would bypass it. Wrap the "
            "pair in optax.GradientTransformationExtraArgs, and use optax.apply_updates."
        )
    return tx.update.implementation


@dataclasses.dataclass(frozen=True)
class Options:
    """Holds the arguments that `adamw`, `muon` and `with_master_weights` have in common."""

    master: master.MasterMode
    shard_axis: AxisNames
    param_specs: PyTree
    clip_norm: jax.typing.ArrayLike | None
    skip_nonfinite: bool
    loss_scale: loss_scale.LossScale
    check_params: bool

    def __post_init__(self) -> None:
        if (mode := self.master) not in ("auto", "remainder", "full", "none"):
            raise ValueError(f'Unknown master {mode!r}. Use "auto", "remainder", "full" or "none".')
        if self.clip_norm is not None:
            check_number("clip_norm", self.clip_norm, POSITIVE)

    @property
    def may_skip(self) -> bool:
        return self.skip_nonfinite or self.loss_scale is not None


class Outputs(NamedTuple):
    """Holds a subclass's results in the order of its `Inputs`, and its own state `fields`.

    With `as_updates`, an fp32 leaf of `params` is the parameter's change. `other_inputs` are what
    the parameters depend on besides the `Inputs`, such as a learning rate.
    """

    params: list[jax.Array]
    masters: list[master.StoredMaster]
    clip: ClipResult
    fields: dict[str, Any]
    other_inputs: PyTree


class MixedPrecisionOptimizer[S: (AdamState, MasterWeightsState)](abc.ABC):
    """Implements an `Optimizer`. A subclass adds the update rule and its state."""

    options: Options
    state_type: type[S]

    @abc.abstractmethod
    def _init_fields(
        self, tree: PyTree, params: dict[KeyPath, jax.Array], layout: Layout
    ) -> dict[str, Any]:
        """Returns the subclass's state fields for `params`, the trainable leaves of `tree`."""

    @abc.abstractmethod
    def _placeholder_fields(self, placeholder: PyTree) -> dict[str, Any]:
        """Returns those fields with `placeholder` for each tree that mirrors the parameters."""

    @abc.abstractmethod
    def _step(
        self, inputs: Inputs, state: S, as_updates: bool, extra_args: dict[str, Any]
    ) -> Outputs:
        """Unscales and clips the gradients, and applies the update rule unless it finds an inf."""

    def as_optax(self) -> Optimizer:
        return Optimizer(self.init, _Update(self))

    def for_stacked(
        self, tree: PyTree, stacked_paths: Mapping[KeyPath, KeyPath]
    ) -> Optimizer | None:
        """Returns this optimizer for stacks and padded shards, or None if results could change.

        `stacked_paths` maps each block's parameter in `tree` to the array that holds it.
        """
        return None

    def init(self, tree: PyTree) -> S:
        chains.report_options(self.options.may_skip, self.options.loss_scale)
        setting = self.options.loss_scale
        scale = None if setting is None else loss_scale.initial_state(setting)
        if prepare_if_placeholder(tree):
            checksum = 0 if self.options.check_params else None
            fields = {"remainder": tree, "master": tree, "checksum": checksum}
            return self.state_type(**_counters(scale), **fields, **self._placeholder_fields(tree))
        params = arguments.trainable(tree)
        modes = self._master_modes(params)
        layout = self._plan(tree, params)
        layout.warn_of_replicated(params, self.options.shard_axis)

        def allocate(bucket: slice, params: list[jax.Array], scale: Any) -> tuple[Any, Any]:
            local = map(shards.take, params, layout.leaves[bucket])
            return list(map(master.initial, local, modes[bucket])), _counters(scale)

        masters, counters = layout.per_bucket(
            allocate, (layout.param_specs, P()), (layout.state_specs, P())
        )(list(params.values()), scale)
        if layout.mapped_axes and isinstance(first := next(iter(params.values())), jax.core.Tracer):
            # jit drops unused arguments, and with them the mesh's devices, so use one of them.
            counters["grad_norm"] += jnp.where(False, first.astype(jnp.float32).sum(), 0)
        return self.state_type(
            **counters,
            **_master_fields(tree, list(params), masters),
            **self._init_fields(tree, params, layout),
            checksum=self._checksum(list(params.values()), masters, layout),
        )

    def take_step(
        self, grads: PyTree, state: S, tree: PyTree, extra_args: dict[str, Any], *, as_updates: bool
    ) -> tuple[PyTree, S]:
        """Returns the new parameters, or with `as_updates` their changes, and the new state."""
        state, caller = trees.bare(state), chains.caller.value
        inputs = self._read(grads, state, tree, dict(caller.specs) or None)
        if caller.specs:  # Such a caller has unscaled the gradients already.
            inputs = inputs._replace(clip_settings=ClipSettings(None, self.options.clip_norm))
        inputs = inputs._replace(may_be_stale=as_updates and not caller.is_train_step)
        # What our caller has arranged does not hold for an optimizer nested in this one.
        with chains.caller(chains.CallContext()):
            outputs = self._step(inputs, state, as_updates, extra_args)
        if not caller.is_train_step:
            forbid_differentiation(inputs, outputs.other_inputs)

        results, new_params = list(outputs.params), list(outputs.params)
        for i, old in enumerate(inputs.params):
            if as_updates and old.dtype != jnp.float32:
                results[i] = as_update(old, results[i])
                if self.options.check_params:
                    new_params[i] = applied(old, results[i])
        checksum = self._checksum(new_params, inputs.masters, inputs.layout)
        if checksum is not None and state.checksum is not None:
            found = self._checksum(inputs.params, inputs.masters, inputs.layout)
            checksum += updates.require_match(found, state.checksum)  # type: ignore[arg-type]
        found_inf, scale = outputs.clip.found_inf, state.loss_scale
        new_state = self.state_type(
            count=jnp.where(found_inf, state.count, optax.safe_increment(state.count)),
            skipped=state.skipped + found_inf.astype(jnp.int32),
            grad_norm=outputs.clip.grad_norm,
            loss_scale=scale and loss_scale.next_state(self.options.loss_scale, scale, found_inf),
            checksum=checksum,
            **_master_fields(tree, inputs.paths, outputs.masters),
            **outputs.fields,
        )

        leaves = dict(zip(inputs.paths, results, strict=True))
        if caller.wants_labels:
            leaves = {path: provenance.label(x, path) for path, x in leaves.items()}
        for path, untrained in trees.by_path(tree).items():
            if path not in leaves:
                leaves[path] = updates.no_change(untrained) if as_updates else untrained
        return trees.rebuild(tree, leaves), new_state

    def _master_modes(self, params: dict[KeyPath, jax.Array]) -> list[master.MasterMode]:
        mode = "none" if chains.caller.value.keeps_masters else self.options.master
        return master.resolve_modes(params, mode)

    def _plan(
        self, tree: PyTree, params: dict[KeyPath, jax.Array], specs: dict[KeyPath, P] | None = None
    ) -> Layout:
        options = self.options
        if specs is None and options.param_specs is not None:
            specs = trees.per_leaf(options.param_specs, tree, params, "param_specs")
        layout = plan(params, options.shard_axis, specs)
        mesh, shard_axes = layout.mesh, as_axes(options.shard_axis)
        unknown = [a for a in mesh.manual_axes if mesh.shape[a] > 1 and a not in shard_axes]
        uses_norm = options.clip_norm is not None or options.may_skip
        if unknown and uses_norm and specs is None and not tracks_variance():
            raise ValueError(
                f"Under check_vma=False the global gradient norm cannot tell which parameters are "
                f"sharded over {unknown}. Pass param_specs (P() if none is), or use check_vma=True."
            )
        return layout

    def _read(
        self, grads: PyTree, state: S, tree: PyTree, specs: dict[KeyPath, P] | None
    ) -> Inputs:
        """Checks a step's arguments against each other, and flattens them."""
        if tree is None:
            raise ValueError("This optimizer needs the parameters: update(grads, state, params).")
        if not isinstance(state, self.state_type):
            raise TypeError(
                f"Expected the {self.state_type.__name__} that init returned, but got a "
                f"{type(state).__name__}. The order of the arguments is (grads, state, params)."
            )
        if (state.loss_scale is None) != (self.options.loss_scale is None):
            raise ValueError(
                "The state was made with another loss_scale setting. Use the same, or call init."
            )
        params = arguments.trainable(tree)
        layout = self._plan(tree, params, specs)
        grads = arguments.read_gradients(grads, tree, params, layout)
        settings = ClipSettings(state.loss_scale and state.loss_scale.scale, self.options.clip_norm)
        inputs = Inputs(tree, list(params), layout, list(params.values()), grads, [], settings)
        modes = self._master_modes(params)
        remainder_dtypes = [jnp.int16 if mode == "remainder" else None for mode in modes]
        copy_dtypes = [jnp.float32 if mode == "full" else None for mode in modes]
        remainders = arguments.read_state(inputs, state.remainder, "remainder", remainder_dtypes)
        copies = arguments.read_state(inputs, state.master, "master", copy_dtypes)
        return inputs._replace(masters=list(zip(remainders, copies, strict=True)))

    def _checksum(
        self, params: list[jax.Array], masters: list[master.StoredMaster], layout: Layout
    ) -> jax.Array | None:
        if not self.options.check_params:
            return None
        with_master = [i for i, pair in enumerate(masters) if jax.tree.leaves(pair)]
        return updates.checksum((layout.leaves[i].param_axes, params[i]) for i in with_master)


def _counters(scale: loss_scale.LossScaleState | None) -> dict[str, Any]:
    return {
        "count": jnp.zeros((), jnp.int32),
        "skipped": jnp.zeros((), jnp.int32),
        "grad_norm": jnp.zeros((), jnp.float32),
        "loss_scale": scale,
    }


def _master_fields(
    tree: PyTree, paths: list[KeyPath], masters: list[master.StoredMaster]
) -> dict[str, Any]:
    return {
        "remainder": state_tree(tree, paths, [remainder for remainder, _ in masters]),
        "master": state_tree(tree, paths, [full for _, full in masters]),
    }


def state_tree(tree: PyTree, paths: list[KeyPath], arrays: list[Any]) -> PyTree:
    """Returns `arrays` in the structure of `tree`, unwrapped: nnx.Optimizer reshards variables."""
    return trees.rebuild(trees.bare(tree), dict(zip(paths, arrays, strict=True)))
