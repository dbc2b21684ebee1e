"""Where a pre-norm branch leaves the residual stream. The norm's kernels do the stream's work."""

from typing import Any

import jax

from jaxmp.mesh import TENSOR, manual_size
from jaxmp.nn.attention import CrossAttention, SelfAttention
from jaxmp.nn.linear import Linear
from jaxmp.nn.mlp import MLP
from jaxmp.nn.norm import LayerNorm, RMSNorm, norm_and_bypass
from jaxmp.parallel.weight import Frozen, LayerVariable, Weight

_LAST_LINEAR: dict[type, str] = {SelfAttention: "output", CrossAttention: "output", MLP: "down"}


def branch(norm: Any, layer: Any, x: jax.Array, *, plain: bool) -> tuple[Any, jax.Array, jax.Array]:
    """`layer`, `norm(x)` and `x`, for the caller to compute `x + layer(norm(x))` from.

    `plain` promises that nothing comes between the layer and that sum. The layer's last bias then
    has the stream's gradient, which the norm's backward pass reads anyway and sums for it.
    """
    if type(norm) not in (LayerNorm, RMSNorm):
        return layer, norm(x), x
    name = _LAST_LINEAR.get(type(layer), "")
    last: Any = getattr(layer, name, None)
    if not (plain and type(last) is Linear and x.dtype == last.policy.compute_dtype):
        return layer, *norm_and_bypass(norm, x)
    bias = last.bias if isinstance(last.bias, Weight) and last.adapter is None else None
    if bias is not None:
        layer = _replaced(layer, (name, "bias"), Frozen(bias.operands(beside=x)[0]))
    # The last product adds itself to the stream in place, while the backward pass needs the old
    # one. The norm's kernel writes a second more cheaply than XLA copies it.
    return layer, *norm_and_bypass(norm, x, bias, copy=manual_size(TENSOR) == 1)


def _replaced(module: Any, names: tuple[str, ...], variable: Frozen) -> Any:
    """A new module, since Flax lets none be changed within another trace than its own."""
    path = tuple(map(jax.tree_util.GetAttrKey, names))
    return jax.tree.map_with_path(
        lambda at, old: variable if at == path else old,
        module,
        is_leaf=lambda node: isinstance(node, LayerVariable),
    )
