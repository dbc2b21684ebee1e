"""Checks a run's settings, builds its mesh, data and step, and takes over its folder."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from jaxmp.checkpoint import run_record
from jaxmp.checkpoint.manager import Checkpoints
from jaxmp.checkpoint.pretrained import open_pretrained
from jaxmp.config.build import check_implementation, make_step, with_loss_scale
from jaxmp.config.schedule import make_schedule
from jaxmp.config.schema import TrainConfig, flag, run_settings
from jaxmp.data.batches import Batches
from jaxmp.data.phases import Phases
from jaxmp.engine.state import State
from jaxmp.engine.step import TrainStep
from jaxmp.mesh import DATA, make_mesh
from jaxmp.metrics.console import Report, plain_console
from jaxmp.parallel.multihost import first_report, is_primary, require_agreement
from jaxmp.tasks.evaluator import Evaluator
from jaxmp.tasks.registry import open_tasks
from jaxmp.trainer import cluster, fp8_report, lock, loggers, run_folder
from jaxmp.trainer.fitted_run import fitted, with_usable_batch
from jaxmp.trainer.phases import going_on, in_recorded_order
from jaxmp.trainer.resuming import with_original_schedule
from jaxmp.trainer.validation import Validation
from jaxmp.utils import atomic_io

_SAME = "Start all of them with the same settings and data."


class RunSetup:
    """Holds what a run is made of. Making one checks all that it can, and writes nothing.

    `defaults_to_fit` names the settings that may change to suit the data.
    """

    def __init__(self, config: TrainConfig, defaults_to_fit: Collection[str] = ()) -> None:
        config.check()
        if (out := config.out) is None:
            raise ValueError("The run needs a folder. Set out.")
        run_folder.check_path(out, config.branch_from)
        require_agreement({"--out": out.resolve()}, _SAME)
        run_folder.wait_for_common_view(out)
        self.mesh = make_mesh(config.mesh.data, config.mesh.tensor, config.mesh.pipeline)
        fp8_report.check_gpus(config.policy, self.mesh)
        config = with_usable_batch(config, defaults_to_fit, self.mesh.shape[DATA])
        # These raise on bad settings, which should not wait for the corpus to be tokenized.
        config.microbatches(self.mesh.shape[DATA])
        check_implementation(config)
        loggers.check_installed(config)

        console = plain_console(quiet=not is_primary())
        bars = console if console.is_terminal else None
        stored = run_record.resumed(out, config.branch_from)
        tasks, self.weights = in_recorded_order(open_tasks(config, bars), stored)
        self.objectives = [task.objective() for task in tasks]
        # These count the sequences in an epoch of each corpus.
        self.epochs = [objective.split(config.val_fraction).kept for objective in self.objectives]
        drawn = sum(itertools.compress(self.epochs, self.weights))
        config = fitted(tasks[0].config, stored, defaults_to_fit, drawn, self.mesh)
        self.config = config = with_original_schedule(config, stored)
        make_schedule(config)  # This checks it, now that its length is known.
        self.tasks = tasks = [dataclasses.replace(task, config=config) for task in tasks]
        self.task, self.validation = tasks[0], None
        if config.validates:
            past = stored.until_its_checkpoint().phases if stored else ()
            phases = [*past, *going_on(None, config, self.weights, 0)]
            self.validation = Validation(tasks, self.objectives, phases, bars)
        checked_on = self.validation.fingerprint if self.validation else None
        self.folder = run_folder.RunFolder(out, tasks, self.weights, checked_on)

        self.pretrained = None
        if config.init_from is not None and (config.peft or not self.folder.origin):
            self.pretrained = open_pretrained(config.init_from).checked(config.model)
        settings = {flag(name): value for name, value in run_settings(config).items()}
        digests = [corpus["sha256"] for corpus in self.folder.record.corpora]
        require_agreement(settings | {"--data": digests, "--val-data": checked_on}, _SAME)
        self.step_for = functools.cache(self._make_step)
        self.step = self.step_for(config.global_batch)

    def _make_step(self, batch: int) -> TrainStep:
        """Returns the step for one size of the global batch, which sets its microbatches."""
        config = dataclasses.replace(
            self.config, global_batch=batch, ramp_batches=(), ramp_steps=()
        )
        return make_step(config, self.mesh, self.task.make_model)

    def phases(self) -> Phases:
        return Phases(self.folder.record.phases)

    def batches(self) -> Batches:
        return Batches(
            *self.objectives,
            size=self.config.global_batch,
            val_fraction=self.config.val_fraction,
            seed=self.config.seed,
            shuffle=self.folder.record.shuffle,
            phases=self.phases(),
        )

    @functools.cached_property
    def abstract_model(self) -> nnx.Module:
        with jax.set_mesh(self.mesh):
            return nnx.eval_shape(self.task.make_model)

    @contextlib.contextmanager
    def locked_folder(self) -> Iterator[None]:
        """Keeps other runs out of the folder. If process 0 cannot lock it, all processes raise."""
        with contextlib.ExitStack() as stack:
            refusal = None
            try:
                if is_primary():
                    stack.enter_context(lock.locked(self.folder.path))
            except ValueError as error:
                refusal = str(error)
            if refusal := first_report(refusal):
                raise ValueError(refusal)
            run_folder.wait_for_common_view(self.folder.path)
            self.folder.check()
            yield

    def begin(self, step: int) -> None:
        """Records in the folder that training goes on after `step`."""
        # This barrier also keeps process 0 from writing while another still checks the folder.
        require_agreement({"the first step": step}, _SAME)
        self.folder.go_on_from(step)
        if is_primary():
            self.folder.begin(step)
        run_folder.wait_for_common_view(self.folder.path)

    def initial_state(self, checkpoints: Checkpoints, report: Report) -> State:
        """Restores the newest checkpoint or a branch's first, or else initializes the state."""
        pretrained, self.pretrained = self.pretrained, None  # This frees the host's copy.
        if (origin := self.folder.origin) is None:
            return self.step.init(pretrained=pretrained)
        conversions: list[str] = []
        options: dict[str, Any] = {"base": pretrained, "on_conversion": conversions.append}
        if origin.step is None:
            state = checkpoints.restore(on_damage=report.warn, **options)
            report.say(f"Resuming after step {int(state.step)}.")
        else:
            theirs = self.checkpoints_in(origin.folder / run_record.CHECKPOINTS)
            state = theirs.restore(origin.step, **options)
            report.say(f"Branching from {origin.folder} after step {origin.step}.")
        if int(state.step) < self.config.steps:  # A finished run stores no change.
            for line in (*conversions, *(f"Note: {change}." for change in self.folder.changes)):
                report.say(line)
        return with_loss_scale(self.config, state)

    def checkpoints_in(self, folder: Path) -> Checkpoints:
        keep, timeout = self.config.keep_checkpoints, self.config.cluster.stall_timeout
        return Checkpoints(folder, self.step, keep=keep, timeout=timeout)

    def evaluator(self, state: State) -> Evaluator:
        watchdog = functools.partial(cluster.expect_progress, self.config.cluster)
        return Evaluator(self.step, state, self.config, lambda *_: watchdog())

    def save(self, state: State, checkpoints: Checkpoints, best: Collection[int] = ()) -> None:
        """Syncs the metrics first, so that a crash leaves no checkpoint without its metrics."""
        if is_primary():
            with atomic_io.writing(self.folder.metrics):
                atomic_io.sync(self.folder.metrics)
        checkpoints.save(state, also_keep={*best, *self.folder.record.kept})
