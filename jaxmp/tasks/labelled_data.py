"""Reads a classifier's records, and completes its settings with what they show."""

import dataclasses
import datetime
import functools

import numpy as np
from rich.console import Console

from jaxmp.checkpoint import task_file
from jaxmp.checkpoint.pretrained import open_pretrained
from jaxmp.checkpoint.run_record import has_checkpoint
from jaxmp.config.schema import TrainConfig
from jaxmp.data import framing
from jaxmp.data.labelled import LabelledRecords, read_labelled
from jaxmp.data.labelled_fields import FieldNames
from jaxmp.data.labels import LabelSet
from jaxmp.data.remarks import as_causes
from jaxmp.data.sources import Sources
from jaxmp.data.tokenizer import Tokenizer
from jaxmp.tasks.classification import TASKS, Classification


def to_train(
    config: TrainConfig,
    sources: Sources,
    tokenizer: Tokenizer | None,
    today: datetime.date | None,
    console: Console | None,
) -> Classification:
    """Returns a run's task. A pretrained classifier with the data's labels keeps their order."""
    if not config.data:
        raise ValueError("--task classify needs labelled records. Give them with --data.")
    if config.init_from and config.prompt_template is None and not has_checkpoint(config.out):
        # A classifier goes on with its own prompt. A default one follows the number of texts.
        own = task_file.settings_of(config.init_from).get("prompt_template")
        if own not in (framing.default_template(1), framing.default_template(2)):
            config = dataclasses.replace(config, prompt_template=own)
    task = read(config, sources, tokenizer, LabelSet(config.model.labels), console)
    records, labels = task.corpus, task.labels
    if (records.classes == records.classes[0]).all():
        causes = as_causes(records.remarks)
        raise ValueError(
            f"From {records.first} on, every record has the label {labels[records.classes[0]]!r}, "
            f"and a classifier needs two classes.{causes} Add records of another, or check "
            "--label-field."
        )
    if config.init_from and not config.model.labels:
        known = open_pretrained(config.init_from).config.labels
        if (numbers := LabelSet(known).renumbering(labels)) is not None:
            records = dataclasses.replace(records, labels=known, classes=numbers[records.classes])
    config = _with_labels(task.config, records.labels)
    return type(task)(config, records, tokenizer, today=today)


def read(
    config: TrainConfig,
    sources: Sources,
    tokenizer: Tokenizer | None,
    labels: LabelSet | None,
    console: Console | None,
) -> Classification:
    """Returns the task on the records of `sources`. Without `labels`, it reads only their texts."""
    if tokenizer is None:
        raise ValueError("--task classify reads records, with a --tokenizer. Give both.")
    architecture, template = config.model.architecture, config.prompt_template
    frame: framing.Frame = functools.partial(framing.between_separators, tokenizer)
    if architecture != "encoder":
        ends = tokenizer.document_start, None if architecture == "decoder" else tokenizer.end
        frame = functools.partial(framing.in_template, tokenizer, template, ends)
    named = FieldNames(config.text_field, config.second_text_field, config.label_field)
    console = console or Console(quiet=True)
    records = read_labelled(sources, tokenizer, frame, named, labels, console)
    # The run records these, so that it reads later records in the same way.
    if architecture != "encoder" and template is None:
        template = framing.default_template(len(records.fields))
    second = config.second_text_field or next(iter(records.fields[1:]), None)
    config = dataclasses.replace(config, prompt_template=template, second_text_field=second)
    config = _with_labels(config, records.labels or config.model.labels)
    return TASKS[architecture](config, records, tokenizer)


def check_one_text(trained: TrainConfig, records: LabelledRecords) -> None:
    """Refuses records of two texts, unless a model with the settings `trained` has had those."""
    if len(records.fields) == 2 and not trained.second_text_field:
        raise ValueError(
            f"{records.first} has two texts, {' and '.join(records.fields)}, but the model has "
            "learned to classify one. Choose it with --text-field."
        )


def without_data(config: TrainConfig, tokenizer: Tokenizer) -> Classification:
    """Returns the task on one made-up record, for a plan."""
    labels = config.model.labels if config.model.head_modules else ("0", "1")
    lengths, zero = np.array([[0, 1, 0, 0, 0]]), np.zeros(1, np.int32)
    records = LabelledRecords("no data", zero, lengths, labels, zero)
    return TASKS[config.model.architecture](_with_labels(config, labels), records, tokenizer)


def _with_labels(config: TrainConfig, labels: tuple[str, ...]) -> TrainConfig:
    return dataclasses.replace(config, model=dataclasses.replace(config.model, labels=labels))
