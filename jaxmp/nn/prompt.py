"""Holds p-tuning's virtual tokens, and the table that replaces their encoder outside training."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.nn.derived import DerivingModule, deriving_modules
from jaxmp.parallel.weight import Frozen
from jaxmp.policy import Policy


class InferenceTable(Frozen):
    """Holds the last output of p-tuning's prompt encoder, of shape (virtual tokens, hidden).

    Evaluation, generation and export refresh it, and then read it in place of the encoder.
    """


class Prompt(DerivingModule):
    """Returns the virtual tokens' embeddings, `encoder()`, in fp32."""

    derived = ("table",)

    def __init__(self, encoder: Any, *, policy: Policy) -> None:
        self.policy = policy
        self.encoder = encoder
        self.table = InferenceTable(self._encode(), grad_dtype=policy.grad_dtype)

    def __call__(self) -> jax.Array:
        if self.reads_derived:
            return self.table.read(jnp.float32)
        return self.encoder().astype(jnp.float32)

    def refresh(self) -> None:
        self.table.set_value(self._encode())

    def _encode(self) -> jax.Array:
        return _run(self.encoder).astype(self.policy.param_dtype)


def refresh_tables(model: nnx.Module) -> None:
    for _, module in deriving_modules(model):
        module.refresh()


@jax.jit
def _run(encoder: Any) -> jax.Array:
    return encoder()
