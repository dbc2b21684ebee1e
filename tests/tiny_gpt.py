"""A GPT and a batch small enough to compile in a few seconds."""

import dataclasses

import jax
import numpy as np
from flax import nnx

import jaxmp
from jaxmp.models import GPT, GPTConfig

CONFIG = GPTConfig(
    layers=1, hidden=32, heads=4, sequence_length=8, vocab_size=29, pad_vocab_to=8, init_std=0.2
)


def make_model(precision="fp32", grad_dtype="fp32", **changes):
    """Its biases and norms are moved off 0 and 1, where a missing term would not show."""
    policy = jaxmp.Policy.from_name(precision, grad_dtype=grad_dtype)
    model = GPT(dataclasses.replace(CONFIG, **changes), policy=policy, rngs=nnx.Rngs(0))
    generator = np.random.default_rng(0)

    def nudge(x):
        moved = np.asarray(x).astype("f4") + 0.1 * generator.normal(size=x.shape)
        return jax.numpy.asarray(moved.astype(x.dtype))

    return jax.tree.map(nudge, model)


def make_batch(samples=12, seed=0, positions=8):
    tokens = np.random.default_rng(seed).integers(0, 29, (samples, positions + 1), np.int32)
    return {"ids": tokens[:, :-1], "targets": tokens[:, 1:]}


def params_of(model):
    return nnx.to_pure_dict(nnx.state(model))


def flat(tree):
    """One vector: the key's bias has a gradient of zero, so it has no scale of its own."""
    return np.concatenate([np.asarray(x).astype("f8").ravel() for x in jax.tree.leaves(tree)])
