"""Applies any Optax transformation within the training step."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxmp.mesh import DATA
from jaxmp.optim import layout as layouts
from jaxmp.optim import trees
from jaxmp.optim.base import Optimizer, within_a_chain
from jaxmp.optim.state import find_states, stats
from jaxmp.optim.trees import PyTree
from jaxmp_kernels import SplitArray, sum_squares
from jaxmp_kernels.remainder import widen


class Applied(NamedTuple):
    params: PyTree
    optimizer: PyTree
    grad_norm: jax.Array
    skipped: jax.Array


def loss_scale(optimizer: PyTree) -> jax.Array:
    return stats(optimizer).loss_scale if find_states(optimizer) else jnp.float32(1)


def gradient_specs(params: PyTree, *, scatter: bool) -> PyTree:
    leaves = trees.by_path(params)
    layout = layouts.plan(leaves, DATA if scatter else None, None)
    return trees.rebuild(params, dict(zip(leaves, layout.state_specs, strict=True)))


def apply(
    tx: optax.GradientTransformation, grads: PyTree, optimizer: PyTree, params: PyTree, loss: Any
) -> Applied:
    """Takes the step. `grads` are multiplied by the loss scale."""
    own = find_states(optimizer)
    if isinstance(tx, Optimizer):
        new_params, new = tx.step(grads, optimizer, params, value=loss)
        return Applied(new_params, new, new.grad_norm, new.skipped > optimizer.skipped)

    # The chain's other transformations know neither pairs nor loss scales.
    leaves = {
        path: widen(x) if isinstance(x, SplitArray) else x
        for path, x in trees.by_path(grads).items()
    }
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (params, optimizer))
    if any(state.loss_scale for state in own):
        scale = loss_scale(optimizer)
        leaves = {path: widen(x) / scale for path, x in leaves.items()}

    def update(grads: PyTree, optimizer: PyTree, params: PyTree, loss: Any) -> Any:
        chain = optax.with_extra_args_support(tx)
        with within_a_chain(trees.by_path(specs[0])):
            updates, new = chain.update(grads, optimizer, params, value=loss)
        return optax.apply_updates(params, updates), new

    # Optax's transformations give their products no output shardings, so XLA must choose.
    new_params, new = jax.sharding.auto_axes(update, out_sharding=specs)(
        trees.rebuild(params, leaves), optimizer, params, loss
    )
    skipped = stats(new).skipped > stats(optimizer).skipped if own else jnp.bool(False)
    return Applied(new_params, new, jnp.sqrt(sum_squares(list(leaves.values()))), skipped)


def is_sharded(optimizer: PyTree) -> bool:
    """Whether a jaxmp optimizer in this abstract state shards it over the data axis."""
    arrays = jax.tree.leaves(find_states(optimizer))
    return any(DATA in layouts.as_axes(entry) for x in arrays for entry in x.sharding.spec)


def types_after_a_step(
    tx: optax.GradientTransformation, grads: PyTree, optimizer: PyTree, params: PyTree
) -> PyTree:
    """Optax starts moments in the parameters' dtype, and widens them at the first step."""
    if isinstance(tx, Optimizer):
        return optimizer
    step = functools.partial(apply, tx, loss=np.float32(0))
    return jax.eval_shape(step, grads, optimizer, params).optimizer


def check_safeguards(params: PyTree, optimizer: PyTree) -> None:
    """Refuses optimizers under which fp16 or a loss scale would go wrong unseen."""
    own, leaves = find_states(optimizer), trees.by_path(params)
    scaled = [state for state in own if state.loss_scale]
    wrap = "jaxmp.with_master_weights(<the whole optimizer>, loss_scale=...)"
    for node in jax.tree.leaves(optimizer, lambda node: isinstance(node, optax.MultiStepsState)):
        if any(state.loss_scale for state in find_states(node)):
            raise ValueError(
                "optax.MultiSteps keeps an overflowed gradient for ever, so it cannot go around a "
                f"loss scale. Use microbatches=, or {wrap}."
            )
    for state in scaled:
        covered = trees.by_path(state.remainder, lambda node: node is None)
        if others := sorted(leaves.keys() - covered.keys()):
            raise ValueError(
                f"The optimizer with the loss scale does not cover {trees.name(others[0])}, which "
                f"would take overflowed steps. Use groups=[ParamGroup(...)], or {wrap}."
            )
    halves = {path for path, x in leaves.items() if x.dtype == jnp.float16}
    if halves - {path for state in own for path in trees.by_path(state.master)}:
        raise ValueError(
            "fp16 parameters (fp16-O2) lose small updates without master weights. Use jaxmp.adamw "
            'or jaxmp.with_master_weights with master="full" or "auto".'
        )
    if halves and not scaled:
        raise ValueError(
            "fp16 parameters (fp16-O2) lose small gradients without loss scaling. Give the "
            'optimizer loss_scale="dynamic" or a number.'
        )
