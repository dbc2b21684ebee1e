"""A gated-convolution language model, which jaxmp does not ship, on a 2 x 2 x 2 mesh.

It runs on 8 virtual CPU devices. On 8 GPUs, drop the two lines that make them.
"""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxmp
from jaxmp import nn

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

VOCABULARY, HIDDEN, INNER, TAPS = 32, 32, 64, 3
POLICY = jaxmp.Policy.from_name("bf16-O2")


class GatedConvolution(nnx.Module):
    def __init__(self, rngs):
        shared = {"policy": POLICY, "rngs": rngs, "init_std": 0.1}
        self.norm = POLICY.apply(nnx.RMSNorm(HIDDEN, rngs=rngs))  # Flax's own layers fit in.
        self.value = nn.Linear(HIDDEN, INNER, split="column", **shared)
        self.gate = nn.Linear(HIDDEN, INNER, split="column", **shared)
        self.taps = nn.Weight(jnp.full((TAPS, INNER), 1 / TAPS, POLICY.param_dtype), tensor_dim=1)
        self.output = nn.Linear(INNER, HIDDEN, split="row", **shared)

    def __call__(self, x, keys):
        # Between column and row layers a rank has all the positions, and some of the features.
        value, gate = nn.project_columns(self.norm(x), self.value, self.gate)
        past, taps = jnp.pad(value, ((0, 0), (TAPS - 1, 0), (0, 0))), self.taps.read(jnp.float32)
        mixed = sum(taps[i] * past[:, i : i + value.shape[1]] for i in range(TAPS))
        return x + nn.dropout(self.output(mixed * jax.nn.silu(gate)), 0.1, keys)


class Model(nn.StagedModel):
    def __init__(self, rngs):
        self.tokens = nn.Embedding(
            VOCABULARY, HIDDEN, policy=POLICY, rngs=rngs, split=True, init_std=0.1
        )
        self.blocks = nnx.List(GatedConvolution(rngs) for _ in range(3))
        self.norm = nn.LayerNorm(HIDDEN, policy=POLICY)

    def begin(self, batch, keys):
        return POLICY.cast_to_compute(self.tokens(batch["ids"]))

    def finish(self, stream, batch, keys):
        logits = self.tokens.logits(self.norm(stream))  # Tied: the first and last stage share it.
        return nn.cross_entropy(logits, batch["targets"], split=True).sum()

    def count(self, batch):
        return batch["targets"].size


def make_batch(seed):
    """The target is the token two places back."""
    ids = np.random.default_rng(seed).integers(1, VOCABULARY, (16, 16), np.int32)
    return {"ids": ids, "targets": np.pad(ids, ((0, 0), (2, 0)))[:, :-2]}


def make_step(mesh, **options):
    tx = optax.chain(optax.clip_by_global_norm(1.0), jaxmp.adamw(0.02, shard_axis="data"))
    return jaxmp.make_train_step(lambda: Model(nnx.Rngs(0)), tx, mesh, **options)


def held_out_loss(step, state):
    total, count = step.evaluate(state, make_batch(1000))
    return total / count


mesh = jaxmp.make_mesh(data=2, tensor=2, pipeline=2)
step = make_step(mesh, microbatches=4, sequence_parallel=True)
state = step.init()
for number in range(80):
    state, metrics = step(state, make_batch(number))
    if number % 20 == 0:
        print(f"step {number + 1}: loss {metrics.loss:.3f}")
print(f"held out, on 8 devices: loss {held_out_loss(step, state):.3f}")

with tempfile.TemporaryDirectory() as folder:
    with jaxmp.Checkpoints(folder, step) as checkpoints:
        checkpoints.save(state)
    single = make_step(jaxmp.make_mesh())
    with jaxmp.Checkpoints(folder, single) as checkpoints:
        restored = checkpoints.restore()
print(f"held out, restored on 1 device: loss {held_out_loss(single, restored):.3f}")
