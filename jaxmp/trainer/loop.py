"""A training run, from its settings to its last checkpoint."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmp import nn
from jaxmp.checkpoint.manager import Checkpoints
from jaxmp.checkpoint.pretrained import open_pretrained
from jaxmp.config.build import make_optimizer, make_step, with_loss_scale
from jaxmp.config.schema import TrainConfig, flag, run_settings
from jaxmp.data.batches import Batches
from jaxmp.data.corpus import open_corpus
from jaxmp.data.prefetch import Prefetcher
from jaxmp.data.sources import find_sources
from jaxmp.data.tokenizer import Tokenizer
from jaxmp.engine.state import State
from jaxmp.mesh import DATA, make_mesh
from jaxmp.metrics import jsonl
from jaxmp.metrics.console import Report, plain_console
from jaxmp.metrics.profiler import Tracer
from jaxmp.metrics.tensorboard import TensorBoardLog
from jaxmp.nn.dropout import use_masks
from jaxmp.optim.state import stats
from jaxmp.parallel.multihost import first_report, is_primary, require_agreement
from jaxmp.tasks import task
from jaxmp.tasks.sample import masked_logits, sample
from jaxmp.tasks.tokenizer_choice import check_tokenizer, choose_tokenizer
from jaxmp.trainer import cluster, kernel_report, lock, run_folder, summary
from jaxmp.trainer.divergence import Divergence
from jaxmp.trainer.meter import Meter
from jaxmp.trainer.out_of_memory import explaining_memory
from jaxmp.trainer.run_folder import RunFolder
from jaxmp.trainer.signals import Stopped, StopRequest
from jaxmp.utils import atomic_io, extras
from jaxmp.utils.unprintable import printable
from jaxmp_kernels.choices import Choices

_SAMPLE_TEMPERATURE = 0.7
_SAME = "Start all of them with the same settings and text."


class Trainer:
    """Making one checks everything that can be checked, and writes nothing.

    In a job of several processes each makes one, after `cluster.join`.
    """

    def __init__(self, config: TrainConfig) -> None:
        config.check()
        if config.out is None:
            raise ValueError("The run needs a folder. Set out.")
        run_folder.check_place(out := config.out)
        require_agreement({"--out": out.resolve()}, _SAME)
        run_folder.look_together(out)
        self._config = config = run_folder.with_first_warmup(config, out)
        self._mesh = make_mesh(config.mesh.data, config.mesh.tensor, config.mesh.pipeline)
        config.microbatches(self._mesh.shape[DATA])
        make_optimizer(config)  # Both refuse their settings before the text is read.
        if config.tensorboard:
            extras.require("tensorboard", "tensorboard")
        self._read_data(out)
        self._pretrained = None
        if config.init_from is not None and (config.peft or not self._folder.has_checkpoint()):
            self._pretrained = open_pretrained(config.init_from).checked(config.model)
        settings = {flag(name): x for name, x in run_settings(config).items()}
        require_agreement(settings | {"--data": self._folder.record.corpus}, _SAME)
        self._step = make_step(config, self._mesh)
        self._report = Report(config.steps, quiet=not is_primary())
        self._mirror: TensorBoardLog | None = None
        self.data_wait = 0.0
        """The share of the steps' time in which the host waited for a batch."""

    def _read_data(self, out: Path) -> None:
        config, sources = self._config, find_sources(self._config.data, exclude=out)
        self._tokenizer = choose_tokenizer(config, sources)
        check_tokenizer(config, self._tokenizer)
        console = plain_console(quiet=not is_primary())
        self._corpus = open_corpus(
            sources,
            self._tokenizer,
            vocab_size=config.model.vocab_size,
            field=config.text_field,
            console=console if console.is_terminal else None,
        )
        self._objective = task.make_objective(config, self._corpus, self._tokenizer)
        config = task.with_end_token(config, self._corpus, self._tokenizer)
        self._folder = RunFolder(out, config, self._corpus, self._tokenizer)
        self._batches = Batches(
            self._objective,
            size=config.global_batch,
            val_fraction=config.val_fraction,
            seed=config.seed,
            shuffle=self._folder.record.shuffle,
        )

    def run(self) -> State:
        """Raises `Stopped` if a signal ended it early."""
        config, record = self._config, self._folder.record
        with (
            self._own_folder(),
            explaining_memory(config, self._mesh.shape[DATA]),
            nn.use_kernels(config.kernels),
            use_masks(record.dropout_masks),
            kernel_report.tracing(self._step, self._mesh, self._batch_types()) as kernels,
        ):
            self._introduce(kernels)
            state = self._run()
            self._conclude(state)
        return state

    @contextlib.contextmanager
    def _own_folder(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            refusal = None
            try:
                if is_primary():
                    stack.enter_context(lock.locked(self._folder.path))
            except ValueError as error:
                refusal = str(error)
            if refusal := first_report(refusal):
                raise ValueError(refusal)
            run_folder.look_together(self._folder.path)
            self._folder.check()
            yield

    def _run(self) -> State:
        config, folder = self._config, self._folder
        if not folder.has_checkpoint():
            if folder.has_begun():
                self._report.say("The run has no checkpoint yet, so it starts again.")
            self._begin(0)
        checkpoints = self._checkpoints_in(folder.checkpoints)
        state = self._first_state(checkpoints)
        done = int(state.step)
        self._divergence = Divergence(config, done + 1, int(stats(state.optimizer).count))
        if done >= config.steps and not self._divergence.updates:
            raise FloatingPointError(
                f"All {done} steps of {folder.path} were skipped, so it has learned nothing. Raise "
                "--steps, or train anew in another --out."
            )
        if done >= config.steps:
            if is_primary():
                folder.note_base()
            with self._mirroring():
                self._report.say("Nothing is left to train. Raise --steps, or use another --out.")
            return state
        self._begin(done)
        rows = self._step.own_rows(config.global_batch)
        read = functools.partial(self._batches.training, share=rows)
        with (
            StopRequest(self._mesh) as stop,
            checkpoints,
            self._mirroring(),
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

    def _begin(self, step: int) -> None:
        # This also keeps the first process from writing while another still checks the folder.
        require_agreement({"the first step": step}, _SAME)
        if is_primary():
            self._folder.begin(step)
        run_folder.look_together(self._folder.path)

    def _checkpoints_in(self, folder: Path) -> Checkpoints:
        keep, timeout = self._config.keep_checkpoints, self._config.cluster.stall_timeout
        return Checkpoints(folder, self._step, keep=keep, timeout=timeout)

    @contextlib.contextmanager
    def _mirroring(self) -> Iterator[None]:
        if self._config.tensorboard and is_primary():
            earlier = jsonl.read(self._folder.metrics)
            self._mirror = TensorBoardLog(self._folder.path / "tensorboard", earlier)
        with contextlib.closing(self._mirror) if self._mirror else contextlib.nullcontext():
            yield

    def _first_state(self, checkpoints: Checkpoints) -> State:
        pretrained, self._pretrained = self._pretrained, None  # Frees the host's copy.
        if checkpoints.latest_step() is None:
            return self._step.init(pretrained=pretrained)
        conversions: list[str] = []
        state = checkpoints.restore(
            base=pretrained, on_conversion=conversions.append, on_damage=self._report.warn
        )
        self._report.say(f"Resuming after step {int(state.step)}.")
        if int(state.step) < self._config.steps:  # Otherwise no change is stored.
            for line in (*conversions, *(f"Note: {change}." for change in self._folder.changes)):
                self._report.say(line)
        return with_loss_scale(self._config, state)

    def _on_devices(self, share: Any) -> Any:
        # Not in the prefetching thread. At a program's first launch cuDNN captures the stream, and
        # fails with "unjoined work" if another thread starts a transfer meanwhile.
        return self._step.read_batch(self._config.global_batch, lambda _: share)

    def _train(
        self, state: State, batches: Prefetcher[Any], checkpoints: Checkpoints, stop: StopRequest
    ) -> tuple[State, str | None]:
        """Returns the last state and, if the run has failed and not saved that, the reason."""
        config, meter, waiting, failure = self._config, Meter(self._config, state), None, None
        steps, is_due = range(int(state.step) + 1, config.steps + 1), False
        traces = self._folder.path / "profile" if config.profile else None
        with Tracer(traces, steps, self._report.say) as tracer:
            for step, batch in zip(steps, batches, strict=True):
                with tracer.marking(step, state):
                    start = time.perf_counter()
                    state, metrics = self._step(state, self._on_devices(batch))
                    launched = step, metrics, time.perf_counter() - start
                # A step's metrics are read after the next is launched, so the device never waits.
                if waiting is not None:
                    self._log(meter.row(*waiting))
                waiting = launched
                checkpoints.raise_if_failed()
                is_last, stops = step == config.steps, stop.is_agreed()
                evaluates = config.val_fraction > 0 and (is_last or step % config.eval_every == 0)
                ends, is_due = is_last or stops, is_due or step % config.checkpoint_every == 0
                if evaluates or ends or is_due or step == tracer.last_step:
                    row, waiting = meter.row(*waiting, is_newest=True), None
                    if step == tracer.last_step:
                        tracer.finish()
                    row |= {"val_loss": self._validation_loss(state)} if evaluates else {}
                    self._log(row)
                    if is_last and (failure := self._failure(state, batch, row)):
                        break
                    # Or a run that has diverged would replace its good checkpoints one by one.
                    if ends or (is_due and jsonl.is_sound(row)):
                        self._save(state, checkpoints)
                        is_due = False
                    meter.restart_clock()
                if stops:
                    break
        self.data_wait = batches.waited / (meter.seconds or math.inf)
        return state, failure

    def _log(self, row: jsonl.Row) -> None:
        cluster.expect_progress(self._config.cluster)
        if is_primary():
            self._folder.log(row)
        if self._mirror:
            self._mirror.add(row)
        self._report.step(row)
        self._divergence.check(row)

    def _save(self, state: State, checkpoints: Checkpoints) -> None:
        if is_primary():  # No checkpoint may outlive its steps' metrics.
            with atomic_io.writing(self._folder.metrics):
                atomic_io.sync(self._folder.metrics)
        checkpoints.save(state)

    def _failure(self, state: State, batch: Any, last: jsonl.Row) -> str | None:
        """Says why the run, which has taken its last step, has failed, if it has."""
        if "val_loss" not in last and self._config.policy.compute_dtype == np.float16:
            # Nothing else would show that the last update has left fp16's range.
            total, _ = self._step.evaluate(state, self._on_devices(batch))
            last = last | {"val_loss": float(np.sum(total))}
        failure = self._divergence.failure(last)
        if not failure and (warning := self._divergence.warning(last)):
            self._report.warn(warning)
        return failure

    def _set_aside(self, state: State) -> str:
        """Saves a failed run's last state where nothing loads it unasked, and says where."""
        if not self._divergence.updates:
            return "Its last state was not saved."
        folder = self._folder.diverged
        self._folder.clear_diverged()
        with self._checkpoints_in(folder) as aside:
            self._save(state, aside)
        where = folder / str(int(state.step))
        return f"The last state is in {where}, and counts only if you move it into checkpoints/."

    def _validation_loss(self, state: State) -> float:
        readers = self._batches.validation(self._config.eval_batches)
        batches = (self._step.read_batch(self._config.global_batch, read) for read in readers)
        results = jax.device_get([self._step.evaluate(state, batch) for batch in batches])
        total, count = np.sum(results, axis=0, dtype=np.float64)
        return float(np.sum(total / np.maximum(count, 1)))

    def _batch_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        rows, sample = (
            self._config.global_batch,
            self._objective.sample(0, np.random.default_rng(0)),
        )
        return {name: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype) for name, x in sample.items()}

    def _introduce(self, kernels: Choices | None) -> None:
        weights = self._pretrained.name if self._pretrained else None
        for line in (
            *summary.of_model(self._config, self._mesh, weights, kernels),
            f"Text: {self._corpus}",
            *self._corpus.remarks,
            f"Tokenizer: {self._tokenizer.name if self._tokenizer else 'not named'}",
            f"Objective: {self._objective.description}",
        ):
            self._report.say(line)

    def _conclude(self, state: State) -> None:
        if skipped := int(stats(state.optimizer).skipped):
            self._report.say(f"Skipped {skipped} of {int(state.step)} steps as not finite.")
        self._report.say(f"Metrics and checkpoints are in {self._folder.path}")
        if self._config.sample_bytes and self._config.model.family == "gpt" and self._tokenizer:
            self._show_sample(state, self._tokenizer)

    def _show_sample(self, state: State, tokenizer: Tokenizer) -> None:
        drawn = sample(
            lambda batch: self._step.evaluate(state, batch, masked_logits, microbatches=1)[0],
            tokenizer.encode("\n") if tokenizer.end is None else [tokenizer.end],
            shape=(self._mesh.shape[DATA], self._config.text_lengths[0]),
            choices=tokenizer.size,
            temperature=_SAMPLE_TEMPERATURE,
            seed=self._config.seed,
        )
        tokens, length = [], self._config.sample_bytes
        for token in itertools.islice(drawn, length):
            tokens.append(token)
            if len(tokenizer.decode(tokens)) >= length:
                break
        self._report.say("Sample:\n" + printable(tokenizer.decode(tokens)))
