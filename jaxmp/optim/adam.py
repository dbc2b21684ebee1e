"""AdamW as an Optax transformation. `adam_optimizer.py` implements it."""

from collections.abc import Sequence
from typing import Any

import optax
from jax.typing import ArrayLike, DTypeLike

from jaxmp.optim.adam_optimizer import Adam, Hyperparams
from jaxmp.optim.base import Optimizer, Options
from jaxmp.optim.groups import ParamGroup, with_default_group
from jaxmp.optim.hyperparams import check_mask, check_number, check_rate
from jaxmp.optim.layout import AxisNames
from jaxmp.optim.loss_scale import LossScaleOption, read_option
from jaxmp.optim.master import MasterMode
from jaxmp.optim.moment_storage import moment_dtype
from jaxmp.utils.ranges import NON_NEGATIVE, RATE
from jaxmp.utils.trees import PyTree
from jaxmp_kernels import AdamRule, Implementation
from jaxmp_kernels.backend import check_implementation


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

    >>> import jax.numpy as jnp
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
    check_rate("learning_rate", learning_rate)
    check_rate("weight_decay", weight_decay)
    check_number("b1", b1, RATE)
    check_number("b2", b2, RATE)
    check_number("eps", eps, NON_NEGATIVE)
    check_number("eps_root", eps_root, NON_NEGATIVE)
    decay_mask = True if mask is None else mask
    check_mask(decay_mask, "mask")
    check_implementation(implementation)
    scale = read_option(loss_scale)
    return Adam(
        Options(master, shard_axis, param_specs, clip_norm, skip_nonfinite, scale, check_params),
        rule=AdamRule(nesterov, decoupled),
        hyperparams=Hyperparams(learning_rate, weight_decay, b1, b2, eps, eps_root),
        bias_correction=bias_correction,
        moment_dtypes=(moment_dtype(mu_dtype, "mu_dtype"), moment_dtype(nu_dtype, "nu_dtype")),
        groups=with_default_group(groups),
        decay_mask=decay_mask,
        implementation=implementation,
    ).as_optax()
