"""IA3: a learned factor for each feature of the keys, the values and the MLP's activation."""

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
"""The layers that get factors."""


@dataclasses.dataclass(frozen=True)
class IA3(LinearMethod):
    """IA3: factors on the keys, the values and the MLP's activation. They start at one."""

    kind = "ia3"

    def attach(self, model: LanguageModel, rngs: nnx.Rngs) -> None:
        for path, layer in list(linear_layers(model)):
            if path[-1] in SCALES_INPUT:
                layer.adapter = Factors(layer, scales_input=SCALES_INPUT[path[-1]])

    def absorbed(self, name: str, layer: Mapping[str, Any], adapter: Arrays) -> dict[str, Any]:
        factors = 1 + adapter["offset",]
        if SCALES_INPUT[name]:
            return {"weight": layer["weight"] * factors[:, None]}
        return {key: x * (factors if key == "bias" else factors[None]) for key, x in layer.items()}


class Factors(LinearAdapter):
    """Stores each factor less one: near 1, bf16 has steps of 0.8%, and decay would lead to 0."""

    def __init__(self, host: nn.Linear, *, scales_input: bool) -> None:
        self.scales_input = scales_input
        features = host.weight.shape[0 if scales_input else 1]
        self.offset = initializers.constant(0, (features,), host.policy, tensor_dim=0)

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
