"""The ways to take an Adam step in JAX that adam_step.py times, on bf16 weights and gradients."""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.train_state import TrainState

import jaxmp

SETTINGS = {"learning_rate": 1e-3, "b2": 0.95, "weight_decay": 0.1}
MOMENTS = ("int8", "fp16", "bf16", "fp32")
OPTAX, FLASHOPTIM = "Optax on fp32 masters, with the bf16 copy", "FlashOptim for JAX"


class Variant(NamedTuple):
    init: Callable
    """From the parameters to the carry, which holds them and the optimizer's state."""
    step: Callable
    """From the carry and the gradients to the next carry."""
    more_bytes: int = 0
    """A parameter, beyond reading the gradient and reading and writing all else once."""
    optax_row: str = OPTAX
    step_row: str | None = None
    """It names `tx.step` with the same moments and clipping."""


def adamw(moments, **options):
    return jaxmp.adamw(**SETTINGS, mu_dtype=moments, nu_dtype=moments, **options)


def after_clipping(tx, clipped):
    return optax.chain(optax.clip_by_global_norm(1.0), tx) if clipped else tx


def in_place(tx):
    def step(carry, grads):
        return tx.step(grads, carry[1], carry[0])

    return lambda params: (params, tx.init(params)), step


def through_updates(tx):
    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return lambda params: (params, tx.init(params)), step


def through_nnx(tx):
    def init(params):
        model = nnx.List(list(map(nnx.Param, params)))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    def step(carry, grads):
        model, optimizer = carry
        optimizer.update(model, jax.tree.unflatten(jax.tree.structure(nnx.state(model)), grads))
        return model, optimizer

    return init, step


def through_linen(tx):
    def init(params):
        state = TrainState.create(apply_fn=None, params={"layers": params}, tx=tx)
        return state.replace(step=jnp.int32(0))

    return init, lambda state, grads: state.apply_gradients(grads={"layers": grads})


def optax_on_masters(tx):
    def init(params):
        masters = optax.tree.cast(params, jnp.float32)
        return params, (masters, tx.init(masters))

    def step(carry, grads):
        masters, state = carry[1]
        updates, state = tx.update(optax.tree.cast(grads, jnp.float32), state, masters)
        masters = optax.apply_updates(masters, updates)
        return optax.tree.cast(masters, jnp.bfloat16), (masters, state)

    return init, step


def flashoptim():
    @functools.cache
    def tx():
        return importlib.import_module("flashoptim_jax").flash_adamw(**SETTINGS)

    return lambda params: (params, tx().init(params)), lambda carry, grads: tx().step(*carry, grads)


ROUTES = {
    "update + apply_updates": through_updates,
    "nnx.Optimizer": through_nnx,
    "Linen TrainState": through_linen,
}


def on_fp32_weights(init, step):
    return lambda params: init(optax.tree.cast(params, jnp.float32)), step


def variants():
    yield FLASHOPTIM, Variant(*flashoptim())
    yield "jaxmp step, XLA", Variant(*in_place(adamw("fp32", implementation="xla")))
    for clipped in (True, False):
        suffix, norm_bytes = ", clipped" * clipped, 2 * clipped
        peer = OPTAX + suffix
        for moments in MOMENTS:
            tx, own = after_clipping(adamw(moments), clipped), f"{moments} moments{suffix}"
            step = f"jaxmp step, {own}"
            for route, through in ROUTES.items():
                yield f"jaxmp {route}, {own}", Variant(*through(tx), norm_bytes, peer, step)
            tx = adamw(moments, clip_norm=1.0 if clipped else None)
            yield step, Variant(*in_place(tx), norm_bytes, peer)
        tx = after_clipping(optax.adamw(**SETTINGS), clipped)
        yield peer, Variant(*optax_on_masters(tx), norm_bytes - 2, peer)  # The copy is never read.
    # These rows show where `update` is faster in XLA than on the kernel.
    update = "jaxmp update + apply_updates"
    yield (
        f"{update}, fp32 moments, Pallas",
        Variant(*through_updates(adamw("fp32", implementation="pallas"))),
    )
    for where in ("XLA", "Pallas"):
        tx = jaxmp.adamw(**SETTINGS, nu_dtype="bf16", implementation=where.lower())
        yield f"{update}, fp32 mu and bf16 nu, {where}", Variant(*through_updates(tx))
        on_fp32 = on_fp32_weights(*through_updates(adamw("bf16", implementation=where.lower())))
        yield f"{update}, fp32 weights, bf16 moments, {where}", Variant(*on_fp32)


VARIANTS = dict(variants())
