"""transformers' tiny checkpoints, with adapters that are not the identity."""

import zlib

import jax
import numpy as np
from flax import nnx

import jaxmp
from helpers import PEERS
from jaxmp import peft
from jaxmp.utils import trees

EVERY_LAYER = peft.LoRA(rank=2, alpha=3, targets=("attention", "cross_attention", "mlp"))
CASES = {
    "gpt-lora": ("gpt", peft.LoRA(rank=2, alpha=3, targets=("query", "value", "blocks.1.mlp"))),
    "gpt-ia3": ("gpt", peft.IA3()),
    "gpt-ptuning": ("gpt", peft.PTuning(3, "lstm", 8)),
    "t5-lora": ("t5-gated", EVERY_LAYER),
    "t5-ia3": ("t5-gated", peft.IA3()),
    "t5-ptuning": ("t5-gated", peft.PTuning(3, "mlp", 8)),
    "bert-lora": ("bert-untied", peft.LoRA(rank=2, alpha=3, targets=("key", "output", "down"))),
    "bert-ia3": ("bert-untied", peft.IA3()),
    "bert-ptuning": ("bert-untied", peft.PTuning(3, "embedding")),
    "llama-lora": ("llamas/qwen3", peft.LoRA(rank=2, alpha=3, targets=("attention", "mlp"))),
    "llama-ia3": ("llamas/llama-biases", peft.IA3()),
    "llama-ptuning": ("llamas/llama", peft.PTuning(3, "mlp", 8)),
}


def randomize(model):
    """Seeds NumPy with each weight's name, so that no release of JAX changes the values."""
    state = nnx.state(model, nnx.Param)
    values = {}
    for path, x in trees.by_path(state).items():
        generator = np.random.RandomState(zlib.crc32("/".join(path).encode()))
        values[path] = jax.numpy.asarray((0.3 * generator.normal(size=x.shape)).astype(x.dtype))
    nnx.update(model, trees.rebuild(state, values))
    return model


def tuned(case):
    base, method = CASES[case]
    return randomize(peft.apply(jaxmp.load_pretrained(PEERS / base), method))


def inputs(case):
    """Returns a padded batch without token types, which peft drops beside virtual tokens."""
    found = np.load(PEERS / ("gpt" if "llama" in case else CASES[case][0]) / "answers.npz")
    names = ("ids", "encoder_ids", "decoder_ids", "attention_mask", "targets", "mask")
    return {name: found[name] for name in names if name in found}
