"""Your own Flax transformer and Optax loop, with sharded weights, resumed on another mesh by Orbax.

This is an ordinary JAX program. With fp32 weights, the line marked (1) is all that differs from
`optax.adamw`. To store the weights in bf16 as well, (2) sets their dtype and (3) averages their
fp32 master weights. It trains on four virtual devices, and repeats the second half on two.
"""

import dataclasses
import functools
import inspect
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from orbax.checkpoint import v1 as ocp

import jaxmp


def specs_of(tree):
    """Shards every matrix by rows over the data axis, as FSDP does, and replicates the rest."""

    def spec(x):
        is_matrix = x.ndim > 1 and x.shape[-2] % 32 == 0
        return jax.P(*[None] * (x.ndim - 2), "data") if is_matrix else jax.P()

    return jax.tree.map(spec, tree)


ADAMW = functools.partial(jaxmp.adamw, param_specs=specs_of)  # (1) It was optax.adamw.


@dataclasses.dataclass(frozen=True)
class Config:
    adamw: Callable = ADAMW
    param_dtype: Any = jnp.bfloat16  # (2) It was jnp.float32.
    weights_to_average: Callable = jaxmp.master_params  # (3) It returned the parameters.
    layers: int = 2
    width: int = 64
    length: int = 32
    batch: int = 16
    steps: int = 60
    learning_rate: float = 1e-2
    attention: str = "xla"


class Block(nnx.Module):
    def __init__(self, config, rngs):
        width, self.attention = config.width, config.attention
        options = {"dtype": jnp.bfloat16, "param_dtype": config.param_dtype, "rngs": rngs}
        self.attention_norm = nnx.LayerNorm(width, **options)
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, **options)
        self.out = nnx.Linear(width, width, use_bias=False, **options)
        self.mlp_norm = nnx.LayerNorm(width, **options)
        self.up = nnx.Linear(width, 4 * width, use_bias=False, **options)
        self.down = nnx.Linear(4 * width, width, use_bias=False, **options)

    def __call__(self, x):
        qkv = jnp.split(self.qkv(self.attention_norm(x)), 3, axis=-1)
        heads = (y.reshape(*x.shape[:2], -1, 64) for y in qkv)
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True, implementation=self.attention)
        x += self.out(mixed.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    """Predicts the next byte. The blocks' weights are stacked, and a scan runs over them."""

    def __init__(self, config, rngs):
        options = {"dtype": jnp.bfloat16, "param_dtype": config.param_dtype, "rngs": rngs}
        self.tokens = nnx.Embed(256, config.width, **options)
        self.positions = nnx.Embed(config.length, config.width, **options)
        keys = jax.random.split(rngs.params(), config.layers)
        self.blocks = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(keys)
        self.norm = nnx.LayerNorm(config.width, **options)
        self.head = nnx.Linear(config.width, 256, **options)

    def __call__(self, ids):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat(policy=jax.checkpoint_policies.dots_with_no_batch_dims_saveable)
        def run(x, block):
            return block(jax.lax.with_sharding_constraint(x, jax.P("data")))

        x = self.tokens(ids) + self.positions(jnp.arange(ids.shape[1]))
        return self.head(self.norm(run(x, self.blocks)))


def with_average(tx, weights_to_average, decay=0.9):
    """Adds a moving average of the weights to the state of `tx`."""

    def init(params):
        return {"tx": tx.init(params), "average": optax.tree.cast(params, jnp.float32)}

    def update(grads, state, params):
        updates, inner = tx.update(grads, state["tx"], params)
        weights = weights_to_average(optax.apply_updates(params, updates), inner)
        weights = optax.tree.cast(weights, jnp.float32)
        average = optax.incremental_update(weights, state["average"], 1 - decay)
        return updates, {"tx": inner, "average": average}

    return optax.GradientTransformation(init, update)


class Loop:
    """Holds the jitted functions for the mesh that `jax.set_mesh` has set."""

    def __init__(self, config):
        rate = optax.warmup_cosine_decay_schedule(
            0.0, config.learning_rate, config.steps // 5, config.steps
        )
        chain = optax.chain(optax.clip_by_global_norm(1.0), config.adamw(rate, b2=0.95))
        tx = with_average(chain, config.weights_to_average)
        graph = nnx.graphdef(nnx.eval_shape(lambda: Transformer(config, nnx.Rngs(0))))

        def init():
            # Made in fp32 and then cast, the weights start alike in every dtype.
            model = Transformer(dataclasses.replace(config, param_dtype=jnp.float32), nnx.Rngs(0))
            params = optax.tree.cast(nnx.to_pure_dict(nnx.state(model)), config.param_dtype)
            return {"params": params, "optimizer": tx.init(params)}

        def loss_fn(params, ids):
            logits = nnx.merge(graph, params)(ids[:, :-1]).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

        def step(state, ids):
            loss, grads = jax.value_and_grad(loss_fn)(state["params"], ids)
            updates, optimizer = tx.update(grads, state["optimizer"], state["params"])
            params = optax.apply_updates(state["params"], updates)
            return {"params": params, "optimizer": optimizer}, loss

        shapes, mesh = jax.eval_shape(init), jax.sharding.get_mesh()
        shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs_of(shapes))
        self.abstract_state = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, shardings)
        self.init = jax.jit(init, out_shardings=shardings)
        self.step = jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))
        self.loss = jax.jit(loss_fn)


def batch_of(text, config, number):
    """Returns random windows of `text` that depend only on `number`, so that a run can resume."""
    starts = np.random.default_rng(number).integers(len(text) - config.length, size=config.batch)
    ids = text[starts[:, None] + np.arange(config.length + 1)].astype(np.int32)
    return jax.device_put(ids, jax.P("data"))


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    config, text = Config(), np.frombuffer(inspect.getsource(inspect).encode(), np.uint8)
    half = config.steps // 2

    def train(loop, state, numbers):
        for number in numbers:
            state, loss = jax.block_until_ready(loop.step(state, batch_of(text, config, number)))
            if number % 20 == 0 or number == config.steps - 1:
                print(f"  step {number}: loss {loss:.4f}")
        return state

    def report(loop, state):
        average = state["optimizer"]["average"]
        loss = loop.loss(average, batch_of(text, config, config.steps))
        shard = state["params"]["blocks"]["up"]["kernel"].addressable_shards[0].data
        print(f"  averaged weights: loss {loss:.4f}; a weight's shard is {shard.shape}")

    with tempfile.TemporaryDirectory() as folder:
        # Flax's layers do not say how their results are sharded, so they need Auto axes.
        with jax.set_mesh(jaxmp.make_mesh(data=4, axis_types=AxisType.Auto)):
            print("On 4 devices")
            loop = Loop(config)
            state = train(loop, loop.init(), range(half))
            ocp.save(f"{folder}/checkpoint", state)
            report(loop, train(loop, state, range(half, config.steps)))

        with jax.set_mesh(jaxmp.make_mesh(data=2, axis_types=AxisType.Auto)):
            print(f"Resumed at step {half} on 2 devices")
            loop = Loop(config)
            state = ocp.load(f"{folder}/checkpoint", loop.abstract_state)
            report(loop, train(loop, state, range(half, config.steps)))


if __name__ == "__main__":
    main()
