"""The peer: GPT-2 in Flax's own layers, with fp32 weights, bf16 compute, cuDNN and Optax."""

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, hidden, heads, rngs):
        def linear(inputs, outputs):
            init = nnx.initializers.normal(0.02)
            return nnx.Linear(inputs, outputs, dtype=jnp.bfloat16, kernel_init=init, rngs=rngs)

        self.heads = heads
        self.attention_norm = nnx.LayerNorm(hidden, dtype=jnp.bfloat16, rngs=rngs)
        self.qkv, self.output = linear(hidden, 3 * hidden), linear(hidden, hidden)
        self.mlp_norm = nnx.LayerNorm(hidden, dtype=jnp.bfloat16, rngs=rngs)
        self.up, self.down = linear(hidden, 4 * hidden), linear(4 * hidden, hidden)

    def __call__(self, x):
        parts = jnp.split(self.qkv(self.attention_norm(x)), 3, -1)
        heads = (part.reshape(*x.shape[:2], self.heads, -1) for part in parts)
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True, implementation="cudnn")
        x = x + self.output(mixed.reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class GPT(nnx.Module):
    def __init__(self, config, rngs):
        def table(rows):
            init = nnx.initializers.normal(0.02)
            # Looked up in fp32: bf16 atomics are slow where the same tokens recur.
            return nnx.Embed(rows, config.hidden, embedding_init=init, rngs=rngs)

        self.tokens = table(-(-config.vocab_size // 128) * 128)
        self.positions = table(config.sequence_length)
        self.blocks = nnx.List(
            Block(config.hidden, config.heads, rngs) for _ in range(config.layers)
        )
        self.norm = nnx.LayerNorm(config.hidden, dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, ids):
        x = (self.tokens(ids) + self.positions.embedding[...]).astype(jnp.bfloat16)
        for block in self.blocks:
            x = block(x)
        return self.norm(x) @ self.tokens.embedding[...].astype(jnp.bfloat16).T


def make_step(config, schedule):
    """Returns `init() -> state`, and `step(state, batch) -> (state, loss)`."""
    graph, types = nnx.split(nnx.eval_shape(lambda: GPT(config, nnx.Rngs(0))))
    decays = jax.tree.map(lambda x: x.ndim > 1, nnx.to_pure_dict(types))
    adamw = optax.adamw(schedule, b2=0.95, weight_decay=0.1, mask=decays)
    tx = optax.chain(optax.clip_by_global_norm(1.0), adamw)

    def init():
        params = nnx.to_pure_dict(nnx.state(GPT(config, nnx.Rngs(0))))
        return params, tx.init(params)

    def loss_fn(params, batch):
        logits = nnx.merge(graph, params)(batch["ids"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    def step(state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(state[0], batch)
        updates, optimizer = tx.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), optimizer), loss

    return init, step
