"""Passes information between a jaxmp optimizer and the code that runs an Optax chain around it.

A chain is a closure, so nobody can look inside it, and not every Optax wrapper passes extra
arguments on. Both directions therefore use contexts, which are read while JAX traces the chain.
"""

import dataclasses
from typing import NamedTuple

import jax
import optax
from jax.sharding import PartitionSpec as P

from jaxmp.optim.loss_scale import DynamicLossScale, LossScale
from jaxmp.utils.trees import KeyPath, PyTree


class CallContext(NamedTuple):
    """Says what an optimizer's caller has arranged. The defaults describe a user's own loop."""

    is_train_step: bool = False
    """The caller is `make_train_step`, which never differentiates the optimizer."""
    specs: tuple[tuple[KeyPath, P], ...] = ()
    """The caller gives the parameters' specs if it unscales the gradients and uses `auto_axes`."""
    keeps_masters: bool = False
    """The caller passes the fp32 master weights as the parameters, and stores the new ones."""
    wants_labels: bool = False
    """The caller only traces the chain, to see what becomes of the updates."""


@dataclasses.dataclass(eq=False)
class ChainOptions:
    """A chain's jaxmp optimizers report here whether any skips, and its dynamic scale."""

    may_skip: bool = False
    dynamic_scale: DynamicLossScale | None = None


caller = jax.make_user_context(CallContext())
"""A caller enters `caller(CallContext(...))`, and the optimizer reads `caller.value`."""
_options = jax.make_user_context(None)


def report_options(may_skip: bool, loss_scale: LossScale) -> None:
    if (options := _options.value) is not None:
        options.may_skip |= may_skip
        if isinstance(loss_scale, DynamicLossScale):
            options.dynamic_scale = loss_scale


def find_options(tx: optax.GradientTransformation, params: PyTree) -> ChainOptions:
    """Returns the options of the jaxmp optimizers in `tx`, at any depth. It only traces `init`."""
    # A new `ChainOptions` equals no earlier one, so JAX traces even a jitted `init` again.
    options = ChainOptions()
    with _options(options):
        jax.eval_shape(tx.init, params)
    return options
