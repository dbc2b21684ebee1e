"""What the methods have in common."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from flax import nnx

from jaxmp import nn
from jaxmp.models.base import LanguageModel
from jaxmp.utils.ranges import check_ranges
from jaxmp.utils.trees import KeyPath

type Arrays = Mapping[KeyPath, Any]
"""NumPy's or JAX's."""

DROPOUT_SITES = {
    name: 2**20 + number  # Beyond any position, which the host's dropout folds into the same keys.
    for number, name in enumerate(
        ("adapter", "query", "key", "value", "output", "gate", "up", "down")
    )
}


@dataclasses.dataclass(frozen=True)
class Method(abc.ABC):
    """A method's settings."""

    kind: ClassVar[str]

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

    def check_fit(self, model: LanguageModel) -> None:
        """Refuses what `attach` could not do, before anything is changed."""
        self.check()

    @abc.abstractmethod
    def attach(self, model: LanguageModel, rngs: nnx.Rngs) -> None: ...


class LinearMethod(Method):
    """One that gives linear layers an adapter, which their weights can absorb."""

    @abc.abstractmethod
    def absorbed(self, name: str, layer: Mapping[str, Any], adapter: Arrays) -> dict[str, Any]:
        """The new "weight", and "bias" if it changes, of a `layer` called `name`."""


def methods_of(model: Any) -> tuple[Method, ...]:
    return getattr(model, "methods", ())


def named(methods: Sequence[Method]) -> str:
    return "+".join(method.kind for method in methods) or "no adapter"


def unmergeable(methods: Sequence[Method]) -> list[Method]:
    return [method for method in methods if not isinstance(method, LinearMethod)]


def described(methods: Iterable[Method]) -> list[dict[str, Any]]:
    return [method.describe() for method in sorted(methods, key=lambda method: method.kind)]


def linear_layers(model: LanguageModel) -> Iterator[tuple[KeyPath, nn.Linear]]:
    """Those of the blocks' attention and MLP."""
    for path, node in nnx.iter_graph(model.blocks):
        if isinstance(node, nn.Linear) and len(path) == 3:
            yield ("blocks", *map(str, path)), node


def by_adapted_layer(weights: Arrays) -> dict[KeyPath, dict[KeyPath, Any]]:
    """Each linear layer's path, with the weights of its adapter."""
    found: dict[KeyPath, dict[KeyPath, Any]] = {}
    for path, x in weights.items():
        if "adapter" in path:
            at = path.index("adapter")
            found.setdefault(path[:at], {})[path[at + 1 :]] = x
    return found
