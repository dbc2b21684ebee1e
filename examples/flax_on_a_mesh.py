"""Your own Flax model in bf16, under jax.jit, with the optimizer's state sharded over a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxmp

jax.config.update("jax_num_cpu_devices", 4)  # Without a GPU, four virtual devices stand in.
mesh = jaxmp.make_mesh(data=jax.device_count())
jax.set_mesh(mesh)

rngs = nnx.Rngs(0)
model = nnx.Sequential(nnx.Linear(8, 128, rngs=rngs), nnx.gelu, nnx.Linear(128, 8, rngs=rngs))
jaxmp.Policy.from_name("bf16-O2").apply(model)
graph, params = nnx.split(model)

tx = jaxmp.adamw(optax.cosine_decay_schedule(3e-2, 200), shard_axis="data", clip_norm=1.0)
state = tx.init(params)


def loss_fn(params, batch):
    prediction = nnx.merge(graph, params)(batch["x"])
    return jnp.mean((prediction.astype(jnp.float32) - batch["y"]) ** 2)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(params, state, batch):
    loss, grads = jaxmp.value_and_grad(loss_fn, microbatches=2, data_axis="data")(params, batch)
    return *tx.step(grads, state, params), loss


generator = np.random.default_rng(0)
for number in range(201):
    x = generator.normal(size=(64, 8)).astype(np.float32)
    batch = jax.device_put({"x": x, "y": np.abs(x)}, jax.P("data"))
    params, state, loss = jax.block_until_ready(step(params, state, batch))
    if number % 100 == 0:
        print(f"step {number}: loss {loss:.4f}")

held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state) if x.ndim)
count = sum(x.size for x in jax.tree.leaves(params))
print(f"{held / count} bytes of state a parameter on each of {mesh.size} devices")
