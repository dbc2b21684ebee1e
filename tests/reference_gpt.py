"""GPT-2's forward pass in float64 NumPy, and in plain fp32 JAX for its gradients."""

import jax
import numpy as np


def logits(params, ids, config, xp=np):
    def norm(x, p):
        centred = x - x.mean(-1, keepdims=True)
        return centred / xp.sqrt(x.var(-1, keepdims=True) + 1e-5) * p["scale"] + p["bias"]

    def linear(x, p):
        return x @ p["weight"] + p["bias"]

    samples, positions = ids.shape
    x = params["tokens"]["weight"][ids] + params["positions"]["weight"][:positions]
    for block in params["blocks"].values():
        normed, attention = norm(x, block["attention_norm"]), block["attention"]
        q, k, v = (
            linear(normed, attention[name])
            .reshape(samples, positions, config.heads, -1)
            .swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        weights = xp.exp(q @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5) * np.tri(positions)
        mixed = (weights / weights.sum(-1, keepdims=True)) @ v
        x = x + linear(mixed.swapaxes(1, 2).reshape(x.shape), attention["output"])
        up = linear(norm(x, block["mlp_norm"]), block["mlp"]["up"])
        gelu = up / 2 * (1 + xp.tanh((2 / np.pi) ** 0.5 * (up + 0.044715 * up**3)))
        x = x + linear(gelu, block["mlp"]["down"])
    table = params["tokens" if config.tie_embeddings else "output"]["weight"]
    return norm(x, params["final_norm"]) @ table[: config.vocab_size].T


def mean_loss(params, batch, config):
    log_p = jax.nn.log_softmax(logits(params, batch["ids"], config, jax.numpy))
    return -jax.numpy.take_along_axis(log_p, batch["targets"][..., None], -1).mean()
