"""Writes a run's folder, and checks that it is empty or holds the same run."""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path

from jaxmp.checkpoint import orbax_layout, run_record, shared_folder, step_folder, tokenizer_copy
from jaxmp.checkpoint.run_record import RunRecord
from jaxmp.config.schema import run_settings
from jaxmp.metrics import jsonl
from jaxmp.parallel.multihost import is_primary
from jaxmp.tasks.task import Task
from jaxmp.trainer import lock, phases, resuming
from jaxmp.utils import atomic_io, paths

_LEFTOVERS = {lock.LOCK, run_record.RECORD + atomic_io.DRAFT, "lost+found", ".DS_Store"}
"""A folder with only these is empty. A killed run, a new volume or macOS may have left them."""


def check_path(path: Path, branch_from: Path | None) -> None:
    if branch_from and path.resolve() == branch_from.parent.parent.resolve():
        raise ValueError(f"--out {path} is the run that --branch-from names. Give a new --out.")
    checkpoints = paths.local_path(path) / run_record.CHECKPOINTS
    for link in (checkpoints, *checkpoints.parents):
        if link.is_symlink() and not link.exists():
            raise ValueError(
                f"{link} is a link to {link.readlink()}, which is not there. Make or mount that "
                "folder, or use another --out."
            )
    if (stored := run_record.find(path)) and stored.step is not None:
        raise ValueError(
            f"{path} is the place of a checkpoint of the run {stored.folder}. Give that run as "
            "--out to resume it, or the checkpoint as --init-from."
        )
    if checkpoints.is_file():
        raise ValueError(f"{checkpoints} is a file. Move it, or use another --out.")
    orbax_layout.check_path(checkpoints)


def wait_for_common_view(path: Path) -> None:
    """Returns once all processes agree on whether the run has begun, and on its checkpoints."""

    def look(path: Path) -> tuple[bool, list[int]]:
        steps = step_folder.saved_steps(path / run_record.CHECKPOINTS)
        return (path / run_record.RECORD).exists(), steps

    shared_folder.common_view(path, look)


class RunFolder:
    """Writes a run's files. The constructor only checks that `path` is empty or holds this run.

    `tasks` and `weights` have an entry for each corpus. `validation` is the fingerprint of what
    the run validates on. `origin` is the record of the run from whose checkpoint it goes on.
    """

    def __init__(
        self,
        path: Path,
        tasks: Sequence[Task],
        weights: Sequence[float],
        validation: str | None = None,
    ) -> None:
        config, tokenizer = (task := tasks[0]).config_to_record(), task.tokenizer
        self.path = path
        self.checkpoints = path / run_record.CHECKPOINTS
        self.diverged = path / "diverged"
        self.metrics = path / jsonl.NAME
        self._config, self._tokenizer, self._weights = config, tokenizer, weights
        self._chats = task.corpus.kind == "conversations"
        corpora = [task.corpus for task in tasks]
        self.record = self._new_record = RunRecord(
            path,
            config.model.family,
            run_settings(config),
            [{"name": x.name, "tokens": len(x), "sha256": x.fingerprint()} for x in corpora],
            phases.going_on(None, config, weights, 0),
            tokenizer.described() if tokenizer else None,
            shuffle="computed",
            dropout_masks="hashed",
            reader=1 if task.reading.as_released else 2,
            date=task.today.isoformat() if task.today else None,
            validation={"sha256": validation, "since": 0} if validation else None,
        )
        self.check()

    def check(self) -> None:
        """Raises if the folder holds anything but this run. Call it again once it is locked."""
        path, config, self.record = self.path, self._config, self._new_record
        self.changes: list[str] = []  # These are the allowed changes from the stored settings.
        self._validates_anew = self._starts_otherwise = False
        if (stored := run_record.find(path)) is None:
            self._check_is_empty()
        self.origin = run_record.resumed(path, config.branch_from)
        if self.origin:
            self._continue(self.origin)
        elif config.new_phase:
            raise ValueError(
                f"--new-phase changes a run from its checkpoint on, and {path} has none. Check "
                "--out, give --branch-from, or leave --new-phase out."
            )
        if stored and not self.has_checkpoint() and self._should_have_saved(stored):
            # The checkpoints are gone, but not the metrics.
            self._starts_otherwise = bool(resuming.compare(stored, self.record, config, 0))

    def _check_is_empty(self) -> None:
        if (path := self.path).is_file():
            raise ValueError(f"{path} is a file, not a jaxmp run. Use a new or empty --out.")
        if path.exists() and (others := sorted({x.name for x in path.iterdir()} - _LEFTOVERS)):
            lost = "Put a copy of that back, or use" if self.has_checkpoint() else "Use"
            raise ValueError(
                f"{path} is not a jaxmp run: it holds {others[0]}, and no {run_record.RECORD}. "
                f"{lost} a new or empty --out."
            )

    def _continue(self, stored: RunRecord) -> None:
        config, step, corpora = self._config, stored.last_step, list(self.record.corpora)
        given = {corpus["sha256"] for corpus in corpora}
        if config.new_phase and not all(corpus["sha256"] in given for corpus in stored.corpora):
            # A corpus that no checkpoint has seen may be withdrawn, with its phase.
            self.origin = stored = stored.until_its_checkpoint()
        if len(stored.corpora) > 1:  # A corpus's validation loss keeps its name if it moves.
            corpora[: len(stored.corpora)] = stored.corpora
        self.record = dataclasses.replace(
            self.record, phases=phases.going_on(stored, config, self._weights, step)
        )
        self.changes = resuming.compare(stored, self.record, config, step)
        if stored.step is not None and config.steps <= step:
            raise ValueError(
                f"--steps {config.steps} leaves a branch from step {step} nothing to train. It "
                "counts the steps before the branch too, so raise it."
            )
        self.record = dataclasses.replace(
            self.record,
            corpora=corpora,
            shuffle=stored.shuffle,
            dropout_masks=stored.dropout_masks,
            tokens_by=self.record.tokens_by or stored.tokens_by,
            kept=stored.kept,
        )
        self._continue_validation(stored)

    def _continue_validation(self, stored: RunRecord) -> None:
        """Lets the earlier steps compete for the best checkpoint, if they had the same test."""
        before, now = stored.validation, self.record.validation
        if now is None or (before and before["sha256"] == now["sha256"]):
            self.record = dataclasses.replace(self.record, validation=before)
            return
        self._validates_anew = True
        if self._config.keep_best:
            self.changes.append("the validation is new, so only later steps compete for the best")

    def _should_have_saved(self, stored: RunRecord) -> bool:
        """Returns whether the metrics show a step at which the run would have saved."""
        start = self.origin.last_step if self.origin else 0
        every = stored.settings["checkpoint_every"]
        first_save = min(stored.settings["steps"], start - start % every + every)
        rows = jsonl.scan(self.metrics)[0] if self.metrics.exists() else []
        failed = step_folder.newest_step(self.diverged)
        saved = (row for row in rows if row["step"] >= first_save and row["step"] != failed)
        return any(map(jsonl.may_checkpoint, saved))

    def go_on_from(self, step: int) -> None:
        """Fits the record to the restored `step`, which is not the newest if that is damaged."""
        validation, every = self.record.validation, self._config.keep_every
        if validation and (self._validates_anew or validation["since"] > step):
            validation = validation | {"since": step}
        saved = step_folder.saved_steps(self.checkpoints)[::-1]
        planned = self.record.phases
        if self.origin and planned != self.origin.phases:
            planned = phases.going_on(self.origin, self._config, self._weights, step)
        self.record = dataclasses.replace(
            self.record,
            phases=planned,
            validation=validation,
            kept=[x for x in saved if x in self.record.kept or (every and x % every == 0)],
        )

    def begin(self, step: int) -> None:
        """Records the settings, and drops the metrics after `step`: those steps run again."""
        # A run that starts again with other settings keeps its earlier metrics under a new name.
        if self._starts_otherwise and self.metrics.exists():
            names = (self.path / f"metrics-{number}.jsonl" for number in itertools.count(1))
            kept = self.metrics.rename(next(name for name in names if not name.exists()))
            warnings.warn(f"The earlier metrics are kept as {kept}.", stacklevel=2)
        self._starts_otherwise = False
        self._write_record()
        copy = self.path / run_record.TOKENIZER
        has_copy = self.has_checkpoint() and copy.exists()
        if self._tokenizer and tokenizer_copy.is_needed(self._tokenizer, copy) and not has_copy:
            with atomic_io.writing(copy):
                copy.mkdir(exist_ok=True)
                tokenizer_copy.write(self._tokenizer, copy, chats=self._chats)
                for path in (*copy.iterdir(), copy):
                    atomic_io.sync(path)
        # A branch starts with the metrics of the run that it comes from.
        jsonl.keep_until(step, (self.origin or self.record).folder / jsonl.NAME, self.metrics)

    def keep_for_good(self, step: int) -> None:
        """Records that no save may delete the checkpoint of `step`. All processes call it."""
        self.record = dataclasses.replace(self.record, kept=sorted({*self.record.kept, step}))
        if is_primary():
            self._write_record()

    def _write_record(self) -> None:
        atomic_io.replace(self.path / run_record.RECORD, self.record.as_json())

    def record_base(self) -> None:
        """Records the frozen base's new location, and leaves the other settings as they are."""
        stored, name = run_record.find(self.path), self._config.init_from
        if stored and self._config.peft and stored.settings["init_from"] != name:
            moved = dataclasses.replace(stored, settings=stored.settings | {"init_from": name})
            atomic_io.replace(self.path / run_record.RECORD, moved.as_json())

    def clear_diverged(self) -> None:
        """Deletes the state that an earlier failure left. All processes call it together."""
        if is_primary():
            for step in step_folder.saved_steps(self.diverged):
                step_folder.discard(self.diverged / str(step))
        shared_folder.common_view(self.diverged, step_folder.saved_steps)

    def log(self, row: jsonl.Row) -> None:
        jsonl.append(self.metrics, row)

    def has_begun(self) -> bool:
        return (self.path / run_record.RECORD).exists()

    def has_checkpoint(self) -> bool:
        return run_record.has_checkpoint(self.path)
