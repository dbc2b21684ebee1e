"""A Llama in NumPy's float64, written from the papers, that runs one sample at a time."""

import math

import numpy as np
from flax import nnx


def frequencies(config):
    """Follows Llama 3's and YaRN's definitions by wavelength, one pair of features at a time."""
    size, factor, original = config.head_width, config.rope_factor, config.rope_original_positions
    found = []
    for pair in range(size // 2):
        frequency = config.rope_theta ** (-2 * pair / size)
        kept = float(config.rope_scaling == "none")
        if config.rope_scaling == "llama3":
            low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
            kept = np.interp(original / (2 * math.pi / frequency), [low, high], [0, 1])
        if config.rope_scaling == "yarn":
            fast, slow = (
                size * math.log(original / (turns * 2 * math.pi)) / 2 / math.log(config.rope_theta)
                for turns in (config.rope_beta_fast, config.rope_beta_slow)
            )
            kept = np.interp(pair, [max(math.floor(fast), 0), math.ceil(slow)], [1, 0])
        found.append(kept * frequency + (1 - kept) * frequency / factor)
    return np.array(found)


def logits(model, ids, prefix=None):
    """Returns one sample's logits. `prefix` has embeddings that precede it, and get no logits."""
    config, w = model.config, nnx.to_pure_dict(nnx.state(model))
    f8 = lambda x: np.asarray(x).astype("f8")  # noqa: E731

    def linear(layer, x):
        return x @ f8(layer["weight"]) + f8(layer.get("bias", 0))

    def norm(layer, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps) * f8(layer["scale"])

    x = f8(w["tokens"]["weight"])[ids]
    x = x if prefix is None else np.concatenate([f8(prefix), x])
    distances = np.arange(len(x))[:, None] - np.arange(len(x))
    turn = np.exp(1j * np.arange(len(x))[:, None, None] * frequencies(config))
    turn *= 1 + 0.1 * math.log(config.rope_factor) * (config.rope_scaling == "yarn")
    for number, block in w["blocks"].items():
        layer, h = block["attention"], norm(block["attention_norm"], x)
        q, k, v = (
            linear(layer[name], h).reshape(len(x), -1, config.head_width)
            for name in ("query", "key", "value")
        )
        if config.qk_norm:
            q, k = norm(layer["query_norm"], q), norm(layer["key_norm"], k)
        q, k = ((a + 1j * b) * turn for a, b in (np.split(y, 2, -1) for y in (q, k)))
        k, v = (y.repeat(config.heads // y.shape[1], 1) for y in (k, v))
        scores = np.einsum("qhd,khd->hqk", q, k.conj()).real / math.sqrt(config.head_width)
        has_window = config.window and number in (config.window_layers or [number])
        reach = config.window if has_window else math.inf
        weights = np.exp(scores - scores.max()) * ((distances >= 0) & (distances < reach))
        mixed = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
        x = x + linear(layer["output"], mixed.reshape(len(x), -1))
        h, mlp = norm(block["mlp_norm"], x), block["mlp"]
        gate = linear(mlp["gate"], h)
        x = x + linear(mlp["down"], gate / (1 + np.exp(-gate)) * linear(mlp["up"], h))
    head = f8(w.get("output", w["tokens"])["weight"])[: config.vocab_size]
    return (norm(w["final_norm"], x) @ head.T)[-len(ids) :]
