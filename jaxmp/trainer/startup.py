"""Checks a run's settings, builds its mesh, data and step, and takes over its folder."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator
from pathlib import Path

import jax
from flax import nnx

from jaxmp.checkpoint.manager import Checkpoints
from jaxmp.checkpoint.pretrained import open_pretrained
from jaxmp.config.build import make_optimizer, make_step, with_loss_scale
from jaxmp.config.schema import TrainConfig, flag, run_settings
from jaxmp.data.batches import Batches
from jaxmp.engine.state import State
from jaxmp.mesh import DATA, make_mesh
from jaxmp.metrics.console import Report, plain_console
from jaxmp.parallel.multihost import first_report, is_primary, require_agreement
from jaxmp.tasks.evaluator import Evaluator
from jaxmp.tasks.registry import open_task
from jaxmp.trainer import cluster, fp8_report, lock, run_folder
from jaxmp.trainer.fitted_run import fitted, with_usable_batch
from jaxmp.trainer.validation import Validation
from jaxmp.utils import atomic_io, extras

_SAME = "Start all of them with the same settings and data."


class RunSetup:
    """Holds what a run is made of. Making one checks all that it can, and writes nothing.

    `defaults_to_fit` names the settings that may change to suit the data.
    """

    def __init__(self, config: TrainConfig, defaults_to_fit: Collection[str] = ()) -> None:
        config.check()
        if (out := config.out) is None:
            raise ValueError("The run needs a folder. Set out.")
        run_folder.check_path(out)
        require_agreement({"--out": out.resolve()}, _SAME)
        run_folder.wait_for_common_view(out)
        self.mesh = make_mesh(config.mesh.data, config.mesh.tensor, config.mesh.pipeline)
        fp8_report.check_gpus(config.policy, self.mesh)
        config = with_usable_batch(config, defaults_to_fit, self.mesh.shape[DATA])
        # These two raise on bad settings, which should not wait for the corpus to be tokenized.
        config.microbatches(self.mesh.shape[DATA])
        make_optimizer(config)
        if config.tensorboard:
            extras.require("tensorboard", "tensorboard")

        console = plain_console(quiet=not is_primary())
        bars = console if console.is_terminal else None
        task = open_task(config, bars)
        self.objective = task.objective()
        self.epoch = self.objective.split(config.val_fraction).kept  # It counts sequences.
        config = fitted(task.config, defaults_to_fit, self.epoch, self.mesh)
        self.config = config = run_folder.with_original_warmup(config, out)
        self.task = task = dataclasses.replace(task, config=config)
        self.validation = Validation(task, self.objective, bars) if config.validates else None
        checked_on = self.validation.fingerprint if self.validation else None
        self.folder = run_folder.RunFolder(out, task, checked_on)
        self.batches = Batches(
            self.objective,
            size=config.global_batch,
            val_fraction=config.val_fraction,
            seed=config.seed,
            shuffle=self.folder.record.shuffle,
        )

        self.pretrained = None
        if config.init_from is not None and (config.peft or not self.folder.has_checkpoint()):
            self.pretrained = open_pretrained(config.init_from).checked(config.model)
        settings = {flag(name): value for name, value in run_settings(config).items()}
        data = {"--data": self.folder.record.corpus, "--val-data": checked_on}
        require_agreement(settings | data, _SAME)
        self.step = make_step(config, self.mesh, task.make_model)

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
        if is_primary():
            self.folder.begin(step)
        run_folder.wait_for_common_view(self.folder.path)

    def initial_state(self, checkpoints: Checkpoints, report: Report) -> State:
        """Restores the newest checkpoint, or initializes the state if there is none."""
        pretrained, self.pretrained = self.pretrained, None  # This frees the host's copy.
        if checkpoints.latest_step() is None:
            return self.step.init(pretrained=pretrained)
        conversions: list[str] = []
        state = checkpoints.restore(
            base=pretrained, on_conversion=conversions.append, on_damage=report.warn
        )
        report.say(f"Resuming after step {int(state.step)}.")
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
        checkpoints.save(state, also_keep=best)
