"""Models and batches small enough to compile in a few seconds."""

import dataclasses

import jax
import numpy as np
from flax import nnx

import jaxmp
from jaxmp.models import BERTConfig, GPTConfig, LlamaConfig, T5Config

SIZES = {"layers": 1, "hidden": 32, "heads": 4, "sequence_length": 8}
SIZES |= {"vocab_size": 29, "pad_vocab_to": 8}
CONFIG = GPTConfig(**SIZES, init_std=0.2)
CONFIGS = {"gpt": CONFIG, "t5": T5Config(**SIZES), "bert": BERTConfig(**SIZES, init_std=0.2)}
CONFIGS["llama"] = LlamaConfig(**SIZES, kv_heads=2, mlp_hidden=48, init_std=0.2)


def make_model(precision="fp32", grad_dtype="fp32", family="gpt", peft=(), **changes):
    """Moves biases, norms and adapters off 0 and 1, where leaving one out would not show."""
    policy = jaxmp.Policy.from_name(precision, grad_dtype=grad_dtype)
    model = dataclasses.replace(CONFIGS[family], **changes).build(policy=policy, rngs=nnx.Rngs(0))
    model = jaxmp.peft.apply(model, *peft) if peft else model
    generator = np.random.default_rng(0)

    def nudge(x):
        moved = np.asarray(x).astype("f4") + 0.1 * generator.normal(size=x.shape)
        return jax.numpy.asarray(moved.astype(x.dtype))

    model = jax.tree.map(nudge, model)
    for path, layer in nnx.iter_graph(model) if family == "t5" else ():
        if path[-1:] == ("query",):  # T5 scales no score, and a saturated softmax is all rounding.
            layer.weight[...] /= 8
    return model


def make_batch(samples=12, seed=0, positions=8, family="gpt"):
    """T5's and BERT's rows are padded, each to its own length. Llama's are packed."""
    generator = np.random.default_rng(seed)
    tokens = generator.integers(0, 29, (samples, positions + 1), np.int32)
    batch = {"ids": tokens[:, :-1], "targets": tokens[:, 1:]}
    if family == "gpt":
        return batch
    if family == "llama":
        starts = generator.random((samples, positions)) < 0.25
        return batch | {"segment_ids": starts.cumsum(1, np.int32)}
    lengths = generator.integers(2, positions + 1, samples, np.int32)
    is_token = np.arange(positions) < lengths[:, None]
    if family == "t5":
        batch = {"decoder_ids": batch["ids"], "targets": batch["targets"], "mask": is_token[::-1]}
        batch = {name: x[:, : positions // 2] for name, x in batch.items()}
        return batch | {"encoder_ids": tokens[:, :0:-1], "attention_mask": lengths}
    labels = generator.integers(-1, 2, samples, np.int32)
    batch |= {"token_type_ids": batch["ids"] % 2, "sentence_order": labels}
    return batch | {"attention_mask": is_token, "mask": is_token & (batch["ids"] > 9)}


@jax.jit
def logits_of(model, batch):
    names = "attention_mask", "token_type_ids", "segment_ids"
    masks = {key: batch[key] for key in names if key in batch}
    return model(*(batch[key] for key in model.INPUTS), **masks)


def mean_loss(model, batch):
    return (model.loss(batch) / model.count(batch)).sum()


def params_of(model):
    return nnx.to_pure_dict(nnx.state(model))


def flat(tree):
    """Joins the leaves, because the key bias's gradient is zero and has no scale of its own."""
    return np.concatenate([np.asarray(x).astype("f8").ravel() for x in jax.tree.leaves(tree)])
