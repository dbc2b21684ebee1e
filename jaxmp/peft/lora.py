"""LoRA (Hu et al., 2021) trains a low-rank change A @ B to a frozen linear layer.

Under tensor parallelism, A is sharded like a row-parallel base layer and B like a column-parallel
one. The other matrix is replicated, so the ranks exchange only `rank` features per token.
"""

import dataclasses
import fnmatch
import inspect
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any, Self

import jax
from flax import nnx

from jaxmp import nn
from jaxmp.nn import matmuls
from jaxmp.nn.linear import LowRankAdapter, WideLinear
from jaxmp.peft.flax_lora import FlaxLinear, LowRankDot
from jaxmp.peft.method import Arrays, LinearMethod, dropout_site, linear_layers
from jaxmp.utils.ranges import Positive, Rate, Width
from jaxmp.utils.trees import KeyPath


@dataclasses.dataclass(frozen=True)
class LoRA(LinearMethod):
    """Adds dropout(x) @ A @ B * alpha / rank to each target layer. B starts at zero."""

    kind = "lora"
    fits_any_model = True

    rank: Width = 8
    """Rank of the low-rank update: the columns of A and the rows of B."""
    alpha: Positive = 16.0
    """Scale of the update, which is multiplied by alpha / rank."""
    dropout: Rate = 0.0
    """Dropout on the input of A."""
    targets: tuple[str, ...] = ("query", "key", "value", "output")
    """Layers to adapt: query, key, value, output, gate, up, down, or a subpath like blocks.3."""

    def __post_init__(self) -> None:
        super().__post_init__()
        targets = [self.targets] if isinstance(self.targets, str) else self.targets
        object.__setattr__(self, "targets", tuple(sorted(set(targets))))

    def check(self) -> None:
        super().check()
        if not self.targets:
            raise ValueError("lora.targets is empty. Name at least one layer, such as query.")

    def check_fit(self, model: nnx.Module) -> None:
        super().check_fit(model)
        if not (layers := dict(linear_layers(model))):
            raise ValueError(
                "LoRA adapts the layers jaxmp.nn.Linear, nnx.Linear and nnx.LinearGeneral, and "
                f"this {type(model).__name__} has none. Build its projections from one of them."
            )
        for target in self.targets:
            if not any(_matches(target, *item) for item in layers.items()):
                names = {name: None for path in layers for name in path[::-1] if not name.isdigit()}
                raise ValueError(
                    f"lora.targets has {target!r}, which names no layer of this model. Use "
                    f"{', '.join([*names, '* for all layers'])}, or a part of a path such as "
                    f"{'.'.join(list(layers)[-1])}."
                )
        for path, layer in self._chosen(model):
            if getattr(layer, "dot_general_cls", None) is not None:
                raise ValueError(
                    f"LoRA cannot adapt {'.'.join(path)}, which has a dot_general_cls. Give the "
                    "layer a dot_general in its place, or leave it out of lora.targets."
                )
            if reader := _own_reader_of_weight(layer):
                raise ValueError(
                    f"LoRA cannot adapt {'.'.join(path)}, because {reader} reads the layer's "
                    "weight itself, and so bypasses an adapter. Multiply with "
                    "super().__call__(x) there, or leave the layer out of lora.targets."
                )

    def attach(self, model: nnx.Module, rngs: nnx.Rngs) -> None:
        for path, layer in self._chosen(model):
            if isinstance(layer, nn.Linear):
                layer.adapter = LowRank(layer, self, dropout_site("".join(path[-1:])), rngs)
            else:
                adapter = LowRankDot(layer, self.rank, self.alpha / self.rank, self.dropout, rngs)
                layer.dot_general = nnx.data(adapter)

    def _chosen(self, model: nnx.Module) -> list[tuple[KeyPath, nn.Linear | FlaxLinear]]:
        layers = linear_layers(model)
        return [item for item in layers if any(_matches(x, *item) for x in self.targets)]

    def merged(self, name: str, layer: Mapping[str, Any], adapter: Arrays) -> dict[str, Any]:
        change = adapter["a", "weight"] @ adapter["b", "weight"]
        return {"weight": layer["weight"] + self.alpha / self.rank * change}


class LowRank(LowRankAdapter):
    def __init__(self, base: nn.Linear, method: LoRA, site: int, rngs: nnx.Rngs) -> None:
        (inputs, outputs), is_row = base.weight.shape, base.split == "row"
        self.scale, self.dropout, self.site = method.alpha / method.rank, method.dropout, site
        shared: dict[str, Any] = {"policy": base.policy, "rngs": rngs, "bias": False}
        first, second = (base.split, None) if is_row else (None, base.split)
        self.a = WideLinear(inputs, method.rank, split=first, init_std=inputs**-0.5, **shared)
        self.b = WideLinear(method.rank, outputs, split=second, init_std=0, **shared)

    @classmethod
    def reduce(
        cls, adapters: Sequence[Self], x: jax.Array, keys: jax.Array | None
    ) -> list[jax.Array]:
        """Layers with one input share its dropout, and one matmul by their matrices A."""
        first, is_row = adapters[0], adapters[0].a.split == "row"
        keys = nn.fold_keys(keys, first.site)
        x = nn.dropout(x, first.dropout, keys, split=-1 if is_row else None)
        weights = [adapter.a.weight for adapter in adapters]
        return [first.a(x)] if is_row else matmuls.joint_matmul(x, weights, first.a.policy)


def _own_reader_of_weight(layer: nn.Linear | FlaxLinear) -> str | None:
    """Names a method of a subclass, other than `__init__`, whose code mentions the weight."""
    weight = "weight" if isinstance(layer, nn.Linear) else "kernel"

    def mentions(code: Any) -> bool:
        is_code = isinstance(code, CodeType)
        return is_code and (weight in code.co_names or any(map(mentions, code.co_consts)))

    known = {*nn.Linear.__mro__, nnx.Linear, nnx.LinearGeneral}
    for kind in type(layer).__mro__:
        for name, member in vars(kind).items() if kind not in known else ():
            function = inspect.unwrap(getattr(member, "fget", member))  # A property has an fget.
            if name != "__init__" and mentions(getattr(function, "__code__", None)):
                return f"{kind.__name__}.{name}"
    return None


def _matches(target: str, path: KeyPath, layer: nnx.Module) -> bool:
    """Returns whether `target`, in which * stands for anything, is a run of the path's names."""
    paths = [path]
    if isinstance(layer, nnx.LinearGeneral) and path[-1:] == ("out",):
        paths.append((*path[:-1], "output"))  # So the default targets fit nnx.MultiHeadAttention.
    return any(fnmatch.fnmatchcase(f".{'.'.join(x)}.", f"*.{target}.*") for x in paths)
