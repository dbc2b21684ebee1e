"""Defines the embedding layer, which can also serve as the LM head."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp.mesh import TENSOR, manual_index
from jaxmp.nn import initializers, matmuls
from jaxmp.parallel.collectives import (
    enter_tensor_region,
    gather_columns,
    gather_positions,
    leave_tensor_region,
)
from jaxmp.policy import Policy
from jaxmp_kernels import backend


class Embedding(nnx.Module):
    """Embeds `size` token ids, with zero rows up to a multiple of `pad_to` for fast matmuls.

    With `split=True` the vocabulary is sharded over the tensor axis, as in Megatron's
    `VocabParallelEmbedding`. With `bias`, `logits` adds one.
    """

    def __init__(
        self,
        size: int,
        features: int,
        *,
        policy: Policy,
        rngs: nnx.Rngs,
        pad_to: int = 1,
        split: bool = False,
        bias: bool = False,
        init_std: float = 0.02,
    ) -> None:
        self.policy = policy
        self.size = size
        self.split = split
        rows, dim = -(-size // pad_to) * pad_to, 0 if split else None
        self.weight = initializers.normal(
            rngs.params(), (rows, features), init_std, policy, dim, drawn_rows=size
        )
        self.bias = nnx.data(initializers.constant(0, (rows,), policy, dim) if bias else None)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """Looks up `ids`, in fp32 for the caller to sum and round. An id out of range gives NaN."""
        if not jnp.issubdtype(ids.dtype, jnp.integer):
            raise TypeError(f"Token ids must be integers, not {ids.dtype}. Cast them to int32.")
        with jax.named_scope("embedding"):
            ids = jnp.asarray(ids, jnp.int32)
            rank = manual_index(TENSOR) if self.split else 0
            local_ids = (gather_positions(ids) if self.split else ids) - rank * self.weight.shape[0]
            weight, sink = self.weight.operands(beside=local_ids)
            rows = _look_up(sink.dtype, local_ids, weight, sink)
            rows = leave_tensor_region(rows) if self.split else rows
            return jnp.where(((ids >= 0) & (ids < self.size))[..., None], rows, jnp.nan)

    def logits(self, x: jax.Array) -> jax.Array:
        """Returns `x @ weight.T` with the padding's columns. If split, it returns this rank's."""
        with jax.named_scope("lm_head"):
            x = enter_tensor_region(x) if self.split else x
            logits = matmuls.matmul(x, self.weight, self.policy, transpose=True)
            return logits if self.bias is None else matmuls.add_bias(logits, self.bias)

    def gather_logits(self, logits: jax.Array) -> jax.Array:
        """Gathers all tensor ranks' columns of `logits`, and removes the padding."""
        logits = gather_columns(logits) if self.split else logits
        *rows, columns = matmuls.spec_of(logits)
        if columns is not None:
            logits = jax.reshard(logits, matmuls.sharded(logits, tuple(rows)))
        return logits[..., : self.size]


def unpadded_rows(model: nnx.Module) -> dict[tuple[str, ...], int]:
    """Returns the vocabulary size of each parameter whose padding may differ between meshes."""
    return {
        (*map(str, path), name): node.size
        for path, node in nnx.iter_graph(model)
        if isinstance(node, Embedding) and node.split
        for name in ("weight", "bias")
        if getattr(node, name) is not None
    }


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _look_up(
    sink_dtype: jnp.dtype, ids: jax.Array, weight: jax.Array, sink: jax.Array
) -> jax.Array:
    """Gathers rows, with zeros for those on another rank. Their gradient is summed in fp32."""
    sharding = matmuls.sharded(weight, (*matmuls.spec_of(ids), None))
    rows = weight.at[ids].get(
        mode="fill", fill_value=0, wrap_negative_indices=False, out_sharding=sharding
    )
    return rows.astype(jnp.float32)


def _forward(sink_dtype: jnp.dtype, ids: jax.Array, weight: jax.Array, sink: jax.Array) -> Any:
    return _look_up(sink_dtype, ids, weight, sink), (ids, weight)


def _backward(sink_dtype: jnp.dtype, saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> Any:
    ids, weight = saved
    if sink_dtype != jnp.float32 and 0 < ids.size < len(weight) and backend.is_local(ids, weight):
        return None, None, _narrow_gradient(ids.ravel(), grad, jnp.zeros_like(weight, sink_dtype))
    sharding = matmuls.sharded(weight, matmuls.spec_of(weight))
    rows = jnp.zeros_like(weight, jnp.float32).at[ids]
    summed = rows.add(grad, mode="drop", wrap_negative_indices=False, out_sharding=sharding)
    return None, None, summed.astype(sink_dtype)


def _narrow_gradient(ids: jax.Array, grad: jax.Array, zeros: jax.Array) -> jax.Array:
    """Sums the rows of each id in fp32, but without an fp32 array of the table's size.

    They are summed at the id's first occurrence, and only those sums are rounded and scattered.
    """
    options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    tokens, grad = jnp.arange(ids.size), grad.reshape(ids.size, -1)
    firsts = jnp.full(len(zeros), ids.size).at[ids].min(tokens, **options)
    first = firsts.at[ids].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    sums = jnp.zeros_like(grad).at[first].add(grad, **options).astype(zeros.dtype)
    return zeros.at[jnp.where(first == tokens, ids, -1)].add(sums, **options)


_look_up.defvjp(_forward, _backward)
