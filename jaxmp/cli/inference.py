"""Loads the model that `jaxmp eval` or `jaxmp predict` names, and shows their progress."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence

import jax
from rich import progress as bars

from jaxmp.checkpoint import run_record, task_file
from jaxmp.checkpoint.pretrained import open_pretrained
from jaxmp.cli.inference_settings import Flags, settings_for
from jaxmp.config.build import make_step
from jaxmp.config.schema import TrainConfig
from jaxmp.data.labels import LabelSet
from jaxmp.data.prompts import Prompt, read_prompts
from jaxmp.data.remarks import Remarks, as_causes
from jaxmp.data.sources import find_sources
from jaxmp.data.tokenizer import NoTokenizerError, Tokenizer
from jaxmp.engine.apply_optimizer import NO_OPTIMIZER
from jaxmp.mesh import DATA, make_mesh
from jaxmp.metrics.console import plain_console
from jaxmp.models.generation import Answer
from jaxmp.parallel.multihost import is_primary
from jaxmp.tasks import labelled_data
from jaxmp.tasks.answers import Answers
from jaxmp.tasks.classification import Classification
from jaxmp.tasks.evaluator import Evaluator, Progress
from jaxmp.tasks.registry import reading_of
from jaxmp.tasks.tokenizer_choice import chats_by_default, tokenizer_of
from jaxmp.trainer import cluster, devices, fp8_report
from jaxmp.trainer.best_step import at_checkpoint
from jaxmp.trainer.fitted_run import with_usable_batch
from jaxmp.utils.paths import local_path

_LINES_WITHOUT_BAR = 10


class Inference:
    """Opens the devices and the source. It reads the weights only once `load` is called.

    Everything that it prints goes to standard error, which leaves standard output to the results.
    """

    def __init__(self, flags: Flags) -> None:
        flags.check()
        self.sources = find_sources([local_path(path) for path in flags.data])
        source = at_checkpoint(local_path(flags.source), flags.checkpoint)
        base = flags.base and local_path(flags.base)
        devices.open_devices(flags.cpu_devices, flags.memory_fraction, flags.cluster)
        if jax.process_count() > 1:
            _keep_libraries_off_stdout()
        self._console = plain_console(quiet=not is_primary(), stderr=True)
        self.bars = self._console if self._console.is_terminal else None
        self.is_run = run_record.find(source) is not None
        self.pretrained = open_pretrained(source, base=base)
        self.mesh = make_mesh(flags.mesh.data, flags.mesh.tensor, flags.mesh.pipeline)
        self._remembered = task_file.settings_of(source)
        config = settings_for(flags, self.pretrained, self._remembered)
        fitted = () if flags.global_batch else ("global_batch",)
        self.config = with_usable_batch(config, fitted, self.mesh.shape[DATA])
        self.config.check()
        self.config.microbatches(self.mesh.shape[DATA])
        fp8_report.check_gpus(config.policy, self.mesh)
        self.tokenizer = self._open_tokenizer(flags, source, base)
        chats = self.tokenizer is not None and chats_by_default(config.model, self.tokenizer)
        chats = chats or flags.chat_template is not None
        self.reading = reading_of(config, self.tokenizer, chats=chats)

    def _open_tokenizer(self, flags: Flags, source: str, base: str | None) -> Tokenizer | None:
        """Returns None for prepared ids whose tokenizer is unknown, which still have a loss."""
        try:
            found = tokenizer_of(source, flags.tokenizer and local_path(flags.tokenizer), base)
        except NoTokenizerError:
            if self.sources.texts or self.config.model.architecture != "decoder":
                raise
            return None
        found = found.fit(self.config.model.architecture)
        if found.size > self.config.model.vocab_size:
            raise ValueError(
                f"The tokenizer {found.name} has {found.size} ids, but {self.pretrained.name} "
                f"has {self.config.model.vocab_size}. Give the --tokenizer that it trained with."
            )
        name = flags.chat_template
        return found if name is None else found.with_chat_template(local_path(name))

    def say(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._console.print(line)

    def load(self, config: TrainConfig) -> Evaluator:
        """Puts the weights on the mesh, for the settings that the data has completed."""
        config.check()
        self.say([f"Model: {self.pretrained.name}, in {config.precision}"])
        step = make_step(config, self.mesh, tx=NO_OPTIMIZER)
        return Evaluator(step, step.init(pretrained=self.pretrained), config, lambda *_: None)

    def not_finite(self) -> FloatingPointError:
        return FloatingPointError(
            f"The logits of {self.pretrained.name} are not finite in {self.config.precision}. Its "
            "weights have diverged, or its activations overflow fp16: then use bf16-O2 or fp32."
        )

    def labelled(self, labels: LabelSet | None) -> Classification:
        """Reads the records to classify, and without `labels` only their texts."""
        config = self.config
        task = labelled_data.read(config, self.sources, self.tokenizer, labels, self.bars)
        # A run records its sequence length, and the field of any second text.
        if self._remembered.keys() >= {"model.labels", "model.sequence_length"}:
            labelled_data.check_one_text(config, task.corpus)
        return task

    def prompts(self) -> tuple[list[Prompt], list[str]]:
        """Returns the records as prompts, and the remarks on reading them."""
        remarks = Remarks()
        prompts = list(read_prompts(self.sources, self.reading, remarks))
        said = [*self.sources.remarks(), *remarks.sentences()]
        if not prompts:
            causes = as_causes(said)
            raise ValueError(f"There is no record in {self.sources.name}.{causes} Give some.")
        return prompts, said

    def answers(
        self, evaluator: Evaluator, prompts: Sequence[Prompt], max_tokens: int
    ) -> Iterator[Answer]:
        """Yields the model's greedy answer to each prompt, and says if some were cut short."""
        assert self.tokenizer is not None
        model, cut = evaluator.step.model(evaluator.state), 0
        answers = Answers(model, self.tokenizer, prompts, max_tokens)
        with self.progress("Generating") as progress, jax.set_mesh(self.mesh):
            for answer in answers.in_order(evaluator.config.global_batch, progress):
                cut += not answer.has_ended
                yield answer
        if cut:
            limits = f"--max-tokens {max_tokens} or by the model's positions"
            self.say([f"Note: {cut:,} answer(s) were cut short, by {limits}."])

    @contextlib.contextmanager
    def progress(self, title: str) -> Iterator[Progress]:
        """Shows a bar on a terminal, and a few plain lines in a log file."""
        columns = title, bars.BarColumn(24), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()
        # Results for the same terminal must pass through the bar, which would draw over them.
        bar = bars.Progress(*columns, console=self._console, redirect_stdout=sys.stdout.isatty())
        task, shown = bar.add_task("", total=None), 0

        def update(done: int, total: int) -> None:
            nonlocal shown
            cluster.expect_progress(self.config.cluster)
            bar.update(task, completed=done, total=total)
            if not self.bars and (part := done * _LINES_WITHOUT_BAR // total) > shown:
                self.say([f"{title} {done:,}/{total:,}"])
                shown = part

        with bar if self.bars else contextlib.nullcontext():
            yield update


def _keep_libraries_off_stdout() -> None:
    """Sends what C++ code prints to standard error. Gloo reports its connections among results."""
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
