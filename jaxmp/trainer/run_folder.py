"""Writes a run's folder, and checks that a resumed run is the same run as the stored one."""

import dataclasses
import itertools
import warnings
from pathlib import Path
from typing import Any

from jaxmp.checkpoint import orbax_layout, run_record, shared_folder, step_folder, tokenizer_copy
from jaxmp.checkpoint.run_record import RunRecord
from jaxmp.config.build import warmup_steps
from jaxmp.config.schema import TrainConfig, flag, run_settings
from jaxmp.metrics import jsonl
from jaxmp.parallel.multihost import is_primary
from jaxmp.peft.attach import METHODS
from jaxmp.tasks.task import Task
from jaxmp.trainer import lock
from jaxmp.utils import atomic_io, paths

# A resumed run must keep these settings, the model's size, and its recipe's dtypes.
_FIXED = (
    *("seed", "global_batch", "val_fraction", "init_from", "mask_rate", "mean_span"),
    *("peft", "pack", "task", "prompt_template"),
)
# The data and the tokenizer are compared by content, and the other flags apply to one launch.
_NOT_COMPARED = (
    *("data", "text_field", "input_field", "output_field", "tokenizer", "chat_template"),
    *("val_data", "label_field", "second_text_field"),
    *("out", "profile", "tensorboard", "memory_fraction"),
)
_SCALING = ("accumulate_dtype", "reduce_dtype", "optimizer.loss_scale")
_INTERCHANGEABLE = {"bf16-o2", "fp8"}  # These two recipes have the same state.
_WARMUP = "optimizer.warmup_steps"
_LEFTOVERS = {lock.LOCK, run_record.RECORD + atomic_io.DRAFT, "lost+found", ".DS_Store"}
"""A folder with only these is empty. A killed run, a new volume or macOS may have left them."""


def check_path(path: Path) -> None:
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


def with_original_warmup(config: TrainConfig, path: Path) -> TrainConfig:
    """Keeps the warm-up that the run in `path` began with, unless `config` names another.

    The default is a fraction of the schedule, so with more --steps a run would warm up again.
    """
    optimizer, stored = config.optimizer, run_record.resumed(path)
    if not stored or optimizer.warmup_steps is not None:
        return config
    first: int | None = _warmup_of(stored.settings)
    if first == _warmup_of(run_settings(config)):  # Then the record may stay as it is.
        first = stored.settings.get(_WARMUP)
    return dataclasses.replace(config, optimizer=dataclasses.replace(optimizer, warmup_steps=first))


class RunFolder:
    """Writes a run's files. The constructor only checks that `path` is empty or holds this run.

    `validation` is the fingerprint of what the run validates on.
    """

    def __init__(self, path: Path, task: Task, validation: str | None = None) -> None:
        config, corpus, tokenizer = task.config_to_record(), task.corpus, task.tokenizer
        self.path = path
        self.checkpoints = path / run_record.CHECKPOINTS
        self.diverged = path / "diverged"
        self.metrics = path / jsonl.NAME
        self._config, self._tokenizer = config, tokenizer
        self._chats = corpus.kind == "conversations"
        self.record = RunRecord(
            path,
            config.model.family,
            run_settings(config),
            {"tokens": len(corpus), "sha256": corpus.fingerprint()},
            tokenizer.described() if tokenizer else None,
            shuffle="computed",
            dropout_masks="hashed",
            reader=1 if task.reading.as_released else 2,
            date=task.today.isoformat() if task.today else None,
            validation={"sha256": validation, "since": 0} if validation else None,
        )
        self.changes: list[str] = []  # These are the allowed changes from the stored settings.
        self._validates_anew = False
        self.check()

    def check(self) -> None:
        """Raises if the folder holds anything but this run. Call it again once it is locked."""
        path, self.changes = self.path, []
        if stored := run_record.find(path):
            if self.has_checkpoint():
                self._compare(stored)
                self.record = dataclasses.replace(
                    self.record,
                    shuffle=stored.shuffle,
                    dropout_masks=stored.dropout_masks,
                    tokens_by=self.record.tokens_by or stored.tokens_by,
                )
                self._continue_validation(stored)
            elif self._should_have_saved(stored):  # The checkpoints are gone, but not the metrics.
                self._compare(stored)
        elif path.is_file():
            raise ValueError(f"{path} is a file, not a jaxmp run. Use a new or empty --out.")
        elif path.exists() and (others := sorted({x.name for x in path.iterdir()} - _LEFTOVERS)):
            lost = "Put a copy of that back, or use" if self.has_checkpoint() else "Use"
            raise ValueError(
                f"{path} is not a jaxmp run: it holds {others[0]}, and no {run_record.RECORD}. "
                f"{lost} a new or empty --out."
            )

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
        first_save = min(stored.settings["steps"], stored.settings["checkpoint_every"])
        rows = jsonl.scan(self.metrics)[0] if self.metrics.exists() else []
        failed = step_folder.newest_step(self.diverged)
        saved = (row for row in rows if row["step"] >= first_save and row["step"] != failed)
        return any(map(jsonl.may_checkpoint, saved))

    def begin(self, step: int) -> None:
        """Records the settings, and drops the metrics after `step`: those steps run again."""
        # A run that starts again with other settings keeps its earlier metrics under a new name.
        if step == 0 and self.changes and self.metrics.exists():
            names = (self.path / f"metrics-{number}.jsonl" for number in itertools.count(1))
            kept = self.metrics.rename(next(name for name in names if not name.exists()))
            warnings.warn(f"The earlier metrics are kept as {kept}.", stacklevel=2)
        record = self.record
        if record.validation and (self._validates_anew or record.validation["since"] > step):
            record = dataclasses.replace(record, validation=record.validation | {"since": step})
        atomic_io.replace(self.path / run_record.RECORD, record.as_json())
        copy = self.path / run_record.TOKENIZER
        has_copy = step > 0 and copy.exists()
        if self._tokenizer and tokenizer_copy.is_needed(self._tokenizer, copy) and not has_copy:
            with atomic_io.writing(copy):
                copy.mkdir(exist_ok=True)
                tokenizer_copy.write(self._tokenizer, copy, chats=self._chats)
                for path in (*copy.iterdir(), copy):
                    atomic_io.sync(path)
        jsonl.truncate_after(self.metrics, step)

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

    def _compare(self, stored: RunRecord) -> None:
        current = self.record
        if stored.family != current.family:
            theirs, ours = (record.model_config().display_name() for record in (stored, current))
            conflicts = [f"it trains a {theirs}, not a {ours}"]
        else:
            conflicts = self._compare_settings(stored.settings)
        before, now = stored.tokens_by, current.tokens_by
        if before and now and before["identity"] != now["identity"]:
            change = f"was {before['name']} and is now {now['name']}"
            if before["name"] == now["name"]:
                change = f"{now['name']} has changed since it was copied to {run_record.TOKENIZER}/"
            conflicts.append(f"--tokenizer {change}")
        elif stored.corpus != current.corpus:
            change = f"{_describe_data(stored)}, and now {_describe_data(current)}"
            conflicts.append(f"--data gave another dataset ({change})")
        if conflicts:
            raise ValueError(
                f"{self.path} holds another run: {'; '.join(conflicts)}. Repeat its settings to "
                "resume it, or use another --out."
            )

    def _compare_settings(self, stored: dict[str, Any]) -> list[str]:
        """Returns the changes that are not allowed, and adds the others to `self.changes`."""
        model, conflicts = self._config.model, list[str]()
        # An older run lacks some settings, which then had their defaults.
        stored = run_settings(TrainConfig(model=type(model)())) | stored
        if self._config.optimizer.warmup_steps is not None:
            stored[_WARMUP] = _warmup_of(stored)
        toggles_scale = self._had_loss_scale(stored) != (self._config.loss_scale is not None)
        for name, now in self.record.settings.items():
            before = stored[name]
            if name not in _NOT_COMPARED and str(before).lower() != str(now).lower():
                change = f"{flag(name)} was {before} and is now {now}"
                if toggles_scale and name in _SCALING:
                    conflicts.append(f"{change}, which adds or removes the loss scale")
                elif self._is_fixed(name, before):
                    conflicts.append(change)
                else:
                    self.changes.append(change)
        return conflicts

    def _had_loss_scale(self, stored: dict[str, Any]) -> bool:
        accumulate, reduce, scale = (stored[name] for name in _SCALING)
        optimizer = dataclasses.replace(self._config.optimizer, loss_scale=scale)
        before = dataclasses.replace(
            self._config, accumulate_dtype=accumulate, reduce_dtype=reduce, optimizer=optimizer
        )
        return before.loss_scale is not None

    def _is_fixed(self, name: str, before: Any) -> bool:
        if name == "precision":
            return {before.lower(), self._config.precision.lower()} != _INTERCHANGEABLE
        section, _, field = name.partition(".")
        if section == "model" or section in METHODS:
            return field not in self._config.model.FREE
        # A frozen base may move, because the checkpoint identifies it by its weights.
        return name in _FIXED and not (name == "init_from" and self._config.peft)


def _warmup_of(settings: dict[str, Any]) -> int:
    end = settings.get("optimizer.decay_steps") or settings["steps"]
    return warmup_steps(settings.get(_WARMUP), end)


def _describe_data(record: RunRecord) -> str:
    data = " ".join(record.settings["data"]) or "Python's standard library"
    tokens, sha256 = record.corpus["tokens"], record.corpus["sha256"]
    return f"{tokens:,} tokens of {data} with SHA-256 {sha256[:8]}"
