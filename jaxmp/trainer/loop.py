"""Runs the training loop: steps, metrics, validation and checkpoints."""

import contextlib
import functools
import math
import time
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxmp import nn
from jaxmp.checkpoint.manager import Checkpoints
from jaxmp.config.schema import TrainConfig
from jaxmp.data.prefetch import Prefetcher
from jaxmp.engine.state import State
from jaxmp.mesh import DATA
from jaxmp.metrics import jsonl
from jaxmp.metrics.console import Report
from jaxmp.metrics.flops import ModelFlops
from jaxmp.metrics.profiler import Profiler
from jaxmp.metrics.tensorboard import TensorBoardLog
from jaxmp.nn.dropout import use_masks
from jaxmp.optim.state import stats
from jaxmp.parallel.multihost import is_primary
from jaxmp.trainer import cluster, fp8_report, kernel_report, summary
from jaxmp.trainer.best_step import BestStep
from jaxmp.trainer.divergence import Divergence
from jaxmp.trainer.meter import Meter
from jaxmp.trainer.out_of_memory import explaining_memory
from jaxmp.trainer.signals import Stopped, StopRequest
from jaxmp.trainer.startup import RunSetup


class Trainer:
    """Trains or resumes one run. Each process of a job makes one, after `cluster.join`."""

    def __init__(self, config: TrainConfig, defaults_to_fit: Collection[str] = ()) -> None:
        self._setup = setup = RunSetup(config, defaults_to_fit)
        self._config, self._step = setup.config, setup.step
        self._folder, self._batches = setup.folder, setup.batches
        self._report = Report(setup.config.steps, quiet=not is_primary())
        self._tensorboard: TensorBoardLog | None = None
        self.data_wait = 0.0  # This is the fraction of the time spent waiting for batches.

    def run(self) -> State:
        """Returns the last state. Raises `Stopped` if a signal ends the run early."""
        config, setup = self._config, self._setup
        batch = setup.objective.abstract_batch(config.global_batch)
        with (
            setup.locked_folder(),
            explaining_memory(config, setup.mesh.shape[DATA]),
            nn.use_kernels(config.kernels),
            use_masks(self._folder.record.dropout_masks),
            fp8_report.without_layer_warnings(),
            kernel_report.tracing(self._step, setup.mesh, batch) as kernels,
        ):
            for line in summary.before_training(setup, kernels):
                self._report.say(line)
            state = self._resume_and_train()
            for line in summary.after_training(setup, state):
                self._report.say(line)
        return state

    def _resume_and_train(self) -> State:
        config, setup, folder = self._config, self._setup, self._folder
        if not folder.has_checkpoint():
            if folder.has_begun():
                self._report.say("The run has no checkpoint yet, so it starts again.")
            setup.begin(0)
        checkpoints = setup.checkpoints_in(folder.checkpoints)
        state = setup.initial_state(checkpoints, self._report)
        done = int(state.step)
        self._divergence = Divergence(config, done + 1, int(stats(state.optimizer).count))
        if done >= config.steps:
            self._end_finished_run(done)
            return state
        setup.begin(done)
        local_rows = self._step.own_rows(config.global_batch)
        read = functools.partial(self._batches.training, rows=local_rows)
        with (
            StopRequest(setup.mesh) as stop,
            checkpoints,
            self._open_tensorboard(),
            self._report,
            Prefetcher(read, range(done, config.steps)) as batches,
        ):
            state, failure = self._train(state, batches, checkpoints, stop)
        if failure:
            raise FloatingPointError(f"{failure} {self._set_aside(state)}")
        if stop.cause and (step := int(state.step)) < config.steps:
            raise Stopped(stop.cause, step)
        self._report.say(f"Waited for data {self.data_wait:.1%} of the time.")
        return state

    def _train(
        self, state: State, batches: Prefetcher[Any], checkpoints: Checkpoints, stop: StopRequest
    ) -> tuple[State, str | None]:
        """Returns the last state and, if the run has failed without saving it, the reason."""
        config, setup = self._config, self._setup
        meter, flops = Meter(config, state, setup.mesh), ModelFlops(setup.abstract_model)
        steps = range(int(state.step) + 1, config.steps + 1)
        traces = self._folder.path / "profile" if config.profile else None
        unlogged, failure, save_is_due = None, None, False
        best = BestStep(self._folder.path) if config.keep_best else None
        with Profiler(traces, steps, self._report.say) as profiler:
            for step, local_batch in zip(steps, batches, strict=True):
                with profiler.annotate(step, state):
                    start = time.perf_counter()
                    state, metrics = self._step(state, batch := self._on_devices(local_batch))
                    seconds = time.perf_counter() - start
                work = flops.per_sample(local_batch), sum(flops.lengths(local_batch))
                launched = step, metrics, seconds, *work
                # A step's metrics are read after the next is launched, so the device never waits.
                if unlogged is not None:
                    self._log(meter.row(*unlogged))
                unlogged = launched
                checkpoints.raise_if_failed()

                is_last, stops = step == config.steps, stop.is_agreed()
                validates = config.validates and (is_last or step % config.eval_every == 0)
                save_is_due |= step % config.checkpoint_every == 0
                if not (validates or is_last or stops or save_is_due or step == profiler.last_step):
                    continue

                row, unlogged = meter.row(*launched, is_newest=True), None
                if step == profiler.last_step:
                    profiler.finish()
                if validates and setup.validation:
                    row |= setup.validation.run(setup.evaluator(state))
                self._log(row)
                if is_last and (failure := self._find_failure(state, batch, row)):
                    break
                save_is_due |= best is not None and best.is_beaten_by(row)
                # A save waits for a sound step, so a diverged run keeps its good checkpoints.
                if is_last or stops or (save_is_due and jsonl.may_checkpoint(row)):
                    setup.save(state, checkpoints, best.steps if best else ())
                    save_is_due = False
                meter.restart_clock()
                if stops:
                    break
        self.data_wait = batches.waited / (meter.seconds or math.inf)
        return state, failure

    def _on_devices(self, local_batch: Any) -> Any:
        # This must stay out of the prefetching thread. At a program's first launch cuDNN captures
        # the CUDA stream, and fails with "unjoined work" if another thread starts a transfer.
        return self._step.read_batch(self._config.global_batch, lambda _: local_batch)

    def _log(self, row: jsonl.Row) -> None:
        cluster.expect_progress(self._config.cluster)
        if is_primary():
            self._folder.log(row)
        if self._tensorboard:
            self._tensorboard.add(row)
        self._report.step(row)
        self._divergence.check(row)

    def _find_failure(self, state: State, batch: Any, last: jsonl.Row) -> str | None:
        """Returns why the run has failed, given its last step's batch and metrics, or None."""
        if "val_loss" not in last and self._config.policy.compute_dtype == np.float16:
            # Without validation, nothing else would show that the last update left fp16's range.
            last = last | {"val_loss": float(np.sum(self._step.evaluate(state, batch)[0]))}
        failure = self._divergence.failure(last)
        if not failure and (warning := self._divergence.warning(last)):
            self._report.warn(warning)
        return failure

    def _set_aside(self, state: State) -> str:
        """Saves a failed run's last state where nothing loads it unasked, and says where."""
        if not self._divergence.updates:
            return "Its last state was not saved."
        self._folder.clear_diverged()
        with self._setup.checkpoints_in(self._folder.diverged) as checkpoints:
            self._setup.save(state, checkpoints)
        where = self._folder.diverged / str(int(state.step))
        return f"The last state is in {where}, and counts only if you move it into checkpoints/."

    def _end_finished_run(self, steps: int) -> None:
        if not self._divergence.updates:
            raise FloatingPointError(
                f"All {steps} steps of {self._folder.path} were skipped, so it has learned "
                "nothing. Raise --steps, or train anew in another --out."
            )
        if is_primary():
            self._folder.record_base()
        with self._open_tensorboard():  # Opening it writes the earlier steps.
            self._report.say("Nothing is left to train. Raise --steps, or use another --out.")

    def _open_tensorboard(self) -> contextlib.AbstractContextManager[Any]:
        if not (self._config.tensorboard and is_primary()):
            return contextlib.nullcontext()
        earlier = jsonl.read(self._folder.metrics)
        self._tensorboard = TensorBoardLog(self._folder.path / "tensorboard", earlier)
        return contextlib.closing(self._tensorboard)
