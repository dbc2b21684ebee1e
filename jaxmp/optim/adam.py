"""AdamW as an Optax transformation: its arguments, its state, and each step's hyperparameters."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxmp.optim import moment_storage, shards, traced_clipping
from jaxmp.optim.adam_program import AdamProgram
from jaxmp.optim.arguments import Inputs
from jaxmp.optim.base import MixedPrecisionOptimizer, Optimizer, Options, Outputs, state_tree
from jaxmp.optim.hyperparams import at_step, check_mask, check_number, read_mask
from jaxmp.optim.layout import AxisNames, Layout
from jaxmp.optim.loss_scale import LossScaleOption, read_option
from jaxmp.optim.master import MasterMode
from jaxmp.optim.moment_storage import can_have_scales, has_scales, moment_dtype, moment_spec
from jaxmp.optim.state import AdamState
from jaxmp.utils import trees
from jaxmp.utils.ranges import NON_NEGATIVE, RATE
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import AdamLeaf, AdamRule, AdamScalars, Implementation
from jaxmp_kernels.backend import check_implementation
from jaxmp_kernels.scaled import BLOCK


@dataclasses.dataclass(frozen=True)
class ParamGroup:
    """Gives some parameters their own learning rate or weight decay, in `adamw(groups=[...])`.

    `mask` is True for the group's parameters. It is a tree of booleans, a prefix of one, or a
    function of the parameters that returns one. Groups must not overlap. `learning_rate` and
    `weight_decay` are numbers or schedules, and None keeps the optimizer's.
    """

    mask: Any
    learning_rate: optax.ScalarOrSchedule | None = None
    weight_decay: optax.ScalarOrSchedule | None = None

    def __post_init__(self) -> None:
        check_mask(self.mask, "A group's mask")


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    decoupled: bool = True,
    bias_correction: bool = True,
    groups: Sequence[ParamGroup] = (),
    master: MasterMode = "auto",
    shard_axis: AxisNames = None,
    param_specs: PyTree = None,
    clip_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    loss_scale: LossScaleOption = None,
    check_params: bool = False,
    implementation: Implementation = None,
) -> Optimizer:
    """Returns an AdamW optimizer that trains 16-bit parameters exactly as it trains fp32 ones.

    Each parameter is the rounded value of an fp32 master weight `w`. Step `t`, counted from 1,
    computes the following in fp32 (Loshchilov and Hutter, 2019):

        g  = grads / loss_scale
        g  = g * min(1, clip_norm / global_norm(g))
        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        w -= learning_rate * (mu / (1 - b1**t) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
                              + weight_decay * w)

    In your own loop over 16-bit parameters, nothing after it in an `optax.chain` may change its
    updates. For another order, wrap the chain in `with_master_weights`. `make_train_step` accepts
    any order.

    A step that is too small to move a bf16 parameter still moves its master weight:

    >>> from jaxmp import master_params
    >>> tx, params = adamw(1e-4, weight_decay=0.0), jnp.ones(1, jnp.bfloat16)
    >>> params, state = tx.step(jnp.ones(1), tx.init(params), params)
    >>> print(params, master_params(params, state))
    [1] [0.9999]

    Args:
        learning_rate, b1, b2, eps, eps_root, weight_decay, mask, nesterov: These mean what they
            do in `optax.adamw`.
        mu_dtype, nu_dtype: The moments are stored in float32 (the default), bfloat16, or float16
            or int8 with a scale per 32 elements. All but float32 are rounded stochastically.
            Scalars and vectors of under 4,096 elements use float32 in place of float16 and int8.
        decoupled: If False, the weight decay is added to the gradient, as L2 regularization.
        bias_correction: If False, the moments are not divided by `1 - b**t`.
        groups: Each `ParamGroup` has its own rate or decay. All share one norm and loss scale.
        master: "remainder" stores the low 16 bits of a bf16 parameter's master weight, "full"
            stores an fp32 copy, and "none" stores nothing. "auto" chooses "remainder" for bf16
            and "full" for fp16. An fp32 parameter is its own master weight.
        shard_axis: The state is sharded over this mesh axis, or these axes (ZeRO-1).
        param_specs: A mesh with Auto axes needs the parameters' PartitionSpecs, or a prefix tree.
        clip_norm: The gradients are clipped to this global norm.
        skip_nonfinite: If True, a step whose gradient norm is inf or NaN changes no weight,
            moment or step count.
        loss_scale: This is a number, "dynamic" or a `DynamicLossScale`, and it turns on
            `skip_nonfinite`. Multiply the loss by `stats(state).loss_scale`; the step unscales.
        check_params: If True, a step fails unless it gets the parameters that the last one made.
        implementation: This is "pallas" or "xla". None chooses the faster one that works here.

    Returns:
        An Optax transformation whose state is an `AdamState`. Besides `init` and `update` it has
        `step(grads, state, params) -> (params, state)`, which also applies the update.
    """
    check_number("b1", b1, RATE)
    check_number("b2", b2, RATE)
    check_number("eps", eps, NON_NEGATIVE)
    check_number("eps_root", eps_root, NON_NEGATIVE)
    decay_mask = True if mask is None else mask
    check_mask(decay_mask, "mask")
    if not isinstance(groups, Sequence) or not all(isinstance(g, ParamGroup) for g in groups):
        raise TypeError(f"groups must be a list of jaxmp.ParamGroup, not {groups!r}.")
    all_groups = []
    for group in (ParamGroup(False), *groups):
        rate = learning_rate if group.learning_rate is None else group.learning_rate
        decay = weight_decay if group.weight_decay is None else group.weight_decay
        for name, setting in (("learning_rate", rate), ("weight_decay", decay)):
            if not callable(setting):
                check_number(name, setting, NON_NEGATIVE)
        all_groups.append(ParamGroup(group.mask, rate, decay))
    check_implementation(implementation)
    scale = read_option(loss_scale)
    return _Adam(
        Options(master, shard_axis, param_specs, clip_norm, skip_nonfinite, scale, check_params),
        rule=AdamRule(nesterov, decoupled),
        betas=(b1, b2),
        eps=eps,
        eps_root=eps_root,
        bias_correction=bias_correction,
        moment_dtypes=(moment_dtype(mu_dtype, "mu_dtype"), moment_dtype(nu_dtype, "nu_dtype")),
        groups=all_groups,
        decay_mask=decay_mask,
        implementation=implementation,
    ).as_optax()


@dataclasses.dataclass(eq=False)
class _Adam(MixedPrecisionOptimizer[AdamState]):
    options: Options
    rule: AdamRule
    betas: tuple[Any, Any]
    eps: ArrayLike
    eps_root: ArrayLike
    bias_correction: bool
    moment_dtypes: tuple[jnp.dtype, jnp.dtype]
    groups: list[ParamGroup]
    """The first is the default group, which has every parameter that no other selects."""
    decay_mask: Any
    implementation: Implementation
    scalable: frozenset[KeyPath] | None = None
    """These leaves' moments can have scales. It is set for stacks, whose shapes do not tell."""
    state_type = AdamState

    def for_stacked(
        self, tree: PyTree, stacked: PyTree, stacked_paths: Mapping[KeyPath, KeyPath]
    ) -> Optimizer | None:
        params = trees.by_path(tree)
        settings: dict[KeyPath, tuple[int, bool]] = {}
        for path, setting in zip(params, self._leaf_settings(tree, list(params)), strict=True):
            if settings.setdefault(stacked_paths.get(path, path), setting) != setting:
                return None  # One array would need two learning rates or decays.
        scalable = {path: x for path, x in params.items() if can_have_scales(x)}
        if any(map(has_scales, self.moment_dtypes)) and any(
            path in stacked_paths and x.ndim == 1 and x.size % BLOCK for path, x in scalable.items()
        ):
            return None  # Two of the concatenated vectors would share a scale.
        groups = []
        for number, group in enumerate(self.groups):
            mask = trees.rebuild(stacked, {path: n == number for path, (n, _) in settings.items()})
            groups.append(dataclasses.replace(group, mask=mask))
        return dataclasses.replace(
            self,
            scalable=frozenset(stacked_paths.get(path, path) for path in scalable),
            options=dataclasses.replace(self.options, param_specs=None),
            groups=groups,
            decay_mask=trees.rebuild(stacked, {p: decays for p, (_, decays) in settings.items()}),
        ).as_optax()

    def _init_fields(
        self, tree: PyTree, params: dict[KeyPath, jax.Array], layout: Layout
    ) -> dict[str, Any]:
        self._leaf_settings(tree, list(params))  # This refuses bad masks before the first step.
        scalable = [
            can_have_scales(param) if self.scalable is None else path in self.scalable
            for path, param in params.items()
        ]

        def zeros(bucket: slice, params: list[jax.Array]) -> tuple[list[Any], ...]:
            layouts = layout.leaves[bucket]
            local = list(map(shards.take, params, layouts))
            makers = (functools.partial(moment_storage.zeros, d) for d in self.moment_dtypes)
            return tuple(list(map(make, local, scalable[bucket], layouts)) for make in makers)

        def specs(dtype: jnp.dtype) -> list[Any]:
            scaled = [can and has_scales(dtype) for can in scalable]
            return list(map(moment_spec, scaled, layout.leaves))

        out_specs = tuple(map(specs, self.moment_dtypes))
        mu, nu = layout.per_bucket(zeros, (layout.param_specs,), out_specs)(list(params.values()))
        return {"mu": state_tree(tree, list(params), mu), "nu": state_tree(tree, list(params), nu)}

    def _placeholder_fields(self, placeholder: PyTree) -> dict[str, Any]:
        return {"mu": placeholder, "nu": placeholder}

    def _step(
        self, inputs: Inputs, state: AdamState, as_updates: bool, extra_args: dict[str, Any]
    ) -> Outputs:
        mu = moment_storage.read_field(inputs, state.mu, "mu", self.moment_dtypes[0])
        nu = moment_storage.read_field(inputs, state.nu, "nu", self.moment_dtypes[1])
        settings = self._leaf_settings(inputs.tree, inputs.paths)
        distinct = sorted(set(settings))
        program = AdamProgram(
            inputs.layout,
            dataclasses.replace(self.rule, as_updates=as_updates, resets_stale=inputs.may_be_stale),
            tuple(map(distinct.index, settings)),
            self.options.may_skip,
            self.implementation,
        )
        leaves = [
            AdamLeaf(param, m, v, *stored)
            for param, m, v, stored in zip(inputs.params, mu, nu, inputs.masters, strict=True)
        ]
        scalars = [self._scalars(state.count, self.groups[n], decays) for n, decays in distinct]
        unclipped, inverse_norm, max_norm = traced_clipping.find(inputs.grads, inputs.layout.leaves)
        scalars = [s._replace(inverse_norm=inverse_norm, max_norm=max_norm) for s in scalars]
        leaves, clip = program.run(leaves, inputs.grads, unclipped, scalars, inputs.clip_settings)
        fields = {
            "mu": state_tree(inputs.tree, inputs.paths, [leaf.mu for leaf in leaves]),
            "nu": state_tree(inputs.tree, inputs.paths, [leaf.nu for leaf in leaves]),
        }
        masters = [(leaf.remainder, leaf.master) for leaf in leaves]
        return Outputs([leaf.param for leaf in leaves], masters, clip, fields, other_inputs=scalars)

    def _leaf_settings(self, tree: PyTree, paths: list[KeyPath]) -> list[tuple[int, bool]]:
        """Returns, for each path, the index of its group and whether it has weight decay."""
        group_of = dict.fromkeys(paths, 0)
        for number, group in enumerate(self.groups[1:], 1):
            for path, selected in read_mask(group.mask, tree, paths, "A group's mask").items():
                if selected and group_of[path]:
                    raise ValueError(
                        f"The parameter {trees.name(path)} is in groups[{group_of[path] - 1}] and "
                        f"groups[{number - 1}]. Make their masks disjoint."
                    )
                if selected:
                    group_of[path] = number
        decays = read_mask(self.decay_mask, tree, paths, "mask")
        return [(group_of[path], decays[path]) for path in paths]

    def _scalars(self, count: jax.Array, group: ParamGroup, decays: bool) -> AdamScalars:
        b1, b2 = self.betas
        learning_rate = at_step("learning_rate", group.learning_rate, count)
        weight_decay = at_step("weight_decay", group.weight_decay, count)
        step = count.astype(jnp.float32) + 1

        def correction(beta: Any, step: jax.Array) -> ArrayLike:
            return 1 / (1 - beta**step) if self.bias_correction else 1.0

        return AdamScalars(
            learning_rate=learning_rate,
            weight_decay=weight_decay if decays else 0.0,
            b1=b1,
            b2=b2,
            one_minus_b1=1 - b1,
            one_minus_b2=1 - b2,
            eps=self.eps,
            eps_root=self.eps_root,
            mu_weight=b1 * correction(b1, step + 1) if self.rule.nesterov else correction(b1, step),
            grad_weight=(1 - b1) * correction(b1, step),
            nu_weight=correction(b2, step),
            grad_scale=1.0,  # `AdamProgram` sets this and `skip` once it knows the gradient norm.
            skip=False,
            seed=count % 2**24,
        )
