"""Adam's state, and the rule and hyperparameters with which a step updates each parameter."""

import dataclasses
import functools
from collections.abc import Container, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxmp.optim import moment_storage, shards, traced_clipping
from jaxmp.optim.arguments import Inputs
from jaxmp.optim.base import MixedPrecisionOptimizer, Optimizer, Options, Outputs, state_tree
from jaxmp.optim.groups import ParamGroup, group_of
from jaxmp.optim.hyperparams import at_step, read_mask
from jaxmp.optim.layout import Layout
from jaxmp.optim.moment_storage import can_have_scales, has_scales, moment_spec
from jaxmp.optim.program import Rule, Shard, StepProgram
from jaxmp.optim.state import AdamState
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import AdamLeaf, AdamRule, AdamScalars, Implementation, ScaledArray, adam_step
from jaxmp_kernels.scaled import BLOCK

_XLA_FUSES = "is slower for an update with an fp32 moment than XLA, which fuses with apply_updates"


class Setting(NamedTuple):
    """Says how one parameter is updated. If Muon takes it, it has a `matrix` and no `nu`."""

    group: int
    decays: bool
    matrix: Hashable = None


class Hyperparams(NamedTuple):
    learning_rate: optax.ScalarOrSchedule
    weight_decay: optax.ScalarOrSchedule
    b1: Any
    b2: Any
    eps: ArrayLike
    eps_root: ArrayLike


@dataclasses.dataclass(eq=False)
class Adam(MixedPrecisionOptimizer[AdamState]):
    options: Options
    rule: AdamRule
    hyperparams: Hyperparams
    bias_correction: bool
    moment_dtypes: tuple[jnp.dtype, jnp.dtype]
    groups: list[ParamGroup]
    decay_mask: Any
    implementation: Implementation
    _: dataclasses.KW_ONLY
    # `for_stacked` sets these two, since the names and shapes of stacks and padded shards mislead.
    settings: Mapping[KeyPath, Setting] | None = None
    scalable: frozenset[KeyPath] | None = None
    state_type = AdamState

    def for_stacked(
        self, tree: PyTree, stacked_paths: Mapping[KeyPath, KeyPath]
    ) -> Optimizer | None:
        params = trees.by_path(tree)
        settings: dict[KeyPath, Setting] = {}
        for path, setting in self._choose_settings(tree, params, stacked_paths).items():
            if settings.setdefault(stacked_paths.get(path, path), setting) != setting:
                return None  # One array would need two learning rates, decays or rules.
        scalable = {path: x for path, x in params.items() if can_have_scales(x)}
        if any(map(has_scales, self.moment_dtypes)) and any(
            path in stacked_paths and x.ndim == 1 and x.size % BLOCK for path, x in scalable.items()
        ):
            return None  # Two of the concatenated vectors would share a scale.
        return dataclasses.replace(
            self,
            options=dataclasses.replace(self.options, param_specs=None),
            settings=settings,
            scalable=frozenset(stacked_paths.get(path, path) for path in scalable),
        ).as_optax()

    def _init_fields(
        self, tree: PyTree, params: dict[KeyPath, jax.Array], layout: Layout
    ) -> dict[str, Any]:
        has_nu = [setting.matrix is None for setting in self._settings(tree, params, layout)]
        scalable = [
            can_have_scales(param) if self.scalable is None else path in self.scalable
            for path, param in params.items()
        ]

        def zeros(bucket: slice, params: list[jax.Array]) -> tuple[list[Any], ...]:
            layouts = layout.leaves[bucket]
            local = list(map(shards.take, params, layouts))
            makers = (functools.partial(moment_storage.zeros, d) for d in self.moment_dtypes)
            mu, nu = (list(map(make, local, scalable[bucket], layouts)) for make in makers)
            return mu, [x if has else None for x, has in zip(nu, has_nu[bucket], strict=True)]

        def specs(dtype: jnp.dtype, exists: list[bool]) -> list[Any]:
            pairs = zip(scalable, exists, strict=True)
            return list(
                map(moment_spec, (has_scales(dtype) and all(x) for x in pairs), layout.leaves)
            )

        out_specs = tuple(map(specs, self.moment_dtypes, ([True] * len(params), has_nu)))
        mu, nu = layout.per_bucket(zeros, (layout.param_specs,), out_specs)(list(params.values()))
        return {"mu": state_tree(tree, list(params), mu), "nu": state_tree(tree, list(params), nu)}

    def _placeholder_fields(self, placeholder: PyTree) -> dict[str, Any]:
        return {"mu": placeholder, "nu": placeholder}

    def _step(
        self, inputs: Inputs, state: AdamState, as_updates: bool, extra_args: dict[str, Any]
    ) -> Outputs:
        params = dict(zip(inputs.paths, inputs.params, strict=True))
        settings = self._settings(inputs.tree, params, inputs.layout)
        mu_dtype, nu_dtype = self.moment_dtypes
        nu_dtypes = [None if x.matrix else nu_dtype for x in settings]
        mu = moment_storage.read_field(inputs, state.mu, "mu", [mu_dtype] * len(params))
        nu = moment_storage.read_field(inputs, state.nu, "nu", nu_dtypes)
        leaves = [
            AdamLeaf(param, m, v, *stored)
            for param, m, v, stored in zip(inputs.params, mu, nu, inputs.masters, strict=True)
        ]
        rule = dataclasses.replace(
            self.rule, as_updates=as_updates, resets_stale=inputs.may_be_stale
        )
        slower = _XLA_FUSES if as_updates and all(map(_xla_is_fast, leaves)) else None
        adam = AdamOnShards(rule, self.implementation, slower)
        unclipped, inverse_norm, max_norm = traced_clipping.find(inputs.grads, inputs.layout.leaves)
        distinct, rules, scalars = list(dict.fromkeys(settings)), [], []
        for setting in distinct:
            numbers = self._scalars(state.count, setting)
            numbers = numbers._replace(inverse_norm=inverse_norm, max_norm=max_norm)
            chosen = self._choose_rule(setting, adam, numbers)
            rules.append(chosen[0])
            scalars.append(chosen[1])
        rule_of = tuple(map(distinct.index, settings))
        program = StepProgram(inputs.layout, tuple(rules), rule_of, self.options.may_skip)
        leaves, clip = program.run(leaves, inputs.grads, unclipped, scalars, inputs.clip_settings)
        fields = {
            "mu": state_tree(inputs.tree, inputs.paths, [leaf.mu for leaf in leaves]),
            "nu": state_tree(inputs.tree, inputs.paths, [leaf.nu for leaf in leaves]),
        }
        masters = [(leaf.remainder, leaf.master) for leaf in leaves]
        return Outputs([leaf.param for leaf in leaves], masters, clip, fields, other_inputs=scalars)

    def _settings(
        self, tree: PyTree, params: dict[KeyPath, jax.Array], layout: Layout
    ) -> list[Setting]:
        settings = self.settings or self._choose_settings(tree, params, (), layout)
        return [settings[path] for path in params]

    def _choose_settings(
        self,
        tree: PyTree,
        params: dict[KeyPath, Any],
        stacked: Container[KeyPath],
        layout: Layout | None = None,
    ) -> dict[KeyPath, Setting]:
        """Reads the masks. A pipeline will stack the paths in `stacked`, and gives no `layout`."""
        groups = group_of(self.groups, tree, list(params))
        decays = read_mask(self.decay_mask, tree, list(params), "mask")
        return {path: Setting(groups[path], decays[path]) for path in params}

    def _choose_rule(
        self, setting: Setting, adam: "AdamOnShards", scalars: AdamScalars
    ) -> tuple[Rule, Any]:
        """Returns the rule for the parameters with `setting`, and its scalars, given Adam's."""
        return adam, scalars

    def _hyperparams(self, setting: Setting) -> Hyperparams:
        return self.hyperparams

    def _scalars(self, count: jax.Array, setting: Setting) -> AdamScalars:
        rate, decay, b1, b2, eps, eps_root = self._hyperparams(setting)
        group = self.groups[setting.group]
        rate = rate if group.learning_rate is None else group.learning_rate
        decay = decay if group.weight_decay is None else group.weight_decay
        step = count.astype(jnp.float32) + 1

        def correction(beta: Any, step: jax.Array) -> ArrayLike:
            return 1 / (1 - beta**step) if self.bias_correction else 1.0

        return AdamScalars(
            learning_rate=at_step("learning_rate", rate, count),
            weight_decay=at_step("weight_decay", decay, count) if setting.decays else 0.0,
            b1=b1,
            b2=b2,
            one_minus_b1=1 - b1,
            one_minus_b2=1 - b2,
            eps=eps,
            eps_root=eps_root,
            mu_weight=b1 * correction(b1, step + 1) if self.rule.nesterov else correction(b1, step),
            grad_weight=(1 - b1) * correction(b1, step),
            nu_weight=correction(b2, step),
            grad_scale=1.0,  # `StepProgram` sets this and `skip` once it knows the gradient norm.
            skip=False,
            seed=count % 2**24,
        )


@dataclasses.dataclass(frozen=True)
class AdamOnShards:
    """Is Adam's `Rule`. `slower` says why XLA suits this step better, if it does."""

    rule: AdamRule
    implementation: Implementation
    slower: str | None

    def __call__(
        self, parts: list[Shard], scalars: AdamScalars, *, sum_squares: bool
    ) -> tuple[list[AdamLeaf], jax.Array | None]:
        return adam_step(
            [part.leaf for part in parts],
            [part.gradient for part in parts],
            scalars,
            self.rule,
            sum_squares=sum_squares,
            implementation=self.implementation,
            slower=self.slower,
            unclipped=[part.unclipped for part in parts],
        )


def _xla_is_fast(leaf: AdamLeaf) -> bool:
    """Returns whether XLA steps `leaf` near the memory bandwidth.

    It then beats the kernel in an Optax chain, where `apply_updates` takes a pass of its own after
    a kernel. It does not with scaled moments, or with two that it must round to bf16.
    """
    if leaf.nu is None:  # Muon takes it.
        return True
    dtypes = [x.dtype for x in (leaf.mu, leaf.nu) if not isinstance(x, ScaledArray)]
    return len(dtypes) == 2 and jnp.float32 in dtypes
