"""A training run, from its settings to its last checkpoint."""

import time
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxmp.data import text
from jaxmp.data.batches import Batches
from jaxmp.mesh import DATA, TENSOR, make_mesh
from jaxmp.models import GPT
from jaxmp.models.sampling import sample
from jaxmp.optim.state import stats
from jaxmp.training.checkpoint import Checkpoints
from jaxmp.training.config import TrainConfig
from jaxmp.training.optimizer import make_optimizer, make_schedule
from jaxmp.training.report import Report
from jaxmp.training.run_folder import RunFolder
from jaxmp.training.step import StepMetrics, TrainState, make_train_step
from jaxmp_kernels.backend import kernels_run_here

_SAMPLE_TEMPERATURE = 0.7


class _Launched(NamedTuple):
    step: int
    metrics: StepMetrics


class Trainer:
    """Making one checks everything that can be checked, and neither compiles nor writes."""

    def __init__(self, config: TrainConfig) -> None:
        config.check()
        if config.out is None:
            raise ValueError("The run needs a folder. Set out.")
        self._config = config
        self._mesh = make_mesh(config.mesh.data, config.mesh.tensor)
        self._microbatches = config.microbatches(self._mesh.shape[DATA])
        tx = make_optimizer(config)
        if config.data:
            self._corpus = text.load_corpus(config.data, exclude=config.out)
        else:
            self._corpus = text.standard_library()
        self._batches = Batches(
            self._corpus.tokens,
            length=config.model.sequence_length,
            size=config.global_batch,
            val_fraction=config.val_fraction,
            seed=config.seed,
        )
        self._folder = RunFolder(config.out, config, self._corpus)
        with jax.set_mesh(self._mesh):
            self._model = nnx.eval_shape(self._new_model)
        self._step = make_train_step(
            self._model,
            tx,
            self._mesh,
            microbatches=self._microbatches,
            accumulate_dtype=config.accumulate_dtype,
            reduce_dtype=config.reduce_dtype,
            seed=config.seed,
        )
        self._report = Report(config.steps)

    def run(self) -> TrainState:
        config, folder = self._config, self._folder
        self._introduce()
        if not folder.has_checkpoint():
            folder.begin(0)
        with Checkpoints(folder.checkpoints, keep=config.keep_checkpoints) as checkpoints:
            state = self._first_state(checkpoints)
            done = int(state.step)
            if done < config.steps:
                folder.begin(done)
                with self._report:
                    state = self._train(state, checkpoints)
            else:
                self._report.say("Nothing is left to train. Raise --steps, or use another --out.")
        if skipped := int(stats(state.optimizer).skipped):
            self._report.say(f"Skipped {skipped} of {int(state.step)} steps as not finite.")
        self._report.say(f"Metrics and checkpoints are in {folder.path}")
        if config.sample_bytes:
            self._show_sample(state)
        return state

    def _new_model(self) -> GPT:
        config = self._config
        return GPT(config.model, policy=config.policy, rngs=nnx.Rngs(config.seed))

    def _first_state(self, checkpoints: Checkpoints) -> TrainState:
        if (step := checkpoints.latest_step()) is None:
            with jax.set_mesh(self._mesh):
                return self._step.init(self._new_model())
        state = checkpoints.restore(step, self._step.abstract_state())
        self._report.say(f"Resuming after step {step}.")
        for change in self._folder.changes:
            self._report.say(f"Note: {change}.")
        if isinstance(static := self._config.loss_scale, float):  # It may be one of the changes.
            stored = state.optimizer.loss_scale
            scale = stored._replace(scale=jax.device_put(np.float32(static), stored.scale.sharding))
            state = state._replace(optimizer=state.optimizer._replace(loss_scale=scale))
        return state

    def _train(self, state: TrainState, checkpoints: Checkpoints) -> TrainState:
        config = self._config
        first = int(state.step)
        self._updates = int(stats(state.optimizer).count)
        counts = np.arange(self._updates, self._updates + config.steps - first)
        self._rates = dict(zip(counts, np.asarray(make_schedule(config)(counts)), strict=True))
        self._clock = time.perf_counter()
        waiting = None
        for step in range(first + 1, config.steps + 1):
            state, metrics = self._step(state, self._batches.training(step - 1))
            # A step's metrics are read after the next is launched, so the device never waits.
            if waiting is not None:
                self._log(self._row(waiting))
            waiting = _Launched(step, metrics)
            is_last = step == config.steps
            evaluates = config.val_fraction > 0 and (is_last or step % config.eval_every == 0)
            saves = is_last or step % config.checkpoint_every == 0
            if evaluates or saves:
                row, waiting = self._row(waiting), None
                self._log(row | {"val_loss": self._validation_loss(state)} if evaluates else row)
                if saves:
                    checkpoints.save(step, state)
                self._clock = time.perf_counter()
        return state

    def _row(self, launched: _Launched) -> dict[str, Any]:
        metrics = jax.device_get(launched.metrics)
        before, self._clock = self._clock, time.perf_counter()
        tokens = self._config.global_batch * self._config.model.sequence_length
        rate = self._rates[self._updates]
        self._updates += not metrics.skipped
        return {
            "step": launched.step,
            "loss": float(metrics.loss),
            "grad_norm": float(metrics.grad_norm),
            "learning_rate": float(rate),
            "loss_scale": float(metrics.loss_scale),
            "skipped": bool(metrics.skipped),
            "tokens_per_second": round(tokens / (self._clock - before), 1),
        }

    def _log(self, row: dict[str, Any]) -> None:
        self._folder.log(row)
        self._report.step(row)

    def _validation_loss(self, state: TrainState) -> float:
        batches = self._batches.validation(self._config.eval_batches)
        results = jax.device_get([self._step.evaluate(state, batch) for batch in batches])
        total, count = np.sum(results, axis=0, dtype=np.float64)
        return float(total / count)

    def _introduce(self) -> None:
        config, say, sizes = self._config, self._report.say, self._mesh.shape
        count = sum(x.size for x in jax.tree.leaves(self._step.abstract_state().params))
        cudnn = self._model.blocks[0].attention.uses_cudnn(training=True)
        pallas = config.optimizer.implementation != "xla" and kernels_run_here()
        say(
            f"GPT of {count:,} parameters in {config.precision}, with "
            f"{'cuDNN' if cudnn else 'XLA'} attention and {'Pallas' if pallas else 'XLA'} Adam"
        )
        say(
            f"{self._mesh.size} x {self._mesh.devices.flat[0].device_kind} (data {sizes[DATA]}, "
            f"tensor {sizes[TENSOR]}); a step takes {config.global_batch} sequences of "
            f"{config.model.sequence_length} in {self._microbatches} microbatch(es) a device"
        )
        say(f"Text: {self._corpus.description}")
        if left_out := self._corpus.left_out:
            say(f"Left out {len(left_out)} binary file(s), such as {left_out[0]}")

    def _show_sample(self, state: TrainState) -> None:
        with jax.set_mesh(self._mesh):
            tokens = sample(
                self._step.model(state),
                b"\n",
                self._config.sample_bytes,
                choices=text.BYTE_VOCABULARY,
                temperature=_SAMPLE_TEMPERATURE,
                seed=self._config.seed,
            )
        self._report.sample(bytes(tokens))
