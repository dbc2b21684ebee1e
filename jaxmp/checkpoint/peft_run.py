"""Reads a `--peft` run: its adapter from its checkpoint, and its base from `--init-from`."""

from collections.abc import Callable

import numpy as np
from flax import nnx

from jaxmp import peft
from jaxmp.checkpoint import run_record
from jaxmp.checkpoint.adapted import Adapted, abstract_model
from jaxmp.checkpoint.run_record import RunRecord
from jaxmp.checkpoint.step_folder import read_notes, wrong_base_error
from jaxmp.engine import fingerprint
from jaxmp.models.pretrained import Pretrained, shapes_of
from jaxmp.parallel.host_weights import Weights, without
from jaxmp.policy import Policy
from jaxmp.utils import hub


class PeftRun(Adapted):
    def __init__(
        self, record: RunRecord, base: hub.Name | None, open_base: Callable[[hub.Name], Pretrained]
    ) -> None:
        trained = record.pretrained()
        super().__init__(trained.name, trained.config, record.methods)
        self._record, self._checkpoint = record, record.checkpoint
        base = record.settings["init_from"] if base is None else base
        self._base_is_a_run = run_record.find(base) is not None
        try:
            self._base = open_base(base)
        except FileNotFoundError as error:
            if self._base_is_a_run:
                raise
            raise FileNotFoundError(
                f"{record.folder} holds only an adapter, and its base {base} is out of reach. If "
                "the base has moved, repeat that run's `jaxmp train` with the new --init-from, or "
                f"give --base to the command that reads that run. ({error})"
            ) from None

    def base_and_adapter(self) -> tuple[Weights, Weights]:
        from jaxmp.checkpoint.weights import read_weights  # Orbax is slow to import.

        base = None
        if not self._base.misfit(self.config):  # A head is trained, and so is no part of the base.
            base = without(self._base.weights(self.config), self.config.head_modules)
        policy = Policy.from_name(self._record.settings["precision"])
        identity = read_notes(self._checkpoint).get("base")
        if base is None or fingerprint.of_weights(base, policy.param_dtype) != identity:
            fix = "Give the weights that it began with as --base (in Python, base=)."
            if self._base_is_a_run:
                fix = f"A run that has trained further is another base. {fix}"
            raise wrong_base_error(self._checkpoint, self._base.name, fix)
        model = abstract_model(self.config, self.methods, policy)
        tables = {path: np.zeros(x) for path, x in shapes_of(model, peft.InferenceTable).items()}
        return base, {**tables, **read_weights(self._checkpoint, shapes_of(model, nnx.Param))}
