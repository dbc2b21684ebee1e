"""Reads a `--peft` run: its adapter from its checkpoint, and its base from `--init-from`."""

import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flax import nnx

from jaxmp import peft
from jaxmp.checkpoint import run_record
from jaxmp.checkpoint.run_record import RunRecord
from jaxmp.checkpoint.step_folder import read_notes, wrong_base_error
from jaxmp.engine import fingerprint
from jaxmp.models.config import ModelConfig
from jaxmp.models.pretrained import Pretrained, shapes_of
from jaxmp.parallel.host_weights import LazyWeights, Shapes, Weights
from jaxmp.peft.merging import check_mergeable, merged_weights
from jaxmp.peft.method import Method, methods_of
from jaxmp.policy import Policy
from jaxmp.utils import hub


class PeftRun(Pretrained):
    """Gives a model with the run's `methods` both base and adapter, and any other their merge."""

    def __init__(
        self, record: RunRecord, base: hub.Name | None, open_base: Callable[[hub.Name], Pretrained]
    ) -> None:
        trained = record.pretrained()
        super().__init__(trained.name, trained.config, self._merged)
        self._record, self._checkpoint = record, record.newest_checkpoint
        self.methods = record.methods
        base = record.settings["init_from"] if base is None else base
        if pathlib.Path(base).resolve() == record.folder.resolve():
            raise ValueError(f"{base} cannot be its own base. Give what it began with as --base.")
        self._base_is_a_run = run_record.find(base) is not None
        try:
            self._base = open_base(base)
        except FileNotFoundError as error:
            if self._base_is_a_run:
                raise
            raise FileNotFoundError(
                f"{record.folder} holds only an adapter, and its base {base} is out of reach. If "
                "the base has moved, repeat that run's `jaxmp train` with the new --init-from, or "
                f"give --base when you generate from that run or export it. ({error})"
            ) from None

    def weights_for(self, model: Any) -> Weights:
        theirs = [method.describe() for method in methods_of(model)]
        if not all(method.describe() in theirs for method in self.methods):
            return super().weights_for(model)
        self.check_for(model)
        return self._unmerged()

    def _merged(self, shapes: Shapes) -> Weights:
        check_mergeable(self.methods)
        return LazyWeights(shapes, merged_weights(self.methods, self._unmerged()).__getitem__)

    def _unmerged(self) -> Weights:
        """Returns base and adapter. An `InferenceTable` is zeros, since its readers refresh it."""
        from jaxmp.checkpoint.weights import read_weights  # Orbax is slow to import.

        base = None if self._base.misfit(self.config) else self._base.weights(self.config)
        policy = Policy.from_name(self._record.settings["precision"])
        identity = read_notes(self._checkpoint).get("base")
        if base is None or fingerprint.of_weights(base, policy.param_dtype) != identity:
            fix = "Give the weights that it began with as --base (in Python, base=)."
            if self._base_is_a_run:
                fix = f"A run that has trained further is another base. {fix}"
            raise wrong_base_error(self._checkpoint, self._base.name, fix)
        model = abstract_model(self.config, self.methods, policy)
        tables = {path: np.zeros(x) for path, x in shapes_of(model, peft.InferenceTable).items()}
        adapter = {**tables, **read_weights(self._checkpoint, shapes_of(model, nnx.Param))}
        return LazyWeights([*base, *adapter], lambda p: (adapter if p in adapter else base)[p])


def abstract_model(config: ModelConfig, methods: Sequence[Method], policy: Policy) -> Any:
    """Returns the model with its adapters, with shapes and dtypes in place of arrays."""

    def build() -> Any:
        model: Any = config.build(policy=policy, rngs=nnx.Rngs(0))
        return peft.apply(model, *methods) if methods else model

    return nnx.eval_shape(build)
