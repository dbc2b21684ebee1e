"""Save weights and optimizer state with plain Orbax on four devices, and restore them on two."""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from orbax.checkpoint import v1 as ocp

import jaxmp

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
tx = jaxmp.adamw(1e-3, shard_axis="data")


def start():
    params = {"w": jnp.ones((8, 4), jnp.bfloat16)}
    return {"params": params, "state": tx.init(params)}


with tempfile.TemporaryDirectory() as folder:
    with jax.set_mesh(jaxmp.make_mesh(data=4)):
        saved = start()
        grads = {"w": jnp.ones((8, 4))}
        saved["params"], saved["state"] = jax.jit(tx.step)(grads, saved["state"], saved["params"])
        ocp.save(f"{folder}/checkpoint", saved)
        before = np.asarray(jaxmp.master_params(**saved)["w"])

    with jax.set_mesh(jaxmp.make_mesh(data=2)):
        # A fresh state tells Orbax the types and the new shardings.
        restored = ocp.load(f"{folder}/checkpoint", start())
        after = np.asarray(jaxmp.master_params(**restored)["w"])

for name, tree in (("saved", saved), ("restored", restored)):
    print(f"{name} in shards of {tree['state'].mu['w'].addressable_shards[0].data.shape}")
print(f"master weight {after[0, 0]:.6f}, unchanged: {np.array_equal(before, after)}")
