"""Reads a `--peft` run: its adapter from its checkpoint, and its base from where that lies."""

import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flax import nnx

from jaxmp import hub, peft
from jaxmp.models.config import ModelConfig
from jaxmp.models.pretrained import Pretrained, Shapes, Weights
from jaxmp.optim import trees
from jaxmp.peft.method import Method
from jaxmp.peft.surgery import check_mergeable, merged_weights, named
from jaxmp.policy import Policy
from jaxmp.training import fingerprint
from jaxmp.training.run_record import RunRecord

_FIX = "If the base has moved, give its new place with --base (in Python, base=)."


class TunedRun:
    def __init__(
        self, record: RunRecord, base: hub.Name | None, open_base: Callable[[hub.Name], Pretrained]
    ) -> None:
        self._record, self._checkpoint = record, record.newest_checkpoint()
        self._own = record.pretrained()
        self.config, self.methods = self._own.config, record.methods
        base = record.settings["init_from"] if base is None else base
        try:
            if pathlib.Path(base).resolve() == record.folder.resolve():
                raise FileNotFoundError("That is the run itself.")
            self._base = open_base(base)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{record.folder} holds only an adapter, and its base {base} is out of reach. "
                f"{_FIX} ({error})"
            ) from None

    def weights(self, config: ModelConfig) -> Weights:
        """The base's and the adapter's. Inference tables are zeros, for the caller to refresh."""
        from jaxmp.training import checkpoint  # Orbax takes seconds to import.

        base = self._base.weights(self.config)
        policy = Policy.from_name(self._record.settings["precision"])
        identity = checkpoint.read_base_identity(self._checkpoint)
        if fingerprint.of_weights(base, policy.param_dtype) != identity:
            raise checkpoint.another_base(self._checkpoint, self._base.name, _FIX)
        self._own.check(config)
        model = abstract_model(config, self.methods, policy)
        tables = {path: np.zeros(x) for path, x in _shapes(model, peft.InferenceTable).items()}
        adapter = checkpoint.read_weights(self._checkpoint, _shapes(model, nnx.Param))
        return {**base, **tables, **adapter}

    def merged(self) -> Pretrained:
        check_mergeable(self.methods)

        def find(shapes: Shapes) -> Weights:
            weights = merged_weights(self.methods, self.weights(self.config))
            return {path: weights[path] for path in shapes}

        return Pretrained(f"{self._own.name}, {named(self.methods)} merged", self.config, find)


def abstract_model(config: ModelConfig, methods: Sequence[Method], policy: Policy) -> Any:
    def build() -> Any:
        model: Any = config.build(policy=policy, rngs=nnx.Rngs(0))
        return peft.apply(model, *methods) if methods else model

    return nnx.eval_shape(build)


def _shapes(model: nnx.Module, kind: type) -> Shapes:
    return {path: x.shape for path, x in trees.by_path(nnx.state(model, kind)).items()}
