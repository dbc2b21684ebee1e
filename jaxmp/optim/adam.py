"""AdamW with master weights and sharded state, as an Optax transformation."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxmp.optim import hyperparams, masks, shards
from jaxmp.optim import moment_storage as forms
from jaxmp.optim.adam_program import AdamProgram
from jaxmp.optim.arguments import Inputs
from jaxmp.optim.base import Optimizer, Options, Outputs, Stepper, state_tree
from jaxmp.optim.layout import AxisNames, Layout
from jaxmp.optim.loss_scale import LossScaleOption, read_option
from jaxmp.optim.master import MasterMode
from jaxmp.optim.state import AdamState
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import AdamLeaf, AdamRule, AdamScalars, Implementation
from jaxmp_kernels.backend import check_implementation
from jaxmp_kernels.scaled import BLOCK


@dataclasses.dataclass(frozen=True)
class ParamGroup:
    """Parameters with their own learning rate or weight decay, for `adamw(groups=[...])`.

    Each is a number or a schedule; None keeps the optimizer's. Groups must not overlap.
    """

    mask: Any
    """True for the members: a tree of booleans, a prefix of one, or a function that returns one."""
    learning_rate: optax.ScalarOrSchedule | None = None
    weight_decay: optax.ScalarOrSchedule | None = None

    def __post_init__(self) -> None:
        masks.check(self.mask, "A group's mask")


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
    """AdamW that trains 16-bit parameters exactly as it trains fp32 ones.

    With `w` the fp32 master weight and `g` the unscaled, clipped gradient, step `t` is, in fp32,

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        w -= learning_rate * (mu / (1 - b1**t) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
                              + weight_decay * w)

    In a loop of your own over 16-bit parameters, it must come last in an `optax.chain`. For another
    order, wrap the chain in `with_master_weights`. `make_train_step` takes any order.

    >>> tx = adamw(1e-4, weight_decay=0.0)
    >>> params = jnp.ones(1, jnp.bfloat16)
    >>> params, state = tx.step(jnp.ones(1), tx.init(params), params)
    >>> from jaxmp import master_params
    >>> print(params, master_params(params, state))
    [1] [0.9999]

    Args:
        learning_rate, b1, b2, eps, eps_root, weight_decay, mask, nesterov: as in `optax.adamw`.
        mu_dtype, nu_dtype: float32 (the default, and exact), bfloat16, or float16 or int8 with a
            scale for each 32 elements. All but float32 are rounded stochastically. Scalars and
            vectors of under 4,096 elements keep float32 in place of float16 and int8.
        decoupled: if false, decay is added to the gradient (L2) and not to the step.
        bias_correction: whether to divide the moments by `1 - b**t`.
        groups: parameters with their own rate or decay. All share one norm, skip and loss scale.
        master: "remainder" (16 more bits for a bf16 parameter), "full" (an fp32 copy) or "none".
            "auto" takes remainders for bf16 and a copy for fp16. fp32 parameters need neither.
        shard_axis: the mesh axis, or axes, to shard the state over (ZeRO).
        param_specs: the parameters' PartitionSpecs, or a prefix of them. Needed under Auto axes.
        clip_norm: the largest global gradient norm.
        skip_nonfinite: leave weights, moments and count alone if the norm is not finite.
        loss_scale: a number, "dynamic" or a `DynamicLossScale`. Multiply the loss by
            `stats(state).loss_scale`; the step divides it out. Turns on `skip_nonfinite`.
        check_params: fail if the parameters are not those that the last step produced.
        implementation: "pallas" or "xla". None takes the faster one that works here.

    Returns:
        An Optax transformation whose state is an `AdamState`. Beside `init` and `update` it has
        `step(grads, state, params) -> (params, state)`, which also applies the update.
    """
    for name, value in (("b1", b1), ("b2", b2)):
        hyperparams.check_number(name, value, below=1)
    for name, value in (("eps", eps), ("eps_root", eps_root)):
        hyperparams.check_number(name, value)
    decay_mask = True if mask is None else mask
    masks.check(decay_mask, "mask")
    if not isinstance(groups, Sequence) or not all(isinstance(g, ParamGroup) for g in groups):
        raise TypeError(f"groups must be a list of jaxmp.ParamGroup, not {groups!r}.")
    rates = [_Rates(learning_rate, weight_decay)]
    for group in groups:
        own = _Rates(group.learning_rate, group.weight_decay)
        rates.append(_Rates(*(b if a is None else a for a, b in zip(own, rates[0], strict=True))))
    for pair in rates:
        for name, setting in pair._asdict().items():
            hyperparams.check_number_or_schedule(name, setting)
    check_implementation(implementation)
    scale = read_option(loss_scale)
    stepper = _Adam(
        Options(master, shard_axis, param_specs, clip_norm, skip_nonfinite, scale, check_params),
        rule=AdamRule(nesterov, decoupled),
        averages=_Averages(b1, b2, eps, eps_root, bias_correction),
        dtypes=(
            forms.moment_dtype(mu_dtype, "mu_dtype"),
            forms.moment_dtype(nu_dtype, "nu_dtype"),
        ),
        rates=rates,
        group_masks=[group.mask for group in groups],
        decay_mask=decay_mask,
        implementation=implementation,
    )
    return Optimizer(stepper.init, stepper.update)


class _Rates(NamedTuple):
    learning_rate: Any
    weight_decay: Any


class _Averages(NamedTuple):
    b1: Any
    b2: Any
    eps: Any
    eps_root: Any
    bias_correction: bool


@dataclasses.dataclass(eq=False)
class _Adam(Stepper[AdamState]):
    options: Options
    rule: AdamRule
    averages: _Averages
    dtypes: tuple[jnp.dtype, jnp.dtype]
    rates: list[_Rates]
    """The optimizer's own, then each group's."""
    group_masks: list[Any]
    decay_mask: Any
    implementation: Implementation
    scalable: frozenset[KeyPath] | None = None
    """The leaves that can have scales, where their own shapes do not tell."""
    state_type = AdamState

    def for_stacked(
        self, tree: PyTree, joined: PyTree, homes: Mapping[KeyPath, KeyPath]
    ) -> Self | None:
        paths = list(trees.by_path(tree))
        classes: dict[KeyPath, tuple[int, bool]] = {}
        for path, kind in zip(paths, self._classify(tree, paths), strict=True):
            if classes.setdefault(homes.get(path, path), kind) != kind:
                return None
        scalable = {p: x for p, x in trees.by_path(tree).items() if forms.takes_scales(x)}
        if any(map(forms.has_scales, self.dtypes)) and any(
            path in homes and x.ndim == 1 and x.size % BLOCK for path, x in scalable.items()
        ):
            return None  # A block would lie across two of the joined vectors.
        return dataclasses.replace(
            self,
            scalable=frozenset(homes.get(path, path) for path in scalable),
            options=dataclasses.replace(self.options, param_specs=None),
            group_masks=[
                trees.rebuild(joined, {path: kind[0] == group for path, kind in classes.items()})
                for group in range(1, len(self.rates))
            ],
            decay_mask=trees.rebuild(joined, {path: kind[1] for path, kind in classes.items()}),
        )

    def _init_fields(
        self, tree: PyTree, params: dict[KeyPath, jax.Array], layout: Layout
    ) -> dict[str, Any]:
        self._classify(tree, list(params))  # Refuses bad masks before the first step.

        scalable = [
            forms.takes_scales(param) if self.scalable is None else path in self.scalable
            for path, param in params.items()
        ]

        def zeros(group: slice, params: list[jax.Array]) -> tuple[list[Any], ...]:
            places = layout.leaves[group]
            parts = list(map(shards.take, params, places))
            return tuple(
                list(map(functools.partial(forms.zeros, dtype), parts, scalable[group], places))
                for dtype in self.dtypes
            )

        specs = tuple(
            [
                forms.spec(can and forms.has_scales(dtype), place)
                for can, place in zip(scalable, layout.leaves, strict=True)
            ]
            for dtype in self.dtypes
        )
        mu, nu = layout.per_group(zeros, (layout.param_specs,), specs)(list(params.values()))
        return {"mu": state_tree(tree, list(params), mu), "nu": state_tree(tree, list(params), nu)}

    def _step(
        self, inputs: Inputs, state: AdamState, as_updates: bool, extra_args: dict[str, Any]
    ) -> Outputs:
        mu, nu = (
            forms.read_field(inputs, getattr(state, name), name, dtype)
            for name, dtype in zip(("mu", "nu"), self.dtypes, strict=True)
        )
        classes = self._classify(inputs.tree, inputs.paths)
        distinct = sorted(set(classes))
        implementation = self.implementation
        if as_updates and implementation is None:
            implementation = "xla"  # It fuses with apply_updates, which a kernel cannot.
        program = AdamProgram(
            inputs.layout,
            dataclasses.replace(self.rule, fp32_deltas=as_updates),
            tuple(map(distinct.index, classes)),
            self.options.may_skip,
            implementation,
        )
        leaves = [
            AdamLeaf(param, m, v, *stored)
            for param, m, v, stored in zip(inputs.params, mu, nu, inputs.stored, strict=True)
        ]
        scalars = [self._scalars(state.count, *kind) for kind in distinct]
        leaves, verdict = program.run(leaves, inputs.grads, scalars, inputs.limits)
        fields = {
            name: state_tree(inputs.tree, inputs.paths, [getattr(leaf, name) for leaf in leaves])
            for name in ("mu", "nu")
        }
        stored = [(leaf.remainder, leaf.master) for leaf in leaves]
        new_params = [leaf.param for leaf in leaves]
        return Outputs(new_params, stored, verdict, fields, sources=scalars)

    def _classify(self, tree: PyTree, paths: list[KeyPath]) -> list[tuple[int, bool]]:
        """For each leaf, its place in `rates` and whether it decays."""
        group_of = dict.fromkeys(paths, 0)
        for number, mask in enumerate(self.group_masks, 1):
            for path, member in masks.read(mask, tree, paths, "A group's mask").items():
                if member and group_of[path]:
                    raise ValueError(
                        f"The parameter {trees.name(path)} is in groups[{group_of[path] - 1}] and "
                        f"groups[{number - 1}]. Make their masks disjoint."
                    )
                group_of[path] = number if member else group_of[path]
        decays = masks.read(self.decay_mask, tree, paths, "mask")
        return [(group_of[path], decays[path]) for path in paths]

    def _scalars(self, count: jax.Array, group: int, decays: bool) -> AdamScalars:
        b1, b2, eps, eps_root, bias_correction = self.averages
        learning_rate, weight_decay = (
            hyperparams.at_step(name, setting, count)
            for name, setting in self.rates[group]._asdict().items()
        )
        step = count.astype(jnp.float32) + 1

        def correction(decay: Any, step: jax.Array) -> ArrayLike:
            return 1 / (1 - decay**step) if bias_correction else 1.0

        return AdamScalars(
            learning_rate=learning_rate,
            weight_decay=weight_decay if decays else 0.0,
            b1=b1,
            b2=b2,
            one_minus_b1=1 - b1,
            one_minus_b2=1 - b2,
            eps=eps,
            eps_root=eps_root,
            mu_weight=b1 * correction(b1, step + 1) if self.rule.nesterov else correction(b1, step),
            grad_weight=(1 - b1) * correction(b1, step),
            nu_weight=correction(b2, step),
            grad_scale=1.0,
            skip=False,
            seed=count % 2**24,
        )
