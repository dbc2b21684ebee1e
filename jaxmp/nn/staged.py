"""Defines the base class of models that the training step can split into pipeline stages."""

from typing import Any

import jax
from flax import nnx

from jaxmp.nn.dropout import fold_keys
from jaxmp.utils.trees import PyTree


class StagedModel(nnx.Module):
    """A staged model runs `begin`, then each of `blocks`, and then `finish`.

    They pass on the hidden states, `stream`: an array (batch, sequence, features) or a pytree of
    them. Each also gets the microbatch, and its own dropout `keys`, one per sample or None. Any of
    them may use a parameter outside `blocks`, so an embedding that `begin` and `finish` both use
    is tied. They must not read `self.blocks`, because a pipeline rank holds only some blocks.

    The training step runs these methods one by one. If a subclass overrides `loss` or `stream`,
    the step calls `loss` instead, and refuses pipeline and sequence parallelism.
    """

    blocks: nnx.List[Any]
    encoder_blocks: int = 0
    """An encoder-decoder sets the number of its encoder's blocks. The decoder starts a stage."""

    def begin(self, batch: PyTree, keys: jax.Array | None) -> PyTree:
        """Returns the first block's hidden states, usually the embeddings."""
        raise NotImplementedError(f"{type(self).__name__} must define begin(batch, keys).")

    def run_block(self, block: Any, stream: PyTree, batch: PyTree, keys: jax.Array | None) -> Any:
        """Runs `block`. Override this to pass it a mask, or a parameter that all blocks share."""
        return block(stream, keys)

    def finish(self, stream: PyTree, batch: PyTree, keys: jax.Array | None) -> jax.Array:
        """Returns the microbatch's summed loss, or a vector of losses with a count for each."""
        raise NotImplementedError(f"{type(self).__name__} must define finish(stream, batch, keys).")

    def count(self, batch: PyTree) -> jax.typing.ArrayLike:
        """Returns how many tokens or samples `finish` sums over. It must not read parameters."""
        raise NotImplementedError(f"{type(self).__name__} must define count(batch).")

    def stream(self, batch: PyTree, keys: jax.Array | None = None) -> PyTree:
        """Returns the hidden states after the last block."""
        stream = self.begin(batch, fold_keys(keys, 0))
        for number, block in enumerate(self.blocks, 1):
            stream = self.run_block(block, stream, batch, fold_keys(keys, number))
        return stream

    def loss(self, batch: PyTree, keys: jax.Array | None = None) -> jax.Array:
        """Returns the summed loss, exactly as the training step computes it."""
        return self.finish(self.stream(batch, keys), batch, fold_keys(keys, len(self.blocks) + 1))
