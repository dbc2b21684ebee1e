"""Draws a short sample from a GPT, with a whole forward pass for each token.

Unlike `generate` it runs through the training step, so it needs no rank to hold all blocks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxmp import nn
from jaxmp.models.gpt import GPT


def masked_logits(model: GPT, stream: jax.Array, batch: Mapping[str, jax.Array]) -> jax.Array:
    """The logits at the one position where `batch["mask"]` is true, or zeros without one."""
    chosen = jnp.where(batch["mask"][..., None], model.at_targets(stream), 0).sum((0, 1))
    logits = nn.gather_columns(model.head(chosen)).astype(jnp.float32)
    return jnp.where(batch["mask"].any(), logits, 0)


def sample(
    logits_of: Callable[[dict[str, np.ndarray]], jax.Array],
    prompt: Sequence[int],
    *,
    shape: tuple[int, int],
    choices: int,
    temperature: float,
    seed: int,
) -> Iterator[int]:
    """Yields tokens after `prompt`, each below `choices`.

    `logits_of` gives `masked_logits` for a batch of `shape`.
    """
    tokens, generator = list(prompt), np.random.default_rng(seed)
    while True:
        context = tokens[-shape[1] :]
        ids, mask = np.zeros(shape, np.int32), np.zeros(shape, bool)
        ids[0, : len(context)], mask[0, len(context) - 1] = context, True
        logits = np.asarray(logits_of({"ids": ids, "targets": ids, "mask": mask}))[:choices]
        tokens.append(int(np.argmax(logits / temperature + generator.gumbel(size=choices))))
        yield tokens[-1]
