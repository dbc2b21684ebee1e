"""A training run, from its settings to its last checkpoint."""

import functools
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxmp.data import text
from jaxmp.data.batches import Batches
from jaxmp.mesh import DATA, PIPELINE, TENSOR, make_mesh
from jaxmp.models import GPT
from jaxmp.models.sampling import masked_logits, sample
from jaxmp.optim.state import stats
from jaxmp.training import cluster
from jaxmp.training.checkpoint import Checkpoints
from jaxmp.training.config import TrainConfig, flag, run_settings
from jaxmp.training.optimizer import make_optimizer, make_schedule
from jaxmp.training.report import Report
from jaxmp.training.run_folder import RunFolder
from jaxmp.training.state import TrainState
from jaxmp.training.step import StepMetrics, make_train_step
from jaxmp_kernels.backend import kernels_run_here

_SAMPLE_TEMPERATURE = 0.7
_SHARE_OUT = "Put --out on a file system that all hosts share."


class _Launched(NamedTuple):
    step: int
    metrics: StepMetrics


class Trainer:
    """Making one checks everything that can be checked, and writes nothing.

    In a job of several processes each makes one, after `cluster.join`.
    """

    def __init__(self, config: TrainConfig) -> None:
        config.check()
        if config.out is None:
            raise ValueError("The run needs a folder. Set out.")
        self._config = config
        self._mesh = make_mesh(config.mesh.data, config.mesh.tensor, config.mesh.pipeline)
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
        settings = {flag(name): x for name, x in run_settings(config).items()}
        cluster.require_agreement(
            settings | {"--data": self._corpus.fingerprint(), "--out": config.out.resolve()},
            "Start all of them with the same settings and text.",
        )
        self._step = make_train_step(
            self._new_model,
            tx,
            self._mesh,
            microbatches=self._microbatches,
            virtual_stages=config.mesh.virtual_stages,
            stage_layers=config.mesh.stage_layers or None,
            sequence_parallel=config.mesh.sequence_parallel,
            accumulate_dtype=config.accumulate_dtype,
            reduce_dtype=config.reduce_dtype,
            seed=config.seed,
        )
        self._report = Report(config.steps, quiet=not cluster.is_primary())

    def run(self) -> TrainState:
        config, folder = self._config, self._folder
        self._introduce()
        cluster.require_agreement({"having a checkpoint": folder.has_checkpoint()}, _SHARE_OUT)
        if not folder.has_checkpoint():
            self._begin(0)
        with Checkpoints(
            folder.checkpoints, self._step, keep=config.keep_checkpoints
        ) as checkpoints:
            state = self._first_state(checkpoints)
            done = int(state.step)
            if done < config.steps:
                self._begin(done)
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

    def _begin(self, step: int) -> None:
        if cluster.is_primary():
            self._folder.begin(step)
        cluster.require_agreement({"the first step": step}, _SHARE_OUT)
        cluster.require_agreement({"seeing the run": self._folder.has_begun()}, _SHARE_OUT)

    def _new_model(self) -> GPT:
        config = self._config
        return GPT(config.model, policy=config.policy, rngs=nnx.Rngs(config.seed))

    def _first_state(self, checkpoints: Checkpoints) -> TrainState:
        if (step := checkpoints.latest_step()) is None:
            return self._step.init()
        state = checkpoints.restore(step)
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
            read = functools.partial(self._batches.training, step - 1)
            state, metrics = self._step(state, self._step.read_batch(config.global_batch, read))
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
                    checkpoints.save(state)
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
        cluster.expect_progress(self._config.cluster)
        if cluster.is_primary():
            self._folder.log(row)
        self._report.step(row)

    def _validation_loss(self, state: TrainState) -> float:
        readers = self._batches.validation(self._config.eval_batches)
        batches = (self._step.read_batch(self._config.global_batch, read) for read in readers)
        results = jax.device_get([self._step.evaluate(state, batch) for batch in batches])
        total, count = np.sum(results, axis=0, dtype=np.float64)
        return float(total / count)

    def _introduce(self) -> None:
        config, say, sizes = self._config, self._report.say, self._mesh.shape
        with jax.set_mesh(self._mesh):
            model = nnx.eval_shape(self._new_model)
        count = sum(x.size for x in jax.tree.leaves(model))
        cudnn = model.blocks[0].attention.uses_cudnn(training=True)
        pallas = config.optimizer.implementation != "xla" and kernels_run_here()
        say(
            f"GPT of {count:,} parameters in {config.precision}, with "
            f"{'cuDNN' if cudnn else 'XLA'} attention and {'Pallas' if pallas else 'XLA'} Adam"
        )
        processes = f" in {jax.process_count()} processes" * (jax.process_count() > 1)
        say(
            f"{self._mesh.size} x {self._mesh.devices.flat[0].device_kind}{processes} (data "
            f"{sizes[DATA]}, tensor {sizes[TENSOR]}, pipeline {sizes[PIPELINE]}); a step takes "
            f"{config.global_batch} sequences of {config.model.sequence_length} in "
            f"{self._microbatches} microbatch(es) a device"
        )
        if sizes[PIPELINE] > 1:
            say(f"Layers in each stage: {' '.join(str(len(x)) for x in config.stages())}")
        say(f"Text: {self._corpus.description}")
        if left_out := self._corpus.left_out:
            say(f"Left out {len(left_out)} binary file(s), such as {left_out[0]}")

    def _show_sample(self, state: TrainState) -> None:
        tokens = sample(
            lambda batch: self._step.evaluate(state, batch, masked_logits, microbatches=1)[0],
            b"\n",
            self._config.sample_bytes,
            shape=(self._mesh.shape[DATA], self._config.model.sequence_length),
            choices=text.BYTE_VOCABULARY,
            temperature=_SAMPLE_TEMPERATURE,
            seed=self._config.seed,
        )
        self._report.sample(bytes(tokens))
