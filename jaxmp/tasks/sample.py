"""Samples a short text from a decoder, with a full forward pass for each token.

Unlike `generate` it runs through the training step, so no pipeline rank has to hold all blocks.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp import nn
from jaxmp.config.schema import TrainConfig
from jaxmp.data.tokenizer import Tokenizer
from jaxmp.models.base import Batch, LanguageModel
from jaxmp.tasks.task import Evaluate

_TEMPERATURE = 0.7


def sample_text(evaluate: Evaluate, config: TrainConfig, tokenizer: Tokenizer, rows: int) -> str:
    """Returns about `config.sample_bytes` characters. Only the first of a batch's rows is used."""
    prompt = tokenizer.encode("\n") if tokenizer.end is None else [tokenizer.end]
    shape, rng = (rows, config.text_lengths[0]), np.random.default_rng(config.seed)
    tokens: list[int] = []
    while max(len(tokens), len(text := tokenizer.decode(tokens))) < config.sample_bytes:
        context = (prompt + tokens)[-shape[1] :]
        ids, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
        ids[0, : len(context)], mask[0, len(context) - 1] = context, True
        batch = {"ids": ids, "targets": ids, "mask": mask}
        logits = np.asarray(evaluate(batch, _masked_logits, microbatches=1)[0])[: tokenizer.size]
        tokens.append(int(np.argmax(logits / _TEMPERATURE + rng.gumbel(size=tokenizer.size))))
    return text


def _masked_logits(model: LanguageModel, hidden: jax.Array, batch: Batch) -> jax.Array:
    """Returns the logits at the one token where `batch["mask"]` is true, or else zeros."""
    chosen = jnp.where(batch["mask"][..., None], model.at_targets(hidden), 0).sum((0, 1))
    logits = nn.gather_columns(model.head(chosen)).astype(jnp.float32)
    return jnp.where(batch["mask"].any(), logits, 0)
