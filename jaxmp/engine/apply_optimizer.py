"""Applies any Optax transformation within the training step.

A jaxmp optimizer on its own updates the parameters in place, through `tx.step`. Inside an Optax
chain it has to return updates. Its update of a 16-bit parameter is the difference between the new
and the old 16-bit value, which is right only if the rest of the chain leaves it unchanged. So a
chain that might change it runs on the fp32 master weights, and the step stores the result.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxmp.optim import chains, clipping, master, provenance, skipping
from jaxmp.optim.base import Optimizer
from jaxmp.optim.state import State, find_states, map_states, stats
from jaxmp.utils import trees
from jaxmp.utils.trees import KeyPath, PyTree
from jaxmp_kernels import SplitArray, sum_squares
from jaxmp_kernels.remainder import widen


class UpdateResult(NamedTuple):
    params: PyTree
    optimizer: PyTree
    grad_norm: jax.Array
    skipped: jax.Array


def loss_scale(optimizer: PyTree) -> jax.Array:
    return stats(optimizer).loss_scale if find_states(optimizer) else jnp.float32(1)


class Updater:
    """Creates and updates the state of `tx`, given abstract gradients and parameters."""

    def __init__(self, tx: optax.GradientTransformation, grads: PyTree, params: PyTree) -> None:
        self._tx, self._options, self._on_masters = tx, chains.ChainOptions(), False
        optimizer = jax.eval_shape(tx.init, params)
        _check_safeguards(params, optimizer)
        if find_states(optimizer) and not isinstance(tx, Optimizer):
            self._options = chains.find_options(tx, params)
            self._on_masters = not self._works_on_16_bits(grads, optimizer, params)

    def init(self, params: PyTree) -> PyTree:
        state = self._tx.init(params)
        if not self._on_masters:
            return state
        # Optax gives its state the parameters' dtype, so the rest of the chain starts from fp32.
        with chains.caller(chains.CallContext(keeps_masters=True)):
            fp32_state = self._tx.init(jax.tree.map(widen, params))
        return map_states(lambda _, ours: ours, fp32_state, state)

    def apply(self, grads: PyTree, optimizer: PyTree, params: PyTree, loss: Any) -> UpdateResult:
        """Takes one optimizer step. `grads` come multiplied by the loss scale."""
        if isinstance(self._tx, Optimizer):
            with chains.caller(chains.CallContext(is_train_step=True)):
                new_params, new = self._tx.step(grads, optimizer, params, value=loss)
            return UpdateResult(new_params, new, new.grad_norm, new.skipped > optimizer.skipped)

        grads = self._plain_gradients(grads, optimizer, params)
        step = functools.partial(self._run_chain, grads, loss)
        if self._on_masters:
            new_params, new = master.step_masters(step, params, optimizer)
        else:
            new_params, new = step(params, optimizer)
        grad_norm, skip = jnp.sqrt(sum_squares(jax.tree.leaves(grads))), jnp.bool(False)
        if self._options.may_skip:
            skip, new = skipping.undo_if_needed(optimizer, new, grad_norm, self._options)
            new_params = clipping.unless_skipped(skip, params, new_params)
        return UpdateResult(new_params, new, grad_norm, skip)

    def abstract_after_a_step(self, grads: PyTree, optimizer: PyTree, params: PyTree) -> PyTree:
        """Returns the state's final dtypes: Optax widens 16-bit moments during the first step."""
        if isinstance(self._tx, Optimizer):
            return optimizer
        return jax.eval_shape(self.apply, grads, optimizer, params, np.float32(0)).optimizer

    def _plain_gradients(self, grads: PyTree, optimizer: PyTree, params: PyTree) -> PyTree:
        """Joins SplitArrays and divides the loss scale out, because Optax knows neither."""
        leaves = {
            path: widen(x) if self._on_masters or isinstance(x, SplitArray) else x
            for path, x in trees.by_path(grads).items()
        }
        if any(state.loss_scale for state in find_states(optimizer)):
            scale = loss_scale(optimizer)
            leaves = {path: widen(x) / scale for path, x in leaves.items()}
        return trees.rebuild(params, leaves)

    def _run_chain(
        self, grads: PyTree, loss: Any, params: PyTree, optimizer: PyTree, *, labelled: bool = False
    ) -> tuple[PyTree, PyTree]:
        """Returns the new parameters, or else the `labelled` updates, and the chain's new state."""
        specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (params, optimizer))
        context = chains.CallContext(
            is_train_step=True,
            specs=tuple(trees.by_path(specs[0]).items()),
            keeps_masters=self._on_masters,
            wants_labels=labelled,
        )

        def update(grads: PyTree, optimizer: PyTree, params: PyTree, loss: Any) -> Any:
            chain = optax.with_extra_args_support(self._tx)
            with chains.caller(context):
                updates, new = chain.update(grads, optimizer, params, value=loss)
            return (updates if labelled else optax.apply_updates(params, updates)), new

        # Optax's transformations give their matmuls no output shardings, so XLA must choose.
        return jax.sharding.auto_axes(update, out_sharding=specs)(grads, optimizer, params, loss)

    def _works_on_16_bits(self, grads: PyTree, optimizer: PyTree, params: PyTree) -> bool:
        """Returns whether the chain can run on the 16-bit parameters, which saves an fp32 copy."""
        leaves = trees.by_path(params)
        in_16_bits = {path for path, x in leaves.items() if x.dtype != jnp.float32}
        ours = [path for state in find_states(optimizer) for path in _covered(state) & in_16_bits]
        if len(ours) > len(set(ours)):
            return False  # One of our optimizers takes another's updates as its gradients.

        def updates(grads: PyTree, optimizer: PyTree, params: PyTree, loss: Any) -> PyTree:
            grads = self._plain_gradients(grads, optimizer, params)
            return self._run_chain(grads, loss, params, optimizer, labelled=True)[0]

        try:
            jaxpr = jax.make_jaxpr(updates)(grads, optimizer, params, np.float32(0)).jaxpr
        except TypeError:
            # A wrapper that uses `lax.cond` cannot mix 16-bit and fp32 arrays. An error with
            # another cause is raised again when the chain is traced on fp32 weights.
            return False
        return set(ours) <= provenance.unchanged_updates(jaxpr, list(leaves))


def _covered(state: State) -> set[KeyPath]:
    """Returns the paths of the parameters that an optimizer gets. A mask may hide others."""
    return set(trees.by_path(state.remainder, lambda node: node is None))


class _NoState(NamedTuple):
    pass


NO_OPTIMIZER = optax.GradientTransformation(lambda _: _NoState(), optax.set_to_zero().update)
"""A step that only evaluates takes this. It needs no master weights, even in fp16."""


def _check_safeguards(params: PyTree, optimizer: PyTree) -> None:
    """Refuses optimizers under which master weights or a loss scale would silently go wrong."""
    if isinstance(optimizer, _NoState):
        return
    ours, leaves = find_states(optimizer), trees.by_path(params)
    scaled = [state for state in ours if state.loss_scale]
    wrap = "jaxmp.with_master_weights(<the whole optimizer>, loss_scale=...)"
    for node in jax.tree.leaves(optimizer, lambda node: isinstance(node, optax.MultiStepsState)):
        if any(state.loss_scale for state in find_states(node)):
            raise ValueError(
                "optax.MultiSteps drops the inner state on all but the last of its steps, so it "
                f"cannot go around a loss scale. Use microbatches=, or {wrap}."
            )
    if any(_covered(state) - leaves.keys() for state in ours):
        raise ValueError(
            "A wrapper such as optax.flatten gives a jaxmp optimizer other arrays than the model's "
            "parameters. Remove it, or put it inside jaxmp.with_master_weights."
        )
    for state in scaled:
        if others := sorted(leaves.keys() - _covered(state)):
            raise ValueError(
                f"The optimizer with the loss scale does not cover {trees.name(others[0])}, which "
                f"would take overflowed steps. Use groups=[ParamGroup(...)], or {wrap}."
            )
    copied = {path for state in ours for path in trees.by_path(state.master)}
    if both := copied & {path for state in ours for path in trees.by_path(state.remainder)}:
        raise ValueError(
            f"One jaxmp optimizer keeps a remainder of {trees.name(min(both))}, and another a full "
            "copy. Give them the same master=, or use one jaxmp.with_master_weights around both."
        )
    fp16_paths = {path for path, x in leaves.items() if x.dtype == jnp.float16}
    if fp16_paths - copied:
        raise ValueError(
            "fp16 parameters (fp16-O2) lose small updates without master weights. Use jaxmp.adamw "
            'or jaxmp.with_master_weights with master="full" or "auto".'
        )
    if fp16_paths and not scaled:
        raise ValueError(
            "fp16 parameters (fp16-O2) lose small gradients without loss scaling. Give the "
            'optimizer loss_scale="dynamic" or a number.'
        )
