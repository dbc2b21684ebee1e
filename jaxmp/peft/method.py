"""Defines the base classes of the PEFT methods, and finds what they adapt in a model."""

import abc
import dataclasses
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from flax import nnx

from jaxmp import nn
from jaxmp.models.base import LanguageModel
from jaxmp.models.families import family_names
from jaxmp.nn.linear import LinearAdapter
from jaxmp.peft.flax_lora import FlaxLinear
from jaxmp.utils.ranges import check_ranges
from jaxmp.utils.trees import KeyPath

type Arrays = Mapping[KeyPath, Any]  # They may be NumPy's or JAX's.

_SITE_NAMES = ("adapter", "query", "key", "value", "output", "gate", "up", "down")
# A block's own dropout folds token positions into the same keys, so these lie beyond any position.
DROPOUT_SITES = {name: site for site, name in enumerate(_SITE_NAMES, 2**20)}


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    """Holds a method's settings, and adds its layers to a model."""

    kind: ClassVar[str]
    fits_any_model: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):  # JSON takes only Python's numbers.
                object.__setattr__(self, name, value.item())

    def check(self) -> None:
        check_ranges(self, f"{self.kind}.")

    def describe(self) -> dict[str, Any]:
        """Returns the settings that give the trained weights their meaning, as JSON values."""
        settings = {name: list(x) if isinstance(x, tuple) else x for name, x in vars(self).items()}
        settings.pop("dropout", None)
        return {"kind": self.kind} | settings

    def check_fit(self, model: Any) -> None:
        """Raises if `attach` would fail, before the model is changed."""
        self.check()
        if not isinstance(model, LanguageModel) and not self.fits_any_model:
            raise TypeError(
                f"peft.{type(self).__name__} needs the layout of a {family_names()}, and this is a "
                f"{type(model).__name__}. Use peft.LoRA, which adapts any model's linear layers, "
                "or give peft.apply the part of your model that is one of those."
            )

    @abc.abstractmethod
    def attach(self, model: Any, rngs: nnx.Rngs) -> None: ...


class LinearMethod(Method):
    """Adds adapters to linear layers, into whose weights they can be merged."""

    @abc.abstractmethod
    def merged(self, name: str, layer: Mapping[str, Any], adapter: Arrays) -> dict[str, Any]:
        """Returns the merged "weight", and "bias" if that changes, of the `layer` called `name`."""


def methods_of(model: Any) -> tuple[Method, ...]:
    methods = getattr(model, "methods", ())
    is_ours = isinstance(methods, tuple) and all(isinstance(x, Method) for x in methods)
    return methods if is_ours else ()


def named(methods: Sequence[Method]) -> str:
    return "+".join(method.kind for method in methods) or "no adapter"


def unmergeable(methods: Sequence[Method]) -> list[Method]:
    return [method for method in methods if not isinstance(method, LinearMethod)]


def dropout_site(name: str) -> int:
    """Returns the number that the adapter of a layer called `name` folds into its dropout keys."""
    return DROPOUT_SITES.get(name, 2**21 + zlib.crc32(name.encode()) % 2**20)


def linear_layers(model: nnx.Module) -> Iterator[tuple[KeyPath, nn.Linear | FlaxLinear]]:
    """Yields the layers that can be adapted, which those within an adapter cannot.

    In one of jaxmp's models they are those of the blocks' attention and MLP. In any other model
    they are all of jaxmp's and Flax's linear layers.
    """
    if isinstance(model, LanguageModel):
        for path, node in nnx.iter_graph(model.blocks):
            if isinstance(node, nn.Linear) and len(path) == 3:
                yield ("blocks", *map(str, path)), node
        return
    nodes = {tuple(map(str, path)): node for path, node in nnx.iter_graph(model)}
    for path, node in nodes.items():
        is_linear = isinstance(node, nn.Linear | nnx.Linear | nnx.LinearGeneral)
        if is_linear and not (path and isinstance(nodes.get(path[:-1]), LinearAdapter)):
            yield path, node


def by_adapted_layer(weights: Arrays) -> dict[KeyPath, dict[KeyPath, Any]]:
    """Groups the adapters' weights by the path of the linear layer that they adapt."""
    found: dict[KeyPath, dict[KeyPath, Any]] = {}
    for path, x in weights.items():
        if "adapter" in path:
            at = path.index("adapter")
            found.setdefault(path[:at], {})[path[at + 1 :]] = x
    return found
