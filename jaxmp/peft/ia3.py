"""IA3 (Liu et al., 2022) trains a scale for each feature of three activations.

A scale is stored as its offset from 1. Near 1, bf16 has steps of 0.8%, and weight decay would pull
a stored scale towards 0.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxmp import nn
from jaxmp.models.base import LanguageModel
from jaxmp.nn import initializers, matmuls
from jaxmp.nn.linear import LINEAR_OUTPUT, LinearAdapter
from jaxmp.peft.method import Arrays, LinearMethod, linear_layers

SCALES_INPUT = {"key": False, "value": False, "down": True}
"""This says of each adapted layer whether its input is scaled, or its output."""


@dataclasses.dataclass(frozen=True)
class IA3(LinearMethod):
    """Scales attention's keys and values and the MLP's activation. The scales start at one."""

    kind = "ia3"

    def attach(self, model: LanguageModel, rngs: nnx.Rngs) -> None:
        for path, layer in list(linear_layers(model)):
            if isinstance(layer, nn.Linear) and path[-1] in SCALES_INPUT:
                layer.adapter = Scales(layer, scales_input=SCALES_INPUT[path[-1]])

    def merged(self, name: str, layer: Mapping[str, Any], adapter: Arrays) -> dict[str, Any]:
        scales = 1 + adapter["offset",]
        if SCALES_INPUT[name]:
            return {"weight": layer["weight"] * scales[:, None]}
        return {key: x * (scales if key == "bias" else scales[None]) for key, x in layer.items()}


class Scales(LinearAdapter):
    def __init__(self, base: nn.Linear, *, scales_input: bool) -> None:
        self.scales_input = scales_input
        features = base.weight.shape[0 if scales_input else 1]
        self.offset = initializers.constant(0, (features,), base.policy, tensor_dim=0)

    def before(self, x: jax.Array) -> jax.Array:
        return self._scaled(x) if self.scales_input else x

    @classmethod
    def after(
        cls, adapters: Sequence[Self], x: jax.Array, ys: Sequence[jax.Array], keys: jax.Array | None
    ) -> list[jax.Array]:
        return [
            y if adapter.scales_input else adapter._scaled(checkpoint_name(y, LINEAR_OUTPUT))
            for adapter, y in zip(adapters, ys, strict=True)
        ]

    def _scaled(self, x: jax.Array) -> jax.Array:
        return matmuls.scale_features(x, 1 + self.offset.read(jnp.float32, beside=x))
