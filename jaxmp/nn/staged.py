"""The base of models that the training step can cut into pipeline stages."""

from typing import Any

import jax
from flax import nnx

from jaxmp.nn.dropout import fold_keys
from jaxmp.utils.trees import PyTree


class StagedModel(nnx.Module):
    """A model in three parts: `begin`, each of `blocks` in turn, and `finish`.

    They hand on a stream: an array (samples, positions, features), or a pytree of such arrays.
    Each part gets the microbatch and its own dropout `keys`, one for each sample or None.
    Parameters outside `blocks` serve any part, so a table that `begin` and `finish` both use is
    tied. The methods must not read `self.blocks`: a pipeline rank holds only its own.
    """

    blocks: nnx.List[Any]
    encoder_blocks: int = 0
    """In an encoder-decoder, how many blocks the encoder has. The decoder starts a stage."""

    def begin(self, batch: PyTree, keys: jax.Array | None) -> PyTree:
        """The stream that the first block takes."""
        raise _missing(self, "begin(batch, keys)")

    def run_block(self, block: Any, stream: PyTree, batch: PyTree, keys: jax.Array | None) -> Any:
        """The stream after `block`. Override it to pass a mask, or a parameter that all share."""
        return block(stream, keys)

    def finish(self, stream: PyTree, batch: PyTree, keys: jax.Array | None) -> jax.Array:
        """The loss, summed over the microbatch. Or a vector of losses, each with its own count."""
        raise _missing(self, "finish(stream, batch, keys)")

    def count(self, batch: PyTree) -> jax.typing.ArrayLike:
        """How many terms `finish` sums. It must not depend on parameters."""
        raise _missing(self, "count(batch)")

    def stream(self, batch: PyTree, keys: jax.Array | None = None) -> PyTree:
        """What the last block returns."""
        stream = self.begin(batch, fold_keys(keys, 0))
        for number, block in enumerate(self.blocks, 1):
            stream = self.run_block(block, stream, batch, fold_keys(keys, number))
        return stream

    def loss(self, batch: PyTree, keys: jax.Array | None = None) -> jax.Array:
        """All the parts in order, as the training step runs them."""
        return self.finish(self.stream(batch, keys), batch, fold_keys(keys, len(self.blocks) + 1))


def _missing(model: StagedModel, method: str) -> NotImplementedError:
    return NotImplementedError(f"{type(model).__name__} must define {method}.")
