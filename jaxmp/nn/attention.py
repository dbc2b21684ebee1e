"""Multi-head attention layers, split by heads over the tensor axis."""

from typing import Any, Literal

import jax
from flax import nnx

from jaxmp.mesh import TENSOR, manual_size
from jaxmp.nn import attention_impl
from jaxmp.nn.cache import Cache
from jaxmp.nn.linear import Linear, project_columns
from jaxmp.policy import Policy
from jaxmp.utils import nearest
from jaxmp_kernels import backend, choices, hardware

AttentionImplementation = Literal["auto", "cudnn", "xla"]


def check_heads(heads: int, ranks: int) -> None:
    if heads % ranks:
        raise ValueError(
            f"{heads} heads do not divide among {ranks} tensor ranks. Use a tensor size of "
            f"{nearest.divisors(ranks, heads)}, or {nearest.multiples(heads, ranks)} heads."
        )


class Attention(nnx.Module):
    """What self-attention and cross-attention share. `SelfAttention` describes the options."""

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        policy: Policy,
        rngs: nnx.Rngs,
        head_size: int | None = None,
        scale: float | None = None,
        bias: bool = True,
        dropout: float = 0.0,
        implementation: AttentionImplementation = "auto",
        init_std: float = 0.02,
        output_std: float = 0.02,
    ) -> None:
        if head_size is None and hidden % heads:
            raise ValueError(
                f"hidden {hidden} does not divide into {heads} heads. Use "
                f"{nearest.divisors(heads, hidden)} heads."
            )
        check_heads(heads, jax.sharding.get_abstract_mesh().shape.get(TENSOR, 1))
        self.policy = policy
        self.heads = heads
        self.head_size = head_size or hidden // heads
        self.scale = self.head_size**-0.5 if scale is None else scale
        self.dropout = dropout
        self.implementation = implementation
        # Without a mesh, a model may be made on the host and moved to a GPU later.
        self._why_not_cudnn(hardware.of_mesh() or hardware.H100, training=True)
        # The first scores are equally large under any scale.
        query_std = init_std * (self.head_size**-0.5 / self.scale)
        # Three products, because cuDNN would need copies of the slices of a joint one.
        width = heads * self.head_size
        shared: dict[str, Any] = {"policy": policy, "rngs": rngs, "bias": bias}
        self.query = Linear(hidden, width, split="column", init_std=query_std, **shared)
        self.key = Linear(hidden, width, split="column", init_std=init_std, **shared)
        self.value = Linear(hidden, width, split="column", init_std=init_std, **shared)
        self.output = Linear(width, hidden, split="row", init_std=output_std, **shared)

    def check_mesh(self, mesh: jax.sharding.Mesh) -> None:
        """Refuses a mesh whose tensor axis cannot divide the heads. The training step calls it."""
        check_heads(self.heads, mesh.shape[TENSOR])

    def _why_not_cudnn(
        self, device: hardware.Device, *, training: bool, lengths: tuple[int, ...] = ()
    ) -> str | None:
        """Says why XLA computes the attention, or returns None if cuDNN does."""
        if self.implementation not in ("auto", "cudnn", "xla"):
            raise ValueError(
                f'Unknown attention {self.implementation!r}. Use "auto", "cudnn" or "xla".'
            )
        if self.implementation == "xla":
            return backend.TURNED_OFF
        dropout = self.dropout if training else 0.0
        dtype = self.policy.compute_dtype
        reason = attention_impl.cudnn_unsupported(device, dtype, self.head_size, dropout, lengths)
        if reason and self.implementation == "cudnn":
            raise ValueError(f'cuDNN attention {reason}. Set attention to "auto" or "xla".')
        return reason

    def _project(self, x: jax.Array, keys: jax.Array | None, *layers: Linear) -> list[jax.Array]:
        check_heads(self.heads, manual_size(TENSOR))
        projected = project_columns(x, *layers, keys=keys)
        return [y.reshape(*y.shape[:2], -1, self.head_size) for y in projected]

    def _mix(
        self, operands: attention_impl.Operands, keys: jax.Array | None, *, cached: bool
    ) -> jax.Array:
        operands.check()
        lengths = operands.lengths if operands.needs_matrix else ()
        reason: str | None = "takes no key-value cache"
        if not cached:
            device = backend.target(operands.query)
            reason = self._why_not_cudnn(device, training=keys is not None, lengths=lengths)
        choices.note(attention_impl.CUDNN, reason)
        if reason:
            mixed = attention_impl.with_xla(operands, self.scale, self.dropout, keys)
        else:
            mixed = attention_impl.with_cudnn(operands, self.scale)
        return self.output(mixed.reshape(*mixed.shape[:2], -1), keys)


class SelfAttention(Attention):
    """Multi-head attention from (samples, positions, hidden) to the same. The softmax is fp32.

    Each tensor rank holds some of the heads. With `causal`, no position attends to a later one.

    Args:
        policy, rngs: required, as for every layer with drawn weights.
        head_size: by default hidden over heads.
        scale: multiplies the scores. By default one over the root of the head size.
        bias: whether the four projections have one. By default they do.
        dropout: on the attention weights.
        implementation: "cudnn", "xla", or "auto" for cuDNN wherever it supports the case.
        init_std, output_std: of the initial query, key and value weights, and of the output's.
    """

    def __init__(self, hidden: int, heads: int, *, causal: bool = True, **options: Any) -> None:
        super().__init__(hidden, heads, **options)
        self.causal = causal

    def __call__(
        self,
        x: jax.Array,
        keys: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
        position_bias: jax.Array | None = None,
        cache: Cache | None = None,
    ) -> jax.Array:
        """`mask` says which positions may be attended to.

        It is (samples, positions) and true or 1 at tokens; or (samples,) and counts each row's
        tokens, so that cuDNN skips the padding after them. `position_bias`, (this rank's heads,
        positions, positions), is added to the scores.
        """
        query, key, value = self._project(x, keys, self.query, self.key, self.value)
        first = 0 if cache is None else cache.length
        if cache is not None:
            key, value = cache.append(key, value)
        operands = attention_impl.Operands(
            query, key, value, mask, position_bias, self.causal, first
        )
        return self._mix(operands, keys, cached=cache is not None)


class CrossAttention(Attention):
    """Attends from `x` to `source`, such as an encoder's output.

    It has the options of `SelfAttention`, except `causal`. Its `mask` is that of `source`.
    """

    def __call__(
        self,
        x: jax.Array,
        source: jax.Array,
        keys: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
        cache: Cache | None = None,
    ) -> jax.Array:
        [query] = self._project(x, keys, self.query)
        key, value = (cache and cache.source) or self._project(source, keys, self.key, self.value)
        if cache is not None:
            cache.source = key, value
        return self._mix(
            attention_impl.Operands(query, key, value, mask), keys, cached=cache is not None
        )
