"""LoRA: a linear layer's weight gets a change of low rank."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmp import nn
from jaxmp.models.base import LanguageModel
from jaxmp.nn import matmuls
from jaxmp.nn.linear import LinearAdapter
from jaxmp.peft.method import DROPOUT_SITES, Arrays, LinearMethod, linear_layers
from jaxmp.utils.ranges import POSITIVE, Rate, Width
from jaxmp.utils.trees import KeyPath


@dataclasses.dataclass(frozen=True)
class LoRA(LinearMethod):
    """LoRA: each target layer adds dropout(x) @ A @ B, times alpha / rank. B starts at zero."""

    kind = "lora"

    rank: Width = 8
    """Columns of A and rows of B."""
    alpha: Annotated[float, POSITIVE] = 16.0
    """Over the rank, the factor of the change."""
    dropout: Rate = 0.0
    """On the input of A."""
    targets: tuple[str, ...] = ("query", "key", "value", "output")
    """Any of query, key, value, output, gate, up and down, or parts of paths: mlp, blocks.3."""

    def __post_init__(self) -> None:
        super().__post_init__()
        targets = [self.targets] if isinstance(self.targets, str) else self.targets
        object.__setattr__(self, "targets", tuple(sorted(set(targets))))

    def check(self) -> None:
        super().check()
        if not self.targets:
            raise ValueError("lora.targets is empty. Name at least one layer, such as query.")

    def check_fit(self, model: LanguageModel) -> None:
        super().check_fit(model)
        paths = [path for path, _ in linear_layers(model)]
        for target in self.targets:
            if not any(_names(target, path) for path in paths):
                names = dict.fromkeys(name for path in paths for name in path[:1:-1])
                raise ValueError(
                    f"lora.targets has {target!r}, which names no layer of this model. Use "
                    f"{', '.join(names)}, or a part of a path such as {'.'.join(paths[-1])}."
                )

    def attach(self, model: LanguageModel, rngs: nnx.Rngs) -> None:
        for path, layer in list(linear_layers(model)):
            if any(_names(target, path) for target in self.targets):
                layer.adapter = LowRank(layer, self, DROPOUT_SITES[path[-1]], rngs)

    def absorbed(self, name: str, layer: Mapping[str, Any], adapter: Arrays) -> dict[str, Any]:
        change = adapter["a", "weight"] @ adapter["b", "weight"]
        return {"weight": layer["weight"] + self.alpha / self.rank * change}


class LowRank(LinearAdapter):
    """The factor on the host's split side is split too, so ranks exchange only `rank` features."""

    def __init__(self, host: nn.Linear, method: LoRA, site: int, rngs: nnx.Rngs) -> None:
        (inputs, outputs), is_row = host.weight.shape, host.split == "row"
        self.scale, self.dropout, self.site = method.alpha / method.rank, method.dropout, site
        shared: dict[str, Any] = {"policy": host.policy, "rngs": rngs, "bias": False}
        first, second = (host.split, None) if is_row else (None, host.split)
        self.a = nn.Linear(inputs, method.rank, split=first, init_std=inputs**-0.5, **shared)
        self.b = nn.Linear(method.rank, outputs, split=second, init_std=0, **shared)

    @classmethod
    def after(
        cls, adapters: Sequence[Self], x: jax.Array, ys: Sequence[jax.Array], keys: jax.Array | None
    ) -> list[jax.Array]:
        """Layers that share an input share its dropout, and one product with all their A's."""
        first, is_row = adapters[0], adapters[0].a.split == "row"
        keys = nn.fold_keys(keys, first.site)
        x = nn.dropout(x, first.dropout, keys, split=-1 if is_row else None)
        weights = [adapter.a.weight for adapter in adapters]
        lows = [first.a(x)] if is_row else matmuls.joint_matmul(x, weights, first.a.policy)
        return [
            y + adapter.b(low.astype(jnp.float32) * adapter.scale)
            for adapter, low, y in zip(adapters, lows, ys, strict=True)
        ]


def _names(target: str, path: KeyPath) -> bool:
    return f".{target}." in f".{'.'.join(path)}."
