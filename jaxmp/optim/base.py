"""What `adamw` and `with_master_weights` share: checks, layout, counters and Optax's contract."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

from jaxmp.mesh import tracks_variance
from jaxmp.optim import (
    arguments,
    chains,
    derivatives,
    loss_scale,
    master,
    provenance,
    shards,
    updates,
)
from jaxmp.optim import layout as layouts
from jaxmp.optim.arguments import Inputs
from jaxmp.optim.clipping import Limits, Verdict
from jaxmp.optim.hyperparams import check_number
from jaxmp.optim.layout import Layout
from jaxmp.optim.state import AdamState, MasterWeightsState
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree


class Optimizer(optax.GradientTransformationExtraArgs):
    """An Optax transformation that can also take its step in place."""

    def step(
        self, grads: PyTree, state: Any, params: PyTree, **extra_args: Any
    ) -> tuple[PyTree, Any]:
        """Returns the new parameters and state: `update` and `optax.apply_updates` in one pass."""
        # Optax unpacks transformations as pairs, so there is no room for a third field.
        return self.update.__self__.advance(grads, state, params, False, extra_args)


def for_stacked(
    tx: optax.GradientTransformation,
    params: PyTree,
    joined: PyTree,
    homes: Mapping[KeyPath, KeyPath],
) -> Optimizer | None:
    """`tx` for the tree `joined`, in which `homes` has joined several of `params` into one array.

    None if that could change a result, as it can for any optimizer that we cannot see into.
    """
    if not isinstance(tx, Optimizer):
        return None
    stepper = tx.update.__self__.for_stacked(params, joined, homes)
    return stepper and Optimizer(stepper.init, stepper.update)


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments that `adamw` and `with_master_weights` have in common."""

    master: master.MasterMode
    shard_axis: layouts.AxisNames
    param_specs: PyTree
    clip_norm: jax.typing.ArrayLike | None
    skip_nonfinite: bool
    loss_scale: loss_scale.LossScale
    check_params: bool

    def __post_init__(self) -> None:
        master.check_mode(self.master)
        if self.clip_norm is not None:
            check_number("clip_norm", self.clip_norm, positive=True)

    @property
    def may_skip(self) -> bool:
        return self.skip_nonfinite or self.loss_scale is not None


class Outputs(NamedTuple):
    params: list[jax.Array]
    """New parameters. When updates are wanted, an fp32 leaf holds its change."""
    stored: list[master.Stored]
    verdict: Verdict
    fields: dict[str, Any]
    """The state's fields that are the subclass's own."""
    sources: PyTree
    """What the new parameters were computed from beside the `Inputs`, such as a learning rate."""


class Stepper[S: (AdamState, MasterWeightsState)](abc.ABC):
    options: Options
    state_type: type[S]

    @abc.abstractmethod
    def _init_fields(
        self, tree: PyTree, params: dict[KeyPath, jax.Array], layout: Layout
    ) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _step(
        self, inputs: Inputs, state: S, as_updates: bool, extra_args: dict[str, Any]
    ) -> Outputs: ...

    def for_stacked(
        self, tree: PyTree, joined: PyTree, homes: Mapping[KeyPath, KeyPath]
    ) -> Self | None:
        return None

    def init(self, tree: PyTree) -> S:
        chains.report_options(self.options.may_skip, self.options.loss_scale)
        params = arguments.trainable(tree)
        forms = self._master_forms(params)
        layout = self._plan(tree, params)
        layout.warn_of_replicated(params, self.options.shard_axis)

        def allocate(group: slice, params: list[jax.Array], scale: Any) -> tuple[Any, Any]:
            parts = map(shards.take, params, layout.leaves[group])
            counters = {
                "count": jnp.zeros((), jnp.int32),
                "skipped": jnp.zeros((), jnp.int32),
                "grad_norm": jnp.zeros((), jnp.float32),
                "loss_scale": scale,
            }
            return list(map(master.initial, parts, forms[group])), counters

        setting = self.options.loss_scale
        stored, counters = layout.per_group(
            allocate, (layout.param_specs, P()), (layout.state_specs, P())
        )(list(params.values()), None if setting is None else loss_scale.initial_state(setting))
        if layout.open_axes and isinstance(first := next(iter(params.values())), jax.core.Tracer):
            # jit drops arguments that it does not use, and with them the mesh's devices.
            counters["grad_norm"] += jnp.where(False, first.astype(jnp.float32).sum(), 0)
        return self.state_type(
            **counters,
            **_stored_fields(tree, list(params), stored),
            **self._init_fields(tree, params, layout),
            checksum=self._checksum(list(params.values()), stored, layout),
        )

    def update(
        self, grads: PyTree, state: S, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, S]:
        return self.advance(grads, state, params, True, extra_args)

    def advance(
        self, grads: PyTree, state: S, tree: PyTree, as_updates: bool, extra_args: dict[str, Any]
    ) -> tuple[PyTree, S]:
        state = trees.bare(state)
        caller = chains.current_caller()
        inputs = self._read(grads, state, tree, dict(caller.specs) or None)
        if caller.specs:
            inputs = inputs._replace(limits=inputs.limits._replace(loss_scale=None))
        if as_updates and not caller.is_train_step:
            inputs = inputs._replace(stored=_follow_params(inputs))
        # An optimizer nested in this one has this one as its caller.
        with chains.called_by(chains.Caller()):
            outputs = self._step(inputs, state, as_updates, extra_args)
        if not caller.is_train_step:
            derivatives.refuse_if_lost(inputs, outputs.sources)
        results, new_params = list(outputs.params), list(outputs.params)
        for i, old in enumerate(inputs.params):
            if as_updates and old.dtype != jnp.float32:
                results[i] = updates.as_update(old, results[i])
                if self.options.check_params:
                    new_params[i] = updates.applied(old, results[i])
        checksum = self._checksum(new_params, inputs.stored, inputs.layout)
        if checksum is not None and state.checksum is not None:
            found = self._checksum(inputs.params, inputs.stored, inputs.layout)
            checksum += updates.require_match(found, state.checksum)  # type: ignore[arg-type]
        skip, scale = outputs.verdict.skip, state.loss_scale
        new_state = self.state_type(
            count=jnp.where(skip, state.count, optax.safe_increment(state.count)),
            skipped=state.skipped + skip.astype(jnp.int32),
            grad_norm=outputs.verdict.grad_norm,
            loss_scale=scale and loss_scale.next_state(self.options.loss_scale, scale, skip),
            checksum=checksum,
            **_stored_fields(tree, inputs.paths, outputs.stored),
            **outputs.fields,
        )
        leaves = dict(zip(inputs.paths, results, strict=True))
        if caller.wants_labels:
            leaves = {path: provenance.label(x, path) for path, x in leaves.items()}
        for path, untrained in trees.by_path(tree).items():
            if path not in leaves:
                leaves[path] = updates.no_change(untrained) if as_updates else untrained
        return trees.rebuild(tree, leaves), new_state

    def _master_forms(self, params: dict[KeyPath, jax.Array]) -> list[master.MasterMode]:
        mode = "none" if chains.current_caller().keeps_masters else self.options.master
        return master.choose_forms(params, mode)

    def _plan(
        self, tree: PyTree, params: dict[KeyPath, jax.Array], specs: dict[KeyPath, P] | None = None
    ) -> Layout:
        options = self.options
        if specs is None and options.param_specs is not None:
            specs = trees.per_leaf(options.param_specs, tree, params, "param_specs")
        layout = layouts.plan(params, options.shard_axis, specs)
        mesh, shard_axes = layout.mesh, layouts.as_axes(options.shard_axis)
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
        """Checks a step's arguments against each other."""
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
        inputs = Inputs(
            tree,
            list(params),
            layout,
            list(params.values()),
            arguments.read_gradients(grads, tree, params, layout),
            stored=[],
            limits=Limits(state.loss_scale and state.loss_scale.scale, self.options.clip_norm),
        )
        forms = self._master_forms(params)
        remainders, masters = (
            arguments.read_state(
                inputs, getattr(state, field), field, [dtype if f == form else None for f in forms]
            )
            for field, form, dtype in (
                ("remainder", "remainder", jnp.int16),
                ("master", "full", jnp.float32),
            )
        )
        return inputs._replace(stored=list(zip(remainders, masters, strict=True)))

    def _checksum(
        self, params: list[jax.Array], stored: list[master.Stored], layout: Layout
    ) -> jax.Array | None:
        if not self.options.check_params:
            return None
        with_master = [i for i, pair in enumerate(stored) if jax.tree.leaves(pair)]
        return updates.checksum(
            [params[i] for i in with_master], [layout.leaves[i].param_axes for i in with_master]
        )


def _follow_params(inputs: Inputs) -> list[master.Stored]:
    """Returns `inputs.stored` with each fp32 copy reset where its parameter has been changed."""
    if all(full is None for _, full in inputs.stored):
        return inputs.stored
    layout = inputs.layout

    def on_device(group: slice, params: list[jax.Array], stored: list[master.Stored]) -> Any:
        parts = map(shards.take, params, layout.leaves[group])
        return (list(map(master.follow_param, parts, stored)),)

    specs = layout.state_specs
    follow = layout.per_group(on_device, (layout.param_specs, specs), (specs,))
    return follow(inputs.params, inputs.stored)[0]


def _stored_fields(
    tree: PyTree, paths: list[KeyPath], stored: list[master.Stored]
) -> dict[str, Any]:
    return {
        "remainder": state_tree(tree, paths, [remainder for remainder, _ in stored]),
        "master": state_tree(tree, paths, [full for _, full in stored]),
    }


def state_tree(tree: PyTree, paths: list[KeyPath], arrays: list[Any]) -> PyTree:
    """Bare arrays in the shape of `tree`: nnx.Optimizer would re-shard ones that are variables."""
    return trees.rebuild(trees.bare(tree), dict(zip(paths, arrays, strict=True)))
