"""Ends a run that learns nothing, and names the likeliest cause."""

import math

from jaxmp.config.schema import TrainConfig
from jaxmp.metrics.jsonl import Row

_USUAL_SKIPS = 2  # A dynamic loss scale skips this many steps in a row when it has grown too large.
_HARMLESS_SCALE = 64  # An overflow at a loss scale this low probably has another cause.


class Divergence:
    """Watches the steps from `first` on. `updates` counts all steps that were not skipped."""

    def __init__(self, config: TrainConfig, first: int, updates: int) -> None:
        self._config, self._first, self._streak = config, first, 0
        self._first_loss: float | None = None
        self.updates = updates

    def check(self, row: Row) -> None:
        """Records a step's metrics, and raises if too many steps in a row were skipped."""
        self._streak = self._streak + 1 if row["skipped"] else 0
        self._first_loss = self._first_loss or row["loss"]
        self.updates += not row["skipped"]
        if self._streak >= self._config.max_skipped_steps:
            raise FloatingPointError(
                f"{self._skipped(row)}, {self._streak} in a row, so the run has stopped. "
                f"{self._advice(row)} None of them was saved. --max-skipped-steps sets this limit."
            )

    def failure(self, last: Row) -> str | None:
        """Returns why a run whose last step is `last` has failed, or None if it has not."""
        steps = last["step"] - self._first + 1
        usual = _USUAL_SKIPS if self._config.loss_scale == "dynamic" else 1
        if not self.updates:
            what = "Every step was skipped, so the run has learned nothing"
        elif not math.isfinite(last["loss"] + last.get("val_loss", 0)):
            what = f"The run has diverged by its last step, {last['step']}"
        elif self._streak > max(steps / 2, usual):
            what = f"{self._skipped(last)}, so the run has stopped learning"
        else:
            return None
        return f"{what}. {self._advice(last)}"

    def warning(self, last: Row) -> str | None:
        """Returns a warning if the last loss is finite but far worse than uniform guessing."""
        model = self._config.model
        choices = len(model.labels) if model.head_modules else model.vocab_size
        first, guessing = self._first_loss or 0, math.log(choices)
        if last["loss"] <= 2 * max(first, guessing):
            return None
        return (
            f"The loss has risen from {first:.3g} to {last['loss']:.3g}, where guessing gives "
            f"{guessing:.3g}, so the run has probably diverged. Lower --optimizer.learning-rate."
        )

    def _skipped(self, row: Row) -> str:
        return f"Steps {row['step'] - self._streak + 1} to {row['step']} were all skipped"

    def _advice(self, row: Row) -> str:
        config, is_fp16 = self._config, self._config.precision.lower().startswith("fp16")
        wider = ", or train anew with --precision bf16-O2" if is_fp16 else ""
        if config.policy.matmul == "fp8":
            wider = ", or with --precision bf16-O2"
        loss_is_finite = math.isfinite(row["loss"])
        if loss_is_finite and row["skipped"] and config.loss_scale is not None:
            overflow = f"The gradient overflows at a loss scale of {row['loss_scale']:g}."
            if row["loss_scale"] < 1:
                return f"{overflow} Dividing by a scale below 1 can do that, so raise it to 1."
            if config.loss_scale != "dynamic":
                return f"{overflow} Lower --optimizer.loss-scale or leave it out{wider}."
            if row["loss_scale"] > _HARMLESS_SCALE:
                at_limit = self._streak >= config.max_skipped_steps
                limit = "--max-skipped-steps" if at_limit else "--steps"
                return f"{overflow} That scale is still falling, so raise {limit}{wider}."
        what = "gradient" if loss_is_finite and row["skipped"] else "loss"
        if self.updates:
            return (
                f"The {what} is not finite. Resume from an earlier checkpoint, or start again, "
                f"with a lower --optimizer.learning-rate or more --optimizer.warmup-steps{wider}. "
                "To go back past a checkpoint, move it out of checkpoints/."
            )
        # The weights have never moved, so the learning rate is not to blame.
        if is_fp16:
            return (
                f"The {what} is not finite with the initial weights, most likely because the model "
                "exceeds fp16's range, as models trained in bf16 do. Use --precision bf16-O2."
            )
        fix = f"Check those of {config.init_from}" if config.init_from else "Lower --model.init-std"
        return f"The {what} is not finite with the initial weights. {fix}."
