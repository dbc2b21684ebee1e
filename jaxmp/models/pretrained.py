"""Holds pretrained weights on the host, and checks that a model can take them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxmp.models.config import ModelConfig
from jaxmp.models.families import family_names
from jaxmp.nn.embedding import unpadded_rows
from jaxmp.parallel.host_weights import LazyWeights, Shapes, Weights
from jaxmp.policy import Policy
from jaxmp.utils import trees


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """Holds a model's config, and reads its weights on demand.

    `spare_modules` are stored although `config` builds none of them, as a bare encoder's pooler is.
    """

    name: str
    config: ModelConfig
    _read: Callable[[Shapes], Weights]
    spare_modules: frozenset[str] = frozenset()

    def weights(self, config: ModelConfig | None = None) -> Weights:
        """Returns the weights for `config`, which may train differently or have more token ids.

        Those of its `new_modules` are left out.
        """
        config = self.config if config is None else config
        self.check(config)
        stored = dataclasses.replace(config, vocab_size=self.config.vocab_size)
        new = self.new_modules(config)
        weights = self._read({p: x for p, x in parameter_shapes(stored).items() if p[0] not in new})
        if config.vocab_size == stored.vocab_size:
            return weights
        shapes = parameter_shapes(config)
        return LazyWeights(weights, lambda path: _grown(weights[path], shapes[path][0]))

    def new_modules(self, config: ModelConfig) -> list[str]:
        """Returns the modules of a classifier's head for which there are no fitting weights."""
        if not config.head_modules or config.labels == self.config.labels:
            return []
        *inner, last = config.head_modules
        stored = {*self.spare_modules, *(path[0] for path in parameter_shapes(self.config))}
        return [*(name for name in inner if name not in stored), last]

    def weights_for(self, model: Any) -> Weights:
        """Returns the weights for `model`, without those of any adapters that it adds."""
        self.check_for(model)
        return self.weights(model.config)

    def check_for(self, model: Any) -> None:
        """Raises an error if `model` cannot take these weights."""
        self.check(config := config_of(model, "Pretrained weights need"))
        if not getattr(model, "methods", ()):
            return
        if stretched := self.config.stretched(config):
            raise ValueError(
                f"model.{stretched[0]} differs from that of {self.name}, and an adapter's files "
                "cannot record this. Load the base with the new settings, write it with "
                "jaxmp.save_pretrained, and start from that folder."
            )
        if config.vocab_size != self.config.vocab_size:
            raise ValueError(
                f"model.vocab_size is {config.vocab_size}, but a base is frozen under adapters, so "
                f"its embedding cannot grow from {self.config.vocab_size}. Leave that as it is, or "
                "train the whole model."
            )

    def checked(self, config: ModelConfig) -> "Pretrained":
        """Returns a copy whose files are already checked, so that errors come early and once."""
        self.check(config)
        kept = {x: getattr(self.config, x) for x in ("vocab_size", *self.config.stretched(config))}
        name, stored = self.name, dataclasses.replace(config, **kept)
        if config.vocab_size != stored.vocab_size:
            name += (
                f", whose embedding grows from {stored.vocab_size:,} to {config.vocab_size:,} ids"
            )
        if new := self.new_modules(config):
            name += f", with a new {' and '.join(new)}"
        weights = self.weights(stored)

        def read(shapes: Shapes) -> Weights:
            return LazyWeights(filter(weights.__contains__, shapes), weights.__getitem__)

        return Pretrained(name, stored, read)

    def check(self, config: ModelConfig) -> None:
        if message := self.misfit(config):
            raise ValueError(message)

    def misfit(self, config: ModelConfig) -> str | None:
        """Returns why a model with `config` cannot take these weights, or None if it can."""
        if config.family != self.config.family:
            return (
                f"{self.name} is a {self.config.display_name()}, not a {config.display_name()}. "
                "Start from its own settings."
            )
        if self.config.head_modules and not config.head_modules:
            return f"{self.name} is a classifier, and has no LM head. Give --task classify."
        if conflicts := self.config.conflicts(config):
            name = conflicts[0]
            return (
                f"model.{name} is {getattr(config, name)}, but the weights of {self.name} need "
                f"{getattr(self.config, name)}. Leave it as they have it."
            )
        return None


def _grown(x: np.ndarray, rows: int) -> np.ndarray:
    """Extends an embedding to `rows` rows with the mean of its existing ones.

    A new id's logit is then the mean logit, so it takes little probability from the old ids.
    """
    if len(x) == rows:
        return x
    grown = np.empty((rows, *x.shape[1:]), np.float32)
    grown[: len(x)], grown[len(x) :] = x, x.mean(0, dtype=np.float64)
    return grown


def config_of(model: Any, need: str) -> ModelConfig:
    """Returns the config of one of jaxmp's models. For any other, `need` starts the TypeError."""
    if not isinstance(config := getattr(model, "config", None), ModelConfig):
        raise TypeError(
            f"{need} a {family_names()}, not a {type(model).__name__}. For a model of your own, "
            "use jaxmp.Checkpoints."
        )
    return config


def parameter_shapes(config: ModelConfig) -> Shapes:
    """Returns the shape of each parameter, without the vocabulary's padding."""
    plain = dataclasses.replace(config, pad_vocab_to=1, attention="xla")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return shapes_of(nnx.eval_shape(lambda: plain.build(policy=Policy(), rngs=nnx.Rngs(0))))


def shapes_of(model: nnx.Module, kind: Any = ...) -> Shapes:
    return {path: x.shape for path, x in trees.by_path(nnx.state(model, kind)).items()}


def weights_of(model: nnx.Module) -> Weights:
    """Returns the weights without the vocabulary's padding. Each is copied when it is read."""
    rows, arrays = unpadded_rows(model), trees.by_path(nnx.state(model))

    def read(path: trees.KeyPath) -> np.ndarray:
        # An array keeps its copy on the host for as long as it lives, so we read a duplicate.
        with jax.set_mesh(None):
            return np.asarray(jax.device_put(arrays[path], may_alias=False))[: rows.get(path)]

    return LazyWeights(arrays, read)
