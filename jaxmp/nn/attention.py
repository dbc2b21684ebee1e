"""Multi-head self-attention, split by heads over the tensor axis."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp import nearest
from jaxmp.mesh import TENSOR, manual_size
from jaxmp.nn.dropout import dropout
from jaxmp.nn.linear import Linear, project_columns
from jaxmp.nn.products import precision
from jaxmp.policy import Policy
from jaxmp_kernels.backend import compute_capability

AttentionImplementation = Literal["auto", "cudnn", "xla"]


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        raise ValueError(
            f"{heads} heads do not divide among {ranks} tensor ranks. Use a tensor size of "
            f"{nearest.divisors(ranks, heads)}, or {nearest.multiples(heads, ranks)} heads."
        )


class SelfAttention(nnx.Module):
    """From (samples, positions, hidden) to the same. The softmax is fp32.

    `implementation="auto"` takes cuDNN's fused attention where `cudnn_obstacle` finds none.
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        policy: Policy,
        rngs: nnx.Rngs,
        causal: bool = True,
        dropout: float = 0.0,
        implementation: AttentionImplementation = "auto",
        init_std: float = 0.02,
        output_std: float = 0.02,
    ) -> None:
        if hidden % heads:
            raise ValueError(
                f"hidden {hidden} does not divide into {heads} heads. Use "
                f"{nearest.divisors(heads, hidden)} heads."
            )
        check_heads(heads, jax.sharding.get_abstract_mesh().shape.get(TENSOR, 1))
        self.policy = policy
        self.heads = heads
        self.head_size = hidden // heads
        self.causal = causal
        self.dropout = dropout
        self.implementation = implementation
        self.uses_cudnn(training=True)
        # Three products, because cuDNN would need copies of the slices of a joint one.
        shared: dict[str, Any] = {"policy": policy, "rngs": rngs}
        self.query = Linear(hidden, hidden, split="column", init_std=init_std, **shared)
        self.key = Linear(hidden, hidden, split="column", init_std=init_std, **shared)
        self.value = Linear(hidden, hidden, split="column", init_std=init_std, **shared)
        self.output = Linear(hidden, hidden, split="row", init_std=output_std, **shared)

    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        projected = project_columns(x, self.query, self.key, self.value)
        query, key, value = map(self._split_heads, projected)
        if self.uses_cudnn(training=keys is not None):
            mixed = jax.nn.dot_product_attention(
                query, key, value, is_causal=self.causal, implementation="cudnn"
            )
        else:
            mixed = self._attend(query, key, value, keys)
        return self.output(mixed.reshape(*mixed.shape[:2], -1))

    def uses_cudnn(self, *, training: bool) -> bool:
        if self.implementation not in ("auto", "cudnn", "xla"):
            raise ValueError(
                f'Unknown attention {self.implementation!r}. Use "auto", "cudnn" or "xla".'
            )
        if self.implementation == "xla":
            return False
        obstacle = self.cudnn_obstacle(training=training)
        if obstacle and self.implementation == "cudnn":
            raise ValueError(f'cuDNN attention {obstacle}. Set attention to "auto" or "xla".')
        return obstacle is None

    def cudnn_obstacle(self, *, training: bool) -> str | None:
        if self.policy.compute_dtype == jnp.float32:
            return "needs a 16-bit compute dtype"
        if self.head_size % 8 or self.head_size > 128:
            return f"needs a head size that is a multiple of 8 up to 128, not {self.head_size}"
        if training and self.dropout:
            return "has no dropout that follows a JAX key"
        if (compute_capability() or 0) < 8:
            return "needs an NVIDIA GPU from the A100 on"
        return None

    def _split_heads(self, x: jax.Array) -> jax.Array:
        check_heads(self.heads, manual_size(TENSOR))
        return x.reshape(*x.shape[:2], -1, self.head_size)

    def _attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, keys: jax.Array | None
    ) -> jax.Array:
        exactness = precision(query.dtype)
        scores = jnp.einsum(
            "bqhd,bkhd->bhqk", query, key, precision=exactness, preferred_element_type=jnp.float32
        )
        scores *= self.head_size**-0.5
        if self.causal:
            scores = jnp.where(jnp.tri(scores.shape[-1], dtype=bool)[None, None], scores, -jnp.inf)
        weights = dropout(jax.nn.softmax(scores), self.dropout, keys, split=1)
        return jnp.einsum(
            "bhqk,bkhd->bqhd", weights.astype(value.dtype), value, precision=exactness
        )
