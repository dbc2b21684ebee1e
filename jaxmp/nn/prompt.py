"""Virtual tokens, and the table that stands in for their encoder in evaluation and generation."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.parallel.weight import Frozen
from jaxmp.policy import Policy
from jaxmp.utils.trees import KeyPath

_reads_tables = jax.make_user_context(False)


class InferenceTable(Frozen):
    """The virtual tokens that p-tuning's encoder last gave, of shape (tokens, hidden).

    Evaluation, generation and export refresh it, and then read it in place of the encoder.
    """


class Prompt(nnx.Module):
    """Gives `encoder()`, of shape (virtual tokens, hidden), in fp32."""

    def __init__(self, encoder: Any, *, policy: Policy) -> None:
        self.policy = policy
        self.encoder = encoder
        self.table = InferenceTable(self._encoded(), grad_dtype=policy.grad_dtype)

    def __call__(self) -> jax.Array:
        if _reads_tables.value:
            return self.table.read(jnp.float32)
        return self.encoder().astype(jnp.float32)

    def refresh(self) -> None:
        self.table.set_value(self._encoded())

    def _encoded(self) -> jax.Array:
        return _run(self.encoder).astype(self.policy.param_dtype)


def reading_tables() -> AbstractContextManager[None]:
    """For a caller that has refreshed them, and takes no gradient."""
    return _reads_tables(True)


def prompts(model: nnx.Module) -> Iterator[tuple[KeyPath, Prompt]]:
    for path, node in nnx.iter_graph(model):
        if isinstance(node, Prompt):
            yield tuple(map(str, path)), node


def refresh_tables(model: nnx.Module) -> None:
    for _, prompt in prompts(model):
        prompt.refresh()


@jax.jit
def _run(encoder: Any) -> jax.Array:
    return encoder()
