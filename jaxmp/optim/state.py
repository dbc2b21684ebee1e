"""Optimizer states, and how to find them inside an Optax chain or wrapper."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmp.optim.loss_scale import LossScaleState
from jaxmp.utils import trees
from jaxmp.utils.trees import PyTree


class AdamState(NamedTuple):
    """The state of `jaxmp.adamw` and `jaxmp.muon`. A parameter that needs no such array has None.

    `mu` and `nu` are the moments, of which Muon's matrices have only `mu`. In fp16 and int8 a leaf
    is a `ScaledArray` of values and scales.
    `remainder` holds the low 16 bits of each bf16 parameter's master weight as int16, and `master`
    holds the fp32 copies. They are two fields because Orbax would silently cast one to the other.
    With `check_params`, `checksum` identifies the 16-bit parameters that the next step expects.
    Read a state with `jaxmp.moments`, `jaxmp.master_params` and `jaxmp.stats`.
    """

    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree
    remainder: PyTree
    master: PyTree
    skipped: jax.Array
    grad_norm: jax.Array
    loss_scale: LossScaleState | None
    checksum: jax.Array | None


class MasterWeightsState(NamedTuple):
    """The state of `jaxmp.with_master_weights`. `AdamState` describes the shared fields."""

    count: jax.Array  # type: ignore[assignment]
    inner_state: PyTree
    remainder: PyTree
    master: PyTree
    skipped: jax.Array
    grad_norm: jax.Array
    loss_scale: LossScaleState | None
    checksum: jax.Array | None


type State = AdamState | MasterWeightsState


class Stats(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    skipped: jax.Array
    grad_norm: jax.Array
    loss_scale: jax.Array


def stats(state: PyTree) -> Stats:
    """Returns the `count`, `skipped`, `grad_norm` and `loss_scale` of a jaxmp optimizer.

    `count` is the number of steps taken, and `skipped` that of steps skipped for an inf or NaN.
    `grad_norm` is the last gradient's global norm, unscaled and before clipping. `loss_scale` is
    what to multiply the next loss by, which is 1 without loss scaling.

    The optimizer may be inside a chain, a wrapper or an `nnx.Optimizer`. If there are several, as
    under `optax.partition`, the result has the highest counts and the joint norm.
    """
    states = require_states(state)
    scales = [s.loss_scale.scale for s in states if s.loss_scale is not None]
    if scales and len(states) > 1:
        raise ValueError(
            f"The state holds {len(states)} jaxmp optimizers, each of which would keep its own "
            "loss scale for the one loss. Use one jaxmp.adamw with groups=[ParamGroup(...)], or "
            "one jaxmp.with_master_weights around the partition."
        )
    return Stats(
        count=functools.reduce(jnp.maximum, (s.count for s in states)),
        skipped=functools.reduce(jnp.maximum, (s.skipped for s in states)),
        grad_norm=functools.reduce(jnp.hypot, (s.grad_norm for s in states)),
        loss_scale=scales[0] if scales else jnp.float32(1),
    )


def is_state(node: Any) -> bool:
    return isinstance(node, AdamState | MasterWeightsState)


def map_states(function: Callable[..., State], tree: PyTree, *rest: PyTree) -> PyTree:
    """Works like `jax.tree.map` on the jaxmp states in `tree`, and keeps its other leaves."""
    return jax.tree.map(
        lambda x, *others: function(x, *others) if is_state(x) else x, tree, *rest, is_leaf=is_state
    )


def find_states(tree: PyTree) -> list[State]:
    return [node for node in jax.tree.leaves(trees.bare(tree), is_state) if is_state(node)]


def require_states(tree: PyTree) -> list[State]:
    if states := find_states(tree):
        return states
    raise ValueError(
        f"This {type(tree).__name__} holds no state of jaxmp.adamw, muon or with_master_weights. "
        "Pass what their init returned; restore a checkpoint with that as the target, so that it "
        "keeps its types."
    )
