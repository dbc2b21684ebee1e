"""Defines the multi-head attention layers, whose heads are sharded over the tensor axis."""

from typing import Any

import jax
from flax import nnx

from jaxmp.mesh import TENSOR, manual_size
from jaxmp.nn import attention_impl
from jaxmp.nn.attention_impl import AttentionImplementation, Operands
from jaxmp.nn.attention_inputs import AttentionInputs
from jaxmp.nn.cache import Cache
from jaxmp.nn.head_norm import norm_and_rotate
from jaxmp.nn.linear import Linear, project_columns
from jaxmp.nn.norm import HeadNorm
from jaxmp.nn.rotary import Rotary
from jaxmp.policy import Policy
from jaxmp.utils import nearest
from jaxmp.utils.ranges import COUNT


def check_heads(heads: int, kv_heads: int, ranks: int) -> None:
    if heads % kv_heads:
        raise ValueError(
            f"{heads} query heads do not form equal groups for {kv_heads} key-value heads. Use "
            f"{nearest.divisors(kv_heads, heads)} key-value heads."
        )
    if kv_heads < heads and kv_heads % ranks:
        sizes = ", ".join(map(str, nearest.all_divisors(kv_heads)))
        raise ValueError(
            f"{kv_heads} key-value heads do not divide among {ranks} tensor ranks. The tensor "
            f"sizes that do are {sizes}. Give the other devices to the data or the pipeline axis."
        )
    if heads % ranks:
        raise ValueError(
            f"{heads} heads do not divide among {ranks} tensor ranks. Use a tensor size of "
            f"{nearest.divisors(ranks, heads)}, or {nearest.multiples(heads, ranks)} heads."
        )


class Attention(nnx.Module):
    """Holds what `SelfAttention`, which describes the options, and `CrossAttention` share."""

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        policy: Policy,
        rngs: nnx.Rngs,
        kv_heads: int | None = None,
        head_size: int | None = None,
        scale: float | None = None,
        bias: bool = True,
        output_bias: bool | None = None,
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
        self.kv_heads = heads if kv_heads is None else kv_heads
        COUNT.check("kv_heads", self.kv_heads)
        check_heads(heads, self.kv_heads, jax.sharding.get_abstract_mesh().shape.get(TENSOR, 1))
        if isinstance(scale, int | float) and scale == 0:
            raise ValueError("A scale of 0 would make all scores equal. Give another, or None.")
        self.policy = policy
        self.heads = heads
        self.head_size = head_size or hidden // heads
        self.scale = self.head_size**-0.5 if scale is None else scale
        self.dropout = dropout
        self.implementation = implementation
        attention_impl.check_implementation(
            implementation, policy.compute_dtype, self.head_size, self.scale, dropout
        )
        # This keeps the initial scores equally large whatever `scale` is.
        query_std = init_std * (self.head_size**-0.5 / self.scale)
        # Q, K and V are separate matmuls, because cuDNN would need copies of a fused one's slices.
        width, kv_width = heads * self.head_size, self.kv_heads * self.head_size
        shared: dict[str, Any] = {"policy": policy, "rngs": rngs, "bias": bias}
        self.query = Linear(hidden, width, split="column", init_std=query_std, **shared)
        self.key = Linear(hidden, kv_width, split="column", init_std=init_std, **shared)
        self.value = Linear(hidden, kv_width, split="column", init_std=init_std, **shared)
        shared["bias"] = bias if output_bias is None else output_bias
        self.output = Linear(width, hidden, split="row", init_std=output_std, **shared)

    def check_mesh(self, mesh: jax.sharding.Mesh) -> None:
        """Refuses a mesh whose tensor axis cannot divide the heads. The training step calls it."""
        check_heads(self.heads, self.kv_heads, mesh.shape[TENSOR])

    def _project(
        self, x: jax.Array, dropout_keys: jax.Array | None, *layers: Linear
    ) -> list[jax.Array]:
        """Returns each layer's projection of `x` as (batch, sequence, local heads, head size)."""
        check_heads(self.heads, self.kv_heads, manual_size(TENSOR))
        projected = project_columns(x, *layers, keys=dropout_keys)
        return [y.reshape(*y.shape[:2], -1, self.head_size) for y in projected]

    def _attend(self, operands: Operands, keys: jax.Array | None, **options: Any) -> jax.Array:
        """Computes attention, with the dropout `keys`, and applies the output projection."""
        context = attention_impl.attention(
            operands,
            scale=self.scale,
            dropout_rate=self.dropout,
            dropout_keys=keys,
            implementation=self.implementation,
            **options,
        )
        return self.output(context.reshape(*context.shape[:2], -1), keys)


class SelfAttention(Attention):
    """Applies multi-head self-attention to (batch, sequence, hidden), with the softmax in fp32.

    Each tensor rank holds some of the heads. With `causal`, no token attends to a later one.

    Args:
        policy, rngs: required, as for every layer with random initial weights.
        kv_heads: the number of key and value heads. Fewer than `heads` give grouped queries.
        head_size: defaults to `hidden // heads`.
        scale: multiplies the scores, and defaults to `head_size ** -0.5`.
        bias: gives each of the four projections a bias, and defaults to True.
        output_bias: overrides `bias` for the output projection.
        rotary: a `Rotary` that turns the queries and keys by their positions.
        qk_norm: applies an RMSNorm, with `norm_eps`, to each head's query and key before that.
        window: a token attends only to this many of the latest tokens, itself included.
        dropout: the dropout rate of the attention probabilities.
        implementation: "pallas", "cudnn", "xla", or "auto" for the first that supports the case.
        init_std: the standard deviation of the initial query, key and value weights.
        output_std: that of the initial output weights.
    """

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        causal: bool = True,
        rotary: Rotary | None = None,
        qk_norm: bool = False,
        norm_eps: float = 1e-6,
        window: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(hidden, heads, **options)
        if isinstance(rotary, Rotary):
            rotary.check(self.head_size)
        elif rotary is not None:
            raise TypeError(f"rotary is {rotary!r}. Give a Rotary, such as Rotary(theta=10_000.0).")
        if window is not None:
            COUNT.check("window", window)
            if not causal:
                raise ValueError("A sliding window looks back only, so it needs causal=True.")
        self.causal = causal
        # These are private, because a subclass may have a `window` or a `rotary` of its own.
        self.__rotary, self.__window, self.__qk_norm = rotary, window, qk_norm
        if qk_norm:
            self.query_norm = HeadNorm(self.head_size, policy=self.policy, eps=norm_eps)
            self.key_norm = HeadNorm(self.head_size, policy=self.policy, eps=norm_eps)

    def __call__(
        self,
        x: jax.Array,
        keys: jax.Array | None = None,
        *,
        mask: jax.Array | None = None,
        position_bias: jax.Array | None = None,
        cache: Cache | None = None,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """Attends from each token of `x` to the others. `keys` are dropout keys, one per sample.

        `mask` hides padding. It is either (batch, sequence) and true or 1 at tokens, or (batch,)
        with each sample's number of tokens, which cuDNN takes faster.
        `position_bias`, of shape (local heads, sequence, sequence), is added to the scores.

        `segment_ids`, (batch, sequence), packs several samples into a row. Attention and the rotary
        positions restart wherever the id changes. `positions` gives other rotary positions.
        """
        inputs = AttentionInputs.of(mask, position_bias=position_bias, cache=cache)
        inputs = inputs._replace(positions=positions, segment_ids=segment_ids)
        return self.call_with(x, keys, inputs)

    def call_with(
        self, x: jax.Array, dropout_keys: jax.Array | None, inputs: AttentionInputs
    ) -> jax.Array:
        """Runs the layer. A variant of attention overrides this method, which gets all `inputs`."""
        with jax.named_scope("attention"):
            query, key, value = self._project(x, dropout_keys, self.query, self.key, self.value)
            if self.__rotary is not None:
                if inputs.segment_ids is not None:  # The positions are computed from them.
                    inputs.check(*key.shape[:2])
                positions = inputs.query_positions(query.shape[1])
                if self.__qk_norm:
                    query = norm_and_rotate(self.query_norm, self.__rotary, query, positions)
                    key = norm_and_rotate(self.key_norm, self.__rotary, key, positions)
                else:
                    query, key = self.__rotary(query, positions), self.__rotary(key, positions)
            elif self.__qk_norm:
                query, key = self.query_norm(query), self.key_norm(key)
            masks = {"causal": self.causal, "window": self.__window}
            offset = inputs.query_offset
            if inputs.cache is not None:
                key, value = inputs.cache.append(key, value)
            operands = Operands(query, key, value, inputs)
            return self._attend(operands, dropout_keys, query_offset=offset, **masks)


def window_of(layer: SelfAttention) -> int | None:
    """Returns the layer's window. It is no attribute, since a subclass may have one so named."""
    return vars(layer)["_SelfAttention__window"]


class CrossAttention(Attention):
    """Attends from `x` to `source`, such as an encoder's output.

    It has the options of `SelfAttention`, except `causal`, `rotary`, `qk_norm` and `window`. Its
    `mask` hides padding in `source`.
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
        return self.call_with(x, source, keys, AttentionInputs.of(mask, cache=cache))

    def call_with(
        self,
        x: jax.Array,
        source: jax.Array,
        dropout_keys: jax.Array | None,
        inputs: AttentionInputs,
    ) -> jax.Array:
        """Runs the layer. With a cache, `source` is projected in the first call only."""
        with jax.named_scope("cross_attention"):
            [query] = self._project(x, dropout_keys, self.query)
            cached = None if inputs.cache is None else inputs.cache.source
            key, value = cached or self._project(source, dropout_keys, self.key, self.value)
            if inputs.cache is not None:
                inputs.cache.source = key, value
            return self._attend(Operands(query, key, value, inputs), dropout_keys)
