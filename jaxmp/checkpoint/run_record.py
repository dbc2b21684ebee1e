"""Reads a run folder: its `run.json`, and through that its model and its tokenizer."""

import contextlib
import dataclasses
import datetime
import functools
import json
import operator
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from jaxmp.checkpoint import step_folder, tokenizer_copy
from jaxmp.data.order import Shuffle
from jaxmp.data.phases import Phase
from jaxmp.data.tokenizer import BYTES, NoTokenizerError, Tokenizer
from jaxmp.models.config import ModelConfig, settings_in
from jaxmp.models.families import FAMILIES
from jaxmp.models.pretrained import Pretrained
from jaxmp.nn.dropout import Masks
from jaxmp.parallel.host_weights import Shapes, Weights
from jaxmp.peft.attach import read_methods
from jaxmp.peft.method import Method
from jaxmp.utils import hub, json_text
from jaxmp.utils.extras import MissingExtraError
from jaxmp.utils.paths import local_path

FORMAT_VERSION = 6
RECORD, CHECKPOINTS, TOKENIZER = "run.json", "checkpoints", "tokenizer"


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """Holds the contents of `run.json`, whose `settings` have dotted names such as "model.layers".

    `corpora` has each corpus's "name", its number of "tokens" and their "sha256", in the order of
    the weights in `phases`. `tokens_by` has the tokenizer's "name" and "identity", or is None if
    the tokenizer is unknown. The checkpoints of the steps in `kept` are never deleted.

    `reader` is 1 for a run that began in format 1 to 3, and so reads its files as jaxmp 0.1.0 did:
    with no table, chat template or start token. `date` is the day that a chat template sees.

    `validation` has the "sha256" of what the run validates on, and the step "since" which it has
    done so. Only later steps compete for the best checkpoint. `step` is not stored: it is set if
    one checkpoint was named, and otherwise the newest is read.
    """

    folder: Path
    family: str
    settings: dict[str, Any]
    corpora: Sequence[dict[str, Any]]
    phases: Sequence[Phase]
    tokens_by: dict[str, str] | None
    shuffle: Shuffle
    dropout_masks: Masks
    reader: Literal[1, 2]
    date: str | None
    validation: dict[str, Any] | None = None
    kept: Sequence[int] = ()
    step: int | None = None

    def as_json(self) -> str:
        fields = dataclasses.asdict(self)
        del fields["folder"], fields["step"]
        return json.dumps({"format_version": FORMAT_VERSION} | fields, indent=2) + "\n"

    def model_config(self) -> ModelConfig:
        return FAMILIES[self.family].config(**settings_in("model", self.settings))

    @property
    def methods(self) -> tuple[Method, ...]:
        return read_methods(self.settings)

    @property
    def day(self) -> datetime.date | None:
        return None if self.date is None else datetime.date.fromisoformat(self.date)

    @property
    def last_step(self) -> int:
        """Returns the step of the named checkpoint or of the newest, or 0 if there is none."""
        return self.step or newest_step(self.folder) or 0

    def until_its_checkpoint(self) -> "RunRecord":
        """Returns the record without the phases that start at `last_step` or later."""
        step, (first, *others) = self.last_step, self.phases
        phases = [first, *(phase for phase in others if phase.step < step)]
        corpora = self.corpora[: len(phases[-1].data_weights)]
        return dataclasses.replace(self, corpora=corpora, phases=phases)

    def tokenizer(self) -> Tokenizer:
        if self.tokens_by is None:
            raise NoTokenizerError(
                f"{self.folder} was trained on the tokens of an unnamed tokenizer. Name it with "
                "--tokenizer."
            )
        return tokenizer_copy.read(
            self.folder / TOKENIZER, self.tokens_by["identity"], self.model_config().architecture
        )

    def saved_steps(self) -> list[int]:
        """Returns the named step, or all saved ones from the newest. Raises if there is none."""
        if not (steps := step_folder.saved_steps(self.folder / CHECKPOINTS)):
            raise FileNotFoundError(f"{self.folder} has no checkpoint yet. Train it first.")
        if self.step is not None and self.step not in steps:
            raise FileNotFoundError(
                f"{self.folder} has no checkpoint of step {self.step}. It has those of "
                f"{', '.join(map(str, steps[::-1]))}."
            )
        return steps if self.step is None else [self.step]

    @functools.cached_property
    def checkpoint(self) -> Path:
        """Returns the named checkpoint, or the newest intact one with a warning of any newer."""
        folder = self.folder / CHECKPOINTS
        checkpoint, damaged = step_folder.newest_intact(folder, self.saved_steps())
        for report in damaged.values():
            warnings.warn(f"{report} Step {checkpoint.name} is used.", stacklevel=2)
        return checkpoint

    def pretrained(self, *, verify: bool = True) -> Pretrained:
        """Returns the run's trained weights. `verify` reads their files to find any damage."""
        checkpoint = self.folder / CHECKPOINTS / str(self.last_step)
        checkpoint = self.checkpoint if verify else checkpoint
        # These settings belong to the machine and the run, not to the weights.
        config = dataclasses.replace(
            self.model_config(), attention="auto", checkpointing="none", checkpointed_layers=None
        )
        if "max_positions" in (resolved := config.resolved()):  # The next run may be shorter.
            kept: dict[str, Any] = {"max_positions": resolved["max_positions"]}
            config = dataclasses.replace(config, **kept)
        config = dataclasses.replace(config, end_tokens=self._end_tokens(config))

        def read(shapes: Shapes) -> Weights:
            from jaxmp.checkpoint.weights import read_weights  # Orbax is slow to import.

            return read_weights(checkpoint, shapes)

        return Pretrained(f"{self.folder}, step {checkpoint.name}", config, read)

    def _end_tokens(self, config: ModelConfig) -> tuple[int, ...]:
        """Returns the recorded end tokens, with the tokenizer's if fine-tuning taught another."""
        ends = config.end_tokens
        if ends and self.settings.get("init_from"):
            # The weights load without a tokenizer. A caller that needs one gets the error later.
            with contextlib.suppress(OSError, ValueError, MissingExtraError):
                if (taught := self.tokenizer().end) is not None and taught not in ends:
                    return (taught, *ends)
        return ends


def find(folder: hub.Name) -> RunRecord | None:
    """Returns the record of the run in `folder`, or None if `folder` is not a run.

    A checkpoint's folder, `RUN/checkpoints/STEP`, stands for the run at that step.
    """
    folder = local_path(Path(folder))
    if not (file := folder / RECORD).is_file():
        is_step = folder.parent.name == CHECKPOINTS and folder.name.isdecimal()
        run = find(folder.parents[1]) if is_step else None
        return run and dataclasses.replace(run, step=int(folder.name))
    stored = json_text.read_object(file)
    if isinstance(family := stored.get("family"), str) and family not in FAMILIES:
        raise ValueError(
            f"{file} names the model family {family!r}, but this jaxmp has {', '.join(FAMILIES)}. "
            "Use the release that wrote it, or register that family first."
        )
    try:
        version = operator.index(stored.pop("format_version"))
        if version in range(1, FORMAT_VERSION + 1):
            stored = _from_format_1(**stored) if version == 1 else stored
            if version < 3:
                stored["dropout_masks"] = "drawn"
            if version < 4:
                stored |= {"reader": 1, "date": None}
            stored = _with_one_phase(**stored) if version < 6 else stored
            stored["phases"] = [Phase(**phase) for phase in stored["phases"]]
            record = RunRecord(folder, **stored)
            # These raise for an unknown setting, and for a missing key.
            record.model_config()
            _check_data(record)
            operator.itemgetter("data", "steps", "checkpoint_every")(record.settings)
            if record.validation is not None:
                operator.index(operator.itemgetter("sha256", "since")(record.validation)[1])
            if record.reader != 1 and (record.reader != 2 or record.day is None):
                raise ValueError(f"reader {record.reader!r} with date {record.date!r}")
            return record
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{file} is not the record of a jaxmp run, or is damaged ({type(error).__name__}: "
            f"{error}). Put back a copy, or use another folder."
        ) from None
    raise json_text.newer_format(folder, "run", version, FORMAT_VERSION)


def newest_step(folder: Path) -> int | None:
    return step_folder.newest_step(folder / CHECKPOINTS)


def has_checkpoint(folder: Path | None) -> bool:
    """Returns whether `folder` is given and holds a checkpoint, from which a run there resumes."""
    return folder is not None and newest_step(folder) is not None


def resumed(folder: Path | None, branch_from: Path | None = None) -> RunRecord | None:
    """Returns the record of the run that goes on in `folder`, or None if a run starts anew.

    Until a branch has a checkpoint of its own, that is the run at the checkpoint `branch_from`.
    """
    if folder is not None and has_checkpoint(folder):
        return find(folder)
    return None if branch_from is None else _branch_point(branch_from)


def _branch_point(checkpoint: Path) -> RunRecord:
    """Returns the record of a run as it was at `checkpoint`, without its later phases."""
    if (record := find(checkpoint)) is None:
        raise ValueError(
            f"--branch-from {checkpoint} is not a checkpoint of a run. Give RUN/checkpoints/STEP."
        )
    steps = record.saved_steps()
    if record.step is None:  # The newest would be another by the time the command is repeated.
        raise ValueError(
            f"--branch-from needs one checkpoint. Give {checkpoint / CHECKPOINTS}/STEP, with one "
            f"of the steps {', '.join(map(str, steps[::-1]))}."
        )
    return dataclasses.replace(record.until_its_checkpoint(), kept=())


def _check_data(record: RunRecord) -> None:
    for corpus in record.corpora:
        operator.itemgetter("name", "tokens", "sha256")(corpus)
    steps = [phase.step for phase in record.phases]
    counts = [len(phase.data_weights) for phase in record.phases]
    is_ordered = steps[:1] == [0] and steps == sorted(set(steps)) and counts == sorted(counts)
    if not is_ordered or counts[-1] != len(record.corpora):
        raise ValueError("its phases are out of order, or do not match its corpora")
    for step in record.kept:
        operator.index(step)


def _with_one_phase(corpus: dict[str, Any], **others: Any) -> dict[str, Any]:
    settings = others["settings"]
    name = ", ".join(settings["data"]) or "Python's standard library"
    phase = {"step": 0, "global_batch": settings["global_batch"]}
    return others | {"corpora": [{"name": name, **corpus}], "phases": [phase]}


def _from_format_1(settings: dict[str, Any], corpus: dict[str, Any]) -> dict[str, Any]:
    return {
        "family": "gpt",
        "settings": settings,
        "corpus": {"tokens": corpus["bytes"], "sha256": corpus["sha256"]},
        "tokens_by": {"name": BYTES, "identity": BYTES},
        "shuffle": "table",
    }
