"""Stored weights, and how they get onto a mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxmp.models.config import ModelConfig
from jaxmp.nn.embedding import unpadded_rows
from jaxmp.parallel.host_weights import Shapes, Weights
from jaxmp.policy import Policy
from jaxmp.utils import trees


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model's settings, and its weights, which are read when they are asked for."""

    name: str
    config: ModelConfig
    _find: Callable[[Shapes], Weights]

    def weights(self, config: ModelConfig | None = None) -> Weights:
        """Returns those of a model with `config`, which may train otherwise or know more ids."""
        config = self.config if config is None else config
        self.check(config)
        stored = dataclasses.replace(config, vocab_size=self.config.vocab_size)
        weights = self._find(parameter_shapes(stored))
        if config.vocab_size == stored.vocab_size:
            return weights
        return {path: _grown(weights[path], x[0]) for path, x in parameter_shapes(config).items()}

    def weights_for(self, model: Any) -> Weights:
        """Returns what it has of the weights of `model`."""
        self.check_for(model)
        return self.weights(model.config)

    def check_for(self, model: Any) -> None:
        """Refuses a model that cannot take these weights."""
        self.check(config := config_of(model, "Pretrained weights need"))
        if getattr(model, "methods", ()) and config.vocab_size != self.config.vocab_size:
            raise ValueError(
                f"model.vocab_size is {config.vocab_size}, but a base is frozen under adapters, so "
                f"its embedding cannot grow from {self.config.vocab_size}. Leave that as it is, or "
                "train the whole model."
            )

    def checked(self, config: ModelConfig) -> "Pretrained":
        """Returns the same, after looking for the weights now: any error comes early, and once."""
        self.check(config)
        name, stored = self.name, dataclasses.replace(config, vocab_size=self.config.vocab_size)
        if config.vocab_size != stored.vocab_size:
            name += (
                f", whose embedding grows from {stored.vocab_size:,} to {config.vocab_size:,} ids"
            )
        weights = self.weights(stored)
        return Pretrained(name, stored, lambda shapes: {p: weights[p] for p in shapes})

    def check(self, config: ModelConfig) -> None:
        """Refuses a `config` that is another model's."""
        if message := self.misfit(config):
            raise ValueError(message)

    def misfit(self, config: ModelConfig) -> str | None:
        """Why a model with `config` cannot take these weights, if it cannot."""
        if config.family != self.config.family:
            return (
                f"{self.name} is a {self.config.family.upper()}, not a {config.family.upper()}. "
                "Start from its own settings."
            )
        for name in self.config.differences(config):
            ours, theirs = getattr(self.config, name), getattr(config, name)
            may_differ = name in (*config.FREE, "sequence_length", "target_length")
            may_differ |= name == "vocab_size" and theirs > ours
            if not may_differ and (name, ours) != ("sentence_order", True):
                return (
                    f"model.{name} is {theirs}, but the weights of {self.name} need {ours}. "
                    "Leave it as they have it."
                )
        return None


def _grown(x: np.ndarray, rows: int) -> np.ndarray:
    """Adds rows that are the mean of the others.

    A new id's logit is then the mean logit, so it takes little from the ids that the model knows.
    """
    if len(x) == rows:
        return x
    mean = x.mean(0, dtype=np.float64).astype(np.float32)
    new = np.broadcast_to(mean, (rows - len(x), *x.shape[1:]))
    return np.concatenate([x.astype(np.float32), new])


def config_of(model: Any, need: str) -> ModelConfig:
    """Returns the settings of one of jaxmp's models. `need` starts the error for any other."""
    if not isinstance(config := getattr(model, "config", None), ModelConfig):
        raise TypeError(
            f"{need} a GPT, T5 or BERT, not a {type(model).__name__}. For a model of your own, "
            "use jaxmp.Checkpoints."
        )
    return config


def parameter_shapes(config: ModelConfig) -> Shapes:
    """Without padding."""
    plain = dataclasses.replace(config, pad_vocab_to=1, attention="xla")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return shapes_of(nnx.eval_shape(lambda: plain.build(policy=Policy(), rngs=nnx.Rngs(0))))


def shapes_of(model: nnx.Module, kind: Any = ...) -> Shapes:
    return {path: x.shape for path, x in trees.by_path(nnx.state(model, kind)).items()}


def weights_of(model: nnx.Module) -> Weights:
    rows, arrays = unpadded_rows(model), trees.by_path(nnx.state(model))
    return {path: np.asarray(x)[: rows.get(path)] for path, x in arrays.items()}
