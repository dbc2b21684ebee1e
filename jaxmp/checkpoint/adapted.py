"""Defines pretrained weights that consist of a base and an adapter."""

from collections.abc import Sequence
from typing import Any

from flax import nnx

from jaxmp import peft
from jaxmp.models.config import ModelConfig
from jaxmp.models.pretrained import Pretrained
from jaxmp.parallel.host_weights import LazyWeights, Shapes, Weights, joined, without
from jaxmp.peft.merging import check_mergeable, merged_weights
from jaxmp.peft.method import Method, methods_of
from jaxmp.policy import Policy


class Adapted(Pretrained):
    """Gives a model with the same `methods` both base and adapter, and any other their merge."""

    def __init__(self, name: str, config: ModelConfig, methods: tuple[Method, ...]) -> None:
        super().__init__(name, config, self._merged)
        self.methods = methods

    def base_and_adapter(self) -> tuple[Weights, Weights]:
        """Returns the weights of each. An `InferenceTable` may be stale: its readers refresh it."""
        raise NotImplementedError

    def weights_for(self, model: Any) -> Weights:
        theirs = [method.describe() for method in methods_of(model)]
        if not all(method.describe() in theirs for method in self.methods):
            return super().weights_for(model)
        self.check_for(model)
        return without(self._unmerged(), self.new_modules(model.config))

    def _merged(self, shapes: Shapes) -> Weights:
        check_mergeable(self.methods)
        return LazyWeights(shapes, merged_weights(self.methods, self._unmerged()).__getitem__)

    def _unmerged(self) -> Weights:
        return joined(*self.base_and_adapter())


def abstract_model(config: ModelConfig, methods: Sequence[Method], policy: Policy) -> Any:
    """Returns the model with its adapters, with shapes and dtypes in place of arrays."""

    def build() -> Any:
        model: Any = config.build(policy=policy, rngs=nnx.Rngs(0))
        return peft.apply(model, *methods) if methods else model

    return nnx.eval_shape(build)
