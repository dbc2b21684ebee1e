"""jaxmp.adamw in an Optax chain: bf16 weights take steps that are too small for bf16."""

import jax
import jax.numpy as jnp
import optax

import jaxmp


def train(adamw):
    tx = optax.chain(optax.clip_by_global_norm(1.0), adamw(1e-4, weight_decay=0.0))

    @jax.jit
    def step(params, state):
        grads = jax.grad(lambda params: params["w"].sum())(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = {"w": jnp.ones(1, jnp.bfloat16)}
    state = tx.init(params)
    for _ in range(1000):
        params, state = step(params, state)
    return params, state


params, _ = train(optax.adamw)
print(f"optax.adamw: weight {params['w'].item():.5f}")
params, state = train(jaxmp.adamw)
master = jaxmp.master_params(params, state)
print(f"jaxmp.adamw: weight {params['w'].item():.5f}, master {master['w'].item():.5f}")
