"""Computes scaled dot-product attention in a Pallas kernel, in cuDNN or in XLA, and chooses one.

The first two never store the matrix of scores. The Pallas kernel has dropout, skips what lies
between documents, and is the faster unless it must pad, but needs Hopper. XLA computes every other
case. Why a case is not fused is recorded for the run's report.
"""

import functools
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxmp.mesh import mark_varying, varying_axes
from jaxmp.nn import cudnn, kernels
from jaxmp.nn.attention_inputs import AttentionInputs
from jaxmp.nn.dropout import LACKS_DRAWN_MASKS, dropout, has_hashed_masks, token_seeds
from jaxmp.utils.ranges import RATE
from jaxmp_kernels import attention as pallas
from jaxmp_kernels import backend, choices, hardware
from jaxmp_kernels.attention import reference

AttentionImplementation = Literal["auto", "pallas", "cudnn", "xla"]

_ARRAY_SCALE = "needs a Python number as its scale, not an array"
# With fewer scores for each head, the Pallas kernel would spend most of its time on padding.
_FEWEST_SCORES = 64 * 64 + 1


class Operands(NamedTuple):
    """Holds the query, key and value, each (batch, sequence, heads, head size), and their mask.

    With grouped queries there are fewer key and value heads, and each serves adjacent query heads.
    """

    query: jax.Array
    key: jax.Array
    value: jax.Array
    inputs: AttentionInputs


def check_implementation(
    implementation: AttentionImplementation,
    dtype: DTypeLike,
    head_size: int,
    scale: float,
    dropout_rate: float,
) -> None:
    """Refuses an unknown `implementation`, or one that no call of this layer could take."""
    if implementation not in get_args(AttentionImplementation):
        raise ValueError(
            f'Unknown attention {implementation!r}. Use "auto", "pallas", "cudnn" or "xla".'
        )
    # Without a mesh an H100 is assumed, because a model may be built on the host and moved later.
    is_emulated = backend.mode().interpret or backend.mode().abstract
    device = hardware.H100 if is_emulated else hardware.of_mesh() or hardware.H100
    if implementation == "cudnn":
        _refuse("cuDNN", cudnn.unsupported(device, dtype, head_size, dropout_rate))
    if implementation == "pallas" and not isinstance(scale, jax.Array):
        unmet = pallas.KERNEL.unmet_need(device)
        _refuse("Pallas", pallas.unsupported(dtype, head_size, scale) or unmet)


def attention(
    operands: Operands,
    *,
    scale: float,
    dropout_rate: float,
    dropout_keys: jax.Array | None,
    implementation: AttentionImplementation,
    causal: bool = False,
    window: int | None = None,
    query_offset: jax.Array | int = 0,
) -> jax.Array:
    """Returns `dropout(softmax(scale * query @ key.T)) @ value`, in the shape of the query."""
    operands.inputs.check(*operands.key.shape[:2])
    query, key, value, inputs = operands = _broadcast(operands)
    (batch, queries, heads, _), keys = query.shape, key.shape[1]
    RATE.check("rate", dropout_rate, "The dropout rate")
    window = window if window is not None and window < keys else None
    settings = pallas.Settings(scale, causal, 0.0 if dropout_keys is None else dropout_rate)
    mask = inputs.visible_keys(batch, queries, keys, window, query_offset)
    arrays = pallas.Operands(query, key, value, mask, inputs.position_bias)
    chosen = _choose(implementation, settings, operands, window)
    if chosen == "pallas":
        if dropout_keys is not None and dropout_rate:
            seeds = token_seeds(dropout_keys, (batch, heads, queries, keys), split=1)
            arrays = arrays._replace(seeds=seeds)
        axes = frozenset().union(*map(varying_axes, jax.tree.leaves(arrays)))
        return pallas.attention(settings, jax.tree.map(lambda x: mark_varying(x, axes), arrays))
    drop = functools.partial(dropout, rate=dropout_rate, keys=dropout_keys, split=1)
    xla = functools.partial(reference.attention, settings, drop=drop, query_offset=query_offset)
    if chosen == "xla":
        return xla(arrays)
    if backend.mode().abstract:
        return cudnn.stand_in(settings, arrays)
    fused = functools.partial(cudnn.attention, settings, inputs=inputs, window=window)
    if hardware.of_mesh(query):
        return fused(arrays)
    # Without a mesh, the arguments of a jitted function may still turn out to lie on the CPU.
    # The checkpoint keeps that branch's scores out of the residuals, which a GPU would hold too.
    return lax.platform_dependent(arrays, cuda=fused, default=jax.checkpoint(xla))


def _broadcast(operands: Operands) -> Operands:
    """Repeats a source that all samples share, and a bias that all heads or queries share."""
    query, key, value, inputs = operands
    if len(key) != len(query):
        if len(key) != 1:
            raise ValueError(
                f"Attention got {len(query)} samples of queries and {len(key)} of keys. Give as "
                "many of each, or one source for all."
            )
        padding = inputs.key_lengths, inputs.key_mask
        key, value, (lengths, mask) = jax.tree.map(
            lambda x: x.repeat(len(query), 0), (key, value, padding)
        )
        inputs = inputs._replace(key_lengths=lengths, key_mask=mask)
    if not isinstance(bias := inputs.position_bias, pallas.Diagonals | None):
        shape = query.shape[2], query.shape[1], key.shape[1]
        from_the_end = zip(bias.shape[::-1], shape[::-1], strict=False)
        if bias.ndim > 3 or any(given not in (1, needed) for given, needed in from_the_end):
            raise ValueError(
                f"position_bias has the shape {bias.shape}. Give (local heads, queries, keys), "
                f"which is {shape}, or a shape that broadcasts to it."
            )
        inputs = inputs._replace(position_bias=jnp.broadcast_to(bias, shape))
    return Operands(query, key, value, inputs)


def _choose(
    implementation: AttentionImplementation,
    settings: pallas.Settings,
    operands: Operands,
    window: int | None,
) -> Literal["pallas", "cudnn", "xla"]:
    """Returns what computes this attention, and records the choice."""
    query, key, _, inputs = operands
    if inputs.cache is not None or implementation == "xla":
        is_cached = inputs.cache is not None
        choices.note(pallas.KERNEL, "takes no key-value cache" if is_cached else backend.TURNED_OFF)
        return "xla"
    if isinstance(settings.scale, jax.Array):
        _refuse("Fused", None if implementation == "auto" else _ARRAY_SCALE)
        choices.note(pallas.KERNEL, _ARRAY_SCALE)
        return "xla"
    shape, device = (query.shape[1], key.shape[1]), backend.target(query)
    has_dense_mask = cudnn.needs_dense_mask(inputs, window)
    is_plain = not has_dense_mask and inputs.position_bias is None
    not_pallas = _why_not_pallas(settings, query, key, is_demanded=implementation == "pallas")
    not_cudnn = cudnn.unsupported(
        device, query.dtype, query.shape[-1], settings.dropout_rate, () if is_plain else shape
    )
    if implementation == "auto":
        # cuDNN takes as they are the shapes that the kernel would have to pad.
        prefers_cudnn = is_plain and not not_cudnn and pallas.needs_padding(*shape, query.shape[-1])
        implementation = "cudnn" if not_pallas or prefers_cudnn else "pallas"
        if not_pallas and not_cudnn:
            is_shared = query.dtype.itemsize != 2 or device.capability is None
            both = f"{not_pallas}, and cuDNN {not_cudnn}"
            choices.note(pallas.KERNEL, not_cudnn if is_shared else both)
            return "xla"
        if not_pallas and has_dense_mask:
            choices.note(cudnn.SKIPPING, not_pallas)
    if implementation == "pallas":
        _refuse("Pallas", not_pallas)
        choices.note(pallas.KERNEL, None)
    else:
        _refuse("cuDNN", not_cudnn)
        choices.note(cudnn.KERNEL, None)
    return implementation


def _why_not_pallas(
    settings: pallas.Settings, query: jax.Array, key: jax.Array, *, is_demanded: bool
) -> str | None:
    queries, keys = query.shape[1], key.shape[1]
    reason = pallas.unsupported(query.dtype, query.shape[-1], settings.scale)
    if settings.dropout_rate and not has_hashed_masks():
        reason = reason or LACKS_DRAWN_MASKS
    if queries * keys < _FEWEST_SCORES and not is_demanded:
        reason = reason or f"needs more than 64 x 64 scores, not {queries} x {keys}"
    if not query.size or not key.size:
        reason = "needs at least one query and one key"
    allowed = None if is_demanded else kernels.implementation()
    return backend.why_not(pallas.KERNEL, allowed, reason, query, key)


def _refuse(library: str, reason: str | None) -> None:
    if reason is not None:
        raise ValueError(f'{library} attention {reason}. Set attention to "auto" or "xla".')
