"""Runs the training loop: steps, metrics, validation and checkpoints."""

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
from jaxmp.nn.dropout import use_masks
from jaxmp.optim.state import stats
from jaxmp.parallel.multihost import is_primary
from jaxmp.trainer import cluster, fp8_report, kernel_report, summary
from jaxmp.trainer.divergence import Divergence
from jaxmp.trainer.loggers import Loggers
from jaxmp.trainer.meter import Meter
from jaxmp.trainer.out_of_memory import explaining_memory
from jaxmp.trainer.saves import Saves
from jaxmp.trainer.signals import Stopped, StopRequest
from jaxmp.trainer.startup import RunSetup
from jaxmp.trainer.time_limit import TimeLimit


class Trainer:
    """Trains or resumes one run. Each process of a job makes one, after `cluster.join`."""

    def __init__(
        self,
        config: TrainConfig,
        defaults_to_fit: Collection[str] = (),
        started: float | None = None,
    ) -> None:
        """--time-limit counts from the `time.monotonic` value `started`, or else from now."""
        self._deadline = (started or time.monotonic()) + 60 * (config.time_limit or math.inf)
        self._setup = setup = RunSetup(config, defaults_to_fit)
        self._config, self._step = setup.config, setup.step
        self._folder = setup.folder
        self._report = Report(setup.config.steps, quiet=not is_primary())
        self._loggers = Loggers(setup.config, self._folder, self._report.warn)
        self.data_wait = 0.0  # This is the fraction of the time spent waiting for batches.

    def run(self) -> State:
        """Returns the last state. Raises `Stopped` if a signal or the time limit comes first."""
        config, setup = self._config, self._setup
        batch = setup.objectives[0].abstract_batch(config.global_batch)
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
        if not folder.origin:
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
        for line in summary.on_going_on(setup, state) if done and is_primary() else ():
            self._report.say(line)
        self._phases, source = setup.phases(), setup.batches()
        sizes = {self._phases.batch(max(x.steps, done)) for x in self._phases.stretches}
        local_rows = {size: self._step.own_rows(size) for size in sizes}

        def read(step: int) -> Any:
            return source.training(step, local_rows[self._phases.batch(step)])

        with (
            StopRequest(setup.mesh) as stop,
            checkpoints,
            self._loggers,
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
        config, setup, phases = self._config, self._setup, self._phases
        meter, flops = Meter(config, state, setup.mesh, phases), ModelFlops(setup.abstract_model)
        deadline = self._deadline - self._loggers.closing_seconds
        limit = TimeLimit(deadline, state, self._folder.checkpoints)
        steps = range(int(state.step) + 1, config.steps + 1)
        traces = self._folder.path / "profile" if config.profile else None
        saves, unlogged, failure = Saves(setup, checkpoints), None, None
        with Profiler(traces, steps, self._report.say) as profiler:
            for step, local_batch in zip(steps, batches, strict=True):
                size = phases.batch(step - 1)
                with profiler.annotate(step, state):
                    start, batch = time.perf_counter(), self._on_devices(local_batch, size)
                    state, metrics = setup.step_for(size)(state, batch)
                    seconds = time.perf_counter() - start
                work = flops.per_sample(local_batch), sum(flops.lengths(local_batch))
                launched = step, metrics, seconds, *work
                # A step's metrics are read after the next is launched, so the device never waits.
                if unlogged is not None:
                    self._log(meter.row(*unlogged))
                unlogged = launched
                checkpoints.raise_if_failed()

                is_last, stops = step == config.steps, stop.is_agreed(is_late=limit.is_near())
                validates = config.validates and (is_last or step % config.eval_every == 0)
                # The time of compiling for the next size must not count as this step's.
                pauses = phases.batch(step) != size or step == profiler.last_step
                if not (saves.is_due(step) or validates or is_last or stops or pauses):
                    continue

                row, unlogged = meter.row(*launched, is_newest=True), None
                if step == profiler.last_step:
                    profiler.finish()
                if validates and setup.validation:
                    names = [corpus["name"] for corpus in self._folder.record.corpora]
                    row |= setup.validation.run(
                        setup.evaluator(state), names, phases.shares(step - 1)
                    )
                self._log(row)
                if is_last and (failure := self._find_failure(state, batch, size, row)):
                    break
                if saves.wants(row) or is_last or stops:
                    limit.time_save(step)
                    saves.save(state, step)
                meter.restart_clock()
                if stops:
                    break
        self.data_wait = batches.waited / (meter.seconds or math.inf)
        return state, failure

    def _on_devices(self, local_batch: Any, size: int) -> Any:
        # This must stay out of the prefetching thread. At a program's first launch cuDNN captures
        # the CUDA stream, and fails with "unjoined work" if another thread starts a transfer.
        return self._step.read_batch(size, lambda _: local_batch)

    def _log(self, row: jsonl.Row) -> None:
        cluster.expect_progress(self._config.cluster)
        if is_primary():
            self._folder.log(row)
        self._loggers.add(row)
        self._report.step(row)
        self._divergence.check(row)

    def _find_failure(self, state: State, batch: Any, size: int, last: jsonl.Row) -> str | None:
        """Returns why the run has failed, given its last step's batch and metrics, or None."""
        if "val_loss" not in last and self._config.policy.compute_dtype == np.float16:
            # Without validation, nothing else would show that the last update left fp16's range.
            loss, _ = self._setup.step_for(size).evaluate(state, batch)
            last = last | {"val_loss": float(np.sum(loss))}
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
        with self._loggers:  # Opening them writes the earlier steps.
            self._report.say("Nothing is left to train. Raise --steps, or use another --out.")
